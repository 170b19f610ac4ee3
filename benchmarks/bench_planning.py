"""The speed of POMCPOW on the highway, and on Tiger against the POMDPPlanners package."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np
from platformdirs import user_cache_path

from benchmarks.measurement import print_result, time_call
from gyoji.core.policy import Query
from gyoji.plan import Budget, Pomcpow
from gyoji.plan.examples.tiger import DISCOUNT, TIGER
from gyoji.workers.env import Env
from gyoji.workers.pool import get_shared_pool
from gyoji_scenarios.highway import highway

PEER_PACKAGES = ("POMDPPlanners==0.6.0", "anytree")
"""Installed without dependencies: its planner imports nothing else that gyoji lacks."""
PEER_DIRECTORY = user_cache_path("gyoji") / "pomdpplanners-0.6.0"
SIMULATION_COUNT, DEPTH, EXPLORATION, K, ALPHA = 10_000, 10, 100.0, 3.0, 0.5
ROUND_COUNT = 5


def create_peer_search() -> Callable[[], object]:
    """Return a function that runs one search with POMDPPlanners, installing it if necessary."""
    if not PEER_DIRECTORY.exists():
        print("Installing POMDPPlanners, which needs a C++ compiler and a few minutes", flush=True)
        install_command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*install_command, "--target", PEER_DIRECTORY, *PEER_PACKAGES], check=True)
    sys.path.append(str(PEER_DIRECTORY))
    from POMDPPlanners.core.belief import get_initial_belief
    from POMDPPlanners.environments.tiger_pomdp import TigerPOMDP
    from POMDPPlanners.planners.mcts_planners.pomcpow import POMCPOW
    from POMDPPlanners.utils.action_samplers import DiscreteActionSampler

    tiger = TigerPOMDP(discount_factor=DISCOUNT)
    planner = POMCPOW(
        environment=tiger,
        discount_factor=DISCOUNT,
        depth=DEPTH - 1,  # Its depth is zero-based, so its rollouts also have DEPTH steps.
        exploration_constant=EXPLORATION,
        k_o=K,
        alpha_o=ALPHA,
        k_a=3.0,
        alpha_a=0.5,
        action_sampler=DiscreteActionSampler(tiger.get_actions()),
        n_simulations=SIMULATION_COUNT,
        name="peer",
    )
    belief = get_initial_belief(tiger, n_particles=100)
    return lambda: planner.action(belief)


def create_gyoji_search() -> Callable[[], object]:
    """Return a function that runs one search with gyoji's POMCPOW."""
    planner = Pomcpow(depth=DEPTH, exploration=EXPLORATION, k=K, alpha=ALPHA)
    rng, belief = np.random.default_rng(0), [[0], [1]] * 50
    return lambda: planner.plan(TIGER, belief, rng, Budget(iterations=SIMULATION_COUNT))


def time_highway_decisions(episode_count: int = 8) -> Iterator[float]:
    """Yield the seconds of each `act` call in `episode_count` episodes, with its belief update."""
    policy = next(baseline for baseline in highway.baselines if baseline.card.name == "pomcpow")
    policy.preload()
    env = Env(get_shared_pool().get_task_process(highway, highway.params(search_iterations=1000)))
    for seed in range(episode_count):
        step, state = env.reset(seed), None
        while not step.ended:
            query = Query(
                observation=step.observation,
                action_mask=step.action_mask,
                state=state,
                structure=env.layout.structure,
                seed=(seed, step.step),
            )
            start_s = time.perf_counter()
            decision = policy.act(query)
            yield time.perf_counter() - start_s
            step, state = env.step(decision.action), decision.state
    env.close()


def main() -> None:
    """Print the highway's decision latency, then both packages' simulation rates on Tiger."""
    latencies_ms = [1000 * seconds for seconds in time_highway_decisions()]
    label, detail = "highway, pomcpow, 1,000 iterations", f"{len(latencies_ms)} decisions"
    print_result(f"{label}: median latency", statistics.median(latencies_ms), " ms")
    print_result(f"{label}: maximum latency", max(latencies_ms), " ms", detail=detail)

    searches = create_gyoji_search(), create_peer_search()
    _warm_up, *rounds = [list(map(time_call, searches)) for _ in range(1 + ROUND_COUNT)]
    gyoji_rate, peer_rate = SIMULATION_COUNT / np.median(rounds, axis=0)
    label = "Tiger: POMCPOW simulation rate relative to POMDPPlanners"
    detail = f"{gyoji_rate:,.0f} against {peer_rate:,.0f} per second"
    print_result(label, gyoji_rate / peer_rate, "×", detail=detail)


if __name__ == "__main__":
    main()
