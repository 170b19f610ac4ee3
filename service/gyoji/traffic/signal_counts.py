"""Counting the vehicles and pedestrians of each movement, at every decision.

This is the hot path of signal control. It makes up to three SUMO calls for each vehicle, and adds
into a flat buffer from plain Python, which for a few dozen vehicles is much faster than numpy.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from enum import IntEnum
from itertools import compress, pairwise
from operator import not_
from typing import cast

import numpy as np

from gyoji.core.arrays import Array, Metrics
from gyoji.signals.network import Movement, Network
from gyoji.sumo.connection import EdgeDomain, PersonDomain, UpcomingSignal, VehicleDomain
from gyoji.sumo.signals import is_at_stop
from gyoji.sumo.state import TrafficState
from gyoji.traffic.components import Component

type IndexedMovement = tuple[int, int, Movement]
"""The index of an agent, the index of a movement in that agent's observation, and the movement."""


class Feature(IntEnum):
    """The columns of one movement. docs/scenarios/signals.md defines them."""

    HALTED, NEAR, MID, FAR, BLOCKED, BLOCKING, UPSTREAM, BACKLOG, PEDESTRIANS = range(9)
    WAIT, EXIT_JAM, GREEN, RED_TIME, GREEN_TIME = range(9, 14)


SIGNAL_FEATURES = {"green": 1.0, "red_time": 60.0, "green_time": 60.0}
MOVEMENT_FEATURES = (
    {feature.name.lower(): 10.0 for feature in Feature}
    | {"wait": 60.0, "exit_jam": 1.0}
    | SIGNAL_FEATURES
)
"""The scale of each feature: the vehicles, seconds or share that are observed as 1."""

NEAR_M, MID_M, RANGE_M = 50.0, 100.0, 200.0
_MAX_BACKLOG_DISTANCE_M = 400.0
"""A vehicle that cannot enter the network counts for a signal up to this far along its route."""
# Plain integers are faster than enum members.
_HALTED, _NEAR, _MID, _FAR, _BLOCKED, _BLOCKING, _UPSTREAM, _BACKLOG, _PEDESTRIANS, _WAIT, _JAM = (
    range(Feature.GREEN)
)


def get_flat_view(array: Array) -> memoryview[float]:
    """Return a view with shape (array.size,) of the contiguous `array`, which has any shape.

    Python indexes a memoryview much faster than a numpy array.
    """
    return cast(memoryview[float], array.reshape(-1).data)


class MovementCounter(Component):
    """The traffic at the latest decision, and the longest waits of the episode.

    A *feature offset* is the index of a movement's first feature in the flattened `counts`.

    Args:
        network: The network that contains the signals.
        movements: The movements of all agents.
        shape: The number of agents, and the largest number of movements of any agent.
        decision_s: The interval between calls of `update`.

    Attributes:
        counts: Unscaled features, with shape (agent_count, movement_count, feature_count).
        rows: A view of `counts` with shape (agent_count, movement_count * feature_count).
        upcoming_signals: The signals on each vehicle's route, by vehicle id.
        waiting_times_s: The waiting time of each vehicle, in the order of `upcoming_signals`.
        pedestrian_waits_s: The agent and the waiting time of each pedestrian at a crossing.
        at_stop_counts: By edge, the vehicles on its lanes that stand at a scheduled stop.
    """

    def __init__(
        self,
        network: Network,
        movements: Sequence[IndexedMovement],
        shape: tuple[int, int],
        decision_s: float,
    ) -> None:
        self._row_size = shape[1] * len(Feature)
        self.counts = np.zeros((*shape, len(Feature)), np.float32)
        self.rows = self.counts.reshape(shape[0], self._row_size)
        self.upcoming_signals: dict[str, Sequence[UpcomingSignal]] = {}
        self.waiting_times_s: list[float] = []
        self.pedestrian_waits_s: list[tuple[int, float]] = []
        self.at_stop_counts: dict[str, int] = {}
        self._max_wait_s = self._max_pedestrian_wait_s = 0.0
        self._flat, self._zeros = map(get_flat_view, (self.counts, np.zeros_like(self.counts)))
        self._network, self._decision_s = network, decision_s
        self._edge_lengths_m = {lane.edge: lane.length_m for lane in network.lanes.values()}
        # By signal id and link index: the feature offset, the number of the lane if movements with
        # different greens share it (else 0), and the index of the link's greens on that lane.
        self._links: dict[str | None, dict[int, tuple[int, int, int]]] = defaultdict(dict)
        self._turn_offsets: dict[tuple[str, str], int] = {}
        self._crossing_offsets: dict[str | tuple[str, str], int] = {}
        self._backlog_offsets: dict[str, int | None] = {}
        self._exits: dict[str, list[tuple[int, float]]] = defaultdict(list)
        self._index_movements(movements)

    def update(self, state: TrafficState) -> None:
        """Recompute all counts from the vehicles and pedestrians in `state`."""
        sumo, vehicle = state.sumo, state.sumo.vehicle
        self.waiting_times_s = state.query_vehicles(vehicle.getWaitingTime)
        self._max_wait_s = max(self._max_wait_s, max(self.waiting_times_s, default=0.0))
        self._flat[:] = self._zeros
        if self._network.crossings:
            self._count_pedestrians(sumo.person)
        if self._links:
            vehicle_ids = state.vehicle_ids
            self._read_upcoming_signals(vehicle, vehicle_ids)
            self._count_vehicles(self._find_vehicles_at_stops(vehicle, vehicle_ids))
            self._count_exit_queues(sumo.edge)
            if pending_ids := sumo.simulation.getPendingVehicles():
                self._count_backlog(vehicle, pending_ids)

    def update_metrics(self, state: TrafficState, metrics: Metrics) -> None:
        """Add the longest vehicle and pedestrian waiting times, in seconds, to `metrics`.

        The maxima are accumulated at each decision, so `state` is unused.
        """
        metrics["max_wait_s"] = self._max_wait_s
        metrics["max_pedestrian_wait_s"] = self._max_pedestrian_wait_s

    def _index_movements(self, movements: Sequence[IndexedMovement]) -> None:
        network, services = self._network, defaultdict(list)
        for _, _, movement in movements:
            for lane in movement.lanes:
                services[lane].append(movement.service)
        shared = {lane: n for n, lane in enumerate(services, 1) if len(set(services[lane])) > 1}
        for agent, index, movement in movements:
            offset = agent * self._row_size + index * len(Feature)
            lane_counts = Counter(
                i for i, _ in {(k.link_index, k.from_lane) for k in movement.links}
            )
            for link in movement.links:
                # SUMO reports only a vehicle's link index, which may control several lanes.
                shared_lane = shared.get(link.from_lane, 0) * (lane_counts[link.link_index] == 1)
                service_index = services[link.from_lane].index(movement.service)
                self._links[link.signal_id][link.link_index] = offset, shared_lane, service_index
                source, target = network.get_edges(link)
                if crossing := network.get_crossing(link):
                    self._crossing_offsets.setdefault(crossing, offset)
                    walking_area = source if target == crossing else target
                    self._crossing_offsets[walking_area, crossing] = offset
                else:
                    self._turn_offsets.setdefault((source, target), offset)
            if not movement.crossing:
                edges, capacity = network.find_exit(movement.links[0])
                for edge in edges:
                    self._exits[edge].append((offset + _JAM, 1 / capacity))

    def _read_upcoming_signals(self, vehicle: VehicleDomain, vehicle_ids: Sequence[str]) -> None:
        """Update `upcoming_signals` for `vehicle_ids` from the TraCI domain `vehicle`.

        `getNextTLS` is slow, so its previous result is reused for a vehicle that has been halted
        for longer than one decision interval.
        """
        query, cached, decision_s = vehicle.getNextTLS, self.upcoming_signals, self._decision_s
        self.upcoming_signals = {
            name: cached[name] if wait_s > decision_s and name in cached else query(name)
            for name, wait_s in zip(vehicle_ids, self.waiting_times_s, strict=True)
        }

    def _find_vehicles_at_stops(self, vehicle: VehicleDomain, ids: Sequence[str]) -> list[str]:
        """Return the parked cars and stopped buses in `ids`. SUMO gives them no waiting time."""
        candidates = filter(vehicle.getStopState, compress(ids, map(not_, self.waiting_times_s)))
        stopped_ids = [name for name in candidates if is_at_stop(vehicle, name)]
        self.at_stop_counts = {}
        for lane in filter(None, map(vehicle.getLaneID, stopped_ids)):  # A parked car has no lane.
            edge = self._network.lanes[lane].edge
            self.at_stop_counts[edge] = self.at_stop_counts.get(edge, 0) + 1
        return stopped_ids

    def _count_vehicles(self, excluded_ids: Sequence[str]) -> None:
        flat, links, routes = self._flat, self._links, self.upcoming_signals
        if excluded_ids:
            routes = routes | dict.fromkeys(excluded_ids, ())
        in_shared_lanes = []
        for wait_s, upcoming in zip(self.waiting_times_s, routes.values(), strict=True):
            if not upcoming:
                continue
            signal_id, link_index, distance_m, _ = upcoming[0]
            if distance_m > RANGE_M:
                continue
            if signal_id in links:
                offset, shared_lane, service_index = links[signal_id][link_index]
                if wait_s:
                    flat[offset + _HALTED] += 1
                    if wait_s > flat[offset + _WAIT]:
                        flat[offset + _WAIT] = wait_s
                elif distance_m > MID_M:
                    flat[offset + _FAR] += 1
                    shared_lane = 0
                else:
                    flat[offset + (_MID if distance_m > NEAR_M else _NEAR)] += 1
                if shared_lane:
                    in_shared_lanes.append((shared_lane, distance_m, service_index, offset))
            if len(upcoming) > 1:
                signal_id, link_index, distance_m, _ = upcoming[1]
                if distance_m <= MID_M and signal_id in links:
                    flat[links[signal_id][link_index][0] + _UPSTREAM] += 1
        # In a shared lane, the first vehicle that needs another green than the leader is blocked,
        # as are all behind it.
        current_lane = leader_service = leader_offset = 0
        in_shared_lanes.sort()
        for shared_lane, _, service_index, offset in in_shared_lanes:
            if shared_lane != current_lane:
                current_lane, leader_service, leader_offset = shared_lane, service_index, offset
            elif service_index != leader_service:
                leader_service = -1
                flat[offset + _BLOCKED] += 1
                flat[leader_offset + _BLOCKING] += 1

    def _count_exit_queues(self, edge: EdgeDomain) -> None:
        flat, exits = self._flat, self._exits
        counts = list(map(edge.getLastStepHaltingNumber, exits))
        for edge_id, count in compress(zip(exits, counts, strict=True), counts):
            count -= self.at_stop_counts.get(edge_id, 0)
            for index, share_per_vehicle in exits[edge_id]:
                flat[index] += count * share_per_vehicle

    def _count_backlog(self, vehicle: VehicleDomain, pending_ids: Sequence[str]) -> None:
        cached = self._backlog_offsets
        self._backlog_offsets = {
            name: cached[name] if name in cached else self._find_first_turn(vehicle.getRoute(name))
            for name in pending_ids
        }
        for offset in self._backlog_offsets.values():
            if offset is not None:
                self._flat[offset + _BACKLOG] += 1

    def _find_first_turn(self, route: Sequence[str]) -> int | None:
        """Return the feature offset of the first movement on `route`, if it is near the start."""
        distance_m = 0.0
        for turn in pairwise(route):
            if turn in self._turn_offsets:
                return self._turn_offsets[turn]
            distance_m += self._edge_lengths_m.get(turn[0], 0)  # A TAZ source has no length.
            if distance_m > _MAX_BACKLOG_DISTANCE_M:
                break
        return None

    def _count_pedestrians(self, person: PersonDomain) -> None:
        flat, offsets, self.pedestrian_waits_s = self._flat, self._crossing_offsets, []
        for name in person.getIDList():
            wait_s = person.getWaitingTime(name)
            if not wait_s or (crossing := person.getNextEdge(name)) not in self._network.crossings:
                continue
            self._max_pedestrian_wait_s = max(self._max_pedestrian_wait_s, wait_s)
            if crossing in offsets:
                offset = offsets.get((person.getRoadID(name), crossing), offsets[crossing])
                flat[offset + _PEDESTRIANS] += 1
                flat[offset + _WAIT] = max(flat[offset + _WAIT], wait_s)
                self.pedestrian_waits_s.append((offset // self._row_size, wait_s))
