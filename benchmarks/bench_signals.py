"""The stepping speed of signal networks against bare libsumo and sumo-rl; reset and fork times.

python -m benchmarks.bench_signals [--quick] [NETWORK ...]
"""

import sys
import time
from collections.abc import Callable
from contextlib import closing
from statistics import median

import numpy as np

import gyoji
from benchmarks import signals_peers
from benchmarks.measurement import print_result, time_call
from gyoji.core import plugins
from gyoji.workers.env import Env
from gyoji.workers.pool import get_shared_pool
from gyoji_scenarios.signals.resco import load_resco_setup

IS_QUICK = "--quick" in sys.argv
DECISION_COUNT = 120 if IS_QUICK else 360
ROUND_COUNT = 1 if IS_QUICK else 3
ENV_COUNT = 2 if IS_QUICK else 4
ACTION_REPEAT = 4
"""The decisions between two random phases, which is 20 s."""


def open_env(network: str) -> Env:
    """Return a worker env for the RESCO `network`."""
    scenario = plugins.load_scenario(f"resco-{network}")
    return Env(get_shared_pool().get_task_process(scenario, scenario.params.parse()))


def sample_actions(network: str) -> np.ndarray:
    """Return random phases for `network`, with shape (DECISION_COUNT, ENV_COUNT, agent_count)."""
    phase_counts = open_env(network).layout.action_sizes
    shape = (DECISION_COUNT // ACTION_REPEAT, ENV_COUNT, len(phase_counts))
    return np.repeat(np.random.default_rng(0).integers(phase_counts, size=shape), ACTION_REPEAT, 0)


def time_vector_env(
    network: str,
    actions: np.ndarray,
    seed: int,
    worker_count: int = 1,
    create_clock: Callable[[], Callable[[], float]] = signals_peers.create_cpu_clock,
) -> float:
    """Return the seconds that `make_vec` takes to step through `actions`.

    Args:
        network: The RESCO network.
        actions: Phases with shape (decision_count, env_count, agent_count).
        seed: The first env's seed.
        worker_count: The number of concurrent simulations.
        create_clock: Returns the clock. It is called once all worker processes exist.
    """
    env_count = actions.shape[1]
    with closing(gyoji.make_vec(f"resco-{network}", env_count, workers=worker_count)) as envs:
        envs.reset(seed=seed)
        batched_actions = actions.reshape(len(actions), *envs.action_space.shape)
        read_clock = create_clock()
        start_s = read_clock()
        for action in batched_actions:
            envs.step(action)
        return read_clock() - start_s


def compare_with_libsumo(network: str) -> None:
    """Compare the CPU time of `make_vec` on `network` with a replay in bare libsumo."""
    pool, actions = get_shared_pool(), sample_actions(network)
    recordings = [
        pool.run_function(
            signals_peers.record_signal_states, *load_resco_setup(network), seed, actions[:, seed]
        )
        for seed in range(ENV_COUNT)
    ]
    rounds = [
        (
            sum(
                pool.run_function(signals_peers.time_replay, recording) for recording in recordings
            ),
            sum(time_vector_env(network, actions[:, [seed]], seed) for seed in range(ENV_COUNT)),
            time_vector_env(network, actions, 0),
        )
        for _ in range(ROUND_COUNT)
    ]
    libsumo_rate, single_rate, batch_rate = ENV_COUNT * DECISION_COUNT / np.min(rounds, axis=0)
    for envs_per_core, rate in ("one env", single_rate), (f"{ENV_COUNT} envs", batch_rate):
        label = f"{network}, {envs_per_core} per core: throughput relative to bare libsumo"
        detail = f"{rate:,.0f} against {libsumo_rate:,.0f} decisions per CPU second"
        print_result(label, 100 * rate / libsumo_rate, "%", detail=detail)
    if network == "grid4x4":
        compare_with_sumo_rl(network, actions, single_rate)


def compare_with_sumo_rl(network: str, actions: np.ndarray, gyoji_rate: float) -> None:
    """Compare `gyoji_rate`, in decisions per CPU second, with sumo-rl on the same `actions`."""
    for backend, env_count in ("libsumo", ENV_COUNT), ("traci", 1):
        cpu_s = sum(
            signals_peers.time_sumo_rl(network, seed, actions[:, seed], backend)
            for seed in range(env_count)
        )
        peer_rate = env_count * DECISION_COUNT / cpu_s
        label = f"{network}: throughput relative to sumo-rl on {backend}"
        print_result(label, gyoji_rate / peer_rate, "×", detail=f"sumo-rl: {peer_rate:,.0f}")


def measure_worker_scaling(network: str) -> None:
    """Compare the wall time of one worker and of two workers on `network`."""
    actions = sample_actions(network)
    one_worker_s, two_workers_s = (
        min(
            time_vector_env(network, actions, 0, worker_count, lambda: time.perf_counter)
            for _ in range(ROUND_COUNT)
        )
        for worker_count in (1, 2)
    )
    label = f"{network}: throughput of two workers relative to one"
    print_result(label, one_worker_s / two_workers_s, "×")


def measure_reset_and_fork() -> None:
    """Measure the median time of a reset, and of a fork in the middle of an episode."""
    repeats = range(7 * ROUND_COUNT)
    with closing(open_env("cologne1")) as env:
        reset_s = median(time_call(env.reset, seed) for seed in repeats)
        print_result("cologne1: reset", 1000 * reset_s, " ms")
    with closing(open_env("cologne8")) as env:
        env.reset(0)
        env.step([0] * len(env.layout.agents), DECISION_COUNT)
        fork_s = median(time_call(lambda: env.fork().close()) for _ in repeats)
        print_result("cologne8: fork, in full traffic", 1000 * fork_s, " ms")


def main() -> None:
    """Run the measurements that need two cores, then the others on one core."""
    networks = [name for name in sys.argv[1:] if name != "--quick"]
    measure_reset_and_fork()
    if not networks:
        measure_worker_scaling("grid4x4")
    signals_peers.pin_to_one_core()
    for network in networks or ["cologne1", "grid4x4", "cologne8", "ingolstadt21"]:
        compare_with_libsumo(network)


if __name__ == "__main__":
    main()
