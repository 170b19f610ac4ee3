"""Limits on the memory of requests: the size of each body, and budgets that requests share."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping

from starlette.types import Message, Receive, Scope

from gyoji.api.settings import ServerSettings
from gyoji.core.errors import CapacityError, TooLargeError

_MAX_UNMETERED_BYTES = 256 << 10
_MAX_RECEIVED_BODIES = 16
_MAX_PARSED_BODIES = 2
"""The capacities of the two memory budgets, in concurrent bodies of the maximum size."""
_MAX_PARSED_RATIO = 6
"""The limit on the memory of a parsed body, as a multiple of `max_body_mb`."""
_PARSED_BYTES_BY_CHARACTER = {",": 48, "[": 112, "{": 256, ":": 512, '"': 24}
"""The memory that parsing and validation allocate for each of these characters in JSON text."""
_MULTIPART_PATHS = ("/v1/scenarios", "/v1/policies")
_JSON_LENGTH_HEADER = b"inference-header-content-length"


class MemoryBudget:
    """A semaphore that counts bytes. A small reservation does not queue behind a large one.

    Args:
        capacity_bytes: The limit on the sum of concurrent reservations.
        timeout_s: The longest time that a reservation waits for free capacity.
    """

    def __init__(self, capacity_bytes: int, timeout_s: float) -> None:
        self._capacity_bytes = self._free_bytes = capacity_bytes
        self._timeout_s = timeout_s
        self._released = asyncio.Event()

    @contextlib.asynccontextmanager
    async def reserve_bytes(self, byte_count: float) -> AsyncIterator[None]:
        """Reserve `byte_count` bytes, capped at the capacity, for the duration of the context.

        Raises:
            CapacityError: The bytes did not become free within the timeout.
        """
        reserved_bytes = min(int(byte_count), self._capacity_bytes)
        try:
            async with asyncio.timeout(self._timeout_s):
                while self._free_bytes < reserved_bytes:
                    self._released.clear()
                    await self._released.wait()
        except TimeoutError:
            raise CapacityError(
                f"other requests are using the shared {self._capacity_bytes >> 20} MB of memory; "
                "try again"
            ) from None
        self._free_bytes -= reserved_bytes
        try:
            yield
        finally:
            self._free_bytes += reserved_bytes
            self._released.set()


class BodyLimiter:
    """Enforces the body size limits in `settings` while a body is received, before parsing."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        max_body_bytes = settings.max_body_mb << 20
        max_parsed_bytes = _MAX_PARSED_RATIO * max_body_bytes
        # An incomplete body reserves only its received bytes, so a slow sender delays no request.
        self._budgets = (
            MemoryBudget(_MAX_RECEIVED_BODIES * max_body_bytes, timeout_s=0),
            MemoryBudget(_MAX_PARSED_BODIES * max_parsed_bytes, settings.act_timeout_s),
        )

    def limit_body(self, scope: Scope, headers: Mapping[bytes, bytes], receive: Receive) -> Receive:
        """Return the ASGI callable through which to read a request's body.

        Args:
            scope: The request's ASGI scope, whose path selects the limit.
            headers: The request's headers, by lower-case name.
            receive: The server's callable.

        Returns:
            `receive` itself for a small body, otherwise a `MeteredBody` that the caller must close.

        Raises:
            TooLargeError: `Content-Length` exceeds the limit.
        """
        content_length = int(headers.get(b"content-length", 0))
        if content_length <= _MAX_UNMETERED_BYTES and b"transfer-encoding" not in headers:
            return receive
        settings, path = self._settings, scope["path"]
        limit_mb = settings.max_upload_mb if path == "/v1/scenarios" else settings.max_body_mb
        _check_body_size(content_length, limit_mb)
        if path in _MULTIPART_PATHS:  # Files are spooled to disk, and text fields are few.
            return MeteredBody(receive, limit_mb, json_bytes=0, budgets=None)
        header = headers.get(_JSON_LENGTH_HEADER, b"") if path.startswith("/v2/") else b""
        json_bytes = int(header) if header.isdigit() and len(header) < 12 else limit_mb << 20
        return MeteredBody(receive, limit_mb, json_bytes, self._budgets)


class MeteredBody:
    """An ASGI `receive` callable that checks a body's size and reserves memory for it.

    Args:
        receive: The callable to wrap.
        limit_mb: The limit on the body's size.
        json_bytes: The length of the body's JSON prefix. Only that part is parsed.
        budgets: The budgets for received and for parsed bytes, or None to reserve nothing.
    """

    def __init__(
        self,
        receive: Receive,
        limit_mb: int,
        json_bytes: int,
        budgets: tuple[MemoryBudget, MemoryBudget] | None,
    ) -> None:
        self._receive = receive
        self._limit_mb = limit_mb
        self._json_bytes = json_bytes
        self._budgets = budgets
        self._exit_stack = contextlib.AsyncExitStack()
        self._received_bytes = self._parsed_bytes = 0

    async def __call__(self) -> Message:
        message = await self._receive()
        if message["type"] != "http.request":
            return message
        chunk = message.get("body", b"")
        json_chunk = chunk[: max(self._json_bytes - self._received_bytes, 0)]
        self._parsed_bytes += _estimate_parsed_bytes(json_chunk)
        self._received_bytes += len(chunk)
        _check_body_size(self._received_bytes, self._limit_mb)
        _check_parsed_size(self._parsed_bytes, self._limit_mb)
        if self._budgets and self._received_bytes > _MAX_UNMETERED_BYTES:
            received, parsed = self._budgets
            await self._exit_stack.enter_async_context(received.reserve_bytes(len(chunk)))
            if not message.get("more_body"):
                await self._exit_stack.enter_async_context(parsed.reserve_bytes(self._parsed_bytes))
        return message

    async def close(self) -> None:
        """Release the reserved memory. Call it after the response has been sent."""
        await self._exit_stack.aclose()


def check_message_size(text: bytes | str, limit_mb: int) -> None:
    """Raise `TooLargeError` if parsing the WebSocket message `text` requires too much memory.

    The limit is the same as for a JSON request body of at most `limit_mb` MB.
    """
    if len(text) > _MAX_UNMETERED_BYTES:
        content = text.encode() if isinstance(text, str) else text
        _check_parsed_size(_estimate_parsed_bytes(content), limit_mb)


def _estimate_parsed_bytes(content: bytes) -> int:
    return sum(size * content.count(ord(char)) for char, size in _PARSED_BYTES_BY_CHARACTER.items())


def _check_body_size(byte_count: int, limit_mb: int) -> None:
    if byte_count > limit_mb << 20:
        raise TooLargeError(f"the body is larger than the limit of {limit_mb} MB")


def _check_parsed_size(parsed_bytes: int, limit_mb: int) -> None:
    limit_bytes = _MAX_PARSED_RATIO * limit_mb << 20
    if parsed_bytes > limit_bytes:
        raise TooLargeError(
            f"the body has too many values: parsing it would need over {limit_bytes >> 20} MB, "
            f"the size of {limit_bytes // _PARSED_BYTES_BY_CHARACTER[',']:,} numbers; "
            "send fewer rows, or raise GYOJI_MAX_BODY_MB"
        )
