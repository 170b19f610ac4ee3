"""`demand_scale` multiplies all traffic except timetabled public transport."""

import re
import subprocess
from collections import Counter
from contextlib import closing
from xml.etree import ElementTree

import pytest

from gyoji.sumo.demand_scaling import scale_demand
from gyoji.sumo.engine import Setup, find_executable
from gyoji.workers.env import Env
from gyoji.workers.pool import Pool
from gyoji.workers.scenario_import import import_scenario
from tests.support.uploads import CASES, NETWORK, build_scenario_files, write_files

DEFINITIONS = """<vType id="bus" vClass="bus"/>
    <vTypeDistribution id="mix"><vType id="car"/><vType id="van" length="7"/></vTypeDistribution>
    <busStop id="stop" lane="S_out_0" startPos="20" endPos="50"/>
    <route id="south" edges="N_in S_out"/><route id="east" edges="W_in E_out"/>
    <route id="stopping" edges="N_in S_out"><stop busStop="stop" duration="1"/></route>"""
SPAN = 'begin="0" end="2000"'
TIMETABLED = f"""<flow id="line" line="7" type="mix" route="south" {SPAN} period="500"/>
    <flow id="stops" route="stopping" {SPAN} number="3"/>
    <flow id="headway" type="bus" route="east" {SPAN} period="700"/>
    <flow id="routed" type="bus" from="W_in" to="E_out" {SPAN} period="900"/>
    <trip id="until" type="car" depart="0" from="E_in" to="W_out">
        <stop lane="W_out_0" until="90"/></trip>"""
TIMETABLED_COUNTS = {"line": 4, "stops": 3, "headway": 3, "routed": 3, "until": 1}
OTHER_TRAFFIC = f"""<flow id="number" type="mix" route="south" {SPAN} number="20"/>
    <flow id="period" from="E_in" to="W_out" begin="0" period="100" number="20"/>
    <interval {SPAN}><flow id="hourly" from="E_in" to="W_out" vehsPerHour="36"/></interval>
    <flow id="capped" from="S_in" to="N_out" begin="0" probability="0.5" number="20"/>
    <flow id="probability" from="S_in" to="N_out" {SPAN} probability="0.05"/>
    <flow id="poisson" route="east" {SPAN} period="exp(0.05)"/>
    <personFlow id="pedestrians" {SPAN} number="20"><walk edges="N_in"/></personFlow>""" + "".join(
    f"""<vehicle id="single.{i}" depart="{90 * i}" route="south"/>
    <vehicle id="own.{i}" depart="triggered" route="east"/>
    <person id="owner.{i}" depart="{90 * i}"><ride from="W_in" to="E_out" lines="own.{i}"/></person>
    """
    for i in range(20)
)
EXACT_KINDS = ("number", "period", "hourly", "capped", "pedestrians", "single", "own", "owner")


def create_setup(directory, routes, additional="", **options):
    files = {
        "n.xml": NETWORK,
        "r.xml": f"<routes>{routes}</routes>",
        "a.xml": f"<additional>{DEFINITIONS}{additional}</additional>",
    }
    write_files(directory, files)
    paths = {"routes": (directory / "r.xml",), "additional": (directory / "a.xml",)}
    return Setup(network=directory / "n.xml", options=options, **paths)


def simulate_departures(setup, demand_scale):
    """Return the intended departure time of each vehicle and person that arrives."""
    directory = setup.network.parent
    output = directory / "routes.out"
    arguments = scale_demand(setup, demand_scale, directory).build_arguments(1)
    arguments += ["--tls.all-off", "--end=4000", "--vehroute-output.intended-depart"]
    subprocess.run([find_executable("sumo"), *arguments, f"--vehroute-output={output}"], check=True)
    return {
        node.get("id"): node.get("depart")
        for node in ElementTree.parse(output).getroot()
        if node.tag in ("vehicle", "person")
    }


def count_kinds(departures):
    return Counter(re.match("[a-z]+", name)[0] for name in departures)


@pytest.mark.parametrize("demand_scale", [0, 0.5, 1.5, 3])
def test_timetables_are_unchanged_and_other_traffic_is_scaled(tmp_path, demand_scale):
    setup = create_setup(tmp_path, TIMETABLED + OTHER_TRAFFIC)
    departures = simulate_departures(setup, demand_scale)
    counts = count_kinds(departures)
    assert {kind: counts[kind] for kind in TIMETABLED_COUNTS} == TIMETABLED_COUNTS
    assert [float(departures[f"line.{i}"]) for i in range(4)] == [0, 500, 1000, 1500]
    assert {counts[kind] for kind in EXACT_KINDS} == {20 * demand_scale}
    for kind in ("probability", "poisson"):
        expected = 100 * demand_scale
        assert counts[kind] == pytest.approx(expected, abs=3 * expected**0.5)


def test_the_scale_option_multiplies_the_result(tmp_path):
    setup = create_setup(tmp_path, TIMETABLED + OTHER_TRAFFIC.split("<vehicle")[0], scale="2")
    assert scale_demand(setup, 1, tmp_path) == setup
    counts = count_kinds(simulate_departures(setup, 0.25))
    assert (counts["line"], counts["number"], counts["pedestrians"]) == (8, 10, 10)


def test_a_capped_random_flow_is_scaled_once(tmp_path):
    flow = '<flow id="f" route="south" begin="0" probability="0.1" number="40"/>'
    assert len(simulate_departures(create_setup(tmp_path, flow), 0.5)) == 20


@pytest.mark.parametrize("demand_scale", [0, 0.25, 2])
def test_a_calibrator_is_scaled_and_removes_no_bus(tmp_path, demand_scale):
    calibrator = f"""<calibrator id="count" edge="W_in" pos="9">
        <flow {SPAN} route="east" vehsPerHour="72" speed="13" type="car"/></calibrator>"""
    buses = f'<flow id="line" line="7" type="bus" route="east" {SPAN} period="100"/>'
    setup = create_setup(tmp_path, buses, calibrator)
    counts = count_kinds(simulate_departures(setup, demand_scale))
    assert (counts["line"], counts["count"]) == (20, pytest.approx(40 * demand_scale, abs=1))
    output = ElementTree.parse(tmp_path / "routes.out").iterfind("vehicle[@line]")
    assert min(float(bus.get("arrival")) - float(bus.get("depart")) for bus in output) > 15


def test_signals_and_zones_scale_an_upload(catalog, tmp_path):
    cases = [("transit", 0, 1), ("transit", 2, 3), ("private", 2, 4)]
    with Pool(find_scenario=catalog.get_scenario) as pool:
        for name, line in {"transit": 'line="7"', "private": ""}.items():
            routes = f"""<trip id="bus" {line} depart="0" from="N_in" to="S_out"/>
                <trip id="car" depart="0" from="E_in" to="W_out"/>"""
            files = build_scenario_files(routes, end='<end value="60"/>')
            import_scenario(pool, catalog, name, [write_files(tmp_path / name, files)])
        for upload_id, demand_scale, expected_count in cases:
            fleet = {"network": upload_id, "simulator": "sumo", "agents": 1}
            for name, overrides in {upload_id: {}, "zones": fleet}.items():
                scenario = catalog.get_scenario(name)
                params = overrides | {"demand_scale": demand_scale, "decision_s": 1}
                with closing(
                    Env(pool.get_task_process(scenario, scenario.params.parse(params)))
                ) as env:
                    env.reset(1)
                    env.run_policy(catalog.get_policy("uncontrolled"), 8)
                    vehicle_count = len(env.get_scene().vehicles) - overrides.get("agents", 0)
                    assert vehicle_count == expected_count, (name, upload_id, demand_scale)


def test_trains_are_not_scaled(tmp_path):
    case = CASES / "rail_crossing"
    files = {"n.xml": case / "scenario.net.xml", "r.xml": case / "scenario.rou.xml"}
    write_files(tmp_path, {name: path.read_text() for name, path in files.items()})
    setup = Setup(network=tmp_path / "n.xml", routes=(tmp_path / "r.xml",))
    departures = simulate_departures(setup, 2)
    assert (len(departures), count_kinds(departures)["train"]) == (122, 2)
