"""A user's own scenario, as the importer has stored it."""

from dataclasses import replace
from pathlib import Path

from gyoji.core.arrays import Metrics
from gyoji.core.scenario import Scenario
from gyoji.core.task import Outcome, Workspace
from gyoji.sumo.importing.metadata import Manifest
from gyoji.sumo.state import TrafficState
from gyoji.sumo.trips import MAX_DEPART_DELAY_OPTION, DepartureTimeout, get_max_depart_delay_s
from gyoji.traffic.components import Component
from gyoji.traffic.signal_task import SignalParams, SignalTask
from gyoji_scenarios.signals.family import signal_scenario


class _DepartureTimeoutComponent(Component):
    """Applies a `DepartureTimeout` of `limit_s` seconds after every simulation step."""

    def __init__(self, limit_s: float) -> None:
        self._timeout = DepartureTimeout(limit_s)

    def prepare_steps(self, state: TrafficState, max_step_count: int) -> int:
        """Return 1 regardless of `state` and `max_step_count`: any step can have a timeout."""
        return 1

    def record_steps(self, state: TrafficState, step_count: int) -> None:
        """Discard the vehicles in `state` whose departure timed out. `step_count` is unused."""
        self._timeout.discard_overdue_vehicles(state.sumo)

    def update_metrics(self, state: TrafficState, metrics: Metrics) -> None:
        """Add the discarded vehicles to `metrics`, counted as delayed until `state.time_s`."""
        metrics |= self._timeout.include_discarded_vehicles(metrics, state.time_s)


class _UploadTask(SignalTask):
    """The signal control task for the imported files in `scenario.files`."""

    def __init__(self, scenario: Scenario, params: SignalParams, workspace: Workspace) -> None:
        assert scenario.files is not None
        self._directory = scenario.files
        manifest = Manifest.from_directory(self._directory)
        setup, limit_s = (
            manifest.to_setup(self._directory),
            get_max_depart_delay_s(manifest.options),
        )
        options = {name: v for name, v in setup.options.items() if name != MAX_DEPART_DELAY_OPTION}
        components = [] if limit_s is None else [_DepartureTimeoutComponent(limit_s)]
        duration_s = manifest.end_s - manifest.begin_s
        super().__init__(params, workspace, replace(setup, options=options), duration_s, components)

    def reset(self, seed: int) -> Outcome:
        """Start an episode with `seed`, after checking that the uploaded files still exist."""
        Manifest.from_directory(self._directory)
        return super().reset(seed)


def create_upload_scenario(scenario_id: str, directory: Path) -> Scenario:
    """Return the scenario `scenario_id`, which runs the imported files in `directory`."""
    description = "An imported SUMO scenario. Each of its signals chooses its next green."
    return signal_scenario(scenario_id, description, _UploadTask, files=directory)
