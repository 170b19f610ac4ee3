"""Attributing the time that a vehicle loses to the signal, if any, that causes it.

A vehicle that brakes or waits for a signal has that signal's approach as its cause. The cause
propagates to any vehicle that it blocks, and persists while the vehicle accelerates again.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from gyoji.evaluation.approaches import ApproachKey, LinkKey, SignalApproaches
from gyoji.evaluation.schemas import Mode
from gyoji.evaluation.trace import HALTING_SPEED
from gyoji.sumo.blocking import find_lane_change_blockers, find_leader
from gyoji.sumo.connection import SumoConnection

_FREE_FLOW_LOSS_FRACTION = 0.1
"""A vehicle within this fraction of its desired speed is not delayed."""
_CONGESTED_LOSS_FRACTION = 0.5
_STANDSTILL_RANGE_M = 10.0
_JUNCTION_RANGE_M = 50.0
"""The maximum distance to a blocking vehicle beyond a junction that must be kept clear."""
_HEADWAY_S = 2.0
_COMFORTABLE_DECELERATION = 2.0
_CRAWLING_SPEED = 1.0

type NextLink = tuple[str, int, float, str]
"""An entry of `getNextTLS`: the signal's id, the link's index, the distance in m, and the state."""


@dataclass(slots=True)
class RoadUser:
    """The state of a vehicle or a pedestrian at the last sample."""

    mode: Mode
    is_halted: bool = False
    speed: float = 0.0
    is_congested: bool = False
    """Whether it is below half its desired speed, for any reason."""
    time_loss_s: float = 0.0
    approach: ApproachKey | None = None
    previous_approach: ApproachKey | None = None
    arrived_at: set[ApproachKey] = field(default_factory=set)
    """The approaches and junctions that have counted its arrival, but not yet its departure."""
    next_links: tuple[NextLink, ...] = ()
    previous_link: LinkKey | None = None
    """The link of `previous_approach`, until the vehicle has left that junction."""
    cause: ApproachKey | None = None
    """The approach whose signal delays it."""


class DelayCauseFinder:
    """Determines which signal delays a vehicle.

    Args:
        sumo: The running simulation.
        approaches: Its signals, whose states the caller updates.
        vehicles: The state of each vehicle by id, which the caller updates.
    """

    def __init__(
        self, sumo: SumoConnection, approaches: SignalApproaches, vehicles: Mapping[str, RoadUser]
    ) -> None:
        self._sumo, self._approaches, self._vehicles = sumo, approaches, vehicles

    def find_cause(
        self, vehicle_id: str, user: RoadUser, speed: float, loss_fraction: float
    ) -> ApproachKey | None:
        """Return the approach whose signal delays a vehicle, or None if no signal does.

        Args:
            vehicle_id: The vehicle's id in SUMO.
            user: Its state, with the speed and the cause of the previous sample. This method
                updates `is_congested`.
            speed: Its current speed in m/s.
            loss_fraction: Its time loss as a fraction of the sampling interval.
        """
        user.is_congested = loss_fraction >= _CONGESTED_LOSS_FRACTION
        if loss_fraction < _FREE_FLOW_LOSS_FRACTION:
            return None
        range_m = _compute_reaction_range(speed, 0.0)
        leader_and_gap = find_leader(self._sumo, vehicle_id, range_m + _JUNCTION_RANGE_M)
        leader_id, gap_m = leader_and_gap or ("", 0)
        leader = self._vehicles.get(leader_id)
        link = None
        if user.approach and user.next_links[0][2] <= range_m:
            link = user.next_links[0][:2]
            is_first = leader is None or gap_m < 0 or not _is_on_same_approach(leader, user)
            if is_first and self._approaches.must_stop(link):
                return user.approach
        blocker = leader if leader and _is_blocked_by(leader, gap_m, speed) else None
        # Behind traffic that is congested for another reason, the signal adds no delay.
        if blocker and blocker.is_congested and not blocker.cause:
            return None
        # An accelerating vehicle keeps its cause. It has none after its insertion, for example.
        if speed > user.speed and speed >= HALTING_SPEED:
            return user.cause
        if blocker and blocker.cause:
            return blocker.cause
        if blocker and (blocker.speed < _CRAWLING_SPEED or _is_on_same_approach(blocker, user)):
            return None
        if link and self._approaches.must_yield(link):
            return user.approach
        if user.previous_link and self._approaches.must_yield(user.previous_link):
            return user.previous_approach
        for neighbor_id in find_lane_change_blockers(self._sumo, vehicle_id):
            if (neighbor := self._vehicles.get(neighbor_id)) and neighbor.cause:
                return neighbor.cause
        # What remains is, for example, a start-up delay or a wait for the junction to clear.
        return user.cause if speed < _CRAWLING_SPEED else None


def _is_on_same_approach(leader: RoadUser, user: RoadUser) -> bool:
    """Return whether `leader`, of any mode, is between `user` and its stop line."""
    return bool(user.approach and leader.approach and leader.approach[:2] == user.approach[:2])


def _is_blocked_by(leader: RoadUser, gap_m: float, speed: float) -> bool:
    """Return whether `leader`, which is `gap_m` ahead, constrains a follower at `speed` m/s."""
    is_queued = max(speed, leader.speed) < _CRAWLING_SPEED
    return is_queued or gap_m <= _compute_reaction_range(speed, leader.speed)


def _compute_reaction_range(speed: float, obstacle_speed: float) -> float:
    """Return the distance in metres at which a driver reacts to an obstacle.

    The driver's `speed` and `obstacle_speed` are in m/s.
    """
    braking_m = max(speed**2 - obstacle_speed**2, 0) / (2 * _COMFORTABLE_DECELERATION)
    return _STANDSTILL_RANGE_M + _HEADWAY_S * speed + braking_m


class InsertionBacklog:
    """Attributes vehicles' insertion delay to the signals that cause it.

    Each second in which a signal's queue blocks an edge delays every vehicle that waits to enter
    there, and every one that joins the backlog before it clears. A backlog that no queue has
    blocked has no cause.

    Args:
        sumo: The simulation connection.
        vehicles: The state of each vehicle by id, which the caller updates.
    """

    def __init__(self, sumo: SumoConnection, vehicles: Mapping[str, RoadUser]) -> None:
        self.entry_edges: dict[str, str] = {}
        """The first edge of each vehicle that was waiting for insertion at the last update."""
        self._sumo, self._vehicles = sumo, vehicles
        self._blocked_s: dict[str, defaultdict[ApproachKey, float]] = {}

    def update_blocked_time(self, interval_s: float) -> None:
        """Add `interval_s` to the blocked time of each entry edge that a signal's queue blocks.

        This also refreshes `entry_edges` and discards the times of edges without a backlog, so call
        `split_delay` for newly inserted vehicles first.
        """
        known_edges, get_route = self.entry_edges, self._sumo.vehicle.getRoute
        self.entry_edges = {
            vehicle_id: known_edges.get(vehicle_id) or get_route(vehicle_id)[0]
            for vehicle_id in self._sumo.simulation.getPendingVehicles()
        }
        edges = set(self.entry_edges.values())
        for edge in self._blocked_s.keys() - edges:
            del self._blocked_s[edge]
        for edge in edges:
            if cause := self._find_blocking_cause(edge):
                self._blocked_s.setdefault(edge, defaultdict(float))[cause] += interval_s

    def split_delay(self, vehicle_id: str) -> dict[ApproachKey, float]:
        """Return the seconds of the insertion delay of `vehicle_id` that each approach caused."""
        blocked_s = self._blocked_s.get(self.entry_edges.get(vehicle_id, ""))
        if not blocked_s:
            return {}
        fraction = min(self._sumo.vehicle.getDepartDelay(vehicle_id) / sum(blocked_s.values()), 1)
        return {cause: fraction * seconds for cause, seconds in blocked_s.items()}

    def _find_blocking_cause(self, edge: str) -> ApproachKey | None:
        """Return the delay cause of the rearmost vehicle on the first lane of `edge` with one."""
        for index in range(self._sumo.edge.getLaneNumber(edge)):
            for vehicle_id in self._sumo.lane.getLastStepVehicleIDs(f"{edge}_{index}")[:1]:
                if (vehicle := self._vehicles.get(vehicle_id)) and vehicle.cause:
                    return vehicle.cause
        return None
