"""The contract of every registered scenario, including plug-ins."""

import math

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import parallel_api_test, parallel_seed_test

import gyoji
from gyoji.core import plugins
from gyoji.core.errors import ConflictError, InvalidInputError
from gyoji.core.scenario import resolve_params
from gyoji.core.spaces import Mixed
from gyoji.policies.baselines import Random, Uncontrolled

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # The checkers' advice on scales.

SCENARIO_IDS = plugins.list_scenario_ids()
MIXED_ACTION_IDS = ("ring-multilane", "zones")
"""Stable-Baselines3 does not support mixed actions."""
WHOLE_EPISODE = 10**6
_SHORT_PARAMS = {"horizon_s": 30, "search_iterations": 20}


@pytest.fixture(params=SCENARIO_IDS)
def scenario(request):
    return plugins.load_scenario(request.param)


@pytest.fixture
def short_params(scenario):
    return {
        name: value for name, value in _SHORT_PARAMS.items() if name in scenario.params.model_fields
    }


def test_gymnasiums_checker_passes(scenario, short_params):
    with gymnasium.make(f"gyoji/{scenario.id}", render_mode="rgb_array", **short_params) as env:
        check_env(env.unwrapped, skip_render_check=True, skip_close_check=True)
        env.reset(seed=1)
        assert len(np.unique(env.render()[::4, ::4, 0])) > 1


@pytest.mark.parametrize(
    "scenario", [name for name in SCENARIO_IDS if name not in MIXED_ACTION_IDS], indirect=True
)
def test_stable_baselines_checker_passes(scenario, short_params):
    from stable_baselines3.common import env_checker

    with gyoji.make(scenario.id, **short_params) as env:
        env_checker.check_env(env)


def test_pettingzoos_checkers_pass(scenario, short_params):
    parallel_api_test(gyoji.make_parallel(scenario.id, **short_params), num_cycles=40)
    parallel_seed_test(lambda: gyoji.make_parallel(scenario.id, **short_params), num_cycles=10)


@pytest.mark.parametrize("policy", [Uncontrolled(), Random()], ids=lambda policy: policy.card.name)
def test_a_common_baseline_runs_to_the_end_within_the_spaces(
    open_env, scenario, short_params, policy
):
    env = open_env(scenario, **short_params)
    layout, step = env.layout, env.reset(3)
    low, high = layout.observation_space.bounds
    assert len(layout.observation_names) == len(low)
    assert scenario.id not in MIXED_ACTION_IDS or isinstance(layout.action_space, Mixed)
    while not step.ended:
        was_active, step = step.active, env.run_policy(policy)
        assert ((low <= step.observation) & (step.observation <= high)).all()
        assert not step.observation[~step.active & ~step.done].any()
        assert np.isfinite(step.reward).all()
        assert not step.reward[~was_active].any()
        assert step.action_mask is None or step.action_mask[step.active].any(axis=1).all()
        assert step.ended or not (step.done & step.active).any()
    assert all(map(math.isfinite, step.metrics.values()))
    assert step.metrics.keys() >= scenario.objective.keys()
    assert env.get_scene().time == step.time
    with pytest.raises(ConflictError):
        env.run_policy(policy)


def test_one_seed_gives_one_episode_despite_invalid_actions_and_forks(
    open_env, scenario, short_params
):
    env, policy = open_env(scenario, **short_params), Random()
    env.reset(5)
    env.run_policy(policy)
    expected = env.run_policy(policy, WHOLE_EPISODE)

    env.reset(5)
    valid = env.run_policy(policy).applied_action
    for invalid in (valid + 1e6, valid * np.nan, np.concatenate([valid, valid]), "left"):
        with pytest.raises(InvalidInputError, match="action"):
            env.step(invalid)
    for candidate in (env.fork(), env):
        actual = candidate.run_policy(policy, WHOLE_EPISODE)
        assert (actual.record, actual.metrics) == (expected.record, expected.metrics)


def test_every_policy_that_is_listed_as_compatible_runs(open_env, catalog, scenario, short_params):
    for card in catalog.list_cards(scenario):
        env = open_env(scenario, **resolve_params(card, scenario, short_params).model_dump())
        env.reset(1)
        assert env.run_policy(catalog.get_policy(card.name), 2).step > 0


def test_an_unknown_parameter_is_rejected(scenario):
    with pytest.raises(InvalidInputError, match="unknown parameter 'colour'"):
        gyoji.make(scenario.id, colour="red")
