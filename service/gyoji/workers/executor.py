"""Running the rollouts of training and evaluation in parallel, locally or on a Ray cluster."""

import contextlib
import os
import socket
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from importlib import import_module
from itertools import filterfalse, islice
from typing import Protocol

from gyoji.core.episode import Rollout, RolloutAttempt, RolloutResult
from gyoji.core.errors import GyojiError, InvalidInputError, UnavailableError
from gyoji.core.layout import Layout
from gyoji.core.params import Params
from gyoji.core.scenario import Scenario
from gyoji.workers.pool import Pool, get_shared_pool
from gyoji.workers.proxy import WorkerProxy

_CONNECT_TIMEOUT_S = 5


class RolloutExecutor(Protocol):
    """Runs up to `worker_count` rollouts at a time."""

    worker_count: int

    def get_layout(self, scenario: Scenario, params: Params) -> Layout:
        """Return the layout of `scenario` under `params`."""

    def run_rollouts(self, rollouts: Iterable[Rollout]) -> Iterator[RolloutResult]:
        """Run `rollouts` in parallel, yield their results in order, and raise the first error."""

    def attempt_rollouts(
        self, rollouts: Sequence[Rollout], should_skip: Callable[[int], bool]
    ) -> Iterator[RolloutAttempt]:
        """Start `rollouts` in order, and yield each index with its result or error on completion.

        `should_skip` is called with the index of each rollout just before it would start.
        """


class LocalExecutor:
    """A `RolloutExecutor` on `pool`. `worker_count` defaults to the pool's `Settings.workers`."""

    def __init__(self, pool: Pool, worker_count: int | None = None) -> None:
        self._pool = pool
        self.worker_count = worker_count or pool.settings.workers

    def get_layout(self, scenario: Scenario, params: Params) -> Layout:
        """Return the layout of `scenario` under `params`, building the task if needed."""
        return self._pool.get_task_process(scenario, params).layout

    def run_rollouts(self, rollouts: Iterable[Rollout]) -> Iterator[RolloutResult]:
        """Run `rollouts` in parallel, yield their results in order, and raise the first error."""
        return run_rollouts(self._pool, rollouts, self.worker_count)

    def attempt_rollouts(
        self, rollouts: Sequence[Rollout], should_skip: Callable[[int], bool]
    ) -> Iterator[RolloutAttempt]:
        """Run `rollouts` in parallel, and yield each index with its result or error on completion.

        A rollout is omitted if `should_skip` returns True for its index just before it would start.
        """
        indices = filterfalse(should_skip, range(len(rollouts)))
        running: dict[Future[RolloutResult], int] = {}
        with _open_threads(self._pool, self.worker_count) as (threads, run_rollout):
            while True:
                for index in islice(indices, self.worker_count - len(running)):
                    running[threads.submit(run_rollout, rollouts[index])] = index
                if not running:
                    return
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    error = future.exception()
                    result = error if isinstance(error, GyojiError) else future.result()
                    yield running.pop(future), result


def run_rollouts(
    pool: Pool, rollouts: Iterable[Rollout], worker_count: int | None = None, *, gui: bool = False
) -> Iterator[RolloutResult]:
    """Run rollouts in parallel, and yield their results in order. The first error is raised.

    Args:
        pool: The pool whose workers simulate.
        rollouts: The episodes to run.
        worker_count: The number that run at a time; by default `Settings.workers`.
        gui: Whether to show the episodes in sumo-gui.
    """
    with _open_threads(pool, worker_count or pool.settings.workers, gui) as (threads, run_rollout):
        yield from threads.map(run_rollout, rollouts)


@contextlib.contextmanager
def open_executor(
    worker_count: int | None = None, ray_address: str | None = None
) -> Iterator[RolloutExecutor]:
    """Yield an executor on the shared local pool, or on a Ray cluster.

    Args:
        worker_count: The number of rollouts at a time; by default one for each core.
        ray_address: The `HOST:PORT` of the cluster's head, or None to run locally.

    Raises:
        InvalidInputError: `ray_address` is malformed.
        UnavailableError: Ray is not installed, or the cluster cannot be joined.
    """
    if ray_address is None:
        yield LocalExecutor(get_shared_pool(), worker_count)
        return
    _check_reachable(ray_address)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import_module("ray")
    except ImportError:
        raise UnavailableError(
            "ray: it is not installed; run pip install '.[ray]' in a clone of gyoji"
        ) from None
    from gyoji.workers.cluster import connect_cluster

    with connect_cluster(ray_address, worker_count) as executor:
        yield executor


def _check_reachable(address: str) -> None:
    """Raise an error unless `address` is a valid `HOST:PORT` that accepts a TCP connection.

    Ray itself would retry an unreachable address for minutes.
    """
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise InvalidInputError(f"ray: expected the HOST:PORT of a cluster's head, not {address!r}")
    host = host.strip("[]")
    try:
        socket.create_connection((host, int(port)), _CONNECT_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        raise UnavailableError(
            f"ray: cannot connect to a cluster at {host}:{port}: {error}"
        ) from None


@contextlib.contextmanager
def _open_threads(
    pool: Pool, thread_count: int, gui: bool = False
) -> Iterator[tuple[ThreadPoolExecutor, Callable[[Rollout], RolloutResult]]]:
    """Yield a thread pool of `thread_count` threads, and a function that runs a rollout on `pool`.

    `gui` shows the rollouts in sumo-gui. Exiting the context cancels the queued rollouts, and kills
    the workers of the running ones.
    """
    threads, workers = ThreadPoolExecutor(thread_count), weakref.WeakSet[WorkerProxy]()
    try:
        yield threads, partial(pool.run_rollout, gui=gui, on_spawn=workers.add)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(workers):
            worker.close()
