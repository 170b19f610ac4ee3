import numpy as np
import pytest

from gyoji.policies.baselines import Uncontrolled
from tests.support.roads import get_features, list_vehicles, run_constant_action, run_episode


@pytest.mark.parametrize(("length_m", "published"), [(220, 2.10), (270, 3.59)])
def test_humans_are_as_slow_as_published(open_env, length_m, published):
    metrics = run_episode(open_env("ring", length_m=length_m, horizon_s=600))
    assert metrics["mean_speed"] == pytest.approx(published, rel=0.03)


@pytest.mark.parametrize("length_m", [220, 270])
@pytest.mark.parametrize(
    ("policy", "share"),
    [("pretrained-ring", 0.975), ("follower-stopper", 0.95), ("pi-saturation", 0.85)],
)
def test_a_controller_dissolves_the_wave(open_env, catalog, length_m, policy, share):
    metrics = run_episode(open_env("ring", length_m=length_m), catalog.get_policy(policy))
    assert metrics["uniform_flow_share"] > share
    assert metrics["tailgating_m"] == metrics["collisions"] == 0


def test_tailgating_is_measured_and_scores_below_humans(open_env, catalog):
    env, score = open_env("ring"), catalog.get_scenario("ring").compute_score
    tailgater, humans = run_constant_action(env, [1.0]), run_episode(env)
    assert tailgater["tailgating_m"] > 1
    assert tailgater["mean_speed"] > humans["mean_speed"]
    assert score(tailgater) < score(humans)


def test_the_humans_episode_does_not_depend_on_the_decision_interval(open_env):
    scenes = []
    for decision_s in (0.3, 1, 7):
        env = open_env("ring", decision_s=decision_s, horizon_s=60)
        run_episode(env)
        scenes.append(env.get_scene())
    assert scenes[0] == scenes[1] == scenes[2]


def test_the_observation_is_what_the_scene_shows(open_env):
    env = open_env("ring", length_m=240)
    env.reset(3)
    observation = get_features(env, env.step([[0.1]], 5))
    starts_m = env.get_map().corridors["lane 0"]
    (av,) = list_vehicles(env, "av")

    def measure_ahead_m(car):
        return (starts_m[car.lane] + car.lane_position - starts_m[av.lane] - av.lane_position) % 240

    leader = min(list_vehicles(env, "passenger"), key=measure_ahead_m)
    assert observation["speed"] == pytest.approx(av.speed)
    assert observation["spare_gap_m"] == pytest.approx(
        measure_ahead_m(leader) - 7 - av.speed, abs=1e-3
    )
    assert observation["leader_relative_speed"] == pytest.approx(leader.speed - av.speed, abs=0.3)


def test_a_safe_action_is_applied_and_an_unsafe_one_overridden(open_env):
    env = open_env("ring", length_m=220)
    env.reset(0)
    env.step([[-1.0]], 20)
    assert env.step([[0.25]]).applied_action[0, 0] == pytest.approx(0.25, abs=1e-4)
    assert np.mean([env.step([[1.0]]).applied_action for _ in range(60)]) < 0.2


def test_the_av_is_released_to_its_human_driver(open_env):
    env = open_env("ring")
    env.reset(0)
    env.step([[-1.0]], 20)
    metrics = env.run_policy(Uncontrolled(), 1000).metrics
    assert metrics["uniform_flow_share"] == pytest.approx(0.7, abs=0.03)
