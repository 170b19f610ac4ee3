"""Scaling observations and rewards to the unit range on which networks learn."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from gyoji.core.arrays import Array
from gyoji.core.errors import InvalidInputError
from gyoji.core.spaces import Bound
from gyoji.learn.experience import Trajectory, concatenate_observations
from gyoji.learn.graph import Graph
from gyoji.learn.learner import Tensors, add_prefix, select_prefix


def broadcast_hyper(name: str, value: Bound, default: Array) -> Array:
    """Return the hyper-parameter `name` as an array of shape (size,).

    Args:
        name: The name to use in the error message.
        value: A number for each element, one number for all, or None for `default`.
        default: The default values, with shape (size,).

    Raises:
        InvalidInputError: `value` is a tuple of another length.
    """
    if isinstance(value, tuple) and len(value) != len(default):
        raise InvalidInputError(
            f"hyper: {name}: must be one number or {len(default)}, not {len(value)}"
        )
    return default if value is None else np.full(len(default), value, np.float64)


@dataclass
class RunningMeanStd:
    """The running mean and variance of each column. Stored weights use these field names.

    `count` has shape (1,), and `mean` and `variance` have shape (columns,).

    Gymnasium's class of this name rounds differently, so a seed would give other weights with it.
    """

    count: Array
    mean: Array
    variance: Array

    @classmethod
    def create_empty(cls, column_count: int) -> Self:
        """Return empty statistics for `column_count` columns, each with mean 0 and variance 1."""
        return cls(np.zeros(1), np.zeros(column_count), np.ones(column_count))

    @property
    def std(self) -> Array:
        """The standard deviation of each column, with shape (columns,); 1 for a constant column."""
        return np.where(self.variance > 1e-10, np.sqrt(self.variance), 1.0)

    def add_rows(self, rows: Array) -> None:
        """Update the statistics with `rows`, of shape (samples, columns)."""
        if not len(rows):
            return
        self.count = self.count + len(rows)
        weight = len(rows) / self.count
        delta = rows.mean(axis=0, dtype=np.float64) - self.mean
        pooled_variance = (1 - weight) * self.variance + weight * rows.var(axis=0, dtype=np.float64)
        self.mean = self.mean + weight * delta
        self.variance = pooled_variance + weight * (1 - weight) * delta**2


class Normalizer:
    """Running statistics of observations, which are exported with the model, and of rewards."""

    def __init__(self, feature_count: int, input_limit: float) -> None:
        """Normalize observations of `feature_count` columns, clipping them to ±`input_limit`."""
        self._input_limit = input_limit
        self._input_centre: Bound = None
        self._input_scale: Bound = None
        self._statistics = {
            "observation": RunningMeanStd.create_empty(feature_count),
            "reward_and_survival": RunningMeanStd.create_empty(2),
            "return": RunningMeanStd.create_empty(1),
        }

    @property
    def is_empty(self) -> bool:
        """Whether no observation has been added."""
        return not self._statistics["observation"].count

    def override_scaling(self, input_centre: Bound, input_scale: Bound) -> None:
        """Use `input_centre` and `input_scale`, unless None, in place of the running statistics.

        Each is one number for all features, or a tuple with one number for each feature.
        """
        self._input_centre, self._input_scale = input_centre, input_scale

    def add_trajectories(self, trajectories: Sequence[Trajectory], gamma: float) -> None:
        """Update the statistics with `trajectories`, whose returns are discounted by `gamma`."""
        self._statistics["observation"].add_rows(concatenate_observations(trajectories))
        for trajectory in trajectories:
            pairs = np.stack([trajectory.reward, trajectory.non_terminal], axis=-1)
            self._statistics["reward_and_survival"].add_rows(trajectory.select_samples(pairs))
        for trajectory in trajectories:
            rewards = self._center_rewards(trajectory.reward, trajectory.non_terminal, gamma)
            returns = trajectory.compute_discounted_sums(rewards, gamma)
            self._statistics["return"].add_rows(trajectory.select_samples(returns)[:, None])

    def normalize_observations(self, observations: Array) -> Array:
        """Return `observations`, of shape (..., features), standardized and clipped."""
        mean, std = self._get_observation_scaling()
        scaled: Array = (observations - mean.astype(np.float32)) / std.astype(np.float32)
        return scaled.clip(-self._input_limit, self._input_limit)

    def normalize_rewards(self, rewards: Array, non_terminal: Array, gamma: float) -> Array:
        """Center and scale `rewards` so that returns have a mean near 0 and a std near 1.

        Args:
            rewards: An array of any shape, such as (T, slots) or (samples,).
            non_terminal: Whether the return continues after each reward, with the same shape.
            gamma: The discount factor.

        Returns:
            A float32 array with the shape of `rewards`.
        """
        centered = self._center_rewards(rewards, non_terminal, gamma)
        scaled: Array = centered / self._statistics["return"].std
        return scaled.astype(np.float32)

    def add_to_graph(self, graph: Graph) -> str:
        """Declare the input `observation` of `graph`, and return the normalized tensor.

        Both have shape (agents, features).
        """
        mean, std = self._get_observation_scaling()
        observation = graph.add_input("observation", "agents", len(mean))
        return graph.add_standardization(observation, mean, std, self._input_limit)

    def get_weights(self) -> Tensors:
        """Return the arrays of each `RunningMeanStd`, keyed by `statistic/field`."""
        groups = (add_prefix(name, vars(values)) for name, values in self._statistics.items())
        return {name: tensor for group in groups for name, tensor in group.items()}

    def load_weights(self, weights: Tensors) -> None:
        """Restore `weights`, a result of `get_weights`."""
        for name in self._statistics:
            self._statistics[name] = RunningMeanStd(**select_prefix(name, weights))

    def _get_observation_scaling(self) -> tuple[Array, Array]:
        """Return the mean and the standard deviation, with the overrides applied.

        Each has shape (features,).
        """
        running = self._statistics["observation"]
        mean = broadcast_hyper("input_centre", self._input_centre, running.mean)
        scale = broadcast_hyper("input_scale", self._input_scale, running.std)
        return mean, RunningMeanStd(running.count, mean, scale**2).std

    def _center_rewards(self, rewards: Array, non_terminal: Array, gamma: float) -> Array:
        # Subtracting a constant from every reward would change the incentive to terminate.
        # Subtracting one from every state's value (potential-based shaping) changes no preference.
        mean_reward, survival_rate = self._statistics["reward_and_survival"].mean
        mean_value = mean_reward / max(1 - gamma * survival_rate, 1e-3)
        centered: Array = rewards - mean_value * (1 - gamma * non_terminal)
        return centered
