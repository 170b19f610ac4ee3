import subprocess
import sys

import numpy as np
import pytest

from gyoji.core.errors import InvalidInputError
from gyoji.core.policy import Budget, Query
from gyoji_scenarios.highway.road import BRAKE, OBSERVATION_NAMES
from tests.support.highway import PLANNERS, run_episodes

STRUCTURE = {"safety_weight": [1.0], "correlation": [0.75], "search_iterations": [300]}
LEFT_ACTIONS = (6, 7, 8)


def build_observation(**values):
    """Return one row with the AV at 33 m/s, the features in `values`, and zeros elsewhere."""
    row = dict.fromkeys(OBSERVATION_NAMES, 0.0) | {"speed": 33.0} | values
    return np.array([list(row.values())], np.float32)


def query_planner(name="pomcpow", observation=None, **query):
    observation = build_observation() if observation is None else observation
    query = {"structure": STRUCTURE, "seed": 0} | query
    return PLANNERS[name].act(Query(observation=observation, **query))


@pytest.mark.parametrize("name", PLANNERS)
def test_planner_mostly_succeeds_and_never_collides(pool, name):
    results = run_episodes(pool, PLANNERS[name], range(4), search_iterations=100)
    assert sum(result.metrics["success"] for result in results) >= 2
    assert not any(result.metrics["collisions"] for result in results)


@pytest.mark.parametrize("name", ["assume-normal", "all-drivers", "mean-mpc", "qmdp", "pomcpow"])
def test_planner_changes_lane_at_the_last_feasible_step(name):
    assert query_planner(name, build_observation(lane=2, distance_m=945)).action[0] in LEFT_ACTIONS


def test_high_safety_weight_overrides_the_goal():
    # Only by staying below 15 m/s can the AV finish its lane change before the road ends.
    road = build_observation(lane=2, distance_m=977.7, speed=14.5)

    def select_action(safety_weight):
        structure = STRUCTURE | {"safety_weight": [safety_weight]}
        return query_planner("qmdp", road, structure=structure).action[0]

    assert select_action(0.1) in (6, 7)
    assert select_action(100) in (2, 5, 8)


def test_query_mask_only_removes_actions():
    only_right = np.arange(10)[None] < 3
    assert (
        query_planner(observation=build_observation(lane=1), action_mask=only_right).action[0] < 3
    )
    assert (
        query_planner(observation=build_observation(lane=0), action_mask=only_right).action[0]
        == BRAKE
    )


def test_query_budget_overrides_search_iterations():
    # One iteration can try only the first allowed action.
    road = build_observation(lane=2, distance_m=945)
    assert query_planner(observation=road, budget=Budget(iterations=1)).action[0] == 0
    assert query_planner(observation=road, budget=Budget(seconds=1e-9)).action[0] in LEFT_ACTIONS


@pytest.mark.parametrize(
    ("query", "field"),
    [
        ({"observation": build_observation(lane=4)}, "observation"),
        ({"observation": build_observation(lane=1.2)}, "observation"),
        ({"observation": build_observation(lane=3, heading=1)}, "observation"),
        ({"observation": build_observation(car1_present=1, car1_lane=0.5)}, "observation"),
        ({"observation": np.vstack([build_observation(), build_observation()])}, "observation"),
        ({"state": np.ones((1, 7))}, "state"),
        ({"state": np.full((1, 494), 9.0)}, "state"),
        ({"state": np.full((1, 494), 1e30)}, "state"),
        ({"structure": {}}, "structure"),
        ({"structure": STRUCTURE | {"correlation": [2]}}, "correlation"),
    ],
)
def test_invalid_input_error_names_the_field(query, field):
    with pytest.raises(InvalidInputError, match=f"^{field}"):
        query_planner(**query)


def test_belief_round_trips_through_http_state(server):
    def post_json(path, **body):
        return server.http.post(path, json=body).raise_for_status().json()

    env = post_json("/v1/envs", scenario="highway")
    step, states = post_json(f"/v1/envs/{env['id']}/reset", seed=1), [None]
    for _ in range(3):
        request = {name: step[name] for name in ("observation", "action_mask")}
        request |= {"structure": env["structure"], "budget": {"iterations": 50}, "seed": 0}
        response = post_json("/v1/policies/pomcpow/act", state=states[-1], **request)
        states.append(response["state"])
        step = post_json(f"/v1/envs/{env['id']}/step", action=response["action"])
        assert step["applied_action"] == response["action"]
    assert post_json("/v1/policies/pomcpow/act", state=states[-2], **request) == response
    assert post_json("/v1/policies/pomcpow/act", **request)["state"] != response["state"]

    rejection = server.http.post("/v1/policies/omniscient/act", json=request)
    assert (rejection.status_code, "is env_only" in rejection.text) == (422, True)
    server.http.delete(f"/v1/envs/{env['id']}")


def test_scenario_import_loads_neither_numba_nor_scipy():
    check = "import sys, gyoji_scenarios.highway; assert not {'numba', 'scipy'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", check], check=True)
