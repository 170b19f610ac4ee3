"""`SignalManager` drives any `SignalController`, including one with two independent rings."""

import math
from types import SimpleNamespace

from gyoji.signals.controller import Detector, Handover
from gyoji.signals.program import Program
from gyoji.sumo.signals import SignalManager

PHASE_PAIRS = [(0, 2), (0, 3), (1, 2), (1, 3)]
"""By action: the green link of each ring. All four lie on one side of the barrier."""
YELLOWS_S = (3, 5)
CALL = Detector("occupied", ("left_turn_0",))


class TwoRingController:
    """Each ring times its own yellow. Link 1 can be requested only while `CALL` is active."""

    signal_id, action_count = "C", len(PHASE_PAIRS)
    update_detectors = ()

    def __init__(self):
        self.applied_action, self.is_in_control, self.next_update_s = 0, False, math.inf
        self.greens, self.yellow_ends_s = list(PHASE_PAIRS[0]), [math.inf, math.inf]

    def list_mask_detectors(self):
        return [CALL]

    def update_mask(self, time_s, readings):
        return bytes(1 not in pair or CALL in readings.active_detectors for pair in PHASE_PAIRS)

    def update(self, time_s, request, readings):
        if request is not None:
            self.applied_action, self.is_in_control = request, True
        state = ["r"] * 4
        for ring, link in enumerate(PHASE_PAIRS[self.applied_action]):
            if time_s >= self.yellow_ends_s[ring]:
                self.greens[ring], self.yellow_ends_s[ring] = link, math.inf
            elif link != self.greens[ring]:
                self.yellow_ends_s[ring] = min(self.yellow_ends_s[ring], time_s + YELLOWS_S[ring])
            state[self.greens[ring]] = "G" if link == self.greens[ring] else "y"
        self.next_update_s = min(self.yellow_ends_s)
        return "".join(state)

    def release_control(self, time_s):
        self.is_in_control = False
        return Handover(Program("nema", ()), False, 0, None)


def create_connection(commands, occupancy):
    """Return a stand-in for SUMO that appends each command's value to `commands`."""

    def record_command(signal_id, value):
        commands.append(value)

    lights = SimpleNamespace(
        getPhase=lambda _: 0,
        getSpentDuration=lambda _: 0.0,
        getRedYellowGreenState=lambda _: "GrGr",
        **dict.fromkeys(["setRedYellowGreenState", "setProgram", "setPhase"], record_command),
    )
    lane = SimpleNamespace(getLastStepOccupancy=lambda _: occupancy)
    return SimpleNamespace(trafficlight=lights, lane=lane)


def test_the_mask_follows_the_detectors_that_the_controller_lists():
    manager = SignalManager([TwoRingController()])
    for occupancy, expected in (0.0, [True, True, False, False]), (0.4, [True] * 4):
        manager.update_masks(create_connection([], occupancy), 0.0)
        assert manager.action_mask.tolist() == [expected]


def test_two_rings_change_at_their_own_times_and_release_to_a_program():
    commands, manager = [], SignalManager([TwoRingController()])
    sumo, times_s = create_connection(commands, 1.0), []
    manager.update_masks(sumo, 0.0)
    manager.update_states(sumo, 0.0, [3])
    while manager.next_update_s < math.inf:
        times_s.append(manager.next_update_s)
        manager.update_states(sumo, manager.next_update_s)
    manager.update_states(sumo, 10.0, [3])  # An unchanged state is not sent again.
    manager.resume_programs(sumo, 15.0)
    assert times_s == [3, 5]
    assert commands == ["yryr", "rGyr", "rGrG", "nema", 0]
