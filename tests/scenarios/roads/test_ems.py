import numpy as np
import pytest

from gyoji.core.errors import InvalidInputError
from gyoji.policies.baselines import Uncontrolled
from gyoji_scenarios.ems import EmsParams
from tests.support.roads import get_features, list_vehicles, run_constant_action, run_episode

JUST_BEHIND = {"ems_place": 14, "av_place": 15, "cycle_point_s": 0, "inflow_vph": 1200}


@pytest.mark.parametrize("policy", ["queue-split", "pretrained-ems"])
def test_an_av_just_behind_saves_the_ems_vehicle_a_cycle(open_env, catalog, policy):
    env = open_env("ems", **JUST_BEHIND)
    uncontrolled, controlled = run_episode(env), run_episode(env, catalog.get_policy(policy))
    assert controlled["ems_travel_s"] < uncontrolled["ems_travel_s"] - 55
    assert controlled["vehicles"] == uncontrolled["vehicles"]
    assert controlled["never_inserted"] < uncontrolled["never_inserted"] + 15


def test_an_av_that_stays_halted_raises_the_others_delay(open_env):
    env = open_env("ems", **JUST_BEHIND)
    assert run_constant_action(env, [-3.0])["delay_s"] > 1.3 * run_episode(env)["delay_s"]


def test_the_ems_time_is_when_its_front_passes_the_stop_line(open_env):
    env = open_env("ems", ems_place=5, cycle_point_s=0, decision_s=0.5, horizon_s=60)
    start_s = env.reset(0).time
    while list_vehicles(env, "ems")[0].lane.startswith("approach"):
        passed_s = env.run_policy(Uncontrolled()).time - start_s
    assert (
        passed_s - 0.5 <= env.run_policy(Uncontrolled(), 1000).metrics["ems_travel_s"] <= passed_s
    )


def test_an_ems_vehicle_that_never_passes_counts_the_horizon(open_env):
    assert run_episode(open_env("ems", **JUST_BEHIND, horizon_s=20))["ems_travel_s"] == 20


@pytest.mark.parametrize("point_s", [10, 50])
def test_the_observed_signal_matches_the_simulated_one(open_env, point_s):
    env = open_env("ems", cycle_point_s=point_s)
    step = env.reset(0)
    for _ in range(40):
        observation = get_features(env, step)
        # SUMO switches at the start of the step after a phase's end.
        if observation["time_to_change_s"] < 35:
            assert observation["green"] == (env.get_scene().signals["signal"] == "GG")
        step = env.run_policy(Uncontrolled())


def test_the_observation_excludes_what_the_av_cannot_sense(open_env):
    no_radio = {"ems_place": 8, "av_place": 9, "hears_signal": False}
    first = open_env("ems", **no_radio, left_queue=9, right_queue=8, cycle_point_s=5).reset(0)
    second = open_env("ems", **no_radio, left_queue=30, right_queue=30, cycle_point_s=50).reset(0)
    assert first.observation == pytest.approx(second.observation, abs=0.01)


def test_sampled_positions_lie_within_the_requested_queues():
    params, rng = EmsParams.parse({"left_queue": 3, "ems_place": 33}), np.random.default_rng(0)
    for conditions in (params.sample_conditions(rng) for _ in range(50)):
        assert conditions.av_position <= conditions.left_queue == 3
        assert conditions.right_queue == conditions.ems_position == 33


def test_a_position_beyond_its_queue_is_refused():
    with pytest.raises(InvalidInputError, match="av_place: must be at most left_queue"):
        EmsParams.parse({"av_place": 9, "left_queue": 8})
