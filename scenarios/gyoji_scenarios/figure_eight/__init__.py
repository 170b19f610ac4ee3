"""The figure-eight, where one AV can lead all cars through the crossing as one platoon."""

import math
from bisect import bisect
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from xml.etree.ElementTree import parse

import numpy as np
from numpy.random import Generator
from pydantic import Field

from gyoji.core.policy import Decision, Policy, Query
from gyoji.core.scenario import Recipe, Scenario
from gyoji.core.task import Workspace
from gyoji.sumo.build import element, netconvert
from gyoji.sumo.state import TrafficState
from gyoji.traffic.task import TrafficTask
from gyoji.traffic.terms import (
    list_features,
    register_observation,
)
from gyoji.traffic.vehicles import (
    create_acceleration_space,
)
from gyoji_scenarios.vehicles.closed_road import (
    DRIVERS,
    MAX_ACCELERATION,
    ClosedNetwork,
    ClosedRoad,
    ClosedRoadAgents,
    ClosedRoadParams,
    create_closed_road_task,
)
from gyoji_scenarios.vehicles.demand import (
    CAR_LENGTH_M,
)
from gyoji_scenarios.vehicles.geometry import format_arc
from gyoji_scenarios.vehicles.road import (
    OBSERVATION_RANGE,
)
from gyoji_scenarios.vehicles.rules import (
    clip_action,
    create_rule_card,
    get_columns,
)

VEHICLE_COUNT = 14

_EDGES = ("upper", "from_east", "to_west", "lower", "from_south", "to_north")
_OBSERVATIONS = ("leader", "figure-eight")
_UNITS = {"distance_m": "m", "gives_way": "boolean", "rival_tail_m": "m"} | {
    f"car{index}_{feature}": unit
    for feature, unit in (("ahead_m", "m"), ("speed", "m/s"))
    for index in range(1, VEHICLE_COUNT)
}


class FigureEightParams(ClosedRoadParams):
    """The parameters of `figure-eight`, which has 13 human-driven cars and one AV."""

    radius_m: float = Field(30.0, ge=20, le=300, description="The radius of both loops, in m.")


@register_observation(ClosedRoadAgents, "figure-eight", _UNITS)
def read_crossing(state: TrafficState, agents: ClosedRoadAgents) -> list[float]:
    """Return the features of the AV's next crossing and of all other vehicles.

    Args:
        state: The running simulation.
        agents: The observing AV.

    Returns:
        The features of `_UNITS`, in that order and in those units. `rival_tail_m` is the distance
        from the last vehicle on the other loop to the crossing.
    """
    road, half_m = agents.road, agents.road.length_m / 2
    own_m, ahead_m = road.read_distances_ahead_m(state)
    to_priority_m = (road.lane_starts_m["to_west_0"] - own_m) % road.length_m
    gives_way, distance_m = divmod(to_priority_m, half_m)
    foe_index = bisect(ahead_m, distance_m)
    tail_m = distance_m + half_m - ahead_m[foe_index] if foe_index < len(ahead_m) else 0.0
    return [distance_m, gives_way, max(tail_m, 0.0), *ahead_m, *state.speeds[:-1]]


def create_task(
    _: Scenario, params: FigureEightParams, workspace: Workspace
) -> TrafficTask[ClosedRoadAgents]:
    """Return the task for `params`, with its network built in `workspace`."""
    path = _build_network(workspace.folder, params.radius_m)
    lanes = parse(path).iter("lane")
    lengths_m = {lane.attrib["id"]: float(lane.attrib["length"]) for lane in lanes}

    def sample_network(rng: Generator) -> ClosedNetwork:
        """Return the network with half of the vehicles on each curve, jittered using `rng`."""
        spacing_m = lengths_m["upper_0"] / (VEHICLE_COUNT // 2)
        jitter_m = spacing_m - DRIVERS.jam_spacing_m
        positions = [
            (_EDGES.index(curve), 0, CAR_LENGTH_M + index * spacing_m + rng.uniform(0, jitter_m))
            for curve in ("upper", "lower")
            for index in range(VEHICLE_COUNT // 2)
        ]
        length_m = sum(lengths_m.values())
        return ClosedNetwork(network=path, edges=_EDGES, length_m=length_m, positions=positions)

    road = ClosedRoad(workspace.folder, params.horizon_s, sample_network)
    agents = ClosedRoadAgents(road, params.decision_s, has_short_headway=False)
    return create_closed_road_task(params, workspace, agents, _OBSERVATIONS)


def _build_network(directory: Path, radius_m: float) -> Path:
    r = radius_m
    points = {"north": (0, r), "east": (r, 0), "west": (-r, 0), "south": (0, -r), "centre": (0, 0)}
    nodes = [element("node", id=k, x=x, y=y, type="priority") for k, (x, y) in points.items()]
    node_ids = ("north", "east", "centre", "west", "south", "centre", "north")
    curves = {
        "upper": format_arc((r, r), r, math.pi, -1.5 * math.pi),
        "lower": format_arc((-r, -r), r, math.pi / 2, 1.5 * math.pi),
    }
    edges = [
        element(
            "edge",
            id=name,
            from_=start,
            to=end,
            shape=curves.get(name),
            priority=1 + (name in ("from_east", "to_west")),
            spreadType="center",
        )
        for name, (start, end) in zip(_EDGES, pairwise(node_ids), strict=True)
    ]
    connections = [
        element("connection", from_="from_east", to="to_west"),
        element("connection", from_="from_south", to="to_north"),
    ]
    options = {"default.speed": DRIVERS.desired_speed, "junctions.limit-turn-speed": -1}
    return netconvert(directory, nodes, edges, connections, options)


_FEATURES = list_features(ClosedRoadAgents, *_OBSERVATIONS)


@dataclass(frozen=True)
class PlatoonLeader(Policy):
    """Reaches the crossing when the other loop is empty, so all vehicles form one platoon."""

    card = create_rule_card(
        "platoon-leader",
        "Leads one platoon, and reaches the crossing once its last vehicle has cleared it.",
        "figure-eight",
        _FEATURES,
        create_acceleration_space(MAX_ACCELERATION),
    )

    tail_speed: float = 10.0
    """The assumed speed of the last vehicle on the other loop, in m/s."""
    margin_m: float = 30.0
    min_speed: float = 0.0

    def act(self, query: Query) -> Decision:
        """Return the acceleration in m/s² for each row of `query`, with shape (rows, 1).

        It reaches the target speed in one second, unless `MAX_ACCELERATION` limits it.
        """
        columns = get_columns(query, _FEATURES)
        tail_m, speed = columns["rival_tail_m"], columns["speed"]
        clearing_s = np.maximum(tail_m / self.tail_speed, 1e-3)
        target = np.maximum((columns["distance_m"] - self.margin_m) / clearing_s, self.min_speed)
        return Decision(clip_action(np.where(tail_m > 0, target - speed, np.inf), MAX_ACCELERATION))


_TRAINING_HORIZON_S = 300

_RECIPES = (
    Recipe(
        algo="cmaes",
        decisions=25 * 10 * 1 * _TRAINING_HORIZON_S,
        params={"horizon_s": _TRAINING_HORIZON_S},
        hyper={
            "inputs": ("speed", "spare_gap_m", "distance_m", "gives_way", "rival_tail_m"),
            "input_centre": (5, 100, 100, 0.5, 50),
            "input_scale": (3, 100, 60, 0.5, 60),
            "output_scale": 0.5,
            "bias": 0.3,
            "sigma": 0.7,
            "population": 10,
            "episodes": 1,
            "validations": 4,
        },
    ),
)

figure_eight = Scenario(
    id="figure-eight",
    description="14 cars on a road that crosses itself. One AV tries to prevent queues.",
    family="figure-eight",
    observation_range=OBSERVATION_RANGE,
    params=FigureEightParams,
    task=create_task,
    objective={"mean_speed": 1.0, "collisions": -10.0},
    baselines=(PlatoonLeader(),),
    recipes=_RECIPES,
    shipped={"pretrained-figure-eight": Path(__file__).parent / "pretrained"},
)
