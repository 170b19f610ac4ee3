"""Gridlocks, and where and when they, collisions and teleports happened."""

import html
import re
from xml.etree.ElementTree import parse

import pytest

from gyoji.evaluation.reports import render_html
from tests.support.uploads import run_sumo

CORNERS = "ABCD"
BLOCK = {"A": (0, 0), "B": (50, 0), "C": (50, 50), "D": (0, 50)}
SIDES = ("A-B", "B-C", "C-D", "D-A")


def make_flow(name, edges, period_s=2, stop="", attributes=""):
    timing = f'begin="0" end="600" period="{period_s}"'
    return f'<flow id="{name}" {timing} {attributes}><route edges="{edges}"/>{stop}</flow>'


def make_program(state):
    phase = f'<phase duration="900" state="{state}"/>'
    return f'<tlLogic id="C" programID="test" type="static">{phase}</tlLogic>'


@pytest.fixture(scope="module")
def block_network(build_network):
    """A one-way block, with a priority entry and an exit at each corner."""
    nodes = {name: (x, y, "priority") for name, (x, y) in BLOCK.items()}
    nodes |= {name.lower(): (3 * x - 50, 3 * y - 50, None) for name, (x, y) in BLOCK.items()}
    edges = {side: {"priority": 1} for side in SIDES}
    edges |= {
        edge: {"priority": 2} for c in CORNERS for edge in (f"{c.lower()}-{c}", f"{c}-{c.lower()}")
    }
    return build_network(nodes, edges)


@pytest.fixture
def add_block_upload(block_network, add_upload):
    """A function that stores the block, with traffic that drives three sides from each corner."""
    routes = ""
    for index, corner in enumerate(CORNERS):
        sides, last = (SIDES * 2)[index : index + 3], CORNERS[index - 1]
        routes += make_flow(
            corner, f"{corner.lower()}-{corner} {' '.join(sides)} {last}-{last.lower()}"
        )
    return lambda options="": add_upload(routes, block_network, options=options, end_s=300)


def test_a_gridlock_around_a_block_is_counted_and_located(
    add_block_upload, run_evaluation, open_env
):
    scenario_id = add_block_upload()
    evaluation = run_evaluation(scenario_id, seed=7)
    result = evaluation.results["uncontrolled"]
    (event,) = result.events
    assert (result.mean["gridlocks"], event.seed, event.junctions) == (4, 7, [*CORNERS])
    note = (
        f"uncontrolled, seed 7: gridlock at junctions 'A', 'B', 'C', 'D' from {event.time_s:g} s."
    )
    assert note in evaluation.notes
    assert note in html.unescape(render_html(evaluation))

    env, moving_s = open_env(scenario_id, decision_s=1), 0
    step = env.reset(7)
    while not step.ended:
        step = env.step(step.applied_action)
        if any(car.speed > 0.1 for car in env.get_scene().vehicles if car.lane[:3] in SIDES):
            moving_s = step.time
    assert event.time_s == pytest.approx(moving_s, abs=5)
    assert step.metrics["gridlocks"] == 4


@pytest.mark.parametrize("remove", ["false", "true"])
def test_a_gridlock_that_teleports_break_is_counted(
    add_block_upload, run_evaluation, tmp_path, remove
):
    options = f'<time-to-teleport value="100"/><time-to-teleport.remove value="{remove}"/>'
    scenario_id = add_block_upload(options)
    result = run_evaluation(scenario_id).results["uncontrolled"]
    teleports = [event for event in result.events if event.kind == "teleport"]
    assert result.mean["gridlocks"] == 4
    assert sum(event.count for event in teleports) == result.mean["teleports"] > 0
    warnings = run_sumo(tmp_path / scenario_id / "a.sumocfg", "--seed=0").stderr
    logged = re.findall(r"waited too long.*lane='(.+?)', time=([\d.]+\d)", warnings)
    assert {(e.lane, e.time_s) for e in teleports} <= {(lane, float(s)) for lane, s in logged}


def test_a_gridlock_inside_one_junction_is_detected(add_upload, run_evaluation):
    """With `g` on every link, trucks that turn left and oncoming ones give way to one another."""
    routes = '<vType id="truck" vClass="truck" length="18"/>' + "".join(
        make_flow(a + b, f"{a}_in {b}_out", 10, attributes='type="truck"')
        for a, b in ("NE", "ES", "SW", "WN", "NS", "EW", "SN", "WE")
    )
    scenario_id = add_upload(routes, None, make_program("g" * 12), end_s=400)
    result = run_evaluation(scenario_id).results["uncontrolled"]
    assert result.mean["max_wait_s"] > 300
    assert (result.mean["gridlocks"], result.events[0].junctions) == (1, ["C"])


BUS_STOP = '<stop lane="S_out_0" endPos="20" duration="1000"/>'
ALL_ARMS = "".join(make_flow(a, f"{a}_in {b}_out") for a, b in ("NS", "SN", "EW", "WE"))


@pytest.mark.parametrize(
    ("routes", "state"),
    [
        (ALL_ARMS, "rrrrrrrrrrrr"),
        (ALL_ARMS, "GGgrrrGGgrrr"),
        (ALL_ARMS, None),
        (make_flow("bus", "N_in S_out", 600, BUS_STOP) + ALL_ARMS, None),
    ],
    ids=["long red", "starved approach", "oversaturation", "vehicle at a stop"],
)
def test_a_queue_is_no_gridlock(add_upload, run_evaluation, routes, state):
    program = state and make_program(state)
    result = run_evaluation(add_upload(routes, None, program, end_s=300)).results["uncontrolled"]
    assert result.mean["never_inserted"] > 100
    assert (result.mean["gridlocks"], result.events) == (0, [])


def test_a_ring_that_is_full_is_no_gridlock(build_network, add_upload, run_evaluation):
    nodes = {name: (x, y, None) for name, (x, y) in BLOCK.items()}
    network = build_network(
        nodes, {side: {"length": 30} for side in SIDES}, **{"no-internal-links": True}
    )
    routes = '<vType id="t" minGap="2.6" collisionMinGapFactor="0"/>' + "".join(
        f'<vehicle id="{index}.{position_m}" type="t" depart="0" departPos="{position_m}" '
        f'insertionChecks="none"><route edges="{" ".join((SIDES * 3)[index:])}"/></vehicle>'
        for index in range(4)
        for position_m in (6, 13.5, 21, 28.5)
    )
    metrics = run_evaluation(add_upload(routes, network, end_s=100)).results["uncontrolled"].mean
    assert metrics["delay_s"] > 95
    assert metrics["gridlocks"] == 0


@pytest.mark.parametrize("action", ["warn", "teleport"])
def test_collisions_are_located_as_in_sumos_output(add_upload, run_evaluation, tmp_path, action):
    reckless_type = (
        '<vType id="t" jmIgnoreFoeProb="1" jmIgnoreFoeSpeed="50" jmIgnoreJunctionFoeProb="1"'
    )
    routes = (
        reckless_type + ' jmDriveAfterRedTime="900"/>' + ALL_ARMS.replace("<flow", '<flow type="t"')
    )
    options = f'<collision.check-junctions value="true"/><collision.action value="{action}"/>'
    scenario_id = add_upload(routes, options=options, end_s=100)
    evaluation = run_evaluation(scenario_id)
    output = tmp_path / "collisions.xml"
    run_sumo(tmp_path / scenario_id / "a.sumocfg", "--seed=0", "--collision-output", output)
    first, *_ = expected = [node.attrib for node in parse(output).iter("collision")]
    assert evaluation.notes[0] == (
        f"uncontrolled, seed 0: {len(expected)} collisions in junction 'C', "
        f"the first at {float(first['time']):g} s on lane {first['lane']!r}."
    )
    assert any("teleports in junction 'C'" in n for n in evaluation.notes) == (action == "teleport")
