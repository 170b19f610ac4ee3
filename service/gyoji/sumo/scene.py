"""Reading the geometry and the road users of a running simulation, for rendering."""

import math
from collections.abc import Mapping

from gyoji.core.scene import Lane, Map, Scene, SignalHead, Vehicle
from gyoji.sumo.connection import RoadUserDomain, SumoConnection
from gyoji.sumo.signals import ControlledLink, read_controlled_links

_RAIL_CLASSES = {"tram", "rail", "rail_urban", "rail_electric", "rail_fast", "subway"}


def read_map(sumo: SumoConnection) -> Map:
    """Return the lanes, junction outlines and signal heads of the network loaded in `sumo`."""
    lane, junction = sumo.lane, sumo.junction
    outlines = (junction.getShape(name) for name in junction.getIDList())
    return Map(
        lanes=[
            Lane(
                id=name,
                shape=lane.getShape(name),
                width=lane.getWidth(name),
                kind=_classify_lane(sumo, name),
            )
            for name in lane.getIDList()
        ],
        junctions=[outline for outline in outlines if len(outline) > 2],
        signal_heads=[locate_signal_head(sumo, link) for link in read_controlled_links(sumo)],
    )


def read_scene(sumo: SumoConnection, marked_vehicles: Mapping[str, str]) -> Scene:
    """Return the current vehicles, pedestrians and signal states.

    Args:
        sumo: The simulation connection.
        marked_vehicles: The kind of each highlighted vehicle, by id. The kind of any other vehicle
            is its vehicle class.
    """
    vehicle, person, lights = sumo.vehicle, sumo.person, sumo.trafficlight
    vehicles = [
        _read_road_user(vehicle, name, marked_vehicles.get(name) or vehicle.getVehicleClass(name))
        for name in vehicle.getIDList()
    ]
    pedestrians = [
        _read_road_user(person, name, "pedestrian")
        for name in person.getIDList()
        if not person.getVehicle(name)
    ]
    return Scene(
        time=sumo.simulation.getTime(),
        vehicles=vehicles + pedestrians,
        signals={name: lights.getRedYellowGreenState(name) for name in lights.getIDList()},
    )


def locate_signal_head(sumo: SumoConnection, link: ControlledLink) -> SignalHead:
    """Return the position in metres and the heading in degrees of a link's stop line.

    Args:
        sumo: The simulation connection, which provides the lane shapes.
        link: The signal-controlled link.
    """
    shape = sumo.lane.getShape(link.crossing_lane or link.from_lane)
    if link.crossing_lane:
        # The link that leaves a crossing controls the pedestrians who walk in reverse.
        (x0, y0), (x1, y1) = shape[:2] if link.crossing_lane == link.to_lane else shape[:-3:-1]
        position = x0, y0
    else:
        (x0, y0), (x1, y1) = shape[-2:]
        position = x1, y1
    angle = math.degrees(math.atan2(x1 - x0, y1 - y0)) % 360
    return SignalHead(signal=link.signal, index=link.link_index, at=position, angle=angle)


def _read_road_user(domain: RoadUserDomain, name: str, kind: str) -> Vehicle:
    x, y = domain.getPosition(name)
    return Vehicle(
        id=name,
        kind=kind,
        x=x,
        y=y,
        angle=domain.getAngle(name),
        speed=domain.getSpeed(name),
        lane=domain.getLaneID(name),
        lane_position=domain.getLanePosition(name),
        length=domain.getLength(name),
    )


def _classify_lane(sumo: SumoConnection, lane: str) -> str:
    allowed = set(sumo.lane.getAllowed(lane))
    if allowed == {"pedestrian"}:
        return "footway"
    if lane.startswith(":"):
        return "junction"
    if allowed and allowed <= {"bicycle", "pedestrian"}:
        return "cycleway"
    return "rail" if allowed and allowed <= _RAIL_CLASSES else "road"
