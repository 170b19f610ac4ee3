"""The stage controller keeps its rules without a simulator, whatever the caller does."""

import math
import random
import subprocess
import sys
from dataclasses import replace
from itertools import groupby

import pytest

from gyoji.signals.controller import NO_READINGS, DetectorReadings, ProgramStatus
from gyoji.signals.network import Lane, Link, Network
from gyoji.signals.program import Phase, Program, Timing
from gyoji.signals.stage_controller import build_controllers
from tests.support.signal_programs import (
    CROSSINGS,
    EAST_WEST,
    LINKS,
    NORTH_SOUTH,
    check_clearances,
    find_spans,
    get_longest_red,
    get_priority,
    get_runs,
    sample_actions,
    sample_program,
    to_yellow,
)

TIMING = Timing(step_s=1.0, decision_steps=5)
ALL_RED = "r" * len(LINKS)
TWO_STAGES = [
    phase
    for green in (NORTH_SOUTH, EAST_WEST)
    for phase in ((green, 30), (to_yellow(green), 3), (ALL_RED, 2))
]


def build_controller(phases, timing=TIMING):
    """Return the controller of a junction with one lane for each link, which runs `phases`."""
    network = Network(crossings={f"out{index}" for index in CROSSINGS})
    for index in LINKS:
        edges = f"in{index}", f"out{index}", f":C_{index}"
        network.lanes |= {f"{edge}_0": Lane(edge, 100.0, 13.9) for edge in edges}
        network.driving_lane_counts |= dict.fromkeys(edges, 1)
        from_lane, to_lane, via_lane = (f"{edge}_0" for edge in edges)
        via_lane = "" if index in CROSSINGS else via_lane
        network.signal_links["C"].append(Link(from_lane, to_lane, "s", "C", index, via_lane))
    network.programs["C"] = Program("own", tuple(Phase(*phase) for phase in phases))
    (controller,) = build_controllers(network, None, timing)
    return controller


def read_first_stage(controller):
    """Return the readings of a signal whose program has just started its first stage."""
    stages = controller.rules.stages
    status = ProgramStatus(stages.phase_indices[0], 0.0, stages.states[0])
    return DetectorReadings(program_status=status)


def run_controller(controller, requests, is_active=lambda: False, is_missed=lambda: False):
    """Return the state in each step, with one of `requests` at each decision.

    `is_active()` gives a detector's value, and `is_missed()` whether the caller skips a tick.
    """
    timing, states = controller.rules.timing, []
    state = controller.update(timing.begin_s, 0, read_first_stage(controller))
    for step in range(len(requests) * timing.decision_steps):
        decision, offset = divmod(step, timing.decision_steps)
        if step and not is_missed():
            request = None if offset else requests[decision] % controller.action_count
            time_s = timing.begin_s + timing.to_seconds(step)
            detectors = controller.update_detectors if time_s >= controller.next_update_s else ()
            active = frozenset(detector for detector in detectors if is_active())
            state = controller.update(time_s, request, DetectorReadings(active))
        states.append(state)
    return states


@pytest.mark.parametrize("miss_rate", [0, 0.3])
@pytest.mark.parametrize("seed", range(25))
def test_no_requests_or_readings_shorten_a_yellow_or_a_minimum_green(seed, miss_rate):
    rng = random.Random(seed)
    sampled = sample_program(rng)
    timing = Timing(
        step_s=rng.choice([1.0, 0.5]),
        decision_steps=rng.choice([1, 4, 10]),
        min_green_s=rng.choice([1, 5, 8]),
        max_red_s=None,
        is_cyclic=rng.random() < 0.3,
        begin_s=rng.choice([0, 25_200]),
    )
    limit_s = build_controller(sampled.phases, timing).rules.min_feasible_max_red_s
    timing = replace(timing, max_red_s=limit_s + rng.choice([0, 30]))
    states = run_controller(
        build_controller(sampled.phases, timing),
        sample_actions(rng, 1000 // timing.decision_steps),
        is_active=lambda: rng.random() < 0.7,
        is_missed=lambda: rng.random() < miss_rate,
    )
    assert len(get_runs(states)) > 10
    check_clearances(states, sampled, timing.step_s)
    for link in LINKS:
        for start, end in find_spans(states, link, "(?<=[^GgO])[GgO]+(?=[^GgO])"):
            assert (end - start) * timing.step_s >= timing.min_green_s
    if not miss_rate:  # A controller cannot meet a deadline at which it is not called.
        served = [k for k in LINKS if any(get_priority(state[k]) for state, _ in sampled.phases)]
        assert get_longest_red(states, served) * timing.step_s <= timing.max_red_s


def test_updates_at_next_update_s_produce_the_whole_transition():
    controller = build_controller(TWO_STAGES)
    assert controller.update(0, 0, read_first_stage(controller)) == NORTH_SOUTH
    assert controller.next_update_s == math.inf
    changes = [(10, controller.update(10, 1, NO_READINGS))]
    while (time_s := controller.next_update_s) < math.inf:
        changes.append((time_s, controller.update(time_s, None, NO_READINGS)))
    assert changes == [(10, to_yellow(NORTH_SOUTH)), (13, ALL_RED), (15, EAST_WEST)]


def test_the_mask_allows_only_the_current_stage_during_the_minimum_green():
    controller = build_controller(TWO_STAGES)
    assert controller.update_mask(0, read_first_stage(controller)) == bytes([1, 0])
    assert controller.update(0, 1, NO_READINGS) == NORTH_SOUTH
    assert controller.update_mask(5, NO_READINGS) == bytes([1, 1])


@pytest.mark.parametrize("request_index", [-1, 2])
def test_an_unknown_request_holds_the_current_stage(request_index):
    controller = build_controller(TWO_STAGES)
    controller.update(0, 0, read_first_stage(controller))
    assert controller.update(10, request_index, NO_READINGS) == NORTH_SOUTH


@pytest.mark.parametrize(("active_count", "expected_s"), [(0, 2), (4, 6), (100, 17)])
def test_the_all_red_is_extended_while_a_detector_is_active_for_up_to_15_s(
    active_count, expected_s
):
    values = iter([True] * active_count)
    states = run_controller(
        build_controller(TWO_STAGES), [0] + [1] * 8, lambda: next(values, False)
    )
    assert get_runs(states) == [(to_yellow(NORTH_SOUTH), 3), (ALL_RED, expected_s)]


def test_max_red_forces_a_transition_against_a_constant_request():
    states = run_controller(build_controller(TWO_STAGES, replace(TIMING, max_red_s=40)), [0] * 10)
    assert [state for state, _ in groupby(states)].count(EAST_WEST) == 1
    assert 35 < states.index(EAST_WEST) <= 40


def test_takeover_completes_the_running_transition():
    controller = build_controller(TWO_STAGES)
    yellow = DetectorReadings(program_status=ProgramStatus(1, 1.0, to_yellow(NORTH_SOUTH)))
    assert controller.update(0, 0, yellow) == to_yellow(NORTH_SOUTH)
    assert (controller.is_in_control, controller.applied_action) == (True, 1)
    assert controller.green_start_step >= 2 + 2


def test_release_waits_for_the_minimum_green_and_resumes_at_the_current_stage():
    controller = build_controller(TWO_STAGES)
    run_controller(controller, [0, 1, 1])  # The second stage turns green at 10 s.
    controller.update_mask(14, NO_READINGS)
    assert controller.release_control(14) is None
    controller.update_mask(15, NO_READINGS)
    handover = controller.release_control(15)
    assert (handover.program.id, handover.is_generated, handover.phase_index) == ("own", False, 3)
    assert controller.update(16, None, NO_READINGS) is None


def test_a_decision_under_a_program_requires_its_status():
    with pytest.raises(ValueError, match="program_status is required"):
        build_controller(TWO_STAGES).update(0, 0, NO_READINGS)


def test_importing_the_package_loads_no_sumo():
    script = """
import importlib, pkgutil, sys, gyoji.signals
for module in pkgutil.iter_modules(gyoji.signals.__path__, "gyoji.signals."):
    importlib.import_module(module.name)
print(*sys.modules)
"""
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "gyoji.signals.stage_controller" in modules
    assert {"sumo", "sumolib", "libsumo", "traci", "gyoji.sumo"}.isdisjoint(modules)
