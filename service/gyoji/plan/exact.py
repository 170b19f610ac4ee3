"""Dynamic programming for Markov decision processes that are small enough to tabulate."""

from dataclasses import dataclass

import numpy as np

from gyoji.core.arrays import Array, to_numeric_array
from gyoji.core.errors import InvalidInputError

MAX_ITERATIONS = 100_000


@dataclass(frozen=True)
class Tabular:
    """A finite Markov decision process.

    Attributes:
        transitions: Probabilities with shape (states, actions, states). If a row sums to less
            than 1, the remainder is the probability that the episode ends.
        rewards: Expected rewards with shape (states, actions). Minus infinity forbids an action.
        discount: The discount factor per step, in (0, 1].

    Raises:
        InvalidInputError: If a shape or a value is invalid.
    """

    transitions: Array
    rewards: Array
    discount: float = 1.0

    def __post_init__(self) -> None:
        transitions = to_numeric_array("transitions", self.transitions)
        try:
            shape = np.asarray(self.rewards, np.float64).shape
        except TypeError, ValueError:
            raise InvalidInputError("rewards: must be rows of numbers of equal length") from None
        if len(shape) != 2 or transitions.shape != (*shape, shape[0]) or not transitions.size:
            raise InvalidInputError(
                "transitions: the shape must be [states, actions, states], "
                "and that of rewards [states, actions]"
            )
        if transitions.min() < 0 or transitions.sum(axis=2).max() > 1 + 1e-9:
            raise InvalidInputError(
                "transitions: each row must be probabilities that sum to at most 1"
            )
        if not np.isfinite(np.max(self.rewards, axis=1)).all():
            raise InvalidInputError(
                "rewards: must be finite, or minus infinity for some of the actions"
            )
        if not 0 < self.discount <= 1:
            raise InvalidInputError("discount: must be above 0 and at most 1")

    def compute_action_values(self, next_values: Array) -> Array:
        """Return the Bellman backup of `next_values`, with shape (states, actions).

        `next_values` holds the value of each next state, with shape (states,).
        """
        action_values: Array = self.rewards + self.discount * (self.transitions @ next_values)
        return action_values


@dataclass(frozen=True)
class Solution:
    """The optimal values of a `Tabular` problem.

    Attributes:
        action_values: Shape (states, actions), or (steps, states, actions) for a finite horizon.
    """

    action_values: Array

    @property
    def values(self) -> Array:
        """The optimal expected return from each state, with shape (states,) or (steps, states)."""
        return np.asarray(self.action_values.max(axis=-1))

    @property
    def policy(self) -> Array:
        """The optimal action in each state, with shape (states,) or (steps, states)."""
        return np.asarray(self.action_values.argmax(axis=-1))

    def qmdp(self, states: Array) -> int:
        """Return the action with the highest mean value over a belief.

        `states` holds the indices of equally likely states, with shape (count,). The action is
        optimal if the true state is revealed after it.

        Raises:
            InvalidInputError: If the horizon is finite, or an entry of `states` is not an index.
        """
        if self.action_values.ndim != 2:
            raise InvalidInputError(
                "qmdp: requires the solution of value_iteration, which has no time axis"
            )
        rows, count = to_numeric_array("states", states).ravel(), len(self.action_values)
        if not rows.size or rows.min() < 0 or rows.max() >= count or (rows % 1).any():
            raise InvalidInputError(f"states: must be one or more integers from 0 to {count - 1}")
        return int(self.action_values[rows.astype(np.int64)].mean(axis=0).argmax())


def backward_induction(problem: Tabular, steps: int, final_values: Array | None = None) -> Solution:
    """Solve `problem` for a finite horizon.

    Args:
        problem: The decision process.
        steps: The number of decisions.
        final_values: The value of each state after the last decision, with shape (states,).
            Defaults to zeros.

    Raises:
        InvalidInputError: If `steps` is out of range or `final_values` has the wrong shape.
    """
    state_count = len(problem.rewards)
    if not 1 <= steps <= MAX_ITERATIONS:
        raise InvalidInputError(f"steps: must be from 1 to {MAX_ITERATIONS}")
    if final_values is None:
        final_values = np.zeros(state_count)
    values = to_numeric_array("final_values", final_values)
    if values.shape != (state_count,):
        raise InvalidInputError(f"final_values: must be {state_count} numbers, one for each state")
    action_values = np.empty((steps, *np.shape(problem.rewards)))
    for step in reversed(range(steps)):
        action_values[step] = problem.compute_action_values(values)
        values = action_values[step].max(axis=1)
    return Solution(action_values)


def value_iteration(problem: Tabular, tolerance: float = 1e-9) -> Solution:
    """Solve `problem` for an infinite horizon, until no value changes by more than `tolerance`.

    Raises:
        InvalidInputError: If `tolerance` is negative or the values do not converge.
    """
    if not tolerance >= 0:
        raise InvalidInputError("tolerance: must be at least 0")
    values = np.zeros(len(problem.rewards))
    for _ in range(MAX_ITERATIONS):
        solution = Solution(problem.compute_action_values(values))
        if np.abs(solution.values - values).max() <= tolerance:
            return solution
        values = solution.values
    raise InvalidInputError(
        f"discount: no convergence after {MAX_ITERATIONS} iterations; lower it, or raise tolerance"
    )
