"""Assembly of the ASGI application: the routers, the OpenAPI document and the web page's files."""

from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi_offline import FastAPIOffline
from starlette.formparsers import MultiPartParser
from starlette.requests import HTTPConnection
from starlette.staticfiles import StaticFiles

from gyoji.api.middleware import RequestMiddleware
from gyoji.api.responses import (
    EXPECTED_ERRORS,
    PROBLEM_MEDIA_TYPE,
    ProblemDetails,
    build_error_response,
)
from gyoji.api.routes import (
    envs,
    jobs,
    open_inference,
    openenv,
    policies,
    probes,
    scenarios,
    streams,
)
from gyoji.api.routing import DirectRoute
from gyoji.api.service import Service

_MAX_FORM_FIELDS = 16
# Each of a form's 1,000 files stays in memory up to this size, and FastAPI has no option for it.
MultiPartParser.spool_max_size = 16 << 10

_PAGE_HEADERS = {
    # Nothing loads from another origin. Plotly needs inline styles; no script is inline.
    "Content-Security-Policy": (
        "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
        "object-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_PROBLEM_CONTENT = {PROBLEM_MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/ProblemDetails"}}}
_ERROR_RESPONSES = {
    "4XX": {"description": "Client error; `detail` gives the cause.", "content": _PROBLEM_CONTENT},
    "5XX": {"description": "Server error; `detail` gives the cause.", "content": _PROBLEM_CONTENT},
}


def create_app(service: Service) -> RequestMiddleware:
    """Return the ASGI application that serves `service`, wrapped in its middleware."""
    app = FastAPIOffline(
        title="gyoji",
        summary="Traffic control on SUMO: simulations, hosted policies and training.",
        version=version("gyoji"),
        redoc_url=None,
        form_limits={"max_fields": _MAX_FORM_FIELDS},
        static_url="/docs/files",
        swagger_ui_parameters={"validatorUrl": None},
        lifespan=lambda _: service.run_lifespan(),
        exception_handlers=dict.fromkeys((*EXPECTED_ERRORS, Exception), _handle_error),
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    routers = (  # Routes are matched in order, so the most frequently called come first.
        policies.act_router,
        envs.env_router,
        envs.batch_router,
        open_inference.router,
        openenv.router,
        streams.router,
        policies.router,
        jobs.router,
        scenarios.router,
        probes.router,
        _create_page_router(),
    )
    for router in routers:
        app.include_router(router)
    generate_openapi = app.openapi
    app.openapi = lambda: _extend_openapi(generate_openapi())  # type: ignore[method-assign]
    routes = [route for router in routers for route in router.routes]
    direct_routes = [route for route in routes if isinstance(route, DirectRoute)]
    return RequestMiddleware(service, app, direct_routes)


async def _handle_error(connection: HTTPConnection, error: Exception) -> Response:
    return build_error_response(connection.scope, error)


def _extend_openapi(document: dict[str, Any]) -> dict[str, Any]:
    """Add the bearer token scheme to the OpenAPI `document`, in place, and return it.

    FastAPI's validation error schemas are replaced by `ProblemDetails`.
    """
    components = document["components"]
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"token": []}, {}]
    components["schemas"]["ProblemDetails"] = ProblemDetails.model_json_schema()
    for unused_name in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(unused_name, None)
    for operations in document["paths"].values():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"].update(_ERROR_RESPONSES)
    return document


def _create_page_router() -> APIRouter:
    """Return the router that serves the files in `web`, and Plotly's bundle from its package."""
    router = APIRouter(include_in_schema=False)
    plotly_spec = find_spec("plotly")  # Locates the package without the cost of importing it.
    assert plotly_spec is not None
    plotly_directory = Path(str(plotly_spec.origin)).with_name("package_data")
    plotly_files = StaticFiles(directory=plotly_directory, check_dir=False)
    page_files = StaticFiles(directory=Path(__file__).with_name("web"), check_dir=False)

    @router.get("/")
    async def get_page(request: Request) -> Response:
        """Return the HTML of the web page."""
        return await get_page_file(request, "index.html")

    @router.get("/web/{path:path}")
    async def get_page_file(request: Request, path: str) -> Response:
        """Return the script, style sheet or image at `path`."""
        files = plotly_files if path == "plotly.min.js" else page_files
        response = await files.get_response(path, request.scope)
        response.headers.update(_PAGE_HEADERS)
        return response

    return router
