"""The planners' returns on the Light Dark problem, next to the published returns.

`python -m benchmarks.light_dark [FACTOR]` multiplies the episode counts by FACTOR.
"""

import sys
import time
from collections.abc import Callable

import numpy as np

from gyoji.evaluation.intervals import estimate_mean
from gyoji.plan import Budget, PftDpw, Pomcp, Pomcpow
from gyoji.plan.examples.light_dark import (
    MAX_POSITION,
    light_dark,
    run_episode,
    solve_fully_observable,
)

PROBLEM, FULLY_OBSERVED_SOLUTION = light_dark(), solve_fully_observable()


def create_search_policy(
    planner: Pomcpow | PftDpw | Pomcp, iterations: int
) -> Callable[[np.ndarray, np.random.Generator], int]:
    """Return a function that selects an action by running `planner` for `iterations`."""
    budget = Budget(iterations=iterations)
    return lambda belief, rng: planner.plan(PROBLEM, belief, rng, budget).action


def select_qmdp_action(belief: np.ndarray, _rng: np.random.Generator) -> int:
    """Return the exact QMDP action for `belief`, which has one position per row."""
    return FULLY_OBSERVED_SOLUTION.qmdp(belief[:, 0].astype(int) + MAX_POSITION)


def main() -> None:
    """Print each planner's mean return. Slower planners run fewer episodes."""
    factor = int(sys.argv[1]) if sys.argv[1:] else 1
    pomcpow = Pomcpow(exploration=90, k=5, alpha=1 / 15)
    pft_dpw = PftDpw(exploration=100, k=4, particles=20)
    for name, policy, episode_count, published_return in [
        ("POMCPOW", create_search_policy(pomcpow, 20_000), 120, 56.1),
        ("PFT-DPW", create_search_policy(pft_dpw, 2000), 400, 57.2),
        ("QMDP", select_qmdp_action, 400, -6.4),
        ("POMCP-DPW", create_search_policy(Pomcp(exploration=100, k=4), 20_000), 20, -7.3),
    ]:
        start_s = time.process_time()
        returns = estimate_mean(
            [run_episode(PROBLEM, policy, seed) for seed in range(factor * episode_count)]
        )
        cost = f"{factor * episode_count} episodes, {time.process_time() - start_s:.0f} CPU s"
        print(f"{name:<10} {returns!s:<24} published {published_return:>5}   {cost}", flush=True)


if __name__ == "__main__":
    main()
