"""Signal programs and their timing parameters.

A *state* is a string with one character, the *link state*, for each link index of a signal. The
characters are those of SUMO's `tlLogic`.
"""

import math
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element, SubElement

type Transition = tuple[tuple[int, str], ...]
"""States, each with the step at which it starts. The last state is the target stage."""

YELLOW = "yY"
PERMISSIVE, PROTECTED = 1, 2
_PRIORITIES = {"G": PROTECTED, "O": PROTECTED, "g": PERMISSIVE, "o": PERMISSIVE}

DEFAULT_DECISION_S = 5.0
DEFAULT_MIN_GREEN_S = 5.0
DEFAULT_MAX_RED_S = 120.0


def get_priority(link_state: str) -> int:
    """Return `PROTECTED` or `PERMISSIVE` for a green `link_state`, and 0 if traffic must stop."""
    return _PRIORITIES.get(link_state, 0)


def has_yellow(state: str) -> bool:
    """Return whether any link of `state` is yellow."""
    return "y" in state or "Y" in state


@dataclass(frozen=True, kw_only=True)
class Timing:
    """The timing parameters of a controller.

    Controllers count in steps of `step_s` seconds, and round every duration to the safe side.
    """

    step_s: float
    decision_steps: int
    min_green_s: float = DEFAULT_MIN_GREEN_S
    max_red_s: float | None = DEFAULT_MAX_RED_S
    """None for no limit."""
    yellow_s: float | None = None
    """None keeps the program's own duration, as for `all_red_s`."""
    all_red_s: float | None = None
    is_cyclic: bool = False
    """Whether the stages must run in the program's order."""
    begin_s: float = 0.0
    """The caller's clock at step 0."""

    @property
    def decision_s(self) -> float:
        """The interval between decisions, in seconds."""
        return self.to_seconds(self.decision_steps)

    def ceil_steps(self, duration_s: float) -> int:
        """Return the smallest number of steps that lasts at least `duration_s`."""
        return math.ceil(round(duration_s / self.step_s, 6))

    def floor_steps(self, duration_s: float) -> int:
        """Return the largest number of steps that lasts at most `duration_s`."""
        return math.floor(round(duration_s / self.step_s, 6))

    def to_seconds(self, steps: int) -> float:
        """Return the duration of `steps` in seconds, rounded to milliseconds."""
        return round(steps * self.step_s, 3)

    def ceil_to_decision(self, steps: int) -> int:
        """Return `steps` rounded up to a multiple of `decision_steps`."""
        return -(-steps // self.decision_steps) * self.decision_steps


def build_default_timing(step_s: float) -> Timing:
    """Return the default parameters, with `decision_s` rounded to a multiple of `step_s`."""
    return Timing(step_s=step_s, decision_steps=max(round(DEFAULT_DECISION_S / step_s), 1))


@dataclass(frozen=True)
class Phase:
    """One state of a program, with its duration."""

    state: str
    duration_s: float
    max_s: float | None = None
    """The duration up to which traffic can extend the phase. `duration_s` is then the minimum."""
    next_indices: tuple[int, ...] = ()
    """The phases that can follow. If empty, the phase with the next index follows."""
    min_s: float = 0.0
    """The `minDur` attribute, or 0."""


@dataclass(frozen=True)
class Program:
    """A cyclic sequence of phases: a `tlLogic`."""

    id: str
    phases: tuple[Phase, ...]
    kind: str = "static"
    """The `type` attribute, such as `static` or `actuated`."""
    offset_s: float = 0.0
    """The time at which phase 0 starts. It is set only for generated programs."""
    parameters: dict[str, str] = field(default_factory=dict)
    link_min_s: dict[int, float] = field(default_factory=dict)
    """The minimum green by link index, from the parameters `linkMinDur:INDEX`."""

    @property
    def cycle_s(self) -> float:
        """The sum of the phases' durations."""
        return round(sum(phase.duration_s for phase in self.phases), 3)

    def to_xml(self, signal: str) -> Element:
        """Return this fixed-time program as the `tlLogic` of the signal with the id `signal`."""
        logic = Element("tlLogic", id=signal, type=self.kind, programID=self.id)
        logic.set("offset", str(self.offset_s))
        for phase in self.phases:
            node = SubElement(logic, "phase", duration=str(phase.duration_s), state=phase.state)
            if phase.next_indices:
                node.set("next", " ".join(map(str, phase.next_indices)))
        return logic

    def get_successors(self, index: int) -> tuple[int, ...]:
        """Return the indices of the phases that can follow the phase at `index`."""
        return tuple(i % len(self.phases) for i in self.phases[index].next_indices or (index + 1,))

    def get_predecessor(self, index: int) -> int:
        """Return the index of the nearest earlier phase that can lead to the phase at `index`."""
        count = len(self.phases)
        earlier = ((index - distance) % count for distance in range(1, count + 1))
        return next((i for i in earlier if index in self.get_successors(i)), (index - 1) % count)

    def get_repeats(self, *indices: int) -> list[int]:
        """Return the phases that always follow a phase at `indices` and show the same state."""
        repeats = []
        for index in indices:
            run = [index]
            while len(successors := set(self.get_successors(run[-1])) - {run[-1]}) == 1:
                successor = successors.pop()
                if successor in run or self.phases[successor].state != self.phases[index].state:
                    break
                run.append(successor)
            repeats += run[1:]
        return repeats

    def get_phase_order(self) -> list[int]:
        """Return the phase indices in the order in which a fixed-time program runs, from 0."""
        order = [0]
        while (index := self.get_successors(order[-1])[0]) not in order:
            order.append(index)
        return order

    def locate_phase(self, time_s: float) -> tuple[int, float]:
        """Return the index of the phase that is active at `time_s`, and its remaining seconds.

        The program must be fixed-time.
        """
        order = self.get_phase_order()
        durations_ms = [round(self.phases[index].duration_s * 1000) for index in order]
        elapsed_ms = round((time_s - self.offset_s) * 1000) % sum(durations_ms)
        position = 0
        while elapsed_ms >= durations_ms[position]:
            elapsed_ms -= durations_ms[position]
            position += 1
        return order[position], (durations_ms[position] - elapsed_ms) / 1000
