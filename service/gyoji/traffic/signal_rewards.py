"""The reward terms of signal agents. Each returns one value for each agent, or one for all.

A road user counts for the next signal on its route. The `sumo-rl-*` terms reproduce sumo-rl's
rewards, which read only the lanes that touch the junction, however short, and no pedestrians.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from gyoji.core.arrays import Array
from gyoji.sumo.connection import UpcomingSignal
from gyoji.sumo.state import TrafficState
from gyoji.traffic.signal_agents import SignalAgents
from gyoji.traffic.signal_counts import RANGE_M, Feature
from gyoji.traffic.terms import Term, register_reward

_OFF_ROAD = [Feature.BACKLOG, Feature.PEDESTRIANS]
_APPROACHING = [Feature.HALTED, Feature.NEAR, Feature.MID, Feature.FAR]


@register_reward(SignalAgents, "queue", unit="road users")
def compute_queue_penalty(state: TrafficState, agents: SignalAgents) -> Array:
    """Return the negated number of queued road users at each signal.

    Halted vehicles, vehicles that wait for insertion and waiting pedestrians all count.

    Args:
        state: Unused; the counts come from `agents.counter`.
        agents: The controlled signals.

    Returns:
        An array with shape (agent_count,).
    """
    penalty: Array = agents.counter.rows.dot(_build_queue_weights(agents.max_movement_count))
    return penalty


@register_reward(SignalAgents, "wait", unit="s")
def compute_wait_penalty(state: TrafficState, agents: SignalAgents) -> Array:
    """Return the negated total waiting time of the vehicles and pedestrians at each signal.

    Args:
        state: Unused; the waiting times come from `agents.counter`.
        agents: The controlled signals.

    Returns:
        Seconds, with shape (agent_count,).
    """
    counter, penalty = agents.counter, np.zeros(len(agents.ids))
    routes = counter.upcoming_signals.values()
    for wait_s, upcoming in zip(counter.waiting_times_s, routes, strict=False):
        if wait_s and upcoming and upcoming[0][2] <= RANGE_M and upcoming[0][0] in agents.indices:
            penalty[agents.indices[upcoming[0][0]]] -= wait_s
    for agent, wait_s in counter.pedestrian_waits_s:
        penalty[agent] -= wait_s
    return penalty


@register_reward(SignalAgents, "delay", unit="s")
class DelayPenalty(Term[SignalAgents]):
    """The negated time loss at each signal of `agents` since the last decision, in seconds.

    It includes the time that vehicles wait for insertion and that pedestrians wait to cross.
    """

    def __init__(self, agents: SignalAgents) -> None:
        super().__init__(agents)
        # By vehicle id: the agent to which its delay is attributed, and its time loss so far.
        self._records: dict[str, tuple[int | None, float]] = {}

    def __call__(self, state: TrafficState, agents: SignalAgents) -> list[float]:
        """Return the negated time loss during the last decision interval.

        Args:
            state: The simulation state at the end of the interval.
            agents: The controlled signals.

        Returns:
            Seconds, with shape (agent_count,).
        """
        indices, get_loss_s = agents.indices, state.sumo.vehicle.getTimeLoss
        previous, self._records = self._records, {}
        off_road_counts = _sum_features(agents, _OFF_ROAD)
        penalty: list[float] = (-agents.timing.decision_s * off_road_counts).tolist()
        for name, upcoming in agents.counter.upcoming_signals.items():
            agent, previous_loss_s = previous.get(name, (None, 0.0))
            if agent is None and upcoming:
                agent = indices.get(upcoming[0][0])
            loss_s = get_loss_s(name)
            if agent is not None and loss_s > previous_loss_s:
                penalty[agent] -= loss_s - previous_loss_s
            # Waiting inside a junction and accelerating after it count for that junction's signal.
            if upcoming and upcoming[0][2] <= RANGE_M:
                agent = indices.get(upcoming[0][0])
            self._records[name] = agent, loss_s
        return penalty


@register_reward(SignalAgents, "throughput", unit="vehicles")
class ThroughputReward(Term[SignalAgents]):
    """The number of vehicles that have passed each signal of `agents` since the last decision."""

    def __init__(self, agents: SignalAgents) -> None:
        super().__init__(agents)
        self._routes: Mapping[str, Sequence[UpcomingSignal]] = {}

    def __call__(self, state: TrafficState, agents: SignalAgents) -> Array:
        """Count the vehicles that passed each signal during the last decision interval.

        Args:
            state: Unused; the vehicles' upcoming signals come from `agents.counter`.
            agents: The controlled signals.

        Returns:
            Vehicle counts, with shape (agent_count,).
        """
        previous_routes, self._routes = self._routes, agents.counter.upcoming_signals
        reward = np.zeros(len(agents.ids))
        for name, previous in previous_routes.items():
            current = self._routes.get(name, ())
            passed = {signal for signal, *_ in previous[: max(len(previous) - len(current), 0)]}
            # A joined signal can control several consecutive stop lines.
            for signal in (passed - {signal for signal, *_ in current[:1]}) & agents.indices.keys():
                reward[agents.indices[signal]] += 1
        return reward


@register_reward(SignalAgents, "pressure", unit="vehicles")
def compute_pressure_penalty(state: TrafficState, agents: SignalAgents) -> Array:
    """Return the negated absolute difference between approaching and exiting vehicle counts.

    Args:
        state: The simulation state, which provides the counts on the exit edges.
        agents: The controlled signals.

    Returns:
        An array with shape (agent_count,).
    """
    get_count, at_stop = state.sumo.edge.getLastStepVehicleNumber, agents.counter.at_stop_counts
    exiting = [sum(get_count(e) - at_stop.get(e, 0) for e in edges) for edges in agents.exit_edges]
    penalty: Array = -np.abs(_sum_features(agents, _APPROACHING) - exiting)
    return penalty


@register_reward(SignalAgents, "fuel", unit="g")
def compute_fuel_penalty(state: TrafficState, agents: SignalAgents) -> float:
    """Return the negated fuel consumption of the last decision interval, in grams per agent.

    The network total, `state.interval_fuel_g`, is divided equally among `agents`.
    """
    return 0 - state.interval_fuel_g / max(len(agents.ids), 1)


@register_reward(SignalAgents, "co2", unit="g")
def compute_co2_penalty(state: TrafficState, agents: SignalAgents) -> float:
    """Return the negated CO₂ emission of the last decision interval, in grams per agent.

    The network total, `state.interval_co2_g`, is divided equally among `agents`.
    """
    return 0 - state.interval_co2_g / max(len(agents.ids), 1)


@register_reward(
    SignalAgents, "sumo-rl-diff-waiting-time", "100 s", {"waiting-time-memory": "1000"}
)
class SumoRlWaitingTimeReward(Term[SignalAgents]):
    """The decrease in waiting time on the incoming lanes of `agents`, in units of 100 s.

    Only the time that a vehicle has waited on its current lane counts.
    """

    def __init__(self, agents: SignalAgents) -> None:
        super().__init__(agents)
        self._waits_by_vehicle_s: dict[str, dict[str, float]] = defaultdict(dict)
        self._totals = [0.0] * len(agents.ids)

    def __call__(self, state: TrafficState, agents: SignalAgents) -> list[float]:
        """Return the decrease in total waiting time since the previous decision.

        Args:
            state: The current simulation state.
            agents: The controlled signals.

        Returns:
            Values in units of 100 s, with shape (agent_count,).
        """
        previous, rows = self._totals, agents.incoming_lanes
        self._totals = [sum(self._sum_waits_s(state, lane) for lane in row) / 100 for row in rows]
        return [old - new for old, new in zip(previous, self._totals, strict=True)]

    def _sum_waits_s(self, state: TrafficState, lane: str) -> float:
        total_s = 0.0
        for name in state.query_object(state.sumo.lane.getLastStepVehicleIDs, lane):
            waits_s = self._waits_by_vehicle_s[name]
            other_lanes_s = sum(wait_s for other, wait_s in waits_s.items() if other != lane)
            waits_s[lane] = state.sumo.vehicle.getAccumulatedWaitingTime(name) - other_lanes_s
            total_s += waits_s[lane]
        return total_s


@register_reward(SignalAgents, "sumo-rl-average-speed", unit="share")
def compute_sumo_rl_speed(state: TrafficState, agents: SignalAgents) -> list[float]:
    """Return the mean ratio of speed to allowed speed on each signal's incoming lanes.

    Args:
        state: The current simulation state.
        agents: The controlled signals.

    Returns:
        Ratios with shape (agent_count,). The ratio is 1 for a signal without vehicles.
    """
    vehicle, get_ids, means = state.sumo.vehicle, state.sumo.lane.getLastStepVehicleIDs, []
    for lanes in agents.incoming_lanes:
        vehicle_ids = [name for lane in lanes for name in state.query_object(get_ids, lane)]
        ratios = [vehicle.getSpeed(name) / vehicle.getAllowedSpeed(name) for name in vehicle_ids]
        means.append(sum(ratios) / len(ratios) if ratios else 1.0)
    return means


@register_reward(SignalAgents, "sumo-rl-queue", unit="vehicles")
def compute_sumo_rl_queue(state: TrafficState, agents: SignalAgents) -> list[float]:
    """Return the negated number of halted vehicles on each signal's incoming lanes.

    Args:
        state: The current simulation state.
        agents: The controlled signals.

    Returns:
        A list with shape (agent_count,).
    """
    return [-sum(map(state.sumo.lane.getLastStepHaltingNumber, x)) for x in agents.incoming_lanes]


@register_reward(SignalAgents, "sumo-rl-pressure", unit="vehicles")
def compute_sumo_rl_pressure(state: TrafficState, agents: SignalAgents) -> list[float]:
    """Return the vehicle count on each signal's outgoing lanes minus that on its incoming lanes.

    Args:
        state: The current simulation state.
        agents: The controlled signals.

    Returns:
        A list with shape (agent_count,).
    """
    get_count = state.sumo.lane.getLastStepVehicleNumber
    pairs = zip(agents.incoming_lanes, agents.outgoing_lanes, strict=True)
    return [sum(map(get_count, out)) - sum(map(get_count, incoming)) for incoming, out in pairs]


@cache
def _build_queue_weights(movement_count: int) -> Array:
    is_queued = np.isin(np.arange(len(Feature)), [Feature.HALTED, *_OFF_ROAD])
    return np.tile(-is_queued.astype(np.float32), movement_count)


def _sum_features(agents: SignalAgents, features: list[Feature]) -> Array:
    total: Array = agents.counter.counts[..., features].sum(axis=(1, 2), dtype=float)
    return total
