"""Two single-core Ray nodes against two local workers, with estimates for large clusters.

`--small` reduces the workloads, to check that the benchmark runs.
"""

import sys
import time
from collections.abc import Callable

from benchmarks.measurement import print_result, use_temporary_home
from gyoji.core.episode import Rollout
from gyoji.learn.request import TrainRequest
from gyoji.learn.training import train_policy
from gyoji.store.catalog import Catalog
from gyoji.workers.executor import RolloutExecutor, open_executor
from tests.support.cluster import run_cluster

IS_SMALL = "--small" in sys.argv
WORKER_COUNT = 2
ESTIMATED_CORE_COUNTS = (100, 1000)
WORKLOADS = {
    "ring, 10 s episodes": ("ring", {"horizon_s": 10}, "follower-stopper", 8 if IS_SMALL else 200),
    "ring, 300 s episodes": ("ring", {}, "follower-stopper", 2 if IS_SMALL else 40),
    "resco-cologne1, one hour": ("resco-cologne1", {}, "greedy", 2 if IS_SMALL else 10),
}
"""By name: the scenario, its parameters, the policy, and the episode count of one pass."""
TRAIN_REQUEST = TrainRequest(scenario="ring", algo="ppo", decisions=1 if IS_SMALL else 20_000)


def compare_executors(
    label: str,
    workload: Callable[[RolloutExecutor], object],
    local: RolloutExecutor,
    cluster: RolloutExecutor,
) -> tuple[float, float]:
    """Run a workload twice on each executor, and print Ray's relative throughput.

    The order is local, Ray, Ray, local, which cancels a linear drift in the machine's speed.

    Args:
        label: The workload's name in the output.
        workload: Runs on the given executor, and returns a result that must not depend on it.
        local: The local executor.
        cluster: The Ray executor.

    Returns:
        The mean wall time of a pass on Ray, and this process's CPU time during it, including
        Ray's threads. Both are in seconds.
    """
    results, wall_s, cpu_s = [], [], []
    for executor in (local, cluster, cluster, local):
        wall_start_s, cpu_start_s = time.perf_counter(), time.process_time()
        results.append(workload(executor))
        wall_s.append(time.perf_counter() - wall_start_s)
        cpu_s.append(time.process_time() - cpu_start_s)
    local_s, ray_s = (wall_s[0] + wall_s[3]) / 2, (wall_s[1] + wall_s[2]) / 2
    print_result(f"{label}: Ray's throughput relative to local", 100 * local_s / ray_s, "%")
    print_result("  passes with a different result", sum(r != results[0] for r in results))
    return ray_s, (cpu_s[1] + cpu_s[2]) / 2


def measure_rollouts(
    name: str, catalog: Catalog, local: RolloutExecutor, cluster: RolloutExecutor
) -> None:
    """Compare `local` with `cluster` on the entry `name` of `WORKLOADS`."""
    scenario_id, params, policy, episode_count = WORKLOADS[name]
    scenario = catalog.get_scenario(scenario_id)
    parsed_params = scenario.params.parse(params)
    rollouts = [
        Rollout(scenario, parsed_params, seed, catalog.get_policy(policy))
        for seed in range(episode_count)
    ]

    def run_rollouts(executor: RolloutExecutor, count: int = episode_count) -> object:
        return list(executor.run_rollouts(rollouts[:count]))

    for executor in (local, cluster):
        run_rollouts(executor, WORKER_COUNT)  # Warm-up.
    ray_s, driver_s = compare_executors(name, run_rollouts, local, cluster)
    episode_ms = 1000 * WORKER_COUNT * ray_s / episode_count
    driver_ms = 1000 * driver_s / episode_count
    print_result("  worker time per episode, E", episode_ms, " ms")
    print_result("  driver CPU time per episode, D", driver_ms, " ms")
    for core_count in ESTIMATED_CORE_COUNTS:
        rate = 1000 / max(episode_ms / core_count, driver_ms)
        print_result(f"  estimate for {core_count} cores: episodes per second", rate)


def measure_training(catalog: Catalog, local: RolloutExecutor, cluster: RolloutExecutor) -> None:
    """Compare `local` with `cluster` on `TRAIN_REQUEST`, storing the policies in `catalog`."""

    def train_and_export(
        executor: RolloutExecutor, request: TrainRequest = TRAIN_REQUEST
    ) -> object:
        return catalog.export_policy(train_policy(request, catalog, executor).ref)

    for executor in (local, cluster):
        train_and_export(executor, TRAIN_REQUEST.model_copy(update={"decisions": 1}))  # Warm-up.
    ray_s, driver_s = compare_executors("PPO on ring", train_and_export, local, cluster)
    serial_fraction = driver_s / (driver_s + WORKER_COUNT * (ray_s - driver_s))
    print_result("  the driver's fraction of the work, S", 100 * serial_fraction, "%")
    for core_count in ESTIMATED_CORE_COUNTS:
        max_speedup = 1 / (serial_fraction + (1 - serial_fraction) / core_count)
        print_result(f"  estimate for {core_count} cores: maximum speed-up", max_speedup, "×")


def main() -> None:
    """Start a cluster on loopback, and run every workload."""
    with (
        run_cluster() as nodes,
        use_temporary_home(),
        open_executor(WORKER_COUNT) as local,
        open_executor(WORKER_COUNT, nodes.address) as cluster,
    ):
        for name in WORKLOADS:
            measure_rollouts(name, Catalog(), local, cluster)
        measure_training(Catalog(), local, cluster)


if __name__ == "__main__":
    main()
