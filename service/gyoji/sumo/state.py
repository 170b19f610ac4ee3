"""The state of a running simulation: its clock, its emissions and a cache of SUMO query results."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from gyoji.core.errors import InvalidInputError
from gyoji.sumo.connection import Getter, Ids, SumoConnection


def count_steps(parameter_name: str, duration_s: float, step_s: float) -> int:
    """Return `duration_s` as a number of simulation steps of `step_s` seconds.

    Raises:
        InvalidInputError: Naming `parameter_name`, unless the result is a positive integer.
    """
    step_count = round(duration_s / step_s)
    if step_count < 1 or not math.isclose(step_count * step_s, duration_s):
        raise InvalidInputError(
            f"{parameter_name}: must be a multiple of the simulation's step, {step_s:g} s"
        )
    return step_count


class TrafficState:
    """The simulation clock and a per-step cache of SUMO queries, which agents and terms read.

    A cached result is shared, so callers must not modify it. The clock counts steps, so that no
    rounding error accumulates.

    Args:
        sumo: The connection, for commands and for queries that need no cache.
        step_s: The length of a simulation step, in seconds.

    Attributes:
        seed: The episode's seed, in a `TrafficTask`.
        step: The simulation steps so far, warm-up included.
        begin_s: SUMO's clock at step 0.
        time_s: SUMO's clock now, which has a resolution of 1 ms.
        first_step: The step at which the warm-up ends.
        last_step: The step at which the horizon ends.
        fuel_g: The fuel used since the warm-up. It stays 0 unless the parameters require it.
        co2_g: The CO₂ emitted since the warm-up, likewise.
        interval_s: The duration of the latest decision interval of a `TrafficTask`.
        interval_fuel_g: The fuel used during that decision.
        interval_co2_g: The CO₂ emitted during that decision.
    """

    def __init__(self, sumo: SumoConnection, step_s: float) -> None:
        self.sumo, self.step_s = sumo, step_s
        self.steps_per_second = round(1 / step_s)
        self.seed = self.step = self.first_step = self.last_step = 0
        self.begin_s = self.time_s = self.fuel_g = self.co2_g = 0.0
        self.interval_s = step_s
        self.interval_fuel_g = self.interval_co2_g = 0.0
        self._fixed_vehicle_ids: Ids = ()
        self._cache: dict[object, Any] = {}

    @cached_property
    def rng(self) -> np.random.Generator:
        """The random generator of `seed`. It is created on first use, which takes about 1 ms."""
        return np.random.default_rng(self.seed)

    @property
    def progress(self) -> float:
        """The elapsed fraction of the horizon, which is negative during the warm-up."""
        return (self.step - self.first_step) / (self.last_step - self.first_step)

    @property
    def vehicle_ids(self) -> Ids:
        """The ids of the vehicles in the network."""
        vehicle_ids: Ids | None = self._fixed_vehicle_ids or self._cache.get("vehicle_ids")
        if vehicle_ids is None:
            vehicle_ids = self._cache["vehicle_ids"] = self.sumo.vehicle.getIDList()
        return vehicle_ids

    @property
    def speeds(self) -> list[float]:
        """The speeds in m/s, with shape (vehicle_count,), in the order of `vehicle_ids`."""
        return self.query_vehicles(self.sumo.vehicle.getSpeed)

    def query_vehicles[T](self, getter: Getter[T]) -> list[T]:
        """Return the result of `getter` for each of `vehicle_ids`, cached for the current step.

        `getter` is a TraCI function such as `sumo.vehicle.getSpeed`.
        """
        values = self._cache.get(getter)
        if values is None:
            values = self._cache[getter] = list(map(getter, self.vehicle_ids))
        return values

    def query_object[T](self, getter: Getter[T], object_id: str) -> T:
        """Return the result of `getter(object_id)`, cached for the current step."""
        value: T | None = self._cache.get((getter, object_id))
        if value is None:
            value = self._cache[getter, object_id] = getter(object_id)
        return value

    def fix_vehicle_ids(self, vehicle_ids: Ids) -> None:
        """Set `vehicle_ids` to a constant, ordered tuple, so that SUMO is not queried for it.

        This is valid only on a road that no vehicle enters or leaves.
        """
        self._fixed_vehicle_ids = vehicle_ids

    def simulate_steps(self, step_count: int) -> None:
        """Run `step_count` simulation steps, at least one, in one call, and clear the cache."""
        self.step += step_count
        self.time_s = round(1000 * (self.begin_s + self.step * self.step_s)) / 1000
        self._cache.clear()
        self.sumo.simulation.step(self.time_s if step_count > 1 else 0.0)

    def record_emissions(self) -> None:
        """Add the last step's emissions to `fuel_g` and `co2_g`."""
        vehicle, scale = self.sumo.vehicle, self.step_s / 1000  # SUMO reports mg/s.
        vehicle_ids = vehicle.getIDList()
        self.fuel_g += scale * sum(map(vehicle.getFuelConsumption, vehicle_ids))
        self.co2_g += scale * sum(map(vehicle.getCO2Emission, vehicle_ids))
