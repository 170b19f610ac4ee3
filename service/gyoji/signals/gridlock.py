"""Preventing gridlock between two signals that are a few metres apart.

A permissive turn that waits for a gap fills the short edge behind it, and the following traffic
then stands inside the other junction. If that happens at both ends at once, neither turn ever gets
a gap.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gyoji.signals.controller import Detector, DetectorReadings, SignalController
from gyoji.signals.network import Link, Movement, Network

_MIN_LANE_CAPACITY = 3.0
"""An edge is short if each of its lanes holds fewer vehicles than this."""
_PERMISSIVE_SERVICE = 0.5
_MAX_CLAIM_S = 60.0
"""How long one signal may exclude the other from its permissive stages."""


class PairedSignal(NamedTuple):
    """One of two signals that are connected by a short edge in each direction."""

    permissive_stages: frozenset[int]
    """The stages in which a turn from the short edge waits for a gap."""
    feeding_stages: frozenset[int]
    """The stages that send traffic onto the short edge towards the other signal."""
    approach_queue: Detector
    """On the lanes of the short edge from which that turn starts."""
    turn_lanes: tuple[str, ...]
    """The internal lanes where that turn waits."""
    through_lanes: tuple[str, ...]
    """The internal lanes whose traffic never yields."""
    feeding_lanes: tuple[str, ...]
    """The internal lanes that lead onto the short edge towards the other signal."""


class GridlockGuard:
    """Computes the stages that one signal of a pair must avoid.

    Args:
        own: The guarded signal.
        other: The other signal of the pair.
        neighbour: The controller of `other`.

    Attributes:
        spillback_stages: The stages that feed the other junction while it is blocked.
    """

    def __init__(self, own: PairedSignal, other: PairedSignal, neighbour: SignalController) -> None:
        self._own, self._other, self._neighbour = own, other, neighbour
        # Only the occupancy shows a vehicle whose rear alone is still inside the junction.
        self._spillback = Detector("occupied", other.feeding_lanes, 0, own.approach_queue)
        self.spillback_stages: frozenset[int] = frozenset()
        self._claimed_s = 0.0
        self._must_yield = False

    def list_detectors(self) -> list[Detector]:
        """Return the detectors that currently show whether the other junction is blocked."""
        turn_lanes = () if self._is_neighbour_permissive else self._other.turn_lanes
        return [Detector("queue", self._other.through_lanes + turn_lanes), self._spillback]

    def update(self, stage: int, decision_s: float, readings: DetectorReadings) -> None:
        """Update the priority between the two signals and `spillback_stages` at a decision.

        Args:
            stage: The active stage of the guarded signal.
            decision_s: The duration of the decision interval that has just ended.
            readings: The detector readings at the end of that interval.
        """
        if stage in self._own.permissive_stages:
            self._claimed_s += decision_s
            self._must_yield = self._claimed_s >= _MAX_CLAIM_S
        else:  # For one decision after a permissive stage, the other signal has priority.
            self._must_yield, self._claimed_s = self._claimed_s > 0, 0.0
        is_blocked = not readings.active_detectors.isdisjoint(self.list_detectors())
        self.spillback_stages = self._own.feeding_stages if is_blocked else frozenset()

    def get_conflicting_stages(self, stage: int) -> frozenset[int]:
        """Return the permissive stages that the neighbour excludes while `stage` is active."""
        if self._must_yield:
            return self._own.permissive_stages
        if self._is_neighbour_permissive:
            return self._own.permissive_stages - {stage}
        return frozenset()

    @property
    def _is_neighbour_permissive(self) -> bool:
        return self._neighbour.applied_action in self._other.permissive_stages


def find_signal_pairs(
    network: Network, movements: Sequence[Sequence[Movement]]
) -> dict[tuple[int, int], PairedSignal]:
    """Find the pairs of signals in `network` that can block each other.

    `movements` holds the movements of each signal. The result maps the indices of a signal and of
    its neighbour to the description of the first, and contains each pair in both orders.
    """
    vehicle_movements = [[m for m in row if not m.crossing] for row in movements]
    # By the last edge of each short exit: the index of the signal, and the links, that feed it.
    feeders: dict[str, tuple[int, dict[Link, Movement]]] = {}
    for index, row in enumerate(vehicle_movements):
        for movement, link in ((m, k) for m in row for k in m.links):
            (*_, edge), capacity = network.find_exit(link)
            if capacity < _MIN_LANE_CAPACITY * network.driving_lane_counts[edge]:
                feeders.setdefault(edge, (index, {}))[1][link] = movement
    turns: dict[tuple[int, int], list[Movement]] = defaultdict(list)
    feeding: dict[tuple[int, int], dict[Link, Movement]] = defaultdict(dict)
    for index, row in enumerate(vehicle_movements):
        for movement in row:
            feeder, links = feeders.get(network.get_edges(movement.links[0])[0], (index, {}))
            if _PERMISSIVE_SERVICE in movement.service and feeder != index:
                turns[index, feeder].append(movement)
                feeding[feeder, index] |= links
    return {
        pair: _describe_signal(vehicle_movements[pair[0]], turns[pair], feeding[pair])
        for pair in turns
        if pair[::-1] in turns
    }


def _describe_signal(
    movements: Sequence[Movement], turns: Sequence[Movement], feeding: Mapping[Link, Movement]
) -> PairedSignal:
    turn_links = [link for turn in turns for link in turn.links]
    through_links = (link for m in movements if set(m.service) <= {0, 1} for link in m.links)
    turn_services = (pair for turn in turns for pair in enumerate(turn.service))
    feeding_services = (pair for m in feeding.values() for pair in enumerate(m.service))
    return PairedSignal(
        frozenset(stage for stage, service in turn_services if service == _PERMISSIVE_SERVICE),
        frozenset(stage for stage, service in feeding_services if service),
        approach_queue=Detector("queue", tuple(link.from_lane for link in turn_links)),
        turn_lanes=_list_internal_lanes(turn_links),
        through_lanes=_list_internal_lanes(through_links),
        feeding_lanes=_list_internal_lanes(feeding),
    )


def _list_internal_lanes(links: Iterable[Link]) -> tuple[str, ...]:
    return tuple(link.via_lane for link in links if link.via_lane)
