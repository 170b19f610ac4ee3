"""Input for a router is refused, because SUMO cannot run it as demand."""

import pytest

from gyoji.core.errors import InvalidInputError
from tests.support.uploads import NETWORK, ROUTES, TRIP, build_scenario_files

TIMES = 'begin="0" end="900" number="9"'
INTERVAL = '<data><interval begin="0" end="900">{}</interval></data>'
TURNS = INTERVAL.format('<edgeRelation from="N_in" to="S_out" probability="1"/>')
ROUTER_INPUTS = {
    "jtrrouter": TURNS,
    "--turn-files": INTERVAL.format('<edgeRelation from="N_in" to="S_out" count="9"/>'),
    "--edgedata-files": INTERVAL.format('<edge id="N_in" entered="9"/>'),
    "--tazrelation-files": INTERVAL.format('<tazRelation from="a" to="b" count="9"/>'),
    "--od-matrix-files": "$OR;D2\n7.00 8.00\n1.00\na b 9\n",
}


def test_flows_beside_a_turn_file_are_refused_with_the_command(import_files, catalog):
    flows = f'<routes><flow id="f" from="N_in" {TIMES}/></routes>'
    expected = r"^flows\.xml: flow 'f' .* no destination.*jtrrouter.*--turn-ratio-files turns\.xml"
    with pytest.raises(InvalidInputError, match=expected):
        import_files({"a.net.xml": NETWORK, "flows.xml": flows, "turns.xml": TURNS})
    assert catalog.uploads.list_ids() == []


@pytest.mark.parametrize(
    ("element", "missing"),
    [
        ('<trip id="bad" depart="9" from="N_in"/>', "destination"),
        ('<trip id="bad" depart="9" from="N_in" to=""/>', "destination"),
        (f'<flow id="bad" fromJunction="N" {TIMES}/>', "destination"),
        (f'<interval><flow id="bad" fromTaz="north" {TIMES}/></interval>', "destination"),
        ('<trip id="bad" depart="9" to="S_out"/>', "origin"),
    ],
)
def test_a_trip_with_one_endpoint_is_refused(stage_files, element, missing):
    for files in build_scenario_files(TRIP + element), build_scenario_files(additional=element):
        with pytest.raises(InvalidInputError, match=f"'bad' has .* and no {missing}"):
            stage_files(files)


def test_intended_single_edge_trips_import(import_files):
    additional = """<rerouter id="r" edges="W_in">
        <interval begin="0" end="900"><destProbReroute id="E_out"/></interval></rerouter>"""
    routes = """<vType id="cab" vClass="taxi"><param key="has.taxi.device" value="true"/></vType>
        <vehicle id="route" depart="0"><route edges="N_in"/></vehicle>
        <trip id="same" depart="9" from="N_in" to="N_in"/>
        <trip id="stop" depart="19" from="N_in"><stop lane="S_out_0" duration="1"/></trip>
        <trip id="via" depart="29" from="N_in" via="S_out"/>
        <trip id="exit" depart="39" from="S_out"/>
        <trip id="rerouted" depart="49" from="W_in"/>
        <trip id="taxi" depart="59" from="E_in" type="cab"/>"""
    assert import_files(build_scenario_files(routes, additional)).vehicles == 7


@pytest.mark.parametrize("command", ROUTER_INPUTS)
def test_router_input_as_the_only_demand_is_refused(import_files, command):
    name = "data.od" if "matrix" in command else "data.xml"
    with pytest.raises(InvalidInputError, match=f"^{name}: .*no traffic.*{command}"):
        import_files({"a.net.xml": NETWORK, name: ROUTER_INPUTS[command]})


def test_counts_as_a_route_file_are_refused_with_the_command(stage_files):
    with pytest.raises(InvalidInputError, match=r"^a\.rou\.xml: is not a route file.*routeSampler"):
        stage_files(build_scenario_files() | {"a.rou.xml": ROUTER_INPUTS["--edgedata-files"]})


def test_unused_demand_is_named_in_the_notes(import_files):
    files = build_scenario_files(TRIP) | {
        "b.rou.xml": ROUTES,
        "turns.xml": TURNS,
        "view.xml": "<view/>",
    }
    assert import_files(files).notes == [
        "the demand in these files is not simulated: b.rou.xml, turns.xml"
    ]
