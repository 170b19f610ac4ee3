"""The parameters and the traffic model that every road with AVs builds on."""

import tempfile
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated
from xml.etree.ElementTree import Element

from numpy.random import Generator
from pydantic import Field

from gyoji.sumo.build import element, write
from gyoji.sumo.connection import LaneDomain
from gyoji.sumo.engine import Setup
from gyoji.sumo.params import MIN_HORIZON_S, Decision, SumoParams
from gyoji.sumo.state import TrafficState
from gyoji.traffic.components import TrafficModel, TripMetrics
from gyoji_scenarios.vehicles.demand import IdmParams

OBSERVATION_RANGE = (-600.0, None)
"""The only negative features are relative speeds, and the lags of vehicles in range, in metres."""
DELAY_METRICS = TripMetrics("delay_s", "vehicles", "never_inserted")

# Vehicles that collide drive on, so that a collision is counted and never clears the road.
_SUMO_OPTIONS = {"collision.action": "warn", "collision.check-junctions": "true"}

Horizon = Annotated[
    float,
    Field(
        ge=MIN_HORIZON_S,
        le=86_400,
        description="The episode duration in seconds, after the warm-up.",
    ),
]


class RoadParams(SumoParams):
    """The parameters shared by all roads with AVs."""

    decision_s: Decision = 1.0
    horizon_s: Horizon = 300.0
    reward: str | dict[str, float] = "speed"


class RoadModel(TrafficModel):
    """A traffic model whose files are generated for each episode.

    Args:
        directory: Where the files are written.
        drivers: The parameters of the human drivers.
        step_s: The length of a simulation step, in seconds.
        horizon_s: The length of an episode, in seconds.
        warm_up_s: The seconds before the first decision.

    Attributes:
        corridor_lanes: The lanes of each road that a plot shows, in driving order.
    """

    def __init__(
        self, directory: Path, drivers: IdmParams, step_s: float, horizon_s: float, warm_up_s: float
    ) -> None:
        super().__init__(step_s, horizon_s, warm_up_s)
        self._directory, self.drivers = directory, drivers
        self.corridor_lanes: Mapping[str, Sequence[str]] = {}

    @abstractmethod
    def sample_episode(self, rng: Generator) -> tuple[Path | Element, Iterable[Element]]:
        """Return the network, as a file or an element, and the demand, sampled with `rng`."""

    @contextmanager
    def open_setup(self, state: TrafficState) -> Iterator[Setup]:
        """Sample an episode with `state.rng`, and yield its setup. The files are temporary."""
        network, demand = self.sample_episode(state.rng)
        with tempfile.TemporaryDirectory(dir=self._directory) as directory:
            if isinstance(network, Element):
                network = write(Path(directory, "road.net.xml"), network)
            # Unlike a route file, an additional file is read at once, and can then be removed.
            additional = element("additional", self.drivers.create_vehicle_type(), *demand)
            yield Setup(
                network=network,
                additional=(write(Path(directory, "traffic.add.xml"), additional),),
                step_s=self.step_s,
                options=_SUMO_OPTIONS,
            )

    def read_corridors(self, state: TrafficState) -> dict[str, dict[str, float]]:
        """Return the start of each lane in m, for each corridor in `corridor_lanes`.

        The lane lengths are read from the simulation in `state`.
        """
        return {
            name: _read_lane_starts(state.sumo.lane, lane_ids)
            for name, lane_ids in self.corridor_lanes.items()
        }


def _read_lane_starts(lane: LaneDomain, lane_ids: Sequence[str]) -> dict[str, float]:
    """Return the distance in m at which each of `lane_ids` begins, read from the domain `lane`.

    The internal lanes that connect them are included.
    """
    starts_m, distance_m = {}, 0.0
    for lane_id, next_id in zip(lane_ids, [*lane_ids[1:], lane_ids[0]], strict=True):
        internal = [link[4] for link in lane.getLinks(lane_id) if link[0] == next_id and link[4]]
        for part_id in (lane_id, *internal):
            starts_m[part_id] = distance_m
            distance_m += lane.getLength(part_id)
    return starts_m
