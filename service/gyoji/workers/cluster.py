"""Rollouts on a Ray cluster. One actor on each node owns a pool of that node's workers."""

import contextlib
import io
import logging
import pickle
import sys
import tarfile
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import ActorUnschedulableError, ObjectLostError, RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gyoji.core.episode import Rollout, RolloutAttempt, RolloutResult
from gyoji.core.errors import GyojiError, UnavailableError
from gyoji.core.layout import Layout
from gyoji.core.params import Params
from gyoji.core.scenario import Scenario
from gyoji.store.catalog import Catalog
from gyoji.workers.pool import Pool

_CLOSE_TIMEOUT_S = 10
_CHUNK_DURATION_S = 0.25
"""Short episodes are sent in chunks, so that one round trip carries about this much work."""
_MAX_CHUNK_SIZE = 64

_log = logging.getLogger(__name__)

type _ChunkResult = tuple[list[RolloutResult | GyojiError], float]


@dataclass
class RequestResources:
    """The contents of the driver's data directory that a request needs on a node."""

    scenarios: dict[str, Scenario]
    """The scenarios that the request's parameters refer to, by id."""
    archives: dict[Path, ray.ObjectRef[bytes]]
    """A tar archive of each upload's directory. Ray transfers it only when a node fetches it."""


class NodeActor:
    """The Ray actor on a node. Each of its threads waits for one call to the pool's workers."""

    def __init__(self) -> None:
        self._exit_stack = contextlib.ExitStack()
        self._resources = RequestResources({}, {})
        self._pool = self._exit_stack.enter_context(Pool(find_scenario=self._find_scenario))
        self._local_directories: dict[Path, Path] = {}
        self._fetch_lock = threading.Lock()

    def handle_request(self, request: bytes, resources: RequestResources | None = None) -> bytes:
        """Call a method, and return its pickled result or `GyojiError`.

        Args:
            request: The pickle of `(method_name, arguments)`. It is faster than Ray's serializer.
            resources: The scenarios and files that the call may need.
        """
        if resources:
            self._resources.scenarios.update(resources.scenarios)
            self._resources.archives.update(resources.archives)
        method_name, arguments = pickle.loads(request)
        try:
            return pickle.dumps(getattr(self, method_name)(*arguments))
        except GyojiError as error:
            return pickle.dumps(error)

    def get_versions(self) -> dict[str, str]:
        """Return the versions of gyoji and SUMO on this node."""
        return _get_versions()

    def get_layout(self, scenario: Scenario, params: Params) -> Layout:
        """Return the layout of `scenario` under `params`."""
        return self._pool.get_task_process(self._fetch_files(scenario), params).layout

    def run_chunk(self, rollouts: Sequence[Rollout]) -> _ChunkResult:
        """Run `rollouts` sequentially, and stop at the first error.

        Returns:
            The result or error of each rollout that ran, and the total duration in seconds.
        """
        start_s = time.monotonic()
        chunk = [replace(item, scenario=self._fetch_files(item.scenario)) for item in rollouts]
        results: list[RolloutResult | GyojiError] = []
        try:
            for rollout in chunk:
                results.append(self._pool.run_rollout(rollout))
        except GyojiError as error:
            results.append(error)
        return results, time.monotonic() - start_s

    def close(self) -> None:
        """Terminate all workers, and remove their files."""
        self._exit_stack.close()

    def _find_scenario(self, scenario_id: str) -> Scenario:
        return self._fetch_files(self._resources.scenarios[scenario_id])

    def _fetch_files(self, scenario: Scenario) -> Scenario:
        """Return `scenario` with `files` pointing to a copy on this node, which is fetched once."""
        if scenario.files is None:
            return scenario
        with self._fetch_lock:
            if scenario.files not in self._local_directories:
                directory = self._exit_stack.enter_context(self._pool.create_temporary_directory())
                content = io.BytesIO(ray.get(self._resources.archives[scenario.files]))
                with tarfile.open(fileobj=content) as archive:
                    archive.extractall(directory, filter="data")
                self._local_directories[scenario.files] = directory
        return replace(scenario, files=self._local_directories[scenario.files])


class NodeLostError(Exception):
    """A node became unavailable during a call. Its work is reassigned to the other nodes."""


class NodeProxy:
    """The driver's proxy for a `NodeActor`, which it starts with `worker_count` workers.

    `node_info` is the entry of `ray.nodes()` for the node on which the actor runs.
    """

    def __init__(self, node_info: dict[str, Any], worker_count: int) -> None:
        self.address: str = node_info["NodeManagerAddress"]
        self.worker_count = worker_count
        self.is_lost = False
        actor_class: Any = ray.remote(NodeActor)
        self.actor = actor_class.options(
            # Reserve no cores, so that a second run shares them instead of blocking silently.
            num_cpus=0,
            max_concurrency=worker_count + 2,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_info["NodeID"], soft=False),
            enable_task_events=False,
            # The pool exits by itself when its actor dies, and needs time to remove its files.
            runtime_env={"env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"}},
        ).remote()

    def start_call[*Args, R](
        self,
        method: Callable[[NodeActor, *Args], R],
        *arguments: *Args,
        resources: RequestResources | None = None,
    ) -> PendingCall[R]:
        """Start `method` with `arguments` on the actor, which first receives `resources`."""
        request = pickle.dumps((method.__name__, arguments))
        return PendingCall(self, self.actor.handle_request.remote(request, resources))


@dataclass(eq=False)
class PendingCall[R]:
    """A call to `node` whose result has the type `R`."""

    node: NodeProxy
    reply: ray.ObjectRef[bytes]

    def get_result(self) -> R:
        """Wait for the result. A `GyojiError` on the node is raised unchanged.

        Raises:
            NodeLostError: The node or its actor died.
            UnavailableError: The call raised another exception.
        """
        node = self.node
        try:
            result: R | GyojiError = pickle.loads(ray.get(self.reply))
        except (RayActorError, ActorUnschedulableError, ObjectLostError) as error:
            if not node.is_lost:
                _log.warning("lost the Ray node at %s; reassigning its rollouts", node.address)
            node.is_lost = True
            raise NodeLostError from error
        except RayError as error:
            raise UnavailableError(f"ray: the node at {node.address} failed: {error}") from None
        if isinstance(result, GyojiError):
            raise result
        return result


class ClusterExecutor:
    """A `RolloutExecutor` on the actors of `nodes`.

    Raises:
        UnavailableError: No node is alive, or one has another version of gyoji or SUMO, with which
            a seed could produce a different episode.
    """

    def __init__(self, nodes: Sequence[NodeProxy]) -> None:
        self._nodes = nodes
        self._find_scenario = cache(lambda scenario_id: Catalog().get_scenario(scenario_id))
        self._put_archive = cache(lambda directory: ray.put(_archive_directory(directory)))
        self._episode_s = _CHUNK_DURATION_S
        self._check_versions()
        self.worker_count = len(self._list_worker_slots())

    def get_layout(self, scenario: Scenario, params: Params) -> Layout:
        """Return the layout of `scenario` under `params`, from the first node that is alive."""
        while True:
            node = self._get_alive_nodes()[0]
            resources = self._collect_resources([(scenario, params)])
            with contextlib.suppress(NodeLostError):
                call = node.start_call(NodeActor.get_layout, scenario, params, resources=resources)
                return call.get_result()

    def run_rollouts(self, rollouts: Iterable[Rollout]) -> Iterator[RolloutResult]:
        """Run `rollouts` in parallel, yield their results in order, and raise the first error."""
        results: dict[int, RolloutResult] = {}
        next_index = 0
        for index, result in self.attempt_rollouts(list(rollouts), lambda _: False):
            if isinstance(result, GyojiError):
                raise result
            results[index] = result
            while next_index in results:
                yield results.pop(next_index)
                next_index += 1

    def attempt_rollouts(
        self, rollouts: Sequence[Rollout], should_skip: Callable[[int], bool]
    ) -> Iterator[RolloutAttempt]:
        """Run `rollouts` on the nodes, and yield each index with its result or error on completion.

        A rollout is omitted if `should_skip` returns True for its index just before it is
        dispatched.
        """
        queued, idle_slots = deque(range(len(rollouts))), deque(self._list_worker_slots())
        running: dict[PendingCall[_ChunkResult], list[int]] = {}
        while True:
            while queued and idle_slots:
                if idle_slots[0].is_lost:
                    idle_slots.popleft()
                    continue
                indices = [queued.popleft() for _ in range(self._compute_chunk_size(len(queued)))]
                if chunk := [index for index in indices if not should_skip(index)]:
                    call = self._start_chunk(idle_slots.popleft(), [rollouts[i] for i in chunk])
                    running[call] = chunk
            if not queued and not running:
                return
            for call in self._wait_for_calls(running):
                chunk = running.pop(call)
                try:
                    results, duration_s = call.get_result()
                    self._episode_s = duration_s / len(results)
                    idle_slots.append(call.node)
                except NodeLostError:
                    results = []
                # Requeue the chunk of a lost node, or the rollouts that followed an error.
                queued.extendleft(reversed(chunk[len(results) :]))
                yield from zip(chunk, results, strict=False)

    def _check_versions(self) -> None:
        expected = _get_versions()
        for call in [node.start_call(NodeActor.get_versions) for node in self._nodes]:
            with contextlib.suppress(NodeLostError):
                if (actual := call.get_result()) != expected:
                    raise UnavailableError(
                        f"ray: the node {call.node.address} has {actual}, not {expected}"
                    )

    def _get_alive_nodes(self) -> list[NodeProxy]:
        if nodes := [node for node in self._nodes if not node.is_lost]:
            return nodes
        raise UnavailableError("ray: the cluster has no live node with a CPU and gyoji installed")

    def _list_worker_slots(self) -> list[NodeProxy]:
        """Return each live node once for each of its workers, in round-robin order."""
        nodes = self._get_alive_nodes()
        ranks = range(max(node.worker_count for node in nodes))
        return [node for rank in ranks for node in nodes if rank < node.worker_count]

    def _compute_chunk_size(self, queued_count: int) -> int:
        """Return the number of rollouts to send in the next chunk.

        It decreases with `queued_count`, so that the workers finish at about the same time.
        """
        fair_share = queued_count // (2 * self.worker_count)
        return max(1, min(int(_CHUNK_DURATION_S / self._episode_s), fair_share, _MAX_CHUNK_SIZE))

    def _start_chunk(self, node: NodeProxy, chunk: list[Rollout]) -> PendingCall[_ChunkResult]:
        resources = self._collect_resources([(item.scenario, item.params) for item in chunk])
        return node.start_call(NodeActor.run_chunk, chunk, resources=resources)

    def _collect_resources(self, tasks: list[tuple[Scenario, Params]]) -> RequestResources | None:
        """Return the scenarios and archives that a node requires to build `tasks`, or None."""
        ids = [scenario_id for _, params in tasks for scenario_id in params.referenced_ids]
        referenced = {scenario_id: self._find_scenario(scenario_id) for scenario_id in ids}
        scenarios = [*(scenario for scenario, _ in tasks), *referenced.values()]
        archives = {item.files: self._put_archive(item.files) for item in scenarios if item.files}
        return RequestResources(referenced, archives) if referenced or archives else None

    def _wait_for_calls[R](self, calls: Iterable[PendingCall[R]]) -> list[PendingCall[R]]:
        """Wait until one of `calls` completes, and return all that have completed."""
        self._get_alive_nodes()  # Raises if no node is left.
        calls_by_reply = {call.reply: call for call in calls}
        ray.wait(list(calls_by_reply))
        ready, _ = ray.wait(list(calls_by_reply), num_returns=len(calls_by_reply), timeout=0)
        return [calls_by_reply[reply] for reply in ready]


@contextlib.contextmanager
def connect_cluster(address: str, worker_count: int | None) -> Iterator[ClusterExecutor]:
    """Join the cluster at `address`, and yield an executor on `worker_count` cores (None for all).

    Raises:
        UnavailableError: The cluster cannot be joined.
    """
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise UnavailableError(
            f"ray: cannot join the cluster at {address}; its token is required, and this machine "
            f"must be one of its nodes (ray start --address={address} --num-cpus=0): {error}"
        ) from None
    with contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown)
        # Ray reports a lost node on standard output, which may be a script's JSON.
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        nodes = start_actors(worker_count)
        stack.callback(_close_actors, nodes)
        yield ClusterExecutor(nodes)


def start_actors(worker_count: int | None) -> list[NodeProxy]:
    """Start actors on the live nodes, and return their proxies.

    `worker_count` workers are assigned to the nodes round-robin, at most one per core. None uses
    every core.
    """
    infos = [info for info in ray.nodes() if info["Alive"]]  # type: ignore[no-untyped-call]
    cores = [
        (core, index)
        for index, info in enumerate(infos)
        for core in range(int(info["Resources"].get("CPU", 0)))
    ]
    counts = Counter(index for _, index in sorted(cores)[:worker_count])
    return [NodeProxy(infos[index], count) for index, count in counts.items()]


def _close_actors(nodes: Sequence[NodeProxy]) -> None:
    """Close the actors of `nodes`, so that they remove their files before `ray.shutdown`."""
    if replies := [node.start_call(NodeActor.close).reply for node in nodes if not node.is_lost]:
        ray.wait(replies, num_returns=len(replies), timeout=_CLOSE_TIMEOUT_S)


def _archive_directory(directory: Path) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.add(directory, ".")
    return buffer.getvalue()


def _get_versions() -> dict[str, str]:
    return {name: version(name) for name in ("gyoji", "libsumo")}
