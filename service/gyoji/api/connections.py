"""A timeout for stalled HTTP connections, which uvicorn would keep open indefinitely."""

import asyncio
from typing import Any, ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gyoji.api.responses import PROBLEM_MEDIA_TYPE, ProblemDetails

_CHECKS_PER_TIMEOUT = 4
_MIN_PROGRESS_BYTES = 1024
"""Fewer bytes within the timeout count as no progress, so a very slow sender also times out."""


def create_protocol_class(timeout_s: float) -> type[asyncio.Protocol]:
    """Return a protocol for `uvicorn.Config` that closes connections stalled for `timeout_s`."""
    return type("Protocol", (_TimeoutProtocol,), {"timeout_s": timeout_s})


class _TimeoutProtocol(HttpToolsProtocol):
    """Disconnects a client that stops sending its request, or stops reading the response."""

    timeout_s: ClassVar[float]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._received_bytes = 0
        self._progress: tuple[int, int, int] | None = None
        self._stall_count = 0
        self._timer = self._start_timer()

    def data_received(self, data: bytes | memoryview) -> None:
        self._received_bytes += len(data)
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._progress = None
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def handle_websocket_upgrade(self) -> None:
        self._timer.cancel()  # A WebSocket has its own ping timeout.
        super().handle_websocket_upgrade()

    def _start_timer(self) -> asyncio.TimerHandle:
        return self.loop.call_later(self.timeout_s / _CHECKS_PER_TIMEOUT, self._check_progress)

    def _check_progress(self) -> None:
        """Abort the connection after `_CHECKS_PER_TIMEOUT` consecutive checks without progress."""
        unsent_bytes = self.transport.get_write_buffer_size()
        progress = None
        if unsent_bytes or self._is_awaiting_request():
            progress = id(self.cycle), self._received_bytes // _MIN_PROGRESS_BYTES, unsent_bytes
        is_stalled = progress is not None and progress == self._progress
        self._progress, self._stall_count = progress, self._stall_count + 1 if is_stalled else 0
        if self._stall_count < _CHECKS_PER_TIMEOUT:
            self._timer = self._start_timer()
            return
        if self._received_bytes and not unsent_bytes and not self._has_responded_early():
            self._send_timeout_response()
        self.transport.abort()

    def _is_awaiting_request(self) -> bool:
        if self.flow.read_paused or self.timeout_keep_alive_task:
            return False  # The server is not reading, or uvicorn's keep-alive timeout applies.
        return self.cycle is None or self.cycle.response_complete or self.cycle.more_body

    def _has_responded_early(self) -> bool:
        """Return whether a response has started for a request whose body is still incomplete."""
        return self.cycle is not None and self.cycle.more_body and self.cycle.response_started

    def _send_timeout_response(self) -> None:
        detail = f"the request stayed incomplete for {self.timeout_s:g} s"
        body = ProblemDetails(title="Request Timeout", status=408, detail=detail).model_dump_json()
        self.transport.write(
            f"HTTP/1.1 408 Request Timeout\r\ncontent-type: {PROBLEM_MEDIA_TYPE}\r\n"
            f"content-length: {len(body)}\r\nconnection: close\r\n\r\n{body}".encode()
        )
