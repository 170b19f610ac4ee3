from itertools import pairwise

import numpy as np
import pytest
from scipy import stats

from gyoji.core.policy import Query
from gyoji_scenarios.zones.baselines import BASELINES, ShortestPath
from gyoji_scenarios.zones.params import FEATURE_NAMES
from tests.support.zones import start_batch


def follow_shortest_paths(batch, pace):
    policy = ShortestPath(pace)
    while not batch.ended:
        decisions = batch.observe_deciding_agents()
        query = Query(observation=decisions.observation, action_mask=decisions.action_mask)
        batch.step(policy.act(query).action)
    return batch.traffic.compute_metrics()


def build_corridor(*zones, **overrides):
    """Return a path graph a, b, … of `zones`, with a trip from the first to the last."""
    names = "abcdef"[: len(zones)]
    return {
        "zones": [{"id": name, **zone} for name, zone in zip(names, zones, strict=True)],
        "links": list(pairwise(names)),
        "trips": [[names[0], names[-1]]],
        **overrides,
    }


@pytest.mark.parametrize(("crossing", "pace"), [(1, 0.3), (1, 0.8), (2, 0.5)])
def test_crossing_times_are_binomial(crossing, pace):
    batch = start_batch(
        {"graph": build_corridor({"crossing": crossing}, {}), "agents": 1}, seeds=range(1000)
    )
    times = [metrics["sum_of_costs"] for metrics in follow_shortest_paths(batch, pace)]
    probabilities = stats.binom.pmf(range(4 * crossing + 1), 4 * crossing, pace)
    counts = np.bincount(np.array(times, int) - crossing, minlength=len(probabilities))
    assert stats.chisquare(counts, len(times) * probabilities).pvalue > 0.001


@pytest.mark.parametrize("pace", [0, 0.25, 0.6, 1])
def test_shortest_paths_cost_their_hops_times_the_mean_crossing(pace):
    batch = start_batch({"size": 10, "agents": 1000})
    (row, column), (goal_row, goal_column) = (
        np.divmod(zones, 10) for zones in (batch.traffic.zone, batch.traffic.goal)
    )
    hops = (abs(row - goal_row) + abs(column - goal_column)).sum()
    cost = follow_shortest_paths(batch, pace)[0]["sum_of_costs"]
    std = np.sqrt(hops * 4 * pace * (1 - pace))
    assert cost == pytest.approx((1 + 4 * pace) * hops, abs=3.5 * std)


def test_paced_baseline_scores_higher_on_the_default_map():
    def compute_mean_return(policy):
        episodes = follow_shortest_paths(start_batch({}, seeds=range(40)), policy.pace)
        return np.mean([metrics["return"] for metrics in episodes])

    full_speed, paced = map(compute_mean_return, BASELINES)
    assert paced > full_speed + 100


@pytest.mark.parametrize(("capacity", "overflows"), [(3, 0), (2, 5)])
def test_overflow_counts_once_per_step_and_penalizes_each_agent(capacity, overflows):
    batch = start_batch({"graph": build_corridor({}, {"capacity": capacity}, {}), "agents": 3})
    (metrics,) = follow_shortest_paths(batch, pace=1)
    assert metrics["congestion"] == overflows
    assert metrics["return"] == 3 * (100 - 10 - 50 * overflows)


def test_arrived_agents_use_no_capacity():
    batch = start_batch({"graph": build_corridor({}, {"capacity": 1}), "agents": 3})
    assert follow_shortest_paths(batch, pace=0)[0]["congestion"] == 0


def test_agent_that_times_out_is_stranded_and_costs_the_horizon():
    batch = start_batch({"graph": build_corridor({}, {}, {}), "horizon_s": 7})
    (metrics,) = follow_shortest_paths(batch, pace=1)
    assert (metrics["stranded"], metrics["sum_of_costs"]) == (1, 7)


def test_episodes_in_one_batch_are_independent():
    variants = [{"size": 4, "agents": 6, "horizon_s": 4}, {"size": 6, "storeys": 2, "agents": 20}]
    batched = follow_shortest_paths(start_batch(*variants, seeds=range(4)), pace=0)
    separate = [
        follow_shortest_paths(start_batch(variants[n % 2], seeds=[n]), pace=0)[0] for n in range(4)
    ]
    assert batched == separate


def test_instance_fixes_capacities_and_trips_but_not_crossing_times():
    batch = start_batch({"instance": 3}, seeds=range(5))
    costs = [metrics["sum_of_costs"] for metrics in follow_shortest_paths(batch, pace=0.5)]
    first, *others = batch.traffic.instances
    for attribute in "capacity", "starts", "goals":
        assert all(
            np.array_equal(getattr(first, attribute), getattr(other, attribute)) for other in others
        )
    assert len(set(costs)) > 1


def test_two_storey_trips_cross_the_map_and_change_storey():
    batch = start_batch({"size": 6, "storeys": 2, "agents": 50})
    instance = batch.traffic.instances[0]
    (storey, row, _), (goal_storey, goal_row, _) = (
        np.unravel_index(zones, (2, 6, 6)) for zones in (instance.starts, instance.goals)
    )
    assert (storey != goal_storey).all()
    assert (abs(row - goal_row) == 5).all()
    capacity = instance.capacity.reshape(2, 6, 6)
    assert np.isinf(capacity[:, [0, 5]]).all()
    assert {*capacity[:, 1:5].ravel()} == {1, 2, 3}


def test_agent_observes_only_adjacent_loads():
    def observe_first_agent(other_start):
        trips = [["a", "d"], [other_start, "d"]]
        batch = start_batch({"graph": build_corridor({}, {"capacity": 1}, {}, {}, trips=trips)})
        return dict(zip(FEATURE_NAMES, batch.observe_deciding_agents().observation[0], strict=True))

    near, far = observe_first_agent("b"), observe_first_agent("c")
    changed = {name for name in FEATURE_NAMES if near[name] != far[name]}
    assert changed == {"choice0.heads", "choice0.fullness", "choice0.full"}
    assert far["choice0.heads"] == 0


def test_choice_from_which_the_goal_cannot_be_reached_is_masked():
    graph = build_corridor({}, {}, {}, links=[["a", "b"], ["a", "c"]], directed=True)
    batch = start_batch({"graph": graph})
    decisions = batch.observe_deciding_agents()
    assert np.flatnonzero(decisions.action_mask[0]).tolist() == [1]
    assert np.isfinite(decisions.observation).all()


def test_random_trips_on_a_directed_graph_are_feasible():
    graph = build_corridor({}, {}, {}, {}, links=[["a", "b"], ["d", "c"]], directed=True, trips=[])
    (metrics,) = follow_shortest_paths(start_batch({"graph": graph, "agents": 40}), pace=0)
    assert (metrics["stranded"], metrics["sum_of_costs"]) == (0, 40)
