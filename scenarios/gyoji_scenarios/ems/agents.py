"""The AV that stops its queue, so that an ambulance (EMS vehicle) can leave the slow lane."""

from gyoji.core.arrays import Array, Metrics
from gyoji.sumo.state import TrafficState
from gyoji.traffic.terms import register_observation, register_reward
from gyoji.traffic.vehicles import ON_REQUEST_LANE_CHANGE_MODE, SENSOR_RANGE_M, VehicleAgents
from gyoji_scenarios.ems.road import (
    APPROACH_M,
    AV,
    CYCLE_S,
    DRIVERS,
    EMS,
    GREEN_S,
    LEFT,
    STEP_S,
    WARM_UP_S,
    EmsRoad,
)
from gyoji_scenarios.vehicles.demand import CAR_LENGTH_M

MAX_ACCELERATION = 3.0

_EMS_UNITS = {
    "distance_m": "m",
    "ems_stuck": "boolean",
    "ems_ahead_m": "m",
    "ems_behind_m": "m",
    "ems_relative_speed": "m/s",
}
_NO_EMS = (0.0, SENSOR_RANGE_M, 0.0, 0.0)


class EmsAgents(VehicleAgents):
    """The single AV of `ems`, which is controlled until it passes the stop line.

    The EMS vehicle moves left at the first safe gap, and obeys the signal. The episode always
    runs to its horizon, so that the other vehicles' delay is comparable.

    Args:
        road: The traffic model.
        decision_s: The seconds between decisions.
        receives_signal: Whether the AV observes the signal's state.

    Attributes:
        ems_distance_m: The EMS vehicle's distance to the stop line, while it is approaching.
    """

    def __init__(self, road: EmsRoad, decision_s: float, receives_signal: bool) -> None:
        super().__init__(("av",), decision_s, MAX_ACCELERATION, DRIVERS.headway_s)
        self.road, self.receives_signal = road, receives_signal
        self.is_av_approaching = self.is_ems_approaching = True
        self.ems_distance_m = self._ems_travel_s = 0.0

    def apply_action(self, state: TrafficState, action: Array | None) -> None:
        """Set the AV's acceleration, unless it has passed the stop line.

        Args:
            state: The running simulation.
            action: The acceleration in m/s², with shape (1, 1). None selects the human driver
                model.
        """
        if self.is_av_approaching:
            acceleration = None if action is None else action.item(-1)
            self.set_acceleration(state.sumo.vehicle, AV, acceleration)

    def prepare_steps(self, state: TrafficState, max_step_count: int) -> int:
        """Return the number of steps to simulate next, at most `max_step_count`.

        The result is 1 while `state.step` is 0, because the first step inserts the vehicles.
        """
        return super().prepare_steps(state, max_step_count) if state.step else 1

    def record_steps(self, state: TrafficState, step_count: int) -> None:
        """Update the EMS travel time, and detect when either vehicle passes the stop line.

        Args:
            state: The simulation after the steps.
            step_count: The number of steps simulated. It is too small for a vehicle to traverse the
                whole exit edge.
        """
        vehicle = state.sumo.vehicle
        if state.step == 1:
            vehicle.setLaneChangeMode(EMS, ON_REQUEST_LANE_CHANGE_MODE)
            vehicle.changeLane(EMS, LEFT, WARM_UP_S + self.road.horizon_s)
            return
        if self.is_ems_approaching:
            self.is_ems_approaching = vehicle.getRoadID(EMS) == "approach"
            position_m, distance_m = vehicle.getLanePosition(EMS), self.ems_distance_m
            fraction = 1.0 if self.is_ems_approaching else distance_m / (distance_m + position_m)
            self._ems_travel_s += fraction * step_count * STEP_S * (state.progress > 0)
            self.ems_distance_m = APPROACH_M - position_m
        if self.is_av_approaching and vehicle.getRoadID(AV) != "approach":
            self.is_av_approaching = False
            self.set_acceleration(vehicle, AV, None)

    def finish_decision(self, state: TrafficState) -> None:
        """Read the AV's leader features and measured acceleration from `state`."""
        features, acceleration = (0.0, 0.0, SENSOR_RANGE_M), 0.0
        if self.is_av_approaching:
            vehicle = state.sumo.vehicle
            features = self.read_leader(vehicle, AV, vehicle.getSpeed(AV))
            acceleration = self.measure_acceleration(state, AV, features[0])
        self.leader_features = [features]
        self.applied_action = self.accelerations = acceleration

    def update_metrics(self, state: TrafficState, metrics: Metrics) -> None:
        """Add `ems_travel_s` and `av_places_behind` to `metrics` when the episode in `state` ends.

        The travel time equals the horizon if the EMS vehicle never passed the stop line.
        """
        conditions = self.road.conditions
        metrics["ems_travel_s"] = self._ems_travel_s
        metrics["av_places_behind"] = conditions.av_position - conditions.ems_position

    def get_marked_vehicles(self) -> dict[str, str]:
        """Return the ids of the AV and the EMS vehicle, mapped to their kinds in a scene."""
        return {AV: "av", EMS: "ems"}


@register_observation(EmsAgents, "ems", _EMS_UNITS)
def read_ems_vehicle(state: TrafficState, agents: EmsAgents) -> tuple[float, ...]:
    """Return the AV's distance to the stop line, and the features of a blocked EMS vehicle.

    Args:
        state: The running simulation.
        agents: The observing AV.

    Returns:
        The features of `_EMS_UNITS`, in that order and in those units.
    """
    if not agents.is_av_approaching:
        return 0.0, *_NO_EMS
    vehicle = state.sumo.vehicle
    distance_m = APPROACH_M - vehicle.getLanePosition(AV)
    if not agents.is_ems_approaching or vehicle.getLaneIndex(EMS) == LEFT:
        return distance_m, *_NO_EMS
    gap_m = distance_m - agents.ems_distance_m - CAR_LENGTH_M
    relative_speed = vehicle.getSpeed(EMS) - agents.leader_features[0][0]
    return distance_m, 1.0, max(gap_m, 0.0), max(-gap_m, 0.0), relative_speed


@register_observation(EmsAgents, "signal", {"green": "boolean", "time_to_change_s": "s"})
def read_signal(state: TrafficState, agents: EmsAgents) -> tuple[float, float]:
    """Return whether the signal is green, and the seconds until the green ends or begins.

    Args:
        state: Provides the simulation time.
        agents: The observing AV. If it does not receive the signal, both values are 0.
    """
    if not agents.receives_signal:
        return 0.0, 0.0
    point_s = (agents.road.conditions.cycle_point_s + state.time_s) % CYCLE_S
    return (1.0, GREEN_S - point_s) if point_s < GREEN_S else (0.0, CYCLE_S - point_s)


@register_reward(EmsAgents, "ems_waiting", unit="boolean")
def compute_ems_waiting_penalty(state: TrafficState, agents: EmsAgents) -> float:
    """Return -1 until the EMS vehicle has passed the stop line, and 0 afterwards.

    Args:
        state: Unused.
        agents: Tracks the EMS vehicle.
    """
    return -float(agents.is_ems_approaching)
