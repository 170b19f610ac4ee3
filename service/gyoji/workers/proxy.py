"""The client's side of a worker: typed remote calls, and the detection of crashes and hangs."""

import contextlib
import os
import signal
import socket
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Self

import psutil

from gyoji.core.errors import SimulationError
from gyoji.workers.channel import FORK_REQUEST, Channel, ReplyKind
from gyoji.workers.server import WorkerServer

_CHECKS_PER_TIMEOUT = 10
_NO_REPLY: tuple[int, Any] = ReplyKind.HEARTBEAT, None
_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited_sockets() -> None:
    """Close the worker sockets that a fork of the client has inherited.

    A worker exits only when every copy of its client's socket is closed.
    """
    for connection in list(_open_sockets):
        connection.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_sockets)


class Watchdog:
    """Detects that the process `pid` has sent no message for `timeout_s`.

    Time in which the process was runnable but had no core does not count.
    """

    def __init__(self, pid: int, timeout_s: float) -> None:
        self.interval_s = timeout_s / _CHECKS_PER_TIMEOUT
        self._pid = pid
        self._idle_intervals = 0.0
        self._cpu_s: float | None = None

    def record_message(self) -> None:
        """Restart the timeout, because the process has sent a message."""
        self._idle_intervals, self._cpu_s = 0.0, None

    def record_idle_interval(self) -> bool:
        """Record `interval_s` without a message, and return whether the timeout has expired."""
        previous_cpu_s, fraction = self._cpu_s, 1.0
        try:
            process = psutil.Process(self._pid)
            times, is_runnable = process.cpu_times(), process.status() == psutil.STATUS_RUNNING
        except psutil.Error:
            return True
        self._cpu_s = times.user + times.system
        if is_runnable and previous_cpu_s is not None:
            fraction = min((self._cpu_s - previous_cpu_s) / self.interval_s, 1.0)
        self._idle_intervals += fraction
        return self._idle_intervals >= _CHECKS_PER_TIMEOUT


class WorkerProxy:
    """Calls the methods of a `WorkerServer` in another process, and kills that process if it hangs.

    A call names its method by the unbound function, so that mypy checks the arguments and the
    result: `worker.call_method(WorkerServer.reset, seed)`. Only the method's name is sent.

    Args:
        connection: The socket to the worker, which the proxy then owns.
        pid: The worker's process id.
        timeout_s: The initial timeout; see `set_timeout`.
    """

    def __init__(self, connection: socket.socket, pid: int, timeout_s: float) -> None:
        self.pid = pid
        self.close_reason: str | None = None
        """Why the worker ended, or None while it is alive."""
        self.timeout_s = timeout_s
        self.watchdog = Watchdog(pid, timeout_s)
        self._channel = Channel(connection)
        self._channel.set_timeouts(timeout_s, self.watchdog.interval_s)
        self._lock = threading.Lock()
        self._is_busy = False
        self._reply = _NO_REPLY
        _open_sockets.add(connection)
        weakref.finalize(self, connection.close).atexit = False

    def set_timeout(self, timeout_s: float) -> None:
        """Set the time `timeout_s` without a message after which the worker is killed as hung.

        A value of 0 disables the timeout.
        """
        self.timeout_s = timeout_s
        self.watchdog = Watchdog(self.pid, timeout_s)
        self._channel.set_timeouts(timeout_s, self.watchdog.interval_s)

    def fileno(self) -> int:
        """Return the socket's descriptor, which is readable when the worker has sent a message."""
        return self._channel.socket.fileno()

    def call_method[*Args, R](
        self, method: Callable[[WorkerServer, *Args], R], *arguments: *Args
    ) -> R:
        """Call `method` with `arguments` in the worker, and return its result. Thread-safe.

        Raises:
            SimulationError: The worker crashed, hung or was closed, or `method` raised an
                exception other than a `GyojiError`, which is raised unchanged.
        """
        with self._lock:
            self._send_request(method.__name__, arguments)
            result: R = self.receive_result()
        return result

    def run_function[*Args, R](self, function: Callable[[*Args], R], *arguments: *Args) -> R:
        """Return `function(*arguments)`, called in the worker.

        `function`, `arguments` and the result must be picklable.
        """
        result: R = self.call_method(WorkerServer.run_function, function, arguments)
        return result

    def start_call[*Args](
        self, method: Callable[[WorkerServer, *Args], object], *arguments: *Args
    ) -> None:
        """Start `method` with `arguments` in the worker. `receive_result` returns its result."""
        self._send_request(method.__name__, arguments)

    def receive_result(self) -> Any:
        """Wait for the result of `start_call`. Raises the same exceptions as `call_method`."""
        (kind, value), self._reply = self._reply, _NO_REPLY
        while kind == ReplyKind.HEARTBEAT:
            kind, value = self._read_with_timeout(self._channel.receive_message)
        self._is_busy = False
        if kind == ReplyKind.ERROR:
            raise value
        return value

    def has_reply(self) -> bool:
        """Consume pending heartbeats, and return whether `receive_result` would not block."""
        try:
            while self._reply[0] == ReplyKind.HEARTBEAT and self._channel.has_message():
                self._reply = self._channel.receive_message()
                self.watchdog.record_message()
        except OSError, EOFError:
            return True  # The socket stays open, since an event loop may still be polling it.
        return self._reply[0] != ReplyKind.HEARTBEAT

    def fork(self, timeout_s: float) -> Self:
        """Fork the worker, and return a proxy for the child with the timeout `timeout_s`."""
        with self._lock:
            self._send_request(FORK_REQUEST, ())
            pid, descriptors, _, _ = self._read_with_timeout(
                lambda: socket.recv_fds(self._channel.socket, 32, 1)
            )
            if not descriptors:
                self._raise_failure(EOFError())
            self._is_busy = False
        os.set_inheritable(descriptors[0], False)
        return type(self)(socket.socket(fileno=descriptors[0]), int(pid), timeout_s)

    def close(self, reason: str = "the worker was closed") -> None:
        """Kill the process. Pending and later calls raise `SimulationError(reason)`."""
        if self.close_reason:
            return
        self.close_reason = reason
        with contextlib.suppress(OSError):
            # The id of a process that has exited may have been reused.
            if not self._has_exited():
                os.kill(self.pid, signal.SIGKILL)
        self._channel.socket.close()

    def close_socket(self) -> None:
        """Disconnect without killing the process, which then cleans up and exits."""
        self.close_reason = "the worker was closed"
        with contextlib.suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)
        self._channel.socket.close()

    def kill_on_timeout(self) -> None:
        """Kill the process because its timeout has expired."""
        self.close(f"the worker hung: it sent no reply or heartbeat for {self.timeout_s:g} s")

    def measure_memory_bytes(self) -> int:
        """Return the process's private memory (USS) in bytes, or 0 if it has ended."""
        if self.close_reason:
            return 0
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            # macOS reports the USS only to root.
            is_linux = sys.platform == "linux"
            return process.memory_full_info().uss if is_linux else process.memory_info().rss
        return 0

    def _send_request(self, method_name: str, arguments: tuple[object, ...]) -> None:
        if self._is_busy:
            self.close("an earlier call to the worker was interrupted")
        if self.close_reason:
            raise SimulationError(self.close_reason)
        try:
            self._channel.send_message((method_name, arguments))
        except OSError as error:
            self._raise_failure(error)
        self._is_busy = True

    def _read_with_timeout[T](self, read: Callable[[], T]) -> T:
        """Retry `read` until it returns, the worker exits, or the watchdog's timeout expires."""
        while True:
            try:
                result = read()
            except BlockingIOError as error:
                if self.watchdog.record_idle_interval():
                    self._raise_failure(error)
            except (OSError, EOFError) as error:
                self._raise_failure(error)
            else:
                self.watchdog.record_message()
                return result

    def _has_exited(self) -> bool:
        try:
            return not self._channel.socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False

    def _raise_failure(self, error: Exception) -> NoReturn:
        if isinstance(error, BlockingIOError):
            self.kill_on_timeout()
        self.close("the worker crashed, or was killed")
        raise SimulationError(self.close_reason) from None
