"""The data directory, and the file operations that keep it consistent.

Writes are atomic across a kill or a power failure, and removals need no free space.
"""

import contextlib
import errno
import fcntl
import logging
import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from pydantic import Field

from gyoji.core.errors import InvalidInputError, StorageError
from gyoji.core.settings import BaseGyojiSettings

FORMAT_VERSION = 1
TOMBSTONE_SUFFIX = ".removed"
is_valid_name = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}").fullmatch

_USAGE_TTL_S = 10.0
"""How long a measurement of disk usage is reused, because walking a large tree is slow."""

_log = logging.getLogger(__name__)

type FileSignature = tuple[int, int, int]
"""A file's change time in nanoseconds, its inode and its size in bytes."""


class DiskSettings(BaseGyojiSettings):
    """The operator's limit on the size of the data directory."""

    max_disk_mb: int = Field(20_480, ge=1)


class DataDirectory:
    """The data directory at `path`, which several processes may use concurrently.

    Creates `path` if it is missing, and raises `StorageError` if it has another format version.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self._limit_mb = DiskSettings.load().max_disk_mb
        self._used_bytes = 0
        self._measured_at = -math.inf
        with translate_os_errors(), ignore_full_disk():
            self._check_format()

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold the data directory's exclusive inter-process write lock while the block runs.

        The lock is not re-entrant, and `create_staging_directory` acquires it briefly.
        """
        with open_descriptor(self.path) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield

    @contextlib.contextmanager
    def create_staging_directory(self) -> Iterator[Path]:
        """Yield a temporary directory in which to write the input of `publish_staged_directory`.

        An `OSError` in the block is raised as `StorageError`.
        """
        with translate_os_errors(), contextlib.ExitStack() as stack:
            root = self.path / "staging"
            root.mkdir(parents=True, exist_ok=True)
            with self.acquire_lock():
                _delete_unlocked_directories(root)
                directory = Path(tempfile.mkdtemp(dir=root))
                fcntl.flock(stack.enter_context(open_descriptor(directory)), fcntl.LOCK_EX)
            stack.callback(shutil.rmtree, directory, ignore_errors=True)
            yield directory

    def publish_staged_directory(self, staged: Path, target: Path) -> None:
        """Atomically move the file or directory `staged` to `target`, if the quota allows it."""
        self.check_quota(staged)
        move_durably(staged, target)

    def check_quota(self, staged: Path | None = None) -> None:
        """Raise `StorageError` if the directory exceeds `GYOJI_MAX_DISK_MB`.

        Args:
            staged: New data inside the directory, which the cached measurement does not include.
        """
        limit_bytes = self._limit_mb << 20
        self._used_bytes += _measure_size(staged) if staged else 0
        if self._used_bytes > limit_bytes or time.monotonic() - self._measured_at > _USAGE_TTL_S:
            self._used_bytes, self._measured_at = _measure_size(self.path), time.monotonic()
        if self._used_bytes > limit_bytes:
            raise StorageError(
                f"the data directory would exceed its limit of {self._limit_mb} MB: "
                "remove policies, scenarios or jobs, or raise GYOJI_MAX_DISK_MB"
            )

    def _check_format(self) -> None:
        """Reject another format version, and replace a `format` file that contains no version."""
        path = self.path / "format"
        if _read_format_version(path) is None:
            self.path.mkdir(parents=True, exist_ok=True)
            with self.acquire_lock():
                if _read_format_version(path) is None:
                    if path.exists():
                        _log.warning("%s is damaged; moved to %s", path, quarantine_path(path))
                    replace_file(path, f"{FORMAT_VERSION}\n".encode())
        if (actual := _read_format_version(path)) != str(FORMAT_VERSION):
            raise StorageError(
                f"{self.path} has format {actual!r}; this gyoji reads format {FORMAT_VERSION}"
            )


def check_name(field: str, name: str) -> str:
    """Return `name` if it is valid both as a file name on every system and as a URL segment.

    Raises:
        InvalidInputError: `name` is invalid. The message starts with `field`.
    """
    if not is_valid_name(name):
        raise InvalidInputError(
            f"{field}: {name[:80]!r} must be 1 to 64 lower-case letters, digits, '.', '_' or '-', "
            "and begin with a letter or digit"
        )
    return name


@contextlib.contextmanager
def translate_os_errors() -> Iterator[None]:
    """Convert an `OSError` raised in the block, such as a full disk, to `StorageError`."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise StorageError(f"the data directory cannot be used: {cause}") from error


@contextlib.contextmanager
def ignore_full_disk() -> Iterator[None]:
    """Suppress `ENOSPC` and `EDQUOT` in the block, and no other error."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise


@contextlib.contextmanager
def open_descriptor(path: Path) -> Iterator[int]:
    """Yield a read-only descriptor of the file or directory `path`, for `flock` or `fsync`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def get_signature(path: str | Path) -> FileSignature | None:
    """Return the change time in ns, inode and size in bytes of `path`, or None if `stat` fails."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a `Path` would slow every `act`)
    except OSError:
        return None
    return status.st_ctime_ns, status.st_ino, status.st_size


def list_names(directory: str | Path) -> list[str]:
    """Return the entry names of `directory`, or an empty list if it is missing or is a file."""
    try:
        return os.listdir(directory)  # noqa: PTH208 (avoids a `Path` for each entry)
    except FileNotFoundError, NotADirectoryError:
        return []


def move_durably(source: Path, target: Path) -> None:
    """Flush the file or directory `source`, rename it to `target`, and flush the rename."""
    for path in (*source.rglob("*"), source):
        _flush_path(path)
    _create_directories(target.parent)
    source.replace(target)
    _flush_path(target.parent)


def replace_file(target: Path, content: bytes) -> None:
    """Atomically replace the file `target` with `content`.

    The caller must ensure that no other writer replaces `target` concurrently.
    """
    _create_directories(target.parent)
    temporary = target.with_name(f"{target.name}.draft")
    try:
        temporary.write_bytes(content)
        move_durably(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def replace_with_tombstone(directory: Path, tombstone: Path) -> None:
    """Remove `directory` atomically by renaming it to `tombstone`, then delete its contents."""
    delete_path(tombstone)
    with ignore_full_disk():
        directory.rename(tombstone)
    if directory.exists():  # The parent needs another block for the longer name.
        clear_directory(directory)
        directory.rename(tombstone)
    _flush_path(tombstone.parent)
    clear_directory(tombstone)


def clear_directory(directory: Path) -> None:
    """Delete the contents of `directory`, unless it is a symbolic link."""
    if not directory.is_symlink():
        for name in list_names(directory):
            delete_path(directory / name)


def delete_path(path: Path) -> None:
    """Delete the file, symbolic link or directory tree at `path`, if it exists."""
    with contextlib.suppress(FileNotFoundError):
        if path.is_dir(follow_symlinks=False):
            shutil.rmtree(path)
        else:
            path.unlink()


def quarantine_path(path: Path) -> Path:
    """Rename the damaged `path` to `NAME.damaged-TIMESTAMP`, and return the new path.

    gyoji neither reads nor deletes a path with such a name.
    """
    return path.rename(path.with_name(f"{path.name}.damaged-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}"))


def _create_directories(directory: Path) -> None:
    missing = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    for path in missing:
        _flush_path(path.parent)


def _flush_path(path: Path) -> None:
    with open_descriptor(path) as descriptor:
        os.fsync(descriptor)


def _measure_size(path: Path) -> int:
    """Return the size in bytes of the file or tree at `path`, which may change concurrently."""
    if path.is_file():
        return path.stat().st_size
    size_bytes = 0
    for _, _, names, descriptor in os.fwalk(path):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                size_bytes += os.lstat(name, dir_fd=descriptor).st_size
    return size_bytes


def _read_format_version(path: Path) -> str | None:
    """Return the number in the `format` file at `path`, or None if there is none."""
    with contextlib.suppress(FileNotFoundError):
        if (content := path.read_bytes().strip()).isdigit():
            return content.decode()
    return None


def _delete_unlocked_directories(root: Path) -> None:
    """Delete the unlocked staging directories in `root`, which killed writers left behind.

    A running writer holds a lock on its own directory.
    """
    for directory in root.iterdir():
        with contextlib.suppress(OSError), open_descriptor(directory) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(directory)
