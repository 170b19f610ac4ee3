"""Timing and output for all benchmarks. It imports nothing from gyoji."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock


def print_result(label: str, value: float, unit: str = "", *, detail: str = "") -> None:
    """Print `label`, `value` with its `unit`, and `detail` as one aligned line."""
    print(f"{label:<72}{value:>10.4g}{unit:<4} {detail}".rstrip(), flush=True)


def time_call(function: Callable[..., object], *arguments: object) -> float:
    """Return the wall time of `function(*arguments)` in seconds."""
    start_s = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_s


@contextmanager
def use_temporary_home() -> Iterator[Path]:
    """Set `GYOJI_HOME` to a temporary data directory, and yield its path."""
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, GYOJI_HOME=home):
        yield Path(home)
