"""The message transport between a client and a worker, over a Unix socket pair.

A request is `(method_name, arguments)`, and a reply is `(ReplyKind, value)`.
"""

import pickle
import socket
import struct
from typing import Any, Final

FORK_REQUEST: Final = "fork"
"""The only request that is not a `WorkerServer` method. Its reply is a process id and a socket."""

_LENGTH = struct.Struct("<Q")


class ReplyKind:
    """The tag of a worker's message. Plain integers pickle several times faster than an enum."""

    RESULT: Final = 0
    ERROR: Final = 1
    HEARTBEAT: Final = 2


class Channel:
    """Sends and receives length-prefixed pickles over the socket `connection`.

    A small message requires only one system call.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._buffer = bytearray()

    def set_timeouts(self, send_s: float, receive_s: float) -> None:
        """Set the socket's send timeout to `send_s` and its receive timeout to `receive_s`.

        An operation that times out raises `BlockingIOError`. A value of 0 disables the timeout.
        """
        # `socket.settimeout` would add a poll() to every call.
        for option, seconds in (socket.SO_SNDTIMEO, send_s), (socket.SO_RCVTIMEO, receive_s):
            interval = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
            self.socket.setsockopt(socket.SOL_SOCKET, option, interval)

    def send_message(self, message: object) -> None:
        """Pickle and send `message`."""
        payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.socket.sendall(_LENGTH.pack(len(payload)) + payload)

    def receive_message(self) -> Any:
        """Wait for one message and unpickle it. Raises `EOFError` if the peer has closed."""
        return pickle.loads(self.receive_bytes())

    def receive_bytes(self) -> bytearray:
        """Wait for one message, and return its pickled bytes.

        Raises:
            EOFError: The peer has closed the connection.
        """
        end = self._fill_buffer(0)
        payload = self._buffer[_LENGTH.size : end]
        del self._buffer[:end]
        return payload

    def has_message(self) -> bool:
        """Read the available bytes without blocking, and return whether a message is complete."""
        try:
            return bool(self._fill_buffer(socket.MSG_DONTWAIT))
        except BlockingIOError:
            return False

    def _fill_buffer(self, flags: int) -> int:
        """Call `recv` with `flags` until a message is complete, and return its end offset."""
        buffer, start = self._buffer, _LENGTH.size
        end: int
        while len(buffer) < start or len(buffer) < (end := start + _LENGTH.unpack_from(buffer)[0]):
            chunk = self.socket.recv(65536, flags)
            if not chunk:
                raise EOFError
            buffer += chunk
        return end
