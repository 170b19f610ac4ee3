"""The observation and action spaces of one agent.

Inside gyoji every action is one array with a row per agent: an integer for `Discrete`,
a vector for `Box`, and for `Mixed` a vector whose first entry is the choice.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from gyoji.core.arrays import Array, find_first_index, format_entry, to_numeric_array
from gyoji.core.errors import InvalidInputError

type Bound = float | tuple[float, ...] | None
type _Scalar = type[np.generic]  # Inside a space, `type` is a field.

_BOUND_TOLERANCE = 0.1


@dataclass(frozen=True)
class ValueRange:
    """The valid entries of an array of `structure` that has a row for each agent."""

    low: float
    high: float = float(np.iinfo(np.int32).max)
    is_integer: bool = False
    is_agent_index: bool = False
    """Whether the highest value is the last agent's index, instead of `high`."""


class _Space(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def __eq__(self, other: object) -> bool:
        # pydantic's comparison would include the cached arrays.
        return isinstance(other, _Space) and self.model_dump() == other.model_dump()

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    def to_json(self, action: Array) -> Any:
        """Return `action`, of shape (..., *self.shape), as nested lists, as in the HTTP API."""
        return action.tolist()


class Box(_Space):
    """A vector of real numbers."""

    dtype: ClassVar[_Scalar] = np.float32
    choice_count: ClassVar[int] = 0

    type: Literal["box"] = "box"
    shape: tuple[int]
    low: Bound = Field(None, description="One bound for all entries, one for each, or null.")
    high: Bound = Field(None, description="One bound for all entries, one for each, or null.")

    @cached_property
    def bounds(self) -> tuple[Array, Array]:
        """The lower and upper bounds, as float32 arrays of `shape`; infinite where missing."""
        low = -np.inf if self.low is None else self.low
        high = np.inf if self.high is None else self.high
        return np.full(self.shape, low, np.float32), np.full(self.shape, high, np.float32)

    @cached_property
    def tolerated_bounds(self) -> tuple[Array, Array] | None:
        """The `bounds` widened by 10% of their range, as two float32 arrays of `shape`.

        The margin exists because an env's bounds may be only nominal. A one-sided bound is widened
        by 10% of its magnitude, and by at least 0.1. None if the space is unbounded.
        """
        if self.low is None and self.high is None:
            return None
        low, high = (bound.astype(np.float64) for bound in self.bounds)
        magnitude = np.maximum(np.minimum(abs(low), abs(high)), 1)
        margin = _BOUND_TOLERANCE * np.where(np.isfinite(high - low), high - low, magnitude)
        with np.errstate(over="ignore"):
            return (low - margin).astype(np.float32), (high + margin).astype(np.float32)

    @cached_property
    def center_and_half_range(self) -> tuple[Array, Array]:
        """The center and half-width of each entry's range, as two arrays of `shape`.

        They are 0 and 1 for an entry that lacks a bound.
        """
        low, high = self.bounds
        is_bounded = np.isfinite(low) & np.isfinite(high)
        low, high = np.where(is_bounded, low, -1), np.where(is_bounded, high, 1)
        return (low + high) / 2, np.where(high > low, (high - low) / 2, 1)

    def check_action(
        self, action: object, leading_shape: tuple[int, ...], field: str = "action"
    ) -> Array:
        """Validate `action`, and return it as float32 of shape (*leading_shape, *self.shape).

        Args:
            action: An array, or nested sequences of numbers.
            leading_shape: The expected axes before one agent's action, such as (agent_count,).
            field: The name of `action` in error messages.

        Raises:
            InvalidInputError: The shape is wrong, or an entry is outside `bounds`.
        """
        array = _to_shaped_array(field, action, (*leading_shape, *self.shape)).astype(np.float32)
        low, high = self.bounds
        is_outside = (array < low) | (array > high)
        if is_outside.any():
            index = find_first_index(is_outside)
            raise InvalidInputError(
                f"{format_entry(field, index)} is {array[index]:g}; "
                f"it must lie from {low[index[-1]]:g} to {high[index[-1]]:g}"
            )
        return array

    def sample(self, rng: np.random.Generator, row_count: int, mask: Array | None = None) -> Array:
        """Sample `row_count` actions uniformly with `rng`, using ±1 for a missing bound.

        The result is a float32 array of shape (row_count, *self.shape). `mask` is ignored.
        """
        low, high = (np.nan_to_num(bound, posinf=1.0, neginf=-1.0) for bound in self.bounds)
        return rng.uniform(low, high, (row_count, *self.shape)).astype(np.float32)


class Discrete(_Space):
    """One of `n` choices, numbered from 0."""

    dtype: ClassVar[_Scalar] = np.int64
    shape: ClassVar[tuple[()]] = ()

    type: Literal["discrete"] = "discrete"
    n: int = Field(ge=1)

    @property
    def choice_count(self) -> int:
        """The number of choices, which is the length of the action mask's last axis."""
        return self.n

    def check_action(
        self, action: object, leading_shape: tuple[int, ...], field: str = "action"
    ) -> Array:
        """Validate `action`, and return it as an int64 array of shape `leading_shape`.

        Args:
            action: An array, or nested sequences of numbers.
            leading_shape: The expected axes before one agent's action, such as (agent_count,).
            field: The name of `action` in error messages.

        Raises:
            InvalidInputError: The shape is wrong, or an entry is not in `range(n)`.
        """
        array = _to_shaped_array(field, action, leading_shape)
        is_outside = (array < 0) | (array >= self.n)
        if array.dtype.kind == "f":
            is_outside |= array % 1 != 0
        if is_outside.any():
            index = find_first_index(is_outside)
            raise InvalidInputError(
                f"{format_entry(field, index)} is {array[index]:g}; "
                f"it must be an integer from 0 to {self.n - 1}"
            )
        return array.astype(np.int64)

    def sample(self, rng: np.random.Generator, row_count: int, mask: Array | None = None) -> Array:
        """Sample `row_count` choices with `rng`, uniformly among those that `mask` allows.

        `mask` is a boolean array of shape (row_count, n), or None to allow every choice. The result
        is an integer array of shape (row_count,).
        """
        scores = rng.random((row_count, self.n))
        choice: Array = (scores if mask is None else scores + mask).argmax(axis=1)
        return choice


class Mixed(_Space):
    """A choice together with a vector of real numbers."""

    dtype: ClassVar[_Scalar] = np.float32

    type: Literal["mixed"] = "mixed"
    choice: Discrete
    values: Box

    @property
    def shape(self) -> tuple[int]:
        """The shape of one agent's row: the choice, then the values."""
        return (1 + self.values.shape[0],)

    @property
    def choice_count(self) -> int:
        """The number of choices, which is the length of the action mask's last axis."""
        return self.choice.n

    def check_action(
        self, action: object, leading_shape: tuple[int, ...], field: str = "action"
    ) -> Array:
        """Validate `action`, and return it as float32 of shape (*leading_shape, *self.shape).

        Args:
            action: An array, or nested sequences of `{choice, values}` dicts.
            leading_shape: The expected axes before one agent's action, such as (agent_count,).
            field: The name of `action` in error messages.

        Raises:
            InvalidInputError: The shape is wrong, or either part is outside its space.
        """
        array = _to_shaped_array(
            field,
            _flatten_mixed_actions(field, action, len(leading_shape)),
            (*leading_shape, *self.shape),
        )
        self.choice.check_action(array[..., 0], leading_shape, f"{field}.choice")
        self.values.check_action(array[..., 1:], leading_shape, f"{field}.values")
        return array.astype(np.float32)

    def sample(self, rng: np.random.Generator, row_count: int, mask: Array | None = None) -> Array:
        """Sample `row_count` actions uniformly with `rng`, with choices that `mask` allows.

        `mask` is a boolean array of shape (row_count, choice_count), or None to allow every choice.
        The result is a float32 array of shape (row_count, 1 + value_count).
        """
        parts = self.choice.sample(rng, row_count, mask), self.values.sample(rng, row_count)
        return np.column_stack(parts).astype(np.float32)

    def to_json(self, action: Array) -> Any:
        """Return `action` as nested lists of `{choice, values}` dicts, as in the HTTP API.

        `action` has the shape (..., 1 + value_count). Each row of its last axis becomes one dict.
        """
        if action.ndim > 1:
            return [self.to_json(row) for row in action]
        return {"choice": int(action[0]), "values": action[1:].tolist()}


type ActionSpace = Annotated[Box | Discrete | Mixed, Field(discriminator="type")]


def get_continuous_space(space: ActionSpace | None) -> Box | None:
    """Return the continuous part of `space`, or None if it has none."""
    if isinstance(space, Mixed):
        return space.values
    return space if isinstance(space, Box) else None


def _to_shaped_array(field: str, value: object, shape: tuple[int, ...]) -> Array:
    array = to_numeric_array(field, value)
    if array.shape == shape:
        return array
    if array.size == 0 and 0 in shape:
        return array.reshape(shape)
    raise InvalidInputError(
        f"{field}: the shape must be {list(shape)}, with one entry per agent, "
        f"not {list(array.shape)}"
    )


def _flatten_mixed_actions(field: str, action: object, depth: int) -> object:
    if depth and isinstance(action, list | tuple):
        return [_flatten_mixed_actions(field, entry, depth - 1) for entry in action]
    if not isinstance(action, dict):
        return action
    if action.keys() != {"choice", "values"}:
        raise InvalidInputError(f"{field}: each entry must have exactly 'choice' and 'values'")
    return [action["choice"], *to_numeric_array(f"{field}.values", action["values"]).ravel()]
