"""The speed of the zone model, and the scores of the routing policies.

python -m benchmarks.bench_zones [speed] [scores] [sumo] [training] [--policy NAME]...

Only `speed` and `training` run by default.
"""

import argparse
import random
import time
from collections.abc import Mapping, Sequence

import numpy as np

from benchmarks.harness import Harness, open_harness
from benchmarks.measurement import print_result
from gyoji.core.arrays import Metrics
from gyoji.core.episode import SCORING_SEEDS, VALIDATION_SEEDS
from gyoji.core.policy import Policy, Query
from gyoji.evaluation.intervals import estimate_mean
from gyoji.store.catalog import Catalog
from gyoji.workers.executor import open_executor
from gyoji_scenarios.zones.baselines import ShortestPath
from gyoji_scenarios.zones.maps import Instance, build_sampler
from gyoji_scenarios.zones.model import EpisodeBatch
from gyoji_scenarios.zones.params import ZonesParams

MAPS = (
    *({"size": size, "agents": agents} for size, agents in ((4, 2), (4, 6), (8, 6), (8, 20))),
    *({"size": size, "agents": agents} for size, agents in ((10, 10), (10, 30), (16, 60))),
    {"size": 6, "storeys": 2, "agents": 12},
)
INSTANCE_COUNT = 5
CANDIDATE_PACES = (0, 0.03, 0.06, 0.1, 0.15, 0.25)
SPEED_TEST_PACE = 0.1
SUMO_CASES = ({"agents": 200, "demand_scale": 1}, {"agents": 500, "demand_scale": 0})

type ParamValues = Mapping[str, int]
type MetricArrays = Mapping[str, np.ndarray]


def start_batch(variants: Sequence[ParamValues], seeds: Sequence[int]) -> EpisodeBatch:
    """Return one episode for each of `seeds`, cycling through the parameter `variants`."""
    samplers = [build_sampler(ZonesParams.parse(params), None) for params in variants]
    return EpisodeBatch(samplers, seeds)


def run_episodes(batch: EpisodeBatch, policy: Policy) -> list[Metrics]:
    """Run the episodes of `batch` to their end under `policy`, and return their metrics."""
    while not batch.ended:
        decisions = batch.observe_deciding_agents()
        query = Query(observation=decisions.observation, action_mask=decisions.action_mask)
        batch.step(policy.act(query).action if len(decisions.agents) else np.zeros((0, 2)))
    return batch.traffic.compute_metrics()


def time_vectorised_agent_step(params: ParamValues, episode_count: int) -> float:
    """Return the CPU seconds per agent-step over `episode_count` episodes with `params`.

    The time covers observing, shortest-path routing and stepping, but not sampling the instances.
    """
    batch, policy = start_batch([params], range(episode_count)), ShortestPath(SPEED_TEST_PACE)
    start_s = time.process_time()
    episodes = run_episodes(batch, policy)
    return (time.process_time() - start_s) / sum(metrics["sum_of_costs"] for metrics in episodes)


def time_python_episode(instance: Instance) -> tuple[float, int]:
    """Run `instance` as a Python loop over agents; return its CPU seconds and agent-step count."""
    graph, capacity = instance.graph, instance.capacity.tolist()
    neighbours = [[n for n in row if n != z] for z, row in enumerate(graph.neighbors.tolist())]
    distances = graph.compute_distances(instance.goals, graph.crossing_steps).tolist()
    weighted_distances = graph.compute_distances(
        instance.goals, 1 + 4 / instance.capacity**2
    ).tolist()
    zone, goal = instance.starts.tolist(), instance.goals.tolist()
    agent_count, rng = len(zone), random.Random(0)
    previous_zone, next_zone = zone[:], zone[:]
    remaining_steps, rewards = [0] * agent_count, [0.0] * agent_count
    occupancy = np.bincount(zone, minlength=len(capacity)).tolist()

    def compute_zone_features(z: int) -> list[float]:
        count, limit = occupancy[z], capacity[z]
        return [1 / limit, min(count / 3, 3), min(count / limit, 3), count >= limit]

    def compute_observation(a: int) -> list[float]:
        z, choices = zone[a], neighbours[zone[a]]
        distance, weighted = distances[a], weighted_distances[a]
        row = compute_zone_features(z)
        row += [1, min(distance[z] / 10, 3), min(step / 20, 3)]
        row += [a / agent_count, agent_count / len(capacity)]
        min_distance = min([distance[n] for n in choices])
        min_weighted = min([weighted[n] for n in choices])
        for n in choices:
            row += compute_zone_features(n)
            row += [
                min((distance[n] - min_distance) / 2, 3),
                min((weighted[n] - min_weighted) / 2, 3),
            ]
            row += [n == goal[a], n == previous_zone[a]]
        return row

    start_s, active_agents, step, agent_steps = time.process_time(), list(range(agent_count)), 0, 0
    while active_agents:
        for a in active_agents:
            if not remaining_steps[a]:
                detours = compute_observation(a)[13::8]
                next_zone[a] = neighbours[zone[a]][detours.index(min(detours))]
                remaining_steps[a] = 1 + sum([rng.random() < SPEED_TEST_PACE for _ in range(4)])
        for a in active_agents:
            remaining_steps[a] -= 1
            if not remaining_steps[a]:
                occupancy[zone[a]] -= 1
                previous_zone[a], zone[a] = zone[a], next_zone[a]
                occupancy[zone[a]] += zone[a] != goal[a]
        for a in active_agents:
            z = zone[a]
            rewards[a] = 99 if z == goal[a] else -1 - 50 * (occupancy[z] > capacity[z])
        step, agent_steps = step + 1, agent_steps + len(active_agents)
        active_agents = [a for a in active_agents if zone[a] != goal[a]]
    return time.process_time() - start_s, agent_steps


def measure_speed() -> None:
    """Compare the vectorised model with a Python loop, and measure how it scales with agents."""
    params, episode_count = {"size": 10, "agents": 30}, 128
    batch = start_batch([params], range(episode_count))
    vectorised_s = python_s = np.inf
    for _ in range(3):
        vectorised_s = min(vectorised_s, time_vectorised_agent_step(params, episode_count))
        cpu_s, agent_steps = np.sum(list(map(time_python_episode, batch.traffic.instances)), axis=0)
        python_s = min(python_s, cpu_s / agent_steps)
    label = "agent-step throughput relative to a Python loop"
    detail = f"{1 / vectorised_s:,.0f} against {1 / python_s:,.0f} per second"
    print_result(label, python_s / vectorised_s, "×", detail=detail)

    step_s = {
        count: min(time_vectorised_agent_step({"size": 32, "agents": count}, 8) for _ in range(3))
        for count in (125, 250, 500, 1000)
    }
    label = "time per agent-step with 1,000 agents relative to 125"
    detail = ", ".join(f"{count}: {1e9 * seconds:.0f} ns" for count, seconds in step_s.items())
    print_result(label, step_s[1000] / step_s[125], "×", detail=detail)


def count_episodes_per_instance(params: ParamValues) -> int:
    """Return the episode count for the map `params`, which is lower for larger fleets."""
    return min(200, 1500 // params["agents"])


def tune_shortest_path(params: ParamValues) -> ShortestPath:
    """Return the baseline with the best pace for the map `params`, on validation seeds."""

    def compute_mean_return(policy: ShortestPath) -> float:
        seeds = VALIDATION_SEEDS[: 2 * count_episodes_per_instance(params)]
        episodes = run_episodes(start_batch([params], seeds), policy)
        return np.mean([metrics["return"] for metrics in episodes])

    return max(map(ShortestPath, CANDIDATE_PACES), key=compute_mean_return)


def evaluate_by_instance(params: ParamValues, policy: Policy) -> MetricArrays:
    """Return the means of `policy` on the map `params`, with shape (INSTANCE_COUNT,) by metric."""
    variants = [{**params, "instance": index} for index in range(INSTANCE_COUNT)]
    seeds = SCORING_SEEDS[: INSTANCE_COUNT * count_episodes_per_instance(params)]
    episodes = run_episodes(start_batch(variants, seeds), policy)
    return {
        name: np.reshape([metrics[name] for metrics in episodes], (-1, INSTANCE_COUNT)).mean(axis=0)
        for name in ("return", "sum_of_costs", "congestion", "stranded")
    }


def print_estimates(policy_name: str, metrics: MetricArrays) -> None:
    """Print one row with `policy_name` and the confidence interval of each of `metrics`."""
    cells = (f"{name} {estimate_mean(values.tolist())!s:<16}" for name, values in metrics.items())
    print(f"  {policy_name:<28}", *cells)


def print_congestion_reduction(
    policy_name: str, baseline: MetricArrays, learned: MetricArrays
) -> None:
    """Print how much lower the congestion in `learned` is than in `baseline`, if that has any."""
    if baseline_congestion := baseline["congestion"].mean():
        reduction = 100 * (1 - learned["congestion"].mean() / baseline_congestion)
        print_result(f"  congestion reduction under {policy_name}", reduction, "%")


def measure_scores(policy_names: Sequence[str]) -> None:
    """Compare the stored policies `policy_names` with the tuned baseline on each of `MAPS`."""
    policies = {name: Catalog().get_policy(name) for name in policy_names}
    for params in MAPS:
        baseline = tune_shortest_path(params)
        candidates = {f"shortest-path, pace {baseline.pace:g}": baseline, **policies}
        results = [evaluate_by_instance(params, policy) for policy in candidates.values()]
        print(params)
        for name, metrics in zip(candidates, results, strict=True):
            print_estimates(name, metrics)
        print_congestion_reduction(policy_names[0], results[0], results[1])


def measure_sumo_scores(policy_name: str) -> None:
    """Compare the stored policy `policy_name` with two baselines on each of `SUMO_CASES`."""
    with open_executor() as executor:
        harness = Harness(executor)
        for case in SUMO_CASES:
            print(case)
            for policy in "shortest-path", "uncontrolled", policy_name:
                metrics = harness.evaluate_policy(
                    "zones", policy, INSTANCE_COUNT, network="grid", simulator="sumo", **case
                )
                columns = ("travel_s", "congestion", "stranded")
                print_estimates(policy, {name: metrics[name] for name in columns})


def measure_training() -> None:
    """Train DCRL from scratch on one map with one worker, and compare it with the baseline."""
    params = {"size": 10, "storeys": 1, "agents": 30}
    with open_harness(1) as harness:
        card, _ = harness.train_policy(scenario="zones", params=params)
        learned = evaluate_by_instance(params, harness.catalog.get_policy(card.ref))
    print_result("training dcrl on 10×10 with 30 agents", card.training.cost.wall_s / 60, " min")
    baseline = evaluate_by_instance(params, tune_shortest_path(params))
    print_congestion_reduction(card.name, baseline, learned)


def main() -> None:
    """Run the parts that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "training"])
    parser.add_argument("--policy", action="append", default=[], help="default: pretrained-zones")
    arguments = parser.parse_args()
    policy_names = arguments.policy or ["pretrained-zones"]
    parts = {
        "speed": measure_speed,
        "training": measure_training,
        "scores": lambda: measure_scores(policy_names),
        "sumo": lambda: measure_sumo_scores(policy_names[0]),
    }
    for name in arguments.parts:
        parts[name]()


if __name__ == "__main__":
    main()
