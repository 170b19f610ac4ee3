"""The on-ramp, where merging cars jam a highway."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gyoji.core.policy import Decision, Policy, Query
from gyoji.core.scenario import Recipe, Scenario
from gyoji.core.task import Workspace
from gyoji.sumo.build import element, netconvert
from gyoji.traffic.task import TrafficTask
from gyoji_scenarios.vehicles.demand import Flow, IdmParams
from gyoji_scenarios.vehicles.open_road import (
    FEATURES,
    MAX_ACCELERATION,
    AvShare,
    Inflow,
    OpenNetwork,
    OpenRoadAgents,
    OpenRoadParams,
    create_open_road_task,
)
from gyoji_scenarios.vehicles.road import OBSERVATION_RANGE
from gyoji_scenarios.vehicles.rules import clip_action, create_rule_card, get_columns

_APPROACH_M, _RAMP_M, _ZONE_M, _EXIT_M = 400, 100, 100, 30
_DRIVERS = IdmParams(speed_deviation=0.1)
_COMFORTABLE_DECELERATION = 1.5


class MergeParams(OpenRoadParams):
    """The parameters of `merge`.

    Only the highway has AVs, since an AV on the ramp could simply block the ramp.
    """

    av_share: AvShare = 0.1
    inflow_vph: Inflow = 2000.0
    ramp_inflow_vph: Inflow = 300.0


def create_task(
    _: Scenario, params: MergeParams, workspace: Workspace
) -> TrafficTask[OpenRoadAgents]:
    """Return the task for `params`, with its network built in `workspace`."""
    highway = Flow(
        edges=("highway", "zone", "exit"),
        length_m=_APPROACH_M + _ZONE_M + _EXIT_M,
        inflow_vph=params.inflow_vph,
        av_share=params.av_share,
        depart_speed=10,
    )
    ramp = Flow(
        edges=("ramp", "zone", "exit"),
        length_m=_RAMP_M + _ZONE_M + _EXIT_M,
        inflow_vph=params.ramp_inflow_vph,
    )
    network = OpenNetwork(
        path=_build_network(workspace.folder),
        drivers=_DRIVERS,
        flows=(highway, ramp),
        conflicts=[("highway_0", "ramp_0"), ("zone_1", "zone_0")],
        hold_m=150,
        corridors={"highway": ("highway_0", "zone_1", "exit_0"), "ramp": ("ramp_0", "zone_0")},
    )
    return create_open_road_task(params, workspace, network)


def _build_network(directory: Path) -> Path:
    """Build the network in `directory`. The ramp's lane ends with the merging zone."""
    zone_end_m, ramp_offset_m = _APPROACH_M + _ZONE_M, _RAMP_M / 2**0.5
    nodes = [
        element("node", id="start", x=0, y=0),
        element("node", id="ramp_start", x=_APPROACH_M - ramp_offset_m, y=-ramp_offset_m),
        element("node", id="zone_start", x=_APPROACH_M, y=0),
        element("node", id="zone_end", x=zone_end_m, y=0),
        element("node", id="end", x=zone_end_m + _EXIT_M, y=0),
    ]
    through_lane = element("lane", index=1, changeRight="emergency")
    edges = [
        element("edge", id="highway", from_="start", to="zone_start"),
        element("edge", id="ramp", from_="ramp_start", to="zone_start"),
        element("edge", through_lane, id="zone", from_="zone_start", to="zone_end", numLanes=2),
        element("edge", id="exit", from_="zone_end", to="end"),
    ]
    connections = [
        element("connection", from_="highway", to="zone", fromLane=0, toLane=1),
        element("connection", from_="ramp", to="zone", fromLane=0, toLane=0),
        element("connection", from_="zone", to="exit", fromLane=1, toLane=0),
    ]
    return netconvert(
        directory, nodes, edges, connections, {"default.speed": _DRIVERS.desired_speed}
    )


@dataclass(frozen=True)
class RampGaps(Policy):
    """Slows down on entering the highway until it has a gap ahead, for ramp vehicles to use."""

    card = create_rule_card("ramp-gaps", "Opens a gap upstream, for cars to merge into.", "merge")

    gap_m: float = 40.0
    crawl_speed: float = 2.0
    release_distance_m: float = 300.0
    """Closer to the merging zone than this, the AV is released to its driver."""

    def act(self, query: Query) -> Decision:
        """Return the acceleration in m/s² for each row of `query`, with shape (rows, 1)."""
        columns = get_columns(query, FEATURES)
        is_upstream = columns["distance_m"] > self.release_distance_m
        is_opening_gap = is_upstream & (columns["spare_gap_m"] < self.gap_m)
        braking = np.maximum(self.crawl_speed - columns["speed"], -_COMFORTABLE_DECELERATION)
        return Decision(clip_action(np.where(is_opening_gap, braking, np.inf), MAX_ACCELERATION))


_TRAINING_HORIZON_S = 700
"""The jam that the warm-up leaves lasts for the first 200 s, whatever the AVs do."""

_RECIPES = (
    Recipe(
        algo="cmaes",
        decisions=25 * 12 * 2 * _TRAINING_HORIZON_S,
        params={"horizon_s": _TRAINING_HORIZON_S},
        hyper={
            "inputs": (
                "speed",
                "leader_relative_speed",
                "spare_gap_m",
                "distance_m",
                "cars_ahead",
                "rival_cars",
                "rival_head_m",
                "rival_head_speed",
                "rival_tail_lag_m",
            ),
            "input_centre": (8, 0, 0, 200, 10, 1, 50, 8, 0),
            "input_scale": (5, 3, 20, 100, 10, 1, 50, 8, 50),
            "input_limit": 3,
            "output_scale": 0.7,
            "bias": 2.5,
            "sigma": 0.8,
            "population": 12,
            "episodes": 2,
            "validations": 5,
        },
    ),
)

merge = Scenario(
    id="merge",
    description="A ramp joins a busy highway. The AVs on the highway try to raise the outflow.",
    family="merge",
    observation_range=OBSERVATION_RANGE,
    params=MergeParams,
    task=create_task,
    objective={"outflow_vph": 1.0, "collisions": -1000.0},
    baselines=(RampGaps(),),
    recipes=_RECIPES,
    shipped={"pretrained-merge": Path(__file__).parent / "pretrained"},
)
