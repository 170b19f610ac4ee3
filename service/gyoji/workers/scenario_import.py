"""Importing a user's scenario. Every step runs in a worker, which a bad file may crash or hang."""

import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from gyoji.core.errors import ConflictError, InvalidInputError, SimulationError, TooLargeError
from gyoji.store.catalog import Catalog
from gyoji.sumo.importing.dry_run import execute_dry_run, finalize_import
from gyoji.sumo.importing.metadata import Report
from gyoji.sumo.importing.staging import StagedScenario, stage_scenario
from gyoji.workers.pool import Pool

_MAX_CAUSE_CHARACTERS = 600


def import_scenario(
    pool: Pool, catalog: Catalog, name: str, sources: Sequence[Path], config: str | None = None
) -> Report:
    """Sanitize, dry-run and store a scenario. On any error, nothing is stored.

    Args:
        pool: The pool whose workers read and run the files.
        catalog: The catalog in which to store the scenario.
        name: The new scenario's id.
        sources: The files, directories or zip archives that hold the scenario.
        config: The SUMO configuration to use, if `sources` holds several.

    Raises:
        ConflictError: `name` is in use.
        InvalidInputError: A file is invalid, or SUMO fails on it. The message names the file.
        TooLargeError: The scenario exceeds a size, time or memory limit.
    """
    if name in catalog.list_built_in_scenario_ids():
        raise ConflictError(f"name: {name!r} is a built-in scenario; choose another")
    sources = [source.expanduser().absolute() for source in sources]
    return catalog.uploads.add_scenario(name, partial(_write_scenario, pool, sources, config))


def _write_scenario(pool: Pool, sources: list[Path], config: str | None, directory: Path) -> Report:
    try:
        staged = _run_with_limits(pool, stage_scenario, sources, config, directory)
    except SimulationError as error:
        raise InvalidInputError(f"the upload cannot be read: {error}") from error
    try:
        dry_run = _run_with_limits(
            pool, execute_dry_run, staged, directory, len(staged.source_names)
        )
        return _run_with_limits(pool, finalize_import, staged, dry_run, directory)
    except SimulationError as error:
        file_name = _find_failing_file(pool, staged, directory, str(error))
        raise InvalidInputError(f"{file_name}: {_format_cause(str(error), staged)}") from error


def _run_with_limits[*Args, R](pool: Pool, function: Callable[[*Args], R], *arguments: *Args) -> R:
    """Return `function(*arguments)`, called in a new worker of `pool`.

    Raises:
        TooLargeError: The call exceeded `load_timeout_s` or `worker_memory_mb`.
    """
    start_s, settings = time.monotonic(), pool.settings
    try:
        return pool.run_function(function, *arguments)
    except SimulationError as error:
        if time.monotonic() - start_s >= settings.load_timeout_s:
            limit = f"{settings.load_timeout_s:g} s (GYOJI_LOAD_TIMEOUT_S)"
        elif "bad_alloc" in str(error) or "MemoryError" in str(error):
            limit = f"{settings.worker_memory_mb} MB (GYOJI_WORKER_MEMORY_MB)"
        else:
            raise
        raise TooLargeError(f"the scenario's import and dry run exceed {limit}") from None


def _find_failing_file(pool: Pool, staged: StagedScenario, directory: Path, message: str) -> str:
    """Return the name of the first file of `staged` that causes the error `message`.

    SUMO's own errors seldom name the file, so this bisects the files in `directory` with dry runs
    on `pool`.
    """

    def reproduces_failure(file_count: int, candidate: StagedScenario = staged) -> bool:
        try:
            _run_with_limits(pool, execute_dry_run, candidate, directory, file_count)
        except SimulationError as error:
            return str(error) == message
        return False

    names = list(staged.source_names.values())
    index = bisect_left(range(1, len(names)), True, key=reproduces_failure)
    if index == 0 and staged.configuration.name and staged.manifest.options:
        manifest = staged.manifest.model_copy(update={"options": {}})
        if not reproduces_failure(1, replace(staged, manifest=manifest)):
            return staged.configuration.name
    return names[index]


def _format_cause(message: str, staged: StagedScenario) -> str:
    """Return SUMO's error `message`, truncated, with the original file names from `staged`."""
    if "worker crashed" in message:
        return "SUMO crashes on this file; if it was edited by hand, save it again with netedit"
    for stored_name, original_name in staged.source_names.items():
        message = message.replace(f"'{stored_name}'", f"'{original_name}'")
    return message[:_MAX_CAUSE_CHARACTERS] + ("…" if message[_MAX_CAUSE_CHARACTERS:] else "")
