"""A real `gyoji serve` process on a free loopback port, for tests and benchmarks."""

import contextlib
import os
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

from tests.support.cli import GYOJI

TIMEOUT_S = 120


@dataclass
class ServerProcess:
    """A running server: its base `url`, data directory `home`, client `http` and `log` file."""

    url: str
    home: Path
    process: subprocess.Popen
    http: httpx.Client
    log: Path


@contextlib.contextmanager
def start_server(home, *arguments, port=0, temp_directory=None, **settings):
    """Yield a `ServerProcess` that is ready for requests, and terminate it on exit.

    Args:
        home: The data directory.
        *arguments: Further command-line arguments of `gyoji serve`.
        port: The port to listen on; 0 selects a free one.
        temp_directory: The server's `TMPDIR`, or None to inherit it.
        **settings: Settings by their lower-case names: `token="…"` sets GYOJI_TOKEN.

    Raises:
        RuntimeError: The server exited, or was not ready within `TIMEOUT_S`.
    """
    with socket.create_server(("127.0.0.1", port)) as probe:
        port = probe.getsockname()[1]
    variables = {f"GYOJI_{k.upper()}": str(v) for k, v in {"home": home, **settings}.items()}
    if temp_directory:
        variables["TMPDIR"] = str(temp_directory)
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.NamedTemporaryFile() as log,
        httpx.Client(base_url=url, timeout=TIMEOUT_S) as http,
    ):
        command = [GYOJI, "serve", "--port", str(port), *arguments]
        process = subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log)
        server = ServerProcess(url, Path(home), process, http, Path(log.name))
        try:
            _wait_until_ready(server)
            yield server
        finally:
            process.terminate()
            process.wait(60)


def _wait_until_ready(server):
    deadline = time.monotonic() + TIMEOUT_S
    while server.process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if server.http.get("/readyz").is_success:
                return
        time.sleep(0.05)
    raise RuntimeError(f"the server did not start:\n{server.log.read_text()}")
