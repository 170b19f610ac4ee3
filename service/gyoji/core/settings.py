"""The operator's settings, and the machine limits from which their defaults follow.

Settings are read from `GYOJI_*` environment variables, which command-line flags override.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, Self

from platformdirs import user_data_path
from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from gyoji.core.errors import InvalidInputError

_ROOT = Path("/")


def count_usable_cores(root: Path = _ROOT) -> int:
    """Return the number of cores in the affinity mask, capped by the lowest cgroup CPU quota.

    `root` is the directory that contains `proc` and `sys`.
    """
    core_count = os.process_cpu_count() or 1
    quotas = [
        _read_limit(directory, *file_names)
        for directory in _list_cgroups(root, "cpu")
        for file_names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    ]
    return min([core_count, *(math.ceil(quota[0] / quota[1]) for quota in quotas if quota)])


def get_usable_memory_mb(root: Path = _ROOT) -> int:
    """Return the physical memory in MiB, capped by this process's lowest cgroup memory limit.

    `root` is the directory that holds `proc` and `sys`.
    """
    physical_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = [
        limit
        for directory in _list_cgroups(root, "memory")
        for file_name in ("memory.max", "memory.high", "memory.limit_in_bytes")
        for limit in _read_limit(directory, file_name)
    ]
    return min([physical_bytes, *limits]) >> 20


def _list_cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroups for `controller`, and of their ancestors.

    systemd and Slurm set limits below the hierarchy's root. A container may have only its own
    cgroup mounted, as the root; the deeper directories then do not exist.
    """
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")  # Version 1 or 2.
        cgroup = PurePosixPath(path.lstrip("/"))
        yield from (mount / ancestor for ancestor in (cgroup, *cgroup.parents))


def _read_limit(directory: Path, *file_names: str) -> list[int]:
    """Return the integers in the files `file_names` of the cgroup `directory`.

    The list is empty if the files are missing, or if a value is `max` or -1, which mean no limit.
    """
    tokens = [token for name in file_names for token in _read_text(directory / name).split()]
    return [int(token) for token in tokens] if all(map(str.isdigit, tokens)) else []


def _read_text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


class BaseGyojiSettings(BaseSettings):
    """The base class of a group of settings. Each package declares its own group."""

    model_config = SettingsConfigDict(env_prefix="GYOJI_", env_ignore_empty=True, frozen=True)

    @classmethod
    def load(cls, **flags: Any) -> Self:
        """Read the settings from the environment, overridden by the `flags` that are not None.

        Raises:
            InvalidInputError: A setting is invalid.
        """
        try:
            return cls(**{name: flag for name, flag in flags.items() if flag is not None})
        except ValidationError as error:
            cause = InvalidInputError.from_validation(error)
            raise InvalidInputError(f"invalid setting: {cause}") from None


class Settings(BaseGyojiSettings):
    """The settings that all commands and the server share."""

    home: Path = Field(default_factory=lambda: user_data_path("gyoji"))
    workers: int = Field(default_factory=count_usable_cores, ge=1, le=4096)
    worker_timeout_s: float = Field(60, gt=0)
    """The longest time without a reply or a heartbeat from a worker."""
    load_timeout_s: float = Field(300, gt=0)
    """The longest time that a worker may take to build or load a network."""
    worker_memory_mb: int = Field(8192, ge=256)
    job_memory_mb: int = Field(
        default_factory=lambda: max(get_usable_memory_mb() // 2, 1024), ge=256
    )
    """The memory limit of a job's own process, excluding its workers."""
