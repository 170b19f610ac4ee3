"""The routes for monitoring: the liveness probe, the readiness probe and Prometheus metrics."""

import asyncio

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel

from gyoji.api.routing import ServiceDep
from gyoji.core.errors import UnavailableError

router = APIRouter(tags=["operations"])


class HealthStatus(BaseModel):
    """The response of a successful probe."""

    status: str = "ok"


@router.get("/healthz")
async def get_health() -> HealthStatus:
    """Report that the server process is alive."""
    return HealthStatus()


@router.get("/readyz")
async def get_readiness(service: ServiceDep) -> HealthStatus:
    """Report whether the server is ready for requests.

    The response is 503 if the server is shutting down, the data directory is missing, or the
    scratch directory is not writable.
    """
    if service.is_shutting_down:
        raise UnavailableError("the server is shutting down")
    if not service.catalog.data_directory.path.is_dir():
        raise UnavailableError("the data directory is missing")
    await asyncio.to_thread(service.pool.scratch.check_writable)
    return HealthStatus()


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics(service: ServiceDep) -> Response:
    """Return the server's metrics in Prometheus's text format."""
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)
