"""`pretrained-signals` on networks that it was not trained on: RESCO's eight, or a user's.

python -m benchmarks.bench_cities [baselines] [published] [tuning] [orders]
python -m benchmarks.bench_cities city DIRECTORY [HORIZON_S]

Only the first two parts run by default. `tuning` takes 40 minutes.
"""

import sys
import tempfile
from functools import cache
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np

from benchmarks.harness import Harness, open_harness, run_parts
from benchmarks.measurement import print_result
from gyoji.evaluation.intervals import estimate_mean
from gyoji.sumo.build import element, write
from gyoji.workers.pool import get_shared_pool
from gyoji.workers.scenario_import import import_scenario
from gyoji_scenarios.signals.resco import load_resco_setup

PRETRAINED_POLICY = "pretrained-signals"
BASELINES = ("uncontrolled", "webster", "actuated", "max-pressure", "greedy")
BEST_PUBLISHED_DELAY_S = {
    "cologne1": 26.1,
    "cologne3": 22.0,
    "cologne8": 21.6,
    "ingolstadt1": 20.9,
    "ingolstadt7": 31.2,
    "ingolstadt21": 59.6,
    "grid4x4": 33.0,
}
"""The lowest delay of any method, recomputed from the result files of Ault and Sharon (2021).

Their value for arterial4x4 excludes vehicles that never enter, and is not comparable.
"""
PUBLISHED_FIXED_TIME_DELAY_S = {"cologne1": 56.6, "ingolstadt1": 39.4}
NETWORKS = (*BEST_PUBLISHED_DELAY_S, "arterial4x4")
RESCO_TIMING = {"decision_s": 10, "yellow_s": 3, "all_red_s": 0, "max_red_s": None}
RESCO_INSERTION = {"default.departspeed": "0", "default.departlane": "first"}
"""SUMO 1.9's defaults. The defaults of later versions alone reduce the delay by up to half."""
SAFETY_METRICS = ("teleports", "collisions", "gridlocks")
SEED_COUNT = 5


@cache
def measure_delays(harness: Harness, scenario_id: str, policy: str, **params: object) -> np.ndarray:
    """Return `delay_s` by seed for `policy` on `scenario_id` with `params`.

    Also prints its mean, with the maximum wait and the safety metrics that a low mean could hide.
    """
    metrics = harness.evaluate_policy(scenario_id, policy, SEED_COUNT, **params)
    delay = estimate_mean(metrics["delay_s"].tolist())
    detail = f"± {delay.high - delay.mean:.1f}, median {median(metrics['delay_s']):.1f}"
    detail += f"; maximum wait {metrics['max_wait_s'].max():.0f} s"
    detail += "".join(f", {metrics[name].sum():.0f} {name}" for name in SAFETY_METRICS)
    print_result(f"{scenario_id}, {policy}: delay", delay.mean, " s", detail=detail)
    return metrics["delay_s"]


def print_paired_change(label: str, differences: np.ndarray, reference: np.ndarray) -> None:
    """Print the mean of `differences` as a percentage of the mean of `reference`, under `label`."""
    change = estimate_mean((100 * differences / reference.mean()).tolist())
    print_result(label, change.mean, "%", detail=f"± {change.high - change.mean:.1f}")


def compare_with_baselines(harness: Harness) -> None:
    """Compare the pretrained policy with every baseline on the RESCO networks."""
    ratios_to_best, ratios_to_original = [], []
    for network in NETWORKS:
        *baselines_s, pretrained_s = (
            measure_delays(harness, f"resco-{network}", policy).mean()
            for policy in (*BASELINES, PRETRAINED_POLICY)
        )
        ratios_to_best.append(pretrained_s / min(baselines_s))
        ratios_to_original.append(pretrained_s / baselines_s[0])
    for label, ratio in (
        ("the best baseline, geometric mean", geometric_mean(ratios_to_best)),
        ("the best baseline, worst network", max(ratios_to_best)),
        ("the original programs, geometric mean", geometric_mean(ratios_to_original)),
    ):
        print_result(f"change in delay from {label}", 100 * ratio - 100, "%")


def import_with_resco_insertion(harness: Harness, network: str) -> None:
    """Import the RESCO `network` under that name, with SUMO 1.9's insertion defaults."""
    setup, duration_s = load_resco_setup(network)
    options = {
        "net-file": setup.network.name,
        "route-files": setup.routes[0].name,
        "begin": setup.begin_s,
        "end": setup.begin_s + duration_s,
        **RESCO_INSERTION,
    }
    with tempfile.TemporaryDirectory() as directory:
        nodes = (element(name, value=value) for name, value in options.items())
        configuration = write(Path(directory, "resco.sumocfg"), element("configuration", *nodes))
        sources = [configuration, setup.network, *setup.routes]
        import_scenario(get_shared_pool(), harness.catalog, network, sources)


def compare_with_published(harness: Harness) -> None:
    """Evaluate under RESCO's rules, after reproducing its fixed-time baseline as a check."""
    ratios = []
    for network, published_s in BEST_PUBLISHED_DELAY_S.items():
        import_with_resco_insertion(harness, network)
        if fixed_time_s := PUBLISHED_FIXED_TIME_DELAY_S.get(network):
            ratio = measure_delays(harness, network, "uncontrolled").mean() / fixed_time_s
            print_result("  deviation from the published fixed-time delay", 100 * ratio - 100, "%")
        delays_s = measure_delays(harness, network, PRETRAINED_POLICY, **RESCO_TIMING)
        ratios.append(delays_s.mean() / published_s)
    print_result("delay relative to the best published", geometric_mean(ratios), "×")
    print_result("  networks with less delay", sum(ratio < 1 for ratio in ratios))


def evaluate_city(harness: Harness, directory: str, horizon_s: str | None = None) -> None:
    """Compare policies with the original programs of the scenario in `directory`."""
    name, params = Path(directory).name.lower(), {"horizon_s": horizon_s and float(horizon_s)}
    import_scenario(get_shared_pool(), harness.catalog, name, [Path(directory)])
    original_s, _, pretrained_s = (
        measure_delays(harness, name, policy, **params)
        for policy in ("uncontrolled", "greedy", PRETRAINED_POLICY)
    )
    print_paired_change(
        "  change from the original programs", pretrained_s - original_s, original_s
    )


def measure_fine_tuning(harness: Harness) -> None:
    """Measure the reduction in delay after five minutes of fine-tuning on each RESCO network."""
    improved_count = 0
    for network in NETWORKS:
        scenario_id = f"resco-{network}"
        request = {"from": PRETRAINED_POLICY, "minutes": 5, "hyper": {"scoring_episodes": 1}}
        card, _ = harness.train_policy(scenario=scenario_id, **request)
        before_s, after_s = (
            measure_delays(harness, scenario_id, policy) for policy in (PRETRAINED_POLICY, card.ref)
        )
        print_paired_change("  gain", before_s - after_s, before_s)
        improved_count += after_s.mean() < before_s.mean()
    print_result("networks improved by five minutes of fine-tuning", improved_count)


def compare_convolution_orders(harness: Harness) -> None:
    """Train orders 0 to 2 from scratch on a 2×2 grid, where order 2 reaches every junction."""
    grid_params = {"rows": 2, "cols": 2}
    for order in range(3):
        request = {"algo": "graph-lookahead", "hyper": {"order": order}, "name": f"order-{order}"}
        card, _ = harness.train_policy(scenario="grid", params=grid_params, **request)
        measure_delays(harness, "grid", card.ref, **grid_params)


PARTS = {
    "baselines": compare_with_baselines,
    "published": compare_with_published,
    "tuning": measure_fine_tuning,
    "orders": compare_convolution_orders,
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["city"]:
        with open_harness() as city_harness:
            evaluate_city(city_harness, *sys.argv[2:])
    else:
        run_parts(PARTS, ["baselines", "published"])
