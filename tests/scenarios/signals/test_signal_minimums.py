"""`minDur`, `linkMinDur` and the reported `max_red_s` hold in the states that SUMO shows."""

import random
from dataclasses import replace

import pytest

from gyoji.core.errors import InvalidInputError
from gyoji.sumo.build import element, write
from gyoji.sumo.engine import Setup
from gyoji.sumo.network import inspect_signals
from gyoji_scenarios.signals.baselines import Actuated, Webster
from tests.support.signal_programs import (
    EAST_WEST,
    LEFT_TURNS,
    LINKS,
    NETWORK,
    NORTH_SOUTH,
    build_logic,
    build_plan,
    check_clearances,
    find_min_max_red_s,
    find_spans,
    get_longest_red,
    get_priority,
    get_runs,
    sample_program,
    to_yellow,
)
from tests.support.signals import record_states


def build_setup(directory, *logics):
    additional = write(directory / "program.add.xml", element("additional", *logics))
    routes = write(directory / "turns.rou.xml", LEFT_TURNS)
    return Setup(network=NETWORK, routes=(routes,), additional=(additional,))


def sample_minimums(rng, sampled):
    """Return the phases with a minDur, some split in two, and the minimum of each state."""
    phases, min_s = [], {}
    for state, duration_s in sampled.phases:
        is_stage = state in sampled.stage_states and duration_s >= 10
        minimum_s = rng.choice([0, duration_s // 2, duration_s]) if is_stage else duration_s
        if is_stage and minimum_s and rng.random() < 0.4:
            phases += [(state, duration_s, minimum_s), (state, 9, 9)]
            minimum_s += 9
        else:
            phases.append((state, duration_s, minimum_s) if minimum_s else (state, duration_s))
        min_s[state] = min(minimum_s, min_s.get(state, minimum_s))
    return phases, min_s


@pytest.mark.parametrize("seed", [*range(15), 106])
def test_every_driver_satisfies_the_minimums_and_the_reported_max_red(pool, tmp_path, seed):
    rng = random.Random(seed)
    sampled = sample_program(rng)
    phases, min_s = sample_minimums(rng, sampled)
    link_min_s = {link: rng.randint(6, 30) for link in rng.sample(LINKS, rng.choice([0, 4]))}
    setup = build_setup(tmp_path, build_logic(phases, link_min_s))
    if seed % 3:
        setup = replace(setup, routes=(write(tmp_path / "none.rou.xml", element("routes")),))
    params = {
        "decision_s": rng.choice([2, 5, 5, 10]),
        "phase_order": rng.choice(["free", "free", "cyclic"]),
    }
    minimum_s = find_min_max_red_s(setup, params, r"max_red_s: must be at least .* 'C'")
    params["max_red_s"] = minimum_s + rng.choice([0, 7, 40])
    sources = [[0], [1], [0, 1, 2, 3, 4], [2, 3], Actuated(), *[Webster()] * (seed % 4 == 0)]
    segments = [(rng.randint(1, 30), rng.choice(sources)) for _ in range(16)]
    by_signal, structure = pool.run_function(record_states, setup, params, segments, seed)

    states = by_signal["C"]
    check_clearances(states, sampled, 1.0)
    assert len(get_runs(states)) > 10
    assert [run for run in get_runs(states) if run[1] < min_s.get(run[0], 0)] == []
    for link, minimum_s in link_min_s.items():
        greens = find_spans(states, link, "(?<=[^GgO])[GgO]+(?=[^GgO])")
        assert all(end - start >= minimum_s for start, end in greens)
    served = [
        link for link in LINKS if any(get_priority(state[link]) for state, _ in sampled.phases)
    ]
    assert get_longest_red(states, served) <= structure["max_red_s"][0] == params["max_red_s"]


LAGGING = [
    ("GGgrrrGGgrrrrrrr", 40, 25),
    ("yyyrrrGGgrrrrrrr", 3, 3),
    ("rrrrrrGGgrrrrrrr", 7, 7),
    ("rrrrrryyyrrrrrrr", 3, 3),
    (EAST_WEST, 6, 6),
    (EAST_WEST, 20, 20),
    (to_yellow(EAST_WEST), 3, 3),
]


def test_random_actions_get_each_minimum_and_no_more(pool, tmp_path):
    setup = replace(build_setup(tmp_path, build_logic(LAGGING)), routes=())
    states, _ = pool.run_function(record_states, setup, {"decision_s": 1}, [(300, [0, 1])])
    shortest = dict(sorted(get_runs(states["C"]), reverse=True))
    assert [shortest[phase[0]] for phase in LAGGING] == [25, 3, 7, 3, 26, 26, 3]


@pytest.mark.parametrize("seed", range(4))
def test_control_passes_to_and_from_the_own_program_within_the_minimums(pool, tmp_path, seed):
    rng = random.Random(seed)
    setup = build_setup(tmp_path, build_logic(LAGGING))
    segments = [(rng.randint(1, 40), source) for source in [None, [0, 1]] * 30]
    states, _ = pool.run_function(record_states, setup, {"decision_s": 1}, segments, seed)
    min_s = {state: minimum_s for state, _, minimum_s in LAGGING} | {EAST_WEST: 26}
    assert [run for run in get_runs(states["C"]) if run[1] < min_s.get(run[0], 0)] == []


def test_a_signal_returns_to_its_own_program_within_the_limit(pool, tmp_path):
    setup = replace(build_setup(tmp_path, build_logic(build_one_link_phases(3, 5))), routes=())
    states, _ = pool.run_function(record_states, setup, {}, [(20, [0]), (80, None)])
    assert get_longest_red(states["C"], range(3)) <= 120
    assert {steps for _, steps in get_runs(states["C"])[-6:]} == {40, 3}


def test_a_link_minimum_can_come_from_a_later_file(pool, tmp_path):
    phases = [(x, s) for g in (NORTH_SOUTH, EAST_WEST) for x, s in ((g, 30), (to_yellow(g), 3))]
    setup = build_setup(tmp_path, build_logic(phases), build_logic([], {4: 17}))
    states, _ = pool.run_function(record_states, replace(setup, routes=()), {}, [(60, Actuated())])
    assert {(NORTH_SOUTH, 5), (EAST_WEST, 17)} == {r for r in get_runs(states["C"]) if "G" in r[0]}


@pytest.mark.parametrize(
    ("greens_s", "expected_s"),
    [((30, 10), [30, 30]), ((5, 5), [25, 26]), ((5, 50), [25, 50]), ((300, 6), [104, 26])],
)
def test_a_stored_plan_runs_within_the_rules(pool, tmp_path, greens_s, expected_s):
    phases = [(NORTH_SOUTH, greens_s[0]), *LAGGING[1:4], (EAST_WEST, greens_s[1]), *LAGGING[5:]]
    setup = replace(build_setup(tmp_path, build_logic(LAGGING)), routes=())
    states, _ = pool.run_function(record_states, setup, {}, [(100, build_plan(phases))])
    durations_s = dict(get_runs(states["C"]))
    assert [durations_s[NORTH_SOUTH], durations_s[EAST_WEST]] == expected_s


def test_a_signal_omitted_from_a_plan_keeps_its_link_minimums(pool, tmp_path):
    phases = [(x, s) for g in (NORTH_SOUTH, EAST_WEST) for x, s in ((g, 10), (to_yellow(g), 3))]
    setup = replace(build_setup(tmp_path, build_logic(phases, {4: 17})), routes=())
    states, _ = pool.run_function(record_states, setup, {}, [(20, b"<additional/>")])
    assert {(NORTH_SOUTH, 10), (EAST_WEST, 17)} == {r for r in get_runs(states["C"]) if "G" in r[0]}


def build_one_link_phases(count, min_s):
    greens = ["r" * link + "G" + "r" * (15 - link) for link in range(count)]
    return [phase for green in greens for phase in ((green, 40, min_s), (to_yellow(green), 3))]


@pytest.mark.parametrize("params", [{}, {"decision_s": 10}])
def test_an_infeasible_default_limit_is_raised_and_reported(pool, tmp_path, params):
    setup = build_setup(tmp_path, build_logic(build_one_link_phases(6, 27)))
    states, structure = pool.run_function(record_states, setup, params, [(200, [0])])
    assert 120 < get_longest_red(states["C"], range(6)) <= structure["max_red_s"][0] == 153
    (report,) = inspect_signals(setup)
    assert report.notes[0].endswith("its limit is 153 s")


def test_an_infeasible_explicit_limit_reports_the_minimum(pool, tmp_path):
    setup = build_setup(tmp_path, build_logic(build_one_link_phases(6, 27)))
    with pytest.raises(InvalidInputError, match="at least 153 or null, as signal 'C'"):
        pool.run_function(record_states, setup, {"max_red_s": 150}, [])


@pytest.mark.parametrize("source", [[0], [1, 2], Actuated(), Webster()])
def test_a_redundant_stage_is_skipped_if_its_minimum_violates_max_red(pool, tmp_path, source):
    greens = [("GGgrrrrrrrrrrrrr", 130), (NORTH_SOUTH, 20), (EAST_WEST, 20)]
    phases = [phase for g, s in greens for phase in ((g, s, s), (to_yellow(g), 3))]
    setup = build_setup(tmp_path, build_logic(phases))
    states, structure = pool.run_function(record_states, setup, {"horizon_s": 500}, [(100, source)])
    assert get_longest_red(states["C"], range(12)) <= structure["max_red_s"][0] == 120
    assert greens[0][0] not in states["C"]
