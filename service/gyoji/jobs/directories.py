"""The directory of each job: its lock, and the files that back up its row in `jobs.sqlite`.

A process may run or end a job only while it holds the `flock` on `jobs/ID/`. The kernel releases
that lock when its holders exit, so no job needs a heartbeat and none runs twice at once.

`jobs/ID/record.json` is a copy of the job's row as of its last change of status. On a full disk,
where an empty file can still be created and a directory renamed, the marker `jobs/ID/failed` or
`jobs/ID/cancelled` ends a job, and the tombstone `jobs/ID.removed` removes it.
"""

import contextlib
import fcntl
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from gyoji.jobs.job import Status
from gyoji.store import data_directory as storage

CHECKPOINT_DIRECTORY = "checkpoint"
LOG_FILE = "log"
REPORT_FILE = "report.html"
LOST_RECORD_ERROR = (
    "the job's request is missing or invalid in jobs.sqlite, so it cannot run: restore that file "
    "from a backup, or remove the job"
)

type AbortStatus = Literal["failed", "cancelled"]
type Row = dict[str, Any]

_RECORD_FILE = "record.json"
_ABORT_STATUSES: tuple[AbortStatus, ...] = ("failed", "cancelled")
_FULL_DISK_ERROR = "the data directory cannot be used: No space left on device"
_LOCK_RETRY_S = 0.02
_is_job_id = re.compile("[0-9a-f]{16}").fullmatch


@dataclass(frozen=True)
class JobLock:
    """The held lock on job `job_id`. A child process that inherits `descriptor` holds it too."""

    job_id: str
    descriptor: int


class _StoredRow(BaseModel):
    """The columns of the `jobs` table, except `number`."""

    id: str
    kind: Literal["train", "evaluate"]
    scenario: str
    status: Status
    cancelling: int = 0
    fraction: float = 0.0
    attempts: int = 0
    created: str
    started: str | None = None
    finished: str | None = None
    policy: str | None = None
    error: str | None = None
    request: str
    progress: str | None = None
    result: str | None = None


class JobDirectories:
    """The directories under `root`, one for each job."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def get_path(self, job_id: str) -> Path:
        """Return the directory of the checkpoint, report and log of job `job_id`."""
        return self._root / job_id

    def list_ids(self) -> tuple[set[str], set[str]]:
        """Return the job ids that have a directory, and those that have a tombstone."""
        names = storage.list_names(self._root)
        stems = (name.removesuffix(storage.TOMBSTONE_SUFFIX) for name in names if "." in name)
        return set(filter(_is_job_id, names)), set(filter(_is_job_id, stems))

    @contextlib.contextmanager
    def try_lock(self, job_id: str, timeout_s: float = 0.0) -> Iterator[JobLock | None]:
        """Yield the lock on job `job_id`, or None if it is not released within `timeout_s`."""
        with contextlib.ExitStack() as stack:
            with storage.translate_os_errors():
                (directory := self.get_path(job_id)).mkdir(parents=True, exist_ok=True)
                descriptor = stack.enter_context(storage.open_descriptor(directory))
            deadline = time.monotonic() + timeout_s
            while not (is_held := _try_flock(descriptor)) and time.monotonic() < deadline:
                time.sleep(_LOCK_RETRY_S)
            yield JobLock(job_id, descriptor) if is_held else None

    def is_locked(self, job_id: str) -> bool:
        """Return whether a running process holds the lock on job `job_id`."""
        try:
            with storage.open_descriptor(self.get_path(job_id)) as descriptor:
                return not _try_flock(descriptor, fcntl.LOCK_SH)
        except FileNotFoundError:
            return False

    def write_record(self, row: Row) -> None:
        """Write `row` to its job's `record.json`. Raises `ValueError` if a column is invalid."""
        content = _StoredRow.model_validate(row).model_dump_json().encode()
        storage.replace_file(self.get_path(row["id"]) / _RECORD_FILE, content)

    def read_record(self, job_id: str) -> Row | None:
        """Return the row in the `record.json` of job `job_id`, or None if missing or damaged."""
        with contextlib.suppress(OSError, ValueError):
            content = (self.get_path(job_id) / _RECORD_FILE).read_bytes()
            return _StoredRow.model_validate_json(content).model_dump() | {"id": job_id}
        return None

    def has_record(self, job_id: str) -> bool:
        """Return whether job `job_id` has a `record.json`, even a damaged one."""
        return (self.get_path(job_id) / _RECORD_FILE).exists()

    def build_placeholder(self, job_id: str) -> Row | None:
        """Return a failed row for job `job_id`, whose record is lost, so that it can be removed.

        Returns None if the job's directory has neither a log nor a damaged record.
        """
        directory = self.get_path(job_id)
        names = storage.list_names(directory)
        if LOG_FILE not in names and _RECORD_FILE not in names:
            return None
        return _StoredRow(
            id=job_id,
            kind="evaluate" if REPORT_FILE in names else "train",
            scenario="",
            status="failed",
            created=_read_modification_time(directory),
            error=LOST_RECORD_ERROR,
            request="",
        ).model_dump()

    def write_marker(self, job_id: str, status: AbortStatus, error: str | None) -> None:
        """Write a marker file that ends job `job_id` with `status` and the message `error`.

        On a full disk the marker is still created, and only `error` is lost.
        """
        marker = self.get_path(job_id) / status
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
        with storage.ignore_full_disk():
            marker.write_text(error or "", "utf-8")

    def read_marker(self, job_id: str) -> Row:
        """Return the columns that `write_marker` set for job `job_id`, or an empty dict."""
        for status in _ABORT_STATUSES:
            marker = self.get_path(job_id) / status
            with contextlib.suppress(OSError):
                content = marker.read_text("utf-8", "replace")
                error = (content or _FULL_DISK_ERROR) if status == "failed" else None
                finished = _read_modification_time(marker)
                return {"status": status, "finished": finished, "error": error}
        return {}

    def delete_markers(self, job_id: str) -> None:
        """Delete the `failed` and `cancelled` marker files of job `job_id`."""
        for status in _ABORT_STATUSES:
            storage.delete_path(self.get_path(job_id) / status)

    def write_tombstone(self, job_id: str) -> None:
        """Delete the files of job `job_id`, and mark it as removed."""
        directory = self.get_path(job_id)
        directory.mkdir(parents=True, exist_ok=True)
        storage.replace_with_tombstone(directory, self._get_tombstone(job_id))

    def has_tombstone(self, job_id: str) -> bool:
        """Return whether job `job_id` is removed, even if it still has a row."""
        return self._get_tombstone(job_id).exists()

    def delete_tombstone(self, job_id: str) -> None:
        """Delete the tombstone of job `job_id`, whose row must be deleted already."""
        storage.delete_path(self._get_tombstone(job_id))

    def _get_tombstone(self, job_id: str) -> Path:
        return self._root / f"{job_id}{storage.TOMBSTONE_SUFFIX}"


def _try_flock(descriptor: int, operation: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _read_modification_time(path: Path) -> str:
    return datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat()
