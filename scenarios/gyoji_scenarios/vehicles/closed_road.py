"""Closed roads: a fixed fleet of drivers with speed noise, one of which is the AV."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import add, sub
from pathlib import Path
from xml.etree.ElementTree import Element

from numpy.random import Generator

from gyoji.core.arrays import Array, Metrics
from gyoji.core.task import Workspace
from gyoji.sumo.build import element
from gyoji.sumo.state import TrafficState
from gyoji.traffic.components import Component
from gyoji.traffic.task import TrafficTask
from gyoji.traffic.terms import get_reward_names, register_reward
from gyoji.traffic.vehicles import VehicleAgents, compute_mean_speed
from gyoji_scenarios.vehicles.demand import HUMAN_TYPE, IdmParams, create_standing_vehicle
from gyoji_scenarios.vehicles.geometry import RING_EDGES, create_ring_network
from gyoji_scenarios.vehicles.road import RoadModel, RoadParams

STEP_S = 0.1
WARM_UP_S = 30
DRIVERS = IdmParams()
MAX_ACCELERATION = 1.0
SAFETY_OBJECTIVE = {"tailgating_m": -0.2, "close_time_share": -0.035, "collisions": -1.0}
"""The objective weights that turn a gain from tailgating, or with a collision, into a loss.
Without `close_time_share`, the best policy would stay exactly at the tailgating threshold."""

_SHORT_HEADWAY_TYPE = "agile"
"""The vehicle type of an AV whose fail-safe only prevents a collision."""
_SHORT_HEADWAY_CLASS = "custom1"
"""Its vehicle class, by which a road can restrict lane changes to the AV."""
_SPEED_NOISE_STD = 0.2 * 0.1 * math.sqrt(10)
"""The standard deviation in m/s after ten steps of 0.1 s, each with noise of 0.2 m/s²."""


@dataclass(frozen=True, kw_only=True)
class ClosedNetwork:
    """The road network of one episode, and the initial positions of its vehicles."""

    network: Path | Element
    edges: Sequence[str]
    """The edge ids, in driving order."""
    length_m: float
    lane_count: int = 1
    positions: Sequence[tuple[int, int, float]]
    """Each vehicle's edge index, lane index and distance along the lane, in metres."""


def create_jammed_ring(
    length_m: float, queues: Sequence[tuple[int, float]], humans_change_lane: bool = True
) -> ClosedNetwork:
    """Return a ring with one standing queue in each lane.

    Args:
        length_m: The circumference.
        queues: For each lane, the vehicle count and the position of the queue's tail, in metres.
        humans_change_lane: If false, only the AV may change lane.
    """
    positions = []
    for lane, (vehicle_count, tail_m) in enumerate(queues):
        for index in range(vehicle_count):
            distance_m = (tail_m + index * DRIVERS.jam_spacing_m) % length_m
            edge_index, position_m = divmod(distance_m, length_m / 2)
            positions.append((int(edge_index), lane, position_m))
    lane_change_class = None if humans_change_lane else _SHORT_HEADWAY_CLASS
    return ClosedNetwork(
        network=create_ring_network(
            length_m, len(queues), DRIVERS.desired_speed, lane_change_class
        ),
        edges=RING_EDGES,
        length_m=length_m,
        lane_count=len(queues),
        positions=positions,
    )


class ClosedRoad(RoadModel):
    """The traffic model of a closed road, whose network is sampled for each episode.

    Args:
        directory: The directory for the generated files.
        horizon_s: The episode duration, after the warm-up.
        sample_network: Returns an episode's network and initial positions from a random generator.

    Attributes:
        length_m: The current episode's circumference.
        vehicle_ids: The vehicle ids, in their order on the road.
        equilibrium_speed: The speed of uniform flow, in m/s.
        lane_starts_m: The distance around the road at which each lane begins.
    """

    def __init__(
        self,
        directory: Path,
        horizon_s: float,
        sample_network: Callable[[Generator], ClosedNetwork],
    ) -> None:
        super().__init__(directory, DRIVERS, STEP_S, horizon_s, WARM_UP_S)
        self._sample_network = sample_network
        self.length_m = self.equilibrium_speed = 0.0
        self.vehicle_ids: tuple[str, ...] = ()
        self.lane_starts_m: dict[str, float] = {}

    def sample_episode(self, rng: Generator) -> tuple[Path | Element, list[Element]]:
        """Sample a network with `rng`, and return it with the demand elements.

        The routes repeat for enough laps that no vehicle arrives during the episode.
        """
        road = self._sample_network(rng)
        edges, self.length_m = list(road.edges), road.length_m
        self.vehicle_ids = tuple(f"car{index}" for index in range(len(road.positions)))
        spacing_m = road.length_m * road.lane_count / len(road.positions)
        self.equilibrium_speed = DRIVERS.compute_equilibrium_speed(spacing_m)
        self.corridor_lanes = {
            f"lane {lane}": [f"{edge}_{lane}" for edge in edges] for lane in range(road.lane_count)
        }
        max_distance_m = (WARM_UP_S + self.horizon_s) * DRIVERS.desired_speed
        lap_count = math.ceil(max_distance_m / road.length_m) + 1
        av_type = DRIVERS.create_vehicle_type(
            _SHORT_HEADWAY_TYPE,
            vClass=_SHORT_HEADWAY_CLASS,
            carFollowModel="Krauss",
            sigma=0,
            tau=0.3,
            decel=4.5,
        )
        routes = [
            element("route", id=edge, edges=" ".join(edges[n:] + edges[:n]), repeat=lap_count)
            for n, edge in enumerate(edges)
        ]
        vehicles = [
            create_standing_vehicle(name, edges[edge], lane, position_m)
            for name, (edge, lane, position_m) in zip(self.vehicle_ids, road.positions, strict=True)
        ]
        return road.network, [av_type, *routes, *vehicles]

    def read_corridors(self, state: TrafficState) -> dict[str, dict[str, float]]:
        """Return the start of each lane in m, by corridor, and store it in `lane_starts_m`.

        The lane lengths are read from the simulation in `state`.
        """
        corridors = super().read_corridors(state)
        for starts_m in corridors.values():
            self.lane_starts_m |= starts_m
        return corridors

    def read_distances_ahead_m(self, state: TrafficState) -> tuple[float, list[float]]:
        """Return the AV's position around the road, and each other vehicle's distance ahead of it.

        The distances are in the order of `state.vehicle_ids`.
        """
        vehicle = state.sumo.vehicle
        starts_m = map(self.lane_starts_m.__getitem__, state.query_vehicles(vehicle.getLaneID))
        offsets_m = state.query_vehicles(vehicle.getLanePosition)
        *others_m, own_m = map(add, starts_m, offsets_m, strict=True)
        return own_m, [(position_m - own_m) % self.length_m for position_m in others_m]


class ClosedRoadAgents(VehicleAgents):
    """The one AV of a closed road. It is the last of `TrafficState.vehicle_ids`.

    Args:
        road: The traffic model.
        decision_s: The seconds between decisions.
        has_short_headway: Whether the AV may follow more closely than a human driver.
    """

    def __init__(self, road: ClosedRoad, decision_s: float, has_short_headway: bool = True) -> None:
        type_ids = (HUMAN_TYPE, _SHORT_HEADWAY_TYPE) if has_short_headway else None
        super().__init__(("av",), decision_s, MAX_ACCELERATION, DRIVERS.headway_s, type_ids)
        self.road, self.vehicle_id = road, ""

    def start_episode(self, state: TrafficState) -> None:
        """Select the AV with `state.rng`, and order the vehicles from its leader onwards."""
        vehicle_ids = self.road.vehicle_ids
        offset = state.rng.integers(len(vehicle_ids))
        state.fix_vehicle_ids(vehicle_ids[offset:] + vehicle_ids[:offset])
        self.vehicle_id = state.vehicle_ids[-1]

    def apply_action(self, state: TrafficState, action: Array | None) -> None:
        """Set the AV's acceleration.

        Args:
            state: The running simulation.
            action: An array with shape (1, action_size), whose last entry is the acceleration in
                m/s². None selects the human driver model.
        """
        acceleration = None if action is None else action.item(-1)
        self.set_acceleration(state.sumo.vehicle, self.vehicle_id, acceleration)

    def record_steps(self, state: TrafficState, step_count: int) -> None:
        """Read the AV's leader features from `state`, before the speed noise is applied.

        `step_count` is unused.
        """
        features = self.read_leader(state.sumo.vehicle, self.vehicle_id, state.speeds[-1])
        self.leader_features = [features]

    def finish_decision(self, state: TrafficState) -> None:
        """Measure the AV's acceleration in m/s² over the decision interval that ends at `state`."""
        acceleration = self.measure_acceleration(state, self.vehicle_id, self.leader_features[0][0])
        self.applied_action = self.accelerations = acceleration

    def get_marked_vehicles(self) -> dict[str, str]:
        """Return the AV's id with the kind `av`, which highlights it in a scene."""
        return {self.vehicle_id: "av"}


@register_reward(ClosedRoadAgents, "uniform_flow_share", unit="ratio")
def compute_equilibrium_ratio(state: TrafficState, agents: ClosedRoadAgents) -> float:
    """Return the ratio of the mean speed to the speed of uniform flow.

    Args:
        state: Provides the vehicles' speeds.
        agents: Provides the road and its equilibrium speed.
    """
    return compute_mean_speed(state, agents) / agents.road.equilibrium_speed


@register_reward(ClosedRoadAgents, "tailgating", unit="m")
def compute_tailgating_penalty(state: TrafficState, agents: ClosedRoadAgents) -> float:
    """Return the AV's spare gap in m if it is negative, and otherwise 0.

    Args:
        state: Unused.
        agents: Provides the AV's leader features.
    """
    return min(agents.leader_features[0][2], 0.0)


class ClosedRoadParams(RoadParams):
    """The parameters shared by the closed roads with one AV."""

    REWARD_TERMS = get_reward_names(ClosedRoadAgents)


def sample_speed_noise(rng: Generator, vehicle_count: int) -> Iterator[list[float]]:
    """Yield each second's speed changes in m/s for `vehicle_count` vehicles, sampled with `rng`."""
    while True:  # In blocks, since one numpy call costs as much as applying the noise.
        yield from rng.normal(0, _SPEED_NOISE_STD, (64, vehicle_count)).tolist()


class SpeedNoise(Component):
    """Perturbs, once a second, the speed of every vehicle that `agents` do not control."""

    def __init__(self, agents: ClosedRoadAgents) -> None:
        self._controlled_ids = agents.controlled_ids
        self._noise: Iterator[list[float]] = iter(())

    def start_episode(self, state: TrafficState) -> None:
        """Create the episode's noise generator from `state.rng`, for the vehicles in `state`."""
        self._noise = sample_speed_noise(state.rng, len(state.vehicle_ids))

    def record_steps(self, state: TrafficState, step_count: int) -> None:
        """Add noise to the vehicles' speeds in SUMO if `state` is at a whole second.

        The cached `state.speeds` keep their values from before the noise. `step_count` is unused.
        """
        if state.step % state.steps_per_second == 0:
            noisy_speeds = map(add, state.speeds, next(self._noise), strict=True)
            speeds = [speed if speed > 0 else 0.0 for speed in noisy_speeds]
            if self._controlled_ids:
                speeds.pop()  # The AV is last.
            list(map(state.sumo.vehicle.setPreviousSpeed, state.vehicle_ids, speeds, strict=False))


class FlowMetrics(Component):
    """Computes the speed and tailgating metrics over the second half of the horizon.

    The first half is excluded so that the AV in `agents` has time to dissolve the initial jam.
    """

    def __init__(self, agents: ClosedRoadAgents) -> None:
        self._agents = agents
        self._step_count = self._tailgating_step_count = 0
        self._speed_sum = self._spare_gap_sum_m = 0.0
        self._initial_odometers_m: list[float] = []

    def record_steps(self, state: TrafficState, step_count: int) -> None:
        """Accumulate the speeds and the AV's gap in `state`, weighted by `step_count`."""
        if state.progress <= 0.5:
            return
        speeds, spare_gap_m = state.speeds, self._agents.leader_features[0][2]
        if not self._step_count:
            odometers_m = state.query_vehicles(state.sumo.vehicle.getDistance)
            self._initial_odometers_m = [
                odometer_m - speed * step_count * STEP_S
                for odometer_m, speed in zip(odometers_m, speeds, strict=True)
            ]
        self._step_count += step_count
        self._speed_sum += step_count * sum(speeds)
        self._spare_gap_sum_m += step_count * spare_gap_m
        self._tailgating_step_count += step_count * (spare_gap_m < 0)

    def update_metrics(self, state: TrafficState, metrics: Metrics) -> None:
        """Add the speed and tailgating metrics to `metrics` when the episode in `state` ends."""
        step_count, equilibrium_speed = self._step_count, self._agents.road.equilibrium_speed
        mean_speed = self._speed_sum / step_count / len(state.vehicle_ids)
        odometers_m = state.query_vehicles(state.sumo.vehicle.getDistance)
        min_distance_m = min(map(sub, odometers_m, self._initial_odometers_m, strict=True))
        metrics.update(
            mean_speed=mean_speed,
            slowest_speed=min_distance_m / (step_count * STEP_S),
            uniform_flow_speed=equilibrium_speed,
            uniform_flow_share=mean_speed / equilibrium_speed,
            tailgating_m=max(0.0, -self._spare_gap_sum_m / step_count),
            close_time_share=self._tailgating_step_count / step_count,
        )


def create_closed_road_task[A: ClosedRoadAgents](
    params: ClosedRoadParams, workspace: Workspace, agents: A, observations: Sequence[str]
) -> TrafficTask[A]:
    """Return a closed-road task with flow metrics and speed noise.

    Args:
        params: The scenario's parameters.
        workspace: The task's workspace.
        agents: The AV, which also provides the road.
        observations: The names of the observation terms.
    """
    components = FlowMetrics(agents), SpeedNoise(agents)
    return TrafficTask(params, workspace, agents.road, agents, observations, components)
