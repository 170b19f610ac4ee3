"""Local envs, singly and in batches. Each episode runs in its own worker process."""

import copy
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from gyoji.core.arrays import Array, Metrics
from gyoji.core.episode import SEED_LIMIT, resolve_seed
from gyoji.core.errors import ConflictError, GyojiError
from gyoji.core.policy import Policy
from gyoji.core.scenario import check_compatibility
from gyoji.core.scene import Map, Scene
from gyoji.core.settings import count_usable_cores
from gyoji.core.step import RECORD_FIELDS, BatchStep, Step
from gyoji.workers.pool import TaskProcess
from gyoji.workers.proxy import WorkerProxy
from gyoji.workers.server import PolicyRejectedError, StepReply, WorkerServer

_RESTART_FIELDS = [field.name for field in RECORD_FIELDS if field.is_replaced_on_restart]
_ENVS_PER_CORE = 4
"""When all cores are in use, this many envs queue on each, so that no core idles between calls."""


class Env:
    """Resets and steps the task of `task_process`. Not thread-safe.

    The `_async` methods start a call without waiting for the simulation, and `step_wait` returns
    its result. Batches and event loops use them to keep many envs busy. A call raises
    `SimulationError` if the worker fails, and the env then needs a reset.
    """

    def __init__(self, task_process: TaskProcess) -> None:
        self.task_process = task_process
        self.layout = task_process.layout
        self.last: Step | None = None
        self.policy: Policy | None = None
        """The policy that the episode's worker has loaded."""
        self._worker: WorkerProxy | None = None
        self._policy_ref: str | None = None

    @property
    def worker(self) -> WorkerProxy:
        """The worker of the current episode. Raises `ConflictError` before the first reset."""
        if self._worker is None:
            raise ConflictError("the env has not been reset yet")
        return self._worker

    def reset(self, seed: int | None = None) -> Step:
        """Start an episode with `seed`, or a random seed if None, and return its first result."""
        self.reset_async(seed)
        return self.step_wait()

    def step(self, action: object, steps: int = 1) -> Step:
        """Apply an action, and return the last result with the rewards of all steps summed.

        Args:
            action: An array-like of shape (agent_count, *action_space.shape).
            steps: The number of decisions for which to repeat it, up to the episode's end.

        Raises:
            InvalidInputError: `action` is outside the action space.
            ConflictError: No episode is running.
        """
        self.step_async(action, steps)
        return self.step_wait()

    def run_policy(self, policy: Policy, steps: int = 1) -> Step:
        """Run `policy` in the worker for up to `steps` decisions. Rewards are summed as in `step`.

        Raises:
            InvalidInputError: `policy` is incompatible with the scenario.
            ConflictError: No episode is running.
        """
        self.run_policy_async(policy, steps)
        return self.step_wait()

    def record_scenes(self, policy: Policy) -> tuple[Step, list[Scene]]:
        """Run `policy` for one decision, and return the result and the intermediate scenes."""
        self.worker.call_method(WorkerServer.start_recording)
        try:
            step = self.run_policy(policy)
        finally:
            scenes = self.worker.call_method(WorkerServer.stop_recording)
        return step, scenes

    def reset_async(self, seed: int | None) -> None:
        """Start `reset(seed)` without waiting for its result."""
        seed = resolve_seed(seed)
        self.close()
        self._worker = self.task_process.spawn_worker(self.policy)
        self.last = self.policy = self._policy_ref = None
        self._worker.start_call(WorkerServer.reset, seed)

    def step_async(self, action: object, steps: int = 1) -> None:
        """Start `step(action, steps)` without waiting for its result.

        `action` has the shape (agent_count, *action_space.shape).
        """
        self._check_not_ended()
        validated = self.layout.action_space.check_action(action, (len(self.layout.agents),))
        self.worker.start_call(WorkerServer.step, validated.tobytes(), steps)
        self._policy_ref = None

    def run_policy_async(self, policy: Policy, steps: int = 1) -> None:
        """Start `run_policy(policy, steps)` without waiting for its result."""
        self._check_not_ended()
        if policy is self.policy:
            self.worker.start_call(WorkerServer.run_policy, None, steps)
        else:
            process = self.task_process
            check_compatibility(policy.card, process.scenario, process.params, self.layout)
            self.worker.start_call(WorkerServer.run_policy, policy, steps)
            self.policy = policy
        self._policy_ref = policy.card.ref

    def step_wait(self) -> Step:
        """Wait for the pending `_async` call, and return its result."""
        record_bytes, metrics = self.receive_reply()
        record = np.ndarray((), self.layout.record, bytearray(record_bytes))
        self.last = Step(record, metrics, self._policy_ref)
        return self.last

    def receive_reply(self) -> StepReply:
        """Wait for the pending `_async` call, and return its record bytes and metrics.

        Unlike `step_wait`, this does not update `last`.
        """
        worker, timeout_s = self.worker, self.task_process.settings.worker_timeout_s
        try:
            reply: StepReply = worker.receive_result()
        except PolicyRejectedError:
            self.policy = None
            raise
        except GyojiError as error:
            worker.close(f"the episode failed: {error}")  # The step may be partly applied.
            raise
        if worker.timeout_s != timeout_s:
            worker.set_timeout(timeout_s)
        return reply

    def get_map(self) -> Map:
        """Return the road network of the current episode."""
        return self.worker.call_method(WorkerServer.get_map)

    def get_scene(self) -> Scene:
        """Return the current state of the traffic."""
        return self.worker.call_method(WorkerServer.get_scene)

    def fork(self) -> Self:
        """Return an independent env that continues from exactly this state."""
        clone = copy.copy(self)
        clone._worker = self.worker.fork(self.worker.timeout_s)
        return clone

    def measure_memory_bytes(self) -> int:
        """Return the private memory of the episode's worker in bytes, or 0 if there is none."""
        return self._worker.measure_memory_bytes() if self._worker else 0

    def close(self) -> None:
        """Kill the current episode's worker."""
        if self._worker:
            self._worker.close("the env was closed")

    def _check_not_ended(self) -> None:
        if self.last and self.last.ended:
            raise ConflictError("the episode has ended; reset the env")


class Batch:
    """Envs that step together, in parallel. An env whose episode ends restarts in the same call.

    Env i's k-th episode has the seed `seed + i + k * len(task_processes)`.

    Args:
        task_processes: The task of each env. All must have the same `Layout.record`.
        workers: The number of cores that simulate at once; by default `Settings.workers`.
    """

    def __init__(self, task_processes: Sequence[TaskProcess], workers: int | None = None) -> None:
        self.envs = [Env(process) for process in task_processes]
        self.layout = task_processes[0].layout
        self.last: BatchStep | None = None
        workers, core_count = workers or task_processes[0].settings.workers, count_usable_cores()
        if workers >= core_count:
            workers = max(workers, _ENVS_PER_CORE * core_count)
        self._max_pending_calls = workers
        self._next_seeds: list[int] = []
        self._failure: GyojiError | None = None

    def reset(self, seed: int | None = None) -> BatchStep:
        """Start an episode in every env, with consecutive seeds from `seed` (random if None)."""
        first_seed, self._failure = resolve_seed(seed), None
        self._next_seeds = [first_seed + index for index in range(len(self.envs))]
        record, _ = self._gather_results(range(len(self.envs)), self._start_next_episode)
        self.last = BatchStep(record, [None] * len(self.envs), {})
        return self.last

    def step(self, action: object, steps: int = 1) -> BatchStep:
        """Repeat `action` for `steps` decisions in every env, as `Env.step` does.

        `action` has the shape (env_count, agent_count, *action_space.shape).
        """
        shape = len(self.envs), len(self.layout.agents)
        actions = self.layout.action_space.check_action(action, shape)

        def start_step(index: int) -> None:
            self.envs[index].worker.start_call(WorkerServer.step, actions[index].tobytes(), steps)

        return self._advance_envs(start_step)

    def run_policy(self, policy: Policy | Sequence[Policy], steps: int = 1) -> BatchStep:
        """Run `policy` in every env for `steps` decisions, as `Env.run_policy` does.

        `policy` is either one policy for all envs, or a sequence with one for each env.
        """
        policies = [policy] * len(self.envs) if isinstance(policy, Policy) else policy
        cards = [env_policy.card for env_policy in policies]
        pairs = zip(cards, self.envs, strict=True)
        unique_cards = {(card.ref, env.task_process): card for card, env in pairs}
        for (_, process), card in unique_cards.items():
            check_compatibility(card, process.scenario, process.params, process.layout)
        return self._advance_envs(
            lambda index: self.envs[index].run_policy_async(policies[index], steps),
            [card.ref for card in cards],
        )

    def close(self) -> None:
        """Kill every env's worker."""
        for env in self.envs:
            env.close()

    def _start_next_episode(self, index: int) -> None:
        self.envs[index].reset_async(self._next_seeds[index] % SEED_LIMIT)
        self._next_seeds[index] += len(self.envs)

    def _advance_envs(
        self, start_call: Callable[[int], None], policy_refs: list[str] | None = None
    ) -> BatchStep:
        if self._failure:
            raise self._failure
        if self.last is None:
            raise ConflictError("the batch has not been reset yet")
        record, metrics = self._gather_results(range(len(self.envs)), start_call)
        ended = [index for index, env_metrics in enumerate(metrics) if env_metrics is not None]
        final_observation = {index: record["observation"][index].copy() for index in ended}
        if ended:
            self._restart_envs(ended, record)
        self.last = BatchStep(record, metrics, final_observation, policy_refs)
        return self.last

    def _restart_envs(self, indices: list[int], record: Array) -> None:
        """Reset the envs at `indices`, and write their first results into `record`.

        `record` is a structured array of shape (env_count,). An error is deferred to the next call,
        since this one must return the final metrics.
        """
        try:
            first_results, _ = self._gather_results(indices, self._start_next_episode)
        except GyojiError:
            record["active"][indices] = False
        else:
            for name in _RESTART_FIELDS:
                record[name][indices] = first_results[name]

    def _gather_results(
        self, indices: Sequence[int], start_call: Callable[[int], None]
    ) -> tuple[Array, list[Metrics | None]]:
        """Run `start_call` for each of `indices`, and return the stacked records and metrics.

        The records are a structured array of shape (len(indices),).
        """
        buffer, metrics = bytearray(), []
        window = min(self._max_pending_calls, len(indices))
        try:
            for index in indices[:window]:
                start_call(index)
            for position, index in enumerate(indices):
                record_bytes, env_metrics = self.envs[index].receive_reply()
                buffer += record_bytes
                metrics.append(env_metrics)
                if position + window < len(indices):
                    start_call(index := indices[position + window])
        except GyojiError as error:
            # Only some envs have advanced, so every call fails until the next reset.
            self._failure = type(error)(f"env {index}: {error}")
            raise self._failure from error
        return np.frombuffer(buffer, self.layout.record), metrics
