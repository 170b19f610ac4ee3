"""Calling worker processes from the event loop without blocking it."""

import asyncio
import os
from collections.abc import Callable

from gyoji.api.settings import ServerSettings
from gyoji.core.policy import Policy
from gyoji.workers.pool import Pool
from gyoji.workers.proxy import WorkerProxy

_MAX_IDLE_WORKERS = 16

_worker_policy: Policy
"""The policy that this process has loaded. It is set only in inference workers."""


class ReplyWaiter:
    """Waits in the event loop for the reply of `worker` to a pending request.

    It polls the worker's socket, and requires no thread. The worker must not be closed before the
    waiter, since its file descriptor is registered with the event loop.
    """

    def __init__(self, worker: WorkerProxy) -> None:
        self._worker = worker
        self._loop = asyncio.get_running_loop()
        self._finished: asyncio.Future[None] = self._loop.create_future()
        self._timer: asyncio.TimerHandle | None = self._start_timer()
        self._loop.add_reader(worker.fileno(), self._handle_readable)

    async def wait_for_reply(self) -> None:
        """Wait until the reply is readable, the worker has failed, or `close` has been called."""
        try:
            await self._finished
        finally:
            self.close()

    def close(self) -> None:
        """Unregister the worker's socket, and unblock `wait_for_reply`. This is idempotent."""
        if self._timer is None:
            return
        self._timer.cancel()
        self._timer = None
        self._loop.remove_reader(self._worker.fileno())
        os.set_blocking(self._worker.fileno(), True)  # uvloop made the descriptor non-blocking.
        if not self._finished.done():
            self._finished.set_result(None)

    def _start_timer(self) -> asyncio.TimerHandle:
        return self._loop.call_later(self._worker.watchdog.interval_s, self._handle_timeout)

    def _handle_readable(self) -> None:
        """Close the waiter if the reply has arrived; after a heartbeat, restart the timer."""
        if self._worker.has_reply():
            self.close()
        elif self._timer:
            self._timer.cancel()
            self._timer = self._start_timer()

    def _handle_timeout(self) -> None:
        """Report an interval without data to the watchdog, and kill the worker if it has hung."""
        if self._worker.has_reply():  # The server process may have been the one that stalled.
            self.close()
        elif self._worker.watchdog.record_idle_interval():
            self.close()
            self._worker.kill_on_timeout()
        else:
            self._timer = self._start_timer()


class InferenceWorkerPool:
    """Runs slow or untrusted policies in workers that keep them loaded between calls.

    Args:
        pool: Starts the workers.
        settings: A call may take `act_timeout_s`, and an idle worker lives for `idle_timeout_s`.
    """

    def __init__(self, pool: Pool, settings: ServerSettings) -> None:
        self._pool = pool
        self._settings = settings
        self._idle_workers: dict[WorkerProxy, tuple[Policy, asyncio.TimerHandle]] = {}
        """The policy and eviction timer of each idle worker, least recently used first."""

    async def call_in_worker[A, R](
        self, function: Callable[[Policy, A], R], policy: Policy, argument: A
    ) -> R:
        """Return `function(policy, argument)`, computed in a worker that runs no other call.

        Raises:
            SimulationError: The worker crashed, or exceeded the timeout and was killed.
        """
        worker = self._acquire_worker(policy) or await asyncio.to_thread(self._start_worker, policy)
        try:
            result: R = await asyncio.to_thread(
                lambda: worker.run_function(_call_with_policy, function, argument)
            )
        finally:
            if not worker.close_reason:
                self._release_worker(worker, policy)
        return result

    def _acquire_worker(self, policy: Policy) -> WorkerProxy | None:
        """Return the most recently used idle worker that has loaded `policy`, if there is one."""
        for worker, (loaded_policy, timer) in reversed(list(self._idle_workers.items())):
            if loaded_policy is policy:
                del self._idle_workers[worker]
                timer.cancel()
                if not worker.has_reply():
                    return worker
                worker.close()  # No request is pending, so a readable socket means that it died.
        return None

    def _release_worker(self, worker: WorkerProxy, policy: Policy) -> None:
        loop = asyncio.get_running_loop()
        timer = loop.call_later(self._settings.idle_timeout_s, self._evict_worker, worker)
        self._idle_workers[worker] = policy, timer
        if len(self._idle_workers) > _MAX_IDLE_WORKERS:
            self._evict_worker(next(iter(self._idle_workers)))

    def _evict_worker(self, worker: WorkerProxy) -> None:
        _, timer = self._idle_workers.pop(worker)
        timer.cancel()
        worker.close()

    def _start_worker(self, policy: Policy) -> WorkerProxy:
        worker = self._pool.spawn_worker()
        worker.run_function(_load_policy, policy)
        worker.set_timeout(self._settings.act_timeout_s)
        return worker


def _load_policy(policy: Policy) -> None:
    """Preload `policy` in this worker process, and store it for `_call_with_policy`."""
    global _worker_policy
    _worker_policy = policy
    policy.preload()


def _call_with_policy[A, R](function: Callable[[Policy, A], R], argument: A) -> R:
    return function(_worker_policy, argument)
