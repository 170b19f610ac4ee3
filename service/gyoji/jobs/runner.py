"""The process that executes one job: `python -m gyoji.jobs.runner ID`.

It may be killed at any moment, and it exits when its parent does.
"""

import contextlib
import os
import sys
import threading
import time
import traceback
from pathlib import Path

from gyoji.core.card import Card
from gyoji.core.errors import GyojiError, StorageError
from gyoji.core.settings import Settings
from gyoji.evaluation.compare import evaluate_policies
from gyoji.evaluation.schemas import Evaluation
from gyoji.jobs.directories import CHECKPOINT_DIRECTORY, REPORT_FILE
from gyoji.jobs.job import EvaluateJob, EvaluationProgress
from gyoji.jobs.queue import JobQueue
from gyoji.jobs.supervisor import MEMORY_ADVICE
from gyoji.learn.progress import Progress
from gyoji.learn.training import train_policy
from gyoji.store.catalog import Catalog
from gyoji.workers.executor import open_executor

_WRITE_INTERVAL_S = 0.2


class _ProgressWriter:
    """Records the progress of job `job_id`, throttled so that disk writes do not slow the job."""

    def __init__(self, queue: JobQueue, job_id: str) -> None:
        self._repository, self._job_id = queue.repository, job_id
        self._latest: Progress | EvaluationProgress | None = None
        self._next_write_at = 0.0

    def record_progress(self, progress: Progress | EvaluationProgress) -> None:
        """Store `progress`, and write it if `_WRITE_INTERVAL_S` has passed since the last write."""
        self._latest = progress
        if time.monotonic() >= self._next_write_at:
            self.flush()

    def record_episodes(self, completed: int, total: int) -> None:
        """Record that an evaluation has run `completed` of its `total` episodes."""
        fraction = completed / total if total else 1.0
        progress = EvaluationProgress(fraction=fraction, episodes=completed, total_episodes=total)
        self.record_progress(progress)

    def flush(self) -> None:
        """Write the latest progress, if there is any."""
        if latest := self._latest:
            self._repository.update_job(self._job_id, progress=latest, fraction=latest.fraction)
        self._next_write_at = time.monotonic() + _WRITE_INTERVAL_S


def main(job_id: str) -> None:
    """Execute job `job_id`, and record its result or its failure."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    queue = JobQueue(Catalog(job_id=job_id))
    try:
        queue.record_success(job_id, _execute_job(queue, job_id))
    except GyojiError as error:
        queue.record_failure(job_id, str(error))
    except Exception as error:
        with contextlib.suppress(OSError):  # The log may be on a full disk.
            traceback.print_exc()
        queue.record_failure(job_id, _describe_failure(error, job_id))


def _describe_failure(error: Exception, job_id: str) -> str:
    # torch reports a failed allocation as a RuntimeError.
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return f"the job's process ran out of memory; {MEMORY_ADVICE}"
    if isinstance(error, OSError) and error.strerror:
        return f"{type(error).__name__}: {error.strerror}"
    return f"unexpected {type(error).__name__}: see gyoji jobs show {job_id}"


def _execute_job(queue: JobQueue, job_id: str) -> Card | Evaluation:
    job = queue.get_job(job_id)
    if job.is_request_lost:
        raise StorageError(job.error)
    request, catalog, directory = job.request, queue.catalog, queue.directories.get_path(job_id)
    ray_address, workers = queue.settings.ray_address, request.workers
    if workers and not ray_address:
        workers = min(workers, Settings.load().workers)
    writer = _ProgressWriter(queue, job_id)
    result: Card | Evaluation
    with open_executor(workers, ray_address) as executor:
        if isinstance(request, EvaluateJob):
            result = evaluate_policies(request, catalog, executor, writer.record_episodes)
            _write_report(result, catalog, directory / REPORT_FILE)
        else:
            checkpoint_directory = directory / CHECKPOINT_DIRECTORY
            result = train_policy(
                request, catalog, executor, writer.record_progress, checkpoint_directory
            )
    writer.flush()
    return result


def _write_report(evaluation: Evaluation, catalog: Catalog, path: Path) -> None:
    """Write the HTML report to `path`, then drop the timelines and images from `evaluation`."""
    from gyoji.evaluation.reports import render_html  # Imports the plotting libraries.

    with catalog.data_directory.create_staging_directory() as staging:
        (staging / path.name).write_text(render_html(evaluation), "utf-8")
        catalog.data_directory.publish_staged_directory(staging / path.name, path)
    for point in evaluation.points:
        for result in point.results.values():
            result.timeline = result.space_time_png = result.delay_map_png = None


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # The parent writes nothing, so this returns when it exits.
    os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1])
