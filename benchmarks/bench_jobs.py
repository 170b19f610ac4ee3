"""The latency of `act` during a training job, and of a store with 1,000 policies and jobs.

`--small` reduces the sizes, to check that the benchmark runs.
"""

import http.client
import json
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from urllib.parse import urlsplit

from benchmarks.measurement import print_result, use_temporary_home
from gyoji.core.card import Card
from gyoji.jobs.job import TrainJob
from gyoji.jobs.queue import JobQueue, JobSettings
from gyoji.store.catalog import Catalog
from tests.support.cli import run_gyoji
from tests.support.models import build_constant_model
from tests.support.server import ServerProcess, start_server
from tests.support.waiting import wait_until

IS_SMALL = "--small" in sys.argv
RECORD_COUNT = 50 if IS_SMALL else 1000
REQUEST_COUNT = 100 if IS_SMALL else 2000
REQUEST_INTERVALS_S = {"back to back": 0.0, "2 ms apart": 0.002}


def measure_act_latencies(server: ServerProcess, interval_s: float) -> list[float]:
    """Return the latencies in ms of `act` requests to `server`, sent `interval_s` apart.

    Uses `http.client`, because the overhead of httpx would hide the server's time.
    """
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc)
    body = json.dumps({"observation": [[0.1, 0.0, 0.2]]}).encode()
    latencies_ms = []
    for _ in range(REQUEST_COUNT):
        time.sleep(interval_s)
        start_s = time.perf_counter()
        connection.request(
            "POST", "/v1/policies/served/act", body, {"Content-Type": "application/json"}
        )
        response = connection.getresponse()
        content = response.read()
        latencies_ms.append(1000 * (time.perf_counter() - start_s))
        assert response.status == 200, content
    return latencies_ms


def measure_act_during_training(server: ServerProcess) -> None:
    """Compare the latency of `act` on `server` with and without a running PPO job."""
    form = {"name": "served", "scenario": "ring"}
    server.http.post(
        "/v1/policies", data=form, files={"file": build_constant_model(3)}
    ).raise_for_status()
    measure_act_latencies(server, 0)  # Warm-up.
    idle_ms = {
        name: statistics.median(measure_act_latencies(server, interval_s))
        for name, interval_s in REQUEST_INTERVALS_S.items()
    }
    request = {"kind": "train", "scenario": "ring", "algo": "ppo", "minutes": 10}
    job_url = server.http.post("/v1/jobs", json=request).headers["location"]
    wait_until(lambda: server.http.get(job_url).json()["progress"], 600)
    for name, interval_s in REQUEST_INTERVALS_S.items():
        latencies_ms = measure_act_latencies(server, interval_s)
        median_ms = statistics.median(latencies_ms)
        p99_ms = statistics.quantiles(latencies_ms, n=100)[-1]
        label = f"median act latency during training, relative to idle, {name}"
        detail = f"{median_ms:.2f} against {idle_ms[name]:.2f} ms; 99th percentile {p99_ms:.2f} ms"
        print_result(label, median_ms / idle_ms[name], "×", detail=detail)
    assert server.http.get(job_url).json()["status"] == "running"
    server.http.delete(job_url, params={"purge": True})


def measure_median_ms(function: Callable[[], object], repeat_count: int = 5) -> float:
    """Return the median time of `repeat_count` calls of `function`, in ms."""
    return 1000 * statistics.median(timeit.repeat(function, number=1, repeat=repeat_count))


def measure_large_store(server: ServerProcess) -> None:
    """Fill the data directory of `server`, then time lookups, writes and listings."""
    catalog, model = Catalog(), build_constant_model(3)
    queue, card = JobQueue(catalog), catalog.get_card("served")
    for index in range(RECORD_COUNT):
        stored = catalog.stored_policies.add_model(
            card.model_copy(update={"name": f"p{index}"}), model
        )
        queue.record_success(queue.submit_job(TrainJob(kind="train", scenario="ring")).id, stored)
    catalog.set_alias("p0", "live")
    lookup_us = measure_median_ms(lambda: [catalog.get_policy("p0@live") for _ in range(1000)])
    print_result(f"resolve name@alias among {RECORD_COUNT} policies", lookup_us, " µs")
    add_ms = measure_median_ms(lambda: catalog.stored_policies.add_model(Card(name="more"), model))
    print_result("store one more policy", add_ms, " ms")
    for kind in ("policies", "jobs"):
        assert len(server.http.get(f"/v1/{kind}").json()) >= RECORD_COUNT
        route_ms = measure_median_ms(partial(server.http.get, f"/v1/{kind}"))
        print_result(f"GET /v1/{kind} with {RECORD_COUNT} records", route_ms, " ms")
        command_ms = measure_median_ms(partial(run_gyoji, kind, "list"), 1 if IS_SMALL else 3)
        print_result(f"gyoji {kind} list", command_ms / 1000, " s")


def main() -> None:
    """Run both measurements on one data directory."""
    with use_temporary_home() as home:
        with start_server(home, job_nice=JobSettings.load().job_nice) as server:
            measure_act_during_training(server)
        with start_server(home, job_slots=0) as server:
            measure_large_store(server)


if __name__ == "__main__":
    main()
