"""The algorithms that learn from a replay buffer: DQN, SAC, DDPG and their variants."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from sb3_contrib import QRDQN, TQC, CrossQ
from stable_baselines3 import DDPG, DQN, SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from gyoji.learn.context import TrainingContext
from gyoji.learn.experience import ReplayBuffer, collect
from gyoji.learn.hyper import DdpgHyper, DqnHyper, OffPolicyHyper, SacHyper
from gyoji.learn.learner import Tensors
from gyoji.learn.sb3.adapter import Sb3Learner, select_kwargs

_UPDATES_PER_CALL = 4


class OffPolicyLearner[H: OffPolicyHyper](Sb3Learner[H]):
    """The base of the off-policy learners.

    It acts as the model's replay buffer, so that each batch is normalized with the latest
    statistics.
    """

    def __init__(self, context: TrainingContext, hyper: H) -> None:
        super().__init__(context, hyper)
        self.replay_buffer = ReplayBuffer(hyper)
        self.model.replay_buffer = self
        self._rng = context.create_rng()

    def get_algorithm_kwargs(self) -> dict[str, Any]:
        """Return the keyword arguments of `ALGORITHM`, with the off-policy overrides.

        They shrink the library's unused replay buffer, and update target networks at every step.
        """
        overrides = {"buffer_size": 1, "target_update_interval": 1}
        return super().get_algorithm_kwargs() | select_kwargs(self.ALGORITHM, overrides)

    def get_exploration(self, progress: float) -> float | None:
        """Return the value of `PolicyConverter.exploration` at the budget fraction `progress`.

        The result is None for a stochastic policy, which needs no added exploration.
        """
        return None

    def train_round(self, progress: float) -> None:
        """Collect episodes into the replay buffer, then update the networks.

        `progress` is the spent fraction of the budget, which sets the learning rate and ε.
        """
        model = self.export_model(self.get_exploration(progress))
        trajectories = collect(self.context, self.card, model, self.hyper.episodes)
        self.normalizer.add_trajectories(trajectories, self.hyper.gamma)
        for trajectory in trajectories:
            columns = trajectory.to_transitions().items()
            self.replay_buffer.add_rows({name: trajectory.select_samples(x) for name, x in columns})
        self.prepare_update(progress)
        self._rng = self.context.create_rng()
        update_count = self.replay_buffer.count_updates(trajectories)
        for remaining in range(update_count, 0, -_UPDATES_PER_CALL):
            self.update_networks(min(remaining, _UPDATES_PER_CALL))
            self.context.on_progress()

    def update_networks(self, step_count: int) -> None:
        """Take `step_count` gradient steps."""
        self.model.train(gradient_steps=step_count, batch_size=self.hyper.batch_size)

    def sample(self, batch_size: int, env: None) -> ReplayBufferSamples:
        """Return a normalized batch, whose tensors each have shape (`hyper.batch_size`, columns).

        The library calls this method, and its arguments `batch_size` and `env` are unused.
        """
        rows = self.replay_buffer.sample_batch(self._rng)
        actions, non_terminal = self.encode_actions(rows["action"]), rows["non_terminal"]
        rewards = self.normalizer.normalize_rewards(rows["reward"], non_terminal, self.hyper.gamma)
        columns = (
            self.encode_observations(rows["observation"], rows["action_mask"]),
            actions[:, None] if self.action_space.choice_count else actions.clip(-1, 1),
            self.encode_observations(rows["next_observation"], rows["next_action_mask"]),
            (~non_terminal).astype(np.float32)[:, None],
            rewards[:, None],
        )
        return ReplayBufferSamples(*map(torch.from_numpy, columns))


class DqnLearner(OffPolicyLearner[DqnHyper]):
    """Deep Q-learning."""

    ALGORITHM: ClassVar[type[BaseAlgorithm]] = DQN

    def __init__(self, context: TrainingContext, hyper: DqnHyper) -> None:
        super().__init__(context, hyper)
        for network in self.model.policy.children():
            extractor, layers = network.children()
            extractor.register_mask_hook(layers)

    def get_exploration(self, progress: float) -> float:
        """Return ε at the budget fraction `progress`."""
        return self.hyper.compute_epsilon(progress)

    def update_networks(self, step_count: int) -> None:
        """Take `step_count` gradient steps, and as many updates of the target network."""
        super().update_networks(step_count)
        for _ in range(step_count):
            self.model._on_step()


class QrDqnLearner(DqnLearner):
    """Quantile regression DQN."""

    ALGORITHM = QRDQN


class SacLearner(OffPolicyLearner[SacHyper]):
    """Soft actor-critic."""

    ALGORITHM: ClassVar[type[BaseAlgorithm]] = SAC
    STOCHASTIC = True

    def __init__(self, context: TrainingContext, hyper: SacHyper) -> None:
        super().__init__(context, hyper)
        if self.model.ent_coef_optimizer:
            self.optimizers["entropy"] = self.model.ent_coef_optimizer

    def get_algorithm_kwargs(self) -> dict[str, Any]:
        """Return the keyword arguments of `ALGORITHM`.

        If `ent_coef` is `auto`, it is passed in the library's notation `auto_<initial_ent_coef>`.
        """
        kwargs = super().get_algorithm_kwargs()
        if self.hyper.ent_coef == "auto":
            kwargs["ent_coef"] = f"auto_{self.hyper.initial_ent_coef}"
        return kwargs

    def get_state(self) -> Tensors:
        """Return the optimizers' state, and the entropy coefficient if it is learned."""
        if not self.model.ent_coef_optimizer:
            return super().get_state()
        return super().get_state() | {"log_ent_coef": self.model.log_ent_coef.detach().numpy()}

    def load_state(self, state: Tensors) -> None:
        """Restore the optimizers and a learned entropy coefficient from `state`."""
        super().load_state(state)
        if self.model.ent_coef_optimizer:
            self.model.log_ent_coef.data.copy_(torch.tensor(state["log_ent_coef"]))


class TqcLearner(SacLearner):
    """SAC with truncated quantile critics."""

    ALGORITHM = TQC


class CrossQLearner(SacLearner):
    """SAC with batch renormalization in place of target networks."""

    ALGORITHM = CrossQ
    OPTIMIZER_KWARGS: ClassVar[Mapping[str, object]] = {"betas": (0.5, 0.999)}
    """The library's default for CrossQ, which it applies only without `optimizer_kwargs`."""


class DdpgLearner(OffPolicyLearner[DdpgHyper]):
    """Deep deterministic policy gradient."""

    ALGORITHM: ClassVar[type[BaseAlgorithm]] = DDPG

    def get_exploration(self, progress: float) -> float:
        """Return the standard deviation of the exploration noise, in half action ranges.

        It is 1 until learning starts, and then `hyper.noise`. `progress` is unused.
        """
        return self.hyper.noise if self.replay_buffer.is_ready else 1.0


class Td3Learner(DdpgLearner):
    """DDPG with twin critics and delayed actor updates."""

    ALGORITHM = TD3
