"""Forking a running simulation.

Parent and child share the offset of each open file, so one would skip the routes that the other
has read, and both would write to the same output. The child therefore gets private descriptors.
"""

import fcntl
import os
import pickle
import stat
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from gyoji.core.errors import SimulationError


def run_in_fork[T](function: Callable[[], T]) -> T:
    """Return the result of `function()` in a fork of this worker, whose state stays unchanged.

    Raises:
        SimulationError: `function` raised an exception, or the fork crashed.
    """
    private_descriptors = reopen_files(None)
    read_descriptor, write_descriptor = os.pipe()
    if not (pid := os.fork()):
        try:
            os.close(read_descriptor)
            replace_descriptors(private_descriptors)
            with os.fdopen(write_descriptor, "wb") as pipe:
                pipe.write(pickle.dumps(function()))
        finally:
            os._exit(0)
    for descriptor in (write_descriptor, *private_descriptors.values()):
        os.close(descriptor)
    with os.fdopen(read_descriptor, "rb") as pipe:
        payload = pipe.read()
    os.waitpid(pid, 0)
    if not payload:
        raise SimulationError("a look-ahead on a copy of the simulation failed")
    result: T = pickle.loads(payload)
    return result


def reopen_files(copy_directory: Path | None) -> dict[int, int]:
    """Reopen each open regular file at its current offset, for use by a child process.

    Writable files are copied into `copy_directory`, or the system's temporary directory if None.

    Returns:
        The new private descriptor for each original descriptor.
    """
    private_descriptors = {}
    descriptors = [int(entry.name) for entry in Path("/dev/fd").iterdir()]
    for shared in [number for number in descriptors if number > 2 and _is_regular_file(number)]:
        if fcntl.fcntl(shared, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            private = os.open(_resolve_descriptor_path(shared), os.O_RDONLY)
        else:
            with tempfile.TemporaryFile(dir=copy_directory) as copy:
                copy.write(_resolve_descriptor_path(shared).read_bytes())
                private = os.dup(copy.fileno())
        os.lseek(private, os.lseek(shared, 0, os.SEEK_CUR), os.SEEK_SET)
        private_descriptors[shared] = private
    return private_descriptors


def replace_descriptors(private_descriptors: dict[int, int]) -> None:
    """In the child, replace the shared descriptors by `private_descriptors` from `reopen_files`."""
    for shared, private in private_descriptors.items():
        os.dup2(private, shared)
        os.close(private)


def _is_regular_file(descriptor: int) -> bool:
    try:
        return stat.S_ISREG(os.fstat(descriptor).st_mode)
    except OSError:  # The descriptor of the directory listing itself, which is already closed.
        return False


def _resolve_descriptor_path(descriptor: int) -> Path:
    if sys.platform == "darwin":
        name = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024))
        return Path(os.fsdecode(name.rstrip(b"\0")))
    return Path(f"/proc/self/fd/{descriptor}")  # This also works for a deleted file.
