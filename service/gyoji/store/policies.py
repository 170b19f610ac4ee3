"""The versions and aliases of stored policies.

A version exists while `policies/NAME/VERSION/` does, and only `remove_reference` deletes that
directory. `policies/NAME/index.json` does not decide, since a copy can leave it missing, damaged,
older or newer. A removed version leaves the empty directory `VERSION.removed`, its tombstone, so
its number stays reserved without `index.json`. Aliases are recorded only in `index.json`.
"""

import contextlib
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import from_json

from gyoji.core.card import Card
from gyoji.core.errors import (
    ConflictError,
    InvalidInputError,
    NotFoundError,
    StorageError,
    describe_unknown_name,
)
from gyoji.policies.model import CARD_FILE, MODEL_FILE, WEIGHTS_FILE
from gyoji.policies.stored import KINDS, compute_digests, list_formats, read_card
from gyoji.policies.timing_plan import annotate_timing_card
from gyoji.store import data_directory as storage
from gyoji.store.data_directory import TOMBSTONE_SUFFIX, DataDirectory, get_signature

LATEST = "latest"
MAX_ALIASES = 100

_INDEX_FILE = "index.json"
_TIMESTAMP_RESOLUTION_NS = 2_000_000_000
"""Two changes within this interval can have the same timestamp on the coarsest file systems."""
_is_version = re.compile("[1-9][0-9]{0,17}").fullmatch

_log = logging.getLogger(__name__)

type _Version = Annotated[int, Field(ge=0, lt=10**17, strict=True)]


class PolicyIndex(BaseModel):
    """The versions and aliases of one policy name.

    The index is kept when its versions are removed, so no version number is reused.
    """

    last_version: _Version = 0
    versions: list[_Version] = []
    aliases: dict[str, _Version] = {}
    jobs: dict[str, _Version] = {}
    """The version that each job stored, by job id."""

    @cached_property
    def selectors(self) -> dict[str, int]:
        """The version for each valid suffix after the `@` of a reference."""
        newest = {LATEST: self.versions[-1]} if self.versions else {}
        aliases = {
            key: version for key, version in self.aliases.items() if version in self.versions
        }
        return aliases | newest | {str(version): version for version in self.versions}

    def resolve_version(self, name: str, selector: str) -> int:
        """Return the version that `name@selector` refers to, or raise `NotFoundError`."""
        if selector in self.selectors:
            return self.selectors[selector]
        if selector in self.aliases:
            version = self.aliases[selector]
            raise NotFoundError(
                f"{name}@{selector} points at version {version}, but policies/{name}/{version} "
                "is missing: restore it, or move or remove the alias"
            )
        cause = describe_unknown_name("version or alias", selector[:80], self.selectors)
        raise NotFoundError(f"policy {name!r}: {cause}")


_EMPTY_INDEX = PolicyIndex()


def split_reference(ref: str) -> tuple[str, str]:
    """Return the name in `ref` and the selector after its `@`, which defaults to `latest`."""
    name, separator, selector = ref.partition("@")
    return name, selector if separator else LATEST


class PolicyStore:
    """The trained and uploaded policies in a data directory.

    Args:
        data_directory: The directory that contains `policies/`.
        check_new_name: Raises if no policy may be stored under the name that it receives.
        job_id: The job that this process runs, which is recorded with each version that it adds.
    """

    def __init__(
        self,
        data_directory: DataDirectory,
        check_new_name: Callable[[str], object],
        job_id: str | None = None,
    ) -> None:
        self._data_directory = data_directory
        self._root = data_directory.path / "policies"
        self._check_new_name = check_new_name
        self._job_id = job_id
        self._index_cache: dict[str, tuple[object, PolicyIndex]] = {}

    def add_model(self, card: Card, onnx: bytes, weights: bytes | None = None) -> Card:
        """Store `card` with the model `onnx` and any safetensors `weights`, as `add_files` does."""
        files = {MODEL_FILE: onnx} | ({} if weights is None else {WEIGHTS_FILE: weights})
        return self.add_files(card, files)

    def add_files(self, card: Card, files: Mapping[str, bytes]) -> Card:
        """Store a policy of any kind as the next version of `card.name`.

        Args:
            card: The policy's card.
            files: The content of its other files, by name. See `gyoji.policies.stored`.

        Returns:
            The stored card, with its version, creation time, formats and digests.

        Raises:
            InvalidInputError: `card.name` is invalid or reserved.
            StorageError: The files cannot be written, or would exceed the quota.
        """
        self._check_new_name(card.name)
        with (
            self._data_directory.create_staging_directory() as staging,
            self._lock_index(card.name) as (index, directory),
        ):
            version = index.last_version = index.last_version + 1
            fields = {"version": version, "created": datetime.now(UTC)}
            fields |= {"formats": list_formats(files), "sha256": compute_digests(files)}
            staged = staging / "policy"
            staged.mkdir()
            for name, content in files.items():
                (staged / name).write_bytes(content)
            card = annotate_timing_card(card.model_copy(update=fields), staged)
            (staged / CARD_FILE).write_text(card.model_dump_json(indent=2) + "\n", "utf-8")
            self._data_directory.check_quota(staged)
            index.versions.append(version)
            if self._job_id:
                index.jobs[self._job_id] = version
            # The index is written first, so that a job's version never exists without its entry.
            _save_index(directory, index)
            storage.move_durably(staged, self.get_directory(card.name, version))
        return card

    def set_alias(self, ref: str, alias: str) -> int:
        """Point `alias` at the version that `ref` resolves to, and return that version.

        Raises:
            InvalidInputError: `alias` is invalid, or the policy has `MAX_ALIASES` others.
            NotFoundError: `ref` resolves to no version.
        """
        if storage.check_name("alias", alias).isdigit() or alias == LATEST:
            raise InvalidInputError(f"alias: must be neither a number nor {LATEST!r}")
        name, selector = split_reference(ref)
        with self._lock_index(name) as (index, directory):
            version = index.aliases[alias] = index.resolve_version(name, selector)
            if len(index.aliases) > MAX_ALIASES:
                raise InvalidInputError(f"alias: a policy may have at most {MAX_ALIASES}")
            _save_index(directory, index)
        return version

    def remove_reference(self, ref: str) -> None:
        """Remove the policy, version or alias that `ref` names. This needs no free disk space.

        `name` removes all versions, `name@3` one version, and `name@alias` only the alias.

        Raises:
            ConflictError: An alias points at the version.
            NotFoundError: `ref` resolves to no version.
        """
        name, selector = split_reference(ref)
        with self._lock_index(name) as (index, directory):
            if selector in index.aliases:
                _remove_alias(directory, index, selector)
                return
            removed = [index.resolve_version(name, selector)]
            if ref == name:
                removed = sorted(map(int, filter(_is_version, storage.list_names(directory))))
                index.aliases = {}
            for alias, version in index.aliases.items():
                if version in removed:
                    raise ConflictError(
                        f"{name}@{alias} points at version {version}: move or remove it"
                    )
            for version in removed:
                tombstone = directory / f"{version}{TOMBSTONE_SUFFIX}"
                storage.replace_with_tombstone(self.get_directory(name, version), tombstone)
            index.versions = [version for version in index.versions if version not in removed]
            index.jobs = {job: value for job, value in index.jobs.items() if value not in removed}
            with storage.ignore_full_disk():  # The tombstones record the removal.
                _save_index(directory, index)

    def get_index(self, name: str) -> PolicyIndex:
        """Return the current index of `name`, which is empty if the name is unknown.

        The index is cached while the signatures of its directory and file are unchanged, so the
        caller must not modify it. Raises `StorageError` if it cannot be read.
        """
        directory = f"{self._root}/{name}"
        if not (storage.is_valid_name(name) and (directory_signature := get_signature(directory))):
            return _EMPTY_INDEX
        signatures = directory_signature, get_signature(f"{directory}/{_INDEX_FILE}")
        if (entry := self._index_cache.get(name)) and entry[0] == signatures:
            return entry[1]
        age_ns = time.time_ns() - max(signature[0] for signature in signatures if signature)
        try:
            index, is_complete = _load_index(Path(directory))
        except OSError as error:
            raise StorageError(f"policy {name!r} cannot be read: {error.strerror}") from error
        if is_complete and age_ns > _TIMESTAMP_RESOLUTION_NS:
            self._index_cache[name] = signatures, index
        return index

    def list_indexes(self) -> dict[str, PolicyIndex]:
        """Return the index of each name that has a version, sorted, omitting unreadable ones."""
        with storage.translate_os_errors():
            names = sorted(storage.list_names(self._root))
        indexes = {}
        for name in names:
            with contextlib.suppress(StorageError):
                if (index := self.get_index(name)).versions:
                    indexes[name] = index
        return indexes

    def get_directory(self, name: str, version: int) -> Path:
        """Return the directory of the files of `name@version`."""
        return self._root / name / str(version)

    def read_card(self, name: str, version: int) -> Card:
        """Return the card of `name@version`.

        `name` and `version` override the stored fields, which differ in a renamed copy.
        """
        card = read_card(self.get_directory(name, version))
        return card.model_copy(update={"name": name, "version": version})

    def get_signature(self, name: str, version: int) -> object:
        """Return a value that changes when the card or the main file of `name@version` does."""
        directory, main_signature = f"{self._root}/{name}/{version}", None
        for file_name in KINDS:
            if main_signature := get_signature(f"{directory}/{file_name}"):
                break
        return main_signature, get_signature(f"{directory}/{CARD_FILE}")

    def find_job_card(self, job_id: str) -> Card | None:
        """Return the card of the version that job `job_id` stored, or None if it stored none."""
        for name, index in self.list_indexes().items():
            if job_id in index.jobs:
                return self.read_card(name, index.jobs[job_id])
        return None

    @contextlib.contextmanager
    def _lock_index(self, name: str) -> Iterator[tuple[PolicyIndex, Path]]:
        """Acquire the write lock, and yield the mutable index and the directory of `name`."""
        directory = self._root / storage.check_name("policy", name)
        with storage.translate_os_errors(), self._data_directory.acquire_lock():
            for tombstone in directory.glob(f"[1-9]*{TOMBSTONE_SUFFIX}/"):
                storage.clear_directory(tombstone)  # Completes an interrupted removal.
            yield _load_index(directory)[0], directory


def _load_index(directory: Path) -> tuple[PolicyIndex, bool]:
    """Reconcile `index.json` with the entries of `directory`.

    Returns:
        The index, and False if a version is still being copied in.
    """
    names = storage.list_names(directory)
    present = {int(name) for name in names if _is_version(name)}
    stems = (name.removesuffix(TOMBSTONE_SUFFIX) for name in names if "." in name)
    tombstones = set(map(int, filter(_is_version, stems)))
    stored, _ = _read_index_file(directory / _INDEX_FILE)
    unlisted = present.difference(stored.versions)
    # A copy from another data directory adds its tombstones, but deletes no files.
    hidden = {version for version in unlisted & tombstones if version <= stored.last_version}
    incomplete = {
        version
        for version in unlisted - hidden
        if not (directory / str(version) / CARD_FILE).exists()
    }
    versions = present - hidden - incomplete
    removed = tombstones - versions
    numbers = (*present, *tombstones, *stored.versions, *stored.aliases.values())
    index = PolicyIndex.model_construct(
        last_version=max((stored.last_version, *numbers)),
        versions=sorted(versions),
        aliases={key: version for key, version in stored.aliases.items() if version not in removed},
        jobs={job: version for job, version in stored.jobs.items() if version in versions},
    )
    return index, not incomplete


def _save_index(directory: Path, index: PolicyIndex) -> None:
    """Write `index` to the `index.json` in `directory`. A damaged file is quarantined."""
    path, content = directory / _INDEX_FILE, index.model_dump_json().encode()
    if _read_index_file(path)[1]:
        storage.replace_file(path, content)
        return
    # Write before the rename, so that the readable aliases survive a failed write.
    storage.replace_file(rebuilt := path.with_suffix(".rebuilt"), content)
    _log.warning("%s is damaged; moved to %s and rebuilt", path, storage.quarantine_path(path).name)
    storage.move_durably(rebuilt, path)


def _remove_alias(directory: Path, index: PolicyIndex, alias: str) -> None:
    """Save `index` in `directory` without `alias`, even on a full disk."""
    del index.aliases[alias]
    with storage.ignore_full_disk():
        _save_index(directory, index)
        return
    # Overwriting the file with shorter JSON, padded with spaces, allocates no block.
    stored, _ = _read_index_file(path := directory / _INDEX_FILE)
    stored.aliases.pop(alias, None)
    with path.open("r+b", buffering=0) as file:
        file.write(stored.model_dump_json(exclude_unset=True).encode().ljust(path.stat().st_size))
        os.fsync(file.fileno())


def _read_index_file(path: Path) -> tuple[PolicyIndex, bool]:
    """Return the valid fields of the index at `path`, and whether it is intact or missing."""
    try:
        content = path.read_bytes()
        return PolicyIndex.model_validate_json(content), True
    except FileNotFoundError, NotADirectoryError:
        return PolicyIndex(), True
    except IsADirectoryError:
        return PolicyIndex(), False
    except ValidationError as error:
        invalid = {detail["loc"][0] for detail in error.errors() if detail["loc"]}
    with contextlib.suppress(ValueError):
        if invalid:
            fields = {key: value for key, value in from_json(content).items() if key not in invalid}
            return PolicyIndex.model_validate(fields), False
    return PolicyIndex(), False
