"""The HTTP overhead of a step, a reset and a query, with the token, checks and metrics enabled."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.measurement import print_result, time_call, use_temporary_home
from benchmarks.rest_client import Connection, encode_request, measure_request_rate
from benchmarks.rest_peers import time_in_worker_steps
from gyoji.core import plugins
from gyoji.workers.pool import get_shared_pool
from tests.support import cli
from tests.support.server import start_server

TOKEN = "benchmark"
STEP_COUNT, EPISODE_COUNT = 250, 4
ROUND_COUNT, ROUND_DURATION_S = 5, 1.0


def measure_startup(home: Path) -> None:
    """Measure the time until a new server on the data directory `home` is ready."""
    times_s = []
    for _ in range(3):
        start_s = time.perf_counter()
        with start_server(home):
            times_s.append(time.perf_counter() - start_s)
    print_result("gyoji serve: startup until /readyz succeeds", median(times_s), " s")


def measure_env_overhead(connection: Connection, scenario_id: str) -> None:
    """Compare steps of `scenario_id` over `connection` with the same steps inside a worker."""
    scenario, pool = plugins.load_scenario(scenario_id), get_shared_pool()
    params = scenario.params.parse()
    layout, rng = pool.get_task_process(scenario, params).layout, np.random.default_rng(0)
    env_path = "/v1/envs/" + connection.post("/v1/envs", {"scenario": scenario_id})["id"]
    in_worker_s, rest_s = [], []
    for seed in range(EPISODE_COUNT):
        actions = [layout.action_space.sample(rng, len(layout.agents)) for _ in range(STEP_COUNT)]
        with pool.create_temporary_directory() as directory:
            in_worker_s += pool.run_function(
                time_in_worker_steps, scenario, params, directory, seed, actions
            )
        connection.post(f"{env_path}/reset", {"seed": seed})
        rest_s += [
            time_call(connection.post, f"{env_path}/step", {"action": action}) for action in actions
        ]
    print_result(
        f"{scenario_id}: REST overhead per step",
        1000 * median(np.subtract(rest_s, in_worker_s)),
        " ms",
        detail=f"the step takes {1000 * median(in_worker_s):.2f} ms inside the worker",
    )
    resets_s = [time_call(connection.post, f"{env_path}/reset", {"seed": n}) for n in range(20)]
    print_result(f"{scenario_id}: REST reset", 1000 * median(resets_s), " ms")


@contextlib.contextmanager
def run_fastapi_peer(model_path: Path) -> Iterator[str]:
    """Start the plain FastAPI server, which saves its model to `model_path`, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        descriptor, url = listener.fileno(), f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [sys.executable, "-m", "benchmarks.rest_peers", str(descriptor), model_path]
        peer = subprocess.Popen(command, pass_fds=[descriptor])
    try:
        with contextlib.closing(Connection(url)) as connection:
            connection.post("/empty", {})  # Blocks until the server accepts requests.
        yield url
    finally:
        peer.terminate()
        peer.wait()


def measure_act(url: str, peer_url: str) -> None:
    """Compare `act` at `url` with the FastAPI server at `peer_url`, which has the same network.

    The rounds alternate, so that a drift in the machine's speed affects all routes equally.
    """
    query, act_path = {"observation": [[3.1, -0.2, 1.7]]}, "/v1/policies/ppo/act"
    with contextlib.closing(Connection(url, TOKEN)) as connection:
        for row_count in (1, 10_000):
            body = {"observation": np.random.default_rng(0).random((row_count, 3), np.float32)}
            latency_s = median(time_call(connection.post, act_path, body) for _ in range(30))
            print_result(f"act latency, {row_count:,} × 3 features", 1000 * latency_s, " ms")
    routes = (
        (url, encode_request(act_path, query, TOKEN)),
        (peer_url, encode_request("/empty", {})),
        (peer_url, encode_request("/predict", query)),
    )
    rounds = [
        [measure_request_rate(*route, ROUND_DURATION_S) for route in routes]
        for _ in range(ROUND_COUNT)
    ]
    act_rate, empty_rate, predict_rate = np.median(rounds, axis=0)
    label = "act throughput relative to an empty FastAPI POST"
    detail = f"{act_rate:,.0f} against {empty_rate:,.0f} requests/s"
    print_result(label, 100 * act_rate / empty_rate, "%", detail=detail)
    label = "act throughput relative to SB3's predict behind FastAPI"
    detail = f"against {predict_rate:,.0f} requests/s"
    print_result(label, act_rate / predict_rate, "×", detail=detail)


def main() -> None:
    """Measure startup, then envs, then `act`."""
    with use_temporary_home() as home, tempfile.TemporaryDirectory() as scratch:
        model_path = Path(scratch, "ppo.zip")
        measure_startup(home)
        with start_server(home, token=TOKEN) as server:
            with contextlib.closing(Connection(server.url, TOKEN)) as connection:
                for scenario_id in ("ring", "resco-cologne1"):
                    measure_env_overhead(connection, scenario_id)
            with run_fastapi_peer(model_path) as peer_url:
                cli.run_gyoji(
                    "policies", "import", model_path, "--name", "ppo", "--scenario", "ring"
                )
                measure_act(server.url, peer_url)


if __name__ == "__main__":
    main()
