"""Sessions: asynchronous wrappers of envs and batches that run one call at a time."""

import asyncio
import logging
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import numpy as np

from gyoji.api.async_workers import ReplyWaiter
from gyoji.api.capacity import EnvCapacity, EnvReservation
from gyoji.api.metrics import ServerMetrics
from gyoji.core.errors import ConflictError, EnvExpiredError, SimulationError
from gyoji.core.policy import Policy
from gyoji.core.scene import Map, Scene
from gyoji.core.step import BatchStep, Step
from gyoji.store.catalog import Catalog
from gyoji.workers.env import Batch, Env

_MAX_UNSTREAMED_BYTES = 512 << 10

_log = logging.getLogger(__name__)


class Precondition(NamedTuple):
    """The `step` and `seed` that the client expects of the last result. None skips that check."""

    step: object = None
    seed: object = None


_UNCONDITIONAL = Precondition()


class SessionContext(NamedTuple):
    """The `catalog`, `capacity` and `metrics` that all sessions of a server share."""

    catalog: Catalog
    capacity: EnvCapacity
    metrics: ServerMetrics


@dataclass
class _PolicyPins:
    """Pins each policy reference to the version that it first resolved to in an episode."""

    catalog: Catalog
    versioned_refs: dict[str, str] = field(default_factory=dict)
    last_policy: Policy | None = None

    def resolve_policy(self, ref: str, latest: Policy | None = None) -> Policy:
        """Return the policy that `ref` resolves to in this episode.

        If that is the most recently used version, the same object is returned, so the worker keeps
        the policy's state. `latest` is the catalog's current policy for `ref`, if the caller has
        already loaded it.
        """
        if versioned_ref := self.versioned_refs.get(ref):
            return self._get_last_policy(versioned_ref) or self.catalog.get_policy(versioned_ref)
        latest = latest or self.catalog.get_policy(ref)
        return self._get_last_policy(latest.card.ref) or latest

    def pin_policy(self, ref: str, policy: Policy) -> None:
        """Record that `ref` resolves to `policy` for the rest of the episode."""
        self.versioned_refs[ref], self.last_policy = policy.card.ref, policy

    def _get_last_policy(self, versioned_ref: str) -> Policy | None:
        policy = self.last_policy
        return policy if policy and policy.card.ref == versioned_ref else None


class Session[Result: (Step, BatchStep)](ABC):
    """An env or batch that a client has opened. `async with` acquires it for one call.

    Every call raises `EnvExpiredError` if the session is closed or its worker is lost.

    Args:
        envs: The envs, all forked from one task process.
        reservation: The capacity that has been reserved for them.
        context: The objects that the server's sessions share.
    """

    kind: ClassVar[str]
    """The noun for the session in messages."""

    def __init__(
        self, envs: Sequence[Env], reservation: EnvReservation, context: SessionContext
    ) -> None:
        self.id = secrets.token_hex(16)
        self.envs = envs
        self.env_count = len(envs)
        self.task_process = reservation.task_process
        self.layout = self.task_process.layout
        self.has_large_results = len(envs) * self.layout.record.itemsize > _MAX_UNSTREAMED_BYTES
        """Whether encoding a result in one piece would noticeably block the event loop."""
        self.reservation = reservation
        self._context = context
        self._catalog, self._capacity, self._metrics = context
        self._lock = asyncio.Lock()
        self._connection_count = 0
        self._last_use_time = time.monotonic()
        self._close_reason: str | None = None
        self._has_failed = False

    @property
    @abstractmethod
    def last_result(self) -> Result | None:
        """The result of the latest reset or step, or None before the first reset."""

    @abstractmethod
    async def reset(self, seed: int | None = None) -> Result:
        """Start an episode with `seed`, or a random seed if None, and return its first result.

        A worker that has failed is replaced.
        """

    @abstractmethod
    async def step(
        self, action: object, steps: int = 1, expected: Precondition = _UNCONDITIONAL
    ) -> Result:
        """Apply an action repeatedly, and return the last result with the rewards summed.

        Args:
            action: An array-like of shape (agent_count, *action_space.shape), with a leading env
                axis for a batch.
            steps: The number of decisions for which to repeat it, up to the episode's end.
            expected: The `step` and `seed` that the last result must have.

        Raises:
            InvalidInputError: `action` is not in the action space.
            ConflictError: No episode is running, or the last result differs from `expected`.
        """

    @abstractmethod
    async def run_policy(
        self, ref: str, steps: int = 1, expected: Precondition = _UNCONDITIONAL
    ) -> Result:
        """Run the policy `ref` for `steps` decisions, or until the episode ends.

        `ref` resolves to one version for a whole episode. `expected` is checked as in `step`.
        """

    @abstractmethod
    def _close_workers(self) -> None: ...

    @property
    def idle_s(self) -> float:
        """The time in seconds since the last call or connection ended; 0 during either."""
        is_in_use = self._connection_count or self._lock.locked()
        return 0.0 if is_in_use else time.monotonic() - self._last_use_time

    def add_connection(self) -> None:
        """Register an open WebSocket, which keeps the session from expiring."""
        self._connection_count += 1

    def remove_connection(self) -> None:
        """Unregister a WebSocket that has closed, and reset the idle timer."""
        self._connection_count -= 1
        self._last_use_time = time.monotonic()

    def close(self, reason: str) -> None:
        """Terminate the workers. Pending and later calls raise `EnvExpiredError(reason)`."""
        self._close_reason = reason
        self._close_workers()

    async def __aenter__(self) -> None:
        await self._lock.acquire()
        if self._close_reason:
            self._lock.release()
            raise EnvExpiredError(self._close_reason)

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._last_use_time = time.monotonic()
        self._lock.release()
        if self._close_reason:
            self._close_workers()  # The call may have started new workers after `close`.
            raise EnvExpiredError(self._close_reason) from None
        if error is None:
            self._has_failed = False
        elif isinstance(error, SimulationError) and not self._has_failed:
            self._has_failed = True
            self._metrics.worker_restarts.inc()
            _log.warning("worker lost", extra={"fields": {"id": self.id, "cause": str(error)}})

    def _check_precondition(self, expected: Precondition) -> Result:
        """Return the last result, or raise `ConflictError` if it is missing or not `expected`."""
        if (result := self.last_result) is None:
            raise ConflictError(f"the {self.kind} has not been reset yet")
        for name, value in ("step", expected.step), ("seed", expected.seed):
            if value is not None and value != (actual := result.record[name].tolist()):
                raise ConflictError(
                    f"expect_{name} is {value}, but the {self.kind} is at {name} {actual}"
                )
        return result


class EnvSession(Session[Step]):
    """The session of a single `env`.

    A step awaits its worker in the event loop, which avoids two thread switches.
    """

    kind = "env"

    def __init__(self, env: Env, reservation: EnvReservation, context: SessionContext) -> None:
        super().__init__([env], reservation, context)
        self._env = env
        self._pins = _PolicyPins(self._catalog)
        self._reply_waiter: ReplyWaiter | None = None

    @property
    def last_result(self) -> Step | None:
        """The result of the latest reset or step, or None before the first reset."""
        return self._env.last

    async def reset(self, seed: int | None = None) -> Step:
        """Start an episode with `seed`, or a random seed if None, and unpin all policies."""
        async with self:
            result = await asyncio.to_thread(self._env.reset, seed)
            self._pins = _PolicyPins(self._catalog)
            return result

    async def step(
        self, action: object, steps: int = 1, expected: Precondition = _UNCONDITIONAL
    ) -> Step:
        """Check the precondition `expected`, then apply `action` for `steps` decisions.

        `action` has the shape (agent_count, *action_space.shape).
        """
        async with self:
            start_step = self._check_precondition(expected).step
            self._env.step_async(action, steps)
            return await self._receive_result(start_step)

    async def run_policy(
        self, ref: str, steps: int = 1, expected: Precondition = _UNCONDITIONAL
    ) -> Step:
        """Check `expected`, then run the pinned version of policy `ref` for `steps` decisions."""
        async with self:
            policy = self._pins.resolve_policy(ref)
            start_step = self._check_precondition(expected).step
            if policy is self._env.policy:
                self._env.run_policy_async(policy, steps)
            else:  # Sending a model can block, since it may exceed the socket's buffer.
                self._capacity.reserve_policy(self.reservation, policy)
                await asyncio.to_thread(self._env.run_policy_async, policy, steps)
            result = await self._receive_result(start_step)
            self._pins.pin_policy(ref, policy)
            return result

    async def record_step(self, ref: str) -> tuple[Step, list[Scene]]:
        """Run the policy `ref` for one decision, and return its result and intermediate scenes."""
        async with self:
            policy = self._pins.resolve_policy(ref)
            self._capacity.reserve_policy(self.reservation, policy)
            result, scenes = await asyncio.to_thread(self._env.record_scenes, policy)
            self._pins.pin_policy(ref, policy)
        self._metrics.simulated_steps.inc()
        return result, scenes

    async def get_scene(self) -> Scene:
        """Return the current state of the vehicles and signals."""
        async with self:
            return await asyncio.to_thread(self._env.get_scene)

    async def get_map(self) -> Map:
        """Return the network geometry of the current episode."""
        async with self:
            return await asyncio.to_thread(self._env.get_map)

    async def fork_env(self, reservation: EnvReservation) -> EnvSession:
        """Return a new session with a copy of this env's state and the capacity `reservation`.

        The caller must add it to the registry.
        """
        async with self:
            clone = EnvSession(await asyncio.to_thread(self._env.fork), reservation, self._context)
            clone._pins = replace(self._pins, versioned_refs=dict(self._pins.versioned_refs))
            return clone

    async def _receive_result(self, start_step: int) -> Step:
        """Wait for the pending call's result, and count its steps since `start_step`."""
        worker = self._env.worker
        if not worker.close_reason:
            self._reply_waiter = ReplyWaiter(worker)
            await self._reply_waiter.wait_for_reply()
        result = self._env.step_wait()
        self._metrics.simulated_steps.inc(result.step - start_step)
        return result

    def _close_workers(self) -> None:
        if self._reply_waiter:
            self._reply_waiter.close()
        self._env.close()


class BatchSession(Session[BatchStep]):
    """The session of a batch of `reservation.env_count` envs. A thread collects their results."""

    kind = "batch"

    def __init__(self, reservation: EnvReservation, context: SessionContext) -> None:
        self._batch = Batch([reservation.task_process] * reservation.env_count)
        super().__init__(self._batch.envs, reservation, context)
        self._pins = [_PolicyPins(self._catalog) for _ in self.envs]
        self._is_step_ambiguous = False
        """Whether the last call had an `expect_step` that a repeat of it would also pass."""

    @property
    def last_result(self) -> BatchStep | None:
        """The result of the latest reset or step, or None before the first reset."""
        return self._batch.last

    async def reset(self, seed: int | None = None) -> BatchStep:
        """Start an episode in every env, with `seed + i` for env i, and unpin all policies."""
        async with self:
            result = await asyncio.to_thread(self._batch.reset, seed)
            self._pins = [_PolicyPins(self._catalog) for _ in self.envs]
            self._is_step_ambiguous = False
            return result

    async def step(
        self, action: object, steps: int = 1, expected: Precondition = _UNCONDITIONAL
    ) -> BatchStep:
        """Check the precondition `expected`, then apply `action` for `steps` decisions.

        `action` has the shape (env_count, agent_count, *action_space.shape).
        """
        return await self._run_step(
            lambda: asyncio.to_thread(self._batch.step, action, steps), expected
        )

    async def run_policy(
        self, ref: str, steps: int = 1, expected: Precondition = _UNCONDITIONAL
    ) -> BatchStep:
        """Check `expected`, then run each env's pinned version of `ref` for `steps` decisions."""
        return await self._run_step(lambda: self._run_pinned_policies(ref, steps), expected)

    async def _run_pinned_policies(self, ref: str, steps: int) -> BatchStep:
        is_pinned = all(ref in pins.versioned_refs for pins in self._pins)
        latest = None if is_pinned else self._catalog.get_policy(ref)
        policies = [pins.resolve_policy(ref, latest) for pins in self._pins]
        for policy in policies:
            self._capacity.reserve_policy(self.reservation, policy)
        result = await asyncio.to_thread(self._batch.run_policy, policies, steps)
        for pins, policy in zip(self._pins, policies, strict=True):
            pins.pin_policy(ref, policy)
        return result

    async def _run_step(
        self, step_envs: Callable[[], Awaitable[BatchStep]], expected: Precondition
    ) -> BatchStep:
        """Check `expected`, await `step_envs`, and unpin the policies of envs that restarted."""
        if isinstance(expected.step, int):
            expected = expected._replace(step=[expected.step] * self.env_count)
        async with self:
            start_steps = self._check_precondition(expected).record["step"].copy()
            if self._is_step_ambiguous and expected.step is not None and expected.seed is None:
                raise ConflictError(
                    "expect_step: the previous call started at the same steps, one episode "
                    "earlier, so this may be a retry of it. Its result is `last` in the batch's "
                    "description; to continue, also send that result's `seed` as `expect_seed`"
                )
            result = await step_envs()
            self._is_step_ambiguous = expected.step == result.record["step"].tolist()
            for index in result.final_observation:
                self._pins[index] = _PolicyPins(self._catalog)
        # The step count of an env that has restarted is unknown, but it is at least 1.
        step_counts = np.maximum(result.record["step"] - start_steps, 1)
        self._metrics.simulated_steps.inc(int(step_counts.sum()))
        return result

    def _close_workers(self) -> None:
        self._batch.close()
