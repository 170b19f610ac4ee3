"""The vectorized zone model: agent positions, observations, rewards and random crossing times.

A batch of instances is stored as one disconnected graph. No array has an episode axis, so the
episodes of a batch can differ in map and fleet size.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gyoji.core.arrays import Array, Metrics
from gyoji_scenarios.zones.maps import Instance, InstanceSampler
from gyoji_scenarios.zones.params import (
    AGENT_FEATURES,
    CHOICE_COUNT,
    CHOICE_FEATURES,
    FEATURE_NAMES,
    ZONE_FEATURES,
    ZonesParams,
)

MAX_DELAY_FACTOR = 4
"""A zone of c steps takes c + Binomial(MAX_DELAY_FACTOR × c, pace) steps to cross."""
_LOW_CAPACITY_PENALTY = 4.0
"""For `roomy_detour`, a zone costs 1 + this / capacity² times its crossing time."""
_MAX_FEATURE = 3.0
"""Features are clipped here, so that an unfamiliar map stays near the training distribution."""
_AGENT_SIZE, _ZONE_SIZE = len(AGENT_FEATURES), len(ZONE_FEATURES)


class Traffic:
    """The zones and agents of `instances`, independent of what moves the agents.

    Zone and agent indices are unique across all instances. A per-zone array has shape (zones,),
    and a per-agent array (agents,).

    Attributes:
        neighbors: The zone that each choice leads to, with shape (zones, highest degree).
        crossing_steps: Per zone, the steps to cross it at pace 0.
        capacity: Per zone, the load above which it is congested.
        loads: Per zone, the number of agents or vehicles in it.
        episode: Per agent, the index of its instance.
        zone: Per agent, its current zone. `previous_zone` and `goal` have the same shape.
        traveling: Per agent, whether it has neither arrived nor reached the horizon.
        arrived: Per agent, whether it has reached its goal.
        step_count: The number of completed steps.
    """

    def __init__(self, instances: Sequence[Instance]) -> None:
        self.instances = instances
        graphs = [instance.graph for instance in instances]
        zone_counts = np.array([len(graph.names) for graph in graphs])
        fleet_sizes = np.array([len(instance.starts) for instance in instances])
        zone_offsets = zone_counts.cumsum() - zone_counts
        self._zone_episode = np.arange(len(instances)).repeat(zone_counts)
        self.episode = episode = np.arange(len(instances)).repeat(fleet_sizes)

        neighbors = np.concatenate([graph.neighbors for graph in graphs])
        neighbors += zone_offsets.repeat(zone_counts)[:, None]
        max_degree = (neighbors != np.arange(len(neighbors))[:, None]).sum(axis=1).max()
        self.neighbors = np.ascontiguousarray(neighbors[:, :max_degree])
        self.crossing_steps = np.concatenate([graph.crossing_steps for graph in graphs])
        self.capacity = np.concatenate([instance.capacity for instance in instances])
        self._narrowness = (1 / self.capacity).astype(np.float32)

        offset = zone_offsets[episode]
        self.zone = np.concatenate([instance.starts for instance in instances]) + offset
        self.goal = np.concatenate([instance.goals for instance in instances]) + offset
        self.previous_zone = self.zone.copy()
        # Lengths are observed in units of the map's mean crossing time, to suit any map.
        self._unit = np.array([g.crossing_steps.mean() for g in graphs], np.float32)[episode]
        self._rank = np.concatenate([np.arange(size) / size for size in fleet_sizes])
        self._crowding = np.minimum(fleet_sizes / zone_counts, 1)[episode]
        self._distances, self._distance_offsets = _build_distance_tables(instances)
        self._distance_offsets -= offset

        self._horizon = np.array([_count_horizon_steps(i.params) for i in instances])[episode]
        self.step_count = 0
        self.traveling = np.ones(len(self.zone), np.bool_)
        self.arrived = ~self.traveling
        self.loads = self._count_agents()
        self._travel_steps, self._congested_steps = np.zeros((2, len(self.zone)), np.int64)
        self._overflow_steps = np.zeros(len(self.capacity), np.int64)

    def move_agents(self, agents: Array, zones: Array) -> None:
        """Move `agents` to `zones`. Both are index arrays with the same shape (count,)."""
        self.previous_zone[agents] = self.zone[agents]
        self.zone[agents] = zones

    def finalize_step(self, loads: Array | None = None) -> dict[str, Array]:
        """End a step, and return the unweighted reward terms, each with shape (agents,).

        `loads` is the vehicle count per zone, with shape (zones,), if there is other traffic. By
        default the traveling agents are counted.
        """
        self.step_count += 1
        was_active = self.traveling
        arriving = was_active & (self.zone == self.goal)
        self.arrived |= arriving
        self.traveling = was_active & ~arriving
        self.loads = self._count_agents() if loads is None else loads
        over_capacity = self.loads > self.capacity
        congested = self.traveling & over_capacity[self.zone]
        self._travel_steps += was_active
        self._congested_steps += congested
        self._overflow_steps += over_capacity
        self.traveling &= self.step_count < self._horizon
        return {"time": 0.0 - was_active, "arrival": 1.0 * arriving, "congestion": 0.0 - congested}

    def get_distances(self, agents: Array | int, zones: Array) -> Array:
        """Return the minimum steps from entering a zone to reaching an agent's goal.

        Args:
            agents: One agent index, or one per entry of `zones`.
            zones: The zone indices, with shape (count,).

        Returns:
            The step counts, with shape (count,); infinity where the goal is unreachable.
        """
        steps: Array = self._distances[0].take(self._distance_offsets[agents] + zones)
        return steps

    def observe_agents(self, agents: Array) -> tuple[Array, Array]:
        """Return the observations and the action masks of `agents`, as if each were deciding.

        The shapes are (len(agents), len(FEATURE_NAMES)) and (len(agents), CHOICE_COUNT).
        """
        # The arrays are built transposed, so that each feature is written contiguously.
        zone, unit = self.zone[agents], self._unit[agents]
        next_zones = np.ascontiguousarray(self.neighbors.take(zone, axis=0).T)
        distances = self._distances.take(self._distance_offsets[agents] + next_zones, axis=1)
        is_allowed = (next_zones != zone) & (distances[0] < np.inf)
        distances = np.where(is_allowed, distances, np.finfo(np.float32).max)
        zone_features = self._compute_zone_features()

        features = np.zeros((len(FEATURE_NAMES), len(agents)), np.float32)
        features[:_ZONE_SIZE] = zone_features.take(zone, axis=1)
        own = features[_ZONE_SIZE:_AGENT_SIZE]
        own[0] = 1
        own[1] = np.minimum(self.get_distances(agents, zone) / (10 * unit), _MAX_FEATURE)
        own[2] = np.minimum(self.step_count / (20 * unit), _MAX_FEATURE)
        own[3], own[4] = self._rank[agents], self._crowding[agents]

        blocks = features[_AGENT_SIZE:].reshape(CHOICE_COUNT, len(CHOICE_FEATURES), len(agents))
        choices = blocks[: len(next_zones)].swapaxes(0, 1)
        choices[:_ZONE_SIZE] = zone_features.take(next_zones, axis=1)
        detours = distances - distances.min(axis=1, keepdims=True)
        choices[_ZONE_SIZE : _ZONE_SIZE + 2] = np.minimum(detours / (2 * unit), _MAX_FEATURE)
        choices[_ZONE_SIZE + 2] = distances[0] == 0
        choices[_ZONE_SIZE + 3] = next_zones == self.previous_zone[agents]
        choices *= is_allowed

        mask = np.zeros((CHOICE_COUNT, len(agents)), np.bool_)
        mask[: len(next_zones)] = is_allowed
        return features.T, mask.T

    def compute_metrics(self) -> list[Metrics]:
        """Return each episode's metrics. An agent that does not arrive costs the whole horizon."""
        overflows = np.bincount(self._zone_episode, self._overflow_steps)
        per_agent = self._travel_steps, self._congested_steps, self.arrived
        totals = np.column_stack([np.bincount(self.episode, counts) for counts in per_agent])
        metrics = []
        for episode, instance in enumerate(self.instances):
            params, (steps, congested, arrived) = instance.params, totals[episode]
            terms = {"time": -steps, "arrival": arrived, "congestion": -congested}
            metrics.append(
                {
                    "return": sum(w * terms[name] for name, w in params.reward_weights.items()),
                    "sum_of_costs": steps * params.decision_s,
                    "congestion": overflows[episode],
                    "stranded": params.fleet_size - arrived,
                    "travel_s": steps * params.decision_s / params.fleet_size,
                }
            )
        return metrics

    def _count_agents(self) -> Array:
        return np.bincount(self.zone[self.traveling], minlength=len(self.capacity))

    def _compute_zone_features(self) -> Array:
        loads = self.loads.astype(np.float32)
        heads = np.minimum(loads / 3, _MAX_FEATURE)
        fullness = np.minimum(loads * self._narrowness, _MAX_FEATURE)
        return np.stack([self._narrowness, heads, fullness, self.loads >= self.capacity])


@dataclass(frozen=True, slots=True)
class DecisionBatch:
    """The agents that decide in the next step, with one row each.

    Attributes:
        agents: The agent indices, with shape (rows,).
        observation: `AGENT_FEATURES`, then a block of `CHOICE_FEATURES` for each choice, with shape
            (rows, len(FEATURE_NAMES)).
        action_mask: The allowed choices, with shape (rows, CHOICE_COUNT).
        distance: The minimum number of steps to the goal, with shape (rows,).
    """

    agents: Array
    observation: Array
    action_mask: Array
    distance: Array


@dataclass(frozen=True, slots=True)
class BatchStep:
    """The result of `EpisodeBatch.step`.

    `successes` and `trials` have shape (deciding agents,), and the rewards (agents,).

    Attributes:
        successes: Per deciding agent, its delay in steps, sampled from Binomial(`trials`, pace).
        trials: Per deciding agent, its maximum delay in steps.
        reward_terms: Per agent, the unweighted reward terms.
        reward: Per agent, the weighted sum of `reward_terms`.
        episode_count: The number of episodes that were still running.
    """

    successes: Array
    trials: Array
    reward_terms: dict[str, Array]
    reward: Array
    episode_count: int


class EpisodeBatch:
    """Episodes of the zone model that run in lockstep.

    Args:
        samplers: The maps. Episodes cycle through them.
        seeds: One seed per episode.
        first_index: The position in the cycle of the first episode.

    Attributes:
        deciding_agents: The indices of the agents that entered a zone in the last step, with
            shape (count,).
        exit_step: The step count at which each agent's current crossing ends, with shape (agents,).
    """

    def __init__(
        self, samplers: Sequence[InstanceSampler], seeds: Sequence[int], first_index: int = 0
    ) -> None:
        instances = [
            samplers[index % len(samplers)].sample_instance(seed)
            for index, seed in enumerate(seeds, first_index)
        ]
        self.traffic = traffic = Traffic(instances)
        self._rng = np.random.default_rng(list(seeds))
        term_weights = [instance.params.reward_weights for instance in instances]
        self._reward_weights = {
            term: np.array([weights.get(term, 0.0) for weights in term_weights])[traffic.episode]
            for term in ZonesParams.REWARD_TERMS
        }
        self.deciding_agents = np.arange(len(traffic.zone))
        self._next_zone = traffic.zone.copy()
        self.exit_step = np.zeros_like(traffic.zone)

    @property
    def ended(self) -> bool:
        """Whether every agent has arrived or reached the horizon."""
        return not self.traffic.traveling.any()

    def observe_deciding_agents(self) -> DecisionBatch:
        """Return the inputs for the next step's decisions. The batch can be empty."""
        agents, traffic = self.deciding_agents, self.traffic
        distance = traffic.get_distances(agents, traffic.zone[agents])
        return DecisionBatch(agents, *traffic.observe_agents(agents), distance)

    def step(self, action: Array) -> BatchStep:
        """Simulate one step of every episode.

        `action` holds an allowed choice and a pace per row, with shape (len(deciding_agents), 2).
        """
        traffic, agents = self.traffic, self.deciding_agents
        episode_count = int(np.count_nonzero(np.bincount(traffic.episode[traffic.traveling])))
        zone = traffic.zone[agents]
        min_steps = traffic.crossing_steps[zone]
        max_delay = MAX_DELAY_FACTOR * min_steps
        delay = self._rng.binomial(max_delay, action[:, 1])
        self._next_zone[agents] = traffic.neighbors[zone, action[:, 0].astype(np.int64)]
        self.exit_step[agents] = traffic.step_count + min_steps + delay

        leaving = np.flatnonzero((self.exit_step == traffic.step_count + 1) & traffic.traveling)
        traffic.move_agents(leaving, self._next_zone[leaving])
        terms = traffic.finalize_step()
        self.deciding_agents = leaving[traffic.traveling[leaving]]
        reward = sum(self._reward_weights[name] * term for name, term in terms.items())
        return BatchStep(delay, max_delay, terms, np.asarray(reward), episode_count)


def _count_horizon_steps(params: ZonesParams) -> int:
    return max(1, math.ceil(round(params.duration_s / params.decision_s, 6)))


def _build_distance_tables(instances: Sequence[Instance]) -> tuple[Array, Array]:
    """Return the distance tables of `instances`, and the offset of each agent's goal in them.

    The tables have shape (2, entries), and the offsets (agents,). Row 0 holds the distances in
    steps, and row 1 those with `_LOW_CAPACITY_PENALTY`. Each row is flattened from (instance, goal,
    zone).
    """
    tables, offsets, size = [], [], 0
    for instance in instances:
        graph, steps = instance.graph, instance.graph.crossing_steps
        goals, goal_indices = np.unique(instance.goals, return_inverse=True)
        costs = steps, steps * (1 + _LOW_CAPACITY_PENALTY / instance.capacity**2)
        tables.append(np.stack([graph.compute_distances(goals, cost).ravel() for cost in costs]))
        offsets.append(size + goal_indices * len(graph.names))
        size += tables[-1].shape[1]
    return np.concatenate(tables, axis=1), np.concatenate(offsets)
