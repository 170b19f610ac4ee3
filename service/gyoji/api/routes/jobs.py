"""The routes `/v1/jobs`: training and evaluation jobs, which persist across server restarts."""

import asyncio
import contextlib
import functools
import math
from collections.abc import AsyncIterable, AsyncIterator
from typing import Annotated, get_args

from fastapi import APIRouter, Body, Depends, FastAPI, Query, Request, Response
from fastapi.openapi.models import Example
from fastapi.responses import HTMLResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from prometheus_client import Gauge

from gyoji.api.routing import ServiceDep
from gyoji.api.service import Service
from gyoji.core.errors import NotFoundError, StorageError
from gyoji.evaluation.reports import render_approaches_csv, render_csv
from gyoji.jobs.job import EvaluateJob, Job, JobSummary, Status, TrainJob, check_job
from gyoji.jobs.queue import JobQueue
from gyoji.jobs.supervisor import Dispatcher

_POLL_INTERVAL_S = 0.25
_EXAMPLES = {
    "train": Example(value={"kind": "train", "scenario": "ring", "name": "my-ring", "minutes": 1}),
    "evaluate": Example(
        value={"kind": "evaluate", "scenario": "ring", "policies": ["uncontrolled", "random"]}
    ),
}


class CsvResponse(Response):
    """A response whose body is CSV text."""

    media_type = "text/csv"


@contextlib.asynccontextmanager
async def _run_dispatcher(app: FastAPI) -> AsyncIterator[None]:
    """Open the job queue as `app.state.jobs`, and run its jobs for the lifespan of `app`."""
    service: Service = app.state.service
    queue = app.state.jobs = JobQueue(service.catalog)
    gauge = Gauge("gyoji_jobs", "Jobs by status.", ["status"], registry=service.metrics.registry)
    for status in get_args(Status.__value__):
        gauge.labels(status).set_function(functools.partial(_count_jobs, queue, status))
    with Dispatcher(queue, service.settings):
        yield


def _count_jobs(queue: JobQueue, status: Status) -> float:
    """Return the number of jobs in `queue` with `status`.

    A storage error gives NaN, so that `/metrics` still responds.
    """
    try:
        return queue.repository.count_jobs(status)
    except StorageError:
        return math.nan


async def _get_queue(request: Request) -> JobQueue:
    queue: JobQueue = request.app.state.jobs
    return queue


QueueDep = Annotated[JobQueue, Depends(_get_queue)]
router = APIRouter(prefix="/v1/jobs", tags=["jobs"], lifespan=_run_dispatcher)


@router.post("", status_code=202)
def submit_job(
    request: Annotated[
        TrainJob | EvaluateJob, Body(discriminator="kind", openapi_examples=_EXAMPLES)
    ],
    queue: QueueDep,
    service: ServiceDep,
    response: Response,
) -> Job:
    """Queue a job on `scenario`, and return it. Its URL is in the `Location` header.

    `kind` is `train` to train a policy, or `evaluate` to compare `policies`. An accepted job is
    persisted, so it is not lost if any process crashes.
    """
    job = queue.submit_job(check_job(request, service.catalog, service.pool))
    response.headers["Location"] = f"{router.prefix}/{job.id}"
    return job


@router.get("")
def list_jobs(queue: QueueDep, status: Status | None = None) -> list[JobSummary]:
    """List all jobs, or those with `status`, newest first."""
    return [job for job in queue.list_jobs() if status in (None, job.status)]


@router.get("/{id}")
def get_job(id: str, queue: QueueDep) -> Job:
    """Return the status, progress, learning curve and result of the job `id`."""
    return queue.get_job(id)


@router.delete("/{id}")
def cancel_job(
    id: str,
    queue: QueueDep,
    purge: Annotated[bool, Query(description="Also delete the job's record and files.")] = False,
) -> Job:
    """Cancel the job `id`, unless it has ended. Its checkpoint is kept unless `purge` is set."""
    return queue.remove_job(id) if purge else queue.cancel_job(id)


@router.post("/{id}/resume", status_code=202)
def resume_job(id: str, queue: QueueDep) -> Job:
    """Requeue the failed or cancelled job `id`. Training continues from its checkpoint."""
    return queue.resume_job(id)


@router.get("/{id}/events", response_class=EventSourceResponse)
async def follow_job(
    job: Annotated[Job, Depends(get_job)], queue: QueueDep, service: ServiceDep
) -> AsyncIterable[ServerSentEvent]:
    """Stream the state of the job `id` as server-sent events.

    While the job has not ended, a `progress` event is sent immediately and after each change. The
    last event is `end`.
    """
    last_sent = None
    while not job.ended:
        if job != last_sent:
            yield ServerSentEvent(event="progress", data=(last_sent := job))
        await asyncio.sleep(_POLL_INTERVAL_S)
        if service.is_shutting_down:
            return
        try:
            job = await asyncio.to_thread(queue.get_job, job.id)
        except NotFoundError:  # The job was cancelled and purged between two polls.
            job = job.model_copy(update={"status": "cancelled"})
    yield ServerSentEvent(event="end", data=job)


@router.get("/{id}/report", response_class=HTMLResponse)
def get_report(id: str, queue: QueueDep) -> Response:
    """Return the report of the evaluation job `id`, as a self-contained HTML page."""
    return HTMLResponse(queue.read_report(id))


@router.get("/{id}/episodes.csv", response_class=CsvResponse)
def get_episodes(id: str, queue: QueueDep) -> Response:
    """Return the results of the evaluation job `id` as CSV, with a row for each episode."""
    return CsvResponse(render_csv(queue.get_evaluation(id)))


@router.get("/{id}/approaches.csv", response_class=CsvResponse)
def get_approaches(id: str, queue: QueueDep) -> Response:
    """Return the results of the evaluation job `id` as CSV, by junction and approach."""
    return CsvResponse(render_approaches_csv(queue.get_evaluation(id)))
