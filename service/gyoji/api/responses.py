"""HTTP responses: JSON that contains arrays, and errors as problem details (RFC 9457)."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Scope

from gyoji.core.errors import CapacityError, GyojiError, StorageError, UnauthorizedError
from gyoji.envs.wire import dump_json, iterate_json

PROBLEM_MEDIA_TYPE = "application/problem+json"
EXPECTED_ERRORS = (GyojiError, HTTPException, RequestValidationError, ClientDisconnect)
"""The exceptions that are reported to the client. Any other is an internal error, and is logged."""

_CHUNK_BYTES = 128 << 10
_MAX_DETAIL_LENGTH = 4000
_RETRY_AFTER_S = 5


class ArrayResponse(JSONResponse):
    """A JSON response whose content may contain numpy arrays."""

    def render(self, content: object) -> bytes:
        """Return `content` encoded as JSON."""
        return dump_json(content)


def stream_json(content: dict[str, Any], status: int = 200) -> Response:
    """Return a streaming JSON response for `content` with the HTTP code `status`.

    Each chunk is encoded on demand, so a slow client does not cause the whole body to be buffered.
    """
    return StreamingResponse(encode_json_chunks(content), status, media_type="application/json")


async def encode_json_chunks(content: dict[str, Any]) -> AsyncIterator[bytes]:
    """Yield `content` as chunks of JSON, and let the event loop run other tasks between them."""
    chunk = bytearray()
    for fragment in iterate_json(content):
        chunk += fragment
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
            await asyncio.sleep(0)
    yield bytes(chunk)


class ProblemDetails(BaseModel):
    """The body of an error response, as specified by RFC 9457."""

    type: str = "about:blank"
    title: str = Field(examples=["Conflict"])
    status: int = Field(examples=[409])
    detail: str = Field(examples=["the env has not been reset yet"])


def build_error_response(scope: Scope, error: BaseException) -> Response:
    """Return the response that reports `error` for the request with this ASGI `scope`.

    An error that is not among `EXPECTED_ERRORS` gives status 500, and none of its details.
    """
    status, detail, headers = _describe_error(scope, error)
    detail = detail[:_MAX_DETAIL_LENGTH].encode(errors="replace").decode()
    body = dict(ProblemDetails(title=HTTPStatus(status).phrase, status=status, detail=detail))
    if scope["path"].startswith("/v2"):
        body["error"] = detail  # The field that Open Inference Protocol clients read.
    return ArrayResponse(body, status, headers, PROBLEM_MEDIA_TYPE)


def _describe_error(
    scope: Scope, error: BaseException
) -> tuple[int, str, Mapping[str, str] | None]:
    """Return the status code, the `detail` text and the extra headers for `error`."""
    match error:
        case HTTPException(__cause__=GyojiError() as cause):  # Raised while FastAPI read a body.
            return _describe_error(scope, cause)
        case HTTPException(__cause__=OSError() as cause):
            return StorageError.status, f"the upload cannot be stored: {cause.strerror}", None
        case HTTPException(status_code=404 | 405):
            detail = f"there is no route for {scope.get('method')} {scope['path']}; see /docs"
            return error.status_code, detail, error.headers
        case HTTPException():
            return error.status_code, error.detail, error.headers
        case RequestValidationError():
            return 422, "; ".join(map(_format_validation_error, error.errors())), None
        case ClientDisconnect():
            return 400, "the client disconnected before its request was complete", None
        case UnauthorizedError():
            # A browser prompts for the token only in response to a Basic challenge.
            scheme = "Basic" if scope["path"] in ("/docs", "/openapi.json") else "Bearer"
            return 401, str(error), {"WWW-Authenticate": f'{scheme} realm="gyoji"'}
        case CapacityError():
            return 429, str(error), {"Retry-After": str(_RETRY_AFTER_S)}
        case GyojiError():
            return error.status, str(error), None
    return 500, "internal error; see the server's log for the cause", None


def _format_validation_error(error: Mapping[str, Any]) -> str:
    """Return one entry of pydantic's error list, `error`, as `field: message`."""
    if error["loc"] == ("body",) and isinstance(error.get("input"), bytes):
        return "Content-Type: must be application/json"
    match error["type"]:
        case "union_tag_not_found":
            return f"body: {error['ctx']['discriminator']} is required"
        case "json_invalid":
            return f"the body is not valid JSON: {error['ctx']['error']}"
    field = ".".join(map(str, error["loc"][1:] or error["loc"]))
    return f"{field}: {error['msg'].removeprefix('Value error, ')}"
