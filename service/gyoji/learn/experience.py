"""Collecting experience in the workers, one round trip per episode, and storing it for replay."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gyoji.core.arrays import Array
from gyoji.core.card import Card
from gyoji.core.episode import RolloutCallback
from gyoji.core.policy import Decision, Query
from gyoji.core.step import Step
from gyoji.core.task import Task
from gyoji.learn.context import TrainingContext
from gyoji.learn.hyper import OffPolicyHyper, PopulationHyper
from gyoji.learn.learner import Tensors
from gyoji.policies.model import OnnxPolicy

MAX_REPLAY_BYTES = 2 << 30


@dataclass(frozen=True)
class Trajectory:
    """An episode of T decisions. Several agents may occupy one slot in succession.

    Attributes:
        observation: Shape (T + 1, slots, features). The last row follows the last decision.
        action_mask: Shape (T + 1, slots, choices). A row in which the task allows no choice is
            all true, so that the model has no preference there.
        active: Whether each slot has an agent, with shape (T + 1, slots).
        action: Shape (T, slots, ...), as sampled: not yet clipped to the space or overridden.
        reward: Shape (T, slots).
        terminated: Whether the episode ended in a terminal state, rather than by truncation.
    """

    observation: Array
    action_mask: Array
    active: Array
    action: Array
    reward: Array
    terminated: bool

    @property
    def acted(self) -> Array:
        """Whether each slot had an agent at each decision, with shape (T, slots).

        Only the true entries are training samples.
        """
        return self.active[:-1]

    @cached_property
    def non_terminal(self) -> Array:
        """Whether the agent's return continues after each decision, with shape (T, slots).

        Truncation of the episode does not end the return.
        """
        non_terminal = self.active[1:] & self.acted
        non_terminal[-1] &= not self.terminated
        return non_terminal

    def select_samples(self, values: Array) -> Array:
        """Return the entries of `values` at which `acted` is true, ordered by slot and then time.

        `values` has shape (T, slots, ...), and the result has shape (samples, ...).
        """
        samples: Array = values.swapaxes(0, 1)[self.acted.T]
        return samples

    def compute_discounted_sums(self, values: Array, discount: float) -> Array:
        """Return each agent's sum of current and future `values`, discounted by `discount`.

        `values` and the result have shape (T, slots).
        """
        sums = np.array(values, np.float64)
        discounts = discount * self.non_terminal
        for step in range(len(sums) - 2, -1, -1):
            sums[step] += discounts[step] * sums[step + 1]
        return sums

    def compute_advantages(
        self, rewards: Array, values: Array, gamma: float, gae_lambda: float
    ) -> Array:
        """Return the generalized advantage estimates, with shape (T, slots).

        Args:
            rewards: Shape (T, slots).
            values: The critic's state values, with shape (T + 1, slots).
            gamma: The discount factor.
            gae_lambda: The decay of the eligibility trace.
        """
        td_errors = rewards + gamma * self.non_terminal * values[1:] - values[:-1]
        return self.compute_discounted_sums(td_errors, gamma * gae_lambda)

    def to_transitions(self) -> Tensors:
        """Return each decision with its successor state, as arrays of shape (T, slots, ...)."""
        return {
            "observation": self.observation[:-1],
            "action_mask": self.action_mask[:-1],
            "action": self.action,
            "reward": self.reward,
            "non_terminal": self.non_terminal,
            "next_observation": self.observation[1:],
            "next_action_mask": self.action_mask[1:],
        }


class TrajectoryCollector(OnnxPolicy, RolloutCallback):
    """An ONNX policy that records its episode. Pass it as a rollout's policy and its callback."""

    def __init__(self, card: Card, onnx: bytes) -> None:
        """Wrap the model file `onnx`, which `card` describes."""
        super().__init__(card, onnx)
        self._records = bytearray()
        self._actions: list[Array] = []
        # The episode's first step replaces both.
        self._rng = np.random.default_rng(0)
        self._record_dtype = np.dtype(np.void)

    def act(self, query: Query) -> Decision:
        """Record and return the action for `query`, sampled if the model has a distribution."""
        decision = self.sample_action(query, self._rng) if self.can_sample else super().act(query)
        self._actions.append(decision.action)
        return Decision(self.clip_action(decision.action), decision.state)

    def on_step(self, task: Task, step: Step) -> None:
        """Record `step`, the latest result of `task`."""
        if not self._records:
            # The task's generator uses the bare seed, and this stream must be independent of it.
            self._rng = np.random.default_rng((step.seed, 1))
            self._record_dtype = step.record.dtype
        self._records += step.record.tobytes()

    def get_result(self, task: Task) -> Trajectory:
        """Return the recorded episode of `task`."""
        records = np.frombuffer(self._records, self._record_dtype)
        mask = records["action_mask"]
        return Trajectory(
            observation=records["observation"].copy(),
            action_mask=mask | ~mask.any(axis=-1, keepdims=True),
            active=records["active"].copy(),
            action=np.array(self._actions),
            reward=records["reward"][1:].astype(np.float32),
            terminated=bool(records["terminated"][-1]),
        )


def collect(context: TrainingContext, card: Card, onnx: bytes, episodes: int) -> list[Trajectory]:
    """Run the next training episodes with a model, and return their trajectories.

    Args:
        context: Allocates the seeds, and counts the episodes.
        card: Describes the model.
        onnx: The model file. Its actions are sampled if it outputs a distribution.
        episodes: The number of episodes.
    """
    collector = TrajectoryCollector(card, onnx)
    specs = context.allocate_episodes(episodes)
    rollouts = [context.build_rollout(spec, collector, collector) for spec in specs]
    return [result.callback_result for result in context.run_rollouts(rollouts)]


def concatenate_observations(trajectories: Sequence[Trajectory]) -> Array:
    """Concatenate the observations in `trajectories` on which an agent acted.

    The result has shape (samples, features).
    """
    return np.concatenate([t.select_samples(t.observation[:-1]) for t in trajectories])


def evaluate_population(
    context: TrainingContext, hyper: PopulationHyper, models: Iterable[bytes]
) -> Array:
    """Return the mean fitness of each model, with shape (models,).

    All models run on the same seeds (common random numbers), which reduces ranking noise.

    Args:
        context: Allocates the seeds, and counts the episodes.
        hyper: Sets the number of episodes for each model, and the measure of fitness.
        models: ONNX files, which are consumed one chunk at a time.
    """
    specs = context.allocate_episodes(hyper.episodes)
    policies = (OnnxPolicy(context.card, onnx) for onnx in models)
    rollouts = (context.build_rollout(spec, policy) for policy in policies for spec in specs)
    values = [
        context.scenario.compute_score(result.metrics)
        if hyper.fitness == "score"
        else result.total_reward
        for result in context.stream_results(rollouts)
    ]
    means: Array = np.reshape(values, (-1, len(specs))).mean(axis=1)
    return means


class ReplayBuffer:
    """A ring buffer of named arrays, limited by `buffer_size` and by `MAX_REPLAY_BYTES`."""

    def __init__(self, hyper: OffPolicyHyper) -> None:
        """Take the capacity, the batch size and the update schedule from `hyper`."""
        self._hyper = hyper
        self._columns: Tensors = {}
        self._capacity = hyper.buffer_size
        self._added_count = 0

    @property
    def is_ready(self) -> bool:
        """Whether `learning_starts` rows have been added."""
        return self._added_count >= self._hyper.learning_starts

    def add_rows(self, rows: Mapping[str, Array]) -> None:
        """Append `rows`, overwriting the oldest rows if the buffer is full.

        `rows` maps each column name to an array of shape (row_count, ...).
        """
        if not self._columns:
            self._allocate_columns(rows)
        count = min(self._capacity, *map(len, rows.values()))
        indices = (self._added_count + np.arange(count)) % self._capacity
        for name, array in rows.items():
            self._columns[name][indices] = array[len(array) - count :]
        self._added_count += count

    def sample_batch(self, rng: np.random.Generator) -> Tensors:
        """Return `batch_size` rows, sampled by `rng` uniformly with replacement.

        Each array has shape (batch_size, ...).
        """
        indices = rng.integers(min(self._added_count, self._capacity), size=self._hyper.batch_size)
        return {name: column[indices] for name, column in self._columns.items()}

    def count_updates(self, trajectories: Sequence[Trajectory]) -> int:
        """Return the number of gradient steps for the new `trajectories`; 0 until `is_ready`."""
        decisions = sum(len(trajectory.reward) for trajectory in trajectories)
        return math.ceil(decisions * self._hyper.updates_per_decision) if self.is_ready else 0

    def _allocate_columns(self, rows: Mapping[str, Array]) -> None:
        row_bytes = sum(array.itemsize * math.prod(array.shape[1:]) for array in rows.values())
        self._capacity = min(self._capacity, max(1, MAX_REPLAY_BYTES // row_bytes))
        for name, array in rows.items():
            self._columns[name] = np.empty((self._capacity, *array.shape[1:]), array.dtype)
