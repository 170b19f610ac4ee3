"""The approaches of a network's signals, the counts at each, and the figures derived from them."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gyoji.evaluation.schemas import ApproachFigures, Mode
from gyoji.sumo.connection import SumoConnection
from gyoji.sumo.scene import locate_signal_head
from gyoji.sumo.signals import is_railway_signal, read_controlled_links

type LinkKey = tuple[str, int]
"""A signal's id, and a link's index in its state string."""

_PASSABLE_LINK_STATES = "GgOo"
_VEHICLE_DELAY_LIMITS_S = (10, 20, 35, 55, 80)
_PEDESTRIAN_DELAY_LIMITS_S = (10, 20, 30, 40, 60)


class ApproachKey(NamedTuple):
    """Identifies one mode on one approach or, if `approach` is None, at the whole junction."""

    junction: str
    approach: str | None
    mode: Mode

    @property
    def junction_key(self) -> ApproachKey:
        """The key of the same mode at the whole junction."""
        return ApproachKey(self.junction, None, self.mode)


class SignalApproaches:
    """The approaches, crossings and link states of the road signals in the simulation `sumo`.

    Rail signals and level crossings are excluded.
    """

    def __init__(self, sumo: SumoConnection) -> None:
        self._sumo, lane = sumo, sumo.lane
        signals = sumo.trafficlight.getIDList()
        self.states = {signal: "" for signal in signals if not is_railway_signal(sumo, signal)}
        """Each signal's state string, as of the last `update_states`."""
        self.edges_by_link: dict[LinkKey, list[str]] = {}
        """The approach edges that each link controls."""
        self.crossings: dict[str, ApproachKey] = {}
        self.stop_lines: dict[str, tuple[float, float, float]] = {}
        """For each approach edge: x and y in metres, and the heading in degrees."""
        self.car_approaches: set[ApproachKey] = set()
        """The approaches that are open to cars. Any other is reported only if it had traffic."""
        self._interrupted_links: defaultdict[str, set[int]] = defaultdict(set)
        links = [link for link in read_controlled_links(sumo) if link.signal in self.states]
        entry_lanes = {link.via_lane: link.from_lane for link in links}
        for link in links:
            if link.crossing_lane:
                crossing = lane.getEdgeID(link.crossing_lane)
                self.crossings[crossing] = ApproachKey(link.signal, crossing, "pedestrian")
                continue
            # The second stop line of an indirect turn belongs to the approach of the first.
            edge = lane.getEdgeID(entry_lanes.get(link.from_lane, link.from_lane))
            if edge.startswith(":"):
                continue
            edges = self.edges_by_link.setdefault((link.signal, link.link_index), [])
            if edge not in edges:
                edges.append(edge)
            if link.from_lane not in entry_lanes:
                head = locate_signal_head(sumo, link)
                self.stop_lines.setdefault(edge, (*head.at, head.angle))
                if "passenger" not in lane.getDisallowed(link.from_lane):
                    self.car_approaches.add(ApproachKey(link.signal, edge, "vehicle"))

    def update_states(self) -> None:
        """Read the current state of every signal from SUMO."""
        for signal, previous_state in self.states.items():
            state = self._sumo.trafficlight.getRedYellowGreenState(signal)
            if state != previous_state:
                self.states[signal] = state
                stopped = (i for i in range(len(state)) if state[i] not in _PASSABLE_LINK_STATES)
                self._interrupted_links[signal].update(stopped)

    def must_stop(self, link: LinkKey) -> bool:
        """Return whether `link` shows red, yellow or the stop-then-go state."""
        return self.states[link[0]][link[1]] not in _PASSABLE_LINK_STATES

    def must_yield(self, link: LinkKey) -> bool:
        """Return whether the signal withholds right of way from `link`.

        A link that has only ever shown green is not under the signal's control.
        """
        signal, index = link
        return self.states[signal][index] not in "GO" and index in self._interrupted_links[signal]


@dataclass
class ApproachCounts:
    """The running totals for one `ApproachKey`."""

    arrivals: int = 0
    departures: int = 0
    stops: int = 0
    delay_s: float = 0.0
    queue_histogram: Counter[int] = field(default_factory=Counter)
    """The number of samples with each queue length above zero."""

    def add_counts(self, other: ApproachCounts) -> None:
        """Add `other`, the counts of another episode, in place."""
        self.arrivals += other.arrivals
        self.departures += other.departures
        self.stops += other.stops
        # Multiples of 1/1024 s add exactly, so the sum does not depend on the order of episodes.
        self.delay_s += round(other.delay_s * 1024) / 1024
        self.queue_histogram += other.queue_histogram


@dataclass
class NetworkCounts:
    """The counts at all approaches, for one episode or summed over several."""

    by_approach: defaultdict[ApproachKey, ApproachCounts] = field(
        default_factory=lambda: defaultdict(ApproachCounts)
    )
    stop_lines: dict[str, tuple[float, float, float]] = field(default_factory=dict)
    """As in `SignalApproaches.stop_lines`."""
    sample_count: int = 0
    duration_s: float = 0.0

    def add_counts(self, other: NetworkCounts) -> None:
        """Add `other`, the counts of another episode, in place."""
        self.sample_count += other.sample_count
        self.duration_s = round(self.duration_s + other.duration_s, 3)
        self.stop_lines |= other.stop_lines
        for key, counts in other.by_approach.items():
            self.by_approach[key].add_counts(counts)

    def compute_figures(self) -> list[ApproachFigures]:
        """Return the measures of effectiveness, with one row for each approach and mode.

        The row of a whole junction precedes the rows of its approaches.
        """
        keys = sorted(self.by_approach, key=lambda k: (k.junction, k.mode, k.approach or ""))
        return [self._compute_row(key) for key in keys] if self.sample_count else []

    def _compute_row(self, key: ApproachKey) -> ApproachFigures:
        counts = self.by_approach[key]
        queues = {0: self.sample_count - counts.queue_histogram.total(), **counts.queue_histogram}
        queue_p95 = np.quantile([*queues], 0.95, weights=[*queues.values()], method="inverted_cdf")
        delay_s = counts.delay_s / counts.arrivals if counts.arrivals else None
        x, y, heading = self.stop_lines.get(key.approach or "", (None, None, None))
        return ApproachFigures(
            **key._asdict(),
            volume_per_h=3600 * counts.departures / self.duration_s,
            delay_s=delay_s,
            stops=counts.stops / counts.arrivals if counts.arrivals else None,
            queue_p95=queue_p95,
            level_of_service=None if delay_s is None else get_level_of_service(delay_s, key.mode),
            x=x,
            y=y,
            heading=heading,
        )


def get_level_of_service(delay_s: float, mode: Mode) -> str:
    """Return the level of service, A to F, for the mean control delay `delay_s` of `mode`."""
    limits_s = _PEDESTRIAN_DELAY_LIMITS_S if mode == "pedestrian" else _VEHICLE_DELAY_LIMITS_S
    return "ABCDEF"[bisect_left(limits_s, delay_s)]
