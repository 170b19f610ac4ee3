"""Sorting, times, and the errors that SUMO detects only during a run."""

import random
import re

import pytest

from gyoji.core.errors import InvalidInputError
from tests.support.uploads import (
    CASES,
    NETWORK,
    TRIP,
    build_configuration,
    build_scenario_files,
    measure_sumo_arrivals,
    write_files,
)

ENDPOINTS = 'from="N_in" to="S_out"'
HEAVY_FLOW = f'<flow id="jam" {ENDPOINTS} begin="0" end="900" period="0.25"/>'
BUS_LINE = """
    <vehicle id="bus" depart="0:08:20" line="7"><route edges="N_in S_out"/>
        <stop lane="S_out_0" duration="5"/></vehicle>
    <trip id="early" depart="1" from="E_in" to="W_out"/>
    <person id="rider" depart="triggered"><ride from="N_in" to="S_out" lines="bus"/></person>"""


def assert_matches_plain_sumo(metrics, config):
    arrived, time_loss_s = measure_sumo_arrivals(config)
    assert metrics["arrived"] == arrived
    assert metrics["arrived_time_loss_s"] == pytest.approx(time_loss_s, abs=0.015)


def test_shuffled_demand_of_every_kind_runs_like_sorted_demand(import_files, run_episode, tmp_path):
    definitions = ['<vType id="van" length="7"/>', '<route id="r" edges="E_in W_out"/>']
    departures = [
        *(f'<vehicle id="v{t}" depart="{t}" route="r" type="van"/>' for t in range(0, 90, 9)),
        f'<flow id="f" {ENDPOINTS} begin="0:01:40" end="300" number="10"/>',
        '<person id="p" depart="150"><walk edges="N_in"/></person>',
        f'<interval begin="200" end="400"><flow id="i" {ENDPOINTS} number="5"/></interval>',
        '<personFlow id="pf" begin="310" end="350" number="4"><walk edges="E_in"/></personFlow>',
        *(f'<trip id="t{t}" depart="{t}" {ENDPOINTS}/>' for t in range(420, 700, 70)),
    ]
    sorted_directory = write_files(
        tmp_path / "sorted", build_scenario_files("".join(definitions + departures))
    )
    shuffled = random.Random(1).sample(definitions + departures, len(definitions + departures))
    report = import_files(build_scenario_files("".join(shuffled)))
    assert (report.vehicles, report.persons) == (29, 5)
    assert_matches_plain_sumo(run_episode(), sorted_directory / "a.sumocfg")


def test_a_person_who_starts_in_a_vehicle_is_sorted_after_it(import_files):
    report = import_files(
        build_scenario_files(f'<trip id="late" depart="600" {ENDPOINTS}/>{BUS_LINE}')
    )
    assert (report.vehicles, report.persons) == (3, 1)


def test_a_file_that_sumo_reads_in_full_keeps_its_order(stage_files):
    staged, stored = stage_files(build_scenario_files(BUS_LINE))
    assert re.findall(r' id="(\w+)"', stored["1.rou.xml"]) == ["bus", "early", "rider"]
    assert staged.change_log.notes == []


def test_flows_without_an_end_inherit_the_configured_end(import_files, run_episode, tmp_path):
    flows = f"""<flow id="uniform" {ENDPOINTS} number="30"/>
        <flow id="counted" from="E_in" to="W_out" number="5" period="20"/>
        <flow id="random" from="S_in" to="N_out" probability="0.02"/>"""
    import_files(build_scenario_files(flows, options='<begin value="0:01:00"/>'))
    assert_matches_plain_sumo(run_episode(), tmp_path / "city/a.sumocfg")


def test_an_inferred_end_lets_every_vehicle_arrive(import_files, run_episode):
    report = import_files(
        build_scenario_files(
            f'<flow id="f" {ENDPOINTS} begin="0" period="100" number="20"/>', end=""
        )
    )
    assert 1900 < report.end_s <= 2400
    assert run_episode()["arrived"] == report.vehicles == 20


def test_a_scenario_with_many_elements_and_options_runs_like_plain_sumo(
    import_files, run_episode, tmp_path
):
    additional = """
        <vTypeDistribution id="mix"><vType id="car"/><vType id="bike" vClass="bicycle"/>
        </vTypeDistribution>
        <taz id="north" edges="N_in"/><taz id="south" edges="S_out"/>
        <route id="across" edges="W_in E_out"/>
        <busStop id="stop" lane="S_out_0" startPos="20" endPos="50"/>
        <poly id="park" shape="0,0 9,0 9,9"/><edgeData id="all" file="edges.xml"/>
        <inductionLoop id="loop" lane="N_in_0" pos="50" period="60" file="loop.xml"/>
        <variableSpeedSign id="sign" lanes="N_in_0" file="steps.xml"/>
        <calibrator id="more" edge="W_in" pos="5" output="calibrated.xml">
            <flow begin="0" end="200" vehsPerHour="200" route="across"/></calibrator>
        <rerouter id="turn" edges="E_in"><include href="closure.xml"/></rerouter>"""
    routes = """
        <flow id="zones" fromTaz="north" toTaz="south" type="mix" begin="0" end="400" period="20"/>
        <flow id="turned" from="E_in" to="W_out" begin="0" end="400" period="exp(0.05)"/>
        <trip id="bus" depart="9" from="N_in" to="S_out">
            <stop busStop="stop" duration="9"/></trip>"""
    options = """<step-method.ballistic value="true"/><carfollow.model value="IDM"/>
        <step-length value="0.4"/><scale value="1.5"/><gui-settings-file value="view.xml"/>
        <weight-files value="weights.xml"/>"""
    report = import_files(
        build_scenario_files(routes, additional, options)
        | {
            "steps.xml": '<vss><step time="0" speed="6"/><step time="200" speed="12"/></vss>',
            "closure.xml": '<interval begin="0" end="200"><destProbReroute id="N_out"/></interval>',
            "weights.xml": '<w><interval begin="0" end="9"><edge id="N_in" traveltime="5"/></interval></w>',  # noqa: E501
            "view.xml": "<viewsettings/>",
        }
    )
    assert report.options["default.carfollowmodel"] == "IDM"
    for expected in ("gui-settings-file", "<poly>", "<edgeData>", "<inductionLoop file", "output"):
        assert expected in "\n".join(report.left_out)
    assert_matches_plain_sumo(run_episode(), tmp_path / "city/a.sumocfg")


def test_buses_taxis_and_passengers_are_counted_behind_a_jam(import_files):
    routes = f"""<vType id="cab" vClass="taxi"><param key="has.taxi.device" value="true"/></vType>
        {HEAVY_FLOW}<trip id="cab" type="cab" depart="0" from="E_in" to="E_in"/>
        <flow id="bus" line="7" {ENDPOINTS} begin="0" end="900" period="3">
            <stop lane="N_in_0" duration="60"/></flow>
        <personFlow id="riders" begin="0" end="900" number="9">
            <ride from="N_in" to="S_out" lines="7"/></personFlow>
        <person id="fare" depart="600"><ride from="E_in" to="W_out" lines="taxi"/></person>"""
    report = import_files(build_scenario_files(routes))
    assert (report.vehicles, report.persons) == (pytest.approx(3600 + 1 + 300, abs=3), 10)


DISCONNECTED_ROUTE = '<route edges="N_in E_in"/>'
INVALID_DEMAND = {
    "disconnected": f'<vehicle id="bad" depart="700">{DISCONNECTED_ROUTE}</vehicle>',
    "after the end": f'<vehicle id="bad" depart="5000">{DISCONNECTED_ROUTE}</vehicle>',
    "behind a jam": f'{HEAVY_FLOW}<vehicle id="bad" depart="890">{DISCONNECTED_ROUTE}</vehicle>',
    "no route, behind a jam": f'{HEAVY_FLOW}<trip id="bad" depart="890" from="N_in" to="E_in"/>',
    "too fast": f'<trip id="bad" depart="700" departSpeed="99" {ENDPOINTS}/>',
    "an unknown type": f'<trip id="bad" depart="700" type="tank" {ENDPOINTS}/>',
    "a rare flow": '<flow id="bad" from="S_out" to="N_in" end="9" probability="0.0001"/>',
    "a rare route": """<route id="gap" edges="N_in E_in"/><route id="fine" edges="N_in S_out"/>
        <routeDistribution id="bad" routes="fine gap" probabilities="9999 1"/>
        <vehicle id="v" depart="1" route="bad"/>""",
}


@pytest.mark.parametrize("fault", INVALID_DEMAND)
def test_invalid_demand_is_detected_at_import(import_files, fault):
    with pytest.raises(InvalidInputError, match=r"^a\.rou\.xml: .*'bad'"):
        import_files(build_scenario_files(TRIP + INVALID_DEMAND[fault]))


def test_the_invalid_file_is_named_among_several(import_files):
    files = build_scenario_files(additional='<vType id="car"/>') | {
        "a.sumocfg": build_configuration('<a value="a.add.xml"/>', routes="a.rou.xml,b.xml,c.xml"),
        "b.xml": f"<routes>{INVALID_DEMAND['disconnected']}</routes>",
        "c.xml": f"<routes>{TRIP}</routes>",
    }
    with pytest.raises(InvalidInputError, match=r"^b\.xml: "):
        import_files(files)


def test_an_invalid_option_is_attributed_to_the_configuration(import_files):
    with pytest.raises(InvalidInputError, match=r"^a\.sumocfg: .*lateral-resolution"):
        import_files(build_scenario_files(options='<lateral-resolution value="fine"/>'))


def test_netconverts_input_and_empty_outputs_are_not_loaded(stage_files):
    files = build_scenario_files() | {
        "trips.xml": "",
        "a.tll.xml": "<tlLogics><connection/></tlLogics>",
    }
    del files["a.sumocfg"]
    assert stage_files(files)[0].used_files == ["a.net.xml", "a.rou.xml"]


def test_route_errors_become_a_note_with_ignore_route_errors(import_files, run_episode):
    routes = TRIP + '<trip id="bad" depart="9" from="E_out" to="N_in"/>'
    report = import_files(
        build_scenario_files(routes, options='<ignore-route-errors value="true"/>')
    )
    assert report.notes[0].startswith("vehicles with no valid route: 1;")
    assert run_episode()["arrived"] == 1


def test_a_network_that_crashes_sumo_is_refused(import_files):
    network = re.sub(r'<connection from=":C_1" .*', "", NETWORK)
    with pytest.raises(InvalidInputError, match=r"^a\.net\.xml: "):
        import_files(build_scenario_files() | {"a.net.xml": network})
    assert import_files(CASES / "plain").vehicles == 60


def test_a_scenario_in_which_nothing_departs_is_refused(import_files):
    with pytest.raises(InvalidInputError, match=r"a\.rou\.xml: no vehicle .* 800 s"):
        import_files(build_scenario_files(options='<begin value="800"/>'))


def test_a_libsumo_error_without_text_reports_only_sumos_message(import_files):
    with pytest.raises(InvalidInputError, match=r"'line' .* is empty\.$"):
        import_files(
            build_scenario_files('<trip id="t" depart="0" from="N_in" to="S_out" line=""/>')
        )
