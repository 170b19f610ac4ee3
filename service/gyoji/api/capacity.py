"""Admission control for envs, by their count and by their measured memory."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from gyoji.api.settings import ServerSettings
from gyoji.core.errors import CapacityError, TooLargeError
from gyoji.core.policy import Policy
from gyoji.policies.model import OnnxPolicy
from gyoji.workers.pool import TaskProcess

_RESULT_COPY_COUNT = 6
"""The number of copies of a packed step result that the server holds while it responds."""
_MODEL_MEMORY_FACTOR = 5
"""The memory of a model in each episode process, as a multiple of its file size."""


@dataclass(eq=False)
class EnvReservation:
    """The capacity that one session uses: `env_count` envs forked from `task_process`."""

    task_process: TaskProcess
    env_count: int
    episode_bytes: int
    """The expected memory of each env's process. It never decreases."""

    @property
    def env_bytes(self) -> int:
        """The memory of one env in bytes: `episode_bytes` plus the server's result copies."""
        return self.episode_bytes + _RESULT_COPY_COUNT * self.task_process.layout.record.itemsize


class EnvCapacity:
    """Limits the count and memory of open envs as `settings` specify. Not thread-safe."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._reservations: set[EnvReservation] = set()
        self.env_count = 0

    def check_env_count(self, env_count: int) -> None:
        """Raise `CapacityError` if `env_count` more envs would exceed `max_envs`."""
        if self.env_count + env_count > self._settings.max_envs:
            raise CapacityError(
                f"the server has {self.env_count} of at most {self._settings.max_envs} envs open, "
                f"and cannot open {env_count} more; delete some, or raise GYOJI_MAX_ENVS"
            )

    def check_result_size(self, task_process: TaskProcess, env_count: int) -> None:
        """Raise `TooLargeError` if a step result would exceed `max_result_mb`.

        The result covers `env_count` envs with the layout of `task_process`.
        """
        result_bytes = env_count * task_process.layout.record.itemsize
        if result_bytes > self._settings.max_result_mb << 20:
            raise TooLargeError(
                f"a step result of {env_count} × {task_process.scenario.id!r} with these "
                f"parameters has {_format_mb(result_bytes)}, and the limit is "
                f"{self._settings.max_result_mb} MB; lower `num_envs`, `history` or the number of "
                "agents, or raise GYOJI_MAX_RESULT_MB"
            )

    def reserve_envs(
        self, requested: EnvReservation, replaced: EnvReservation | None = None
    ) -> EnvReservation:
        """Register the reservation `requested` in place of `replaced`, and return it.

        If an error is raised, no reservation is changed.

        Raises:
            CapacityError: The other reservations leave too few envs or too little memory.
            TooLargeError: `requested` alone exceeds `max_env_memory_mb`.
        """
        self.check_env_count(requested.env_count - (replaced in self._reservations))
        self._check_memory(requested, replaced, "these parameters")
        if replaced:
            self.release_envs(replaced)
        self._reservations.add(requested)
        self.env_count += requested.env_count
        return requested

    def reserve_policy(self, reservation: EnvReservation, policy: Policy) -> None:
        """Increase `reservation` by the memory of one copy of `policy` for each env.

        Only an ONNX policy is counted. The exceptions are those of `reserve_envs`.
        """
        if not isinstance(policy, OnnxPolicy):
            return
        model_bytes = _MODEL_MEMORY_FACTOR * len(policy.onnx)
        episode_bytes = reservation.task_process.episode_bytes + model_bytes
        if episode_bytes > reservation.episode_bytes:
            enlarged = replace(reservation, episode_bytes=episode_bytes)
            self._check_memory(enlarged, reservation, f"policy {policy.card.ref!r}")
            reservation.episode_bytes = episode_bytes

    def release_envs(self, reservation: EnvReservation) -> None:
        """Free the capacity of `reservation`. A second call has no effect."""
        if reservation in self._reservations:
            self._reservations.remove(reservation)
            self.env_count -= reservation.env_count

    def _check_memory(
        self, requested: EnvReservation, replaced: EnvReservation | None, cause: str
    ) -> None:
        """Check that `requested` stays within `max_env_memory_mb` once `replaced` is released.

        `cause` names the parameters or the policy that require the memory, for the error message.

        Raises:
            TooLargeError: `requested` alone exceeds the limit.
            CapacityError: `requested` and the other reservations together exceed the limit.
        """
        limit_bytes = self._settings.max_env_memory_mb << 20
        required_bytes, task_process = _sum_memory_bytes([requested]), requested.task_process
        requirement = (
            f"{requested.env_count} × {task_process.scenario.id!r} with {cause} requires "
            f"{_format_mb(required_bytes)} of memory"
        )
        if required_bytes > limit_bytes:
            max_count = max(limit_bytes - task_process.memory_bytes, 0) // requested.env_bytes
            raise TooLargeError(
                f"{requirement}, and the limit for all envs is {_format_mb(limit_bytes)}, which "
                f"holds {max_count} of these; open fewer or smaller envs, or raise "
                "GYOJI_MAX_ENV_MEMORY_MB"
            )
        others = [other for other in self._reservations if other is not replaced]
        if _sum_memory_bytes([*others, requested]) > limit_bytes:
            raise CapacityError(
                f"{requirement}, and the other envs use {_format_mb(_sum_memory_bytes(others))} of "
                f"at most {_format_mb(limit_bytes)}; delete some, or raise GYOJI_MAX_ENV_MEMORY_MB"
            )


def _sum_memory_bytes(reservations: Collection[EnvReservation]) -> int:
    """Return the total bytes of `reservations`, counting a shared task process once."""
    task_processes = {reservation.task_process for reservation in reservations}
    env_bytes = sum(reservation.env_count * reservation.env_bytes for reservation in reservations)
    return env_bytes + sum(task_process.memory_bytes for task_process in task_processes)


def _format_mb(byte_count: int) -> str:
    return f"{byte_count / 2**20:,.0f} MB"
