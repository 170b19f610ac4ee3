"""The bottleneck, where AVs can make lanes merge in platoons."""

from pathlib import Path

from gyoji.core.scenario import Recipe, Scenario
from gyoji.core.task import Workspace
from gyoji.sumo.build import element, netconvert
from gyoji.traffic.task import TrafficTask
from gyoji_scenarios.vehicles.demand import SUMO_DEFAULT_IDM, Flow
from gyoji_scenarios.vehicles.geometry import create_no_change_lanes
from gyoji_scenarios.vehicles.open_road import (
    AvShare,
    Inflow,
    OpenNetwork,
    OpenRoadAgents,
    OpenRoadParams,
    create_open_road_task,
)
from gyoji_scenarios.vehicles.road import OBSERVATION_RANGE
from gyoji_scenarios.vehicles.rules import AlternatePlatoons, create_rule_card

_SECTIONS = (("four", 4, 0, 100), ("two", 2, 100, 200), ("one", 1, 200, 250))
"""Each edge's id and lane count, and where it begins and ends, in metres."""


class BottleneckParams(OpenRoadParams):
    """The parameters of `bottleneck`. The inflow is divided equally between the four lanes."""

    av_share: AvShare = 0.2
    inflow_vph: Inflow = 2600.0


def create_task(
    _: Scenario, params: BottleneckParams, workspace: Workspace
) -> TrafficTask[OpenRoadAgents]:
    """Return the task for `params`, with its network built in `workspace`."""
    flows = [
        Flow(
            edges=("four", "two", "one"),
            lane=lane,
            length_m=150,  # Its own lane, and its share of the merged lanes.
            inflow_vph=params.inflow_vph / 4,
            av_share=params.av_share,
        )
        for lane in range(4)
    ]
    network = OpenNetwork(
        path=_build_network(workspace.folder),
        drivers=SUMO_DEFAULT_IDM,
        flows=flows,
        conflicts=[("four_0", "four_1"), ("four_2", "four_3"), ("two_0", "two_1")],
        hold_m=35,
        corridors={
            "from lane 0": ("four_0", "two_0", "one_0"),
            "from lane 3": ("four_3", "two_1", "one_0"),
        },
    )
    return create_open_road_task(params, workspace, network)


def _build_network(directory: Path) -> Path:
    """Build a road whose lanes merge in pairs at zipper junctions, with no lane changes."""
    nodes = [element("node", id=0, x=0, y=0)]
    edges = []
    for name, lane_count, start_m, end_m in _SECTIONS:
        node_type = "zipper" if lane_count > 1 else None
        nodes.append(element("node", id=end_m, x=end_m, y=0, type=node_type))
        edges.append(
            element(
                "edge",
                *create_no_change_lanes(lane_count),
                id=name,
                from_=start_m,
                to=end_m,
                numLanes=lane_count,
                speed=SUMO_DEFAULT_IDM.desired_speed,
                spreadType="center",
            )
        )
    connections = [
        element("connection", from_=wide, to=narrow, fromLane=lane, toLane=lane // 2)
        for wide, narrow, lane_count in (("four", "two", 4), ("two", "one", 2))
        for lane in range(lane_count)
    ]
    return netconvert(directory, nodes, edges, connections)


_RULE = AlternatePlatoons(
    card=create_rule_card(
        "take-turns", "Alternates platoons between the merging lanes.", "bottleneck"
    ),
    hold_m=35,
    release_lag_m=15,
)
_TRAINING_HORIZON_S = 200

_RECIPES = (
    Recipe(
        algo="cmaes",
        decisions=20 * 10 * 2 * _TRAINING_HORIZON_S,
        params={"horizon_s": _TRAINING_HORIZON_S},
        hyper={
            "inputs": (
                "speed",
                "holding_acceleration",
                "rival_tail_lag_m",
                "rival_head_speed",
                "cars_ahead",
            ),
            "input_centre": 0,
            "input_scale": (5, 2, 15, 5, 4),
            "input_limit": 3,
            "output_scale": 2,
            "bias": 2,
            "sigma": 0.6,
            "population": 10,
            "episodes": 2,
            "validations": 4,
        },
    ),
)

bottleneck = Scenario(
    id="bottleneck",
    description="Four lanes narrow to one. The AVs try to raise the outflow.",
    family="bottleneck",
    observation_range=OBSERVATION_RANGE,
    params=BottleneckParams,
    task=create_task,
    objective={"outflow_vph": 1.0, "collisions": -1000.0},
    baselines=(_RULE,),
    recipes=_RECIPES,
    shipped={"pretrained-bottleneck": Path(__file__).parent / "pretrained"},
)
