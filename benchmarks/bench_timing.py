"""Timing plans against the original programs and SUMO's tools, and the cost of each restriction.

python -m benchmarks.bench_timing [--minutes M | --episodes N] [NETWORK ...]

All networks together take about an hour on two cores.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import NamedTuple

from benchmarks.harness import Harness, open_harness
from benchmarks.measurement import print_result
from gyoji.core.card import Card
from gyoji.sumo.engine import find_executable
from gyoji_scenarios.signals.demand import compute_turning_flows
from gyoji_scenarios.signals.resco import load_resco_setup
from tests.support.signals import run_plain_sumo

NETWORKS = [
    *("cologne1", "ingolstadt1", "cologne3", "cologne8"),
    *("ingolstadt7", "ingolstadt21", "grid4x4", "arterial4x4"),
]
SEED_COUNT = 3
DEMAND_SCALES = (1.0, 0.8, 1.2)
DECISIONS_PER_EPISODE = 720
RESTRICTIONS = {
    "free order": ("greedy", {}),
    "cyclic order": ("greedy", {"phase_order": "cyclic"}),
    "detectors only": ("actuated", {"observation": "detectors"}),
}
"""By name: a baseline that satisfies the restriction, and its params. `actuated` is also cyclic."""


class Delays(NamedTuple):
    """The mean delays on one network at one demand scale."""

    plan_s: float
    original_s: float
    sumo_tools_s: float


def train_on_network(harness: Harness, network: str, **request: object) -> Card:
    """Train on the RESCO `network` with the `TrainRequest` fields in `request`."""
    hyper = {"scoring_episodes": 1}
    return harness.train_policy(scenario=f"resco-{network}", hyper=hyper, **request)[0]


def measure_delay(harness: Harness, network: str, policy: str, **params: object) -> float:
    """Return the mean `delay_s` of `policy` on the RESCO `network` with `params`."""
    metrics = harness.evaluate_policy(f"resco-{network}", policy, SEED_COUNT, **params)
    return metrics["delay_s"].mean()


def generate_sumo_tool_plans(network: str, directory: Path) -> list[str]:
    """Write the plans of SUMO's tools for `network` to `directory`.

    Returns:
        The value of SUMO's `-a` option for each plan: Webster's splits, those splits with a common
        cycle and offsets, and offsets alone.
    """
    setup, duration_s = load_resco_setup(network)
    compute_turning_flows(
        setup, duration_s, directory
    )  # Writes demand.rou.xml, which the tools read.

    def run_tool(script_name: str, output_name: str, *options: object) -> str:
        script = find_executable("sumo").parents[1] / "tools" / script_name
        output_path = directory / output_name
        files = ["-n", setup.network, "-r", directory / "demand.rou.xml", "-o", output_path]
        command = [sys.executable, script, *files, *options]
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        return str(output_path)

    begin = ("-b", int(setup.begin_s))
    offsets = run_tool("tlsCoordinator.py", "offsets.xml")
    if network == "ingolstadt21":  # tlsCycleAdaptation.py raises IndexError on this network.
        return [offsets]
    splits = run_tool("tlsCycleAdaptation.py", "splits.xml", *begin)
    common_cycle = run_tool("tlsCycleAdaptation.py", "common.xml", *begin, "--unified-cycle")
    common_offsets = run_tool("tlsCoordinator.py", "common_offsets.xml", "-a", common_cycle)
    return [splits, f"{common_cycle},{common_offsets}", offsets]


def measure_sumo_delay(network: str, plan_files: str, demand_scale: float) -> float:
    """Return the mean `delay_s` of standalone SUMO on `network` with `plan_files`."""
    setup, duration_s = load_resco_setup(network)
    options = ["-n", setup.network, "-r", setup.routes[0], "-a", plan_files]
    options += ["-b", setup.begin_s, "-e", setup.begin_s + duration_s, "--scale", demand_scale]
    return fmean(run_plain_sumo(*options, seed=seed)["delay_s"] for seed in range(SEED_COUNT))


def evaluate_plan(harness: Harness, network: str, plan: str) -> dict[float, Delays]:
    """Return the delays of the policy `plan` and its alternatives on `network`, by demand scale."""
    delays_by_scale = {}
    with tempfile.TemporaryDirectory() as directory:
        tool_delays_s = {
            plan_files: measure_sumo_delay(network, plan_files, 1.0)
            for plan_files in generate_sumo_tool_plans(network, Path(directory))
        }
        best_files = min(tool_delays_s, key=tool_delays_s.get)
        for scale in DEMAND_SCALES:
            plan_s, original_s = (
                measure_delay(harness, network, policy, demand_scale=scale)
                for policy in (plan, "uncontrolled")
            )
            tools_s = tool_delays_s[best_files]
            if scale != 1:
                tools_s = measure_sumo_delay(network, best_files, scale)
            label = f"{network} at {scale:.0%} demand: delay under the plan"
            detail = f"original program {original_s:.1f} s, SUMO's tools {tools_s:.1f} s"
            print_result(label, plan_s, " s", detail=detail)
            delays_by_scale[scale] = Delays(plan_s, original_s, tools_s)
    return delays_by_scale


def measure_restrictions(harness: Harness, network: str) -> None:
    """Print the delay of a baseline and of PPO on `network` under each of `RESTRICTIONS`."""
    for restriction, (baseline, params) in RESTRICTIONS.items():
        card = train_on_network(harness, network, algo="ppo", params=params)
        for name, policy in ((baseline, baseline), ("ppo", card.ref)):
            delay_s = measure_delay(harness, network, policy, **params)
            print_result(f"{network}, {restriction}: delay under {name}", delay_s, " s")


def print_summary(results: list[dict[float, Delays]]) -> None:
    """Print the plans' overall gain, given the `results` of `evaluate_plan` for each network."""
    for scale in DEMAND_SCALES:
        rows = [delays_by_scale[scale] for delays_by_scale in results]
        ratio = geometric_mean(row.plan_s / min(row.original_s, row.sumo_tools_s) for row in rows)
        label = f"{len(rows)} networks at {scale:.0%} demand"
        print_result(f"{label}: reduction from the better alternative", 100 - 100 * ratio, "%")
        worse_count = sum(row.plan_s > row.original_s for row in rows)
        print_result(f"{label}: plans worse than the original program", worse_count)


def main() -> None:
    """Search for a plan on each network, and evaluate it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=NETWORKS)
    parser.add_argument("--minutes", type=float, default=5, help="the budget of each search")
    parser.add_argument("--episodes", type=int, help="a reproducible budget, instead of --minutes")
    options = parser.parse_args()
    budget = {"minutes": options.minutes}
    if options.episodes:
        budget = {"decisions": options.episodes * DECISIONS_PER_EPISODE}
    results = []
    with open_harness() as harness:
        for network in options.networks:
            card = train_on_network(harness, network, algo="timing-plan", **budget)
            print_result(f"{network}: episodes, including validation", card.training.cost.episodes)
            results.append(evaluate_plan(harness, network, card.ref))
            if network in NETWORKS[:3]:
                measure_restrictions(harness, network)
    print_summary(results)


if __name__ == "__main__":
    main()
