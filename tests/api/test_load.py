"""Work is admitted by its real size, and no client holds memory or a connection indefinitely."""

import contextlib
import shutil
import socket
import time

import httpx
import numpy as np
import onnx
import orjson
import psutil
import pytest

from gyoji.envs.wire import dump_json, iterate_json
from tests.api.helpers import (
    RING_FEATURE_COUNT,
    ZERO_ACTION,
    assert_problem,
    assert_status,
    create_batch,
    create_env,
    list_session_paths,
    open_connection,
    upload_policy,
)
from tests.support.models import build_constant_model
from tests.support.server import start_server
from tests.support.waiting import wait_until

CONNECTION_TIMEOUT_S = 1
MEMORY_MB = 600
LARGE_ZONES = {"scenario": "zones", "params": {"agents": 2000, "history": 32}}
MEDIUM_GRID = {"scenario": "grid", "params": {"rows": 10, "cols": 10}}
ACT_PATH = "/v1/policies/follower-stopper/act"


@pytest.fixture(scope="module")
def temp_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("tmp")


@pytest.fixture(scope="module")
def limited_server(tmp_path_factory, temp_directory):
    settings = {"connection_timeout_s": CONNECTION_TIMEOUT_S, "max_env_memory_mb": MEMORY_MB}
    home = tmp_path_factory.mktemp("home")
    with start_server(home, temp_directory=temp_directory, max_envs=100, **settings) as server:
        yield server


@pytest.fixture
def http(limited_server):
    yield limited_server.http
    for path in list_session_paths(limited_server.http):
        limited_server.http.delete(path)


def read_until_closed(connection):
    received = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while chunk := connection.recv(1 << 20):
            received += chunk
    return bytes(received)


def test_a_batch_above_the_memory_limit_gets_413_with_the_maximum_count(http):
    detail = assert_problem(http.post("/v1/batches", json=MEDIUM_GRID | {"num_envs": 25}), 413)
    assert "GYOJI_MAX_ENV_MEMORY_MB" in detail
    max_count = int(detail.partition("holds ")[2].split()[0])
    assert 2 <= max_count < 25
    assert_status(
        http.post("/v1/batches", json={"scenario": "ring", "num_envs": max_count + 1}), 201
    )


def test_envs_and_forks_get_429_once_the_memory_limit_is_reached(http):
    env = create_env(http, "grid", **MEDIUM_GRID["params"])
    while (response := http.post("/v1/envs", json=MEDIUM_GRID)).is_success:
        newest_id = response.json()["id"]
    assert "GYOJI_MAX_ENV_MEMORY_MB" in assert_problem(response, 429)
    assert_problem(http.post(f"{env}/fork"), 429)
    assert_status(http.delete(f"/v1/envs/{newest_id}"), 204)
    assert_status(http.post(f"{env}/fork"), 201)


def test_a_batch_whose_result_exceeds_the_limit_gets_413(http):
    detail = assert_problem(http.post("/v1/batches", json=LARGE_ZONES | {"num_envs": 8}), 413)
    assert "143 MB" in detail
    assert "GYOJI_MAX_RESULT_MB" in detail


def test_a_large_result_is_streamed_and_equals_the_local_one(http, open_env):
    params = {"agents": 500, "history": 4}
    env = create_env(http, "zones", seed=None, **params)
    expected = open_env("zones", **params).reset(3).observation
    reset, description = http.post(f"{env}/reset", json={"seed": 3}), http.get(env)
    for response, result in (
        (reset, assert_status(reset)),
        (description, assert_status(description)["last"]),
    ):
        assert response.headers["transfer-encoding"] == "chunked"
        np.testing.assert_array_equal(np.float32(result["observation"]), expected)


@pytest.mark.parametrize("shape", [(0,), (70_001,), (3, 70_001), (50, 40, 50), (2, 300, 300)])
def test_chunked_json_equals_json_encoded_at_once(shape):
    array = np.random.default_rng(0).random((*shape, 2), np.float32)[..., 0]
    value = {"a": array, "b": {"c": [None, array], "d": {}}, "e": [], "f": [{"g": 1}]}
    chunks = list(iterate_json(value))
    assert b"".join(chunks) == dump_json(value)
    assert max(map(len, chunks)) < 1 << 20


def test_the_default_body_limit_admits_the_maximum_row_count_but_not_more_values(http):
    response = http.post(ACT_PATH, content=orjson.dumps({"observation": [[1, 0, 1]] * 100_000}))
    assert len(assert_status(response)["action"]) == 100_000
    body = b'{"observation": [' + b"0," * (15 << 20) + b"0]}"
    assert "too many values" in assert_problem(http.post(ACT_PATH, content=body), 413)


def test_a_form_with_too_many_text_fields_is_rejected(http):
    fields = {f"field{index}": "a" for index in range(100)}
    for path in "/v1/scenarios", "/v1/policies":
        assert "fields" in assert_problem(http.post(path, data=fields, files={"file": b"a"}), 400)


def test_a_model_whose_copies_exceed_the_memory_limit_gets_413(http):
    large = onnx.load_model_from_string(build_constant_model(RING_FEATURE_COUNT))
    large.doc_string = "x" * 20_000_000
    assert_status(upload_policy(http, "large", large.SerializeToString()), 201)
    batch = create_batch(http, num_envs=8)
    assert "policy 'large@1'" in assert_problem(
        http.post(f"{batch}/step", json={"policy": "large"}), 413
    )
    assert assert_status(http.post(f"{batch}/step", json={"policy": "random"}))["step"] == [1] * 8
    assert_status(http.post(f"{create_env(http)}/step", json={"policy": "large"}))


def test_act_rejects_an_impossible_observation_on_an_unbounded_road(http):
    for name in "pretrained-ring", "follower-stopper":
        response = http.post(f"/v1/policies/{name}/act", json={"observation": [[1, -999, 1]]})
        assert "feature 1 is -999" in assert_problem(response, 422)


def test_a_film_of_a_long_decision_has_a_bounded_number_of_vehicles(http):
    env = create_env(http, "grid", rows=3, cols=3, decision_s=300, max_red_s=None, demand_scale=3)
    film = assert_status(http.post(f"{env}/film", json={"policy": "uncontrolled"}))
    *times, last_time = [scene["time"] for scene in film["scenes"]]
    assert sum(len(scene["vehicles"]) for scene in film["scenes"][:-1]) <= 50_000
    assert last_time == 300
    (interval_s,) = set(np.diff(times))
    assert 1 < interval_s >= last_time - times[-1]


def test_incomplete_requests_time_out(limited_server):
    head = b"POST /v1/envs HTTP/1.1\r\nHost: localhost\r\n"
    complete_request = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
    requests = [
        (b"", []),
        (head, [408]),
        (head + b"Content-Length: 20\r\n\r\n{", [408]),
        (head + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n", [408]),
    ]
    connections = [open_connection(limited_server) for _ in requests]
    for connection, (request, _) in zip(connections, requests, strict=True):
        connection.sendall(request)
    for first, second, statuses in (
        (complete_request, head, [200, 408]),
        (head + b"Content-Length: 99999999\r\n\r\n", b"{", [413]),
    ):
        connections.append(connection := open_connection(limited_server))
        requests.append((first, statuses))
        connection.sendall(first)
        connection.recv(1, socket.MSG_PEEK)
        connection.sendall(second)
    for connection, (_, expected) in zip(connections, requests, strict=True):
        with connection:
            responses = read_until_closed(connection).split(b"HTTP/1.1 ")[1:]
        assert [int(response[:3]) for response in responses] == expected


def test_a_stalled_upload_times_out_and_a_slow_steady_upload_does_not(limited_server):
    def generate_slow_body(chunk, chunk_count):
        yield b'{"scenario": "none"}'
        for _ in range(chunk_count):
            time.sleep(CONNECTION_TIMEOUT_S / 10)
            yield chunk

    assert_problem(
        limited_server.http.post("/v1/envs", content=generate_slow_body(b" " * 2000, 15)), 404
    )
    with contextlib.suppress(httpx.TransportError):  # The TCP reset can precede the response.
        assert_problem(
            limited_server.http.post("/v1/envs", content=generate_slow_body(b" ", 300)), 408
        )


def test_a_client_that_stops_reading_is_disconnected(limited_server, http):
    env = create_env(http, "zones", **LARGE_ZONES["params"])
    process = psutil.Process(limited_server.process.pid)
    with open_connection(limited_server) as connection:
        connection.sendall(f"GET {env} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        connection.recv(1)
        address = connection.getsockname()
        wait_until(lambda: all(peer.raddr != address for peer in process.net_connections()))
        assert not read_until_closed(connection).endswith(b"0\r\n\r\n")


def test_a_call_may_take_longer_than_the_connection_timeout(limited_server, http):
    env = create_env(http, horizon_s=86_400)
    with pytest.raises(httpx.ReadTimeout):
        http.post(
            f"{env}/step", json=ZERO_ACTION | {"steps": 10**6}, timeout=2 * CONNECTION_TIMEOUT_S
        )


@pytest.mark.parametrize("pattern", ["gyoji-*", "gyoji-*/*", "gyoji-*/*/*.xml"])
def test_envs_work_after_scratch_files_are_removed(http, temp_directory, pattern):
    running_env = create_env(http, "grid")
    expected = assert_status(http.get(running_env))["last"]
    paths = list(temp_directory.glob(pattern))
    assert paths
    for path in paths:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert_status(http.post(f"{running_env}/fork"), 201)
    assert assert_status(http.get(create_env(http, "grid")))["last"] == expected
    assert assert_status(http.post(f"{running_env}/reset", json={"seed": 1})) == expected
    assert_status(http.get("/readyz"))


def test_an_unusable_scratch_directory_is_reported_until_it_is_repaired(http, temp_directory):
    assert_status(http.get("/readyz"))
    (scratch,) = temp_directory.glob("gyoji-*")
    shutil.rmtree(scratch)
    scratch.touch()
    assert str(scratch) in assert_problem(http.get("/readyz"), 503)
    assert str(scratch) in assert_problem(http.post("/v1/envs", json={"scenario": "ring"}), 503)
    scratch.unlink()
    assert_status(http.get("/readyz"))
    create_env(http)
