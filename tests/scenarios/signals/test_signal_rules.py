"""No sequence of actions violates the signal rules, whatever the program."""

import random
import re
from dataclasses import replace
from itertools import groupby, pairwise

import pytest

from gyoji.sumo.build import element, write
from gyoji.sumo.engine import Setup
from tests.support.signal_programs import (
    LEFT_TURNS,
    LINKS,
    NETWORK,
    VEHICLE_LINKS,
    check_clearances,
    find_min_max_red_s,
    find_spans,
    get_priority,
    sample_actions,
    sample_program,
)
from tests.support.signals import record_decisions

SLOW_VEHICLE = element(
    "routes",
    element("vType", id="slow", maxSpeed=0.15, sigma=0),
    element("trip", id="a", type="slow", from_="N_in", to="E_out", depart=0, departPos=-1),
)


def build_setup(phases, directory, step_s=1.0, kind="static"):
    nodes = (element("phase", state=state, duration=seconds) for state, seconds in phases)
    logic = element("tlLogic", *nodes, id="C", programID="sampled", type=kind)
    additional = write(directory / "sampled.add.xml", element("additional", logic))
    return Setup(network=NETWORK, additional=(additional,), step_s=step_s)


@pytest.mark.parametrize("seed", range(24))
def test_random_actions_on_a_random_program_satisfy_every_rule(pool, tmp_path, seed):
    rng = random.Random(seed)
    sampled, step_s = sample_program(rng), rng.choice([1.0, 1.0, 0.5])
    setup = build_setup(sampled.phases, tmp_path, step_s, rng.choice(["static", "actuated"]))
    if seed % 4 == 0:  # Vehicles that stand in the junction extend the transitions.
        setup = replace(setup, routes=(write(tmp_path / "turns.rou.xml", LEFT_TURNS),))
    params = {
        "decision_s": rng.choice([1, 2, 5, 10]),
        "min_green_s": rng.choice([1, 5, 8]),
        "phase_order": rng.choice(["free", "free", "cyclic"]),
    }
    max_red_s = find_min_max_red_s(setup, params, "max_red_s: must be at least") + rng.choice(
        [0, 0, 7, 60]
    )
    idle_count = rng.choice([0, rng.randrange(30)])
    actions = [None] * idle_count + sample_actions(rng, 1200 // params["decision_s"])
    states, decisions = pool.run_function(
        record_decisions, setup, params | {"max_red_s": max_red_s}, actions
    )

    check_clearances(states, sampled, step_s)
    takeover = idle_count * params["decision_s"] / step_s
    for link in LINKS:
        if any(get_priority(state[link]) for state, _ in sampled.phases):
            reds = [end - at for at, end in find_spans(states, link, "[^GgO]+") if at >= takeover]
            assert max(reds, default=0) * step_s <= max_red_s
        for start, end in find_spans(states, link, "(?<=[^GgO])[GgO]+(?=[^GgO])"):
            assert start < takeover or (end - start) * step_s >= params["min_green_s"]
    for action, (mask, applied) in zip(actions[idle_count:], decisions[idle_count:], strict=True):
        assert len(mask) == sampled.stages
        assert mask[applied]
        assert applied == action % len(mask) or not mask[action % len(mask)]
    visited = [stage for stage, _ in groupby(applied for _, applied in decisions[idle_count:])]
    assert set(visited) == set(range(sampled.stages))
    if params["phase_order"] == "cyclic":
        assert all(new == (old + 1) % sampled.stages for old, new in pairwise(visited))


@pytest.mark.parametrize("seed", range(100, 110))
def test_repeated_takeover_and_release_keep_the_clearances(pool, tmp_path, seed):
    rng = random.Random(seed)
    sampled = sample_program(rng)
    actions = []
    for _ in range(60):
        actions += [None] * rng.randrange(25) + sample_actions(rng, rng.randrange(8))
    params = {"decision_s": rng.choice([1, 3]), "max_red_s": None}
    states, _ = pool.run_function(
        record_decisions, build_setup(sampled.phases, tmp_path), params, actions
    )
    check_clearances(states, sampled, 1.0)


def record_first_transition(pool, tmp_path, phases, **params):
    """Return the states from the first stage to the second, each with its seconds."""
    states, _ = pool.run_function(
        record_decisions, build_setup(phases, tmp_path), params, [0] + [1] * 6
    )
    return [(state, len(list(steps))) for state, steps in groupby(states)][1:-1]


WITH_CROSSINGS = [
    ("GGgrrrGGgrrrrGrG", 30),
    ("GGgrrrGGgrrrrrrr", 6),
    ("yyyrrryyyrrrrrrr", 4),
    ("rrrrrrrrrrrrrrrr", 2),
    ("rrrrrrrrrrrrGrGr", 3),
    ("rrrGGgrrrGGgGrGr", 30),
    ("rrrGGgrrrGGgrrrr", 6),
    ("rrryyyrrryyyrrrr", 4),
]


def test_a_transition_keeps_the_programs_clearance_and_leading_interval(pool, tmp_path):
    assert record_first_transition(pool, tmp_path, WITH_CROSSINGS) == WITH_CROSSINGS[1:5]


def test_yellow_and_all_red_overrides_keep_the_pedestrian_clearance(pool, tmp_path):
    runs = record_first_transition(pool, tmp_path, WITH_CROSSINGS, yellow_s=3, all_red_s=0)
    assert runs == [(WITH_CROSSINGS[1][0], 9), (WITH_CROSSINGS[2][0], 3), WITH_CROSSINGS[4]]


def test_a_program_without_yellow_gets_one(pool, tmp_path):
    phases = [("GGgrrrGGgrrrrrrr", 30), ("rrrGGgrrrGGgrrrr", 30)]
    assert record_first_transition(pool, tmp_path, phases) == [("yyyrrryyyrrrrrrr", 3)]


def test_standing_turns_hold_the_all_red_for_up_to_15_s_and_not_the_red_amber(pool, tmp_path):
    phases = []
    for green in "GGgrrrGGgrrrrrrr", "rrrGGgrrrGGgrrrr":
        ready, ending = (re.sub("[Gg]", link_state, green) for link_state in "uy")
        phases += [(ready, 1), (green, 20), (ending, 3), ("r" * 16, 1)]
    setup = replace(
        build_setup(phases, tmp_path), routes=(write(tmp_path / "a.rou.xml", SLOW_VEHICLE),)
    )
    states, _ = pool.run_function(record_decisions, setup, {}, [0, 0, 1, 1, 1] * 4)
    runs = [(state, len(list(steps))) for state, steps in groupby(states)][1:-1]
    all_reds = [seconds for state, seconds in runs if set(state) == {"r"}]
    assert (all_reds[0], all_reds[-1]) == (1 + 15, 1)
    assert {seconds for state, seconds in runs if "u" in state} == {1}
    assert {seconds for state, seconds in runs if "y" in state} == {3}


def test_a_green_can_be_held_indefinitely_without_max_red(pool, tmp_path):
    setup = build_setup(WITH_CROSSINGS, tmp_path)
    states, _ = pool.run_function(record_decisions, setup, {"max_red_s": None}, [0] * 100)
    assert set(states) == {WITH_CROSSINGS[0][0]}


def test_max_red_ends_a_green_close_to_the_deadline(pool, tmp_path):
    states, _ = pool.run_function(
        record_decisions, build_setup(WITH_CROSSINGS, tmp_path), {}, [0] * 30
    )
    assert 115 < find_spans(states, 3, "r+")[0][1] <= 120


def test_defaults_run_a_program_too_long_for_the_default_limit(pool, tmp_path):
    phases = []
    for link in range(12):
        phases += [("r" * link + x + "r" * (15 - link), s) for x, s in (("G", 9), ("y", 6))]
    states, _ = pool.run_function(record_decisions, build_setup(phases, tmp_path), {}, [0] * 100)
    assert all(len(find_spans(states, link, "G+")) >= 2 for link in VEHICLE_LINKS)
