"""Supervision of job processes, in a server's threads or in the foreground of a command."""

import contextlib
import logging
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gyoji.core.card import Card
from gyoji.core.errors import GyojiError, NotFoundError, StorageError, TooLargeError
from gyoji.core.settings import Settings
from gyoji.jobs.directories import LOG_FILE, JobLock
from gyoji.jobs.job import Job, TrainJob, check_job
from gyoji.jobs.queue import IDLE_NICE, JobQueue
from gyoji.jobs.repository import format_current_time
from gyoji.learn.request import TrainRequest
from gyoji.store.catalog import Catalog
from gyoji.store.data_directory import translate_os_errors

MAX_CRASHES = 5
MEMORY_ADVICE = "lower episodes, horizon_s, batch_size, buffer_size, population or hidden"

_STATUS_POLL_INTERVAL_S = 0.1
_MEMORY_POLL_INTERVAL_S = 0.025
_QUEUE_POLL_INTERVAL_S = 0.2
_ERROR_BACKOFF_S = 5.0
_find_sizes_kb = re.compile(rb"^(?:RssAnon|VmSwap):\s+(\d+) kB", re.MULTILINE).findall

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Supervisor:
    """Starts the process of a locked job, restarts it after a crash, and stops it.

    Attributes:
        queue: The queue that holds the job.
        settings: The settings that the process inherits, including its memory limit.
        ray_address: The cluster on which the job simulates, or None for this machine.
        nice: The minimum nice value of the process, or `IDLE_NICE`.
    """

    queue: JobQueue
    settings: Settings
    ray_address: str | None
    nice: int

    def run_job(self, lock: JobLock, should_continue: Callable[[], bool]) -> None:
        """Run the job that `lock` belongs to until it ends or `should_continue` returns False.

        `should_continue` is polled. The job fails after `MAX_CRASHES` crashes, on a storage error,
        or when it exceeds its memory limit.
        """
        try:
            self._run_attempts(lock, should_continue)
        except (StorageError, TooLargeError) as error:
            if not self.queue.finalize_job(lock):
                self.queue.record_failure(lock.job_id, str(error))

    def _run_attempts(self, lock: JobLock, should_continue: Callable[[], bool]) -> None:
        crash_count = 0
        while not self.queue.finalize_job(lock) and should_continue():
            if crash_count == MAX_CRASHES:
                cause = f"its process crashed or was killed {crash_count} times; check free memory"
                self.queue.record_failure(lock.job_id, cause)
                return
            with self._start_process(lock) as process:
                while should_continue() and self.queue.repository.is_active(lock.job_id):
                    _monitor_memory(process.pid, self.settings.job_memory_mb)
                    if process.poll() is not None:
                        crash_count += 1  # If it recorded the job's end, the outer loop exits.
                        break

    @contextlib.contextmanager
    def _start_process(self, lock: JobLock) -> Iterator[subprocess.Popen[bytes]]:
        """Mark the job of `lock` as running and yield its process, which is killed on exit."""
        job = self.queue.repository.read_job(lock.job_id)
        started = job.started.isoformat() if job.started else format_current_time()
        self.queue.repository.update_job(
            job.id, status="running", attempts=job.attempts + 1, started=started
        )
        log_path = self.queue.directories.get_path(job.id) / LOG_FILE
        with translate_os_errors(), log_path.open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "gyoji.jobs.runner", job.id],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self._build_environment(),
                pass_fds=[lock.descriptor],
                process_group=0,  # Only the supervisor receives Ctrl-C.
            )
        with process:
            try:
                _lower_priority(process.pid, self.nice)
                yield process
            finally:
                process.kill()

    def _build_environment(self) -> dict[str, str]:
        values = {name: getattr(self.settings, name) for name in Settings.model_fields}
        values["home"] = self.queue.catalog.data_directory.path
        values["ray_address"] = self.ray_address or ""
        variables = {f"GYOJI_{name.upper()}": str(value) for name, value in values.items()}
        return os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path)}


class Dispatcher:
    """A context manager whose threads run queued and interrupted jobs, oldest first.

    A job that is running on exit is stopped, and later continues from its checkpoint.

    Args:
        queue: The queue to run. Its `job_slots` setting is the number of threads.
        settings: The settings that the job processes inherit.
    """

    def __init__(self, queue: JobQueue, settings: Settings) -> None:
        self._queue = queue
        options = queue.settings
        self._supervisor = Supervisor(queue, settings, options.ray_address, options.job_nice)
        self._stop_event = threading.Event()
        self._threads = [
            threading.Thread(target=self._poll_queue, name="jobs", daemon=True)
            for _ in range(options.job_slots)
        ]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        for thread in self._threads:
            thread.join()

    def _poll_queue(self) -> None:
        while not self._stop_event.is_set():
            try:
                self._run_next_job()
            except NotFoundError:
                continue  # The job was removed concurrently.
            except StorageError as error:
                _log.error("no job can be run: %s", error)
                self._stop_event.wait(_ERROR_BACKOFF_S)
            except Exception:
                _log.exception("a job could not be run; it stays in the queue")
                self._stop_event.wait(_ERROR_BACKOFF_S)

    def _run_next_job(self) -> None:
        """Run the oldest open job that is not locked, or sleep for one interval if none is."""
        for job_id in self._queue.repository.list_open_ids():
            with self._queue.directories.try_lock(job_id) as lock:
                if lock:
                    self._supervisor.run_job(lock, lambda: not self._stop_event.is_set())
                    return
        self._stop_event.wait(_QUEUE_POLL_INTERVAL_S)


def train_in_foreground(
    catalog: Catalog,
    request: TrainRequest,
    on_change: Callable[[Job], None],
    ray_address: str | None = None,
) -> Card:
    """Run a training job without a server, and return the stored policy's card.

    Other processes can list and cancel the job, and it can be resumed. Ctrl-C cancels it.

    Args:
        catalog: Resolves the names in `request`, and stores the policy.
        request: The training request.
        on_change: Receives the job each time that it changes.
        ray_address: The cluster on which to simulate, or None for this machine.

    Raises:
        GyojiError: `request` is invalid, or the job failed or was cancelled.
    """
    queue = JobQueue(catalog)
    with queue.submit_and_lock(check_job(TrainJob(kind="train", **dict(request)), catalog)) as lock:
        job = _run_in_foreground(queue, lock, on_change, ray_address)
    if job.status == "failed" and job.progress is None and not queue.read_log(job.id):
        queue.remove_job(job.id)  # It was rejected before it began, so there is nothing to resume.
        raise GyojiError(job.error)
    card = _check_succeeded(job).result
    assert isinstance(card, Card)
    return card


def resume_in_foreground(
    queue: JobQueue, job_id: str, on_change: Callable[[Job], None], ray_address: str | None = None
) -> Job:
    """Run a cancelled, failed, interrupted or queued job to its end, and return it.

    Args:
        queue: The queue that holds the job.
        job_id: The job to run. Ctrl-C cancels it.
        on_change: Receives the job each time that it changes.
        ray_address: The cluster on which to simulate, or None for this machine.

    Raises:
        GyojiError: The job cannot be resumed, or it failed or was cancelled.
    """
    with queue.resume_and_lock(job_id) as lock:
        return _check_succeeded(_run_in_foreground(queue, lock, on_change, ray_address))


def _run_in_foreground(
    queue: JobQueue, lock: JobLock, on_change: Callable[[Job], None], ray_address: str | None
) -> Job:
    latest = queue.get_job(lock.job_id)

    def report_change() -> bool:
        nonlocal latest
        if (job := queue.get_job(lock.job_id)) != latest:
            on_change(latest := job)
        return True

    try:
        settings = Settings.load(workers=latest.request.workers)
        Supervisor(queue, settings, ray_address, nice=0).run_job(lock, report_change)
    except KeyboardInterrupt:
        queue.repository.request_cancellation(lock.job_id)
        queue.finalize_job(lock)
    report_change()
    return latest


def _check_succeeded(job: Job) -> Job:
    if job.status != "succeeded":
        outcome = f"failed: {job.error}" if job.error else "was cancelled"
        raise GyojiError(f"job {job.id} {outcome}\nTo continue: gyoji jobs resume {job.id}")
    return job


def _lower_priority(pid: int, nice: int) -> None:
    """Raise the nice value of process `pid` to at least `nice`, and maximize its OOM score.

    The workers that it starts later inherit both.
    """
    os.setpriority(os.PRIO_PROCESS, pid, max(os.getpriority(os.PRIO_PROCESS, 0), nice))
    if nice == IDLE_NICE and sys.platform == "linux":
        # Even at nice 19 a process may finish its time slice while a request waits for the core.
        with contextlib.suppress(OSError):  # Some container sandboxes have no idle class.
            os.sched_setscheduler(pid, os.SCHED_IDLE, os.sched_param(0))
    with contextlib.suppress(OSError):
        Path(f"/proc/{pid}/oom_score_adj").write_text("1000")


def _monitor_memory(pid: int, limit_mb: int) -> None:
    """Sleep for one status interval, and raise `TooLargeError` if `pid` exceeds `limit_mb`.

    `RLIMIT_DATA` is not used because it counts untouched mappings, such as thread stacks and an
    empty replay buffer, and native libraries abort without a cause when it denies an allocation.
    """
    deadline = time.monotonic() + _STATUS_POLL_INTERVAL_S
    while time.monotonic() < deadline:
        if (used_mb := _read_memory_mb(pid)) > limit_mb:
            raise TooLargeError(
                f"the job's process used {used_mb:,} MB of memory, and the limit is "
                f"{limit_mb:,} MB (GYOJI_JOB_MEMORY_MB); {MEMORY_ADVICE}"
            )
        time.sleep(_MEMORY_POLL_INTERVAL_S)


def _read_memory_mb(pid: int) -> int:
    """Return the resident and swapped private memory of process `pid` in MB; 0 without `/proc`."""
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
    except OSError:
        return 0
    return sum(map(int, _find_sizes_kb(status))) >> 10
