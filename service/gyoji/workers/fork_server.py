"""The request loop of every worker, and the root process from which all workers are forked.

The root runs as `python -m gyoji.workers.fork_server`. It executes nothing that could hang, so it
always detects that its client's socket has closed, however the client ended. It then kills its
process group and removes the scratch directory.
"""

import contextlib
import ctypes
import gc
import os
import pickle
import resource
import signal
import socket
import sys
import tempfile
import traceback
from pathlib import Path
from typing import IO, NoReturn

from gyoji.core.errors import GyojiError, SimulationError, UnavailableError
from gyoji.sumo.engine import load_libsumo
from gyoji.workers.channel import FORK_REQUEST, Channel, ReplyKind
from gyoji.workers.forking import reopen_files, replace_descriptors
from gyoji.workers.server import ScratchDirectory, WorkerServer

_PR_SET_CHILD_SUBREAPER = 36
_STDERR = 2
_LOG_TAIL_BYTES = 2000
_OOM_SCORE = Path("/proc/self/oom_score_adj")


def main(descriptor: int, memory_mb: int, scratch: ScratchDirectory) -> None:
    """Serve fork requests until the client disconnects.

    Args:
        descriptor: The inherited socket to the client.
        memory_mb: The data segment limit of each worker, in MiB. Applied on Linux only.
        scratch: The pool's temporary directory, which is removed at the end.
    """
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (memory_mb << 20, memory_mb << 20))
        # Adopt orphaned workers, since a container may have no init process to reap them.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(UnavailableError):  # A task that needs SUMO reports this itself.
        load_libsumo()
    try:
        _serve_requests(WorkerServer(scratch, Channel(socket.socket(fileno=descriptor))))
    finally:
        # Terminate the workers first, or one could create the scratch directory again.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(0, signal.SIGTERM)
        scratch.remove_tree()
        os.killpg(0, signal.SIGKILL)


def _serve_requests(server: WorkerServer) -> None:
    """Handle the requests on the channel of `server` until the client closes it."""
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            if not _handle_call(server, server.channel.receive_bytes()):
                _fork_worker(server)


def _handle_call(server: WorkerServer, request: bytearray) -> bool:
    """Call the method of `server` that the pickled `request` names, and send the reply.

    A request that cannot be unpickled gets an error reply, and does not crash the worker.

    Returns:
        False for a fork request, which the caller must handle, and otherwise True.
    """
    try:
        method_name, arguments = pickle.loads(request)
        if method_name == FORK_REQUEST:
            return False
        server.channel.send_message((ReplyKind.RESULT, getattr(server, method_name)(*arguments)))
    except GyojiError as error:
        server.channel.send_message((ReplyKind.ERROR, error))
    except Exception as error:
        server.channel.send_message((ReplyKind.ERROR, _to_simulation_error(error)))
    return True


def _fork_worker(server: WorkerServer) -> None:
    """Fork this process, and send the client of `server` a socket connected to the child."""
    child_socket, client_socket = socket.socketpair()
    private_descriptors = {}
    if server.is_running:
        with server.scratch.ensure_exists() as directory:
            private_descriptors = reopen_files(directory)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    gc.freeze()  # A garbage collection in the child would copy every page that it visits.
    pid = os.fork()
    if pid == 0:
        client_socket.close()
        server.channel.socket.close()
        server.channel = Channel(child_socket)
        _run_child(server, private_descriptors)
    socket.send_fds(server.channel.socket, [str(pid).encode()], [client_socket.fileno()])
    for descriptor in child_socket.detach(), client_socket.detach(), *private_descriptors.values():
        os.close(descriptor)


def _run_child(server: WorkerServer, private_descriptors: dict[int, int]) -> NoReturn:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        replace_descriptors(private_descriptors)
        # SUMO writes the cause of most errors only to standard error.
        with _open_log(server.scratch) as log:
            os.dup2(log.fileno(), _STDERR)
        # Make Linux's out-of-memory killer select a worker before its client.
        with contextlib.suppress(OSError):
            _OOM_SCORE.write_text("1000")
        _serve_requests(server)
    finally:
        os._exit(0)


def _open_log(scratch: ScratchDirectory) -> IO[bytes]:
    try:
        with scratch.ensure_exists() as directory:
            return tempfile.TemporaryFile(dir=directory)
    except UnavailableError:  # The first call that needs the scratch directory reports this.
        return Path(os.devnull).open("r+b")


def _to_simulation_error(error: Exception) -> SimulationError:
    """Convert `error` to a `SimulationError` that includes the tail of SUMO's error log.

    libsumo's exceptions cannot be pickled, and seldom state their cause.
    """
    start = max(0, os.fstat(_STDERR).st_size - _LOG_TAIL_BYTES)
    logged = os.pread(_STDERR, _LOG_TAIL_BYTES, start).decode(errors="replace")
    logged = logged.partition("Error: ")[2]  # Earlier output comes from other libraries.
    cause = str(error) or type(error).__name__
    if logged and cause in ("Process Error", "TraCIException"):
        cause = ""  # These messages add nothing to the log.
    failure = SimulationError(" ".join(f"{logged} {cause}".replace("Error: ", "").split()))
    failure.add_note("In the worker:\n" + "".join(traceback.format_exception(error)))
    return failure


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), ScratchDirectory(Path(sys.argv[3])))
