"""The two-lane ring, where one AV faces a stop-and-go wave in each lane."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.random import Generator
from pydantic import Field

from gyoji.core.arrays import Array
from gyoji.core.policy import Decision, Policy, Query
from gyoji.core.scenario import Recipe, Scenario
from gyoji.core.spaces import Discrete, Mixed
from gyoji.core.task import Workspace
from gyoji.sumo.state import TrafficState
from gyoji.traffic.task import TrafficTask
from gyoji.traffic.terms import list_features, register_observation
from gyoji.traffic.vehicles import SENSOR_RANGE_M, create_acceleration_space
from gyoji_scenarios.vehicles.closed_road import (
    MAX_ACCELERATION,
    SAFETY_OBJECTIVE,
    ClosedNetwork,
    ClosedRoad,
    ClosedRoadAgents,
    ClosedRoadParams,
    create_closed_road_task,
    create_jammed_ring,
)
from gyoji_scenarios.vehicles.road import OBSERVATION_RANGE
from gyoji_scenarios.vehicles.rules import clip_action, create_rule_card, get_columns

VEHICLE_COUNT = 42
KEEP, CHANGE = 0, 1

_ACTION_SPACE = Mixed(choice=Discrete(n=2), values=create_acceleration_space(MAX_ACCELERATION))
_LOCAL_OBSERVATIONS = ("leader", "neighbors")
_NEIGHBOR_UNITS = {
    f"{neighbor}_{feature}": unit
    for neighbor in ("follower", "other_leader", "other_follower")
    for feature, unit in (("gap_m", "m"), ("relative_speed", "m/s"))
}
_FLEET_UNITS = {"speed": "m/s"} | {
    f"car{index}_{feature}": unit
    for index in range(1, VEHICLE_COUNT)
    for feature, unit in (("other_lane", "boolean"), ("ahead_m", "m"), ("speed", "m/s"))
}


class RingMultilaneParams(ClosedRoadParams):
    """The parameters of `ring-multilane`, which has 41 human-driven cars and one AV."""

    length_m: float = Field(230.0, ge=170, le=2000, description="The circumference, in m.")
    humans_change_lane: bool = Field(
        True, description="Whether human drivers change lane. If false, only the AV does."
    )
    observation: Literal["local", "ordered", "unordered"] = Field(
        "local",
        description="`local`: the AV's neighbours. `ordered`: all cars, sorted by lane and "
        "distance from the AV. `unordered`: all cars, in a fixed order.",
    )


class TwoLaneAgents(ClosedRoadAgents):
    """The single AV of the two-lane ring, which controls its lane and its acceleration.

    Args:
        road: The traffic model.
        decision_s: The seconds between decisions. A requested lane change happens only if a safe
            gap occurs within this time.
    """

    def __init__(self, road: ClosedRoad, decision_s: float) -> None:
        super().__init__(road, decision_s)
        self.action_space = _ACTION_SPACE
        self._previous_lane: int | None = None
        self.lane = 0

    def apply_action(self, state: TrafficState, action: Array | None) -> None:
        """Request the AV's lane change, and set its acceleration.

        Args:
            state: The running simulation.
            action: `KEEP` or `CHANGE`, then the acceleration in m/s², with shape (1, 2). None
                selects the human driver model.
        """
        self._previous_lane = self.lane
        if action is not None and action.item(0) == CHANGE:
            state.sumo.vehicle.changeLane(self.vehicle_id, 1 - self.lane, self.decision_s)
        super().apply_action(state, action)

    def finish_decision(self, state: TrafficState) -> None:
        """Read the AV's lane and acceleration from `state`, and record the applied action."""
        super().finish_decision(state)
        self.lane = state.sumo.vehicle.getLaneIndex(self.vehicle_id)
        choice = KEEP if self._previous_lane in (self.lane, None) else CHANGE
        self.applied_action = [choice, *np.ravel(self.accelerations)]


@register_observation(TwoLaneAgents, "neighbors", _NEIGHBOR_UNITS)
def read_neighbors(state: TrafficState, agents: TwoLaneAgents) -> list[float]:
    """Return the gap (m) and the relative speed (m/s) of each of the AV's three neighbors.

    These are its follower, then the leader and the follower in the other lane.

    Args:
        state: The running simulation.
        agents: The observing AV.
    """
    vehicle, av_id, speed = state.sumo.vehicle, agents.vehicle_id, state.speeds[-1]
    # Bit 0 of SUMO's mode selects the right lane instead of the left, and bit 1 the leaders.
    adjacent = (vehicle.getNeighbors(av_id, ahead | agents.lane) for ahead in (0b10, 0))
    follower = vehicle.getFollower(av_id, SENSOR_RANGE_M)
    features: list[float] = []
    for name, gap_m in (follower, *(group[0] if group else ("", 0) for group in adjacent)):
        features += (gap_m, vehicle.getSpeed(name) - speed) if name else (SENSOR_RANGE_M, 0.0)
    return features


@register_observation(TwoLaneAgents, "unordered", _FLEET_UNITS)
def read_fleet(state: TrafficState, agents: TwoLaneAgents) -> list[float]:
    """Return the AV's speed, then the features of the other vehicles in a fixed order.

    The features and their units are those of `_FLEET_UNITS`.

    Args:
        state: The running simulation.
        agents: The observing AV.
    """
    return [state.speeds[-1], *chain.from_iterable(_read_other_vehicles(state, agents))]


@register_observation(TwoLaneAgents, "ordered", _FLEET_UNITS)
def read_sorted_fleet(state: TrafficState, agents: TwoLaneAgents) -> list[float]:
    """Return the AV's speed, then the features of the other vehicles by lane and distance.

    The features and their units are those of `_FLEET_UNITS`.

    Args:
        state: The running simulation.
        agents: The observing AV.
    """
    return [state.speeds[-1], *chain.from_iterable(sorted(_read_other_vehicles(state, agents)))]


def _read_other_vehicles(state: TrafficState, agents: TwoLaneAgents) -> Iterator[tuple[float, ...]]:
    lanes = state.query_vehicles(state.sumo.vehicle.getLaneIndex)
    _, ahead_m = agents.road.read_distances_ahead_m(state)
    return zip([lane != agents.lane for lane in lanes], ahead_m, state.speeds, strict=False)


def create_task(
    _: Scenario, params: RingMultilaneParams, workspace: Workspace
) -> TrafficTask[TwoLaneAgents]:
    """Return the task for `params`, with its files in `workspace`.

    An episode begins with a standing queue in each lane.
    """

    def sample_network(rng: Generator) -> ClosedNetwork:
        queues = [(VEHICLE_COUNT // 2, rng.uniform(5, 12)) for _ in range(2)]
        return create_jammed_ring(params.length_m, queues, params.humans_change_lane)

    road = ClosedRoad(workspace.folder, params.horizon_s, sample_network)
    agents = TwoLaneAgents(road, params.decision_s)
    observations = _LOCAL_OBSERVATIONS if params.observation == "local" else (params.observation,)
    return create_closed_road_task(params, workspace, agents, observations)


_LOCAL_FEATURES = list_features(TwoLaneAgents, *_LOCAL_OBSERVATIONS)


@dataclass(frozen=True)
class WaveDamper(Policy):
    """Keeps its lane, and accelerates in proportion to its spare gap and relative speed."""

    card = create_rule_card(
        "wave-damper",
        "Keeps its lane, and damps waves by feedback on its spare gap and relative speed.",
        "ring-multilane",
        _LOCAL_FEATURES,
        _ACTION_SPACE,
        observation="local",
    )

    gap_gain: float = 0.005
    margin_m: float = 0.4
    max_spare_gap_m: float = 10.0
    speed_gain: float = 0.01

    def act(self, query: Query) -> Decision:
        """Return [`KEEP`, acceleration in m/s²] for each row of `query`, with shape (rows, 2)."""
        columns = get_columns(query, _LOCAL_FEATURES)
        error_m = np.minimum(columns["spare_gap_m"], self.max_spare_gap_m) - self.margin_m
        acceleration = self.gap_gain * error_m + self.speed_gain * columns["leader_relative_speed"]
        return Decision(np.insert(clip_action(acceleration, MAX_ACCELERATION), 0, KEEP, axis=1))


_TRAINING_HORIZON_S = 200

_RECIPES = (
    Recipe(
        algo="cmaes",
        decisions=28 * 10 * 1 * _TRAINING_HORIZON_S,
        params={"horizon_s": _TRAINING_HORIZON_S},
        hyper={
            "inputs": ("speed", "leader_relative_speed", "spare_gap_m", "other_leader_gap_m"),
            "input_centre": (3, 0, 0, 0),
            "input_scale": (0.5, 1, 3, 10),
            "output_scale": (1, 1, 0.1),
            "sigma": 1.0,
            "population": 10,
            "episodes": 1,
            "validations": 4,
        },
    ),
)

ring_multilane = Scenario(
    id="ring-multilane",
    description="42 cars on a ring of two lanes. One AV sets its acceleration and its lane.",
    family="ring-multilane",
    observation_range=OBSERVATION_RANGE,
    params=RingMultilaneParams,
    task=create_task,
    # An AV that parks in one lane raises the mean, since the other lane empties and runs fast.
    objective={"mean_speed": 0.25, "slowest_speed": 0.25, **SAFETY_OBJECTIVE},
    baselines=(WaveDamper(),),
    recipes=_RECIPES,
    shipped={"pretrained-ring-multilane": Path(__file__).parent / "pretrained"},
)
