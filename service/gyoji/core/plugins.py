"""Discovery of the scenarios that installed packages register as entry points."""

import logging
from collections.abc import Callable
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from gyoji.core.errors import UnavailableError
from gyoji.core.scenario import Scenario

_log = logging.getLogger(__name__)


@cache
def _find_entry_points(group: str) -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=group)}


def list_scenario_ids() -> list[str]:
    """Return the sorted ids of the installed scenarios, without importing any of them."""
    return sorted(_find_entry_points("gyoji.scenarios"))


@cache
def load_scenario(scenario_id: str) -> Scenario:
    """Import the installed scenario `scenario_id`. Raises `UnavailableError` if that fails."""
    try:
        scenario: Scenario = _find_entry_points("gyoji.scenarios")[scenario_id].load()
    except Exception as error:
        raise UnavailableError(f"scenario {scenario_id!r} cannot be loaded: {error!r}") from error
    return scenario


@cache
def load_all_scenarios() -> tuple[Scenario, ...]:
    """Import every installed scenario. A plug-in that fails to load is logged and skipped."""
    scenarios = []
    for scenario_id in list_scenario_ids():
        try:
            scenarios.append(load_scenario(scenario_id))
        except UnavailableError as error:
            _log.warning("%s", error)
    return tuple(scenarios)


def load_uploaded_scenario(scenario_id: str, directory: Path) -> Scenario:
    """Return a scenario named `scenario_id` that runs the imported files in `directory`."""
    factory: Callable[[str, Path], Scenario] = _find_entry_points("gyoji.tasks")["upload"].load()
    return factory(scenario_id, directory)
