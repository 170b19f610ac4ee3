"""The processing that every request passes through: access control, dispatch, metrics, logging."""

import asyncio
import base64
import binascii
import hmac
import logging
import re
import time
from collections.abc import Awaitable, Mapping, Sequence
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gyoji.api.limits import BodyLimiter, MeteredBody
from gyoji.api.responses import EXPECTED_ERRORS, build_error_response
from gyoji.api.routing import DirectRoute
from gyoji.api.service import Service
from gyoji.api.settings import ServerSettings, is_loopback
from gyoji.core.errors import ForbiddenError, UnauthorizedError, UnavailableError

# The page's files contain no user data, and a browser needs them to prompt for the token.
_PUBLIC_ROUTES = re.compile(r"GET /(|healthz|readyz|v2/health/(live|ready)|web/.*)")
_INFERENCE_ROUTES = re.compile(
    r"POST /v1/policies/[^/]+/act|GET /v1/policies(/[^/]+)?|\w+ /v2(/.*)?"
)

_log = logging.getLogger(__name__)


class RequestMiddleware:
    """The outermost ASGI application, which uvicorn runs.

    Args:
        service: Passed to the routes as `scope["service"]`.
        app: The FastAPI application, which handles every request that is not for a direct route.
        direct_routes: The routes to call without FastAPI, in matching order.
    """

    def __init__(
        self, service: Service, app: ASGIApp, direct_routes: Sequence[DirectRoute]
    ) -> None:
        self._service = service
        self._app = app
        self._direct_routes = direct_routes
        self._access_control = AccessControl(service.settings)
        self._body_limiter = BodyLimiter(service.settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        scope["service"] = self._service
        start_time, status = time.perf_counter(), 0

        def send_and_record_status(message: Message) -> Awaitable[None]:
            nonlocal status
            status = status or message.get("status", 101)
            return send(message)

        try:
            headers = dict(scope["headers"])
            self._access_control.authorize_request(scope, headers)
            receive_body = self._body_limiter.limit_body(scope, headers, receive)
            try:
                await self._dispatch_request(scope, receive_body, send_and_record_status)
            finally:
                if isinstance(receive_body, MeteredBody):
                    await receive_body.close()
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError):
                error = UnavailableError("the server is shutting down")
            elif not isinstance(error, EXPECTED_ERRORS):
                _log.exception("internal error", extra={"fields": {"path": scope["path"]}})
            if not status:
                await build_error_response(scope, error)(scope, receive, send_and_record_status)
        self._record_request(scope, status, time.perf_counter() - start_time)

    def _dispatch_request(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope.get("method") == "POST":
            for route in self._direct_routes:
                if match := route.path_regex.match(scope["path"]):
                    scope["route"] = route
                    return route.handle_request(match.groupdict(), scope, receive, send)
        return self._app(scope, receive, send)

    def _record_request(self, scope: Scope, status: int, duration_s: float) -> None:
        method = scope.get("method", "WS")
        route = scope["route"].path if "route" in scope else "other"
        self._service.metrics.record_request(method, route, status, duration_s)
        # Successful steps, queries and probes are too frequent to log by default.
        level = logging.DEBUG if status in (200, 304) else logging.INFO
        if _log.isEnabledFor(level):
            fields = {
                "method": method,
                "path": scope["path"][:200],
                "status": status,
                "duration_ms": round(duration_s * 1000, 2),
                "client": scope["client"] and scope["client"][0],
            }
            _log.log(level, "request", extra={"fields": fields})


class AccessControl:
    """Checks the origin, host name and token of each request against `settings`."""

    def __init__(self, settings: ServerSettings) -> None:
        self._allowed_hosts = settings.allowed_hosts
        self._token, self._inference_token = (
            token.get_secret_value().encode() if token else b""
            for token in (settings.token, settings.inference_token)
        )

    def authorize_request(self, scope: Scope, headers: Mapping[bytes, bytes]) -> None:
        """Check that the request with this ASGI `scope` and these `headers` is allowed.

        Raises:
            UnauthorizedError: A token is required, and it is missing or wrong.
            ForbiddenError: The origin or host is not allowed, or the token is limited to inference.
        """
        host = headers.get(b"host", b"")
        if origin := headers.get(b"origin"):
            self._check_origin(origin, host)
        if self._token:
            self._check_token(scope, headers.get(b"authorization", b""))
        else:
            self._check_host(_parse_hostname(host))

    def _check_host(self, hostname: str) -> None:
        """Raise `ForbiddenError` unless `hostname` is a loopback address or an allowed host.

        Without this check, DNS rebinding would give another site same-origin access.
        """
        if not is_loopback(hostname) and hostname not in self._allowed_hosts:
            raise ForbiddenError(
                f"Host: {hostname[:80]!r} is not an allowed host name; use localhost, "
                "or list the name in GYOJI_ALLOWED_HOSTS"
            )

    def _check_origin(self, origin: bytes, host: bytes) -> None:
        authority = origin.partition(b"://")[2]
        if not authority or (
            authority != host and _parse_hostname(authority) not in self._allowed_hosts
        ):
            raise ForbiddenError("Origin: a web page on another origin may not use this server")

    def _check_token(self, scope: Scope, authorization: bytes) -> None:
        provided_token = _parse_token(authorization)
        if hmac.compare_digest(provided_token, self._token):
            return
        request_line = f"{scope.get('method', 'WS').replace('HEAD', 'GET')} {scope['path']}"
        if _PUBLIC_ROUTES.fullmatch(request_line):
            return
        if not provided_token or not hmac.compare_digest(provided_token, self._inference_token):
            raise UnauthorizedError(
                "the token is missing or wrong; send `Authorization: Bearer TOKEN`"
            )
        if not _INFERENCE_ROUTES.fullmatch(request_line):
            raise ForbiddenError("this token allows only inference: policies' cards, `act` and /v2")


@lru_cache(maxsize=64)
def _parse_hostname(authority: bytes) -> str:
    """Return the host part of a `host[:port]` `authority`, or "" if it is malformed."""
    try:
        return urlsplit("//" + authority.decode("latin-1")).hostname or ""
    except ValueError:
        return ""


def _parse_token(authorization: bytes) -> bytes:
    """Return the bearer token or Basic password in an `authorization` header, or b"" if none."""
    scheme, _, credentials = authorization.partition(b" ")
    if scheme.lower() == b"basic":
        try:
            return base64.b64decode(credentials).partition(b":")[2]
        except binascii.Error:
            return b""
    return credentials.strip() if scheme.lower() == b"bearer" else b""
