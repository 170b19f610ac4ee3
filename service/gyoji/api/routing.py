"""The route class for low-latency endpoints, and the dependencies that routes share."""

import inspect
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any

from fastapi import Depends
from fastapi.routing import APIRoute, APIRouter
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gyoji.api.service import Service
from gyoji.core.params import StrictModel
from gyoji.envs.wire import dump_json, parse_json_object

_JSON_CONTENT_TYPE = (b"content-type", b"application/json")


class DirectRoute(APIRoute):
    """A POST route that OpenAPI describes like any other, but that the middleware calls directly.

    FastAPI's middleware, routing and dependency injection take longer than a small model does.
    The endpoint takes the request, a `body` annotated with its model, and the path parameters. It
    returns a `Response`, or JSON data that may contain arrays; `response_model` validates neither.
    The body is parsed as JSON regardless of its Content-Type, so that a plain `curl -d` works.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        parameters = inspect.signature(self.endpoint).parameters
        self._body_type: type[StrictModel] = parameters["body"].annotation

    async def handle_request(
        self, path_params: dict[str, str], scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Parse the request's body, call the endpoint, and send its response.

        Args:
            path_params: The values of the path's placeholders, by name.
            scope: The ASGI scope. The size of the body is stored in it as `body_bytes`.
            receive: The ASGI callable that gives the body.
            send: The ASGI callable that takes the response.

        Raises:
            InvalidInputError: The body is not valid for the endpoint's model.
            ClientDisconnect: The client disconnected before the body was complete.
        """
        request_bytes = await _read_body(receive)
        scope["body_bytes"] = len(request_bytes)
        body = self._body_type.parse(parse_json_object(request_bytes) if request_bytes else {})
        content = await self.endpoint(Request(scope), body, **path_params)
        if isinstance(content, Response):
            await content(scope, receive, send)
            return
        response_bytes = dump_json(content)
        headers = [_JSON_CONTENT_TYPE, (b"content-length", b"%d" % len(response_bytes))]
        status = self.status_code or 200
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": response_bytes})


async def _read_body(receive: Receive) -> bytes:
    chunks = []
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunks.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(chunks)


def add_direct_route[Endpoint: Callable[..., object]](
    router: APIRouter, path: str, **options: Any
) -> Callable[[Endpoint], Endpoint]:
    """Return a decorator that adds its endpoint to `router` as a `DirectRoute` at `path`.

    `options` are those of `APIRouter.post`.
    """

    def register_endpoint(endpoint: Endpoint) -> Endpoint:
        router.add_api_route(
            path, endpoint, methods=["POST"], route_class_override=DirectRoute, **options
        )
        return endpoint

    return register_endpoint


def get_service(connection: HTTPConnection) -> Service:
    """Return the service that handles `connection`, which is a request or a WebSocket."""
    service: Service = connection.scope["service"]
    return service


async def _provide_service(connection: HTTPConnection) -> Service:
    return get_service(connection)  # FastAPI would run a synchronous dependency in a thread.


ServiceDep = Annotated[Service, Depends(_provide_service)]


async def acquire_upload_slot(service: ServiceDep) -> AsyncIterator[None]:
    """Hold the upload semaphore of `service` for the duration of a request, as a dependency.

    The semaphore limits concurrent validations, which are slow and memory-intensive. An upload that
    waits for it occupies no thread.
    """
    async with service.upload_semaphore:
        yield
