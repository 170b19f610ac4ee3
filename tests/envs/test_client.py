import subprocess
import sys

import httpx
import msgpack
import numpy as np
import pytest
from websockets.sync.client import ClientConnection, connect

import gyoji
from gyoji.core.errors import (
    ConflictError,
    EnvExpiredError,
    InvalidInputError,
    NotFoundError,
    UnauthorizedError,
    UnavailableError,
)
from gyoji.envs import wire
from tests.api.helpers import assert_status, read_case_files
from tests.support.server import start_server

CASES = [
    ("ring", {"horizon_s": 6}, "pi-saturation"),
    ("grid", {"rows": 1, "cols": 2, "horizon_s": 30}, "max-pressure"),
    ("zones", {"size": 4, "agents": 2}, "shortest-path"),
]


def run_episode(make, scenario, params, policy_name, url):
    policy = gyoji.load_policy(policy_name, scenario=scenario, url=url, **params)
    env = make(scenario, url=url, **policy.card.params | params)
    observation, info = env.reset(seed=3)
    results, state = [observation], None
    while not {"metrics", "final_info"} & info.keys():
        action, state = policy.act(observation, info.get("action_mask"), state, seed=1)
        observation, *rest, info = env.step(action)
        results.append([action, state, observation, *rest, info | {"final_obs": None}])
    env.close()
    return results, list(info.get("final_obs", []))


@pytest.mark.parametrize(("scenario", "params", "policy"), CASES)
@pytest.mark.parametrize("is_batched", [False, True])
def test_local_and_remote_give_identical_episodes(server, scenario, params, policy, is_batched):
    make = (lambda *a, **k: gyoji.make_vec(*a, 2, **k)) if is_batched else gyoji.make
    local, remote = (run_episode(make, scenario, params, policy, url) for url in (None, server.url))
    np.testing.assert_equal(remote, local)


def test_local_and_remote_render_the_same_image(server):
    envs = [
        gyoji.make_parallel("ring", url=url, render_mode="rgb_array") for url in (None, server.url)
    ]
    for env in envs:
        env.reset(seed=1)
    np.testing.assert_array_equal(envs[0].render(), envs[1].render())


def test_a_step_whose_reply_was_lost_is_not_applied_twice(server, monkeypatch):
    env = gyoji.make("ring", url=server.url)
    start_s = env.reset(seed=1)[1]["time"]
    receive = ClientConnection.recv

    def drop_reply(socket, **options):
        receive(socket, **options)
        monkeypatch.undo()
        raise ConnectionResetError

    monkeypatch.setattr(ClientConnection, "recv", drop_reply)
    assert [env.step([0.1])[4]["time"] - start_s for _ in range(2)] == [1, 2]


def test_the_servers_errors_arrive_as_the_local_ones(server):
    with pytest.raises(NotFoundError, match="did you mean 'ring'"):
        gyoji.make("rign", url=server.url)
    with pytest.raises(InvalidInputError, match="length_m"):
        gyoji.make("ring", url=server.url, length_m=1)
    env = gyoji.make("ring", url=server.url, horizon_s=1)
    env.reset()
    env.step([0])
    with pytest.raises(ConflictError, match="ended"):
        env.step([0])
    env.close()
    with pytest.raises((EnvExpiredError, NotFoundError)):
        env.reset()


def test_a_malformed_request_gets_an_error_and_keeps_the_stream_open(server):
    env = server.http.post("/v1/envs", json={"scenario": "ring"}).json()["id"]
    requests = [
        b"\xc1",
        *map(msgpack.packb, [7, [1, "reset", -1], [2, "reset", 1], [3, "step", b"1"]]),
    ]
    with connect(f"ws{server.url[4:]}/v1/envs/{env}/stream") as socket:
        statuses = []
        for request in requests:
            socket.send(request)
            statuses.append(msgpack.unpackb(socket.recv())[0])
    assert statuses == [422, 422, 422, 200, 422]


@pytest.mark.parametrize("make", [gyoji.make, gyoji.make_vec])
def test_a_packed_version_mismatch_names_both_versions(server, monkeypatch, make):
    env = make("ring", url=server.url)
    message = f"client uses version 99 .* server uses version {wire.PACKED_VERSION}; install"
    monkeypatch.setattr(wire, "PACKED_VERSION", "99")
    with pytest.raises(ConflictError, match=message):
        env.reset()
    env.close()


def test_the_server_rejects_another_packed_version_and_changes_nothing(server):
    path = f"/v1/envs/{server.http.post('/v1/envs', json={'scenario': 'ring'}).json()['id']}"
    headers = {wire.PACKED_VERSION_HEADER: "99"}
    with connect(f"ws{server.url[4:]}{path}/stream", additional_headers=headers) as socket:
        assert socket.response.headers[wire.PACKED_VERSION_HEADER] == wire.PACKED_VERSION
        socket.send(msgpack.packb([1, "reset", 1]))
        status, detail = msgpack.unpackb(socket.recv())
    assert status == 409
    assert "client uses version 99" in detail
    assert server.http.get(path).json()["last"] is None
    server.http.delete(path)


def test_a_token_is_sent_and_a_stopped_server_is_reported(tmp_path):
    token = "a-token-that-is-long-enough"
    with start_server(tmp_path, token=token) as server:
        with pytest.raises(UnauthorizedError):
            gyoji.make("ring", url=server.url)
        env = gyoji.make("ring", url=server.url, token=token)
        env.reset()
    with pytest.raises(UnavailableError, match="cannot be reached"):
        env.step([0])


def test_a_parameter_of_nan_is_rejected_instead_of_selecting_the_default(server):
    for make in (gyoji.make, gyoji.make_vec):
        with pytest.raises(InvalidInputError, match=r"length_m.*NaN"):
            make("ring", url=server.url, length_m=float("nan"))


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_forked_childs_exit_does_not_close_its_parents_envs(server, is_remote):
    script = f"""
import os, sys, gyoji
url = {server.url if is_remote else None!r}
gyoji.make("ring", url=url, length_m=231).close()
envs, env = gyoji.make_vec("ring", 2, url=url), gyoji.make("ring", url=url)
for resettable in envs, env:
    resettable.reset(seed=1)
for closes in False, True:
    if not (pid := os.fork()):
        if closes:
            envs.close(), env.close()
        sys.exit()
    os.waitpid(pid, 0)
    print(envs.step([[0], [0]])[4]["time"][0] - env.step([0])[4]["time"])
gyoji.make("ring", url=url, length_m=231).reset()
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stdout.split()) == (0, ["0.0", "0.0"]), process.stderr


def test_a_reset_creates_the_env_again_after_a_server_restart(tmp_path):
    def upload_case(server, case):
        assert_status(
            server.http.post("/v1/scenarios", data={"name": "city"}, files=read_case_files(case)),
            201,
        )

    with start_server(tmp_path) as server:
        upload_case(server, "plain")
        envs = [gyoji.make_vec("ring", 2, url=server.url), gyoji.make("ring", url=server.url)]
        expected = [env.reset(seed=1)[0] for env in envs]
        city = gyoji.make("city", url=server.url)
    with start_server(tmp_path, port=httpx.URL(server.url).port) as server:
        for env, observation in zip(envs, expected, strict=True):
            with pytest.raises(EnvExpiredError, match="reset it"):
                env.step(env.action_space.sample())
            np.testing.assert_array_equal(env.reset(seed=1)[0], observation)
            env.step(env.action_space.sample())
            env.close()
        assert_status(server.http.delete("/v1/scenarios/city"), 204)
        upload_case(server, "several_programs")
        with pytest.raises(ConflictError, match="create a new env"):
            city.reset()
        assert (
            assert_status(server.http.get("/v1/envs"))
            == assert_status(server.http.get("/v1/batches"))
            == []
        )
