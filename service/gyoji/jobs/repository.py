"""The job records: a SQLite table that is reconciled with `jobs/`, since either may be older."""

import contextlib
import sqlite3
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from gyoji.core.errors import CapacityError, NotFoundError, StorageError
from gyoji.jobs.database import Database, begin_transaction
from gyoji.jobs.directories import LOST_RECORD_ERROR, AbortStatus, JobDirectories, Row
from gyoji.jobs.job import OPEN_STATUSES, Job, JobRequest, JobSummary
from gyoji.store.data_directory import DataDirectory, delete_path, translate_os_errors

_IS_OPEN = f"status IN {OPEN_STATUSES}"
_JSON_COLUMNS = ("request", "progress", "result")
_FALLBACK_VALUES = {
    "kind": "train",
    "scenario": "",
    "status": "failed",
    "fraction": 0.0,
    "attempts": 0,
    "created": datetime.fromtimestamp(0, UTC),
    "request": {"kind": "train", "scenario": ""},
}
"""The replacement for each column that is invalid and cannot be null."""
_WRITE_ERRORS = (OSError, sqlite3.OperationalError)
"""Suppressed for writes that a later reconciliation repeats. They do not include corruption."""


def format_current_time() -> str:
    """Return the current UTC time in ISO 8601, the format of the table's timestamps."""
    return datetime.now(UTC).isoformat()


class JobRepository:
    """The records of all jobs in `data_directory`, shared by threads and processes.

    Each change is durable when its method returns. Reading, `abort_job` and `delete_job` need no
    free space. Every method raises `StorageError` if the records cannot be used.
    """

    def __init__(self, data_directory: DataDirectory) -> None:
        self.directories = directories = JobDirectories(data_directory.path / "jobs")
        on_connect = partial(_reconcile_rows, directories=directories, compare_existing=True)
        self._database = Database(data_directory, on_connect)

    def insert_job(self, job_id: str, request: JobRequest, max_open_jobs: int | None) -> None:
        """Insert a queued job with the id `job_id` for `request`.

        Raises:
            CapacityError: `max_open_jobs` jobs are queued or running. None sets no limit.
        """
        values = (
            job_id,
            request.kind,
            request.scenario,
            format_current_time(),
            request.model_dump_json(),
        )
        statement = "INSERT OR REPLACE INTO jobs (id, kind, scenario, created, request)"
        try:
            self._enqueue_row(job_id, max_open_jobs, f"{statement} VALUES (?, ?, ?, ?, ?)", *values)
        except StorageError:
            with contextlib.suppress(OSError):  # Its `record.json` would restore the rejected job.
                delete_path(self.directories.get_path(job_id))
            raise

    def requeue_job(self, job_id: str, max_open_jobs: int | None) -> None:
        """Queue the ended job `job_id` again. `max_open_jobs` applies as in `insert_job`."""
        assignments = "status = 'queued', cancelling = 0, error = NULL, finished = NULL"
        statement = f"UPDATE jobs SET {assignments} WHERE id = ?"
        self._enqueue_row(job_id, max_open_jobs, statement, job_id)
        with translate_os_errors():
            self.directories.delete_markers(job_id)

    def update_job(self, job_id: str, **columns: object) -> None:
        """Set `columns` of job `job_id`, unless it has ended. Model values are stored as JSON."""
        values = [
            value.model_dump_json() if isinstance(value, BaseModel) else value
            for value in columns.values()
        ]
        assignments = ", ".join(f"{column} = ?" for column in columns)
        statement = f"UPDATE jobs SET {assignments} WHERE id = ? AND {_IS_OPEN}"

        def update_row(connection: sqlite3.Connection) -> None:
            with begin_transaction(connection):
                row_count = connection.execute(statement, (*values, job_id)).rowcount
                if row_count and "status" in columns:
                    with contextlib.suppress(*_WRITE_ERRORS):
                        self._copy_row(connection, job_id)

        self._database.run_operation(update_row)

    def abort_job(self, job_id: str, status: AbortStatus, error: str | None = None) -> None:
        """End job `job_id` with `status` and `error`.

        If the table cannot be written, they are recorded in a marker file instead.
        """
        try:
            self.update_job(job_id, status=status, finished=format_current_time(), error=error)
        except StorageError:
            with translate_os_errors():
                self.directories.write_marker(job_id, status, error)

    def request_cancellation(self, job_id: str) -> None:
        """Signal the supervisor of job `job_id` to stop it."""
        try:
            self.update_job(job_id, cancelling=True)
        except StorageError:
            self.abort_job(job_id, "cancelled")

    def delete_job(self, job_id: str) -> None:
        """Delete the record and the directory of job `job_id`."""
        with translate_os_errors():
            self.directories.write_tombstone(job_id)
        self._reconcile_ids()

    def read_job(self, job_id: str) -> Job:
        """Return job `job_id`, or raise `NotFoundError`.

        A nullable column with an invalid value is returned as None.
        """
        if (row := self._find_row(job_id)) is None:
            self._reconcile_ids()
            if (row := self._find_row(job_id)) is None:
                raise NotFoundError(f"there is no job {job_id[:80]!r}")
        documents = dict.fromkeys(_JSON_COLUMNS)
        for name in _JSON_COLUMNS:
            with contextlib.suppress(TypeError, ValueError):
                documents[name] = from_json(row[name])
        job = _parse_row(Job, self._apply_marker(row) | documents)
        if job.is_request_lost and job.status != "succeeded":
            job.error = LOST_RECORD_ERROR
        return job

    def list_summaries(self) -> list[JobSummary]:
        """Return a summary of every job, newest first."""
        self._reconcile_ids()
        columns = ", ".join(JobSummary.model_fields)
        rows = self._query_rows(f"SELECT {columns} FROM jobs ORDER BY created DESC, number DESC")
        return [_parse_row(JobSummary, row) for row in self._apply_markers(rows)]

    def list_open_ids(self) -> list[str]:
        """Return the ids of the queued and running jobs, oldest first."""
        return self._database.run_operation(self._select_open_ids)

    def count_jobs(self, status: str) -> int:
        """Return the number of jobs that have `status`."""
        statement = f"SELECT id, status FROM jobs WHERE status = ? OR {_IS_OPEN}"
        rows = self._apply_markers(self._query_rows(statement, status))
        return sum(row["status"] == status for row in rows)

    def is_cancelling(self, job_id: str) -> bool:
        """Return whether the cancellation of job `job_id` has been requested."""
        return bool(self._query_rows("SELECT 1 FROM jobs WHERE id = ? AND cancelling", job_id))

    def is_active(self, job_id: str) -> bool:
        """Return whether job `job_id` has not ended and its cancellation is not requested."""
        statement = f"SELECT 1 FROM jobs WHERE id = ? AND {_IS_OPEN} AND NOT cancelling"
        return bool(self._query_rows(statement, job_id)) and not self.directories.read_marker(
            job_id
        )

    def _enqueue_row(self, job_id: str, limit: int | None, statement: str, *values: str) -> None:
        """Execute `statement`, which queues job `job_id`, if fewer than `limit` jobs are open."""

        def write_row(connection: sqlite3.Connection) -> None:
            with begin_transaction(connection):
                if limit is not None and (count := len(self._select_open_ids(connection))) >= limit:
                    raise CapacityError(
                        f"{count} jobs are queued or running, the limit (GYOJI_MAX_QUEUED_JOBS)"
                    )
                connection.execute(statement, values)
                self._copy_row(connection, job_id)

        self._database.run_operation(write_row)

    def _find_row(self, job_id: str) -> Row | None:
        if not job_id.isascii():  # SQLite cannot encode a lone surrogate.
            return None
        row = self._database.run_operation(partial(_select_row, job_id=job_id))
        return row if row and not self.directories.has_tombstone(job_id) else None

    def _select_open_ids(self, connection: sqlite3.Connection) -> list[str]:
        statement = f"SELECT id, status FROM jobs WHERE {_IS_OPEN} ORDER BY created, number"
        rows = (self._apply_marker(dict(row)) for row in connection.execute(statement).fetchall())
        job_ids = (row["id"] for row in rows if row["status"] in OPEN_STATUSES)
        return [job_id for job_id in job_ids if not self.directories.has_tombstone(job_id)]

    def _apply_markers(self, rows: list[Row]) -> list[Row]:
        """Return `rows` updated from their marker files, omitting the jobs with a tombstone."""
        with translate_os_errors():
            _, removed_ids = self.directories.list_ids()
        return [self._apply_marker(row) for row in rows if row["id"] not in removed_ids]

    def _apply_marker(self, row: Row) -> Row:
        is_open = row["status"] in OPEN_STATUSES
        return row | self.directories.read_marker(row["id"]) if is_open else row

    def _copy_row(self, connection: sqlite3.Connection, job_id: str) -> None:
        if row := _select_row(connection, job_id):
            with contextlib.suppress(ValidationError):  # A damaged row must not replace its copy.
                self.directories.write_record(row)

    def _reconcile_ids(self) -> None:
        self._database.run_operation(partial(_reconcile_rows, directories=self.directories))

    def _query_rows(self, statement: str, *values: object) -> list[Row]:
        return self._database.run_operation(
            lambda connection: [dict(row) for row in connection.execute(statement, values)]
        )


def _select_row(connection: sqlite3.Connection, job_id: str) -> Row | None:
    row = connection.execute("SELECT * FROM jobs WHERE id = ?", (job_id,)).fetchone()
    return dict(row) if row else None


def _parse_row[Model: JobSummary](model: type[Model], row: Row) -> Model:
    """Parse `row` as `model`. Invalid columns are replaced, so the job can still be removed."""
    try:
        return model.model_validate(row)
    except ValidationError as error:
        invalid = {str(detail["loc"][0]) for detail in error.errors()}
    replacements = {name: _FALLBACK_VALUES.get(name) for name in invalid}
    if "status" in invalid:
        replacements["error"] = "the job's status is invalid in jobs.sqlite"
    return model.model_validate(row | replacements)


def _reconcile_rows(
    connection: sqlite3.Connection, directories: JobDirectories, *, compare_existing: bool = False
) -> None:
    """Reconcile the table on `connection` with the files in `directories`.

    It deletes the rows of removed jobs, and adds missing rows. With `compare_existing`, it also
    synchronizes each existing row with its `record.json`.
    """
    job_ids, removed_ids = directories.list_ids()
    statement = "SELECT id, status, attempts, finished, scenario FROM jobs"
    rows = {row["id"]: row for row in connection.execute(statement)}
    for job_id in removed_ids:
        with contextlib.suppress(*_WRITE_ERRORS):
            connection.execute("DELETE FROM jobs WHERE id = ?", (job_id,))
            directories.delete_tombstone(job_id)
    recorded_ids = {job_id for job_id, row in rows.items() if row["scenario"]}  # No placeholders.
    candidates = job_ids | recorded_ids if compare_existing else job_ids - recorded_ids
    outdated = [
        job_id
        for job_id in candidates - removed_ids
        if _is_out_of_sync(job_id, rows.get(job_id), directories)
    ]
    if outdated:
        with contextlib.suppress(*_WRITE_ERRORS), begin_transaction(connection):
            for job_id in outdated:
                with contextlib.suppress(OSError, ValueError):
                    _synchronize_row(connection, directories, job_id)


def _is_out_of_sync(job_id: str, row: Row | None, directories: JobDirectories) -> bool:
    if row and row["status"] == "succeeded" and directories.has_record(job_id):
        return False  # The record is final, and its result can be too large to read cheaply.
    copy = directories.read_record(job_id)
    if row is None:
        return bool(copy or directories.build_placeholder(job_id))
    return _get_recency(copy) != _get_recency(row) if copy else bool(row["scenario"])


def _synchronize_row(
    connection: sqlite3.Connection, directories: JobDirectories, job_id: str
) -> None:
    """Overwrite the older of the row and the `record.json` of job `job_id` with the newer.

    Both are read again, since other processes may have written before the transaction began.
    """
    if directories.has_tombstone(job_id):
        return
    row, copy = _select_row(connection, job_id), directories.read_record(job_id)
    if row and (not copy or _get_recency(row) >= _get_recency(copy)):
        directories.write_record(row)
    elif copy := copy or directories.build_placeholder(job_id):
        columns, parameters = ", ".join(copy), ", ".join(f":{name}" for name in copy)
        connection.execute(f"INSERT OR REPLACE INTO jobs ({columns}) VALUES ({parameters})", copy)


def _get_recency(row: Mapping[str, Any]) -> tuple[bool, str, str]:
    """Return a sort key for `row` that orders the versions of one job's record by recency.

    A placeholder row sorts first.
    """
    return bool(row["scenario"]), f"{row['attempts']!s:0>20}", str(row["finished"] or "")
