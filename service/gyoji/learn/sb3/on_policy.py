"""The algorithms that learn only from the current round's episodes: PPO, A2C, TRPO and ARS."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from sb3_contrib import ARS, TRPO, MaskablePPO, RecurrentPPO
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3 import A2C, PPO
from torch import Tensor

from gyoji.core.arrays import Array
from gyoji.learn.context import TrainingContext
from gyoji.learn.experience import Trajectory, collect, evaluate_population
from gyoji.learn.hyper import ArsHyper, OnPolicyHyper, RecurrentPpoHyper
from gyoji.learn.learner import Tensors
from gyoji.learn.sb3.adapter import Sb3Learner


class ActorCriticLearner[H: OnPolicyHyper](Sb3Learner[H]):
    """The base of the on-policy actor-critic learners.

    It fills the rollout buffer once per round, as a single env in which each agent's samples are
    contiguous.
    """

    OPTIMIZER_KWARGS: ClassVar[Mapping[str, object]] = {"eps": 1e-5}
    STOCHASTIC = True

    def __init__(self, context: TrainingContext, hyper: H) -> None:
        super().__init__(context, hyper, hyper.action_scale)
        self.normalizer.override_scaling(hyper.input_centre, hyper.input_scale)
        if self.action_space.choice_count:
            self.model.policy.features_extractor.register_mask_hook(self.model.policy.action_net)

    def get_algorithm_kwargs(self) -> dict[str, Any]:
        """Return the keyword arguments of `ALGORITHM`, with a placeholder for `n_steps`.

        The placeholder only has to pass the library's checks, as the buffer is resized each round.
        """
        kwargs = super().get_algorithm_kwargs()
        return kwargs | {"n_steps": kwargs.get("batch_size", 2)}

    def train_round(self, progress: float) -> None:
        """Collect episodes, and update the policy on them.

        `progress` is the spent fraction of the budget, which sets the learning rate.
        """
        trajectories = collect(self.context, self.card, self.export_model(), self.hyper.episodes)
        # The update must normalize as the collection did, except for the initial policy, whose
        # outputs hardly depend on its inputs.
        is_first_round = self.normalizer.is_empty
        if is_first_round:
            self.normalizer.add_trajectories(trajectories, self.hyper.gamma)
        with torch.no_grad():
            parts = [self._build_columns(trajectory) for trajectory in trajectories]
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        if self._has_learning_signal(columns):
            self.prepare_update(progress)
            self._fill_buffer(columns)
            self.model.train()
        if not is_first_round:
            self.normalizer.add_trajectories(trajectories, self.hyper.gamma)

    def evaluate_actions(self, inputs: Tensor, actions: Tensor, starts: Array) -> Tensors:
        """Return the buffer columns that the policy computes, each of shape (T + 1, slots, ...).

        Args:
            inputs: An episode's encoded observations, with shape (T + 1, slots, inputs).
            actions: Its encoded actions, with shape (T + 1, slots, ...).
            starts: Where a new agent enters a slot, with shape (T + 1, slots).
        """
        values, log_probs, _ = self.model.policy.evaluate_actions(
            inputs.flatten(0, 1), actions.flatten(0, 1)
        )
        return {
            "values": values.numpy().reshape(starts.shape),
            "log_probs": log_probs.numpy().reshape(starts.shape),
        }

    def _build_columns(self, trajectory: Trajectory) -> Tensors:
        """Return the samples of `trajectory`, keyed by the rollout buffer's attribute names.

        Each array has shape (samples, ...).
        """
        gamma, gae_lambda = self.hyper.gamma, self.hyper.gae_lambda
        inputs = self.encode_observations(trajectory.observation, trajectory.action_mask)
        # Only the value of the last observation is used, so its action is a placeholder.
        actions = self.encode_actions(np.concatenate([trajectory.action, trajectory.action[-1:]]))
        starts = np.concatenate([np.ones_like(trajectory.active[:1]), ~trajectory.acted])
        columns = self.evaluate_actions(torch.from_numpy(inputs), torch.from_numpy(actions), starts)
        rewards = self.normalizer.normalize_rewards(
            trajectory.reward, trajectory.non_terminal, gamma
        )
        advantages = trajectory.compute_advantages(rewards, columns["values"], gamma, gae_lambda)
        columns |= {
            "observations": inputs,
            "action_masks": trajectory.action_mask,
            "actions": actions.reshape(*starts.shape, -1),
            "episode_starts": starts,
        }
        columns = {name: column[:-1] for name, column in columns.items()}
        columns |= {"advantages": advantages, "returns": advantages + columns["values"]}
        return {name: trajectory.select_samples(column) for name, column in columns.items()}

    def _has_learning_signal(self, columns: Tensors) -> bool:
        """Return whether the samples in `columns` allow a policy update.

        They do not if every action is forced or all advantages are equal, in which case the library
        would divide by 0.
        """
        has_choice = (
            not self.action_space.choice_count or (columns["action_masks"].sum(1) > 1).any()
        )
        return bool(has_choice and len(columns["advantages"]) > 1 and np.ptp(columns["advantages"]))

    def _fill_buffer(self, columns: Tensors) -> None:
        buffer, sample_count = self.model.rollout_buffer, len(columns["values"])
        # A last minibatch of one sample would have no standard deviation to normalize by.
        buffer.buffer_size = sample_count - (sample_count % self.model.n_steps == 1)
        for name, column in columns.items():
            rows = column[: buffer.buffer_size].astype(np.float32, copy=False)
            setattr(buffer, name, np.expand_dims(rows, -2 if "_states_" in name else 1))
        buffer.full, buffer.generator_ready = True, False


class PpoLearner(ActorCriticLearner[OnPolicyHyper]):
    """Proximal policy optimization."""

    ALGORITHM = PPO


class A2cLearner(ActorCriticLearner[OnPolicyHyper]):
    """Advantage actor-critic, with one gradient step for each round."""

    ALGORITHM = A2C


class TrpoLearner(ActorCriticLearner[OnPolicyHyper]):
    """Trust region policy optimization."""

    ALGORITHM = TRPO


class MaskablePpoLearner(ActorCriticLearner[OnPolicyHyper]):
    """PPO with sb3-contrib's own action masking."""

    ALGORITHM = MaskablePPO


class RecurrentPpoLearner(ActorCriticLearner[RecurrentPpoHyper]):
    """PPO with an LSTM, whose state is reset when a new agent enters a slot."""

    ALGORITHM = RecurrentPPO
    POLICY = "MlpLstmPolicy"

    def evaluate_actions(self, inputs: Tensor, actions: Tensor, starts: Array) -> Tensors:
        """Unroll the LSTM over an episode, and return the buffer columns that the policy computes.

        Args:
            inputs: The encoded observations, with shape (T + 1, slots, inputs).
            actions: The encoded actions, with shape (T + 1, slots, ...).
            starts: Where the LSTM state is reset, with shape (T + 1, slots).

        Returns:
            `values` and `log_probs`, with shape (T + 1, slots), and the LSTM states before each
            step, with shape (T + 1, slots, 1, `lstm_hidden_size`).
        """
        policy = self.model.policy
        zeros = torch.zeros(1, starts.shape[1], self.hyper.lstm_hidden_size)
        state, rows = RNNStates((zeros, zeros), (zeros, zeros)), []
        for step, start in enumerate(torch.from_numpy(starts).float()):
            previous = [part.transpose(0, 1) for part in (*state.pi, *state.vf)]
            _, values, _, state = policy(inputs[step], state, start, deterministic=True)
            rows.append((values[:, 0], policy.action_dist.log_prob(actions[step]), *previous))
        names = [f"{kind}_states_{net}" for net in ("pi", "vf") for kind in ("hidden", "cell")]
        columns = (torch.stack(column).numpy() for column in zip(*rows, strict=True))
        return dict(zip(("values", "log_probs", *names), columns, strict=True))


class ArsLearner(Sb3Learner[ArsHyper]):
    """Augmented random search.

    The input normalization is measured once, on episodes of the initial policy.
    """

    ALGORITHM = ARS
    USES_GRADIENTS = False

    def __init__(self, context: TrainingContext, hyper: ArsHyper) -> None:
        super().__init__(context, hyper)
        self.model.evaluate_candidates = self._evaluate_candidates

    def get_algorithm_kwargs(self) -> dict[str, Any]:
        """Return the keyword arguments of `ARS`, with `zero_policy` set and `n_top` ≤ `n_delta`."""
        return super().get_algorithm_kwargs() | {
            # With all weights at zero, perturbing one hidden layer would have no effect.
            "zero_policy": not self.hyper.hidden,
            "n_top": min(self.hyper.n_top or self.hyper.n_delta, self.hyper.n_delta),
        }

    def train_round(self, progress: float) -> None:
        """Evaluate random perturbations of the weights, and step along the best directions.

        `progress` is the spent fraction of the budget, which sets the learning rate.
        """
        if self.normalizer.is_empty:
            model = self.export_model()
            trajectories = collect(self.context, self.card, model, self.hyper.episodes)
            self.normalizer.add_trajectories(trajectories, gamma=0)
        self.prepare_update(progress)
        self.model._do_one_update(None, None)

    def load_weights(self, weights: Tensors) -> None:
        """Restore `weights`, also in the flat vector that the library perturbs."""
        super().load_weights(weights)
        self.model.weights = torch.from_numpy(self.model.policy.parameters_to_vector())

    def _evaluate_candidates(self, candidates: Tensor, *_: None) -> Tensor:
        models = []
        for candidate in candidates:
            self.model.policy.load_from_vector(candidate.numpy())
            models.append(self.export_model())
        return torch.from_numpy(evaluate_population(self.context, self.hyper, models)).float()
