"""A minimal HTTP client on a raw socket, so that the measured time is mostly the server's."""

import re
import selectors
import socket
import time
from typing import Any

import httpx
import orjson

_CONTENT_LENGTH = re.compile(rb"content-length: (\d+)")


def encode_request(path: str, body: object, token: str | None = None) -> bytes:
    """Return a POST request to `path` with `body` as JSON, and `token` as the bearer token."""
    content = orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
    authorization = f"Authorization: Bearer {token}\r\n" if token else ""
    return (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{authorization}"
        f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
    ).encode() + content


class Connection:
    """A keep-alive connection to the port of `url` on loopback. `post` sends `token`."""

    def __init__(self, url: str, token: str | None = None) -> None:
        self.socket = socket.create_connection(("127.0.0.1", httpx.URL(url).port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._token = token
        self._buffer = bytearray()

    def close(self) -> None:
        """Close the socket."""
        self.socket.close()

    def post(self, path: str, body: object) -> Any:
        """Post `body` to `path` as JSON, and return the parsed response."""
        return self.send_request(encode_request(path, body, self._token))

    def send_request(self, request: bytes) -> Any:
        """Send the encoded `request`, and return the parsed response."""
        self.socket.sendall(request)
        while (body := self.receive_chunk()) is None:
            pass
        return orjson.loads(body)

    def receive_chunk(self) -> bytearray | None:
        """Read from the socket once, and return the response's body if it is complete.

        Raises:
            ConnectionError: The server closed the connection.
            RuntimeError: The response's status is not 2xx.
        """
        if not (chunk := self.socket.recv(1 << 16)):
            raise ConnectionError("the server closed the connection")
        self._buffer += chunk
        body_offset = self._buffer.find(b"\r\n\r\n") + 4
        if body_offset < 4:
            return None
        if len(self._buffer) < body_offset + int(_CONTENT_LENGTH.search(self._buffer)[1]):
            return None
        response, self._buffer = self._buffer, bytearray()
        if not response.startswith(b"HTTP/1.1 2"):
            raise RuntimeError(response.decode())
        return response[body_offset:]


def measure_request_rate(
    url: str, request: bytes, duration_s: float, connection_count: int = 16
) -> float:
    """Return the responses per second with one request in flight on each connection.

    Args:
        url: The server, on loopback.
        request: The encoded request to repeat.
        duration_s: The time after which no new request is sent.
        connection_count: The number of concurrent connections.
    """
    with selectors.DefaultSelector() as selector:
        connections = [Connection(url) for _ in range(connection_count)]
        start_s, response_count = time.perf_counter(), 0
        for connection in connections:
            selector.register(connection.socket, selectors.EVENT_READ, connection)
            connection.socket.sendall(request)
        while selector.get_map():
            for key, _ in selector.select():
                if key.data.receive_chunk() is None:
                    continue
                response_count += 1
                if time.perf_counter() - start_s < duration_s:
                    key.fileobj.sendall(request)
                else:
                    selector.unregister(key.fileobj)
                    key.data.close()
        return response_count / (time.perf_counter() - start_s)
