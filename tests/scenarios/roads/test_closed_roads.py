from itertools import pairwise

import numpy as np
import pytest

from tests.support.roads import get_features, list_vehicles, run_constant_action, run_episode


def test_the_av_changes_lane_on_request_and_reports_it(open_env):
    env = open_env("ring-multilane", length_m=1500, humans_change_lane=False, horizon_s=120)
    env.reset(0)
    lanes, changes = [list_vehicles(env, "av")[0].lane[-1]], []
    for choice in [0] * 40 + [1] * 60:
        changes.append(env.step([[choice, 0.1]]).applied_action[0, 0])
        lanes.append(list_vehicles(env, "av")[0].lane[-1])
    assert changes == [a != b for a, b in pairwise(lanes)]
    assert not any(changes[:40])
    assert any(changes[40:])
    assert sum(car.lane.endswith(lanes[0]) for car in list_vehicles(env, "passenger")) == 20


def test_the_ordered_observation_is_the_unordered_one_sorted(open_env):
    ordered, unordered = (
        open_env("ring-multilane", observation=kind).reset(0).observation[0, 1:].reshape(-1, 3)
        for kind in ("ordered", "unordered")
    )
    assert ordered.tolist() == sorted(unordered.tolist()) != unordered.tolist()


def test_the_local_observation_agrees_with_the_ordered_one(open_env):
    env = open_env("ring-multilane")
    local = get_features(env, env.reset(1))
    cars = open_env("ring-multilane", observation="ordered").reset(1).observation[0, 1:]
    other_lane, ahead_m, _ = cars.reshape(-1, 3).T
    own_m, other_m = ahead_m[other_lane == 0], ahead_m[other_lane == 1]
    gaps_m = [local[f"{car}_gap_m"] for car in ("follower", "other_leader", "other_follower")]
    expected_m = np.array([230 - own_m[-1], other_m[0], 230 - other_m[-1]]) - 7
    assert gaps_m == pytest.approx(expected_m, abs=0.01)


def test_parking_in_one_lane_scores_below_humans(open_env, catalog):
    env, score = open_env("ring-multilane"), catalog.get_scenario("ring-multilane").compute_score
    parked = run_constant_action(env, [0, -1.0])
    assert parked["slowest_speed"] == pytest.approx(0, abs=0.01)
    assert score(parked) < score(run_episode(env))


def test_the_figure_eight_has_its_length_and_shows_the_cars_in_order(open_env):
    env = open_env("figure-eight")
    env.reset(0)
    observation = get_features(env, env.step([[0.5]], 40))
    ahead_m = [observation[f"car{n}_ahead_m"] for n in range(1, 14)]
    assert ahead_m == sorted(ahead_m)
    assert ahead_m[0] == pytest.approx(observation["spare_gap_m"] + 7 + observation["speed"], 1e-4)
    lengths_m = [np.hypot(*np.diff(lane.shape, axis=0).T).sum() for lane in env.get_map().lanes]
    assert sum(lengths_m) == pytest.approx(402, abs=3)
