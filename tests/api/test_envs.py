import numpy as np
import pytest

from gyoji.envs.wire import action_from_json, layout_from_json
from gyoji.workers.env import Batch
from tests.api.helpers import (
    ZERO_ACTION,
    assert_problem,
    assert_status,
    create_batch,
    create_env,
    get_metric,
)

SPACES = {"box": ("ring", {}), "discrete": ("resco-cologne3", {}), "mixed": ("zones", {"size": 4})}


def assert_results_equal(result, local):
    """Assert that every number in the JSON `result` exactly equals that of the `local` step."""
    values = result | {
        "applied_action": action_from_json(result["applied_action"]),
        "reward_terms": np.stack(list(result["reward_terms"].values()), axis=-2),
    }
    for name in local.record.dtype.names:
        if (expected := local.record[name]).size:
            np.testing.assert_array_equal(np.array(values[name], expected.dtype), expected, name)
    assert result["metrics"] == local.metrics


@pytest.mark.parametrize(("scenario", "params"), SPACES.values(), ids=SPACES)
def test_a_client_reconstructs_the_local_layout_and_episode(http, open_env, scenario, params):
    local, env = open_env(scenario, **params), create_env(http, scenario, None, **params)
    layout = layout_from_json(assert_status(http.get(env)))
    assert layout.record == local.layout.record
    assert layout.action_space == local.layout.action_space
    assert layout.observation_space == local.layout.observation_space
    for name, array in local.layout.structure.items():
        np.testing.assert_array_equal(layout.structure[name], array, strict=True)
    result = assert_status(http.post(f"{env}/reset", json={"seed": 7}))
    assert_results_equal(result, local.reset(7))
    rng = np.random.default_rng(0)
    for _ in range(3):
        action = layout.action_space.sample(rng, len(layout.agents))
        result = assert_status(
            http.post(f"{env}/step", json={"action": layout.action_space.to_json(action)})
        )
        assert_results_equal(result, local.step(action))


def test_a_batch_matches_a_local_one_across_restarts(http, open_env):
    batch = create_batch(http, num_envs=3, seed=None, horizon_s=2)
    local = Batch([open_env("ring", horizon_s=2).task_process] * 3)
    action = [[[0.5]], [[0.0]], [[-0.5]]]
    assert "reset" in assert_problem(http.post(f"{batch}/step", json={"action": action}), 409)
    result = assert_status(http.post(f"{batch}/reset", json={"seed": 10}))
    assert_results_equal(result, local.reset(10))
    for _ in range(2):
        body = {"action": action, "expect_step": result["step"]}
        result = assert_status(http.post(f"{batch}/step", json=body))
        assert_results_equal(result, local.step(action))
    final_observations = list(local.last.final_observation.values())
    np.testing.assert_array_equal(np.float32(result["final_observation"]), final_observations)
    assert result["seed"] == [13, 14, 15]
    assert "expect_step" in assert_problem(http.post(f"{batch}/step", json=body), 409)
    assert assert_status(http.post(f"{batch}/step", json={"policy": "random"}))["step"] == [1, 1, 1]
    local.close()
    assert_status(http.delete(batch), 204)
    assert_problem(http.get(batch), 404)


def test_steps_outside_an_episode_get_409(http):
    env = create_env(http, seed=None, horizon_s=5)
    assert "reset" in assert_problem(http.post(f"{env}/step", json=ZERO_ACTION), 409)
    assert "reset" in assert_problem(http.get(f"{env}/state"), 409)
    first, second = (assert_status(http.post(f"{env}/reset"))["seed"] for _ in range(2))
    assert first != second
    last = assert_status(http.post(f"{env}/step", json={"policy": "uncontrolled", "steps": 1000}))
    assert (last["step"], last["truncated"]) == (5, True)
    assert last["metrics"]["mean_speed"] > 0
    assert "ended" in assert_problem(http.post(f"{env}/step", json=ZERO_ACTION), 409)


def test_a_retry_is_not_applied_twice_and_the_lost_result_can_be_fetched(http):
    env = create_env(http)
    result = assert_status(http.post(f"{env}/step", json={**ZERO_ACTION, "expect_step": 0}))
    assert "at step 1" in assert_problem(
        http.post(f"{env}/step", json={**ZERO_ACTION, "expect_step": 0}), 409
    )
    assert assert_status(http.get(env))["last"] == result


@pytest.mark.parametrize(
    ("body", "status", "expected_detail"),
    [
        ('{"action": [[2]]}', 422, "from -1 to 1"),
        ('{"action": [[NaN]]}', 422, "NaN"),
        ('{"action": [0.1, 0.2]}', 422, "shape must be [1, 1]"),
        ('{"action": [["fast"]]}', 422, "must be a number"),
        ('{"action": [[0]], "steps": 0}', 422, "steps"),
        ('{"action": [[0]], "policy": "random"}', 422, "exactly one"),
        ('{"actoin": [[0]]}', 422, "did you mean 'action'"),
        ('{"policy": "max-pressure"}', 422, "is incompatible with"),
        ('{"policy": "randon"}', 404, "did you mean 'random'"),
        ('{"action": [["' + "1" * 30_000 + '"' + ",0" * 15_000 + "]]}", 422, "must be a number"),
        ("[]", 422, "JSON object"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_invalid_step_reports_its_cause_and_changes_nothing(http, body, status, expected_detail):
    env = create_env(http)
    assert expected_detail in assert_problem(http.post(f"{env}/step", content=body), status)
    assert assert_status(http.post(f"{env}/step", json=ZERO_ACTION))["step"] == 1


@pytest.mark.parametrize(
    ("path", "body", "status", "expected_detail"),
    [
        ("envs", {"scenario": "rnig"}, 404, "did you mean 'ring'"),
        ("envs", {"scenario": "ring", "params": {"length": 1}}, 422, "did you mean 'length_m'"),
        ("envs", {"scenario": "grid", "params": {"rows": 9999}}, 422, "rows"),
        ("batches", {"scenario": "ring", "num_envs": 10**9}, 422, "num_envs: must be from 1 to"),
    ],
)
def test_a_rejected_env_uses_no_capacity(http, path, body, status, expected_detail):
    before = get_metric(http, "gyoji_envs")
    assert expected_detail in assert_problem(http.post(f"/v1/{path}", json=body), status)
    assert get_metric(http, "gyoji_envs") == before


def test_a_fork_continues_identically_after_its_original_is_deleted(http):
    env = create_env(http)
    step_request = {"policy": "pi-saturation", "steps": 10}
    assert_status(http.post(f"{env}/step", json=step_request))
    clone = "/v1/envs/" + assert_status(http.post(f"{env}/fork"), 201)["id"]
    expected = assert_status(http.post(f"{env}/step", json=step_request))
    assert_status(http.delete(env), 204)
    assert assert_status(http.post(f"{clone}/step", json=step_request)) == expected
    assert_problem(http.post(f"{env}/step", json=ZERO_ACTION), 404)
    listed_paths = {f"/v1/envs/{entry['id']}" for entry in assert_status(http.get("/v1/envs"))}
    assert listed_paths & {env, clone} == {clone}


def test_every_vehicle_is_on_a_lane_of_the_map(http):
    env = create_env(http)
    vehicles = assert_status(http.get(f"{env}/state"))["vehicles"]
    lanes = {lane["id"] for lane in assert_status(http.get(f"{env}/map"))["lanes"]}
    assert len(vehicles) == 22
    assert [vehicle["kind"] for vehicle in vehicles].count("av") == 1
    assert {vehicle["lane"] for vehicle in vehicles} <= lanes


def test_film_returns_a_step_with_its_intermediate_scenes(http):
    env, clone = create_env(http), create_env(http)
    film = assert_status(http.post(f"{env}/film", json={"policy": "random"}))
    assert film["result"] == assert_status(http.post(f"{clone}/step", json={"policy": "random"}))
    assert len(film["scenes"]) > 1
    assert film["scenes"][-1] == assert_status(http.get(f"{clone}/state"))


def test_metrics_count_requests_by_route_and_steps(http):
    env, route = create_env(http), "/v1/envs/{env_id}/step"
    names = ("gyoji_requests_total", "gyoji_request_duration_seconds_count")

    def get_counts():
        by_route = [get_metric(http, name, route=route) for name in names]
        return np.array([*by_route, get_metric(http, "gyoji_simulated_steps_total")])

    before = get_counts()
    assert_status(http.post(f"{env}/step", json={**ZERO_ACTION, "steps": 7}))
    assert (get_counts() - before).tolist() == [1, 1, 7]
    assert env not in http.get("/metrics").text
