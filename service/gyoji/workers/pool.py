"""The process tree: one fork server, a task process for each set of parameters, and episodes."""

import atexit
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Self

from cachetools import LRUCache

from gyoji.core.episode import Rollout, RolloutResult
from gyoji.core.errors import GyojiError, SimulationError, UnavailableError
from gyoji.core.layout import Layout
from gyoji.core.params import Params
from gyoji.core.policy import Policy
from gyoji.core.scenario import Scenario, check_compatibility
from gyoji.core.settings import Settings, get_usable_memory_mb
from gyoji.core.task import Workspace
from gyoji.store.catalog import Catalog
from gyoji.workers.proxy import WorkerProxy
from gyoji.workers.server import ScratchDirectory, WorkerServer

_MAX_CACHED_PROCESSES = 64
_CACHE_MEMORY_FRACTION = 1 / 16
_MIN_CONCURRENT_BUILDS = 8
_EPISODE_GROWTH_FACTOR = 1.5
"""An episode's memory once traffic has filled the network, relative to that after its reset."""
_WORKER_ENVIRONMENT = {
    # Forking is safe only in a single-threaded process, and other workers need the cores.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    # SUMO is reproducible only in a new malloc arena, which a lower inherited limit would prevent.
    "MALLOC_ARENA_MAX": "8",
}


class Pool:
    """Starts workers on demand. Thread-safe.

    Args:
        settings: The limits and timeouts. By default they are read from the environment.
        find_scenario: Resolves the scenario ids in parameters. By default the catalog does.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        find_scenario: Callable[[str], Scenario] | None = None,
    ) -> None:
        self.settings = settings or Settings.load()
        self.scratch = ScratchDirectory.with_random_name()
        self.build_slots = threading.Semaphore(max(self.settings.workers, _MIN_CONCURRENT_BUILDS))
        self._find_scenario = find_scenario or (
            lambda name: Catalog(self.settings).get_scenario(name)
        )
        self._lock = threading.RLock()
        self._is_closed = False
        self._fork_server: tuple[subprocess.Popen[bytes], WorkerProxy] | None = None
        self._processes = weakref.WeakValueDictionary[object, TaskProcess]()
        # Keeps recently used task processes alive. Each maps to the bytes that it is charged.
        self._cache = LRUCache[TaskProcess, int](
            int((get_usable_memory_mb() << 20) * _CACHE_MEMORY_FRACTION), getsizeof=int
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def get_task_process(
        self, scenario: Scenario, params: Params, *, gui: bool = False
    ) -> TaskProcess:
        """Return the process that holds the task of `scenario` and `params`, building it if needed.

        The process lives while it is referenced or cached. With `gui`, its episodes open sumo-gui.
        """
        referenced = {name: self._find_scenario(name) for name in params.referenced_ids}
        directories = tuple(source.files for source in (scenario, *referenced.values()))
        key = scenario.id, directories, params.model_dump_json(), gui
        with self._lock:
            if (process := self._processes.get(key)) is None:
                process = TaskProcess(self, scenario, params, referenced, gui)
                self._processes[key] = process
        process.ensure_worker()
        with self._lock:
            process.requested_at_s = time.monotonic()
            # The minimum charge bounds the number of entries; the maximum admits any one process.
            capacity = int(self._cache.maxsize)
            charge = max(process.memory_bytes, capacity // _MAX_CACHED_PROCESSES)
            self._cache[process] = min(charge, capacity)
        return process

    def evict_idle_processes(self, idle_s: float) -> None:
        """Evict from the cache the task processes that were not requested in the last `idle_s`.

        An evicted process exits once no env references it.
        """
        cutoff_s = time.monotonic() - idle_s
        with self._lock:
            for process in list(self._cache):
                if process.requested_at_s < cutoff_s:
                    del self._cache[process]

    def run_function[*Args, R](
        self, function: Callable[[*Args], R], *arguments: *Args, timeout_s: float | None = None
    ) -> R:
        """Return `function(*arguments)`, called in a new worker that isolates a crash or a hang.

        Raises:
            SimulationError: The worker failed, or exceeded `timeout_s` (default: `load_timeout_s`).
        """
        with contextlib.closing(self.spawn_worker(timeout_s)) as worker:
            return worker.run_function(function, *arguments)

    def run_rollout(
        self,
        rollout: Rollout,
        *,
        gui: bool = False,
        on_spawn: Callable[[WorkerProxy], None] = lambda _: None,
    ) -> RolloutResult:
        """Run a whole episode in a new worker, and return its result.

        Args:
            rollout: The episode to run.
            gui: Whether to show it in sumo-gui. This disables the timeout, since users can pause.
            on_spawn: Receives the worker, which another thread can close to cancel the rollout.

        Raises:
            InvalidInputError: The policy is incompatible with the scenario.
            SimulationError: The worker failed or was closed.
        """
        process = self.get_task_process(rollout.scenario, rollout.params, gui=gui)
        check_compatibility(rollout.policy.card, rollout.scenario, rollout.params, process.layout)
        with contextlib.closing(process.spawn_worker(rollout.policy)) as worker:
            on_spawn(worker)
            if gui:
                worker.set_timeout(0)
            return worker.call_method(
                WorkerServer.run_rollout, rollout.seed, rollout.policy, rollout.callback
            )

    @contextlib.contextmanager
    def create_temporary_directory(self) -> Iterator[Path]:
        """Yield a new directory that is removed afterwards, even if this process is killed."""
        with contextlib.closing(self.spawn_worker()) as worker:
            directory = worker.call_method(WorkerServer.create_directory)
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)

    def spawn_worker(self, timeout_s: float | None = None) -> WorkerProxy:
        """Return a new worker without a task. `timeout_s` defaults to `load_timeout_s`.

        Raises:
            UnavailableError: The pool is closed, or the platform is Windows.
        """
        timeout_s = timeout_s or self.settings.load_timeout_s
        with self._lock:
            if self._is_closed:
                raise UnavailableError("the workers were shut down")
            if self._fork_server:
                with contextlib.suppress(SimulationError):
                    return self._fork_server[1].fork(timeout_s)
                self._fork_server[0].poll()
            self._fork_server = self._start_fork_server()
            return self._fork_server[1].fork(timeout_s)

    def close(self) -> None:
        """Terminate all workers, and wait for their files to be removed. This is permanent."""
        with self._lock:
            self._is_closed = True
            self._cache.clear()
            if self._fork_server:
                process, worker = self._fork_server
                self._fork_server = None
                worker.close_socket()
                process.wait()

    def _start_fork_server(self) -> tuple[subprocess.Popen[bytes], WorkerProxy]:
        if sys.platform == "win32":
            raise UnavailableError("simulations do not run on Windows: use WSL, Docker, or url=")
        client_socket, server_socket = socket.socketpair()
        command = [sys.executable, "-P", "-m", "gyoji.workers.fork_server"]
        arguments = server_socket.fileno(), self.settings.worker_memory_mb, self.scratch.path
        with server_socket:
            process = subprocess.Popen(
                [*command, *map(str, arguments)],
                pass_fds=[server_socket.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | _WORKER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,
            )
        return process, WorkerProxy(client_socket, process.pid, self.settings.load_timeout_s)


class TaskProcess:
    """A worker that holds a built task and is forked for each episode. See `get_task_process`."""

    def __init__(
        self,
        pool: Pool,
        scenario: Scenario,
        params: Params,
        referenced_scenarios: Mapping[str, Scenario],
        gui: bool,
    ) -> None:
        self.scenario = scenario
        self.params = params
        self.settings = pool.settings
        self.memory_bytes = 0
        """The private memory of the task process itself."""
        self.episode_bytes = 0
        """The expected private memory of one episode; 0 until `estimate_episode_bytes`."""
        self.requested_at_s = 0.0
        """The `time.monotonic()` at which the pool last returned this process."""
        self._pool = pool
        self._referenced_scenarios = referenced_scenarios
        self._gui = gui
        self._build_lock = threading.Lock()
        self._spawn_lock = threading.Lock()
        self._estimate_lock = threading.Lock()
        self._worker: WorkerProxy | None = None
        self._layout: Layout | None = None
        self._files: list[Path] = []
        self._preloaded_types: set[type[Policy]] = set()

    @property
    def layout(self) -> Layout:
        """The layout of the task."""
        assert self._layout, "the pool returns only built task processes"
        return self._layout

    def ensure_worker(self) -> WorkerProxy:
        """Return the worker, after building the task if the worker or its files are missing."""
        with self._build_lock:
            worker = self._worker
            if not worker or worker.close_reason or not all(map(Path.exists, self._files)):
                with self._pool.build_slots:
                    worker = self._worker = self._build_task()
            return worker

    def estimate_episode_bytes(self) -> int:
        """Return the expected private memory of one episode, in bytes.

        The first call measures it after the reset of a test episode, and caches it in
        `episode_bytes`.
        """
        with self._estimate_lock:
            if not self.episode_bytes:
                with contextlib.closing(self.spawn_worker()) as worker, self._pool.build_slots:
                    with contextlib.suppress(GyojiError):  # The user's own reset reports it.
                        worker.call_method(WorkerServer.reset, 0)
                    self.episode_bytes = int(worker.measure_memory_bytes() * _EPISODE_GROWTH_FACTOR)
        return self.episode_bytes

    def spawn_worker(self, policy: Policy | None = None) -> WorkerProxy:
        """Return a worker for one episode, with the libraries of `policy` preloaded."""
        # A `preload` that crashes kills this process, which must not fail another thread's spawn.
        with self._spawn_lock:
            with contextlib.suppress(SimulationError):  # The retry rebuilds a process that died.
                return self._fork_worker(policy)
            return self._fork_worker(policy)

    def _build_task(self) -> WorkerProxy:
        worker = self._pool.spawn_worker()
        directory = worker.call_method(WorkerServer.create_directory)
        weakref.finalize(self, _remove_directory, directory, os.getpid()).atexit = False
        workspace = Workspace(directory, self._gui, self._referenced_scenarios)
        self._layout = worker.call_method(
            WorkerServer.build_task, self.scenario, self.params, workspace
        )
        self.memory_bytes = worker.measure_memory_bytes()
        self._files, self._preloaded_types = [directory, *directory.rglob("*")], set()
        return worker

    def _fork_worker(self, policy: Policy | None) -> WorkerProxy:
        worker = self.ensure_worker()
        if policy and type(policy) not in self._preloaded_types:
            worker.run_function(policy.preload)
            self._preloaded_types.add(type(policy))
        return worker.fork(self.settings.load_timeout_s)


def _remove_directory(directory: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A fork of the client must not delete its parent's files.
        shutil.rmtree(directory, ignore_errors=True)


@cache
def _create_pool(pid: int) -> Pool:
    pool = Pool()
    atexit.register(pool.close)
    return pool


def get_shared_pool() -> Pool:
    """Return this process's default pool, which is closed at exit. A fork gets its own."""
    return _create_pool(os.getpid())
