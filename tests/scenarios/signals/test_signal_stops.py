"""Vehicles that stand at a stop of their own are no demand."""

from dataclasses import replace

import numpy as np
import pytest

from gyoji.sumo.engine import Setup
from tests.support.signal_programs import get_runs
from tests.support.signals import CASES, record_states

PLAIN = next((CASES / "plain").glob("*.net.xml"))
TERMS = dict.fromkeys(["queue", "wait", "delay", "throughput", "pressure"], 1)
STOPPING_AREAS = """<additional>
    <parkingArea id="roadside" lane="N_in_0" startPos="110" endPos="120" roadsideCapacity="1"/>
    <parkingArea id="on_road" lane="S_in_0" startPos="90" endPos="120" roadsideCapacity="1"
        onRoad="true"/>
    <busStop id="bus_stop" lane="E_in_0" startPos="100" endPos="120"/></additional>"""
STOPS = [
    ("N_in", "S_out", 'parkingArea="roadside" duration="900"'),
    ("S_in", "N_out", 'parkingArea="on_road" duration="900"'),
    ("E_in", "W_out", 'busStop="bus_stop" until="900"'),
    ("W_in", "E_out", 'lane="W_in_0" endPos="100" triggered="person"'),
    ("W_in", "E_out", 'lane="W_in_0" endPos="60" parking="true" triggered="person"'),
    ("W_out", "W_out", 'lane="W_out_0" endPos="30" duration="900"'),
]


def test_parked_cars_do_not_hold_the_green(upload, run_episode):
    scenario = upload("parked_cars")
    assert run_episode(scenario, "uncontrolled", seed=1)["delay_s"] == pytest.approx(17.0, abs=0.05)
    for policy in "greedy", "max-pressure", "pretrained-signals":
        assert run_episode(scenario, policy, seed=1)["delay_s"] < 6.5


def test_stopped_vehicles_show_in_no_feature_reward_or_wait(upload, open_env, tmp_path):
    trips = (
        f'<trip id="{n}" depart="0" from="{start}" to="{end}"><stop {stop}/></trip>'
        for n, (start, end, stop) in enumerate(STOPS)
    )
    routes, additional = tmp_path / "stops.rou.xml", tmp_path / "stops.add.xml"
    routes.write_text(f"<routes>{''.join(trips)}</routes>")
    additional.write_text(STOPPING_AREAS)
    env = open_env(upload("stops", PLAIN, routes, additional), reward=TERMS, horizon_s=200)
    env.reset(1)
    arriving = env.step([0], 10)
    assert arriving.reward_terms[list(TERMS).index("throughput")] == 0
    stopped = env.step([0], 30)
    assert not stopped.observation.reshape(-1, 14)[:, :11].any()
    assert not stopped.reward_terms.any()
    assert (stopped.metrics["vehicles"], stopped.metrics["arrived"]) == (len(STOPS), 0)
    assert stopped.metrics["max_wait_s"] < 5


def test_a_vehicle_that_passes_a_waypoint_is_demand(upload, open_env, tmp_path):
    routes = tmp_path / "waypoint.rou.xml"
    routes.write_text("""<routes><trip id="a" depart="0" from="N_in" to="S_out">
        <stop lane="N_in_0" startPos="10" endPos="130" speed="3"/></trip></routes>""")
    env = open_env(upload("waypoint", PLAIN, routes))
    env.reset(1)
    counts = [env.step([0]).observation.reshape(-1, 14)[:, :4].sum() for _ in range(6)]
    assert np.allclose(counts, 0.1)


def test_a_stop_inside_the_junction_does_not_hold_the_all_red(pool, tmp_path):
    routes = tmp_path / "inside.rou.xml"
    routes.write_text("""<routes><trip id="a" depart="0" from="N_in" to="S_out" departPos="-1">
        <stop lane=":C_1_0" endPos="10" duration="900"/></trip></routes>""")
    empty, segments = Setup(network=PLAIN), [(4, [0]), (4, [1])]
    expected, _ = pool.run_function(record_states, empty, {}, segments)
    actual, _ = pool.run_function(record_states, replace(empty, routes=(routes,)), {}, segments)
    assert get_runs(actual["C"]) == get_runs(expected["C"]) == [("yyyrrryyyrrr", 3)]
