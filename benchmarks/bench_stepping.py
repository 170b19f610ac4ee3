"""`make_vec("ring")` against bare libsumo and a TraCI loop, and the workers' memory."""

import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
from gymnasium.vector import VectorEnv

import gyoji
from benchmarks.measurement import print_result
from gyoji.core.task import Task, Workspace
from gyoji.sumo import engine
from gyoji.sumo.connection import SumoConnection
from gyoji.sumo.engine import Setup
from gyoji_scenarios.ring import ring

ENV_COUNT, DECISION_COUNT, STEPS_PER_DECISION, ROUND_COUNT = 8, 300, 10, 7
LENGTH_M = 250


def start_ring_task(seed: int) -> Task:
    """Return the ring's task in this process, reset with `seed` and past its warm-up."""
    with tempfile.TemporaryDirectory() as directory:
        task = ring.task(ring, ring.params(length_m=LENGTH_M), Workspace(Path(directory)))
        task.reset(seed)
    return task


def measure_libsumo_rates() -> tuple[float, float]:
    """Return the steps per second of bare `simulationStep`, without and with episode setup."""
    stepping_s, start_s = 0.0, time.perf_counter()
    for seed in range(ENV_COUNT):
        sumo = start_ring_task(seed).sumo
        step, loaded_s = sumo.simulationStep, time.perf_counter()
        for _ in range(DECISION_COUNT * STEPS_PER_DECISION):
            step()
        stepping_s += time.perf_counter() - loaded_s
        sumo.close()
    step_count = ENV_COUNT * DECISION_COUNT * STEPS_PER_DECISION
    return step_count / stepping_s, step_count / (time.perf_counter() - start_s)


def measure_vector_env_rates(envs: VectorEnv) -> tuple[float, float]:
    """Return the simulation steps per second of `envs`, without and with episode setup.

    The last decision of an episode includes the automatic reset, so the first rate excludes it.
    """
    actions = np.full((ENV_COUNT, 1), 0.2, np.float32)
    start_s = time.perf_counter()
    for _ in range(DECISION_COUNT - 1):
        envs.step(actions)
    stepping_s = time.perf_counter() - start_s
    assert envs.step(actions)[3].all()
    total_s, steps_per_call = time.perf_counter() - start_s, ENV_COUNT * STEPS_PER_DECISION
    return (
        steps_per_call * (DECISION_COUNT - 1) / stepping_s,
        steps_per_call * DECISION_COUNT / total_s,
    )


def measure_traci_rate(step_count: int = 1000) -> float:
    """Return the steps per second of the IDM in Python over TraCI, for `step_count` steps.

    It reads by subscription, and writes with one TraCI call per car.
    """
    import traci
    from traci.constants import VAR_LEADER, VAR_SPEED

    def start_traci(setup: Setup, seed: int, gui: bool) -> SumoConnection:
        traci.start([str(engine.find_executable("sumo")), *setup.build_arguments(seed)], stdout=-3)
        return traci

    with mock.patch.multiple(
        "gyoji.sumo.task", get_connection=lambda gui: traci, start_simulation=start_traci
    ):
        start_ring_task(0)
    car_ids = traci.vehicle.getIDList()
    for car_id in car_ids:
        traci.vehicle.subscribe(
            car_id, (VAR_SPEED, VAR_LEADER), parameters={VAR_LEADER: ("d", 250)}
        )
    rng, start_s = np.random.default_rng(0), time.perf_counter()
    for _ in range(step_count):
        states = traci.vehicle.getAllSubscriptionResults()
        for car_id, noise in zip(car_ids, rng.normal(0, 0.2, len(car_ids)), strict=True):
            speed, (leader_id, gap) = states[car_id][VAR_SPEED], states[car_id][VAR_LEADER]
            braking_gap = speed * (speed - states[leader_id][VAR_SPEED]) / (2 * 1.5**0.5)
            desired_gap = 2 + max(0, speed + braking_gap)
            acceleration = 1 - (speed / 30) ** 4 - (desired_gap / (gap + 2)) ** 2
            traci.vehicle.setSpeed(car_id, max(0, speed + 0.1 * (acceleration + noise)))
        traci.simulationStep()
    rate = step_count / (time.perf_counter() - start_s)
    traci.close()
    return rate


def measure_speed() -> None:
    """Compare `make_vec` with bare libsumo in alternating rounds, then with the TraCI loop."""
    envs = gyoji.make_vec("ring", ENV_COUNT, workers=1, length_m=LENGTH_M)
    envs.reset(seed=0)
    rounds = [
        (*measure_vector_env_rates(envs), *measure_libsumo_rates()) for _ in range(ROUND_COUNT)
    ]
    envs.close()
    gyoji_rates, gyoji_total_rates, libsumo_rates, libsumo_total_rates = np.array(rounds).T
    gyoji_rate, traci_rate = np.median(gyoji_rates), measure_traci_rate()
    label = "ring, one core: throughput relative to bare libsumo"
    detail = f"{gyoji_rate:,.0f} against {np.median(libsumo_rates):,.0f} steps/s"
    print_result(label, 100 * np.median(gyoji_rates / libsumo_rates), "%", detail=detail)
    label = "  including loading and warm-up on both sides"
    print_result(label, 100 * np.median(gyoji_total_rates / libsumo_total_rates), "%")
    label = "  relative to one TraCI call per car"
    print_result(label, gyoji_rate / traci_rate, "×", detail=f"{traci_rate:,.0f} steps/s")


def read_private_memory() -> float:
    """Return the unique set size of this process and all of its workers, in MB."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    running = [process for process in processes if process.status() != psutil.STATUS_ZOMBIE]
    return sum(process.memory_full_info().uss for process in running) / 1e6


def measure_memory() -> None:
    """Measure the private memory per env, and its growth over 1,000 resets."""
    for scenario_id in ("ring", "resco-cologne1"):
        gyoji.make(scenario_id).close()
        baseline_mb = read_private_memory()
        envs = gyoji.make_vec(scenario_id, 16)
        envs.reset(seed=0)
        for _ in range(100):
            envs.step(envs.action_space.sample())
        per_env_mb = (read_private_memory() - baseline_mb) / 16
        print_result(f"{scenario_id}: private memory per env", per_env_mb, " MB")
        envs.close()
        time.sleep(0.5)
    with gyoji.make("resco-cologne1") as env:
        samples_mb = []
        for seed in range(1010):
            env.reset(seed=seed)
            if seed < 10 or seed >= 1000:
                time.sleep(0.05)
                samples_mb.append(read_private_memory())
    growth_mb = statistics.median(samples_mb[10:]) - statistics.median(samples_mb[:10])
    print_result("memory growth of all processes over 1,000 resets", growth_mb, " MB")


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # The workers inherit the affinity.
    measure_speed()
    measure_memory()
