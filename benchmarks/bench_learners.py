"""Scores of the recipes from scratch: PPO and TRPO on the ring, and three algorithms on a grid.

The budgets are in decisions, so the results do not depend on the machine's speed.
"""

from benchmarks.harness import Harness, open_harness
from benchmarks.measurement import print_result
from gyoji.evaluation.intervals import estimate_mean

GRID_PARAMS = {"rows": 2, "cols": 2}
GRID_METRICS = ("delay_s", "max_wait_s", "teleports", "collisions")
SEED_COUNT = 5


def train_on_ring(harness: Harness, algorithm: str) -> None:
    """Train `algorithm` on the ring, and print the scores and the cost on its card."""
    card, _ = harness.train_policy(scenario="ring", algo=algorithm)
    metrics, step_count = card.scores.metrics, card.training.cost.simulated_steps
    detail = f"tailgating {metrics['tailgating_m']} m, collisions {metrics['collisions']}"
    percentage = 100 * metrics["uniform_flow_share"].mean
    print_result(f"ring, {algorithm}: uniform_flow_share", percentage, "%", detail=detail)
    print_result(f"ring, {algorithm}: simulated steps", step_count / 1e6, "M")


def evaluate_on_grid(harness: Harness, policy: str) -> None:
    """Print the delay and the safety metrics of `policy` on the 2×2 grid."""
    metrics = harness.evaluate_policy("grid", policy, SEED_COUNT, **GRID_PARAMS)
    detail = ", ".join(f"{name} {estimate_mean(metrics[name].tolist())}" for name in GRID_METRICS)
    print_result(f"2×2 grid, {policy}: delay", metrics["delay_s"].mean(), " s", detail=detail)


def main() -> None:
    """Train and evaluate each recipe with seed 0."""
    with open_harness() as harness:
        for algorithm in ("ppo", "trpo"):
            train_on_ring(harness, algorithm)
        evaluate_on_grid(harness, "uncontrolled")
        for algorithm in ("ppo", "iql", "maddpg"):
            card, _ = harness.train_policy(scenario="grid", algo=algorithm, params=GRID_PARAMS)
            evaluate_on_grid(harness, card.name)


if __name__ == "__main__":
    main()
