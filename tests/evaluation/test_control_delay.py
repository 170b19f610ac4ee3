"""The delay by approach is what the signal causes, and the tables list only real approaches."""

import math
import re
from functools import cache

import pytest

from gyoji.sumo.build import element
from tests.support.uploads import CASES

SIGNAL = "traffic_light"
CYCLE_S, GREEN_S, YELLOW_S = 60, 27, 3
SATURATION_FLOW_VPH = 1900


def make_program(signal, *phases):
    phase_xml = "".join(f'<phase duration="{s}" state="{state}"/>' for s, state in phases)
    return f'<tlLogic id="{signal}" programID="test" type="static">{phase_xml}</tlLogic>'


def make_fixed_time_program(signal):
    red_s = CYCLE_S - GREEN_S - YELLOW_S
    return make_program(signal, (GREEN_S, "G"), (YELLOW_S, "y"), (red_s, "r"))


def make_flow(name, edges, rate_vph, end_s=500, stop="", attributes='departSpeed="max"'):
    timing = f'begin="0" end="{end_s}" period="exp({rate_vph / 3600})"'
    return f'<flow id="{name}" {timing} {attributes}><route edges="{edges}"/>{stop}</flow>'


@pytest.fixture
def measure_approaches(run_evaluation):
    """A function that returns the rows of `uncontrolled` by their keys, and its mean metrics."""

    def measure_approaches(scenario_id, **options):
        result = run_evaluation(scenario_id, approaches=True, **options).results["uncontrolled"]
        return {row.key: row for row in result.approaches}, result.mean

    return measure_approaches


@pytest.fixture(scope="module")
def build_road(build_network):
    """A function that returns a straight road through the signal `S`."""

    @cache
    def build_road(approach_m):
        nodes = {"A": (-approach_m, 0, None), "S": (0, 0, SIGNAL), "Z": (200, 0, None)}
        return build_network(nodes, {"A-S": {}, "S-Z": {}})

    return build_road


def test_a_permanently_green_signal_has_no_delay_whatever_else_slows_traffic(
    build_network, add_upload, measure_approaches
):
    """A lane drop at B, a side road at P, a bus stop, a turn at S, and a signal after it at D."""
    nodes = {"A": (-400, 0, None), "B": (-250, 0, "priority"), "P": (-120, 0, "priority")}
    nodes |= {"Q": (-120, -80, None), "S": (0, 0, SIGNAL), "D": (0, -50, SIGNAL)}
    edges = {name: {"priority": 2} for name in ("B-P", "P-S", "S-D", "D-Z")}
    edges |= {"A-B": {"numLanes": 2, "priority": 2}, "Q-P": {"priority": 1}}
    network = build_network(nodes | {"Z": (0, -200, None)}, edges)
    main, stop = "A-B B-P P-S S-D D-Z", '<stop lane="P-S_0" endPos="90" duration="20"/>'
    routes = (
        '<vType id="bus" vClass="bus"/><vType id="slow" maxSpeed="4"/><vType id="car" sigma="1"/>'
        + make_flow("cars", main, 600, attributes='type="car" departLane="random"')
        + make_flow("slow", main, 40, attributes='type="slow"')
        + make_flow("side", "Q-P P-S S-D D-Z", 900)
        + make_flow("bus", main, 60, stop=stop, attributes='type="bus"')
    )
    programs = make_program("S", (90, "G")) + make_fixed_time_program("D")
    rows, metrics = measure_approaches(add_upload(routes, network, programs))
    assert metrics["delay_s"] > 100
    assert metrics["never_inserted"] > 0
    for mode in "vehicle", "bus":
        row = rows["S", "P-S", mode]
        assert row.volume_per_h > 0
        assert (row.delay_s, row.level_of_service, row.stops, row.queue_p95) == (0, "A", 0, 0)
    assert rows["D", "S-D", "vehicle"].queue_p95 > 50 / 7.5  # More than fit between the signals.


def test_yielding_at_a_permanently_green_signal_is_no_control_delay(add_upload, measure_approaches):
    routes = make_flow("left", "N_in E_out", 200) + make_flow("oncoming", "S_in N_out", 900)
    rows, metrics = measure_approaches(
        add_upload(routes, None, make_program("C", (90, "GGgrrrGGgrrr")))
    )
    assert metrics["max_wait_s"] > 10
    assert rows["C", None, "vehicle"].delay_s == 0


@pytest.mark.parametrize(
    ("approach_m", "saturation"),
    [(400, 0.5), (400, 0.8), (40, 0.8), (100, 1.3)],
    ids=["half capacity", "near capacity", "queue at the network's edge", "oversaturated"],
)
def test_control_delay_is_the_difference_from_an_all_green_run(
    build_road, add_upload, measure_approaches, run_evaluation, approach_m, saturation
):
    capacity_vph = SATURATION_FLOW_VPH * GREEN_S / CYCLE_S
    routes = make_flow("f", "A-S S-Z", saturation * capacity_vph, 900)
    fixed_time_id, all_green_id = (
        add_upload(routes, build_road(approach_m), program, end_s=1000)
        for program in (make_fixed_time_program("S"), make_program("S", (90, "G")))
    )
    rows, fixed_time = measure_approaches(fixed_time_id, episodes=2)
    all_green = run_evaluation(all_green_id, episodes=2).results["uncontrolled"].mean
    delay_s = rows["S", "A-S", "vehicle"].delay_s
    assert delay_s == pytest.approx(fixed_time["delay_s"] - all_green["delay_s"], rel=0.1)
    if approach_m == 400:
        assert delay_s == pytest.approx(compute_hcm_delay(saturation, capacity_vph), rel=0.25)


def compute_hcm_delay(saturation, capacity_vph, period_h=0.25):
    """Return the uniform plus incremental delay at an isolated fixed-time signal."""
    green_ratio, excess = GREEN_S / CYCLE_S, saturation - 1
    uniform_s = 0.5 * CYCLE_S * (1 - green_ratio) ** 2 / (1 - min(saturation, 1) * green_ratio)
    root = math.sqrt(excess**2 + 4 * saturation / (capacity_vph * period_h))
    return uniform_s + 900 * period_h * (excess + root)


def test_a_backlog_that_the_signal_does_not_cause_is_not_its_delay(
    build_network, add_upload, measure_approaches
):
    """The slow first edge admits less traffic than is due, and less than the signal can serve."""
    nodes = {"A": (-400, 0, None), "B": (-370, 0, None), "S": (0, 0, SIGNAL), "Z": (200, 0, None)}
    network = build_network(nodes, {"A-B": {"speed": 1.5}, "B-S": {}, "S-Z": {}})
    routes = make_flow("f", "A-B B-S S-Z", 1800)
    rows, metrics = measure_approaches(add_upload(routes, network, make_fixed_time_program("S")))
    assert metrics["delay_s"] > 100
    assert 5 < rows["S", "B-S", "vehicle"].delay_s < 25


@pytest.fixture(scope="module")
def junction_with_every_link(build_network):
    """Crossings with a `linkIndex2`, cycle lanes with an indirect left turn, and a cycle track."""
    arms = {"N": (0, 100), "E": (100, 0), "S": (0, -100), "W": (-100, 0)}
    nodes = {name: (*xy, None) for name, xy in arms.items()} | {"C": (0, 0, SIGNAL)}
    lanes = {"sidewalkWidth": 2, "bikeLaneWidth": 1.5}
    edges = {edge: lanes for arm in "NEW" for edge in (f"{arm}-C", f"C-{arm}")}
    edges |= {"S-C": {"allow": "bicycle"}, "C-S": {"allow": "bicycle"}}
    connections = [
        element("connection", from_="W-C", to="C-N", fromLane=1, toLane=1, indirect="true"),
        element("connection", from_="W-C", to="C-E", fromLane=2, toLane=2),
        element("crossing", node="C", edges="N-C C-N", linkIndex2=0),
    ]
    network = build_network(nodes, edges, connections)
    assert re.search(r'<connection from=":C_c0".* tl="C"', network)
    assert re.search(r'<connection from=":C_\d+".* tl="C"', network)
    return network


def test_second_stop_lines_and_unused_cycle_tracks_add_no_rows(
    junction_with_every_link, add_upload, measure_approaches
):
    routes = """<vType id="bike" vClass="bicycle"/>
    <flow id="left" type="bike" from="W-C" to="C-N" begin="0" number="5" end="200"/>
    <personFlow id="p" begin="0" number="6" end="200"><walk from="W-C" to="E-C"/></personFlow>"""
    rows, metrics = measure_approaches(add_upload(routes, junction_with_every_link))
    assert {key[1:] for key in rows} == {
        *((approach, "vehicle") for approach in (None, "N-C", "E-C", "W-C")),
        *((approach, "pedestrian") for approach in (None, ":C_c0")),
    }
    cyclists = rows["C", "W-C", "vehicle"]
    assert (cyclists.volume_per_h, rows["C", None, "pedestrian"].volume_per_h) == (5 * 6, 6 * 6)
    assert 45 < cyclists.delay_s < metrics["delay_s"]  # Each waits at both stop lines.


def test_signal_heads_are_where_traffic_waits(junction_with_every_link, add_upload, open_env):
    env = open_env(add_upload(make_flow("f", "W-C C-E", 100), junction_with_every_link))
    env.reset(0)
    network_map = env.get_map()
    shapes = {lane.id: lane.shape for lane in network_map.lanes}
    angles = {head.at: head.angle for head in network_map.signal_heads}
    start, end = shapes[":C_c0_0"]
    assert abs(angles[start] - angles[end]) == pytest.approx(180)
    stop_lanes = re.findall(
        r'from="(\S+)" to="\S+" fromLane="(\d)".* tl="C"', junction_with_every_link
    )
    stop_lines = {
        shapes[f"{edge}_{i}"][-1] for edge, i in stop_lanes if not re.match(":C_[wc]", edge)
    }
    assert angles.keys() == {start, end, *stop_lines}


def test_rail_signals_and_level_crossings_have_no_rows(add_upload, measure_approaches):
    case = CASES / "rail_crossing"
    routes = re.search("<routes>(.*)</routes>", (case / "scenario.rou.xml").read_text(), re.DOTALL)
    rows, _ = measure_approaches(add_upload(routes[1], (case / "scenario.net.xml").read_text()))
    assert {junction for junction, _, _ in rows} == {"C"}


def test_a_signal_that_is_switched_off_has_no_control_delay(add_upload, measure_approaches):
    routes = make_flow("left", "N_in E_out", 200) + make_flow("oncoming", "S_in N_out", 900)
    rows, metrics = measure_approaches(
        add_upload(routes, None, make_program("C", (90, "oooooooooooo")))
    )
    assert metrics["max_wait_s"] > 10
    assert rows["C", None, "vehicle"].delay_s == 0


def test_a_short_red_before_a_bottleneck_is_not_charged_its_queue(
    build_network, add_upload, measure_approaches
):
    nodes = {"A": (-400, 0, None), "S": (0, 0, SIGNAL), "B": (50, 0, None), "Z": (150, 0, None)}
    network = build_network(nodes, {"A-S": {}, "S-B": {}, "B-Z": {"speed": 2}})
    routes = make_flow("f", "A-S S-B B-Z", 1200)
    rows, metrics = measure_approaches(
        add_upload(routes, network, make_program("S", (82, "G"), (3, "y"), (5, "r")))
    )
    assert metrics["delay_s"] > 100
    assert rows["S", "A-S", "vehicle"].level_of_service == "A"
