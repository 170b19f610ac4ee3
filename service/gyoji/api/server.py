"""The server process: its logging, resource limits, listening socket and uvicorn configuration."""

import contextlib
import gc
import logging
import resource
import secrets
import signal
import socket
from datetime import UTC, datetime

import orjson
import uvicorn
from pydantic import SecretStr

from gyoji.api.service import Service
from gyoji.api.settings import ServerSettings, is_loopback
from gyoji.core.errors import UnavailableError

_SHUTDOWN_TIMEOUT_S = 2
_KEEP_ALIVE_TIMEOUT_S = 75
_OPEN_FILE_LIMITS = (65_536, 10_240)
"""Each env needs a socket, and the usual soft limit is 1,024. macOS allows only the lower value."""


class _Server(uvicorn.Server):
    """A uvicorn server that stops `service` before it waits for the requests in progress."""

    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service = service

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        gc.freeze()  # A full collection would otherwise traverse every module and stall requests.

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.begin_shutdown()
        await super().shutdown(sockets)


class _JsonFormatter(logging.Formatter):
    """Formats a log record as one line of JSON. `extra={"fields": {...}}` adds keys to it."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return orjson.dumps(entry, str).decode()


def run_server(settings: ServerSettings) -> None:
    """Serve the API on `settings.host` and `settings.port` until SIGTERM or SIGINT.

    Raises:
        UnavailableError: The address cannot be bound.
    """
    _configure_logging(settings.log_level)
    _raise_open_file_limit()
    listener = _create_listener(settings.host, settings.port)
    service = Service(_ensure_token(settings))
    # FastAPI is slow to import, so the first worker starts in parallel with these imports.
    from gyoji.api.app import create_app
    from gyoji.api.connections import create_protocol_class

    config = uvicorn.Config(
        create_app(service),
        http=create_protocol_class(settings.connection_timeout_s),
        lifespan="on",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_S,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
        ws_max_size=settings.max_body_mb << 20,
        ws_per_message_deflate=False,
    )
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    url = f"http://{host}:{listener.getsockname()[1]}"
    print(f"gyoji is serving {url} (the API is described at {url}/docs)", flush=True)
    server = _Server(config, service)
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        # uvicorn re-raises the signal after shutdown; the default handler would not exit with 0.
        signal.signal(signal_number, server.handle_exit)
    server.run([listener])


def _configure_logging(level: str) -> None:
    """Log to standard error as JSON lines, with the minimum `level` for gyoji's loggers."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    # Libraries stay at WARNING: their debug messages contain request headers, including the token.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("gyoji").setLevel(level.upper())
    logging.captureWarnings(True)


def _create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise UnavailableError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --host or --port"
        ) from None


def _ensure_token(settings: ServerSettings) -> ServerSettings:
    """Return `settings`, adding a generated token if one is required and none is set.

    A generated token is printed to standard output.
    """
    if settings.token or (is_loopback(settings.host) and not settings.inference_token):
        return settings
    token = secrets.token_urlsafe(32)
    print(f"GYOJI_TOKEN is not set, so this run's token is: {token}", flush=True)
    return settings.model_copy(update={"token": SecretStr(token)})


def _raise_open_file_limit() -> None:
    """Raise the soft `RLIMIT_NOFILE` as far towards `_OPEN_FILE_LIMITS` as the system allows."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in sorted({*_OPEN_FILE_LIMITS, min(hard_limit, max(_OPEN_FILE_LIMITS))}):
        if limit > soft_limit:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
