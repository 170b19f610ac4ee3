"""`act` and `/v2` admit a query by the memory that it needs, not by the size of its body."""

import asyncio
import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import orjson
import psutil
import pytest

from gyoji.api.limits import MemoryBudget
from gyoji.core.errors import CapacityError
from tests.api.helpers import (
    assert_problem,
    assert_status,
    create_env,
    open_connection,
    upload_policy,
)
from tests.support.models import parse_model
from tests.support.server import start_server

ROW = [0.1, 0.2, 0.3]
LIMIT_MB = 64
ACTION_NODES = """
    weights = Constant <value = float[3, 1] {0.5, -0.25, 0.125}> ()
    sum = MatMul(observation, weights)
    action = Tanh(sum)
"""
STATEFUL_SIGNATURE = (
    "(float[n, 3] observation, float[n, 65536] state)"
    " => (float[n, 1] action, float[n, 65536] next_state)"
)
MODELS = {
    "large-state": parse_model(
        STATEFUL_SIGNATURE, f"{ACTION_NODES} next_state = Add(state, action)"
    ),
    "large-state-in-worker": parse_model(
        STATEFUL_SIGNATURE, f"{ACTION_NODES} shifted = Add(state, action) next_state = Sin(shifted)"
    ),
    "all-pairs": parse_model(
        "(float[n, 3] observation) => (float[n, 1] action)",
        """
        pairs = Gemm <transB = 1> (observation, observation)
        axes = Constant <value_ints = [1]> ()
        means = ReduceMean(pairs, axes)
        action = Tanh(means)
        """,
    ),
}


@pytest.fixture(scope="module")
def limited_server(tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("limited"), max_act_mb=LIMIT_MB) as server:
        for name, proto in MODELS.items():
            card = assert_status(upload_policy(server.http, name, proto.SerializeToString()), 201)
            assert card["slow"] == (name != "large-state")
        yield server


def post_act(http, name, row_count):
    return http.post(f"/v1/policies/{name}/act", json={"observation": [ROW] * row_count})


def post_infer(http, name, row_count):
    tensor = {"name": "observation", "datatype": "FP32", "shape": [row_count, 3]}
    return http.post(
        f"/v2/models/{name}/infer", json={"inputs": [tensor | {"data": ROW * row_count}]}
    )


def get_max_row_count(http, name):
    detail = assert_problem(post_act(http, name, 1000), 413)
    return int(re.search(r"at most (\d+) rows", detail)[1])


@pytest.mark.parametrize("send_query", [post_act, post_infer])
@pytest.mark.parametrize(
    ("name", "row_count"),
    [("large-state", 1000), ("large-state-in-worker", 1000), ("all-pairs", 10_000)],
)
def test_a_small_request_that_needs_too_much_memory_gets_413(
    limited_server, send_query, name, row_count
):
    detail = assert_problem(send_query(limited_server.http, name, row_count), 413)
    assert f"the limit is {LIMIT_MB} MB" in detail
    assert_status(send_query(limited_server.http, name, 2))


def test_the_413_detail_states_the_largest_accepted_row_count(limited_server):
    http = limited_server.http
    row_count = get_max_row_count(http, "large-state")
    assert_problem(post_act(http, "large-state", row_count + 1), 413)
    state = orjson.loads(post_act(http, "large-state", row_count).content)["state"]
    assert (len(state), len(state[-1])) == (row_count, 65536)


def test_intermediate_tensors_that_depend_on_the_structure_are_counted(limited_server):
    http = limited_server.http
    env = assert_status(http.get(create_env(http, "resco-cologne3")))
    body = {name: env["last"][name] for name in ("observation", "action_mask")}
    path = "/v1/policies/pretrained-signals/act"
    assert_status(http.post(path, json=body | {"structure": env["structure"]}))
    structure = env["structure"] | {"neighbours": [[1] * 100_000] * 3}
    assert_problem(http.post(path, json=body | {"structure": structure}), 413)


def test_the_state_of_a_planner_is_counted(limited_server):
    http = limited_server.http
    observation = assert_status(http.get(create_env(http, "highway")))["last"]["observation"]
    body = {"observation": [observation] * 6000, "scenario": "highway"}
    assert_problem(http.post("/v1/policies/pomcpow/act", json=body), 413)


def test_clients_that_do_not_read_share_one_memory_budget(limited_server):
    http, process = limited_server.http, psutil.Process(limited_server.process.pid)
    row_count = get_max_row_count(http, "large-state")
    body = orjson.dumps({"observation": [ROW] * row_count})
    request = b"POST /v1/policies/large-state/act HTTP/1.1\r\nHost: localhost\r\n"
    request += b"Content-Length: %d\r\n\r\n%s" % (len(body), body)
    rss_before = process.memory_info().rss
    with ThreadPoolExecutor() as executor:
        with contextlib.ExitStack() as stack:
            connections = [stack.enter_context(open_connection(limited_server)) for _ in range(6)]
            for connection in connections[:2]:
                connection.sendall(request)
                assert connection.recv(12) == b"HTTP/1.1 200"
            for connection in connections[2:]:
                connection.sendall(request)
            assert_status(post_act(http, "large-state", 3000), 413)
            assert_status(post_act(http, "all-pairs", 2))
            queued = executor.submit(post_act, http, "large-state", row_count)
            with pytest.raises(TimeoutError):
                queued.result(timeout=1)
            assert process.memory_info().rss - rss_before < 2 * LIMIT_MB << 20
        assert queued.result().status_code == 200


def test_a_reservation_that_waits_past_the_timeout_raises_capacity_error():
    async def reserve_twice():
        budget = MemoryBudget(100, timeout_s=0.01)
        async with budget.reserve_bytes(60), budget.reserve_bytes(40):
            with pytest.raises(CapacityError):
                async with budget.reserve_bytes(1):
                    pass
        async with budget.reserve_bytes(100):
            return True

    with ThreadPoolExecutor() as executor:  # Another test may have an event loop in this thread.
        assert executor.submit(asyncio.run, reserve_twice()).result()
