"""The job queue, which any process that uses the data directory may read and change."""

import contextlib
import re
import secrets
import shutil
from collections.abc import Iterator

from pydantic import Field

from gyoji.core.card import Card
from gyoji.core.errors import ConflictError, NotFoundError, StorageError
from gyoji.core.settings import BaseGyojiSettings
from gyoji.evaluation.schemas import Evaluation
from gyoji.jobs.directories import CHECKPOINT_DIRECTORY, LOG_FILE, REPORT_FILE, JobLock
from gyoji.jobs.job import Job, JobRequest, JobSummary
from gyoji.jobs.repository import JobRepository, format_current_time
from gyoji.store.catalog import Catalog
from gyoji.store.data_directory import translate_os_errors

IDLE_NICE = 20
"""One above the highest nice value. It selects Linux's `SCHED_IDLE` scheduling class."""

_CANCEL_TIMEOUT_S = 10.0
_LOCK_TIMEOUT_S = 2.0
_is_html_document = re.compile(r"<!doctype html>.*</html>\s*", re.DOTALL).fullmatch


class JobSettings(BaseGyojiSettings):
    """The operator's settings for how many jobs a server accepts, and where it runs them."""

    max_queued_jobs: int = Field(100, ge=1, le=100_000)
    """The limit on jobs that are queued or running."""
    job_slots: int = Field(1, ge=0, le=64)
    """The number of jobs that this server runs concurrently. With 0 it only queues them."""
    job_nice: int = Field(IDLE_NICE, ge=0, le=IDLE_NICE)
    ray_address: str | None = None
    """The cluster on which this server's jobs simulate. No request can override it."""


class JobQueue:
    """The state transitions of the jobs in `catalog`'s data directory. `Supervisor` runs them.

    A method that takes a `job_id` raises `NotFoundError` if there is no such job.
    """

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.settings = JobSettings.load()
        self.repository = JobRepository(catalog.data_directory)
        self.directories = self.repository.directories

    def submit_job(self, request: JobRequest) -> Job:
        """Queue `request`, which `check_job` has validated, and return the new job.

        Raises:
            CapacityError: `max_queued_jobs` jobs are queued or running.
            StorageError: The job cannot be written, or the data directory exceeds its quota.
        """
        job_id = self._create_job_id()
        self.repository.insert_job(job_id, request, self.settings.max_queued_jobs)
        return self.get_job(job_id)

    @contextlib.contextmanager
    def submit_and_lock(self, request: JobRequest) -> Iterator[JobLock]:
        """Add a job for `request`, ignoring `max_queued_jobs`, and yield the lock to run it."""
        with self._acquire_lock(self._create_job_id()) as lock:
            self.repository.insert_job(lock.job_id, request, None)
            yield lock

    def resume_job(self, job_id: str) -> Job:
        """Queue the failed or cancelled job `job_id` to continue from its checkpoint.

        Raises:
            ConflictError: The job is running, has succeeded, or has lost its request.
            CapacityError: `max_queued_jobs` jobs are queued or running.
        """
        if self._get_resumable_job(job_id).ended:
            with self._acquire_lock(job_id):
                self._requeue_job(job_id, self.settings.max_queued_jobs)
        return self.get_job(job_id)

    @contextlib.contextmanager
    def resume_and_lock(self, job_id: str) -> Iterator[JobLock]:
        """Resume job `job_id`, ignoring `max_queued_jobs`, and yield the lock to run it."""
        with self._acquire_lock(self._get_resumable_job(job_id).id) as lock:
            self._requeue_job(job_id, None)
            yield lock

    def cancel_job(self, job_id: str) -> Job:
        """Stop job `job_id`, keeping its checkpoint, and return it. An ended job is unchanged."""
        if not self.get_job(job_id).ended:
            self.repository.request_cancellation(job_id)
            with self.directories.try_lock(job_id, _CANCEL_TIMEOUT_S) as lock:
                if lock:
                    self.finalize_job(lock)
        return self.get_job(job_id)

    def remove_job(self, job_id: str) -> Job:
        """Cancel job `job_id`, delete its record and files, and return it. Its policy is kept."""
        job = self.cancel_job(job_id)
        with self._acquire_lock(job_id):
            self.repository.delete_job(job_id)
        return job

    def get_job(self, job_id: str) -> Job:
        """Return job `job_id`. Its status is `queued` if the process that ran it has died."""
        return self._correct_status(self.repository.read_job(job_id))

    def list_jobs(self) -> list[JobSummary]:
        """Return a summary of every job, newest first."""
        return [self._correct_status(job) for job in self.repository.list_summaries()]

    def get_evaluation(self, job_id: str) -> Evaluation:
        """Return the result of the evaluation job `job_id`.

        Raises:
            NotFoundError: It is a training job.
            ConflictError: It has not succeeded.
            StorageError: Its result is damaged.
        """
        job = self.get_job(job_id)
        if job.kind != "evaluate":
            raise NotFoundError(f"job {job.id} trains a policy; only an evaluation has a report")
        if isinstance(job.result, Evaluation):
            return job.result
        if job.status == "succeeded":
            raise StorageError(f"the result of job {job.id} is damaged; submit the job again")
        raise ConflictError(f"job {job.id} has no result: its status is {job.status}")

    def read_report(self, job_id: str) -> bytes:
        """Return the HTML report of job `job_id`.

        Raises the errors of `get_evaluation`, and `StorageError` if the report is damaged.
        """
        self.get_evaluation(job_id)
        with translate_os_errors(), contextlib.suppress(FileNotFoundError, UnicodeDecodeError):
            content = (self.directories.get_path(job_id) / REPORT_FILE).read_bytes()
            if _is_html_document(content.decode()) and b"\0" not in content:
                return content
        raise StorageError(
            f"jobs/{job_id}/{REPORT_FILE} is missing or damaged: restore it or submit the job "
            "again; its figures are still in the job's result and in episodes.csv"
        )

    def read_log(self, job_id: str) -> str:
        """Return the standard output and error of the processes of job `job_id`."""
        path = self.directories.get_path(self.get_job(job_id).id) / LOG_FILE
        with translate_os_errors():
            return path.read_text(errors="replace") if path.is_file() else ""

    def finalize_job(self, lock: JobLock) -> bool:
        """Record a success or a cancellation that the job's process did not record itself.

        Args:
            lock: The held lock on the job.

        Returns:
            Whether the job has ended.
        """
        job = self.repository.read_job(lock.job_id)
        if job.ended:
            return True
        try:
            if job.attempts and (card := self.catalog.stored_policies.find_job_card(job.id)):
                self.record_success(job.id, card)
                return True
        except StorageError as error:
            self.record_failure(job.id, str(error))
            return True
        if is_cancelling := self.repository.is_cancelling(job.id):
            self.repository.abort_job(job.id, "cancelled")
        return is_cancelling

    def record_success(self, job_id: str, result: Card | Evaluation) -> None:
        """Mark job `job_id` as succeeded with `result`, and delete its checkpoint."""
        shutil.rmtree(self.directories.get_path(job_id) / CHECKPOINT_DIRECTORY, ignore_errors=True)
        policy, finished = result.ref if isinstance(result, Card) else None, format_current_time()
        self.repository.update_job(
            job_id,
            status="succeeded",
            finished=finished,
            fraction=1.0,
            policy=policy,
            result=result,
        )

    def record_failure(self, job_id: str, cause: str) -> None:
        """Mark job `job_id` as failed with the message `cause`. Its checkpoint is kept."""
        self.repository.abort_job(job_id, "failed", cause.encode(errors="replace").decode())

    def _create_job_id(self) -> str:
        self.catalog.data_directory.check_quota()
        return secrets.token_hex(8)

    def _get_resumable_job(self, job_id: str) -> Job:
        job = self.get_job(job_id)
        if job.status in ("running", "succeeded"):
            raise ConflictError(f"job {job.id} cannot be resumed: its status is {job.status}")
        if job.is_request_lost:
            raise ConflictError(f"job {job.id} cannot be resumed: {job.error}")
        return job

    def _requeue_job(self, job_id: str, max_open_jobs: int | None) -> None:
        # The status is read again under the lock, as another process may have finished the job.
        if self.repository.read_job(job_id).status in ("failed", "cancelled"):
            self.repository.requeue_job(job_id, max_open_jobs)

    @contextlib.contextmanager
    def _acquire_lock(self, job_id: str) -> Iterator[JobLock]:
        with self.directories.try_lock(job_id, _LOCK_TIMEOUT_S) as lock:
            if lock is None:
                raise ConflictError(f"job {job_id} is locked by another process")
            yield lock

    def _correct_status[AnyJob: JobSummary](self, job: AnyJob) -> AnyJob:
        if job.status == "running" and not self.directories.is_locked(job.id):
            job.status = "queued"
        return job
