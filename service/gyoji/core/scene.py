"""Geometry for rendering: the static map and the dynamic scene. Lengths are in metres."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, Field

type Point = tuple[float, float]


class Lane(BaseModel):
    """A lane. `shape` is its centre line; the coordinates and `width` are in metres."""

    id: str
    shape: list[Point]
    width: float = 3.2
    kind: str = Field("road", description="road, junction, footway, cycleway or rail.")


class SignalHead(BaseModel):
    """The stop line of one link that a signal controls. `at` is its position in metres."""

    signal: str
    index: int = Field(description="The link's index in the signal's state string.")
    at: Point
    angle: float = Field(description="The direction of travel, in degrees clockwise from north.")


class Zone(BaseModel):
    """An area with a vehicle `capacity`. `shape` is its outline in metres."""

    id: str
    shape: list[Point]
    capacity: int | None = None


class Map(BaseModel):
    """The road network of an episode."""

    lanes: list[Lane] = []
    junctions: list[list[Point]] = Field([], description="The outline of each junction.")
    signal_heads: list[SignalHead] = []
    zones: list[Zone] = []
    corridors: dict[str, dict[str, float]] = Field(
        {},
        description="For each corridor of a space-time diagram, its lanes' offsets in metres.",
    )


@dataclass  # A scene has thousands; pydantic models take twice as long to create and send.
class Vehicle:
    """A road user. `x` and `y` are the position of its front; all lengths are in metres."""

    id: str
    kind: Annotated[str, Field(description="av, ems, arrived, or a class such as passenger.")]
    x: float
    y: float
    angle: Annotated[float, Field(description="The heading, in degrees clockwise from north.")]
    speed: Annotated[float, Field(description="The speed, in metres per second.")]
    lane: str
    lane_position: float = 0.0
    length: float = 5.0


class Scene(BaseModel):
    """The state of the traffic at the simulation time `time`, in seconds."""

    time: float
    vehicles: list[Vehicle] = []
    signals: dict[str, str] = Field({}, description="Each signal's state, such as GGrr.")
    zone_loads: dict[str, int] = Field({}, description="The vehicle count of each occupied zone.")
