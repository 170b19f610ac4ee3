"""The dry run of a staged scenario in SUMO, and the manifest and report that result from it.

SUMO detects most errors only when a vehicle is loaded or inserted, so the dry run covers the whole
demand. Traffic first drives as in an episode. After a fixed amount of work, each vehicle is removed
as soon as SUMO has routed it and tried to insert it. The run time therefore depends on the size of
the demand, and not on congestion.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from gyoji.core.errors import InvalidInputError, SimulationError
from gyoji.sumo import engine, trips
from gyoji.sumo.connection import SumoConnection
from gyoji.sumo.importing.metadata import Manifest, Report, format_names, shorten_list
from gyoji.sumo.importing.staging import DEFAULT_CLEARANCE_S, StagedScenario, round_up_to_minute
from gyoji.sumo.network import SignalReport, inspect_signals

_SEED = 42
_MAX_DRIVEN_VEHICLE_STEPS = 100_000
_STEPS_PER_POLL = 8
_OPTION_OVERRIDES = {
    # SUMO must try to insert every vehicle. An empty value selects its default.
    "eager-insert": "true",
    "max-depart-delay": "",
    "max-num-vehicles": "",
    "pedestrian.model": "nonInteracting",
}
_END_MARGIN_S = 300  # Other seeds and controllers can take longer to clear the network.
_MAX_INITIAL_IDLE_S = 1800


@dataclass
class DryRunResult:
    """The counts of a dry run, up to the scenario's end."""

    vehicle_count: int = 0
    person_count: int = 0
    invalid_route_count: int = 0
    """The vehicles that departed without a valid route, because of `ignore-route-errors`."""
    cleared_time_s: float | None = None
    """The time at which the network was empty, if every vehicle drove to its destination."""


def execute_dry_run(staged: StagedScenario, directory: Path, file_count: int) -> DryRunResult:
    """Simulate the whole demand of a staged scenario. A process can call this only once.

    Args:
        staged: The result of `stage_scenario`.
        directory: The directory with its files.
        file_count: How many of the files to load, in loading order. Loading fewer than all
            locates the file that causes an error.

    Raises:
        SimulationError: A vehicle has no valid route. SUMO's own errors are passed on.
        InvalidInputError: A randomly sampled route is disconnected.
    """
    manifest, departures = staged.manifest, staged.departures
    setup = manifest.select_files(list(staged.source_names)[:file_count]).to_setup(directory)
    setup = replace(setup, options={**setup.options, **_OPTION_OVERRIDES})
    run = _DryRun(engine.start_simulation(setup, _SEED))
    # An episode's horizon can exceed the end, so demand that starts later is simulated too.
    last_s = max(min(departures.last_departure_s, manifest.end_s), departures.last_start_s)
    run.simulate_until(min(manifest.end_s, last_s + DEFAULT_CLEARANCE_S), last_s)
    result = run.get_result()
    run.simulate_until(last_s + DEFAULT_CLEARANCE_S, last_s)
    if file_count == len(staged.source_names) and not run.ignores_route_errors:
        staged.route_validator.validate_routes(run.sumo)
    return result


class _DryRun:
    """Steps the simulation `sumo`, and counts its departures."""

    def __init__(self, sumo: SumoConnection) -> None:
        self.sumo = sumo
        self.ignores_route_errors = sumo.simulation.getOption("ignore-route-errors") == "true"
        self._result = DryRunResult()
        self._vehicle_steps = 0
        self._poll_interval_s = _STEPS_PER_POLL * sumo.simulation.getDeltaT()
        self._first_vehicle_by_line: dict[str, str] = {}

    def get_result(self) -> DryRunResult:
        """Return the counts so far. Vehicles that are waiting for insertion are included."""
        pending_count = len(self.sumo.simulation.getPendingVehicles())
        return replace(self._result, vehicle_count=self._result.vehicle_count + pending_count)

    def simulate_until(self, end_s: float, last_departure_s: float) -> None:
        """Step until `end_s`, or until the network is empty after `last_departure_s`."""
        simulation, vehicle = self.sumo.simulation, self.sumo.vehicle
        while (time_s := simulation.getTime()) < end_s:
            if time_s > last_departure_s and not simulation.getMinExpectedNumber():
                if self._vehicle_steps <= _MAX_DRIVEN_VEHICLE_STEPS:
                    self._result.cleared_time_s = time_s
                return
            simulation.step(min(round(time_s + self._poll_interval_s, 3), end_s))
            self._result.vehicle_count += simulation.getDepartedNumber()
            self._result.person_count += simulation.getDepartedPersonNumber()
            if self.ignores_route_errors:
                departed = set(simulation.getDepartedIDList()).intersection(vehicle.getIDList())
                invalid = [v for v in departed if not vehicle.isRouteValid(v)]
                self._result.invalid_route_count += len(invalid)
            active_count = vehicle.getIDCount() + len(simulation.getPendingVehicles())
            self._vehicle_steps += _STEPS_PER_POLL * active_count
            if self._vehicle_steps > _MAX_DRIVEN_VEHICLE_STEPS:
                self._remove_vehicles()

    def _remove_vehicles(self) -> None:
        """Validate pending vehicles' routes, and remove all vehicles not required by persons."""
        vehicle = self.sumo.vehicle
        for vehicle_id in self.sumo.simulation.getPendingVehicles():
            if not self.ignores_route_errors and not vehicle.isRouteValid(vehicle_id):
                raise SimulationError(f"Vehicle {vehicle_id!r} has no valid route.")
            if not self._is_required_by_persons(vehicle_id):
                vehicle.remove(vehicle_id)
                self._result.vehicle_count += 1
        for vehicle_id in vehicle.getIDList():
            if not self._is_required_by_persons(vehicle_id):
                vehicle.remove(vehicle_id)

    def _is_required_by_persons(self, vehicle_id: str) -> bool:
        """Return whether `vehicle_id` is a taxi or the first vehicle of its line.

        Persons require these vehicles for their rides.
        """
        line = self.sumo.vehicle.getLine(vehicle_id)
        if not line or line.startswith("taxi"):
            return bool(line)
        return self._first_vehicle_by_line.setdefault(line, vehicle_id) == vehicle_id


def finalize_import(staged: StagedScenario, result: DryRunResult, directory: Path) -> Report:
    """Write the manifest of a scenario that has passed its dry run, and return the report.

    Args:
        staged: The result of `stage_scenario`.
        result: The result of its dry run, which shortens an end time that was not configured.
        directory: The directory with its files.

    Raises:
        InvalidInputError: No vehicle or person departs.
    """
    if not result.vehicle_count and not result.person_count:
        raise InvalidInputError(_explain_missing_traffic(staged))
    manifest = staged.manifest
    if staged.configuration.end_s is None and result.cleared_time_s is not None:
        end_s = round_up_to_minute(result.cleared_time_s + _END_MARGIN_S, manifest.begin_s)
        manifest = manifest.model_copy(update={"end_s": min(end_s, manifest.end_s)})
    manifest.write_file(directory)
    signals = inspect_signals(manifest.to_setup(directory))
    return Report(
        configuration=staged.configuration.name,
        files=staged.used_files,
        **manifest.model_dump(include={"begin_s", "end_s", "step_s", "options"}),
        vehicles=result.vehicle_count,
        persons=result.person_count,
        signals=signals,
        left_out=staged.change_log.list_dropped(),
        notes=staged.change_log.notes + _list_warnings(staged, result, manifest, signals),
    )


def _explain_missing_traffic(staged: StagedScenario) -> str:
    """Return the error message for `staged`, in whose dry run nothing departed."""
    manifest, departures = staged.manifest, staged.departures
    if staged.unused_demand and not (departures.departure_count or departures.before_begin_count):
        name, description = next(iter(staged.unused_demand.items()))
        return f"{name}: the scenario has no traffic; this file {description}"
    if not (route_files := staged.configuration.files["routes"]):
        return (
            f"{staged.configuration.name or staged.used_files[0]}: has no traffic; add a route "
            "file (a table of counts must be converted to routes first)"
        )
    return (
        f"{format_names(route_files)}: no vehicle or person departs between the begin, "
        f"{manifest.begin_s:.10g} s, and the end, {manifest.end_s:.10g} s"
    )


def _list_warnings(
    staged: StagedScenario, result: DryRunResult, manifest: Manifest, signals: list[SignalReport]
) -> list[str]:
    """Return the notes on the demand of `staged`, the times in `manifest`, and `signals`."""
    early_count = staged.departures.before_begin_count
    first_s, last_s = staged.departures.first_departure_s, staged.departures.last_start_s
    notes = []
    if unused_files := format_names(staged.unused_demand):
        notes.append(f"the demand in these files is not simulated: {unused_files}")
    if not any(signal.controllable for signal in signals):
        notes.append("there is no signal to control: the scenario runs with no agents")
    if result.invalid_route_count:
        notes.append(
            f"vehicles with no valid route: {result.invalid_route_count:,}; with "
            "ignore-route-errors they depart, and block their lane unless time-to-teleport is set"
        )
    if trips.get_max_depart_delay_s(manifest.options) is not None:
        notes.append(
            "vehicles that max-depart-delay discards count as never inserted, though SUMO's trip "
            "records omit them"
        )
    if staged.configuration.end_s is None:
        notes.append(f"no end is configured; from the demand, it is {manifest.end_s:.10g} s")
    if early_count:
        notes.append(f"departures before the begin, which never run: {early_count:,}")
    if last_s >= manifest.end_s:
        notes.append(f"traffic that starts after the end, up to {last_s:.10g} s, is not counted")
    if manifest.begin_s + _MAX_INITIAL_IDLE_S < first_s < manifest.end_s:
        notes.append(f"the network is empty until {first_s:.10g} s; a later begin would save time")
    return notes + shorten_list([note for signal in signals for note in signal.notes])
