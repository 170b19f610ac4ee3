"""The registry of open envs and batches, which creates, looks up and expires them."""

import asyncio
import logging
import random
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cachetools import FIFOCache

from gyoji.api.capacity import EnvCapacity, EnvReservation
from gyoji.api.metrics import ServerMetrics
from gyoji.api.sessions import BatchSession, EnvSession, Session, SessionContext
from gyoji.api.settings import ServerSettings
from gyoji.core.errors import EnvExpiredError, InvalidInputError, NotFoundError
from gyoji.store.catalog import Catalog
from gyoji.workers.env import Env
from gyoji.workers.pool import Pool

_MAX_EXPIRED_IDS = 10_000
_MEMORY_SAMPLE_SIZE = 16
"""The number of envs whose memory is measured in each round of `run_maintenance`."""

_log = logging.getLogger(__name__)


class SessionRegistry:
    """All sessions of one server. Only the event loop's thread may call it.

    Args:
        settings: The limits on envs, and `idle_timeout_s`.
        pool: Builds the tasks from which envs are forked.
        catalog: Resolves scenario ids and policy references.
        metrics: Receives the counts of envs, steps, expiries and lost workers.
    """

    def __init__(
        self, settings: ServerSettings, pool: Pool, catalog: Catalog, metrics: ServerMetrics
    ) -> None:
        self._settings = settings
        self._pool = pool
        self._sessions: dict[str, Session[Any]] = {}
        self._expiry_reasons: FIFOCache[str, str] = FIFOCache(_MAX_EXPIRED_IDS)
        self._capacity = EnvCapacity(settings)
        self._context = SessionContext(catalog, self._capacity, metrics)
        metrics.open_envs.set_function(lambda: self._capacity.env_count)
        metrics.max_envs.set(settings.max_envs)

    async def open_env(
        self, scenario_id: str, params: Mapping[str, Any] | None, replaced: EnvSession | None = None
    ) -> EnvSession:
        """Return a new env, which must be reset before its first step.

        Args:
            scenario_id: The id of a built-in or uploaded scenario.
            params: Overrides of the scenario's default parameters.
            replaced: An env to close, whose capacity the new one reuses. An error leaves it open.

        Raises:
            NotFoundError: `scenario_id` is unknown.
            InvalidInputError: `params` are invalid, or the env alone exceeds a limit.
            CapacityError: The other envs leave no capacity for it.
        """
        if not replaced:
            self._capacity.check_env_count(1)
        reservation = await asyncio.to_thread(self._build_reservation, scenario_id, params, 1)
        self._capacity.reserve_envs(reservation, replaced.reservation if replaced else None)
        if replaced:
            self.close_session(replaced)
        env = Env(reservation.task_process)
        return self._add_session(EnvSession(env, reservation, self._context))

    async def open_batch(
        self, scenario_id: str, params: Mapping[str, Any] | None, num_envs: int
    ) -> BatchSession:
        """Return a new batch of `num_envs` envs, which must be reset before its first step.

        `scenario_id`, `params` and the errors are those of `open_env`.
        """
        max_size = min(self._settings.max_batch_size, self._settings.max_envs)
        if not 1 <= num_envs <= max_size:
            raise InvalidInputError(f"num_envs: must be from 1 to {max_size} on this server")
        self._capacity.check_env_count(num_envs)
        requested = await asyncio.to_thread(self._build_reservation, scenario_id, params, num_envs)
        reservation = self._capacity.reserve_envs(requested)
        return self._add_session(BatchSession(reservation, self._context))

    async def fork_env(self, original: EnvSession) -> EnvSession:
        """Return a new env with an exact copy of the state of `original`.

        Raises:
            CapacityError: The other envs leave no capacity for the copy.
        """
        reservation = self._capacity.reserve_envs(replace(original.reservation))
        try:
            return self._add_session(await original.fork_env(reservation))
        except BaseException:
            self._capacity.release_envs(reservation)
            raise

    def get_session[S: Session[Any]](self, session_type: type[S], session_id: str) -> S:
        """Return the open session of `session_type` whose id is `session_id`.

        Raises:
            EnvExpiredError: The session was closed by the idle timeout.
            NotFoundError: There is no such session.
        """
        session = self._sessions.get(session_id)
        if isinstance(session, session_type):
            return session
        if reason := self._expiry_reasons.get(session_id):
            raise EnvExpiredError(reason)
        raise NotFoundError(f"there is no {session_type.kind} with the id {session_id[:80]!r}")

    def list_sessions[S: Session[Any]](self, session_type: type[S]) -> list[S]:
        """Return the open sessions of `session_type`, oldest first."""
        return [session for session in self._sessions.values() if isinstance(session, session_type)]

    def close_session(self, session: Session[Any], reason: str | None = None) -> None:
        """Close `session` if it is open, and free its capacity.

        Its pending calls raise `EnvExpiredError` with the message `reason`, which by default states
        that the session was deleted.
        """
        if self._sessions.pop(session.id, None):
            self._capacity.release_envs(session.reservation)
            session.close(reason or f"the {session.kind} was deleted")

    def close(self) -> None:
        """Close every session, for the server's shutdown."""
        for session in list(self._sessions.values()):
            self.close_session(session, "the server is shutting down")

    async def run_maintenance(self) -> None:
        """Expire idle sessions and tasks, and measure the memory of envs, until cancelled."""
        timeout_s = self._settings.idle_timeout_s
        while True:
            await asyncio.sleep(min(timeout_s / 4, 5))
            for session in list(self._sessions.values()):
                if session.idle_s > timeout_s:
                    self._expire_session(session, f"it was idle for more than {timeout_s:g} s")
            await asyncio.to_thread(self._pool.evict_idle_processes, timeout_s)
            await asyncio.to_thread(_update_reservations, list(self._sessions.values()))

    def _expire_session(self, session: Session[Any], cause: str) -> None:
        self._expiry_reasons[session.id] = reason = f"the {session.kind} expired: {cause}"
        self.close_session(session, reason)
        self._context.metrics.expired_sessions.inc()
        _log.info(reason, extra={"fields": {"id": session.id}})

    def _add_session[S: Session[Any]](self, session: S) -> S:
        self._sessions[session.id] = session
        return session

    def _build_reservation(
        self, scenario_id: str, params: Mapping[str, Any] | None, env_count: int
    ) -> EnvReservation:
        """Build the task of `scenario_id` with `params`; return a reservation for `env_count` envs.

        This blocks while the task is built and the memory of one episode is measured.
        """
        scenario = self._context.catalog.get_scenario(scenario_id)
        task_process = self._pool.get_task_process(scenario, scenario.params.parse(params))
        self._capacity.check_result_size(task_process, env_count)
        task_process.estimate_episode_bytes()
        return EnvReservation(task_process, env_count, task_process.episode_bytes)


def _update_reservations(sessions: list[Session[Any]]) -> None:
    """Measure the memory of one env in each of a random sample of `sessions`.

    A session's reservation is increased if the measurement exceeds it.
    """
    for session in random.sample(sessions, min(len(sessions), _MEMORY_SAMPLE_SIZE)):
        measured_bytes = random.choice(session.envs).measure_memory_bytes()
        session.reservation.episode_bytes = max(session.reservation.episode_bytes, measured_bytes)
