import itertools
import math

import pytest

GRAPH = {
    "zones": [
        {"id": "a", "at": [0, 0]},
        {"id": "b", "at": [30, 40], "crossing": 2},
        {"id": "c", "at": [30, 70]},
        {"id": "z", "at": [0, 70]},
    ],
    "links": [["a", "b"], ["b", "c"], ["c", "z"]],
    "trips": [["a", "z"]],
}


def record_scenes(env, policy, step_count):
    step = env.reset(0)
    scenes = [env.get_scene()]
    while not step.ended and step.step < step_count:
        step, new_scenes = env.record_scenes(policy)
        scenes += new_scenes
    return scenes


def test_speed_is_the_distance_between_zones_over_the_step(open_env, catalog):
    env = open_env("zones", graph=GRAPH, decision_s=2)
    scenes = record_scenes(env, catalog.get_policy("shortest-path"), 10)
    assert [scene.vehicles[0].speed for scene in scenes] == [0, 25, 0, 15, 0]
    assert scenes[-1].vehicles[0].kind == "arrived"


@pytest.mark.parametrize("policy", ["shortest-path", "random"])
@pytest.mark.parametrize(
    "params", [{}, {"storeys": 2, "decision_s": 0.5}, {"network": "grid"}], ids=str
)
def test_speed_matches_the_change_of_position(open_env, catalog, params, policy):
    scenes = record_scenes(open_env("zones", **params), catalog.get_policy(policy), 40)
    assert {vehicle.speed for vehicle in scenes[0].vehicles} == {0}
    speeds = []
    for before, after in itertools.pairwise(scenes):
        for start, end in zip(before.vehicles, after.vehicles, strict=True):
            if end.kind == "arrived":
                assert end.speed == 0
            elif "network" in params and start.lane != end.lane:
                assert end.speed > 0  # The position also skips the junction.
            else:
                distance_m = math.dist((start.x, start.y), (end.x, end.y))
                assert end.speed == pytest.approx(distance_m / (after.time - before.time))
                speeds.append(end.speed)
    assert max(speeds) > 1
