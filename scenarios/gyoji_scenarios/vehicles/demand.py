"""Human drivers, modelled by SUMO's IDM, and the vehicles and flows that they drive in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from gyoji.sumo.build import element

CAR_LENGTH_M = 5.0
HUMAN_TYPE = "human"
"""The id of the human drivers' vehicle type."""


@dataclass(frozen=True, kw_only=True)
class IdmParams:
    """The parameters of the intelligent driver model (IDM), in metres and seconds."""

    acceleration: float = 1.0
    deceleration: float = 1.5
    min_gap_m: float = 2.0
    headway_s: float = 1.0
    desired_speed: float = 30.0
    speed_deviation: float = 0.0
    """The standard deviation of drivers' desired speeds, as a fraction of the speed limit."""

    @property
    def jam_spacing_m(self) -> float:
        """The distance from front to front in a standing queue."""
        return CAR_LENGTH_M + self.min_gap_m

    def create_vehicle_type(self, type_id: str = HUMAN_TYPE, **overrides: object) -> Element:
        """Return the `vType` element `type_id`, with the SUMO attributes in `overrides`.

        A collision is physical contact, not a gap below the minimum.
        """
        attributes = {
            "carFollowModel": "IDM",
            "accel": self.acceleration,
            "decel": self.deceleration,
            "tau": self.headway_s,
            "minGap": self.min_gap_m,
            "length": CAR_LENGTH_M,
            "maxSpeed": self.desired_speed,
            "speedDev": self.speed_deviation,
            "collisionMinGapFactor": 0,
        }
        return element("vType", id=type_id, **(attributes | overrides))

    def compute_equilibrium_speed(self, spacing_m: float) -> float:
        """Return the speed in m/s at which vehicles `spacing_m` apart have zero acceleration."""
        gap_m, low, high = spacing_m - CAR_LENGTH_M, 0.0, self.desired_speed
        while high - low > 1e-9:
            speed = (low + high) / 2
            desired_gap_m = self.min_gap_m + self.headway_s * speed
            is_braking = (speed / self.desired_speed) ** 4 + (desired_gap_m / gap_m) ** 2 > 1
            low, high = (low, speed) if is_braking else (speed, high)
        return low


SUMO_DEFAULT_IDM = IdmParams(acceleration=2.6, deceleration=4.5, min_gap_m=2.5, speed_deviation=0.1)
"""SUMO's defaults for a passenger car."""


@dataclass(frozen=True, kw_only=True)
class Flow:
    """The vehicles on one route. With an `av_share` of 0.1, every tenth one is an AV."""

    edges: Sequence[str]
    lane: int = 0
    length_m: float
    inflow_vph: float
    av_share: float = 0.0
    depart_speed: float | str = 0.0
    is_poisson: bool = False
    """Whether vehicles arrive at random, rather than at equal intervals."""

    def create_element(self, flow_id: str, phase: float, end_s: float) -> Element:
        """Return SUMO's `flow` element.

        Args:
            flow_id: Its id. The vehicles are named `flow_id.0`, `flow_id.1` and so on.
            phase: The delay of the first vehicle, as a fraction of the mean headway.
            end_s: The time until which vehicles must keep arriving.
        """
        period_s = 3600 / self.inflow_vph
        return element(
            "flow",
            element("route", edges=" ".join(self.edges)),
            id=flow_id,
            type=HUMAN_TYPE,
            begin=f"{phase * period_s:.3f}",
            end=f"{end_s + period_s:.3f}",
            period=f"exp({1 / period_s})" if self.is_poisson else f"{period_s:.3f}",
            departLane=self.lane,
            departSpeed=self.depart_speed,
        )

    def is_av(self, vehicle_index: int, phase: float) -> bool:
        """Return whether the flow's vehicle with the index `vehicle_index` is an AV.

        `phase`, from 0 to 1, shifts the periodic pattern of AVs.
        """
        return (vehicle_index * self.av_share + phase) % 1 < self.av_share

    def count_max_avs(self, spacing_m: float) -> int:
        """Return the number of AVs on the route when it is full of vehicles `spacing_m` apart."""
        return math.ceil(self.av_share * self.length_m / spacing_m)


def create_standing_vehicle(
    vehicle_id: str, route_id: str, lane: int, position_m: float, type_id: str = HUMAN_TYPE
) -> Element:
    """Return a `vehicle` element that is on the road, at rest, from time 0.

    Args:
        vehicle_id: Its id.
        route_id: Its route.
        lane: The lane index on the route's first edge.
        position_m: Its distance along that lane.
        type_id: Its vehicle type.
    """
    return element(
        "vehicle",
        id=vehicle_id,
        type=type_id,
        route=route_id,
        depart=0,
        departLane=lane,
        departPos=position_m,
        departSpeed=0,
        insertionChecks="none",
    )
