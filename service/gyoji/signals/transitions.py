"""Safe transitions between stages: intergreen times, and the extension of the all-red.

A transition has one *pivot*: the step at which the junction is clear. A link that loses its green
ends it so that its yellow and red expire at the pivot. A link that gains green starts at or after
the pivot.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from gyoji.signals.constraints import MinimumDurations
from gyoji.signals.controller import Detector
from gyoji.signals.network import Link
from gyoji.signals.program import PERMISSIVE, YELLOW, Timing, Transition, get_priority, has_yellow
from gyoji.signals.stages import Stages

MAX_EXTENSION_S = 15.0
"""The maximum all-red extension. Turning vehicles and their followers can take 10 s to clear."""
_STANDING_SPEED, _CLEARING_SPEED = 1.0, 4.0
"""In m/s. A vehicle below `_CLEARING_SPEED` would not clear before the cross traffic arrives."""

# For links to which the program gives no such time. Both are netconvert's urban defaults.
_DEFAULT_YELLOW_S = 3.0
_DEFAULT_PEDESTRIAN_CLEARANCE_S = 5.0


@dataclass
class _LinkIntervals:
    """The longest intervals that the program gives one link, in steps."""

    yellow: int = 0
    yellow_state: str = "y"
    red_after: int = 0
    """From the end of its yellow, or of a crossing's green, to the pivot."""
    red_before: int = 0
    """The all-red that precedes its green."""
    late_start: int = 0
    """From the pivot to its green, as after a leading pedestrian interval."""
    red_amber: int = 0

    def schedule_states(
        self, old: str, new: str, pivot: int, clearance: int | None
    ) -> dict[int, str]:
        """Return one link's states during a transition, by the step at which each starts.

        Args:
            old: The link state before the transition.
            new: The link state after the transition.
            pivot: The step at which the junction is clear.
            clearance: The number of steps from the end of the green to `pivot`, or None if the link
                loses no priority.
        """
        link_states = {}
        if clearance is not None:
            link_states[pivot - clearance] = self.yellow_state
            link_states[pivot - clearance + self.yellow] = "r"
        if _gains_priority(old, new):
            start = pivot + self.late_start
            if self.red_amber and (clearance is not None or not get_priority(old)):
                link_states[max([start - self.red_amber, *link_states])] = "u"
            link_states[start] = new
        elif old != new and not (new == "r" and clearance is not None):
            link_states[0 if new == "r" else pivot] = new
        return link_states


class IntergreenTable:
    """The intervals of each link, measured in the program of `stages`.

    `timing.yellow_s` and `timing.all_red_s` override the intervals of vehicle links.

    Attributes:
        max_yellow_steps: The longest yellow of any link.
    """

    def __init__(self, stages: Stages, timing: Timing) -> None:
        self._pedestrian_links = stages.pedestrian_links
        self._intervals = [_LinkIntervals() for _ in stages.states[0]]
        program = stages.program
        durations_s = [
            stages.placeholder_replacements_s.get(index, max(phase.duration_s, phase.min_s))
            for index, phase in enumerate(program.phases)
        ]
        for stage_index in stages.phase_indices:
            for first_index in program.get_successors(stage_index):
                indices = stage_index, *stages.list_phases_to_stage(first_index)
                lengths = (timing.ceil_steps(durations_s[index]) for index in indices[1:-1])
                states = [program.phases[index].state for index in indices]
                self._measure_intervals(states, [0, *accumulate(lengths)])
        self._apply_defaults_and_overrides(stages, timing)
        self.max_yellow_steps = max(intervals.yellow for intervals in self._intervals)

    def build_transition(self, from_state: str, to_state: str, min_pivot: int = 0) -> Transition:
        """Return a safe transition from `from_state` to `to_state`.

        `from_state` is any state of the program, and `to_state` that of a stage. The pivot is at
        least `min_pivot` steps after the start.
        """
        links = list(zip(self._intervals, from_state, to_state, strict=False))
        gaining = [intervals for intervals, old, new in links if _gains_priority(old, new)]
        all_red = max((intervals.red_before for intervals in gaining), default=0)
        pedestrians = self._pedestrian_links
        clearances = {
            i: intervals.yellow + max(intervals.red_after, 0 if i in pedestrians else all_red)
            for i, (intervals, old, new) in enumerate(links)
            # Protected to permissive is a loss too: drivers must be told that they have to yield.
            if old in YELLOW or get_priority(old) > get_priority(new)
        }
        pivot = max(min_pivot, 0, *clearances.values(), *(link.red_amber for link in gaining))
        columns = [
            intervals.schedule_states(old, new, pivot, clearances.get(link_index))
            for link_index, (intervals, old, new) in enumerate(links)
        ]
        state, transition = from_state[: len(links)], []
        for step in sorted({0}.union(*columns)):
            state = "".join(c.get(step, old) for c, old in zip(columns, state, strict=True))
            transition.append((step, state))
        return tuple(transition)

    def _measure_intervals(self, states: list[str], starts: list[int]) -> None:
        """Record the intervals in `states`, which lead from one stage to the next.

        `starts` holds the step at which each of `states[1:]` starts.
        """
        lengths = [end - start for start, end in pairwise([*starts, starts[-1]])]
        green_ends, green_starts, yellow_ends = {}, {}, []
        for link_index, intervals in enumerate(self._intervals):
            yellow = red_amber = 0
            link_states = pairwise(state[link_index] for state in states)
            for (old, new), start, length in zip(link_states, starts, lengths, strict=True):
                if new in YELLOW:
                    yellow += length
                    intervals.yellow_state, green_ends[link_index] = new, start + length
                    yellow_ends.append(start + length)
                elif new == "u":
                    red_amber += length
                if get_priority(old) and not get_priority(new):
                    green_ends.setdefault(link_index, start)
                elif get_priority(new) > get_priority(old):
                    green_starts[link_index] = start
            intervals.yellow = max(intervals.yellow, yellow)
            intervals.red_amber = max(intervals.red_amber, red_amber)
        last_end = max(green_ends.values(), default=0)
        pivot = min((s for s in green_starts.values() if s >= last_end), default=starts[-1])
        all_red = pivot - max(yellow_ends, default=pivot)
        for link_index, intervals in enumerate(self._intervals):
            if link_index in green_ends:
                intervals.red_after = max(intervals.red_after, pivot - green_ends[link_index])
            if link_index in green_starts:
                intervals.red_before = max(intervals.red_before, all_red)
                intervals.late_start = max(intervals.late_start, green_starts[link_index] - pivot)

    def _apply_defaults_and_overrides(self, stages: Stages, timing: Timing) -> None:
        to_steps = timing.ceil_steps
        default_yellow = max(link.yellow for link in self._intervals) or to_steps(_DEFAULT_YELLOW_S)
        for link_index, intervals in enumerate(self._intervals):
            if timing.all_red_s is not None:
                intervals.red_before = 0
            if link_index in self._pedestrian_links:
                intervals.red_after = max(
                    intervals.red_after or to_steps(_DEFAULT_PEDESTRIAN_CLEARANCE_S),
                    to_steps(stages.crossing_times_s.get(link_index, 0)),
                )
                continue
            intervals.yellow = to_steps(timing.yellow_s or 0) or intervals.yellow or default_yellow
            if timing.all_red_s is not None:
                intervals.red_after = to_steps(timing.all_red_s)


class AllRedExtension(NamedTuple):
    """The point at which a transition waits for vehicles that stand inside the junction.

    A program lets permissive turns clear in its next phase. A request can skip that phase, and
    cross traffic that enters among the standing vehicles can cause a permanent gridlock.
    """

    offset: int
    """The step of the transition at which stopped traffic first gets green or red-amber."""
    state: str
    """The state that is shown while waiting."""
    min_steps: int
    """The minimum extension: more than 1 if it starts a `state` that has a `minDur`."""
    start_detector: Detector
    """Starts the extension."""
    hold_detector: Detector
    """Continues an extension that has started."""


def find_all_red_extension(
    from_state: str, transition: Transition, links: Sequence[Link], minimums: MinimumDurations
) -> AllRedExtension | None:
    """Return the extension point of `transition`, or None if it stops no permissive link.

    Args:
        from_state: The state of the stage that ends.
        transition: The transition to the next stage.
        links: All links of the signal.
        minimums: The minimum durations of the signal's states.
    """
    to_state = transition[-1][1]
    stopping = [
        k
        for k in links
        if k.via_lane and get_priority(from_state[k.link_index]) and to_state[k.link_index] in "rs"
    ]
    if not any(get_priority(from_state[link.link_index]) == PERMISSIVE for link in stopping):
        return None
    lanes = tuple(link.via_lane for link in stopping)
    detectors = [Detector("slow", lanes, speed) for speed in (_STANDING_SPEED, _CLEARING_SPEED)]
    for (_, previous), (step, state) in pairwise(transition):
        if _releases_traffic(previous, state):
            all_red = previous.replace("y", "r").replace("Y", "r")
            min_steps = 1 if all_red == previous else max(minimums.get_steps(all_red), 1)
            return AllRedExtension(step, all_red, min_steps, *detectors)
    return None


def _gains_priority(old: str, new: str) -> bool:
    return get_priority(new) not in (0, get_priority(old))


def _releases_traffic(previous: str, state: str) -> bool:
    """Return whether `state` gives green to a link that is stopped in `previous`.

    Red-amber announces green, so it counts as well, unless it overlaps a yellow.
    """
    pairs = zip(previous, state, strict=True)
    started = {new for old, new in pairs if old != new and not get_priority(old)}
    return any(map(get_priority, started)) or ("u" in started and not has_yellow(state))
