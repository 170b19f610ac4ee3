"""The connection to `jobs.sqlite`, which recovers from a corrupt file and a full disk."""

import contextlib
import logging
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from gyoji.core.errors import StorageError
from gyoji.store import data_directory as storage

DATABASE_FILE = "jobs.sqlite"

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS jobs (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    kind TEXT NOT NULL,
    scenario TEXT NOT NULL,
    status TEXT NOT NULL DEFAULT 'queued',
    cancelling INTEGER NOT NULL DEFAULT 0,
    fraction REAL NOT NULL DEFAULT 0,
    attempts INTEGER NOT NULL DEFAULT 0,
    created TEXT NOT NULL,
    started TEXT,
    finished TEXT,
    policy TEXT,
    error TEXT,
    request TEXT NOT NULL,
    progress TEXT,
    result TEXT
);
CREATE INDEX IF NOT EXISTS by_status ON jobs (status);
"""
_BUSY_TIMEOUT_S = 30
_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)

_log = logging.getLogger(__name__)


class Database:
    """A thread-safe connection that opens on first use, and again if the file is replaced.

    Args:
        data_directory: The directory that contains `jobs.sqlite`.
        on_connect: Receives each new connection before any operation does.
    """

    def __init__(
        self,
        data_directory: storage.DataDirectory,
        on_connect: Callable[[sqlite3.Connection], None],
    ) -> None:
        self._data_directory = data_directory
        self._path = data_directory.path / DATABASE_FILE
        self._on_connect = on_connect
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._resources = contextlib.ExitStack()
        weakref.finalize(self, self._resources.close)

    def run_operation[T](self, operation: Callable[[sqlite3.Connection], T]) -> T:
        """Call `operation` with the connection, and return its result.

        If the file is corrupt, it is quarantined and `operation` is repeated on a new one. Any
        other database or OS error is raised as `StorageError`.
        """
        with self._lock, storage.translate_os_errors():
            try:
                try:
                    return self._try_operation(operation)
                except sqlite3.DatabaseError as error:
                    if _get_primary_code(error) not in _CORRUPTION_CODES:
                        raise
                    self._quarantine_file(error)
                return self._try_operation(operation)
            except sqlite3.DatabaseError as error:
                self._close_connection()
                raise StorageError(
                    f"the job records in {DATABASE_FILE} cannot be used: {error}"
                ) from error

    def _try_operation[T](self, operation: Callable[[sqlite3.Connection], T]) -> T:
        if self._connection and self._inode == _get_inode(self._path):
            return operation(self._connection)
        self._close_connection()
        try:
            connection = self._open_connection("NORMAL")
        except sqlite3.OperationalError as error:
            if _get_primary_code(error) != sqlite3.SQLITE_IOERR:
                raise
            # A full disk has no space for `jobs.sqlite-shm`. An exclusive connection needs none,
            # but excludes other processes, so it lasts for one operation.
            self._close_connection()
            with self._resources:
                return operation(self._open_connection("EXCLUSIVE"))
        self._connection = connection
        return operation(connection)

    def _open_connection(self, locking_mode: str) -> sqlite3.Connection:
        # SQLite does not wait for its own lock when it sets the journal mode.
        with self._data_directory.acquire_lock():
            connection = sqlite3.connect(
                self._path, timeout=_BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False
            )
            self._resources.callback(connection.close)
            self._inode = _get_inode(self._path)
            # A corrupt file must stay unmodified, and closing would checkpoint the WAL into it.
            connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, True)
            connection.executescript(f"PRAGMA locking_mode = {locking_mode}; {_SCHEMA}")
        connection.row_factory = sqlite3.Row
        connection.text_factory = lambda content: content.decode(errors="replace")
        self._on_connect(connection)
        connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, False)
        return connection

    def _close_connection(self) -> None:
        self._connection = None
        self._resources.close()

    def _quarantine_file(self, error: sqlite3.DatabaseError) -> None:
        with self._data_directory.acquire_lock():
            if self._inode == _get_inode(self._path):  # Otherwise another process moved it.
                target = storage.quarantine_path(self._path)
                for suffix in ("-wal", "-shm"):
                    with contextlib.suppress(FileNotFoundError):
                        Path(f"{self._path}{suffix}").rename(f"{target}{suffix}")
                message = "%s is corrupt (%s); moved to %s, and rebuilding it from jobs/"
                _log.error(message, self._path, error, target.name)
        self._close_connection()


@contextlib.contextmanager
def begin_transaction(connection: sqlite3.Connection) -> Iterator[None]:
    """Run the block in a write transaction on `connection`, and commit unless it raises."""
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


def _get_primary_code(error: sqlite3.DatabaseError) -> int:
    """Return SQLite's result code for `error`, without the bits of its extended code."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _get_inode(path: Path) -> int | None:
    signature = storage.get_signature(path)
    return signature[1] if signature else None
