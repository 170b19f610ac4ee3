"""After a fault, other envs continue, stored data is intact, and no process or file remains."""

import contextlib
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import onnx
import psutil
import pytest

from tests.api.helpers import (
    RING_FEATURE_COUNT,
    ZERO_ACTION,
    assert_problem,
    assert_status,
    create_batch,
    create_env,
    get_metric,
    get_worker_processes,
    open_connection,
    read_case_files,
    upload_policy,
)
from tests.support.models import build_constant_model, parse_model
from tests.support.server import start_server
from tests.support.waiting import has_exited, wait_until

DAY_S = 86_400
ENDLESS_STEP = {"policy": "uncontrolled", "steps": 10**6}
WORKER_TIMEOUT_S = 3


@contextlib.contextmanager
def start_checked_server(tmp_path, **settings):
    """Yield a server, and assert on exit that it logged no traceback and emptied its `TMPDIR`."""
    (temp_directory := tmp_path / "tmp").mkdir(exist_ok=True)
    with start_server(tmp_path / "home", temp_directory=temp_directory, **settings) as server:
        yield server
        server.process.terminate()
        server.process.wait(60)
        assert "Traceback" not in server.log.read_text()
    wait_until(lambda: not any(temp_directory.iterdir()))


@pytest.fixture(scope="module")
def short_timeout_server(tmp_path_factory):
    settings = {
        "worker_timeout_s": WORKER_TIMEOUT_S,
        "act_timeout_s": WORKER_TIMEOUT_S,
        "max_envs": 4,
    }
    with start_checked_server(tmp_path_factory.mktemp("faults"), **settings) as server:
        yield server


@pytest.fixture
def step_unaffected_env(short_timeout_server):
    """A function that steps an env that no fault may affect. It is also called after the test."""
    env, expected_steps = create_env(short_timeout_server.http), iter(range(1, 100))

    def step_env():
        assert assert_status(short_timeout_server.http.post(f"{env}/step", json=ZERO_ACTION))[
            "step"
        ] == next(expected_steps)

    yield step_env
    step_env()
    for entry in assert_status(short_timeout_server.http.get("/v1/envs")):
        short_timeout_server.http.delete(f"/v1/envs/{entry['id']}")


def get_new_workers(server, send_request):
    """Call `send_request`, and return the processes that `server` started meanwhile."""
    before = get_worker_processes(server)
    send_request()
    return get_worker_processes(server) - before


def create_long_env(server):
    env = create_env(server.http, seed=None, horizon_s=DAY_S)
    (worker,) = get_new_workers(server, lambda: assert_status(server.http.post(f"{env}/reset")))
    return env, worker


@contextlib.contextmanager
def start_endless_step(server, env, worker):
    """Yield the future of a step of `env` that does not end, once `worker` is running it."""
    with ThreadPoolExecutor() as executor:
        initial_cpu_s = worker.cpu_times().user
        future = executor.submit(server.http.post, f"{env}/step", json=ENDLESS_STEP)
        wait_until(lambda: worker.cpu_times().user > initial_cpu_s + 0.03)
        yield future


def send_raw_request(server, path, length, content, headers=""):
    connection = open_connection(server)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n{headers}\r\n"
    connection.sendall(head.encode() + content)
    return connection


def send_partial_upload(server):
    start = b'--x\r\nContent-Disposition: form-data; name="files"; filename="a.xml"\r\n\r\n'
    headers = "Content-Type: multipart/form-data; boundary=x\r\n"
    return send_raw_request(server, "/v1/scenarios", 8 << 20, start + bytes(4 << 20), headers)


def test_killing_a_worker_during_a_step_fails_only_that_episode(
    short_timeout_server, step_unaffected_env
):
    env, worker = create_long_env(short_timeout_server)
    restarts = get_metric(short_timeout_server.http, "gyoji_worker_restarts_total")
    with start_endless_step(short_timeout_server, env, worker) as future:
        step_unaffected_env()
        worker.kill()
    assert "killed" in assert_problem(future.result(), 410)
    assert "killed" in assert_problem(
        short_timeout_server.http.post(f"{env}/step", json=ZERO_ACTION), 410
    )
    assert get_metric(short_timeout_server.http, "gyoji_worker_restarts_total") == restarts + 1
    assert_status(short_timeout_server.http.post(f"{env}/reset"))
    assert_status(short_timeout_server.http.post(f"{env}/step", json=ZERO_ACTION))


def test_a_worker_that_hangs_between_heartbeats_blocks_no_other_env_and_is_killed(
    short_timeout_server, step_unaffected_env
):
    env, worker = create_long_env(short_timeout_server)
    with start_endless_step(short_timeout_server, env, worker) as future:
        wait_until(lambda: worker.cpu_times().user > 0.4)
        worker.suspend()
        step_unaffected_env()
        assert not future.done()
    assert "hung" in assert_problem(future.result(), 410)
    wait_until(lambda: has_exited(worker))


def test_deleting_an_env_aborts_its_running_step(short_timeout_server, step_unaffected_env):
    env, worker = create_long_env(short_timeout_server)
    with start_endless_step(short_timeout_server, env, worker) as future:
        assert_status(short_timeout_server.http.delete(env), 204)
    assert "deleted" in assert_problem(future.result(), 410)
    wait_until(lambda: has_exited(worker))


def test_a_batch_that_lost_a_worker_names_the_env_and_can_be_reset(
    short_timeout_server, step_unaffected_env
):
    http = short_timeout_server.http
    batch = create_batch(http, num_envs=3, seed=None)
    get_new_workers(
        short_timeout_server, lambda: assert_status(http.post(f"{batch}/reset"))
    ).pop().kill()
    assert "env " in assert_problem(http.post(f"{batch}/step", json={"policy": "random"}), 410)
    assert_status(http.post(f"{batch}/reset"))
    assert assert_status(http.post(f"{batch}/step", json={"policy": "random"}))["step"] == [1, 1, 1]
    assert_status(http.delete(batch), 204)


def upload_slow_policy(server):
    """Upload a policy that must run in a worker, and return a function that queries it."""
    body = """
        rows = Shape <end = 1> (observation)
        one = Constant <value_ints = [1]> ()
        shape = Concat <axis = 0> (rows, one)
        action = ConstantOfShape(shape)
    """
    dynamic_model = parse_model("(float[n, 3] observation) => (float[n, 1] action)", body)
    assert assert_status(
        upload_policy(server.http, "slow", dynamic_model.SerializeToString()), 201
    )["slow"]

    def query_policy():
        return server.http.post("/v1/policies/slow/act", json={"observation": [[0, 0, 0]]})

    return query_policy


def test_a_slow_policy_reuses_its_worker_until_the_worker_hangs(
    short_timeout_server, step_unaffected_env
):
    query_policy = upload_slow_policy(short_timeout_server)
    (worker,) = get_new_workers(short_timeout_server, lambda: assert_status(query_policy()))
    assert not get_new_workers(short_timeout_server, lambda: assert_status(query_policy()))
    worker.suspend()
    with ThreadPoolExecutor() as executor:
        future = executor.submit(query_policy)
        step_unaffected_env()
    assert "did not respond" in assert_problem(future.result(), 503)
    wait_until(lambda: has_exited(worker))
    (worker,) = get_new_workers(short_timeout_server, lambda: assert_status(query_policy()))
    worker.kill()  # The death of an idle worker must not fail the next request.
    wait_until(lambda: has_exited(worker))
    assert_status(query_policy())


def test_a_request_from_a_disconnected_client_is_applied_atomically(
    short_timeout_server, step_unaffected_env
):
    env, body = create_env(short_timeout_server.http), b'{"action": [[0]], "steps": 20}'
    send_raw_request(short_timeout_server, f"{env}/step", len(body), body[:-1]).close()
    send_partial_upload(short_timeout_server).close()
    with send_raw_request(short_timeout_server, f"{env}/step", len(body), body):
        step_unaffected_env()
    assert (
        wait_until(lambda: assert_status(short_timeout_server.http.get(env))["last"]["step"]) == 20
    )
    assert (
        assert_status(
            short_timeout_server.http.post(f"{env}/step", json={**ZERO_ACTION, "expect_step": 20})
        )["step"]
        == 21
    )


def test_concurrent_requests_cannot_exceed_the_capacity(short_timeout_server, step_unaffected_env):
    def post_env(_):
        return short_timeout_server.http.post("/v1/envs", json={"scenario": "ring"})

    with ThreadPoolExecutor(8) as executor:
        responses = sorted(
            executor.map(post_env, range(8)), key=lambda response: response.status_code
        )
    assert [response.status_code for response in responses] == [201] * 3 + [429] * 5
    assert "GYOJI_MAX_ENVS" in assert_problem(responses[-1], 429)
    assert int(responses[-1].headers["Retry-After"]) > 0
    env = f"/v1/envs/{responses[0].json()['id']}"
    assert_problem(short_timeout_server.http.post(f"{env}/fork"), 429)
    assert_status(short_timeout_server.http.delete(env), 204)
    assert_status(post_env(None), 201)


@pytest.mark.skipif(sys.platform != "linux", reason="sets another process's limits")
def test_a_full_disk_fails_only_the_write(short_timeout_server, step_unaffected_env):
    process, http = psutil.Process(short_timeout_server.process.pid), short_timeout_server.http
    assert_status(upload_policy(http, "stored"), 201)
    padded = onnx.load_model_from_string(build_constant_model(RING_FEATURE_COUNT))
    padded.doc_string = "x" * 500_000
    soft, hard = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (200_000, hard))
    try:
        assert_problem(upload_policy(http, "stored", padded.SerializeToString()), 507)
        for size in (500_000, 2_000_000):  # The larger file is spooled to disk while it arrives.
            files = [*read_case_files("plain"), ("files", ("large.txt", bytes(size)))]
            assert_problem(http.post("/v1/scenarios", data={"name": "large"}, files=files), 507)
        step_unaffected_env()
    finally:
        process.rlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert assert_status(http.get("/v1/policies/stored"))["version"] == 1
    assert not any((short_timeout_server.home / "staging").iterdir())


def test_a_server_killed_during_an_upload_leaves_no_files_and_restarts_intact(tmp_path):
    with start_checked_server(tmp_path) as server, ThreadPoolExecutor() as executor:
        assert_status(upload_policy(server.http, "stored"), 201)
        data, files = {"name": "interrupted"}, read_case_files("oversaturated")
        with send_partial_upload(server):
            future = executor.submit(server.http.post, "/v1/scenarios", data=data, files=files)
            wait_until(lambda: any(server.home.glob("staging/*/*")))
            workers = get_worker_processes(server)
            server.process.kill()
        assert isinstance(future.exception(), httpx.TransportError)
    wait_until(lambda: all(map(has_exited, workers)))
    with start_checked_server(tmp_path) as server:
        assert_problem(server.http.get("/v1/scenarios/interrupted"), 404)
        assert_status(
            server.http.post("/v1/policies/stored/act", json={"observation": [[0, 0, 0]]})
        )
        assert not any((server.home / "staging").iterdir())


def test_idle_envs_expire_and_busy_ones_run_until_sigterm(tmp_path):
    with start_checked_server(tmp_path, idle_timeout_s=1.5) as server:
        query_policy = upload_slow_policy(server)
        (inference_worker,) = get_new_workers(server, lambda: assert_status(query_policy()))
        busy, worker = create_long_env(server)
        with start_endless_step(server, busy, worker) as future:
            wait_until(lambda: has_exited(inference_worker))
            idle = create_env(server.http)
            wait_until(lambda: get_metric(server.http, "gyoji_envs") == 1)
            assert "idle for more than 1.5 s" in assert_problem(
                server.http.post(f"{idle}/reset"), 410
            )
            workers = get_worker_processes(server)
            server.process.terminate()
        assert "shutting down" in assert_problem(future.result(), 410)
        assert server.process.wait(60) == 0
    wait_until(lambda: all(map(has_exited, workers)))
