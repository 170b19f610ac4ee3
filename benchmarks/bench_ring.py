"""The mean speed under the ring's policies, relative to uniform flow.

python -m benchmarks.bench_ring [shipped] [baselines] [training]
"""

import numpy as np

from benchmarks.harness import Harness, run_parts
from benchmarks.measurement import print_result

LENGTHS_M = range(220, 271, 10)


def evaluate_at_all_lengths(harness: Harness, policy: str, episode_count: int) -> None:
    """Print the scores of `policy` over `episode_count` episodes at each of `LENGTHS_M`."""
    runs = [
        harness.evaluate_policy("ring", policy, episode_count, length_m=length_m)
        for length_m in LENGTHS_M
    ]
    percentages = [100 * metrics["uniform_flow_share"].mean() for metrics in runs]
    detail = " ".join(f"{percentage:.1f}" for percentage in percentages)
    print_result(f"{policy}: uniform_flow_share", np.mean(percentages), "%", detail=detail)
    print_result("  at the worst length", min(percentages), "%")
    for name in ("tailgating_m", "collisions"):
        label = f"  episodes with nonzero {name}, of {episode_count * len(LENGTHS_M)}"
        print_result(label, sum(np.count_nonzero(metrics[name]) for metrics in runs))


def evaluate_shipped_policy(harness: Harness) -> None:
    """Evaluate `pretrained-ring`."""
    evaluate_at_all_lengths(harness, "pretrained-ring", 17)


def evaluate_baselines(harness: Harness) -> None:
    """Evaluate human drivers and the two rule-based controllers."""
    for policy in ("uncontrolled", "follower-stopper", "pi-saturation"):
        evaluate_at_all_lengths(harness, policy, 3)


def measure_training(harness: Harness) -> None:
    """Train the default recipe with three seeds, and print each result's scores and cost."""
    for seed in range(3):
        card, _ = harness.train_policy(scenario="ring", seed=seed, name=f"seed-{seed}")
        evaluate_at_all_lengths(harness, card.name, 3)
        cost = card.training.cost
        detail = f"{cost.wall_s:.0f} s on {cost.workers} workers"
        print_result("  simulated steps", cost.simulated_steps / 1e6, "M", detail=detail)


PARTS = {
    "shipped": evaluate_shipped_policy,
    "baselines": evaluate_baselines,
    "training": measure_training,
}

if __name__ == "__main__":
    run_parts(PARTS)
