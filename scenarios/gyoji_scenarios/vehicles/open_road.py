"""Open roads: vehicles enter and leave, and every AV among them is an agent."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from xml.etree.ElementTree import Element

import numpy as np
from numpy.random import Generator
from pydantic import Field

from gyoji.core.arrays import Array, Metrics
from gyoji.core.task import Workspace
from gyoji.sumo.state import TrafficState
from gyoji.traffic.task import TrafficTask
from gyoji.traffic.terms import (
    Term,
    get_reward_names,
    list_features,
    register_observation,
    register_reward,
)
from gyoji.traffic.vehicles import SlotAllocator, VehicleAgents
from gyoji_scenarios.vehicles.conflicts import CONFLICT_UNITS, ConflictObserver
from gyoji_scenarios.vehicles.demand import Flow, IdmParams
from gyoji_scenarios.vehicles.road import DELAY_METRICS, Horizon, RoadModel, RoadParams

STEP_S = 0.5
WARM_UP_S = 100
MAX_ACCELERATION = 3.5

_SPEED_SAMPLE_STEPS = round(5 / STEP_S)
_OBSERVATIONS = ("leader", "conflict")

Inflow = Annotated[float, Field(ge=0, le=7200, description="The inflow, in vehicles per hour.")]
AvShare = Annotated[float, Field(ge=0, le=1, description="The share of vehicles that are AVs.")]


@dataclass(frozen=True, kw_only=True)
class OpenNetwork:
    """A network, its drivers and its flows."""

    path: Path
    drivers: IdmParams
    flows: Sequence[Flow]
    conflicts: Sequence[tuple[str, str]]
    """Pairs of lanes that end at the same merge or crossing."""
    hold_m: float
    """The distance before such a lane's end at which an AV would wait."""
    corridors: Mapping[str, Sequence[str]]
    """The lanes of each road that a plot shows, in driving order."""


class OpenRoad(RoadModel):
    """The traffic model of an open road.

    Args:
        directory: The directory for the generated files.
        horizon_s: The episode duration, after the warm-up.
        network: The network, its drivers and its flows.
    """

    def __init__(self, directory: Path, horizon_s: float, network: OpenNetwork) -> None:
        super().__init__(directory, network.drivers, STEP_S, horizon_s, WARM_UP_S)
        self.network, self.corridor_lanes = network, network.corridors
        self.flows = {str(n): flow for n, flow in enumerate(network.flows) if flow.inflow_vph}

    def sample_episode(self, rng: Generator) -> tuple[Path, list[Element]]:
        """Return the network, and flows whose phases are sampled with `rng`."""
        end_s = WARM_UP_S + self.horizon_s
        flows = [
            flow.create_element(name, rng.random(), end_s) for name, flow in self.flows.items()
        ]
        return self.network.path, flows


class OpenRoadAgents(VehicleAgents):
    """The AVs of an open road. An action can only slow an AV relative to the human driver model.

    Args:
        road: The traffic model.
        decision_s: The seconds between decisions.

    Attributes:
        exit_count: The number of vehicles that left the road during the last decision interval.
    """

    def __init__(self, road: OpenRoad, decision_s: float) -> None:
        spacing_m, flows = road.drivers.jam_spacing_m, road.network.flows
        slot_count = max(1, sum(flow.count_max_avs(spacing_m) for flow in flows))
        ids = tuple(f"av{slot}" for slot in range(slot_count))
        super().__init__(ids, decision_s, MAX_ACCELERATION, road.drivers.headway_s)
        self._road, self._allocator = road, SlotAllocator(slot_count)
        self.slots = self._allocator.slots
        self.active, self.done = self._allocator.active, self._allocator.done
        self.applied_action = self._applied = np.zeros((slot_count, 1), np.float32)
        self.accelerations = self._applied[:, 0]
        self.conflict_observer = ConflictObserver(
            road.network.conflicts, road.network.hold_m, self.slots
        )
        self.exit_count = self._speed_count = 0
        self._speed_sum = 0.0
        self._av_phases: dict[str, float] = {}
        self._present_ids: set[str] = set()
        self._scored_exits: Counter[str] = Counter()

    def start_episode(self, state: TrafficState) -> None:
        """Select each flow's AVs with `state.rng`, and read the conflicting lanes from `state`."""
        self._av_phases = {flow_id: state.rng.random() for flow_id in self._road.flows}
        self.conflict_observer.read_lanes(state.sumo.lane)

    def apply_action(self, state: TrafficState, action: Array | None) -> None:
        """Set the acceleration of each AV.

        An acceleration at or above the human drivers' maximum releases the AV to the human driver
        model, because a controlled vehicle does not open gaps for merging vehicles.

        Args:
            state: The running simulation.
            action: The accelerations in m/s², with shape (slot_count, 1). None releases every AV.
        """
        vehicle, threshold = state.sumo.vehicle, self._road.drivers.acceleration
        accelerations = None if action is None else action.ravel().tolist()
        for vehicle_id, slot in self.slots.items():
            if accelerations and accelerations[slot] < threshold:
                self.set_acceleration(vehicle, vehicle_id, accelerations[slot])
            else:
                self.set_acceleration(vehicle, vehicle_id, None)
        self.exit_count = 0

    def record_steps(self, state: TrafficState, step_count: int) -> None:
        """Record the vehicles that entered or left the road, and sample the speeds every 5 s.

        Args:
            state: The simulation after the steps.
            step_count: Unused.
        """
        previous_ids, self._present_ids = self._present_ids, set(state.vehicle_ids)
        is_scored = state.step > state.first_step
        for vehicle_id in sorted(self._present_ids ^ previous_ids):
            flow_id, _, index = vehicle_id.partition(".")
            if vehicle_id in previous_ids:
                self.exit_count += 1
                self._scored_exits[flow_id] += is_scored
            elif self._road.flows[flow_id].is_av(int(index), self._av_phases[flow_id]):
                self._allocator.pending_ids.append(vehicle_id)
        if is_scored and not state.step % _SPEED_SAMPLE_STEPS:
            self._speed_sum += sum(state.speeds)
            self._speed_count += len(state.speeds)

    def finish_decision(self, state: TrafficState) -> None:
        """Update the slots, and read each AV's leader features and acceleration from `state`."""
        for vehicle_id in self._allocator.update_slots(self._present_ids):
            self.controlled_ids.discard(vehicle_id)
            self.previous_speeds.pop(vehicle_id, None)
        vehicle, applied = state.sumo.vehicle, self._applied
        applied.fill(0)
        self.occupied_slots, self.leader_features = list(self.slots.values()), []
        for vehicle_id, slot in self.slots.items():
            speed = vehicle.getSpeed(vehicle_id)
            self.leader_features.append(self.read_leader(vehicle, vehicle_id, speed))
            applied[slot, 0] = self.measure_acceleration(state, vehicle_id, speed)

    def update_metrics(self, state: TrafficState, metrics: Metrics) -> None:
        """Add `outflow_vph`, `mean_speed` (m/s) and `least_served_share` to `metrics`.

        They cover the time from the end of the warm-up to `state.time_s`.
        """
        per_hour = 3600 / (state.time_s - WARM_UP_S)  # The horizon, rounded up to whole steps.
        exits, flows = self._scored_exits, self._road.flows
        served_shares = (exits[name] * per_hour / flow.inflow_vph for name, flow in flows.items())
        metrics.update(
            outflow_vph=exits.total() * per_hour,
            mean_speed=self._speed_sum / max(self._speed_count, 1),
            least_served_share=min(served_shares, default=1.0),
        )

    def get_marked_vehicles(self) -> dict[str, str]:
        """Return the id of each AV that has a slot, with the kind `av` for a scene."""
        return dict.fromkeys(self.slots, "av")


@register_observation(OpenRoadAgents, "conflict", CONFLICT_UNITS)
def read_conflicts(state: TrafficState, agents: OpenRoadAgents) -> list[tuple[float, ...]]:
    """Return, for each active AV, the features of its next merge or crossing.

    The features and their units are those of `CONFLICT_UNITS`.

    Args:
        state: The running simulation.
        agents: The observing AVs.
    """
    read_features = agents.conflict_observer.read_features
    return [
        read_features(state, vehicle_id, features[0])
        for vehicle_id, features in zip(agents.slots, agents.leader_features, strict=True)
    ]


@register_reward(OpenRoadAgents, "outflow", unit="vehicles/s")
def compute_outflow(state: TrafficState, agents: OpenRoadAgents) -> float:
    """Return the outflow during the last decision interval, in vehicles per second.

    Args:
        state: Provides the duration of the interval.
        agents: Provides the number of vehicles that left the road.
    """
    return agents.exit_count / state.interval_s


@register_reward(OpenRoadAgents, "collisions", unit="collisions/s")
class CollisionPenalty(Term[OpenRoadAgents]):
    """A reward term: the negated collision rate since the previous decision."""

    def __init__(self, agents: OpenRoadAgents) -> None:
        super().__init__(agents)
        self._total = 0

    def __call__(self, state: TrafficState, agents: OpenRoadAgents) -> float:
        """Return the negated collisions per second, read from `state`. `agents` is unused."""
        previous_total = self._total
        self._total = int(state.sumo.simulation.getParameter("", "stats.safety.collisions"))
        return (previous_total - self._total) / state.interval_s


FEATURES = list_features(OpenRoadAgents, *_OBSERVATIONS)


class OpenRoadParams(RoadParams):
    """The parameters shared by the open roads, which vehicles enter and leave."""

    REWARD_TERMS = get_reward_names(OpenRoadAgents)

    av_share: AvShare = 0.1
    horizon_s: Horizon = 1000.0
    reward: str | dict[str, float] = Field({"outflow": 1.0, "collisions": 5.0})


def create_open_road_task(
    params: OpenRoadParams, workspace: Workspace, network: OpenNetwork
) -> TrafficTask[OpenRoadAgents]:
    """Return an open-road task in which every AV is an agent.

    Args:
        params: The scenario's parameters.
        workspace: Receives the generated SUMO files.
        network: The network, its drivers and its flows.
    """
    road = OpenRoad(workspace.folder, params.horizon_s, network)
    agents = OpenRoadAgents(road, params.decision_s)
    return TrafficTask(params, workspace, road, agents, _OBSERVATIONS, [DELAY_METRICS])
