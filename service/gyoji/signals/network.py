"""The road network model for signal control: lanes, links, programs and movements."""

import heapq
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gyoji.signals.program import Program, get_priority

_MIN_EXIT_LENGTH_M = 60.0
"""A shorter exit includes the edges after it, since networks split roads into short edges."""
_MAX_NEIGHBOUR_DISTANCE_M = 1500.0
_VEHICLE_SPACING_M = 7.5


class Lane(NamedTuple):
    """One lane of an edge."""

    edge: str
    length_m: float
    speed_limit: float
    """In m/s."""


class Link(NamedTuple):
    """A connection through a junction, from one lane to another."""

    from_lane: str
    to_lane: str
    direction: str
    """SUMO's `dir` attribute: s, l, r, t, L or R."""
    signal_id: str | None
    link_index: int
    """The index of its link state in the signal's state."""
    via_lane: str
    """Its first internal lane, or an empty string if the network has no internal lanes."""


@dataclass(frozen=True)
class Movement:
    """The links from one edge to another that always have equal priority, or a crossing."""

    links: tuple[Link, ...]
    service: tuple[float, ...]
    """By stage: 1 protected, 0.5 permissive, 0.25 stop and then go, 0 red."""
    crossing: str | None
    """The edge of the pedestrian crossing, or None for a movement of vehicles."""

    @property
    def lanes(self) -> list[str]:
        """The incoming lanes, without duplicates."""
        return list(dict.fromkeys(link.from_lane for link in self.links))


@dataclass
class Network:
    """Lanes, links, and the program with which each signal starts."""

    lanes: dict[str, Lane] = field(default_factory=dict)
    driving_lane_counts: dict[str, int] = field(default_factory=dict)
    """By edge: the number of lanes, without sidewalks."""
    crossings: set[str] = field(default_factory=set)
    """The edges that are pedestrian crossings."""
    outgoing_links: dict[str, list[Link]] = field(default_factory=lambda: defaultdict(list))
    """By edge. Links from or to internal lanes are omitted."""
    signal_links: dict[str, list[Link]] = field(default_factory=lambda: defaultdict(list))
    """By signal id."""
    programs: dict[str, Program] = field(default_factory=dict)
    """By signal id."""
    railway_signals: dict[str, str] = field(default_factory=dict)
    """The junction type of each rail signal and level crossing."""
    scheduled_signals: set[str] = field(default_factory=set)
    """The signals whose programs a timetable (WAUT) switches."""
    are_signals_off: bool = False

    def get_edges(self, link: Link) -> tuple[str, str]:
        """Return the incoming and the outgoing edge of `link`."""
        return self.lanes[link.from_lane].edge, self.lanes[link.to_lane].edge

    def get_crossing(self, link: Link) -> str | None:
        """Return the crossing that `link` leads onto or away from, or None for a vehicle link."""
        return next((edge for edge in self.get_edges(link)[::-1] if edge in self.crossings), None)

    def find_pedestrian_links(self, signal_id: str) -> frozenset[int]:
        """Return the link indices of `signal_id` that control only pedestrians."""
        links = self.signal_links[signal_id]
        vehicle_links = {link.link_index for link in links if not self.get_crossing(link)}
        return frozenset(link.link_index for link in links) - vehicle_links

    def find_movements(self, signal_id: str, stage_states: Sequence[str]) -> list[Movement]:
        """Group the links of `signal_id` into movements, in the order of their link indices.

        `stage_states` holds the state of each of the signal's stages.
        """
        links_by_index = defaultdict(list)
        for link in self.signal_links[signal_id]:
            links_by_index[link.link_index].append(link)
        groups: dict[tuple[object, tuple[float, ...]], list[Link]] = defaultdict(list)
        for link_index, links in sorted(links_by_index.items()):
            service = tuple(_get_green_weight(state[link_index]) for state in stage_states)
            groups[frozenset(map(self.get_edges, links)), service] += links
        pedestrian_links = self.find_pedestrian_links(signal_id)
        return [
            Movement(
                tuple(links),
                service,
                self.get_crossing(links[0]) if links[0].link_index in pedestrian_links else None,
            )
            for (_, service), links in groups.items()
        ]

    def find_exit(self, link: Link) -> tuple[list[str], float]:
        """Return the edges on which vehicles queue after `link`, and their capacity in vehicles.

        The exit ends after 60 m, or at the next signal.
        """
        edges: list[str] = []
        lane, length_m, capacity = self.lanes[link.to_lane], 0.0, 0.0
        while length_m < _MIN_EXIT_LENGTH_M and lane.edge not in edges:
            edges.append(lane.edge)
            length_m += lane.length_m
            capacity += lane.length_m / _VEHICLE_SPACING_M * self.driving_lane_counts[lane.edge]
            onward = [k for k in self.outgoing_links.get(lane.edge, ()) if k.direction != "t"]
            if not onward or any(k.signal_id for k in onward):
                break
            lane = self.lanes[max(onward, key=lambda k: k.direction == "s").to_lane]
        return edges, max(capacity, 1.0)

    def find_downstream_signal(self, start: Link, candidates: Container[str]) -> str | None:
        """Return the nearest other signal in `candidates` within 1.5 km after the link `start`."""
        frontier, visited_edges = [(0.0, start.to_lane)], set()
        while frontier:
            distance_m, lane_id = heapq.heappop(frontier)
            edge, length_m, _ = self.lanes[lane_id]
            if edge in visited_edges or distance_m + length_m > _MAX_NEIGHBOUR_DISTANCE_M:
                continue
            visited_edges.add(edge)
            for link in self.outgoing_links.get(edge, ()):
                if link.signal_id != start.signal_id and link.signal_id in candidates:
                    return link.signal_id
                if link.direction != "t":
                    heapq.heappush(frontier, (distance_m + length_m, link.to_lane))
        return None


def _get_green_weight(link_state: str) -> float:
    return 0.25 if link_state == "s" else get_priority(link_state) / 2
