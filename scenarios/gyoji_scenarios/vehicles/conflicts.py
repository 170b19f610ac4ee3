"""The observation features of the merge or crossing at the end of an AV's lane."""

import math
from collections.abc import Container, Sequence

from gyoji.sumo.connection import LaneDomain
from gyoji.sumo.state import TrafficState
from gyoji.traffic.vehicles import SENSOR_RANGE_M

CONFLICT_UNITS = {
    "distance_m": "m",
    "holding_acceleration": "m/s²",
    "cars_ahead": "vehicles",
    "cars_behind": "vehicles",
    "gives_way": "boolean",
    "rival_cars": "vehicles",
    "rival_head_m": "m",
    "rival_head_speed": "m/s",
    "rival_tail_lag_m": "m",
}
"""The `rival_` features describe the foe lane, the other one that ends at the conflict. Its platoon
ends before its first AV that is further back than the observer, since that AV can hold the rest."""

HOLDING_DECELERATION = 2.0
MAX_OVERRUN_M = 5.0
"""An AV that has passed its holding point by more than this no longer stops for it."""

_UNCONSTRAINED_ACCELERATION = 10.0
"""The `holding_acceleration` of an AV that is far from its holding point, or past it."""
_NO_FOE = (0, SENSOR_RANGE_M, 0, -SENSOR_RANGE_M)
_NO_CONFLICT = (SENSOR_RANGE_M, _UNCONSTRAINED_ACCELERATION, 0, 0, 0, *_NO_FOE)


class ConflictObserver:
    """Computes the features of `CONFLICT_UNITS`.

    Args:
        conflicts: Pairs of lanes that end at the same merge or crossing.
        hold_m: The distance before such a lane's end at which an AV would wait.
        av_ids: A live collection of the vehicles that are agents.
    """

    def __init__(
        self, conflicts: Sequence[tuple[str, str]], hold_m: float, av_ids: Container[str]
    ) -> None:
        self._hold_m, self._av_ids = hold_m, av_ids
        self._foe_lanes = {lane: foe for pair in conflicts for lane, foe in (pair, pair[::-1])}
        self._lengths_m: dict[str, float] = {}
        self._must_yield: dict[str, bool] = {}

    def read_lanes(self, lane: LaneDomain) -> None:
        """Cache each conflicting lane's length and priority, read from the TraCI domain `lane`."""
        for lane_id in self._foe_lanes:
            self._lengths_m[lane_id] = lane.getLength(lane_id)
            self._must_yield[lane_id] = any(link[5] == "m" for link in lane.getLinks(lane_id))

    def read_features(self, state: TrafficState, av_id: str, speed: float) -> tuple[float, ...]:
        """Return one AV's features, in the order and the units of `CONFLICT_UNITS`.

        Inside a junction, and after the last one, the features describe the absence of a conflict.

        Args:
            state: The running simulation.
            av_id: The AV's vehicle id.
            speed: The AV's speed, in m/s.
        """
        vehicle = state.sumo.vehicle
        lane_id = vehicle.getLaneID(av_id)
        if lane_id not in self._foe_lanes:
            return _NO_CONFLICT
        lane_vehicles = state.query_object(state.sumo.lane.getLastStepVehicleIDs, lane_id)
        distance_m = self._lengths_m[lane_id] - vehicle.getLanePosition(av_id)
        behind_count = lane_vehicles.index(av_id)
        return (
            distance_m,
            _compute_holding_acceleration(distance_m - self._hold_m, speed),
            len(lane_vehicles) - behind_count - 1,
            behind_count,
            self._must_yield[lane_id],
            *self._read_foe_features(state, self._foe_lanes[lane_id], distance_m),
        )

    def _read_foe_features(
        self, state: TrafficState, lane_id: str, distance_m: float
    ) -> tuple[float, ...]:
        foe_ids = state.query_object(state.sumo.lane.getLastStepVehicleIDs, lane_id)
        if not foe_ids:
            return _NO_FOE
        vehicle, length_m = state.sumo.vehicle, self._lengths_m[lane_id]
        get_position_m, abreast_m, tail_id = vehicle.getLanePosition, length_m - distance_m, None
        for foe_id in reversed(foe_ids):
            if foe_id in self._av_ids and get_position_m(foe_id) < abreast_m:
                break
            tail_id = foe_id
        lag_m = abreast_m - get_position_m(tail_id) if tail_id else -SENSOR_RANGE_M
        head_id = foe_ids[-1]
        return len(foe_ids), length_m - get_position_m(head_id), vehicle.getSpeed(head_id), lag_m


def _compute_holding_acceleration(distance_m: float, speed: float) -> float:
    """Return the highest acceleration in m/s² that still allows a stop within `distance_m`.

    The acceleration is applied for one second, starting from `speed` in m/s.
    """
    if distance_m < -MAX_OVERRUN_M:
        return _UNCONSTRAINED_ACCELERATION
    braking = HOLDING_DECELERATION
    safe_speed = math.sqrt(braking * (braking + 2 * max(distance_m, 0))) - braking
    return min(safe_speed - speed, _UNCONSTRAINED_ACCELERATION)
