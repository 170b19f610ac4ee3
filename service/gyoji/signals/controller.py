"""The interface between a signal controller and its caller, which owns the clock and all I/O.

At each decision the caller gets the action mask, and then passes a request::

    action_mask = controller.update_mask(time_s, readings)
    link_states = controller.update(time_s, request, readings)

Between decisions it calls `update(time_s, None, readings)`, at every tick or only at
`next_update_s`. A signal runs a program of its own, in a simulator or a cabinet, until the first
request, and again after `release_control`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from gyoji.signals.program import Program


class Detector(NamedTuple):
    """A presence detector, which is active while its condition holds on any of `lanes`.

    | `kind` | Condition |
    |---|---|
    | `occupied` | Any part of a vehicle is on the lane |
    | `queue` | A vehicle is halted |
    | `slow` | The lane has vehicles, and their mean speed is below `max_speed`, in m/s |

    `queue` and `slow` ignore vehicles at a scheduled stop.
    """

    kind: Literal["occupied", "queue", "slow"]
    lanes: tuple[str, ...]
    max_speed: float = 0.0
    precondition: Detector | None = None
    """If set, this detector is active only while that one is active too."""


class ProgramStatus(NamedTuple):
    """The position of the program that runs a signal while its controller does not."""

    phase_index: int
    elapsed_s: float
    """The time since the phase started."""
    state: str


@dataclass(frozen=True, slots=True)
class DetectorReadings:
    """The measurements at one signal at one time."""

    active_detectors: frozenset[Detector] = frozenset()
    program_status: ProgramStatus | None = None
    """Required at a decision while the controller is not in control."""


NO_READINGS = DetectorReadings()


class Handover(NamedTuple):
    """The instruction to start `program` at the phase `phase_index`."""

    program: Program
    is_generated: bool
    """Whether the program must be installed first, because it is not the signal's own."""
    phase_index: int
    remaining_s: float | None
    """The duration of that phase, or None for the duration in the program."""


class SignalController(Protocol):
    """The state machine that enforces the safety rules of one signal.

    Actions are opaque indices below `action_count`: stages for a stage controller, and compatible
    pairs of phases for a ring-barrier controller. The internal state is not part of the interface.

    Attributes:
        signal_id: The id of the signal.
        action_count: The number of actions.
        applied_action: The action that is being served, or to which a transition leads.
        is_in_control: Whether the controller sets the link states, rather than a program.
        next_update_s: The time at which `update` is next due without a request, or infinity.
        update_detectors: The detectors that `update` reads at `next_update_s`.
    """

    signal_id: str
    action_count: int
    applied_action: int
    is_in_control: bool
    next_update_s: float
    update_detectors: tuple[Detector, ...]

    def list_mask_detectors(self) -> Sequence[Detector]:
        """Return the detectors that the next call of `update_mask` reads."""

    def update_mask(self, time_s: float, readings: DetectorReadings) -> bytes:
        """Start a decision and compute the action mask, without changing any link state.

        Args:
            time_s: The time of the decision.
            readings: The measurements at `time_s`.

        Returns:
            One byte for each action, which is 1 if a request for that action is allowed.
        """

    def update(self, time_s: float, request: int | None, readings: DetectorReadings) -> str | None:
        """Advance to `time_s`, and apply `request`.

        Args:
            time_s: The caller's clock, which never decreases.
            request: An action, or None between decisions. A masked action is replaced.
            readings: The measurements at `time_s`.

        Returns:
            The link states to show from `time_s` on, or None while a program runs the signal.
        """

    def release_control(self, time_s: float) -> Handover | None:
        """Pass the signal to a program, in place of a request at the decision at `time_s`.

        Returns:
            The program to start, or None if it already runs or cannot start safely yet. The
            caller repeats the call at each decision, and continues to `update` the controller.
        """
