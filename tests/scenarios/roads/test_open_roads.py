import pytest

from gyoji.policies.baselines import Uncontrolled
from tests.support.roads import get_features, list_vehicles, run_constant_action, run_episode

OPEN_ROADS = ["merge", "bottleneck", "grid-av"]


@pytest.mark.parametrize(
    ("road", "published"), [("merge", 1519), ("bottleneck", 1476), ("grid-av", 2000)]
)
def test_humans_are_near_the_published_outflow(open_env, road, published):
    metrics = run_episode(open_env(road, horizon_s=500))
    assert metrics["outflow_vph"] == pytest.approx(published, rel=0.12)
    assert metrics["never_inserted"] > 0
    assert metrics["collisions"] == 0


@pytest.mark.parametrize("road", OPEN_ROADS)
def test_an_av_at_maximum_acceleration_drives_exactly_as_a_human(open_env, road):
    env = open_env(road, horizon_s=150)
    assert run_constant_action(env, [3.5]) == run_episode(env)


def test_light_traffic_is_fully_served_at_any_decision_interval(open_env):
    env = open_env("bottleneck", inflow_vph=720, horizon_s=300, decision_s=100)
    metrics = run_episode(env)
    assert metrics["outflow_vph"] == pytest.approx(720, abs=24)
    assert metrics["never_inserted"] == 0


def test_every_av_has_a_slot_and_leaves_it_with_done(open_env):
    env = open_env("grid-av", av_share=0.5, horizon_s=100)
    step, exit_count = env.reset(0), 0
    for _ in range(60):
        previous_ids, was_active = {av.id for av in list_vehicles(env, "av")}, step.active.copy()
        step = env.run_policy(Uncontrolled())
        current_ids = {av.id for av in list_vehicles(env, "av")}
        assert step.active.sum() == len(current_ids)
        assert step.done.sum() == len(previous_ids - current_ids)
        assert not (step.done & (step.active | ~was_active)).any()
        assert not step.observation[~step.active].any()
        exit_count += step.done.sum()
    assert exit_count > 5
    assert len(current_ids) == pytest.approx(len(list_vehicles(env, "passenger")), abs=3)


@pytest.mark.parametrize(("priority", "minor"), [("rows", "col"), ("cols", "row")])
def test_avs_observe_priority_and_the_distance_to_the_crossing(open_env, priority, minor):
    env = open_env("grid-av", rows=1, av_share=1, priority=priority)
    step = env.reset(0)
    observations = [get_features(env, step, slot) for slot in step.active.nonzero()[0]]
    approaching = [av for av in list_vehicles(env, "av") if av.lane.endswith("1.0_0")]
    length_m = 96
    expected = sorted(
        (av.lane.startswith(minor), length_m - av.lane_position) for av in approaching
    )
    actual = sorted(
        (features["gives_way"], features["distance_m"])
        for features in observations
        if features["distance_m"] < 250
    )
    assert [gives_way for gives_way, _ in actual] == [gives_way for gives_way, _ in expected]
    assert [m for _, m in actual] == pytest.approx([m for _, m in expected], abs=2)
    assert len(actual) > 3


@pytest.mark.parametrize("params", [{"av_share": 0}, {"inflow_vph": 0, "ramp_inflow_vph": 0}])
def test_a_road_without_avs_or_traffic_runs(open_env, params):
    env = open_env("merge", horizon_s=2, **params)
    assert not env.reset(0).active.any()
    assert run_constant_action(env, [0.0])["collisions"] == 0
