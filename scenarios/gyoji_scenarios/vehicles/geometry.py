"""Network elements that several roads use."""

import math
from xml.etree.ElementTree import Element

from gyoji.sumo.build import element, format_shape

RING_EDGES = ("north", "south")

_LANE_WIDTH_M = 3.2
_ARC_SEGMENT_COUNT = 24


def format_arc(centre: tuple[float, float], radius_m: float, start: float, sweep: float) -> str:
    """Return the SUMO `shape` attribute of a circular arc.

    Args:
        centre: The circle's centre (x, y), in m.
        radius_m: The circle's radius.
        start: The angle at which the arc begins, in radians.
        sweep: The angle that the arc covers, in radians; positive is counterclockwise.
    """
    x, y = centre
    angles = (start + sweep * n / _ARC_SEGMENT_COUNT for n in range(_ARC_SEGMENT_COUNT + 1))
    return format_shape((x + radius_m * math.cos(a), y + radius_m * math.sin(a)) for a in angles)


def create_no_change_lanes(lane_count: int) -> list[Element]:
    """Return `lane_count` lane elements, from which only emergency vehicles may change lane."""
    return [
        element("lane", index=lane, changeLeft="emergency", changeRight="emergency")
        for lane in range(lane_count)
    ]


def create_ring_network(
    length_m: float, lane_count: int, speed_limit: float, lane_change_class: str | None
) -> Element:
    """Return a circular `net` element. Its length can vary by episode, so netconvert is not used.

    Args:
        length_m: The circumference of every lane.
        lane_count: The number of lanes.
        speed_limit: The speed limit of every lane, in m/s.
        lane_change_class: The only vehicle class that may change lane, or None for all.
    """
    radius_m, lanes = length_m / math.tau, range(lane_count)
    edges, junctions, connections = [], [], list[Element]()
    for index, (edge, other) in enumerate(zip(RING_EDGES, reversed(RING_EDGES), strict=True)):
        lane_elements = (
            element(
                "lane",
                id=f"{edge}_{lane}",
                index=lane,
                speed=speed_limit,
                length=length_m / 2,
                shape=format_arc((0, 0), radius_m - lane * _LANE_WIDTH_M, index * math.pi, math.pi),
                changeLeft=lane_change_class,
                changeRight=lane_change_class,
            )
            for lane in lanes
        )
        edges.append(element("edge", *lane_elements, id=edge, from_=f"to_{edge}", to=f"to_{other}"))
        incoming = " ".join(f"{other}_{lane}" for lane in lanes)
        attributes = {"x": (-1) ** index * radius_m, "y": 0, "incLanes": incoming, "intLanes": ""}
        junctions.append(element("junction", id=f"to_{edge}", type="unregulated", **attributes))
        connections += (
            element("connection", from_=edge, to=other, fromLane=n, toLane=n, dir="s", state="M")
            for n in lanes
        )
    return element("net", *edges, *junctions, *connections, version="1.20")
