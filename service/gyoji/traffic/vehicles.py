"""Automated vehicles (AVs) as agents, and the terms that apply to them on any road.

Every AV drives behind a fail-safe: the safe speed of its car-following model. SUMO applies it at
each simulation step, so it holds for any action and any `decision_s`, and it covers red lights and
right of way too. The step path uses plain floats, since on small roads numpy costs as much as SUMO.
"""

import math
from collections.abc import Container

import numpy as np
from numpy.typing import ArrayLike

from gyoji.core.arrays import Array
from gyoji.core.spaces import Box
from gyoji.sumo.connection import VehicleDomain
from gyoji.sumo.state import TrafficState
from gyoji.traffic.components import Agents
from gyoji.traffic.terms import register_observation, register_reward

SENSOR_RANGE_M = 250.0
ON_REQUEST_LANE_CHANGE_MODE = 0b11_0000_0000
"""SUMO's mode for changing lane only on request, into a safe gap, without cooperation by others."""

_DEFAULT_LANE_CHANGE_MODE = 0b0110_0101_0101
_DEFAULT_SPEED_MODE = 0b11111
# By default SUMO ranks comfortable braking above the safe speed, and controlled vehicles collide.
_SAFE_SPEED_MODE = 0b11011


def create_acceleration_space(max_acceleration: float) -> Box:
    """Return the action space of one acceleration within ±`max_acceleration` m/s²."""
    return Box(shape=(1,), low=-max_acceleration, high=max_acceleration)


class VehicleAgents(Agents):
    """Vehicles whose acceleration a policy sets. Components measure them once a second.

    Args:
        ids: The name of each agent slot.
        decision_s: How long a command lasts, in seconds.
        max_acceleration: The bound on an action's magnitude, in m/s².
        headway_s: The time gap that human drivers keep.
        type_ids: The SUMO vehicle types of a released and of a controlled AV. With None the type
            never changes, so an AV is never faster than its human driver would be.

    Attributes:
        controlled_ids: The vehicles that follow commands instead of their drivers.
        leader_features: The result of `read_leader` for each active agent.
        accelerations: The result of `measure_acceleration` for each slot.
    """

    def __init__(
        self,
        ids: tuple[str, ...],
        decision_s: float,
        max_acceleration: float,
        headway_s: float,
        type_ids: tuple[str, str] | None = None,
    ) -> None:
        super().__init__(ids, create_acceleration_space(max_acceleration))
        self.decision_s, self._max_acceleration = decision_s, max_acceleration
        self._headway_s, self._type_ids = headway_s, type_ids
        self.controlled_ids: set[str] = set()
        self.leader_features: list[tuple[float, float, float]] = []
        self.accelerations: ArrayLike = 0.0
        self.previous_speeds: dict[str, float] = {}

    def prepare_steps(self, state: TrafficState, max_step_count: int) -> int:
        """Return the steps from `state.step` to the next whole second, up to `max_step_count`."""
        steps_per_second = state.steps_per_second
        return min(max_step_count, steps_per_second - state.step % steps_per_second)

    def explain_missing_agents(self) -> str:
        """Return the reason, as a clause: no AV entered the road."""
        return "no vehicle that a policy drives, such as an AV, entered the road"

    def set_acceleration(
        self, vehicle: VehicleDomain, vehicle_id: str, acceleration: float | None
    ) -> None:
        """Control a vehicle until the next decision.

        Args:
            vehicle: TraCI's vehicle domain.
            vehicle_id: The AV.
            acceleration: In m/s², applied as far as it is safe. None releases it to its driver.
        """
        if acceleration is not None:
            if vehicle_id not in self.controlled_ids:
                self.controlled_ids.add(vehicle_id)
                self._set_modes(vehicle, vehicle_id, is_controlled=True)
            vehicle.setAcceleration(vehicle_id, acceleration, self.decision_s)
        elif vehicle_id in self.controlled_ids:
            self.controlled_ids.remove(vehicle_id)
            vehicle.setSpeed(vehicle_id, -1)
            self._set_modes(vehicle, vehicle_id, is_controlled=False)

    def read_leader(
        self, vehicle: VehicleDomain, vehicle_id: str, speed: float
    ) -> tuple[float, float, float]:
        """Return the features of the observation term `leader` for one vehicle.

        Args:
            vehicle: TraCI's vehicle domain.
            vehicle_id: The id of the AV.
            speed: Its current speed in m/s.

        Returns:
            The speed in m/s, the leader's relative speed in m/s and the spare gap in metres.
        """
        leader = vehicle.getLeader(vehicle_id, SENSOR_RANGE_M)
        desired_gap_m = self._headway_s * speed  # SUMO has subtracted the minimum gap.
        if not leader or not leader[0] or leader[1] > SENSOR_RANGE_M:
            return speed, 0.0, SENSOR_RANGE_M - desired_gap_m
        return speed, vehicle.getSpeed(leader[0]) - speed, leader[1] - desired_gap_m

    def measure_acceleration(self, state: TrafficState, vehicle_id: str, speed: float) -> float:
        """Return a vehicle's mean acceleration over the last decision interval, in m/s².

        The result is clipped to the action space, and is 0 at a vehicle's first call.

        Args:
            state: The simulation state, which provides the duration of the interval.
            vehicle_id: The id of the AV.
            speed: Its current speed in m/s, which is stored for the next call.
        """
        change = speed - self.previous_speeds.get(vehicle_id, speed)
        self.previous_speeds[vehicle_id] = speed
        limit = self._max_acceleration
        return max(-limit, min(limit, change / state.interval_s))

    def _set_modes(self, vehicle: VehicleDomain, vehicle_id: str, *, is_controlled: bool) -> None:
        if self._type_ids:
            vehicle.setType(vehicle_id, self._type_ids[is_controlled])
        vehicle.setSpeedMode(vehicle_id, _SAFE_SPEED_MODE if is_controlled else _DEFAULT_SPEED_MODE)
        vehicle.setLaneChangeMode(
            vehicle_id, ON_REQUEST_LANE_CHANGE_MODE if is_controlled else _DEFAULT_LANE_CHANGE_MODE
        )


class SlotAllocator:
    """Assigns each arriving AV to the lowest free agent slot.

    While no slot is free, an AV waits in `pending_ids` and its human driver model controls it. The
    boolean arrays `active` and `done` have shape (slot_count,).

    Args:
        slot_count: The number of agent slots.
    """

    def __init__(self, slot_count: int) -> None:
        self.slots: dict[str, int] = {}
        self.pending_ids: list[str] = []
        self.active: Array = np.zeros(slot_count, bool)
        self.done: Array = np.zeros(slot_count, bool)

    def update_slots(self, present_ids: Container[str]) -> list[str]:
        """Assign slots to pending AVs, and then free the slots of the AVs that have exited.

        This order keeps a slot inactive for one step between two occupants.

        Args:
            present_ids: The ids of the vehicles that are still present.

        Returns:
            The ids of the AVs whose slots were freed.
        """
        self.done.fill(False)
        while self.pending_ids and not self.active[slot := int(self.active.argmin())]:
            if (vehicle_id := self.pending_ids.pop(0)) in present_ids:
                self.slots[vehicle_id] = slot
                self.active[slot] = True
        exited_ids = [vehicle_id for vehicle_id in self.slots if vehicle_id not in present_ids]
        for vehicle_id in exited_ids:
            slot = self.slots.pop(vehicle_id)
            self.active[slot], self.done[slot] = False, True
        return exited_ids


@register_observation(
    VehicleAgents, "leader", {"speed": "m/s", "leader_relative_speed": "m/s", "spare_gap_m": "m"}
)
def get_leader_features(state: TrafficState, agents: VehicleAgents) -> ArrayLike:
    """Return each active AV's speed, its leader's relative speed and its spare gap.

    The spare gap is the gap beyond the one that a human driver keeps at that speed.

    Args:
        state: Unused; the features were read at the end of the decision interval.
        agents: The AVs.

    Returns:
        Values in m/s, m/s and metres, with shape (active_agent_count, 3).
    """
    return agents.leader_features


@register_reward(VehicleAgents, "speed", unit="m/s")
def compute_mean_speed(state: TrafficState, agents: VehicleAgents) -> float:
    """Return the mean of `state.speeds` in m/s, as a reward that all `agents` share."""
    speeds = state.speeds
    return sum(speeds) / (len(speeds) or 1)


@register_reward(VehicleAgents, "speed_spread", unit="m/s")
def compute_speed_deviation_penalty(state: TrafficState, agents: VehicleAgents) -> float:
    """Return the negated standard deviation of `state.speeds` in m/s, which all `agents` share."""
    mean_square = math.hypot(*state.speeds) ** 2 / (len(state.speeds) or 1)
    return -math.sqrt(max(mean_square - compute_mean_speed(state, agents) ** 2, 0.0))


@register_reward(VehicleAgents, "effort", unit="m/s²")
def compute_effort_penalty(state: TrafficState, agents: VehicleAgents) -> ArrayLike:
    """Return the negated magnitude of each AV's acceleration over the last decision interval.

    Args:
        state: Unused; the accelerations were measured at the end of the interval.
        agents: The AVs.

    Returns:
        Values in m/s², with shape (agent_count,), or a scalar for all agents.
    """
    return -np.abs(agents.accelerations)


@register_reward(VehicleAgents, "fuel", unit="g/s")
def compute_fuel_penalty(state: TrafficState, agents: VehicleAgents) -> float:
    """Return the negated fuel consumption rate of all vehicles, in g/s.

    The rate is the mean over `state.interval_s`, the last decision interval. All `agents` share it.
    """
    return -state.interval_fuel_g / state.interval_s


@register_reward(VehicleAgents, "co2", unit="g/s")
def compute_co2_penalty(state: TrafficState, agents: VehicleAgents) -> float:
    """Return the negated CO₂ emission rate of all vehicles, in g/s.

    The rate is the mean over `state.interval_s`, the last decision interval. All `agents` share it.
    """
    return -state.interval_co2_g / state.interval_s
