"""The EMS vehicle's travel time under each policy, and under the best stopping position.

python -m benchmarks.bench_ems [gains] [search]
"""

import numpy as np

from benchmarks.harness import Harness, run_parts
from benchmarks.measurement import print_result
from gyoji.core.policy import Policy
from gyoji_scenarios.ems import QueueSplit

POLICIES = ("queue-split", "pretrained-ems")
EPISODE_COUNT, SEARCH_EPISODE_COUNT = 100, 15
STOP_DISTANCES_M = range(0, 176, 7)


def create_stop_policy(distance_m: float) -> Policy:
    """Return a policy that waits `distance_m` before the stop line for the EMS vehicle to merge.

    If the AV is already closer than that, it stops as soon as it can.
    """
    return QueueSplit(split_ratio=0, margin_m=distance_m, max_lead_m=np.inf)


def measure_gains(harness: Harness) -> None:
    """Measure the travel time that each policy saves, grouped by the AV's initial position."""
    baseline = harness.evaluate_policy("ems", "uncontrolled", EPISODE_COUNT)
    group_masks = {
        "behind": baseline["av_places_behind"] > 0,
        "level with or ahead of": baseline["av_places_behind"] <= 0,
        "within 5 positions of": abs(baseline["av_places_behind"]) <= 5,
    }
    for policy in POLICIES:
        metrics = harness.evaluate_policy("ems", policy, EPISODE_COUNT)
        for group, mask in group_masks.items():
            before_s, after_s = baseline["ems_travel_s"][mask], metrics["ems_travel_s"][mask]
            delays_s = baseline["delay_s"][mask].mean(), metrics["delay_s"][mask].mean()
            print_result(
                f"{policy}: EMS time saved, AV {group} it",
                100 * (1 - after_s.mean() / before_s.mean()),
                "%",
                detail=f"{before_s.mean():.1f} to {after_s.mean():.1f} s, n={mask.sum()}, "
                f"{(after_s > before_s + 1).sum()} more than 1 s worse; "
                f"delay {delays_s[0]:.1f} to {delays_s[1]:.1f} s",
            )
        print_result("  collisions", metrics["collisions"].sum())


def compare_with_exhaustive_search(harness: Harness) -> None:
    """Compare each policy with the best of `STOP_DISTANCES_M` or not stopping, per episode."""

    def measure_travel_times(policy: Policy | str) -> np.ndarray:
        return harness.evaluate_policy("ems", policy, SEARCH_EPISODE_COUNT)["ems_travel_s"]

    candidates = ["uncontrolled", *map(create_stop_policy, STOP_DISTANCES_M)]
    best_s = np.min([measure_travel_times(policy) for policy in candidates], axis=0).mean()
    for policy in POLICIES:
        mean_s = measure_travel_times(policy).mean()
        label = f"{policy}: EMS time above the best stopping position"
        detail = f"{mean_s:.1f} against {best_s:.1f} s"
        print_result(label, 100 * (mean_s / best_s - 1), "%", detail=detail)


if __name__ == "__main__":
    run_parts({"gains": measure_gains, "search": compare_with_exhaustive_search})
