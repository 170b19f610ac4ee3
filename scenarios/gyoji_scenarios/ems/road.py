"""Two queues at a signal. The right one discharges slowly, into a congested street."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element

from numpy.random import Generator

from gyoji.sumo.build import element, netconvert
from gyoji_scenarios.vehicles.demand import HUMAN_TYPE, Flow, IdmParams, create_standing_vehicle
from gyoji_scenarios.vehicles.geometry import create_no_change_lanes
from gyoji_scenarios.vehicles.road import RoadModel

AV, EMS, SIGNAL = "av", "ems", "signal"
RIGHT, LEFT = 0, 1
APPROACH_M = 280.0
GREEN_S, YELLOW_S, CYCLE_S = 35, 3, 70
STEP_S = 0.5
WARM_UP_S = 1
"""SUMO inserts the queues during this time."""
DRIVERS = IdmParams(speed_deviation=0.1)

_EXIT_M = 30.0
_SPEED_LIMIT = 13.9
_CONGESTED_SPEED = 1.5


@dataclass(frozen=True, kw_only=True)
class InitialConditions:
    """The initial state of one episode. Queue positions count from 1 at the stop line."""

    ems_position: int = 1
    av_position: int = 1
    right_queue: int = 1
    left_queue: int = 1
    inflow_vph: float = 0
    cycle_point_s: int = 0


class EmsRoad(RoadModel):
    """The approach, on which only the EMS vehicle may change lane.

    Args:
        directory: Where its files are written.
        horizon_s: The length of an episode, in seconds.
        sample_conditions: Returns an episode's `conditions` from a random generator.
    """

    def __init__(
        self,
        directory: Path,
        horizon_s: float,
        sample_conditions: Callable[[Generator], InitialConditions],
    ) -> None:
        super().__init__(directory, DRIVERS, STEP_S, horizon_s, WARM_UP_S)
        self._network, self._sample_conditions = _build_network(directory), sample_conditions
        self.conditions = InitialConditions()
        self.corridor_lanes = {
            f"{side} lane": (f"approach_{lane}", f"exit_{lane}")
            for side, lane in (("left", LEFT), ("right", RIGHT))
        }

    def sample_episode(self, rng: Generator) -> tuple[Path, Iterator[Element]]:
        """Return the network, and the demand for `conditions` sampled with `rng`."""
        self.conditions = self._sample_conditions(rng)
        return self._network, _create_demand(self.conditions, WARM_UP_S + self.horizon_s)


def _build_network(directory: Path) -> Path:
    nodes = [
        element("node", id="start", x=0, y=0),
        element("node", id=SIGNAL, x=APPROACH_M, y=0, type="traffic_light"),
        element("node", id="end", x=APPROACH_M + _EXIT_M, y=0),
    ]
    approach_lanes, exit_lanes = create_no_change_lanes(2), create_no_change_lanes(2)
    exit_lanes[RIGHT].set("speed", str(_CONGESTED_SPEED))
    edges = [
        element(
            "edge", *approach_lanes, id="approach", from_="start", to=SIGNAL, length=APPROACH_M
        ),
        element("edge", *exit_lanes, id="exit", from_=SIGNAL, to="end"),
    ]
    options = {"default.speed": _SPEED_LIMIT, "default.lanenumber": 2, "no-internal-links": True}
    return netconvert(directory, nodes, edges, options=options)


def _create_demand(conditions: InitialConditions, end_s: float) -> Iterator[Element]:
    """Yield the signal's program, the two standing queues, and the left lane's arrivals."""
    phases = (("GG", GREEN_S), ("yy", YELLOW_S), ("rr", CYCLE_S - GREEN_S - YELLOW_S))
    yield element(
        "tlLogic",
        *(element("phase", state=state, duration=seconds) for state, seconds in phases),
        id=SIGNAL,
        type="static",
        programID="sampled",
        offset=-conditions.cycle_point_s,
    )
    yield DRIVERS.create_vehicle_type(EMS, vClass="emergency", speedDev=0)
    yield element("route", id="through", edges="approach exit")
    queues = (
        (RIGHT, conditions.right_queue, {conditions.ems_position: EMS}),
        (LEFT, conditions.left_queue, {conditions.av_position: AV}),
    )
    for lane, length, special_ids in queues:
        for position in range(1, length + 1):
            name = special_ids.get(position, f"car{lane}.{position}")
            position_m = APPROACH_M - 1 - (position - 1) * DRIVERS.jam_spacing_m
            type_id = EMS if name == EMS else HUMAN_TYPE
            yield create_standing_vehicle(name, "through", lane, position_m, type_id)
    if conditions.inflow_vph:
        arrivals = Flow(
            edges=("approach", "exit"),
            lane=LEFT,
            length_m=APPROACH_M,
            inflow_vph=conditions.inflow_vph,
            depart_speed="max",
            is_poisson=True,
        )
        yield arrivals.create_element("arrival", 0, end_s)
