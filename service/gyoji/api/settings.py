"""The settings of the server, read from `GYOJI_*` environment variables."""

import ipaddress
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import Field, SecretStr, field_validator
from pydantic_settings import NoDecode

from gyoji.core.settings import Settings, get_usable_memory_mb

_MEMORY_MB_PER_ENV = 30


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _get_default_memory_mb() -> int:
    return get_usable_memory_mb() * 3 // 4


def _get_default_max_envs() -> int:
    return max(1, min(4096, _get_default_memory_mb() // _MEMORY_MB_PER_ENV))


class ServerSettings(Settings):
    """The settings of `gyoji serve`. docs/operations.md describes every field."""

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    token: SecretStr | None = None
    inference_token: SecretStr | None = None
    allowed_hosts: Annotated[frozenset[str], NoDecode] = frozenset()
    max_envs: int = Field(default_factory=_get_default_max_envs, ge=1)
    max_env_memory_mb: int = Field(default_factory=_get_default_memory_mb, ge=1)
    max_result_mb: int = Field(64, ge=1)
    max_act_mb: int = Field(128, ge=4)
    max_batch_size: int = Field(1024, ge=1)
    max_body_mb: int = Field(32, ge=1)
    max_upload_mb: int = Field(1024, ge=1)
    idle_timeout_s: float = Field(1800, gt=0)
    connection_timeout_s: float = Field(30, gt=0)
    act_timeout_s: float = Field(60, gt=0)
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    @field_validator("allowed_hosts", mode="before")
    @classmethod
    def _parse_hosts(cls, hosts: object) -> object:
        """Split a `hosts` string at commas and spaces into lower-case names."""
        return hosts.lower().replace(",", " ").split() if isinstance(hosts, str) else hosts
