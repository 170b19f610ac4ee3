"""SUMO accepts any element as the root of a route or additional file."""

import pytest

from tests.support.uploads import (
    CASES,
    NETWORK,
    build_configuration,
    build_scenario_files,
    measure_sumo_arrivals,
)

BARE_FILES = {
    "type.xml": '<vType id="slow" maxSpeed="6"/>',
    "route.xml": '<route id="east" edges="W_in E_out"/>',
    "calibrator.xml": """<calibrator id="count" edge="W_in" pos="9">
        <flow begin="0" end="200" route="east" vehsPerHour="360"/></calibrator>""",
    "sign.xml": """<variableSpeedSign id="sign" lanes="N_in_0">
        <step time="0" speed="4"/></variableSpeedSign>""",
    "flow.xml": '<flow id="f" type="slow" from="N_in" to="S_out" begin="0" end="99" number="9"/>',
}


def test_a_single_output_event_imports(import_files, open_env, catalog):
    report = import_files(CASES / "bare_output_event")
    assert report.left_out == ["scenario.add.xml: the output <timedEvent>"]
    env = open_env("city")
    env.reset(1)
    metrics = env.run_policy(catalog.get_policy("uncontrolled"), 1000).metrics
    assert metrics["delay_s"] == pytest.approx(15.275, abs=0.001)


def test_root_elements_run_as_in_plain_sumo(import_files, run_episode, tmp_path):
    files = BARE_FILES | {
        "a.net.xml": NETWORK,
        "waut.xml": '<WAUT id="w" refTime="0" startProg="0"/>',
        "both.xml": '<include href="inner.xml"/>',
        "inner.xml": '<add><include href="type.xml"/><include href="route.xml"/></add>',
        "a.sumocfg": build_configuration(
            '<a value="both.xml,calibrator.xml,sign.xml,waut.xml"/>', routes="flow.xml"
        ),
    }
    import_files(files)
    arrived, time_loss_s = measure_sumo_arrivals(tmp_path / "city/a.sumocfg")
    metrics = run_episode()
    assert metrics["arrived"] == arrived > 20
    assert metrics["arrived_time_loss_s"] == pytest.approx(time_loss_s, abs=0.015)


def test_without_a_configuration_each_file_is_loaded_once(stage_files):
    files = BARE_FILES | {
        "a.net.xml": NETWORK,
        "trips.xml": '<demand><trip id="t" depart="0" from="N_in" to="S_out"/></demand>',
        "truncated.xml": "<tripinfos>",
        "types.add.xml": '<additional><include href="type.xml"/></additional>',
    }
    text = "".join(stage_files(files)[1].values())
    for element in ("<vType ", "<route ", "<calibrator ", "<step ", '<flow id="f"', "<trip "):
        assert text.count(element) == 1, element


def test_weights_under_an_edge_data_root_are_kept(stage_files):
    weights = '<edgeData id="w"><interval begin="0" end="9"><edge id="N_in" traveltime="5"/></interval></edgeData>'  # noqa: E501
    _, stored = stage_files(
        build_scenario_files(options='<weights value="w.xml"/>') | {"w.xml": weights}
    )
    assert 'traveltime="5"' in stored["1.weights.xml"]
