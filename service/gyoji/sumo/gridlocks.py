"""Gridlock detection: cycles in the wait-for graph of halted vehicles.

A queue behind a red light, a bus or a parked vehicle is a chain with a head, and so no cycle.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from gyoji.sumo.blocking import (
    find_adjacent_leaders,
    find_lane_change_blockers,
    find_leader,
    find_priority_foes,
    get_junction,
    is_at_red_light,
)
from gyoji.sumo.clock import parse_time
from gyoji.sumo.state import TrafficState

_MIN_WAIT_S = 20.0
"""Every vehicle of a gridlock has been halted for this long."""
_MIN_YIELD_WAIT_S = 120.0
"""Vehicles that only give way to one another may be released by the signal's next phase."""
_MIN_SCAN_INTERVAL_S = 10.0
_LEADER_RANGE_M = 150.0
_CLOSED_GAP_M = 1.0


@dataclass(frozen=True)
class Gridlock:
    """One cycle of vehicles, each of which blocks the next."""

    junctions: tuple[str, ...]
    time_s: float
    """When the last of the vehicles halted, on SUMO's clock."""


class GridlockDetector:
    """Detects and records the gridlocks of one episode, by scanning the simulation `state`.

    Without teleports a gridlock persists, so one scan at the end finds it. With teleports, a scan
    is also due at `next_scan_step`, just before SUMO could teleport a vehicle out of a gridlock.
    """

    def __init__(self, state: TrafficState) -> None:
        self._state, self._sumo = state, state.sumo
        self._teleport_s = math.inf
        self.next_scan_step = 0
        self.gridlocks: list[Gridlock] = []
        """In order of detection. Each has a junction that no earlier one has."""
        self.junctions: set[str] = set()
        self.halted_lanes: dict[str, str] = {}
        """The lane of each vehicle that had exceeded the minimum wait at the last scan."""

    def start_episode(self) -> None:
        """Read the teleport timeout of the loaded simulation, and schedule the first scan."""
        timeout_s = parse_time(self._sumo.simulation.getOption("time-to-teleport")) or 0
        self._teleport_s = timeout_s if timeout_s > 0 else math.inf
        self._schedule_scan(self._state.begin_s + self._teleport_s - self._state.step_s)

    def scan_vehicles(self) -> None:
        """Add the current gridlocks to `gridlocks`, and schedule the next scan."""
        vehicle, time_s = self._sumo.vehicle, self._state.time_s
        waits_s = {name: vehicle.getWaitingTime(name) for name in vehicle.getIDList()}
        min_wait_s = min(_MIN_WAIT_S, self._teleport_s / 2)
        self.halted_lanes = {
            vehicle_id: lane_id
            for vehicle_id, wait_s in waits_s.items()
            if wait_s >= min_wait_s and (lane_id := vehicle.getLaneID(vehicle_id))
        }
        graph = {name: self._find_blockers(name, waits_s[name]) for name in self.halted_lanes}
        for cycle in _find_cycles(graph):
            junctions = sorted(self._locate_cycle(cycle))
            if not self.junctions.issuperset(junctions):
                self.junctions.update(junctions)
                closed_s = time_s - min(waits_s[name] for name in cycle)
                self.gridlocks.append(Gridlock(tuple(junctions), round(closed_s, 3)))
        max_wait_s = max((wait for wait in waits_s.values() if wait <= self._teleport_s), default=0)
        min_interval_s = min(_MIN_SCAN_INTERVAL_S, self._teleport_s / 4)
        until_teleport_s = self._teleport_s - max_wait_s - self._state.step_s
        self._schedule_scan(time_s + max(until_teleport_s, min_interval_s))

    def _schedule_scan(self, time_s: float) -> None:
        state = self._state
        step = (time_s - state.begin_s) / state.step_s
        self.next_scan_step = max(round(min(step, state.last_step)), state.step + 1)

    def _find_blockers(self, vehicle_id: str, wait_s: float) -> list[str]:
        """Return the vehicles that block `vehicle_id`, which has been halted for `wait_s`."""
        sumo = self._sumo
        leader = find_leader(sumo, vehicle_id, _LEADER_RANGE_M)
        if leader and self._is_blocked_by_leader(vehicle_id, *leader):
            return [leader[0]]
        if blockers := find_lane_change_blockers(sumo, vehicle_id):
            return blockers
        min_yield_wait_s = min(_MIN_YIELD_WAIT_S, self._teleport_s * 0.75)
        if wait_s < min_yield_wait_s or is_at_red_light(sumo, vehicle_id):
            return []
        # It has space and still waits: for a foe, or to let a neighbor into its lane.
        foes = find_priority_foes(sumo, vehicle_id)
        if any(foe not in self.halted_lanes for foe in foes):
            return []  # It waits for a gap in moving traffic.
        return foes + find_adjacent_leaders(sumo, vehicle_id) or ([leader[0]] if leader else [])

    def _is_blocked_by_leader(self, vehicle_id: str, leader_id: str, gap_m: float) -> bool:
        """Return whether `leader_id`, which is `gap_m` ahead, blocks `vehicle_id`.

        It does if the gap is at most `_CLOSED_GAP_M`, or if the space behind the leader is too
        short for the vehicle to clear the junction between them.
        """
        if gap_m <= _CLOSED_GAP_M:
            return True
        vehicle, lane = self._sumo.vehicle, self._sumo.lane
        lane_id, leader_lane_id = self.halted_lanes[vehicle_id], vehicle.getLaneID(leader_id)
        if lane_id == leader_lane_id:
            return False
        space_m = vehicle.getLanePosition(leader_id) - vehicle.getLength(leader_id)
        if leader_lane_id.startswith(":"):
            space_m = 0.0
        # Whole lanes between the two count as space; internal lanes do not.
        for next_lane_id, *_ in vehicle.getNextLinks(vehicle_id):
            if next_lane_id == leader_lane_id or gap_m < (length_m := lane.getLength(next_lane_id)):
                break
            space_m += length_m
            gap_m -= length_m
        return space_m < vehicle.getLength(vehicle_id) + vehicle.getMinGap(vehicle_id)

    def _locate_cycle(self, cycle: list[str]) -> set[str]:
        """Return the junctions at which a vehicle of `cycle` waits for one on another lane."""
        sumo, junctions = self._sumo, set()
        for vehicle_id, blocker_id in zip(cycle, [*cycle[1:], cycle[0]], strict=True):
            lane_id, blocker_lane_id = self.halted_lanes[vehicle_id], self.halted_lanes[blocker_id]
            if lane_id != blocker_lane_id:
                junction = get_junction(sumo, lane_id)
                is_lane_change = blocker_id in find_lane_change_blockers(sumo, vehicle_id)
                if is_lane_change or self._has_conflicts(junction):
                    junctions.add(junction)
        return junctions

    def _has_conflicts(self, junction: str) -> bool:
        """Return whether any links of `junction` conflict.

        A junction that only joins two edges of one road, as on a ring, has no conflicts.
        """
        edge, lane = self._sumo.edge, self._sumo.lane
        lane_ids = (
            f"{edge_id}_{index}"
            for edge_id in self._sumo.junction.getIncomingEdges(junction)
            if not edge_id.startswith(":")
            for index in range(edge.getLaneNumber(edge_id))
        )
        return any(lane.getFoes(name, link[0]) for name in lane_ids for link in lane.getLinks(name))


def _find_cycles(graph: Mapping[str, list[str]]) -> Iterator[list[str]]:
    """Yield disjoint cycles of `graph`, in each of which a vehicle is followed by its blocker."""
    remaining = dict(graph)
    while True:
        try:
            TopologicalSorter(remaining).prepare()
        except CycleError as error:
            cycle = error.args[1][:0:-1]
        else:
            return
        yield cycle
        for vehicle_id in cycle:
            del remaining[vehicle_id]
