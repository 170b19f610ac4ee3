"""`/v1/envs/{id}/stream` and `/v1/batches/{id}/stream`: stepping with packed arrays.

A request is the MessagePack of `[number, "reset", seed]` or `[number, "step", action bytes]`.
The reply is `[200, packed step]` or `[status, detail]`. A request that repeats the last number,
on any connection, gets the last reply and changes nothing. Each side states its version of this
format in the handshake's `PACKED_VERSION_HEADER`.
"""

import asyncio
import contextlib
import itertools
from dataclasses import dataclass, field
from typing import Any, get_args
from weakref import WeakKeyDictionary

import msgpack
import numpy as np
from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from gyoji.api.routing import get_service
from gyoji.api.sessions import BatchSession, EnvSession, Session
from gyoji.core.arrays import Array
from gyoji.core.errors import GyojiError, InvalidInputError
from gyoji.envs import wire

router = APIRouter()

_METHODS = get_args(wire.StreamMethod.__value__)


@dataclass
class _LastCall:
    """A session's latest request number and its reply, which is resent if the client retries."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    number: int | None = None
    reply: bytes = b""


_last_calls: WeakKeyDictionary[Session[Any], _LastCall] = WeakKeyDictionary()


@router.websocket("/v1/envs/{env_id}/stream")
async def stream_env(socket: WebSocket, env_id: str) -> None:
    """Reset and step the env `env_id` over `socket`."""
    await _serve_stream(socket, EnvSession, env_id)


@router.websocket("/v1/batches/{batch_id}/stream")
async def stream_batch(socket: WebSocket, batch_id: str) -> None:
    """Reset and step the batch `batch_id` over `socket`."""
    await _serve_stream(socket, BatchSession, batch_id)


async def _serve_stream(socket: WebSocket, kind: type[Session[Any]], session_id: str) -> None:
    header = wire.PACKED_VERSION_HEADER
    await socket.accept(headers=[(header.lower().encode(), wire.PACKED_VERSION.encode())])
    with contextlib.suppress(WebSocketDisconnect):
        try:
            client_version = socket.headers.get(header, wire.DEFAULT_PACKED_VERSION)
            wire.check_packed_versions(client_version, wire.PACKED_VERSION)
            session = get_service(socket).sessions.get_session(kind, session_id)
        except GyojiError as error:
            # The error is the reply to the first request.
            if (await socket.receive())["type"] == "websocket.receive":
                await socket.send_bytes(_pack_error(error))
            return
        last = _last_calls.setdefault(session, _LastCall())
        session.add_connection()
        try:
            while (frame := await socket.receive())["type"] == "websocket.receive":
                request = frame.get("bytes") or b""
                await socket.send_bytes(await _handle_request(session, last, request))
        finally:
            session.remove_connection()


async def _handle_request(session: Session[Any], last: _LastCall, request: bytes) -> bytes:
    try:
        number, method, argument = _unpack_request(request)
    except ValueError, TypeError:
        number = method = None
    if not isinstance(number, int) or method not in _METHODS:
        return _pack_error(
            InvalidInputError(
                "a request must be MessagePack: [number, 'reset' or 'step', argument]"
            )
        )
    async with last.lock:
        if number != last.number:
            try:
                if method == "reset":
                    step = await session.reset(argument)
                else:
                    step = await session.step(_unpack_action(session, argument))
                last.reply = msgpack.packb([200, wire.pack_step(step)])
            except GyojiError as error:
                last.reply = _pack_error(error)
            last.number = number
        return last.reply


def _unpack_request(request: bytes) -> Any:
    """Decode the MessagePack bytes `request`.

    Nested containers are rejected, since decoding them allocates 70 times their encoded size.
    """
    list_counter = itertools.count()

    def reject_nesting(entries: list[Any]) -> list[Any]:
        if next(list_counter):
            raise ValueError("a request must not contain a nested list")
        return entries

    return msgpack.unpackb(request, list_hook=reject_nesting, max_array_len=3, max_map_len=0)


def _unpack_action(session: Session[Any], packed: object) -> Array:
    dtype = session.layout.record["applied_action"]
    byte_count = session.env_count * dtype.itemsize
    if not isinstance(packed, bytes) or len(packed) != byte_count:
        raise InvalidInputError(f"action: must be {byte_count} bytes of {dtype.base}")
    env_axis = (session.env_count,) if isinstance(session, BatchSession) else ()
    return np.ndarray((*env_axis, *dtype.shape), dtype.base, packed)


def _pack_error(error: GyojiError) -> bytes:
    reply: bytes = msgpack.packb([error.status, str(error)])
    return reply
