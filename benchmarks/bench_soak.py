"""200 concurrent envs, stepped by 32 clients: `python -m benchmarks.bench_soak [SECONDS]`.

Each env repeats its own episode. Every response is compared with a reference run of that episode
without a server.
"""

import contextlib
import itertools
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import NamedTuple

import numpy as np
import orjson
import psutil

from benchmarks.measurement import print_result
from benchmarks.rest_client import Connection, encode_request
from gyoji.core import plugins
from gyoji.envs.wire import dump_json, step_to_json
from gyoji.workers.env import Env
from gyoji.workers.pool import get_shared_pool
from tests.support.server import ServerProcess, start_server

ENV_COUNT, CLIENT_COUNT = 200, 32
SCENARIOS = (
    ("ring", {"horizon_s": 100}),
    ("resco-cologne1", {"horizon_s": 500}),
    ("grid", {"rows": 2, "cols": 2, "horizon_s": 300}),
    ("resco-cologne8", {"horizon_s": 300}),
)

type RequestCycle = Iterator[tuple[bytes, bytes]]
"""An endless sequence of encoded requests, each with its expected JSON response."""


class ReferenceEpisode(NamedTuple):
    """An episode that was run without a server."""

    create_request: dict[str, object]
    calls: list[tuple[str, dict[str, object], bytes]]
    """The route, the request body and the expected JSON response of each call."""


def run_reference_episode(seed: int) -> ReferenceEpisode:
    """Run the episode of `seed` with random actions. The seed also selects the scenario."""
    scenario_id, params = SCENARIOS[seed % len(SCENARIOS)]
    scenario, rng = plugins.load_scenario(scenario_id), np.random.default_rng(seed)
    env = Env(get_shared_pool().get_task_process(scenario, scenario.params.parse(params)))
    with contextlib.closing(env):
        layout = env.layout
        calls = [("reset", {"seed": seed}, dump_json(step_to_json(layout, env.reset(seed))))]
        while not env.last.ended:
            action = layout.action_space.sample(rng, len(layout.agents))
            response = dump_json(step_to_json(layout, env.step(action)))
            calls.append(("step", {"action": action}, response))
    return ReferenceEpisode({"scenario": scenario_id, "params": params}, calls)


def create_env(connection: Connection, episode: ReferenceEpisode) -> RequestCycle:
    """Create an env over `connection`, and return the requests that repeat `episode` in it."""
    env_path = "/v1/envs/" + connection.post("/v1/envs", episode.create_request)["id"]
    return itertools.cycle(
        [
            (encode_request(f"{env_path}/{route}", body), expected)
            for route, body, expected in episode.calls
        ]
    )


def run_client(url: str, request_cycles: list[RequestCycle], deadline_s: float) -> Counter[str]:
    """Send `request_cycles` to `url` round-robin until the monotonic `deadline_s` or an error.

    Returns:
        The counts of `requests`, `errors` and `mismatches`.
    """
    counts = Counter()
    with contextlib.closing(Connection(url)) as connection:
        while time.monotonic() < deadline_s:
            for request, expected in map(next, request_cycles):
                counts["requests"] += 1
                try:
                    response = connection.send_request(request)
                except (RuntimeError, OSError) as error:
                    print(error, file=sys.stderr)
                    counts["errors"] += 1
                    return counts
                counts["mismatches"] += response != orjson.loads(expected)
    return counts


def read_total_memory(server: ServerProcess) -> float:
    """Return the proportional set size of `server` and all of its workers, in MiB."""
    root, total_bytes = psutil.Process(server.process.pid), 0
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total_bytes += process.memory_full_info().pss
    return total_bytes / 2**20


def main(duration_s: float) -> None:
    """Run the clients for `duration_s`, and sample the memory 20 times."""
    episodes = [run_reference_episode(seed) for seed in range(ENV_COUNT)]
    with tempfile.TemporaryDirectory() as home, start_server(home, max_envs=ENV_COUNT) as server:
        with contextlib.closing(Connection(server.url)) as connection:
            request_cycles = [create_env(connection, episode) for episode in episodes]
        deadline_s, memory_mib = time.monotonic() + duration_s, []
        with ThreadPoolExecutor(CLIENT_COUNT) as threads:
            clients = [
                threads.submit(run_client, server.url, request_cycles[i::CLIENT_COUNT], deadline_s)
                for i in range(CLIENT_COUNT)
            ]
            for remaining_count in reversed(range(20)):
                time.sleep(
                    max(0, deadline_s - remaining_count * duration_s / 20 - time.monotonic())
                )
                memory_mib.append(read_total_memory(server))
    counts = sum((client.result() for client in clients), Counter())
    label = f"{ENV_COUNT} envs, {CLIENT_COUNT} clients, {duration_s:g} s: requests per second"
    print_result(label, counts["requests"] / duration_s)
    print_result("errors", counts["errors"], detail=f"of {counts['requests']:,} requests")
    print_result("responses that differ from the reference run", counts["mismatches"])
    print_result("peak memory", max(memory_mib) / 1024, " GB")
    growth = 100 * (median(memory_mib[15:]) / median(memory_mib[5:10]) - 1)
    print_result("memory growth from the second quarter to the last", growth, "%")


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 300)
