"""The worker's side of the remote calls: its state, and the methods that a client can call."""

import contextlib
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from gyoji.core.arrays import Array, Metrics
from gyoji.core.episode import Episode, RolloutCallback, RolloutResult
from gyoji.core.errors import InvalidInputError, UnavailableError
from gyoji.core.layout import Layout
from gyoji.core.params import Params
from gyoji.core.policy import Driver, Policy
from gyoji.core.scenario import Scenario
from gyoji.core.scene import Map, Scene
from gyoji.core.step import RECORD_FIELDS, Step
from gyoji.core.task import Workspace
from gyoji.workers.channel import Channel, ReplyKind

type StepReply = tuple[bytes, Metrics | None]
"""The bytes of a `Layout.record`, and the metrics if the episode has ended."""

_HEARTBEAT_INTERVAL_S = 0.25
_MAX_RECORDED_VEHICLES = 50_000
_ACCUMULATED_FIELDS = [field.name for field in RECORD_FIELDS if field.is_accumulated]


class PolicyRejectedError(InvalidInputError):
    """A policy's `driver` rejected the episode, whose state is unchanged."""


@dataclass(frozen=True)
class ScratchDirectory:
    """The temporary directory of a pool's workers.

    It is created on each use, because a cleaner of temporary files can remove it at any time.
    """

    path: Path

    @classmethod
    def with_random_name(cls) -> Self:
        """Return an instance in the system's temporary directory, without creating it."""
        return cls(Path(tempfile.gettempdir(), f"gyoji-{secrets.token_hex(8)}"))

    @contextlib.contextmanager
    def ensure_exists(self) -> Iterator[Path]:
        """Create the directory if it is missing, and yield its path.

        Raises:
            UnavailableError: Another user owns it, or an `OSError` occurs inside the context.
        """
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self.path.lstat().st_uid != os.geteuid():
                raise PermissionError("it belongs to another user")
            yield self.path
        except OSError as error:
            raise UnavailableError(
                f"the scratch directory {self.path} cannot be used: {error.strerror or error}; "
                "repair it, or restart with another TMPDIR"
            ) from None

    def check_writable(self) -> None:
        """Raise `UnavailableError` unless a file can be written in the directory."""
        with self.ensure_exists() as path, tempfile.TemporaryFile(dir=path, buffering=0) as file:
            file.write(b"\0")

    def remove_tree(self) -> None:
        """Delete the directory. It is renamed first, so that no process adds a file meanwhile."""
        with contextlib.suppress(OSError):
            shutil.rmtree(self.path.rename(self.path.with_suffix(".old")), ignore_errors=True)


class _SceneBuffer(list[Scene]):
    """A list of scenes that halves its frame rate whenever it contains too many vehicles.

    The limit, summed over all scenes, is `_MAX_RECORDED_VEHICLES`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._stride, self._frame_count = 1, 0

    def append(self, scene: Scene) -> None:
        if self._frame_count % self._stride == 0:
            super().append(scene)
            vehicle_count = sum(len(frame.vehicles) for frame in self)
            if len(self) > 1 and vehicle_count > _MAX_RECORDED_VEHICLES:
                del self[1::2]
                self._stride *= 2
        self._frame_count += 1


class WorkerServer:
    """The object whose methods a `WorkerProxy` calls.

    It is empty in the fork server, holds a task in a task process, and runs that task in an
    episode's process.

    Args:
        scratch: The pool's temporary directory.
        channel: The connection to the client. A fork replaces it with its own.
    """

    def __init__(self, scratch: ScratchDirectory, channel: Channel) -> None:
        self.scratch = scratch
        self.channel = channel
        self.is_running = False
        self._built_episode: Episode | None = None
        self._driver: Driver = lambda _: None

    @property
    def _episode(self) -> Episode:
        assert self._built_episode, "build_task must be called first"
        return self._built_episode

    def run_function[T](self, function: Callable[..., T], arguments: tuple[object, ...]) -> T:
        """Return `function(*arguments)`."""
        return function(*arguments)

    def create_directory(self) -> Path:
        """Create and return a directory that is removed, at the latest, when the pool ends."""
        with self.scratch.ensure_exists() as directory:
            return Path(tempfile.mkdtemp(dir=directory))

    def build_task(self, scenario: Scenario, params: Params, workspace: Workspace) -> Layout:
        """Construct the task of `scenario` from `params` and `workspace`, and return its layout."""
        self._built_episode = Episode(scenario.task(scenario, params, workspace), params)
        return self._episode.layout

    def reset(self, seed: int) -> StepReply:
        """Start the episode with `seed`, and return its first result. A process runs only one."""
        self.is_running = True
        step = self._episode.reset(seed)
        return step.record.tobytes(), step.metrics

    def step(self, action_bytes: bytes, step_count: int) -> StepReply:
        """Repeat an action for `step_count` decisions, and return the record bytes and metrics.

        `action_bytes` is the raw data of an array of shape (agent_count, *action_space.shape),
        which the client has validated.
        """
        episode = self._episode
        previous = episode.last.applied_action
        action = np.frombuffer(action_bytes, previous.dtype).reshape(previous.shape)
        if step_count == 1:
            step = episode.step(action)
            return step.record.tobytes(), step.metrics
        return self._accumulate_steps(lambda _: action, step_count)

    def run_policy(self, policy: Policy | None, step_count: int) -> StepReply:
        """Run `policy`, or that of the previous call if None, for `step_count` decisions.

        Raises:
            PolicyRejectedError: The policy cannot control this task.
        """
        if policy is not None:
            try:
                self._driver = self._create_driver(policy)
            except InvalidInputError as error:
                raise PolicyRejectedError(str(error)) from None
        return self._accumulate_steps(self._driver, step_count)

    def start_recording(self) -> None:
        """Start to record the scenes between decisions."""
        self._episode.task.film = _SceneBuffer()

    def stop_recording(self) -> list[Scene]:
        """Stop recording, and return the recorded scenes followed by the current one."""
        task = self._episode.task
        current, recorded, task.film = task.scene(), task.film or [], None
        return [*(scene for scene in recorded if scene.time < current.time), current]

    def run_rollout(
        self, seed: int, policy: Policy, callback: RolloutCallback | None
    ) -> RolloutResult:
        """Run the whole episode of `seed` under `policy`, passing each result to `callback`."""
        episode, task = self._episode, self._episode.task
        self.reset(seed)
        if callback:
            callback.on_step(task, episode.last)
        total_reward = 0.0
        for step in self._iterate_steps(self._create_driver(policy), None):
            total_reward += step.reward.sum()
            if callback:
                callback.on_step(task, step)
        return RolloutResult(
            metrics=episode.last.metrics or {},
            total_reward=float(total_reward),
            decisions=episode.last.step,
            simulated_steps=task.simulated_steps or episode.last.step,
            callback_result=callback.get_result(task) if callback else None,
        )

    def get_map(self) -> Map:
        """Return the road network of the running episode."""
        return self._episode.task.map()

    def get_scene(self) -> Scene:
        """Return the current traffic of the running episode."""
        return self._episode.task.scene()

    def _create_driver(self, policy: Policy) -> Driver:
        """Return the driver of `policy`, wrapped so that its actions are validated."""
        layout, driver = self._episode.layout, policy.driver(self._episode.task)
        shape, field = (len(layout.agents),), f"the action of policy {policy.card.ref!r}"

        def select_action(step: Step) -> Array | None:
            action = driver(step) if layout.agents else None
            if action is None:
                return None
            return layout.action_space.check_action(action, shape, field)

        return select_action

    def _iterate_steps(self, driver: Driver, step_count: int | None) -> Iterator[Step]:
        """Yield up to `step_count` steps under `driver` (all if None), and send heartbeats."""
        episode = self._episode
        final_step = None if step_count is None else episode.last.step + step_count
        next_heartbeat_s = time.monotonic() + _HEARTBEAT_INTERVAL_S
        while not episode.last.ended and episode.last.step != final_step:
            yield episode.step(driver(episode.last))
            if (now_s := time.monotonic()) > next_heartbeat_s:
                self.channel.send_message((ReplyKind.HEARTBEAT, None))
                next_heartbeat_s = now_s + _HEARTBEAT_INTERVAL_S

    def _accumulate_steps(self, driver: Driver, step_count: int) -> StepReply:
        """Run `driver` for up to `step_count` steps, and return the last result.

        The fields in `_ACCUMULATED_FIELDS` are summed over all of these steps.
        """
        record = self._episode.last.record  # Every step overwrites this record.
        totals = [(name, record[name], np.zeros_like(record[name])) for name in _ACCUMULATED_FIELDS]
        for _ in self._iterate_steps(driver, step_count):
            for _name, value, total in totals:
                total += value
        result = record.copy()
        for name, _value, total in totals:
            result[name] = total
        return result.tobytes(), self._episode.last.metrics
