"""Episodes: their seeds, the stepping logic that all scenarios share, and whole-episode jobs."""

import secrets
import struct
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from gyoji.core.arrays import Array, Metrics
from gyoji.core.errors import GyojiError, InvalidInputError
from gyoji.core.params import Params
from gyoji.core.policy import Policy
from gyoji.core.scenario import Scenario
from gyoji.core.step import Step
from gyoji.core.task import Outcome, Task

SEED_LIMIT = 2**31
"""The exclusive upper bound of seeds. SUMO cannot parse a larger one."""
SCORING_SEEDS = range(1_000_000)
"""The seeds of cards' scores and of `evaluate`. No learner uses them."""
VALIDATION_SEEDS = range(1_000_000, 2_000_000)
TRAINING_SEEDS = range(2_000_000, SEED_LIMIT)

_STEP_AND_TIME = struct.Struct("<qd")
"""The first two fields of `Layout.record`."""


def resolve_seed(seed: object) -> int:
    """Return `seed` as an int, or a random seed if it is None.

    Raises:
        InvalidInputError: `seed` is not an integer in `range(SEED_LIMIT)`.
    """
    if seed is None:
        return secrets.randbelow(SEED_LIMIT)
    if not isinstance(seed, Integral) or not 0 <= int(seed) < SEED_LIMIT:
        raise InvalidInputError(
            f"seed: must be an integer from 0 to {SEED_LIMIT - 1}, not {seed!r}"
        )
    return int(seed)


class Episode:
    """One episode of `task`, which counts its steps and builds their results.

    `params` specifies the number of stacked observations and the reward weights. Every result is
    written into the same record, so a `Step` is valid only until the next call.
    """

    def __init__(self, task: Task, params: Params) -> None:
        self.task = task
        self.layout = task.layout.apply_params(params)
        self._record = record = np.zeros((), self.layout.record)
        self.last = Step(record)
        self._step_count = 0
        self._weights = np.array(list(params.reward_weights.values()))
        self._is_single_unweighted_term = self._weights.tolist() == [1.0]
        self._bytes = record[None].view(np.uint8).data
        self._reward, self._terms = record["reward"], record["reward_terms"]
        self._term_rows = list(zip(self.layout.reward_terms, self._terms, strict=True))
        self._active, self._done = record["active"], record["done"]
        self._applied_action, self._mask = record["applied_action"], record["action_mask"]
        self._was_fully_occupied = False
        self._frames = record["observation"].reshape(
            len(self.layout.agents), params.history, *task.layout.observation_space.shape
        )
        self._newest_frame = self._frames[:, 0]

    def reset(self, seed: int) -> Step:
        """Start the episode with `seed`, and return its first result."""
        self._record["seed"] = seed
        return self._write_outcome(self.task.reset(seed))

    def step(self, action: Array | None) -> Step:
        """Advance by one decision, and return the result.

        Args:
            action: A validated array of shape (agent_count, *action_space.shape), or None to leave
                the agents uncontrolled.
        """
        self._step_count += 1
        return self._write_outcome(self.task.step(action))

    def _write_outcome(self, outcome: Outcome) -> Step:
        """Copy `outcome` into the record, and return the record as a `Step`.

        It minimizes the number of numpy calls, which are slow after SUMO has evicted the CPU
        caches.
        """
        _STEP_AND_TIME.pack_into(self._bytes, 0, self._step_count, outcome.time)
        self._applied_action[...] = outcome.applied_action
        if self._mask.size:
            self._mask[...] = outcome.action_mask
        if self.layout.history > 1:
            self._stack_observation(outcome)
        else:
            self._newest_frame[...] = outcome.observation
        if outcome.reward_terms is not None:
            for name, row in self._term_rows:
                row[...] = outcome.reward_terms[name]
            if self._is_single_unweighted_term:
                self._reward[...] = row
            else:
                self._weights.dot(self._terms, self._reward)
        is_fully_occupied = outcome.active is True and outcome.done is False
        if not (is_fully_occupied and self._was_fully_occupied):
            self._write_slot_status(outcome)
            self._was_fully_occupied = is_fully_occupied
        if outcome.terminated or outcome.truncated:
            self._record["terminated" if outcome.terminated else "truncated"] = True
            self._done |= self._active
            metrics = {name: float(value) for name, value in self.task.metrics().items()}
            self.last = Step(self._record, metrics)
        return self.last

    def _write_slot_status(self, outcome: Outcome) -> None:
        # Only a slot that was active before this step receives a reward.
        self._terms *= self._active
        self._reward *= self._active
        self._active[...] = outcome.active
        self._done[...] = outcome.done
        if self._mask.size:  # `act` requires an allowed choice in every row, even an idle slot's.
            self._mask[:, 0] |= ~(self._active | self._mask.any(axis=1))

    def _stack_observation(self, outcome: Outcome) -> None:
        frames = self._frames
        frames[:, 1:] = frames[:, :-1]
        frames[:, 0] = outcome.observation
        # A new occupant has no history, so its first observation fills every frame.
        was_idle = ~self._active
        frames[was_idle] = frames[was_idle, :1]


class RolloutCallback(ABC):
    """Collects data about a rollout inside its worker. Each rollout gets its own copy."""

    @abstractmethod
    def on_step(self, task: Task, step: Step) -> None:
        """Process the result `step` of `task`. It is called after the reset and after every step.

        The arrays of `step` are overwritten by the next step, so copy any that are kept.
        """

    @abstractmethod
    def get_result(self, task: Task) -> Any:
        """Return the picklable value for `RolloutResult.callback_result`, once `task` has ended."""


class CallbackGroup(RolloutCallback):
    """Runs several named `callbacks` on one rollout."""

    def __init__(self, callbacks: Mapping[str, RolloutCallback]) -> None:
        self._callbacks = callbacks

    def on_step(self, task: Task, step: Step) -> None:
        """Pass `task` and `step` to every callback."""
        for callback in self._callbacks.values():
            callback.on_step(task, step)

    def get_result(self, task: Task) -> dict[str, Any]:
        """Return each callback's result for `task`, by name."""
        return {name: callback.get_result(task) for name, callback in self._callbacks.items()}


@dataclass(frozen=True)
class Rollout:
    """A whole episode of one policy on one seed, which any worker on any machine can run."""

    scenario: Scenario
    params: Params
    seed: int
    policy: Policy
    callback: RolloutCallback | None = None


@dataclass(frozen=True, kw_only=True)
class RolloutResult:
    """The metrics and counters of a completed rollout."""

    metrics: Metrics
    total_reward: float
    """The reward, summed over steps and agents."""
    decisions: int
    simulated_steps: int
    callback_result: Any = None


type RolloutAttempt = tuple[int, RolloutResult | GyojiError]
"""A rollout's index, and its result or the error that ended it."""
