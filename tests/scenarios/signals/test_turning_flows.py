"""Turning flows include all demand that SUMO runs."""

from dataclasses import replace

import pytest

from gyoji.core.errors import SimulationError
from gyoji.sumo.engine import Setup
from gyoji.workers.scenario_import import import_scenario
from gyoji_scenarios.signals.demand import compute_turning_flows
from tests.support.uploads import CASES, NETWORK, write_files

SOUTH, EAST = ("N_in", "S_out"), ("N_in", "E_out")
SPAN = 'begin="0" end="900"'
ROUTES = '<route id="south" edges="N_in S_out"/><route id="east" edges="N_in E_out"/>'
FLOW = f'<flow id="f" route="south" {SPAN} vehsPerHour="400"/>'


def create_calibrator(rate_vph, location='edge="N_in"'):
    flow = f'<flow {SPAN} route="south" vehsPerHour="{rate_vph}"/>'
    return f'<calibrator id="c" {location} pos="9">{flow}</calibrator>'


# The additional file, the route file, and the expected vehicles an hour.
DEMANDS = {
    "a calibrator inserts": (create_calibrator(800), FLOW, {SOUTH: 800}),
    "a calibrator removes": (create_calibrator(200), FLOW, {SOUTH: 200}),
    "a lane calibrator": (create_calibrator(600, 'lane="N_in_0"'), "", {SOUTH: 600}),
    "a calibrator after the junction": (create_calibrator(800, 'edge="S_out"'), FLOW, {SOUTH: 400}),
    "a flow in an additional file": (FLOW, "", {SOUTH: 400}),
    "a rerouter": (
        f"""<rerouter id="r" edges="N_in">
        <interval {SPAN}><destProbReroute id="E_out"/></interval></rerouter>""",
        FLOW,
        {EAST: 400},
    ),
    "a route distribution": (
        '<routeDistribution id="d" routes="south east" probabilities="0 1"/>',
        FLOW.replace("south", "d"),
        {EAST: 400},
    ),
    "traffic zones": (
        '<taz id="a" edges="N_in"/><taz id="b" edges="E_out"/>',
        FLOW.replace('route="south"', 'fromTaz="a" toTaz="b"'),
        {EAST: 400},
    ),
    "a type's scale": ('<vType id="DEFAULT_VEHTYPE" scale="2"/>', FLOW, {SOUTH: 800}),
}


def create_setup(directory, additional, routes):
    files = {"a.xml": f"<additional>{ROUTES}{additional}</additional>", "n.xml": NETWORK}
    write_files(directory, files | {"r.xml": f"<routes>{routes}</routes>"})
    paths = {"routes": (directory / "r.xml",), "additional": (directory / "a.xml",)}
    return Setup(network=directory / "n.xml", **paths)


@pytest.mark.parametrize("demand", DEMANDS)
def test_demand_is_counted_as_sumo_runs_it(tmp_path, demand):
    additional, routes, expected = DEMANDS[demand]
    flows = compute_turning_flows(create_setup(tmp_path, additional, routes), 900, tmp_path)
    assert flows == pytest.approx(expected, rel=0.05)


def test_the_scale_option_applies_once_to_simulated_demand(tmp_path):
    setup = replace(create_setup(tmp_path, FLOW, ""), options={"scale": "2"})
    assert compute_turning_flows(setup, 900, tmp_path) == pytest.approx({SOUTH: 800}, rel=0.05)


def test_a_failure_names_its_cause(tmp_path):
    setup = create_setup(tmp_path, create_calibrator(9, 'edge="nowhere"'), "")
    with pytest.raises(SimulationError, match=r"the demand cannot be measured: .*nowhere"):
        compute_turning_flows(setup, 900, tmp_path)


def test_webster_serves_a_calibrators_traffic(pool, catalog, open_env):
    import_scenario(pool, catalog, "city", [CASES / "calibrator_flow"])
    env, metrics = open_env("city"), {}
    for policy in ("uncontrolled", "webster"):
        env.reset(1)
        metrics[policy] = env.run_policy(catalog.get_policy(policy), 1000).metrics
    assert metrics["uncontrolled"]["delay_s"] == pytest.approx(33.485, abs=0.001)
    assert metrics["webster"]["delay_s"] < 25
    assert metrics["webster"]["arrived"] >= metrics["uncontrolled"]["arrived"]
