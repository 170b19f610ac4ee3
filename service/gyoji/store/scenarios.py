"""Uploaded scenarios, each in an immutable directory `scenarios/NAME/TOKEN/`.

Each import gets a new token, so a reused name never resolves to an earlier directory, of which
workers and other machines may still hold a copy. `NAME/report.json` records the token too, since
copying `scenarios/` over an earlier copy can leave several.
"""

import contextlib
import logging
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path

from pydantic import BaseModel
from pydantic_core import to_json

from gyoji.core import plugins
from gyoji.core.errors import (
    ConflictError,
    EnvExpiredError,
    NotFoundError,
    StorageError,
    describe_unknown_name,
)
from gyoji.core.scenario import Scenario
from gyoji.store import data_directory as storage
from gyoji.sumo.importing.metadata import Manifest, Report

_REPORT_FILE = "report.json"
_is_token = re.compile("[0-9a-f]{16}").fullmatch

_log = logging.getLogger(__name__)


class _ReportOrigin(BaseModel):
    """The field of `report.json` that names the directory which the report describes."""

    token: str


class ScenarioStore:
    """The uploaded scenarios in `data_directory`."""

    def __init__(self, data_directory: storage.DataDirectory) -> None:
        self._data_directory = data_directory
        self._root = data_directory.path / "scenarios"
        self._tombstone = self._root / storage.TOMBSTONE_SUFFIX

    def list_ids(self) -> list[str]:
        """Return the sorted ids of all uploads, including damaged ones."""
        return sorted(filter(self._has_scenario, storage.list_names(self._root)))

    def find_scenario(self, scenario_id: str) -> Scenario | None:
        """Return the upload `scenario_id`, or None. Raises `StorageError` if it is damaged."""
        if not self._has_scenario(scenario_id):
            return None
        directory = self._root / scenario_id / self._select_token(scenario_id)
        try:
            Manifest.from_directory(directory)
        except (EnvExpiredError, OSError, ValueError) as error:
            if not self._has_scenario(scenario_id):  # It was removed concurrently.
                return None
            cause = f"{directory.name}/manifest.json is missing or invalid"
            raise _build_damage_error(scenario_id, cause) from error
        return plugins.load_uploaded_scenario(scenario_id, directory)

    def iter_scenarios(self) -> Iterator[Scenario]:
        """Yield each intact upload, and log a warning for each damaged one."""
        for scenario_id in self.list_ids():
            try:
                if scenario := self.find_scenario(scenario_id):
                    yield scenario
            except StorageError as error:
                _log.warning("%s", error)

    def read_report(self, scenario_id: str) -> Report | None:
        """Return the import report of `scenario_id`, or None if the report is damaged.

        A damaged report is not an error, because episodes do not read it.

        Raises:
            NotFoundError: There is no such upload.
        """
        path = self._get_directory(scenario_id) / _REPORT_FILE
        try:
            return Report.model_validate_json(path.read_bytes())
        except OSError, ValueError:
            _log.warning("%s is missing or invalid; import the scenario again to restore it", path)
            return None

    def add_scenario(self, name: str, write_files: Callable[[Path], Report]) -> Report:
        """Store an upload atomically, and return its import report.

        Args:
            name: The id of the new scenario.
            write_files: Writes the scenario into an empty directory, and returns the report.
                If it raises, nothing is stored.

        Raises:
            InvalidInputError: `name` is invalid.
            ConflictError: An upload named `name` exists.
            StorageError: The files cannot be written, or would exceed the quota.
        """
        self._check_name_unused(storage.check_name("name", name))
        with self._data_directory.create_staging_directory() as staging:
            staged, token = staging / "scenario", secrets.token_hex(8)
            (staged / token).mkdir(parents=True)
            report = write_files(staged / token)
            content = to_json(report.model_dump(mode="json") | {"token": token}, indent=2)
            (staged / _REPORT_FILE).write_bytes(content)
            with self._data_directory.acquire_lock():
                self._check_name_unused(name)
                storage.delete_path(self._tombstone)
                if (self._root / name).exists():  # Unrelated files, which must not be deleted.
                    storage.quarantine_path(self._root / name)
                self._data_directory.publish_staged_directory(staged, self._root / name)
        return report

    def remove_scenario(self, scenario_id: str) -> None:
        """Delete the upload `scenario_id`. This needs no free space, and stops no episode.

        Raises:
            ConflictError: The scenario is built in.
            NotFoundError: There is no such upload.
        """
        if scenario_id in plugins.list_scenario_ids():
            raise ConflictError(
                f"scenario {scenario_id!r} is built in; only uploads can be removed"
            )
        with storage.translate_os_errors(), self._data_directory.acquire_lock():
            storage.replace_with_tombstone(self._get_directory(scenario_id), self._tombstone)
            storage.delete_path(self._tombstone)

    def _has_scenario(self, name: str) -> bool:
        entries = storage.list_names(self._root / name) if storage.is_valid_name(name) else []
        return _REPORT_FILE in entries or any(map(_is_token, entries))

    def _select_token(self, name: str) -> str:
        tokens = sorted(filter(_is_token, storage.list_names(self._root / name)))
        if len(tokens) == 1:
            return tokens[0]
        if not tokens:
            raise _build_damage_error(name, "the directory with its files is missing")
        with contextlib.suppress(OSError, ValueError):
            content = (self._root / name / _REPORT_FILE).read_bytes()
            if (token := _ReportOrigin.model_validate_json(content).token) in tokens:
                return token
        raise StorageError(
            f"scenarios/{name} holds {len(tokens)} imports ({', '.join(tokens)}), and its "
            f"{_REPORT_FILE} names none of them: delete all but one of those directories"
        )

    def _get_directory(self, scenario_id: str) -> Path:
        if not self._has_scenario(scenario_id):
            raise NotFoundError(
                describe_unknown_name("uploaded scenario", scenario_id, self.list_ids())
            )
        return self._root / scenario_id

    def _check_name_unused(self, name: str) -> None:
        if self._has_scenario(name):
            raise ConflictError(
                f"name: {name!r} is already in use; remove that scenario, or choose another name"
            )


def _build_damage_error(name: str, cause: str) -> StorageError:
    return StorageError(
        f"the upload in scenarios/{name} is damaged: {cause}; restore it from a backup, "
        "or remove it and import it again"
    )
