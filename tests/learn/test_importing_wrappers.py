"""A model that was trained under wrappers is imported with exactly its actions, or rejected."""

import contextlib
import pickle

import numpy as np
import pytest
import torch
from gymnasium.wrappers import NormalizeObservation, RescaleAction, RescaleObservation
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from typer.testing import CliRunner

import gyoji
from gyoji.cli.catalog import policies_app
from gyoji.core.errors import InvalidInputError

RING = {"scenario": "ring", "horizon_s": 20}
SIGNAL = {"scenario": "resco-cologne1", "observation": "sumo-rl", "horizon_s": 100}
ON_POLICY = {"n_steps": 16, "batch_size": 16, "n_epochs": 1}
OPTIONS = {
    PPO: ON_POLICY,
    RecurrentPPO: ON_POLICY,
    DQN: {"buffer_size": 99},
    SAC: {"buffer_size": 99},
}


def normalize_observations(env):
    return VecNormalize(env, clip_obs=1.5, epsilon=0.01)


def normalize_rewards(env):
    return VecNormalize(env, norm_obs=False)


def stack_frames(env):
    return VecFrameStack(env, 3)


class SavedRun:
    """A model with random weights that was run under wrappers, and saved."""

    def __init__(self, directory, algorithm, params, vec_wrappers, env_wrapper):
        self.params = dict(params)
        self.scenario = self.params.pop("scenario")
        self.env = DummyVecEnv([lambda: env_wrapper(gyoji.make(self.scenario, **self.params))])
        for wrap in vec_wrappers:
            self.env = wrap(self.env)
        policy = "MlpLstmPolicy" if algorithm is RecurrentPPO else "MlpPolicy"
        options = OPTIONS[algorithm] | {"policy_kwargs": {"net_arch": [16]}, "seed": 0}
        self.model = algorithm(policy, self.env, **options).learn(16)
        with torch.no_grad():
            for name, parameter in self.model.policy.named_parameters():
                parameter.normal_(0, parameter.shape[-1] ** -0.5 / 2 if "weight" in name else 0.01)
            if algorithm is SAC:  # Distances in metres would saturate its tanh.
                self.model.actor.mu.weight *= 0.05
            if algorithm is DQN:  # Prefers the phase after the current one, so that it acts.
                first, _, last = self.model.q_net.q_net
                first.weight[:4, :4] += torch.eye(4)
                last.weight[:, :4] += torch.eye(4).roll(1, 0)
        self.zip_path, self.statistics_path = directory / "model.zip", directory / "statistics.pkl"
        self.model.save(self.zip_path)
        if normalizer := self.model.get_vec_normalize_env():
            normalizer.training = False
            normalizer.save(self.statistics_path)

    def import_model(self, *flags):
        assignments = [f"--set={name}={value}" for name, value in self.params.items()]
        arguments = ["import", self.zip_path, "--name=mine", "--scenario", self.scenario, *flags]
        result = CliRunner().invoke(
            policies_app, [*map(str, arguments), *assignments], catch_exceptions=False
        )
        assert result.exit_code == 0, result.output

    def assert_same_episode(self):
        imported, actions = gyoji.load_policy("mine"), []
        self.env.seed(7)
        wrapped_observation, done = self.env.reset(), False
        state = expected_state = None
        with gyoji.make(self.scenario, **self.params) as env:
            observation, _ = env.reset(seed=7)
            while not done:
                expected, expected_state = self.model.predict(
                    wrapped_observation, expected_state, deterministic=True
                )
                action, state = imported.act(observation, None, state)
                np.testing.assert_allclose(action, expected[0], atol=1e-5)
                wrapped_observation, _, (done,), _ = self.env.step(expected)
                observation, *_ = env.step(expected[0])
                actions.append(action)
        assert len(actions) == 20
        assert len(np.unique(actions)) > 1


@pytest.fixture
def train(home, tmp_path):
    with contextlib.ExitStack() as envs:

        def train_model(algorithm, params, *vec_wrappers, env_wrapper=lambda env: env):
            training = SavedRun(tmp_path, algorithm, params, vec_wrappers, env_wrapper)
            envs.callback(training.env.close)
            return training

        yield train_model


@pytest.mark.parametrize(
    ("algorithm", "params", "wrappers"),
    [
        (PPO, SIGNAL, [VecNormalize]),
        (DQN, SIGNAL, [VecNormalize]),
        (SAC, RING, [normalize_observations]),
        (PPO, RING, [normalize_rewards]),
        (PPO, RING, [normalize_observations, stack_frames]),
        (RecurrentPPO, RING, [stack_frames, normalize_observations]),
    ],
)
def test_vec_normalize_needs_its_statistics_and_is_then_exact(train, algorithm, params, wrappers):
    training = train(algorithm, params, *wrappers)
    flags = ["--frame-stack=3"] if stack_frames in wrappers else []
    with pytest.raises(InvalidInputError, match=r"trained under VecNormalize.*--vec-normalize"):
        training.import_model(*flags)
    training.import_model(*flags, "--vec-normalize", training.statistics_path)
    training.assert_same_episode()


@pytest.mark.parametrize(
    ("algorithm", "params", "wrappers", "flags"),
    [
        (DQN, SIGNAL, [], []),
        (SAC, {"scenario": "figure-eight", "horizon_s": 20}, [], []),
        (SAC, RING, [normalize_rewards], []),
        (PPO, RING, [normalize_rewards], ["--raw-observations"]),
        (PPO, RING | {"history": 3}, [], []),
    ],
)
def test_raw_observations_need_no_statistics(train, algorithm, params, wrappers, flags):
    training = train(algorithm, params, *wrappers)
    training.import_model(*flags)
    training.assert_same_episode()


def test_vec_frame_stack_is_not_mistaken_for_history(train, catalog):
    training = train(PPO, RING, stack_frames)
    for flags in ([], ["--set=history=3"], ["--frame-stack=2"]):
        with pytest.raises(InvalidInputError, match="--frame-stack"):
            training.import_model(*flags)
    training.import_model("--frame-stack=3")
    training.assert_same_episode()
    assert not catalog.get_card("mine").slow


def test_history_is_not_mistaken_for_vec_frame_stack(train):
    training = train(PPO, RING | {"history": 3})
    del training.params["history"]
    with pytest.raises(InvalidInputError, match="--set history=3"):
        training.import_model("--frame-stack=3")


def test_statistics_are_read_from_any_pickle_protocol_and_must_fit(train):
    training = train(PPO, RING, normalize_observations)
    path = training.statistics_path
    training.env.clip_obs = np.float32(1.25)
    path.write_bytes(pickle.dumps(training.env, protocol=4))
    training.import_model("--vec-normalize", path)
    training.assert_same_episode()

    for content in (path.read_bytes()[:-9], b"", b"text", training.zip_path.read_bytes()):
        path.write_bytes(content)
        with pytest.raises(
            InvalidInputError, match=r"not a valid file that VecNormalize\.save wrote"
        ):
            training.import_model("--vec-normalize", path)
    normalize_observations(stack_frames(training.env.venv)).save(path)
    with pytest.raises(InvalidInputError, match=r"shape \[9\], but the model observes 1 × 3"):
        training.import_model("--vec-normalize", path)
    with pytest.raises(InvalidInputError, match="not trained under VecNormalize"):
        train(PPO, RING).import_model("--vec-normalize", path)


@pytest.mark.parametrize(
    ("params", "wrapper", "message"),
    [
        (SIGNAL, NormalizeObservation, "rescaled observations"),
        (SIGNAL, lambda env: RescaleObservation(env, -1.0, 1.0), "rescaled observations"),
        (RING, lambda env: RescaleAction(env, 0.0, 1.0), "actions are not the scenario's"),
    ],
)
def test_rescaled_spaces_are_rejected(train, params, wrapper, message):
    with pytest.raises(InvalidInputError, match=message):
        train(PPO, params, env_wrapper=wrapper).import_model()
