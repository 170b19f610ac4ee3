"""The base of all tasks on SUMO: the clock, safety metrics, emissions and rendering."""

import math
from collections.abc import Callable, Mapping

from gyoji.core.arrays import Metrics
from gyoji.core.scene import Map, Scene
from gyoji.core.task import Task, Workspace
from gyoji.sumo.engine import Setup, get_connection, start_simulation
from gyoji.sumo.gridlocks import GridlockDetector
from gyoji.sumo.params import SumoParams
from gyoji.sumo.scene import read_map, read_scene
from gyoji.sumo.state import TrafficState, count_steps

_EMISSION_TERMS = {"fuel", "co2"}
_FRAME_INTERVAL_S = 0.5


class SumoTask(Task):
    """A task with its own step loop. A subclass calls `start` in `reset`, and `advance` in `step`.

    Args:
        params: The scenario's parameters.
        workspace: The worker's directory and settings.
        step_s: The length of a simulation step, in seconds.

    Attributes:
        sumo: The TraCI API, usable after `start`.
        state: The clock, and a per-step cache of SUMO query results.
        decision_steps: The simulation steps in one decision.
        corridors: The lanes that space-time plots show. See `Map.corridors`.
        step_callbacks: Functions that are called after every simulation step.
    """

    def __init__(self, params: SumoParams, workspace: Workspace, step_s: float) -> None:
        self.workspace, self.step_s = workspace, step_s
        self.decision_steps = count_steps("decision_s", params.decision_s, step_s)
        self.sumo = get_connection(gui=workspace.gui)
        self.state = TrafficState(self.sumo, step_s)
        self.corridors: Mapping[str, Mapping[str, float]] = {}
        self.step_callbacks: list[Callable[[], None]] = []
        self.gridlock_detector = GridlockDetector(self.state)
        self._reports_emissions = params.emissions
        self._records_emissions = params.emissions or bool(
            _EMISSION_TERMS & params.reward_weights.keys()
        )

    def start(self, setup: Setup, seed: int, horizon_s: float, warm_up_s: float = 0) -> None:
        """Load the simulation.

        Args:
            setup: The files and options that SUMO loads.
            seed: SUMO's random seed.
            horizon_s: The episode's length in seconds, rounded up to whole steps.
            warm_up_s: The seconds before the horizon begins. The subclass advances through them.
        """
        start_simulation(setup, seed, gui=self.workspace.gui)
        state = self.state
        state.begin_s, state.time_s = setup.begin_s, round(setup.begin_s, 3)
        state.first_step = round(warm_up_s / self.step_s)
        state.last_step = state.first_step + math.ceil(round(horizon_s / self.step_s, 6))
        self.gridlock_detector.start_episode()

    @property
    def time(self) -> float:
        """SUMO's clock, in seconds."""
        return self.state.time_s

    @property
    def steps_left(self) -> int:
        """The simulation steps until the horizon."""
        return self.state.last_step - self.state.step

    @property
    def simulated_steps(self) -> int:
        """The simulation steps so far, warm-up included."""
        return self.state.step

    def advance(self, steps: int) -> None:
        """Run `steps` simulation steps, or as many as remain until the horizon."""
        state, detector = self.state, self.gridlock_detector
        end_step = min(state.step + steps, state.last_step)
        while detector.next_scan_step < end_step:
            self._simulate_until(detector.next_scan_step)
            detector.scan_vehicles()
        self._simulate_until(end_step)

    def metrics(self) -> Metrics:
        """Return the counts of collisions, teleports and gridlocks, and emissions if requested."""
        get_statistic = self.sumo.simulation.getParameter
        self.gridlock_detector.scan_vehicles()
        metrics = {
            "collisions": float(get_statistic("", "stats.safety.collisions")),
            "teleports": float(get_statistic("", "stats.teleports.total")),
            "gridlocks": float(len(self.gridlock_detector.junctions)),
        }
        if self._reports_emissions:
            metrics |= {"fuel_g": self.state.fuel_g, "co2_g": self.state.co2_g}
        return metrics

    def get_marked_vehicles(self) -> Mapping[str, str]:
        """Return the ids of the vehicles to highlight, each with its kind, such as `av`."""
        return {}

    def map(self) -> Map:
        """Return the geometry of the network that SUMO has loaded."""
        corridors = {name: dict(lanes) for name, lanes in self.corridors.items()}
        return read_map(self.sumo).model_copy(update={"corridors": corridors})

    def scene(self) -> Scene:
        """Return the current vehicles, pedestrians and signal states."""
        return read_scene(self.sumo, self.get_marked_vehicles())

    def _simulate_until(self, end_step: int) -> None:
        state = self.state
        if self._records_emissions or self.film is not None or self.step_callbacks:
            while state.step < end_step:
                self._simulate_recorded_step()
        elif end_step > state.step:
            state.simulate_steps(end_step - state.step)

    def _simulate_recorded_step(self) -> None:
        state = self.state
        state.simulate_steps(1)
        if self._records_emissions and state.step > state.first_step:
            state.record_emissions()
        if self.film is not None and state.step % math.ceil(_FRAME_INTERVAL_S / self.step_s) == 0:
            self.film.append(self.scene())
        for callback in self.step_callbacks:
            callback()
