"""Measuring the reward of alternative phases on forks of the simulation. Runs in the workers."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gyoji.core.arrays import Array
from gyoji.core.card import Card
from gyoji.core.step import Step
from gyoji.core.task import Task
from gyoji.learn.experience import Trajectory, TrajectoryCollector
from gyoji.workers.forking import run_in_fork

NO_ALTERNATIVE = -1
_FORK_INTERVAL = 3
"""The number of decisions between forks. Closer forks would be strongly correlated."""
_TEMPERATURE = 1.5
"""The temperature of the softmax from which the alternative phase is sampled."""
_MAX_MARGIN_RANGE = (3, 10)
"""An alternative is skipped if its score is below the best by more than a sample of this range."""


class Branch(NamedTuple):
    """The result of one fork.

    Attributes:
        step: The index of the decision at which it diverges.
        alternative: The phase that each agent chose there, or `NO_ALTERNATIVE`; shape (agents,).
        reward: Shape (decisions, agents).
    """

    step: int
    alternative: Array
    reward: Array


class LookaheadCollector(TrajectoryCollector):
    """A greedy policy that records its episode and evaluates alternative actions on forks.

    A fork takes the alternative action once, and then follows the policy.
    """

    can_sample = False

    def __init__(
        self, card: Card, onnx: bytes, reward_weights: Mapping[str, float], depth: int
    ) -> None:
        """Wrap a model that outputs `logits`.

        Args:
            card: Describes the model.
            onnx: The model file.
            reward_weights: The weight of each reward term.
            depth: The number of decisions in a fork; 0 disables forks.
        """
        super().__init__(card, onnx)
        self._reward_weights, self._depth = reward_weights, depth
        self._branches: list[Branch] = []

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.card, self.onnx, self._reward_weights, self._depth)

    def on_step(self, task: Task, step: Step) -> None:
        """Record `step`, and if a fork is due, simulate alternative phases on a fork of `task`.

        The alternatives of all agents share one fork.
        """
        super().on_step(task, step)
        if not self._depth or step.step % _FORK_INTERVAL or step.ended:
            return
        scores = self._compute_scores(task, step.observation, step.action_mask)
        agents, best = np.arange(len(scores)), scores.argmax(axis=1)
        perturbed = scores / _TEMPERATURE + self._rng.gumbel(size=scores.shape)
        perturbed[agents, best] = -np.inf
        alternative = perturbed.argmax(axis=1)
        margin = scores[agents, best] - scores[agents, alternative]
        max_margin = self._rng.uniform(*_MAX_MARGIN_RANGE, len(scores))
        deviates = (alternative != best) & (margin < max_margin)
        if deviates.any():
            simulate = partial(self._simulate_branch, task, np.where(deviates, alternative, best))
            if (reward := run_in_fork(simulate)) is not None:
                alternative = np.where(deviates, alternative, NO_ALTERNATIVE)
                self._branches.append(Branch(step.step, alternative, reward))

    def get_result(self, task: Task) -> tuple[Trajectory, list[Branch]]:  # type: ignore[override]
        """Return the recorded trajectory of `task`, and the result of each fork."""
        return super().get_result(task), self._branches

    def _compute_scores(self, task: Task, observation: ArrayLike, mask: ArrayLike | None) -> Array:
        inputs = {name: task.layout.structure[name] for name in self.card.structure}
        inputs["observation"] = np.asarray(observation, np.float32)
        inputs["action_mask"] = np.asarray(mask)
        scores: Array = self.session.run(["logits"], inputs)[0]
        return scores

    def _simulate_branch(self, task: Task, action: Array) -> Array | None:
        """Step `task` with `action`, of shape (agents,), and then with the greedy policy.

        Returns:
            The rewards, with shape (depth, agents), or None if the episode ends first.
        """
        rewards = np.zeros((self._depth, len(action)), np.float32)
        for reward in rewards:
            outcome = task.step(action)
            if outcome.terminated or outcome.truncated or outcome.reward_terms is None:
                return None
            for name, weight in self._reward_weights.items():
                reward += weight * np.asarray(outcome.reward_terms[name])
            action = self._compute_scores(task, outcome.observation, outcome.action_mask).argmax(1)
        return rewards
