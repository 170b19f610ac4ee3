"""The maps and scenes that show zones and their agents. Coordinates are in meters."""

import math
from collections.abc import Sequence

import numpy as np

from gyoji.core.arrays import Array
from gyoji.core.scene import Lane, Map, Point, Scene, Vehicle, Zone
from gyoji_scenarios.zones.maps import UNLIMITED, ZONE_SPACING_M, Instance
from gyoji_scenarios.zones.model import Traffic

_SQUARE = 0.42 * ZONE_SPACING_M * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
_STREET_HALF_WIDTH_M = 3.0
_AGENT_LENGTH_M = 3.0
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


def build_zone_outlines(instance: Instance) -> list[Zone]:
    """Return the zones of `instance`: a square around a center, or a strip along a street."""
    graph = instance.graph
    return [
        Zone(
            id=name,
            shape=_to_points(path + _SQUARE if len(path) == 1 else _build_street_outline(path)),
            capacity=None if capacity == UNLIMITED else int(capacity),
        )
        for name, path, capacity in zip(graph.names, graph.paths, instance.capacity, strict=True)
    ]


def get_zone_loads(traffic: Traffic) -> dict[str, int]:
    """Return the load of each non-empty zone by id. `traffic` must have one instance."""
    names, loads = traffic.instances[0].graph.names, traffic.loads
    return {names[zone]: int(loads[zone]) for zone in np.flatnonzero(loads).tolist()}


def build_map(instance: Instance) -> Map:
    """Return the zones of `instance`, with one line for each linked pair."""
    graph = instance.graph
    pairs = {
        frozenset((start, end)): (start, end)
        for start, ends in enumerate(graph.neighbors.tolist())
        for end in ends
        if end != start
    }
    lanes = [
        Lane(
            id=f"{graph.names[start]} to {graph.names[end]}",
            shape=_to_points(np.array([graph.paths[start][-1], graph.paths[end][0]])),
            width=1.0,
        )
        for start, end in pairs.values()
    ]
    return Map(lanes=lanes, zones=build_zone_outlines(instance))


def build_scene(
    traffic: Traffic, agent_ids: Sequence[str], start_steps: Array, end_steps: Array
) -> Scene:
    """Return a scene with one vehicle per agent, whose speed is its mean over the last step.

    An agent moves along a street at constant speed. In any other zone it is stationary until the
    last step of the crossing.

    Args:
        traffic: The state of one instance.
        agent_ids: The vehicle id of each agent.
        start_steps: The step at which each agent's latest crossing started, with shape (agents,).
        end_steps: The step at which that crossing ends, with shape (agents,).
    """
    graph, step_s = traffic.instances[0].graph, traffic.instances[0].params.decision_s
    step, vehicles = traffic.step_count, []
    for agent, (agent_id, zone) in enumerate(zip(agent_ids, traffic.zone, strict=True)):
        path, previous_path = graph.paths[zone], graph.paths[traffic.previous_zone[agent]]
        is_crossing = end_steps[agent] > step
        if len(path) > 1:
            step_count = max(end_steps[agent] - start_steps[agent], 1)
            fraction = (step - start_steps[agent]) / step_count if is_crossing else 0.0
            x, y = _interpolate_position(path, fraction)
            east, north = path[-1] - path[0]
            moved_m = _measure_distances(path if is_crossing else previous_path)[-1] / step_count
        else:
            x, y = _compute_zone_position(path[0], agent, len(agent_ids))
            east, north = path[0] - previous_path[0]
            moved_m = 0.0 if is_crossing else math.hypot(east, north)
        vehicle = Vehicle(
            id=agent_id,
            kind="arrived" if traffic.arrived[agent] else "av",
            x=x,
            y=y,
            angle=math.degrees(math.atan2(east, north)) % 360,
            speed=float(moved_m / step_s) if step > 0 and not traffic.arrived[agent] else 0.0,
            lane=graph.names[zone],
            length=_AGENT_LENGTH_M,
        )
        vehicles.append(vehicle)
    return Scene(time=step * step_s, vehicles=vehicles, zone_loads=get_zone_loads(traffic))


def _measure_distances(path: Array) -> Array:
    """Return the distance in m along `path` to each of its points.

    `path` has shape (points, 2), and the result (points,).
    """
    return np.concatenate([[0.0], np.linalg.norm(np.diff(path, axis=0), axis=1).cumsum()])


def _interpolate_position(path: Array, fraction: float) -> Point:
    distances_m = _measure_distances(path)
    x, y = (np.interp(fraction * distances_m[-1], distances_m, axis) for axis in path.T)
    return float(x), float(y)


def _compute_zone_position(center: Array, agent: int, agent_count: int) -> Point:
    """Return the position in m of `agent` in the zone at `center`, which has shape (2,).

    The offset from `center` differs between the `agent_count` agents, and is the same in every
    zone.
    """
    radius = 0.3 * ZONE_SPACING_M * math.sqrt((agent + 0.5) / agent_count)
    angle = agent * _GOLDEN_ANGLE
    return center[0] + radius * math.cos(angle), center[1] + radius * math.sin(angle)


def _build_street_outline(path: Array) -> Array:
    east, north = np.gradient(path, axis=0).T
    heading = np.arctan2(north, east)
    offset = _STREET_HALF_WIDTH_M * np.column_stack([-np.sin(heading), np.cos(heading)])
    return np.concatenate([path + offset, (path - offset)[::-1]])


def _to_points(points: Array) -> list[Point]:
    return [(x, y) for x, y in points.tolist()]
