"""The files of an upload as a table indexed by name, and the limits on an upload.

Nothing is unpacked under a name that a user chose, and a path in a user's file is only ever
looked up in this table. So no path can lead outside the upload.
"""

import contextlib
import gzip
import lzma
import os
import posixpath
import shutil
import tempfile
import unicodedata
import zipfile
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO
from urllib.parse import unquote

from gyoji.core.errors import InvalidInputError, TooLargeError
from gyoji.sumo.importing.metadata import format_names

# Each limit is well above what a large city needs.
MAX_FILES = 10_000
MAX_UNPACKED_BYTES = 4 << 30
MAX_COMPRESSION_RATIO = 300
"""SUMO's files compress by a factor of 5 to 100, and decompression bombs by about 1,000."""
RATIO_EXEMPT_BYTES = 32 << 20
"""Up to this unpacked size, any compression ratio is accepted."""
MAX_REPEATED_BYTES = 64 << 20
MAX_ZIP_DEPTH = 3
MAX_INCLUDE_DEPTH = 16
MAX_DEPARTURES = 10_000_000
MAX_DURATION_S = 7 * 86_400
MIN_STEP_S, MAX_STEP_S = 0.001, 60.0

_CONFIGURATION_SUFFIXES = (".sumocfg", ".sumo.cfg", ".sumocfg.xml", ".sumocfg.txt")
_OS_METADATA_NAMES = {"__MACOSX", "Thumbs.db", "desktop.ini"}
_GZIP_MAGIC = b"\x1f\x8b"
_ZIP_UTF8_FLAG = 0x800
_CHUNK_BYTES = 1 << 20
# zipfile raises RuntimeError for an encrypted member or an unsupported compression method.
_READ_ERRORS = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


@dataclass(frozen=True)
class _Entry:
    """A file on disk or a member of a zip, with its sizes in bytes."""

    open: Callable[[], IO[bytes]]
    size: int
    compressed_size: int

    @classmethod
    def from_path(cls, path: Path) -> _Entry:
        """Return the entry for the file at `path`."""
        size = path.stat().st_size
        return cls(lambda: path.open("rb"), size, size)


class Upload:
    """A read-only table of the files in `sources`, indexed by relative POSIX path.

    Args:
        sources: Files, directories and zips. A configuration file also makes the files in and
            below its directory available.
        scratch_directory: Holds temporary copies of nested zips.

    Raises:
        InvalidInputError: A source is missing or unreadable, or two files have the same name.
        TooLargeError: The upload exceeds a limit on file count, size or nesting.
    """

    def __init__(self, sources: Sequence[Path], scratch_directory: Path) -> None:
        self.provided_names: list[str] = []
        """All file names, except those that are available only through a configuration file."""
        self.used_names: dict[str, None] = {}
        """The names passed to `charge_size_limit`, as an ordered set."""
        self.inexact_matches: dict[str, str] = {}
        """Each required path that does not exist as written, and the file that was used for it."""
        self._entries: dict[str, _Entry] = {}
        self._names_by_base_name: defaultdict[str, list[str]] = defaultdict(list)
        self._scratch_directory = scratch_directory
        self._gzip_sizes: dict[str, int] = {}
        self._unzipped_bytes = self._charged_bytes = self._repeated_bytes = 0
        for source in dict.fromkeys(sources):
            with _translate_read_errors(str(source)):
                self._add_source(source, f"{source.name}/" if len(sources) > 1 else "")
        for source in filter(Path.is_file, sources):
            if is_configuration(source.name):
                for name, path in islice(_walk_directory(source.parent), MAX_FILES):
                    self._index_entry(name, _Entry.from_path(path))

    def find_file(self, reference: str, referrer: str = "") -> str | None:
        """Return the name of the file that a path refers to, or None if there is none.

        Args:
            reference: The path, which may have been written on another machine or system. If it
                does not exist as written, it is matched by its last components, ignoring case.
            referrer: The name of the file that contains the path.

        Raises:
            InvalidInputError: Several files match equally well.
        """
        for spelling in (reference, unquote(reference)):
            path = _resolve_reference(spelling, referrer)
            if path in self._entries:
                return path
            if candidates := self._names_by_base_name.get(_split_path(path)[0]):
                return _select_closest_name(path, candidates, referrer)
        return None

    def require_file(self, reference: str, referrer: str) -> str:
        """Return `find_file(reference, referrer)`, and record the match if it is inexact.

        Raises:
            InvalidInputError: No file matches, or several match equally well.
        """
        if name := self.find_file(reference, referrer):
            if name != _resolve_reference(unquote(reference), referrer):
                self.inexact_matches[reference[:300]] = name
            return name
        raise InvalidInputError(
            f"{referrer}: requires {reference[:300]!r}, which is not in the upload; add that file"
        )

    @contextlib.contextmanager
    def open_file(self, name: str) -> Iterator[IO[bytes] | gzip.GzipFile]:
        """Open the file `name` for binary reading, and decompress it if it is gzipped.

        Raises:
            InvalidInputError: The file cannot be read.
            TooLargeError: Its decompressed size or compression ratio exceeds the limit.
        """
        entry = self._entries[name]
        with _translate_read_errors(name), entry.open() as stream:
            is_gzipped = stream.read(2) == _GZIP_MAGIC
            stream.seek(0)
            content = gzip.GzipFile(fileobj=stream) if is_gzipped else None
            if content and name not in self._gzip_sizes:
                self._gzip_sizes[name] = _measure_gzip(name, content, entry.compressed_size)
            yield content or stream

    def charge_size_limit(self, name: str) -> None:
        """Count the size of the file `name`, which is about to be copied, against the limits.

        Raises:
            TooLargeError: All copied files, or those that are copied repeatedly, are too large.
        """
        with self.open_file(name):  # Opening a gzipped file measures it.
            size = self._gzip_sizes.get(name, self._entries[name].size)
        self._charged_bytes += size
        self._repeated_bytes += size if name in self.used_names else 0
        self.used_names[name] = None
        _check_total_size(name, self._charged_bytes)
        if self._repeated_bytes > MAX_REPEATED_BYTES:
            raise TooLargeError(
                f"{name}: files that are included more than once may total at most "
                f"{MAX_REPEATED_BYTES >> 20} MiB"
            )

    def _add_source(self, source: Path, directory_prefix: str) -> None:
        """Add the file `source`, or all files below it with `directory_prefix` on their names."""
        if source.is_dir():
            for name, path in _walk_directory(source):
                self._add_file(directory_prefix + name, _Entry.from_path(path))
        elif source.is_file():
            self._add_file(_decode_file_name(source.name), _Entry.from_path(source))
        else:
            raise InvalidInputError(f"{source}: there is no such file or directory")

    def _add_file(self, name: str, entry: _Entry, zip_depth: int = 0) -> None:
        """Add `entry` to the table as `name`. If it is a zip, add its members too.

        `zip_depth` is the number of zips that enclose it.
        """
        if name in self._entries:
            raise InvalidInputError(f"{name}: the upload has two files with this name")
        if len(self._entries) >= MAX_FILES:
            raise TooLargeError(f"the upload has more than {MAX_FILES:,} files")
        self._index_entry(name, entry)
        with _translate_read_errors(name):
            if _is_zip(name, entry, zip_depth):
                self._add_zip_members(name, entry, zip_depth + 1)
            else:
                self.provided_names.append(name)

    def _add_zip_members(self, name: str, entry: _Entry, zip_depth: int) -> None:
        """Check the zip `entry` against the limits, and add its members below the path `name`."""
        if zip_depth > MAX_ZIP_DEPTH:
            raise TooLargeError(f"{name}: zips may be nested at most {MAX_ZIP_DEPTH} deep")
        archive = zipfile.ZipFile(entry.open() if zip_depth == 1 else self._copy_to_disk(entry))
        size = sum(member.file_size for member in archive.infolist())
        self._unzipped_bytes += size
        _check_total_size(name, self._unzipped_bytes)
        _check_compression_ratio(name, size, entry.compressed_size)
        for member in archive.infolist():
            parts = _decode_member_name(member).split("/")
            if parts[-1] and not any(map(_is_os_metadata, parts)):
                path = "/".join([name, *(part for part in parts if part not in ("", ".", ".."))])
                opener = partial(archive.open, member)
                member_entry = _Entry(opener, member.file_size, member.compress_size)
                self._add_file(path, member_entry, zip_depth)

    def _copy_to_disk(self, entry: _Entry) -> IO[bytes]:
        """Return a temporary copy of `entry`, which seeks fast. The caller must keep it open."""
        copy = tempfile.TemporaryFile(dir=self._scratch_directory)  # noqa: SIM115
        with entry.open() as stream:
            shutil.copyfileobj(stream, copy)
        return copy

    def _index_entry(self, name: str, entry: _Entry) -> None:
        """Make `entry` available to lookups as `name`, unless that name is already in use."""
        if self._entries.setdefault(name, entry) is entry:
            self._names_by_base_name[_split_path(name)[0]].append(name)


def is_configuration(name: str) -> bool:
    """Return whether the file name `name` has the suffix of a SUMO configuration."""
    return name.lower().endswith(_CONFIGURATION_SUFFIXES)


def _resolve_reference(reference: str, referrer: str) -> str:
    """Return `reference` as a normalized POSIX path, joined to the directory of `referrer`."""
    path = reference.strip().replace("\\", "/")
    return posixpath.normpath(posixpath.join(posixpath.dirname(referrer), path))


def _split_path(path: str) -> list[str]:
    """Return the components of `path` in reverse order, Unicode-normalized and case-folded.

    This matches how Windows and macOS compare file names.
    """
    return unicodedata.normalize("NFC", path).casefold().split("/")[::-1]


def _select_closest_name(path: str, candidates: list[str], referrer: str) -> str:
    """Return the one of `candidates` that shares the most trailing components with `path`.

    A tie goes to a file in the directory of `referrer`, and is otherwise an `InvalidInputError`.
    """

    def compute_similarity(name: str) -> tuple[int, bool]:
        shared = posixpath.commonprefix([_split_path(path), _split_path(name)])
        return len(shared), posixpath.dirname(name) == posixpath.dirname(referrer)

    max_similarity = max(map(compute_similarity, candidates))
    best = [name for name in candidates if compute_similarity(name) == max_similarity]
    if len(best) > 1:
        raise InvalidInputError(
            f"{referrer or 'config'}: {path!r} could be any of {format_names(best)}"
        )
    return best[0]


@contextlib.contextmanager
def _translate_read_errors(name: str) -> Iterator[None]:
    """Convert I/O and decompression errors to an `InvalidInputError` about the file `name`."""
    try:
        yield
    except _READ_ERRORS as error:
        cause = getattr(error, "strerror", None) or error
        cause = "it is password-protected" if "password" in str(cause) else cause
        raise InvalidInputError(f"{name}: cannot be read: {cause}") from None


def _walk_directory(root: Path) -> Iterator[tuple[str, Path]]:
    """Yield the relative name and the path of each file below `root`, breadth first.

    Symbolic links to directories, and to files outside `root`, are skipped.
    """
    root = root.resolve()
    directories = deque([root])
    while directories:
        with contextlib.suppress(PermissionError):
            for path in sorted(directories.popleft().iterdir()):
                if _is_os_metadata(path.name):
                    continue
                if path.is_dir() and not path.is_symlink():
                    directories.append(path)
                elif path.is_file() and path.resolve().is_relative_to(root):
                    yield _decode_file_name(path.relative_to(root).as_posix()), path


def _decode_file_name(name: str) -> str:
    """Return `name` with bytes that are not UTF-8 replaced, so that it can be printed."""
    return os.fsencode(name).decode(errors="replace")


def _decode_member_name(member: zipfile.ZipInfo) -> str:
    """Return the path of `member` in its zip, with forward slashes."""
    name = member.filename
    if not member.flag_bits & _ZIP_UTF8_FLAG:
        with contextlib.suppress(UnicodeError):  # macOS writes UTF-8 without setting the flag.
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")


def _is_os_metadata(component: str) -> bool:
    """Return whether the path component `component` is hidden or belongs to a file manager."""
    is_hidden = component.startswith(".") and component not in (".", "..")
    return is_hidden or component in _OS_METADATA_NAMES


def _is_zip(name: str, entry: _Entry, zip_depth: int) -> bool:
    """Return whether `entry` is a zip: by the suffix of `name` or, without one, by its content."""
    suffix = posixpath.splitext(name)[1].lower()
    if suffix or zip_depth:
        return suffix == ".zip"
    with entry.open() as stream:  # Some HTTP clients send no file name.
        return zipfile.is_zipfile(stream)


def _measure_gzip(name: str, content: gzip.GzipFile, compressed_size: int) -> int:
    """Return the decompressed size of `content` in bytes, checking the limits while reading.

    The size in a gzip trailer cannot be trusted, and decompressing is far faster than parsing.
    """
    size = 0
    while chunk := content.read(_CHUNK_BYTES):
        size += len(chunk)
        _check_total_size(name, size)
        _check_compression_ratio(name, size, compressed_size)
    content.seek(0)
    return size


def _check_total_size(name: str, size: int) -> None:
    """Raise `TooLargeError` about the file `name` if `size` exceeds `MAX_UNPACKED_BYTES`."""
    if size > MAX_UNPACKED_BYTES:
        raise TooLargeError(f"{name}: the upload unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB")


def _check_compression_ratio(name: str, size: int, compressed_size: int) -> None:
    """Raise `TooLargeError` if the file `name` exceeds `MAX_COMPRESSION_RATIO`.

    `size` and `compressed_size` are in bytes. A `size` up to `RATIO_EXEMPT_BYTES` is exempt.
    """
    if size > max(RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * compressed_size):
        raise TooLargeError(f"{name}: unpacks to over {MAX_COMPRESSION_RATIO} times its size")
