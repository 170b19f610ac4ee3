"""The result of a reset or a step.

`StepRecord` declares each array of the result once. The numpy record (`Layout.record`), the
accessors, the JSON (`gyoji.envs.wire`) and the OpenAPI schemas are derived from that declaration.
A change to the record also requires a new `gyoji.envs.wire.PACKED_VERSION`.
"""

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, overload

import numpy as np
from pydantic import JsonValue

from gyoji.core.arrays import Array, Metrics

type Axis = Literal["agent", "term", "feature", "choice", "action"]
"""An axis whose length the layout determines. "action" stands for the action space's shape."""


@dataclass
class RecordField[Single = Array, Batched = Array]:
    """The declaration of one field of the record, and a descriptor that reads it.

    It reads `Single` from a `Step` and `Batched` from a `BatchStep`: a view of the record, except
    that a 0-d array becomes a Python scalar, and an empty "choice" axis gives None.
    """

    index: int
    """The position in the record. The JSON lists the fields in declaration order instead."""
    dtype: str | None
    """A little-endian numpy type, or None for that of the action space."""
    axes: tuple[Axis, ...]
    description: str
    _: KW_ONLY
    example: JsonValue
    is_accumulated: bool = False
    """Whether a call of several steps returns the sum over them (for booleans, the logical or)."""
    is_replaced_on_restart: bool = False
    """Whether a batch returns the next episode's value for an env that has ended."""
    name: str = field(default="", init=False)

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, result: Step, owner: type) -> Single: ...
    @overload
    def __get__(self, result: BatchStep, owner: type) -> Batched: ...
    def __get__(self, result: StepRecord | None, owner: type) -> object:
        if result is None:
            return self
        array = result.record[self.name]
        if not array.ndim:
            return array.item()
        return array if array.shape[-1] or "choice" not in self.axes else None


class StepRecord:
    """Typed access to `record`, an array of the dtype `Layout.record`."""

    __slots__ = ()
    record: Array

    # fmt: off
    step = RecordField[int](
        0, "<i8", (), "The number of decisions since the reset.",
        example=12, is_replaced_on_restart=True)
    time = RecordField[float](
        1, "<f8", (), "The simulation time, in seconds.",
        example=60.0, is_replaced_on_restart=True)
    seed = RecordField[int](
        2, "<i8", (), "The episode's seed.",
        example=42, is_replaced_on_restart=True)
    observation = RecordField(
        6, "<f4", ("agent", "feature"), "Each agent's features; zeros in an inactive slot.",
        example=[[0.1, 0.0]], is_replaced_on_restart=True)
    reward = RecordField(
        3, "<f8", ("agent",), "The weighted sum of the terms, summed over the steps of the call.",
        example=[0.3], is_accumulated=True)
    active = RecordField(
        8, "?", ("agent",), "Whether the slot has an occupant, whose next action is applied.",
        example=[True], is_replaced_on_restart=True)
    done = RecordField(
        9, "?", ("agent",), "Whether this was the last step of the slot's occupant.",
        example=[False], is_accumulated=True)
    terminated = RecordField[bool](
        10, "?", (), "Whether the episode reached a terminal state.",
        example=False)
    truncated = RecordField[bool](
        11, "?", (), "Whether the episode reached its time limit.",
        example=False)
    reward_terms = RecordField(
        4, "<f8", ("term", "agent"), "The unweighted value of each reward term.",
        example={"queue": [0.3]}, is_accumulated=True)
    action_mask = RecordField[Array | None, Array | None](
        7, "?", ("agent", "choice"), "The allowed choices; null if actions have no discrete part.",
        example=[[True, False]], is_replaced_on_restart=True)
    applied_action = RecordField(
        5, None, ("agent", "action"), "The action that was applied, after safety rules.",
        example=[0])
    # fmt: on


RECORD_FIELDS = tuple(
    value for value in vars(StepRecord).values() if isinstance(value, RecordField)
)


@dataclass(frozen=True, slots=True)
class Step(StepRecord):
    """The result of a reset or a step of one env. `record` is a 0-d structured array."""

    record: Array
    metrics: Metrics | None = None
    """The episode's metrics, once it has ended."""
    policy: str | None = None
    """The policy version that selected the actions, as `name@3`; None for the caller's actions."""

    @property
    def policy_seed(self) -> tuple[int, ...]:
        """The seed for a policy's randomness in this step.

        Its last entry is 1 because numpy ignores trailing zeros: at step 0, the policy would
        otherwise get the same random stream as the episode.
        """
        return self.seed, self.step, 1

    @property
    def ended(self) -> bool:
        """Whether the episode is terminated or truncated."""
        return self.metrics is not None


@dataclass(frozen=True, slots=True)
class BatchStep(StepRecord):
    """The results of a reset or a step of a batch. `record` has the shape (env_count,).

    An env whose episode ended has been reset: the fields with `is_replaced_on_restart` belong to
    its new episode, and all others to the old one. If the reset failed, all belong to the old
    episode, and no slot is active.
    """

    record: Array
    metrics: list[Metrics | None]
    final_observation: dict[int, Array]
    """The last observation of each episode that has just ended, by env index."""
    policy: list[str] | None = None
    """For each env, the policy version that selected the actions; None for the caller's actions."""


def compute_team_reward(reward: Array, was_active: Array) -> Array:
    """Return the mean of `reward` over the agents that acted.

    Args:
        reward: The agents' rewards, with shape (..., agent_count). The last axis is reduced.
        was_active: The `active` field of the previous result, with the same shape.

    Returns:
        The mean reward, with shape (...).
    """
    if reward.shape[-1] == 1:
        return reward[..., 0]
    mean: Array = reward.sum(axis=-1) / np.maximum(was_active.sum(axis=-1), 1)
    return mean
