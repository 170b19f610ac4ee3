"""Queries for the vehicles and signals that block a vehicle."""

from gyoji.sumo.connection import Neighbor, SumoConnection

# SUMO's lane change flags: the direction, required by the route, and blocked by a vehicle.
_LEFT, _RIGHT, _STRATEGIC, _BLOCKED = 1 << 1, 1 << 2, 1 << 3, 0b1111 << 9
# The bits of the `mode` of `getNeighbors`.
_ON_RIGHT, _AHEAD, _BLOCKING_ONLY = 1, 2, 4
_AT_LANE_END_M = 3.0
_AT_STOP_LINE_M = 15.0
_NO_CONFLICT_M = -1000.0
"""`getJunctionFoes` gives a distance below this for paths that do not meet."""


def find_leader(sumo: SumoConnection, vehicle_id: str, range_m: float) -> Neighbor | None:
    """Return the id of a vehicle's leader and the gap in metres, or None if none is in range.

    Args:
        sumo: The simulation connection.
        vehicle_id: The following vehicle. Its leader is ahead of it or crosses its path.
        range_m: The maximum gap.
    """
    leader = sumo.vehicle.getLeader(vehicle_id, range_m)
    return leader if leader and leader[0] and leader[1] <= range_m else None


def find_lane_change_blockers(sumo: SumoConnection, vehicle_id: str) -> list[str]:
    """Return the ids of the vehicles that block a lane change required by a vehicle's route.

    Args:
        sumo: The simulation connection.
        vehicle_id: The vehicle that must change lanes.
    """
    for direction, flag, side in (1, _LEFT, 0), (-1, _RIGHT, _ON_RIGHT):
        state = sumo.vehicle.getLaneChangeState(vehicle_id, direction)[0]
        if state & flag and state & _STRATEGIC and state & _BLOCKED:
            return _find_close_neighbors(sumo, vehicle_id, side | _AHEAD, side)
    return []


def find_adjacent_leaders(sumo: SumoConnection, vehicle_id: str) -> list[str]:
    """Return the ids of the leaders on adjacent lanes that are close enough to block a vehicle.

    Args:
        sumo: The simulation connection.
        vehicle_id: The vehicle whose neighbors are queried.
    """
    return _find_close_neighbors(sumo, vehicle_id, _AHEAD, _AHEAD | _ON_RIGHT)


def find_priority_foes(sumo: SumoConnection, vehicle_id: str) -> list[str]:
    """Return the ids of the foes that obstruct a vehicle's path, or else of those with priority.

    The result is empty unless the vehicle is in a junction or at its entry.

    Args:
        sumo: The simulation connection.
        vehicle_id: The vehicle whose foes are queried.
    """
    vehicle = sumo.vehicle
    lane_id = vehicle.getLaneID(vehicle_id)
    remaining_m = sumo.lane.getLength(lane_id) - vehicle.getLanePosition(vehicle_id)
    if remaining_m > _AT_LANE_END_M and not lane_id.startswith(":"):
        return []
    obstructing, prioritized = [], []
    for foe in vehicle.getJunctionFoes(vehicle_id, remaining_m + _AT_LANE_END_M):
        foe_id, own_distance_m, foe_distance_m, *_, must_yield, _ = foe
        # The distances are to the point at which the two paths meet.
        if own_distance_m >= 0 and foe_distance_m > _NO_CONFLICT_M:
            if foe_distance_m < 0:
                obstructing.append(foe_id)
            elif must_yield:
                prioritized.append(foe_id)
    return obstructing or prioritized


def is_at_red_light(sumo: SumoConnection, vehicle_id: str) -> bool:
    """Return whether a red or yellow signal is at most 15 m ahead of a vehicle.

    Args:
        sumo: The simulation connection.
        vehicle_id: The vehicle whose upcoming signals are queried.
    """
    signals = sumo.vehicle.getNextTLS(vehicle_id)
    return any(gap_m <= _AT_STOP_LINE_M and state in "ruyY" for _, _, gap_m, state in signals)


def get_junction(sumo: SumoConnection, lane_id: str) -> str:
    """Return the id of the junction that a lane leads to, or that contains an internal lane.

    Args:
        sumo: The simulation connection.
        lane_id: The id of the lane.
    """
    return sumo.edge.getToJunction(sumo.lane.getEdgeID(lane_id))


def _find_close_neighbors(sumo: SumoConnection, vehicle_id: str, *modes: int) -> list[str]:
    neighbors = (sumo.vehicle.getNeighbors(vehicle_id, mode | _BLOCKING_ONLY) for mode in modes)
    return [neighbor_id for group in neighbors for neighbor_id, _ in group]
