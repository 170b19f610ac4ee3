"""The streets of a SUMO network, in the zone model and with vehicles that SUMO drives."""

import numpy as np
import pytest

from gyoji.core.episode import Rollout
from gyoji.sumo.build import element, netconvert
from gyoji.sumo.engine import Setup
from gyoji.workers.executor import run_rollouts
from gyoji.workers.pool import Pool
from gyoji.workers.scenario_import import import_scenario
from gyoji_scenarios.zones import zones
from gyoji_scenarios.zones.baselines import ShortestPath
from gyoji_scenarios.zones.maps import read_street_graph
from gyoji_scenarios.zones.params import ZonesParams
from tests.support.uploads import SUMO_RL_NETS, build_scenario_files, write_files

IN_SUMO = {"network": "grid", "simulator": "sumo", "demand_scale": 0}


def compute_metrics(pool, policy, **params):
    (result,) = run_rollouts(pool, [Rollout(zones, ZonesParams.parse(params), 0, policy)])
    return result.metrics


def test_capacities_and_crossing_times_come_from_the_lanes_that_cars_may_use(tmp_path):
    nodes = [element("node", id=name, x=200 * index, y=0) for index, name in enumerate("abcd")]
    street = {"length": 200, "speed": 12.5}
    edges = [
        element("edge", id="two", from_="a", to="b", numLanes=2, **street),
        element("edge", id="slow", from_="b", to="c", length=100, speed=2.5),
        element("edge", id="path", from_="c", to="d", allow="pedestrian", **street),
    ]
    graph = read_street_graph(Setup(network=netconvert(tmp_path, nodes, edges)), step_s=2.0)
    assert graph.names == ["slow", "two"]
    assert graph.capacity.tolist() == [100 / (7.5 + 2.5), 2 * 200 / (7.5 + 12.5)]
    assert graph.crossing_steps.tolist() == [20, 8]
    assert graph.neighbors[:, 0].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("policy", "network"),
    [
        ("uncontrolled", "grid"),
        ("pretrained-zones", "grid"),
        ("pretrained-zones", "resco-cologne8"),
    ],
)
def test_whole_fleet_arrives_in_sumo(pool, catalog, policy, network):
    metrics = compute_metrics(
        pool, catalog.get_policy(policy), **IN_SUMO | {"network": network, "agents": 8}
    )
    assert (metrics["stranded"], metrics["collisions"], metrics["teleports"]) == (0, 0, 0)
    assert metrics["travel_s"] > 10


def test_vehicle_follows_its_choice_and_pace(open_env):
    env = open_env("zones", **IN_SUMO, agents=1)
    deciding = env.layout.observation_names.index("deciding")

    def drive_vehicle(choice_index, pace):
        """Return the streets on which the vehicle decided, and its maximum speed."""
        step, streets, speeds = env.reset(1), [], []
        while len(streets) < 4 and not step.ended:
            for vehicle in env.get_scene().vehicles:
                speeds.append(vehicle.speed)
                if step.observation[0, deciding]:
                    streets.append(vehicle.lane.rpartition("_")[0])
            step = env.step([[np.flatnonzero(step.action_mask[0])[choice_index], pace]])
        return streets, max(speeds)

    (first, fast), (last, slow) = drive_vehicle(0, 0.0), drive_vehicle(-1, 0.25)
    assert first[0] == last[0]
    assert first != last
    assert slow == pytest.approx(fast / 2, rel=0.05)


def test_model_is_faster_than_sumo_because_it_ignores_signals(pool):
    modelled = compute_metrics(pool, ShortestPath(), network="grid", agents=8)
    driven = compute_metrics(pool, ShortestPath(), **IN_SUMO, agents=8)
    assert modelled["stranded"] == 0
    assert modelled["travel_s"] < driven["travel_s"] < 4 * modelled["travel_s"]


def test_rerouting_works_while_vehicles_wait_to_depart(pool, catalog):
    crowded = IN_SUMO | {"agents": 200, "horizon_s": 60}
    rerouted = compute_metrics(pool, catalog.get_policy("uncontrolled"), **crowded)
    assert rerouted["stranded"] < 200
    assert rerouted != compute_metrics(pool, ShortestPath(), **crowded)


def test_upload_options_neither_reroute_nor_remove_the_fleet(catalog, tmp_path):
    network = {"a.net.xml": (SUMO_RL_NETS / "RESCO/grid4x4/grid4x4.net.xml").read_text()}
    trip = '<trip id="trip" depart="0" from="A0A1" to="A1A2"/>'
    teleport = '<time-to-teleport value="1"/>'
    extra = '<time-to-teleport.remove value="true"/><device.rerouting.period value="2"/>'
    metrics = []
    with Pool(find_scenario=catalog.get_scenario) as pool:
        for name, options in ("plain", teleport), ("extra", teleport + extra):
            directory = write_files(
                tmp_path / name, build_scenario_files(trip, options=options) | network
            )
            import_scenario(pool, catalog, name, [directory])
            params = IN_SUMO | {"network": name, "agents": 20, "horizon_s": 100}
            metrics.append(compute_metrics(pool, catalog.get_policy("random"), **params))
    assert metrics[0]["teleports"] > 0
    assert metrics[0] == metrics[1]
