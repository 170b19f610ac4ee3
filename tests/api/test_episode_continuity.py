"""An episode keeps its policy's version and state, and a batch neither repeats nor loses one."""

import shutil

import pytest

from tests.api.helpers import (
    RING_FEATURE_COUNT,
    ZERO_ACTION,
    assert_problem,
    assert_status,
    build_counter_model,
    create_batch,
    create_env,
    read_case_files,
    upload_policy,
)
from tests.support.models import build_constant_model

WHOLE_EPISODE = {"policy": "uncontrolled", "steps": 10**6}


def run_policy(http, path, ref):
    return assert_status(http.post(f"{path}/step", json={"policy": ref}))


def increase_headway(http, path):
    """Increase the AV's headway in `path`, so that its fail-safe allows an acceleration."""
    assert_status(http.post(f"{path}/step", json={"policy": "follower-stopper", "steps": 100}))


def store_two_versions(http, name):
    for action in (0.25, -0.5):
        assert_status(
            upload_policy(http, name, build_constant_model(RING_FEATURE_COUNT, action)), 201
        )
    move_alias(http, name, 1)


def move_alias(http, name, version):
    assert_status(http.put(f"/v1/policies/{name}/aliases/live", json={"version": version}))


def test_a_recurrent_policy_keeps_its_state_while_many_others_are_queried(server, http):
    assert_status(upload_policy(http, "recurrent", build_counter_model()), 201)
    assert_status(upload_policy(http, "filler"), 201)
    policies_directory = server.home / "policies"
    env, batch = create_env(http), create_batch(http)
    for path in env, batch:
        increase_headway(http, path)
        run_policy(http, path, "recurrent")
    for index in range(70):
        directory = (policies_directory / "filler").copy(policies_directory / f"filler{index}")
        assert_status(http.post(f"/v1/policies/filler{index}/act", json={"observation": [0, 0, 0]}))
        shutil.rmtree(directory)
    assert run_policy(http, env, "recurrent")["applied_action"] == [[pytest.approx(0.2)]]
    assert run_policy(http, env, "recurrent@1")["applied_action"] == [[pytest.approx(0.3)]]
    assert run_policy(http, batch, "recurrent")["applied_action"] == [[[pytest.approx(0.2)]]] * 2


def test_a_moved_alias_takes_effect_at_the_next_reset(http):
    store_two_versions(http, "moved")
    increase_headway(http, env := create_env(http))
    assert run_policy(http, env, "moved@live")["policy"] == "moved@1"
    move_alias(http, "moved", 2)
    assert assert_status(http.post(f"{env}/step", json=ZERO_ACTION))["policy"] is None
    assert run_policy(http, env, "uncontrolled")["policy"] == "uncontrolled"
    fork = f"/v1/envs/{assert_status(http.post(f'{env}/fork'), 201)['id']}"
    for path in env, fork:
        result = run_policy(http, path, "moved@live")
        assert result["policy"] == "moved@1"
        assert result["applied_action"][0][0] > 0  # Version 2 brakes.
    film = assert_status(http.post(f"{env}/film", json={"policy": "moved@live"}))
    assert film["result"]["policy"] == assert_status(http.get(env))["last"]["policy"] == "moved@1"
    assert assert_status(http.post(f"{env}/reset"))["policy"] is None
    assert run_policy(http, env, "moved@live")["policy"] == "moved@2"


def test_a_running_episode_keeps_its_policy_after_an_upload_or_a_deletion(http):
    assert_status(upload_policy(http, "replaced"), 201)
    env = create_env(http)
    run_policy(http, env, "replaced")
    assert_status(upload_policy(http, "replaced"), 201)
    assert run_policy(http, env, "replaced")["policy"] == "replaced@1"
    assert_status(http.delete("/v1/policies/replaced"), 204)
    assert run_policy(http, env, "replaced")["policy"] == "replaced@1"
    assert_status(http.post(f"{env}/reset"))
    assert_problem(http.post(f"{env}/step", json={"policy": "replaced"}), 404)


def test_each_env_of_a_batch_resolves_an_alias_again_when_it_restarts(http):
    store_two_versions(http, "batched")
    batch = create_batch(http, horizon_s=2)
    assert run_policy(http, batch, "batched@live")["policy"] == ["batched@1"] * 2
    move_alias(http, "batched", 2)
    assert run_policy(http, batch, "batched@live")["policy"] == ["batched@1"] * 2
    assert run_policy(http, batch, "batched@live")["policy"] == ["batched@2"] * 2


@pytest.mark.parametrize("step_request", [WHOLE_EPISODE, {"action": [[[0]], [[0]]], "steps": 2}])
def test_a_batch_rejects_a_retry_of_a_whole_episode(http, step_request):
    batch = create_batch(http, horizon_s=2)
    first = step_request | {"expect_step": 0}
    assert assert_status(http.post(f"{batch}/step", json=first))["seed"] == [2, 3]
    assert "expect_seed" in assert_problem(http.post(f"{batch}/step", json=first), 409)
    second = first | {"expect_seed": [2, 3]}
    assert assert_status(http.post(f"{batch}/step", json=second))["seed"] == [4, 5]
    assert "seed [4, 5]" in assert_problem(http.post(f"{batch}/step", json=second), 409)
    assert assert_status(http.post(f"{batch}/step", json=step_request))["seed"] == [6, 7]


def test_a_batch_returns_its_final_metrics_after_its_scenario_is_deleted(http):
    assert_status(
        http.post("/v1/scenarios", data={"name": "removed"}, files=read_case_files("plain")), 201
    )
    batch = create_batch(http, "removed")
    assert_status(http.delete("/v1/scenarios/removed"), 204)
    result = assert_status(http.post(f"{batch}/step", json=WHOLE_EPISODE))
    assert [metrics["arrived"] for metrics in result["metrics"]] == [60, 60]
    assert result["active"] == [[False], [False]]
    assert "removed" in http.post(f"{batch}/step", json=WHOLE_EPISODE).json()["detail"]
