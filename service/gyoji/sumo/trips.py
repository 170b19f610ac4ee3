"""Trip statistics over every vehicle that was due, including those that never departed."""

from collections.abc import Mapping

from gyoji.core.arrays import Metrics
from gyoji.sumo.clock import parse_time
from gyoji.sumo.connection import SumoConnection

TRIP_STATISTICS_OPTIONS = {"duration-log.statistics": "true", "verbose": "false", "precision": "6"}
"""Make SUMO aggregate finished trips in memory, where a fork inherits them."""
MAX_DEPART_DELAY_OPTION = "max-depart-delay"


def compute_trip_metrics(sumo: SumoConnection) -> Metrics:
    """Return the mean delays in seconds and the trip counts, as if the simulation ended now.

    Args:
        sumo: The connection to a simulation that was started with `TRIP_STATISTICS_OPTIONS`.
    """

    def get_statistic(kind: str, name: str) -> float:
        return float(sumo.simulation.getParameter("", f"device.tripinfo.{kind}Statistics.{name}"))

    # SUMO keeps bicycles apart from other vehicles, and gives its means to the millisecond.
    counts = {kind: get_statistic(kind, "count") for kind in ("vehicleTrip", "bikeTrip")}
    arrived = sum(counts.values())
    arrived_loss_s = sum(count * get_statistic(kind, "timeLoss") for kind, count in counts.items())
    delay_s = arrived_loss_s + sum(
        n * get_statistic(kind, "departDelay") for kind, n in counts.items()
    )
    vehicle, running, never_inserted = sumo.vehicle, 0, 0
    for name in vehicle.getLoadedIDList():
        depart_delay_s = vehicle.getDepartDelay(name)
        if vehicle.getDeparture(name) >= 0:
            running += 1
            delay_s += depart_delay_s + max(vehicle.getTimeLoss(name), 0)
        elif depart_delay_s > 0:
            never_inserted += 1
            delay_s += depart_delay_s
    vehicles = arrived + running + never_inserted
    return {
        "delay_s": delay_s / max(vehicles, 1),
        "arrived_time_loss_s": arrived_loss_s / max(arrived, 1),
        "vehicles": vehicles,
        "arrived": arrived,
        "never_inserted": never_inserted,
        "walks": get_statistic("pedestrian", "number"),
        "walk_time_loss_s": get_statistic("pedestrian", "timeLoss"),
    }


def get_max_depart_delay_s(options: Mapping[str, str]) -> float | None:
    """Return the value of `max-depart-delay` in `options`, in seconds, or None for no limit."""
    limit_s = parse_time(options.get(MAX_DEPART_DELAY_OPTION))
    return None if limit_s is None or limit_s < 0 else limit_s


class DepartureTimeout:
    """Discards the vehicles whose departure is delayed by more than `limit_s` seconds.

    It replaces `max-depart-delay`, for which SUMO keeps no record of the discarded vehicles.
    Omitting them from the score would reward a controller for starving their approach.
    """

    def __init__(self, limit_s: float) -> None:
        self._limit_s = limit_s
        self._count = 0
        self._due_sum_s = 0.0

    def discard_overdue_vehicles(self, sumo: SumoConnection) -> None:
        """Remove the pending vehicles whose departure delay exceeds `limit_s`.

        Call this with the simulation connection `sumo` after each step.
        """
        simulation = sumo.simulation
        for name in simulation.getPendingVehicles():
            depart_delay_s = sumo.vehicle.getDepartDelay(name)
            if depart_delay_s > self._limit_s:
                sumo.vehicle.remove(name)
                self._count += 1
                self._due_sum_s += simulation.getTime() - depart_delay_s

    def include_discarded_vehicles(self, metrics: Metrics, time_s: float) -> Metrics:
        """Return a copy of `metrics` that counts the discarded vehicles as never inserted.

        The delay of each runs from its scheduled departure to `time_s`.
        """
        vehicles = metrics["vehicles"] + self._count
        depart_delay_s = self._count * time_s - self._due_sum_s
        return metrics | {
            "delay_s": (metrics["delay_s"] * metrics["vehicles"] + depart_delay_s)
            / max(vehicles, 1),
            "vehicles": vehicles,
            "never_inserted": metrics["never_inserted"] + self._count,
        }
