"""Third-party Gymnasium environments as scenarios."""

import gymnasium
import numpy as np
import pytest

from gyoji.core.errors import NotFoundError, UnavailableError
from gyoji.evaluation.compare import evaluate_policies
from gyoji.evaluation.schemas import EvaluateRequest
from gyoji.learn.request import TrainRequest
from gyoji.learn.training import train_policy
from gyoji.store.catalog import Catalog
from gyoji.workers.executor import LocalExecutor


@pytest.fixture
def catalog(home, monkeypatch):
    monkeypatch.setenv("GYOJI_GYMNASIUM", "Taxi-v4, CartPole-v1 Pendulum-v1?g=3.5,Absent-v0")
    return Catalog()


@pytest.mark.parametrize(
    ("env_id", "options"), [("Taxi-v4", {}), ("CartPole-v1", {}), ("Pendulum-v1", {"g": 3.5})]
)
def test_episode_equals_that_of_the_gymnasium_env(open_env, env_id, options):
    env, reference_env = open_env(env_id.lower()), gymnasium.make(env_id, **options)
    step, (observation, info) = env.reset(3), reference_env.reset(seed=3)
    rng, total = np.random.default_rng(0), 0.0
    while not step.ended:
        flat = gymnasium.spaces.flatten(reference_env.observation_space, observation)
        np.testing.assert_array_equal(step.observation[0], flat)
        if "action_mask" in info:
            np.testing.assert_array_equal(step.action_mask[0], info["action_mask"])
        action = env.layout.action_space.sample(rng, 1, step.action_mask)
        step = env.step(action)
        observation, reward, terminated, truncated, info = reference_env.step(action[0])
        total += float(reward)
        assert (step.reward[0], step.terminated) == (reward, terminated)
        assert step.ended == (terminated or truncated)
    assert step.metrics == {"return": total, "steps": step.step}


def test_gymnasium_scenario_can_be_trained_and_evaluated(catalog, pool):
    compute = LocalExecutor(pool, 1)
    request = {"scenario": "cartpole-v1", "params": {"max_steps": 100}}
    hyper = {"episodes": 1, "validations": 2, "validation_episodes": 2, "scoring_episodes": 1}
    training = TrainRequest(**request, algo="cmaes", decisions=1500, hyper=hyper)
    card = train_policy(training, catalog, compute)
    results = evaluate_policies(EvaluateRequest(**request, episodes=4), catalog, compute).results
    assert results[card.name].mean["return"] > 2 * results["random"].mean["return"]
    assert results["uncontrolled"].mean["steps"] < 15


def test_only_listed_environments_exist(catalog, open_env):
    with pytest.raises(NotFoundError):
        catalog.get_scenario("acrobot-v1")
    with pytest.raises(UnavailableError, match="GYOJI_GYMNASIUM: 'Absent-v0'"):
        open_env("absent-v0")
