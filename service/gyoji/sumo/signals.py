"""Signals in a running simulation: reading their links and detectors, and setting their states."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gyoji.signals.controller import (
    NO_READINGS,
    Detector,
    DetectorReadings,
    Handover,
    ProgramStatus,
    SignalController,
)
from gyoji.sumo.connection import SumoConnection, VehicleDomain

_HALTING_SPEED = 0.1
"""In m/s: SUMO's threshold for a halting vehicle."""
_CROSSING_LANE = re.compile(r":.*_c\d+_\d+")
"""netconvert's naming scheme. TraCI has no other way to tell a crossing from a walking area."""
# Values of SUMO's `TrafficLightType`.
_LOGIC_TYPES = {"static": 0, "actuated": 3, "delay_based": 5}
_RAILWAY_TYPES = (1, 2)


class SignalManager:
    """Connects `controllers` to a simulation, whose clock the caller advances.

    At each decision, call `update_masks`, and then `update_states` with requests or
    `resume_programs`. Call `update_states` again whenever the clock reaches `next_update_s`. Until
    the first request the signals are only read, so the run equals that of plain SUMO.

    Attributes:
        action_mask: The allowed actions, with shape (controller_count, max_action_count).
        next_update_s: The earliest time at which a controller needs an update, or infinity.
    """

    def __init__(self, controllers: Sequence[SignalController]) -> None:
        self._controllers, count = controllers, len(controllers)
        self._width = max((controller.action_count for controller in controllers), default=1)
        self._mask_bytes = bytearray(count * self._width)
        self.action_mask = np.frombuffer(self._mask_bytes, bool).reshape(count, self._width)
        self.next_update_s = math.inf
        self._masks = [b""] * count
        self._states: list[str | None] = [None] * count
        self._installed_counts = [0] * count

    def update_masks(self, sumo: SumoConnection, time_s: float) -> None:
        """Start a decision: pass detector readings to the controllers, and update `action_mask`.

        Args:
            sumo: The simulation connection.
            time_s: The simulation time of the decision.
        """
        lights, masks = sumo.trafficlight, self._masks
        for index, controller in enumerate(self._controllers):
            readings, status = NO_READINGS, None
            if not controller.is_in_control:
                name = controller.signal_id
                position = lights.getPhase(name), lights.getSpentDuration(name)
                status = ProgramStatus(*position, lights.getRedYellowGreenState(name))
            if (detectors := controller.list_mask_detectors()) or status:
                readings = _read_detectors(sumo, detectors, status)
            if (mask := controller.update_mask(time_s, readings)) is not masks[index]:
                masks[index], start = mask, index * self._width
                self._mask_bytes[start : start + len(mask)] = mask

    def update_states(
        self, sumo: SumoConnection, time_s: float, requests: Sequence[int] | None = None
    ) -> None:
        """Update the controllers, and send the link states that changed to SUMO.

        Args:
            sumo: The simulation connection.
            time_s: The current simulation time.
            requests: One action for each controller at a decision, or None between decisions.
        """
        states, next_update_s = self._states, math.inf
        for index, controller in enumerate(self._controllers):
            is_due = controller.next_update_s <= time_s
            if requests or is_due:
                readings = NO_READINGS
                if is_due and controller.update_detectors:
                    readings = _read_detectors(sumo, controller.update_detectors)
                state = controller.update(time_s, requests[index] if requests else None, readings)
                if state and state != states[index]:
                    states[index] = state
                    sumo.trafficlight.setRedYellowGreenState(controller.signal_id, state)
            if controller.next_update_s < next_update_s:
                next_update_s = controller.next_update_s
        self.next_update_s = next_update_s

    def resume_programs(self, sumo: SumoConnection, time_s: float) -> None:
        """Start a program at each signal whose controller can release control.

        Args:
            sumo: The simulation connection.
            time_s: The simulation time of the decision.
        """
        for index, controller in enumerate(self._controllers):
            if handover := controller.release_control(time_s):
                self._start_program(sumo, index, handover)
        self.update_states(sumo, time_s)

    def _start_program(self, sumo: SumoConnection, index: int, handover: Handover) -> None:
        lights, name = sumo.trafficlight, self._controllers[index].signal_id
        program, self._states[index] = handover.program, None
        if handover.is_generated:
            # Always under a new id: replacing the logic of an actuated light can hang SUMO.
            self._installed_counts[index] += 1
            program_id = f"gyoji-{self._installed_counts[index]}"
            phases = []
            for phase in program.phases:
                min_s, max_s = phase.duration_s, phase.max_s or phase.duration_s
                phases.append(lights.Phase(min_s, phase.state, min_s, max_s, phase.next_indices))
            logic = lights.Logic(program_id, _LOGIC_TYPES[program.kind], 0, phases)
            logic.subParameter = program.parameters
            lights.setProgramLogic(name, logic)
        else:
            lights.setProgram(name, program.id)
        lights.setPhase(name, handover.phase_index)
        if handover.remaining_s is not None:
            lights.setPhaseDuration(name, handover.remaining_s)


class ControlledLink(NamedTuple):
    """One link that the link state at `link_index` of `signal` controls."""

    signal: str
    link_index: int
    from_lane: str
    to_lane: str
    via_lane: str

    @property
    def crossing_lane(self) -> str | None:
        """The crossing lane that the link enters or, for a `linkIndex2`, leaves; else None."""
        return next(filter(_CROSSING_LANE.fullmatch, (self.to_lane, self.from_lane)), None)


def read_controlled_links(sumo: SumoConnection) -> Iterator[ControlledLink]:
    """Query `sumo` for the links of every signal, including rail signals and level crossings."""
    for signal in sumo.trafficlight.getIDList():
        for link_index, links in enumerate(sumo.trafficlight.getControlledLinks(signal)):
            yield from (ControlledLink(signal, link_index, *lanes) for lanes in links)


def is_railway_signal(sumo: SumoConnection, signal: str) -> bool:
    """Return whether a traffic light is a rail signal or a level crossing.

    Args:
        sumo: The simulation connection.
        signal: The id of the traffic light.
    """
    logics = sumo.trafficlight.getAllProgramLogics(signal)
    return any(logic.type in _RAILWAY_TYPES for logic in logics)


def is_at_stop(vehicle: VehicleDomain, vehicle_id: str) -> bool:
    """Return whether a vehicle is halted at a scheduled stop. Passing a waypoint does not count.

    Args:
        vehicle: TraCI's vehicle domain.
        vehicle_id: The id of the vehicle.
    """
    return bool(vehicle.getStopState(vehicle_id)) and vehicle.getSpeed(vehicle_id) < _HALTING_SPEED


def _read_detectors(
    sumo: SumoConnection, detectors: Sequence[Detector], status: ProgramStatus | None = None
) -> DetectorReadings:
    active = [detector for detector in detectors if _is_active(sumo, detector)]
    return DetectorReadings(frozenset(active), status) if active or status else NO_READINGS


def _is_active(sumo: SumoConnection, detector: Detector) -> bool:
    if detector.precondition and not _is_active(sumo, detector.precondition):
        return False
    if detector.kind == "occupied":
        return any(map(sumo.lane.getLastStepOccupancy, detector.lanes))
    return any(_is_lane_active(sumo, detector, lane) for lane in detector.lanes)


def _is_lane_active(sumo: SumoConnection, detector: Detector, lane: str) -> bool:
    if detector.kind == "queue":
        count = sumo.lane.getLastStepHaltingNumber(lane)
    else:
        is_slow = sumo.lane.getLastStepMeanSpeed(lane) < detector.max_speed
        count = sumo.lane.getLastStepVehicleNumber(lane) if is_slow else 0
    vehicle_ids = sumo.lane.getLastStepVehicleIDs(lane) if count else ()
    return count > sum(is_at_stop(sumo.vehicle, vehicle_id) for vehicle_id in vehicle_ids)
