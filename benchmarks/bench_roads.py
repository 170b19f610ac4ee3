"""The stepping speed of the AV roads, and their policies' gains over human drivers.

python -m benchmarks.bench_roads [speed] [gains] [transfer] [curves]

Only the first two parts run by default.
"""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from gymnasium.vector import VectorEnv

import gyoji
from benchmarks.harness import Harness, run_parts
from benchmarks.measurement import print_result
from gyoji.core.scenario import Scenario
from gyoji.core.task import Workspace
from gyoji.evaluation.intervals import estimate_mean

PRIMARY_METRICS = {
    "ring-multilane": "mean_speed",
    "figure-eight": "mean_speed",
    "merge": "outflow_vph",
    "bottleneck": "outflow_vph",
    "grid-av": "outflow_vph",
}
DETAIL_METRICS = (
    *("mean_speed", "slowest_speed", "delay_s"),
    *("least_served_share", "never_inserted", "tailgating_m"),
)
EPISODE_COUNT, ENV_COUNT, DECISION_COUNT, ROUND_COUNT = 6, 4, 290, 5


def time_bare_libsumo(scenario: Scenario) -> float:
    """Return the seconds of `simulationStep` alone for the episodes of `scenario`, without AVs."""
    total_s = 0.0
    for seed in range(ENV_COUNT):
        with tempfile.TemporaryDirectory() as directory:
            task = scenario.task(scenario, scenario.params(), Workspace(Path(directory)))
            task.reset(seed)
        step, start_s = task.sumo.simulationStep, time.perf_counter()
        for _ in range(DECISION_COUNT * task.decision_steps):
            step()
        total_s += time.perf_counter() - start_s
        task.sumo.close()
    return total_s


def time_vector_env(envs: VectorEnv) -> float:
    """Return the seconds that `envs` takes for the same episodes at maximum acceleration.

    The fail-safe then sets the AVs' speed, so the traffic is close to that of human drivers.
    """
    envs.reset(seed=0)
    space = envs.action_space
    if hasattr(space, "high"):
        actions = space.high
    else:
        actions = {"choice": np.zeros(ENV_COUNT, int), "values": space["values"].high}
    start_s = time.perf_counter()
    for _ in range(DECISION_COUNT):
        envs.step(actions)
    return time.perf_counter() - start_s


def measure_speed(harness: Harness) -> None:
    """Compare each road's time per decision with that of bare libsumo."""
    for scenario_id in ("ems", *PRIMARY_METRICS):
        scenario = harness.catalog.get_scenario(scenario_id)
        envs = gyoji.make_vec(scenario_id, ENV_COUNT, workers=1)
        rounds = [(time_bare_libsumo(scenario), time_vector_env(envs)) for _ in range(ROUND_COUNT)]
        envs.close()
        libsumo_us, gyoji_us = np.array(rounds).T / (ENV_COUNT * DECISION_COUNT) * 1e6
        label = f"{scenario_id}, one core: throughput relative to bare libsumo"
        detail = f"{np.median(gyoji_us):.0f} against {np.median(libsumo_us):.0f} µs per decision"
        print_result(label, 100 * np.median(libsumo_us / gyoji_us), "%", detail=detail)


def compare_with_humans(
    harness: Harness,
    scenario_id: str,
    policies: Sequence[str],
    episode_count: int,
    **params: object,
) -> None:
    """Print the paired gain of `policies` over `episode_count` episodes with `params`."""
    runs = {
        policy: harness.evaluate_policy(scenario_id, policy, episode_count, **params)
        for policy in ("uncontrolled", *policies)
    }
    metric = PRIMARY_METRICS[scenario_id]
    baseline = runs["uncontrolled"][metric]
    for policy, run in runs.items():
        gain = estimate_mean((100 * (run[metric] - baseline) / baseline.mean()).tolist())
        means = {name: run[name].mean() for name in (metric, *DETAIL_METRICS) if name in run}
        print_result(
            f"{scenario_id} {params or ''} {policy}: gain in {metric}",
            gain.mean,
            "%",
            detail=f"± {gain.high - gain.mean:.1f}; {run['collisions'].sum():.0f} collisions; "
            + ", ".join(f"{name} {mean:.4g}" for name, mean in means.items()),
        )


def measure_gains(harness: Harness) -> None:
    """Compare every road's baselines and shipped policy with human drivers."""
    for scenario_id in PRIMARY_METRICS:
        scenario = harness.catalog.get_scenario(scenario_id)
        policies = [*(baseline.card.name for baseline in scenario.baselines), *scenario.shipped]
        compare_with_humans(harness, scenario_id, policies, EPISODE_COUNT)
    compare_with_humans(harness, "grid-av", [], EPISODE_COUNT, priority="cols")


def measure_transfer(harness: Harness) -> None:
    """Evaluate `pretrained-grid-av` on larger square grids, where `priority` is symmetric."""
    for size in (3, 5):
        compare_with_humans(harness, "grid-av", ["pretrained-grid-av"], 3, rows=size, cols=size)


def measure_learning_curves(harness: Harness) -> None:
    """Train the recipe of `ring-multilane` on all features of each full observation."""
    hyper = {"inputs": None, "input_centre": None, "input_scale": None, "sigma": 0.3}
    for observation in ("ordered", "unordered"):
        params = {"observation": observation}
        _, curve = harness.train_policy(scenario="ring-multilane", params=params, hyper=hyper)
        for point in curve:
            label = f"{observation}: mean speed after {point.decisions:,} decisions"
            print_result(label, point.metrics["mean_speed"], detail=f"score {point.score:.3f}")


PARTS = {
    "speed": measure_speed,
    "gains": measure_gains,
    "transfer": measure_transfer,
    "curves": measure_learning_curves,
}

if __name__ == "__main__":
    run_parts(PARTS, ["speed", "gains"])
