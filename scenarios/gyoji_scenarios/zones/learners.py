"""The routing learners. Each round simulates a batch of the zone model in the learner's process."""

import copy
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from gyoji.core.arrays import Array
from gyoji.core.errors import InvalidInputError
from gyoji.core.params import Params
from gyoji.core.task import Workspace
from gyoji.learn import torch_utils
from gyoji.learn.context import TrainingContext
from gyoji.learn.learner import Learner, Tensors
from gyoji_scenarios.zones.hyper import DcrlHyper, HybridQHyper, RoutingHyper
from gyoji_scenarios.zones.maps import build_sampler
from gyoji_scenarios.zones.model import BatchStep, DecisionBatch, EpisodeBatch
from gyoji_scenarios.zones.networks import ActorCritic, QNetwork, gather_choices
from gyoji_scenarios.zones.params import CHOICE_COLUMNS, CHOICE_COUNT, FEATURE_NAMES, ZonesParams

REWARD_SCALE = 50.0
"""Rewards are divided by this, so that values are of order 1."""

type Trajectory = Sequence[tuple[DecisionBatch, Array, BatchStep]]
"""The decisions, the actions and the result of each step of an `EpisodeBatch`."""


@dataclass(frozen=True, kw_only=True)
class Transitions:
    """A trajectory as semi-Markov transitions: one row per decision, in chronological order.

    An attribute has shape (rows,) unless another is given.

    Attributes:
        observation: The agent's observation, without the trailing choices that are masked in every
            row, with shape (rows, features).
        mask: The action mask, without those choices, with shape (rows, choices).
        action: The [choice, pace] of each decision, with shape (rows, 2).
        successes: The sampled delay in steps, out of `trials`.
        trials: The maximum delay in steps.
        reward: The agent's discounted reward until its next decision, shaped and scaled.
        discount: The discount on the value of the next decision; 0 at the goal.
        next_row: The row of the agent's next decision, or the row itself if there is none.
        step: The step of the decision.
        episode: The index of the agent's episode.
    """

    observation: Tensor
    mask: Tensor
    action: Tensor
    successes: Tensor
    trials: Tensor
    reward: Tensor
    discount: Tensor
    next_row: Tensor
    step: Array
    episode: Array


class RoutingLearner[H: RoutingHyper, N: nn.Module](Learner[H]):
    """The training round that the routing algorithms share. `network` maps to greedy actions.

    Args:
        context: The run. Its variants must be `ZonesParams` for the zone model, without history.
        hyper: The algorithm's hyper-parameters.

    Raises:
        InvalidInputError: If a variant is not supported.
    """

    network_class: Callable[[int], N]

    def __init__(self, context: TrainingContext, hyper: H) -> None:
        super().__init__(context, hyper)
        variants = [_check_variant(params) for params in context.variants]
        with tempfile.TemporaryDirectory() as directory:
            workspace = Workspace(Path(directory), scenarios=context.scenarios)
            self._samplers = [build_sampler(params, workspace) for params in variants]
        torch_utils.seed_torch(context)
        self.network = network = self.network_class(hyper.hidden)
        self._optimizer = torch.optim.Adam(network.parameters(), hyper.learning_rate, fused=True)
        self._remaining_fraction = 1.0
        inputs = {
            "observation": torch.zeros(2, len(FEATURE_NAMES)),
            "action_mask": torch.ones(2, CHOICE_COUNT, dtype=torch.bool),
        }
        axes = dict.fromkeys([*inputs, "action"], ("agents",))
        self._exporter = torch_utils.ModuleExporter(network, inputs, ["action"], axes)

    def train_round(self, progress: float) -> None:
        """Simulate one batch and update the network. `progress` is the budget's used fraction."""
        context, counters, hyper = self.context, self.context.counters, self.hyper
        torch_utils.seed_torch(context)
        self._remaining_fraction = max(0.0, 1 - progress)
        for group in self._optimizer.param_groups:
            group["lr"] = hyper.learning_rate * self._remaining_fraction
        first_index = counters.trials
        seeds = [spec.seed for spec in context.allocate_episodes(hyper.episodes)]
        batch = EpisodeBatch(self._samplers, seeds, first_index)
        trajectory = collect_trajectory(batch, self._sample_actions, hyper.patience)
        self._update_network(build_transitions(batch, trajectory, hyper), batch)
        step_count = sum(result.episode_count for *_, result in trajectory)
        counters.episodes += len(seeds)
        counters.decisions += step_count
        counters.simulated_steps += step_count
        context.on_progress()

    def export_model(self) -> bytes:
        """Return the greedy policy as an ONNX file."""
        return self._exporter.export_model()

    def get_weights(self) -> Tensors:
        """Return a copy of the network's parameters."""
        return torch_utils.get_module_tensors(self.network)

    def load_weights(self, weights: Tensors) -> None:
        """Copy `weights`, a result of `get_weights`, into the network."""
        torch_utils.load_module_tensors(self.network, weights)

    def get_state(self) -> Tensors:
        """Return the optimizer's moments and step counts."""
        return torch_utils.get_optimizer_state({"network": self._optimizer})

    def load_state(self, state: Tensors) -> None:
        """Copy `state`, a result of `get_state`, into the optimizer."""
        torch_utils.load_optimizer_state({"network": self._optimizer}, state)

    def _apply_gradients(self, loss: Tensor) -> None:
        self._optimizer.zero_grad()
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(self.network.parameters(), 1.0, foreach=True)
        self._optimizer.step()

    @abstractmethod
    def _sample_actions(self, observation: Tensor, mask: Tensor) -> Tensor:
        """Sample an exploratory [choice, pace] for each row, with shape (rows, 2).

        Args:
            observation: The observations, with shape (rows, features).
            mask: The allowed choices, with shape (rows, choices).
        """

    @abstractmethod
    def _update_network(self, data: Transitions, batch: EpisodeBatch) -> None:
        """Learn from `data`, the transitions of `batch` under `_sample_actions`."""


class _ActorCriticLearner[H: RoutingHyper](RoutingLearner[H, ActorCritic]):
    network_class = ActorCritic

    def _sample_actions(self, observation: Tensor, mask: Tensor) -> Tensor:
        return self.network.sample_actions(observation, mask)


class DcrlLearner(_ActorCriticLearner[DcrlHyper]):
    """DCRL: the concave-convex procedure on the expected return (Ling, Gupta and Kumar, 2020).

    Each update freezes Q, the agent's own shaped return, and takes several ascent steps on

        Σ Q [log π(choice) + k log ν + (n − k) log(1 − ν)],

    where ν is the pace and k of n is the binomial delay. The sum is concave in π and ν only for a
    positive Q, so Q is an advantage A plus the constant `offset`, which does not change the ranking
    of policies. The constant's term is replaced by its exact expectation under the frozen policy,
    so only A has sampling noise.
    """

    def _update_network(self, data: Transitions, batch: EpisodeBatch) -> None:
        hyper, network, choices = self.hyper, self.network, data.action[:, 0].long()
        with torch.no_grad():
            old_log_probs, _, old_values = network.compute_heads(data.observation, data.mask)
        advantages = compute_advantages(data, old_values, hyper.trace)
        value_targets = old_values + advantages
        advantages = _standardize_values(advantages)

        # With Q frozen, the objective is a log likelihood with these weights and weighted counts.
        choice_weights = hyper.offset * old_log_probs.exp()
        choice_weights[torch.arange(len(advantages)), choices] += advantages
        successes = advantages * data.successes + hyper.offset * data.trials * data.action[:, 1]
        trials = (advantages + hyper.offset) * data.trials

        for rows in torch.randint(len(advantages), (hyper.inner_steps, hyper.minibatch)):
            inputs = data.observation[rows], data.mask[rows]
            log_probs, logits, values = network.compute_heads(*inputs)
            pace_logits = gather_choices(logits, choices[rows])
            objective = (choice_weights[rows] * log_probs).sum(1)
            objective += _compute_pace_log_likelihood(pace_logits, successes[rows], trials[rows])
            entropy = -(log_probs.exp() * log_probs).sum(1)
            objective += hyper.entropy * self._remaining_fraction * entropy
            value_loss = 0.5 * (values - value_targets[rows]).square()
            self._apply_gradients((value_loss - objective).mean())


class TeamGradientLearner(_ActorCriticLearner[RoutingHyper]):
    """REINFORCE with a learned baseline on the team's shaped return, one step per batch."""

    def _update_network(self, data: Transitions, batch: EpisodeBatch) -> None:
        team_rewards = np.zeros((batch.traffic.step_count, len(batch.traffic.instances)))
        np.add.at(team_rewards, (data.step, data.episode), data.reward.numpy())
        team_returns = _compute_returns(team_rewards, self.hyper.gamma)[data.step, data.episode]

        log_probs, logits, values = self.network.compute_heads(data.observation, data.mask)
        # The baseline predicts the return per agent, so that one network suits any team size.
        team_sizes = _to_tensor(np.bincount(batch.traffic.episode)[data.episode])
        errors = _to_tensor(team_returns) / team_sizes - values
        advantages = _standardize_values(errors.detach() * team_sizes)
        choices = data.action[:, 0].long()
        log_likelihood = gather_choices(log_probs, choices) + _compute_pace_log_likelihood(
            gather_choices(logits, choices), data.successes, data.trials
        )
        self._apply_gradients((0.5 * errors.square() - advantages * log_likelihood).mean())


class HybridQLearner(RoutingLearner[HybridQHyper, QNetwork]):
    """Double Q-learning for mixed actions, with a replay buffer, on each agent's shaped reward."""

    network_class = QNetwork

    def __init__(self, context: TrainingContext, hyper: HybridQHyper) -> None:
        super().__init__(context, hyper)
        self._target_network = copy.deepcopy(self.network).requires_grad_(False)
        self._replay_buffer: list[Transitions] = []

    def load_weights(self, weights: Tensors) -> None:
        """Copy `weights`, a result of `get_weights`, into the network and the target network."""
        super().load_weights(weights)
        torch_utils.load_module_tensors(self._target_network, weights)

    def _sample_actions(self, observation: Tensor, mask: Tensor) -> Tensor:
        epsilon = self.hyper.exploration * self._remaining_fraction
        return self.network.sample_actions(observation, mask, epsilon)

    def _update_network(self, data: Transitions, batch: EpisodeBatch) -> None:
        hyper, buffer = self.hyper, self._replay_buffer
        buffer.append(data)
        del buffer[: -hyper.replay]
        for index in torch.randint(len(buffer), (hyper.inner_steps,)).tolist():
            rows = torch.randint(len(buffer[index].action), (hyper.minibatch,))
            self._train_on_minibatch(buffer[index], rows)

    def _train_on_minibatch(self, data: Transitions, rows: Tensor) -> None:
        network, target_network = self.network, self._target_network
        with torch.no_grad():
            next_rows = data.next_row[rows]
            next_inputs = data.observation[next_rows], data.mask[next_rows]
            next_values = target_network.compute_values(*next_inputs, network(*next_inputs))
            targets = data.reward[rows] + data.discount[rows] * next_values
        values = network.compute_values(data.observation[rows], data.mask[rows], data.action[rows])
        self._apply_gradients(0.5 * (values - targets).square().mean())
        for target, online in zip(target_network.parameters(), network.parameters(), strict=True):
            target.lerp_(online.detach(), self.hyper.target_rate)


def collect_trajectory(
    batch: EpisodeBatch, policy: Callable[[Tensor, Tensor], Tensor], step_limit_factor: float
) -> Trajectory:
    """Run a batch of episodes until they end or reach a step limit.

    Args:
        batch: The episodes, before their first step.
        policy: Maps observations (rows, features) and masks (rows, choices) to [choice, pace]
            actions with shape (rows, 2).
        step_limit_factor: The step limit, as a multiple of the longest start-to-goal distance.
    """
    trajectory = []
    while not batch.ended:
        decisions = batch.observe_deciding_agents()
        with torch.inference_mode():
            action = policy(*_trim_choices(decisions.observation, decisions.action_mask)).numpy()
        trajectory.append((decisions, action, batch.step(action)))
        if len(trajectory) >= step_limit_factor * trajectory[0][0].distance.max():
            break
    return trajectory


def build_transitions(
    batch: EpisodeBatch, trajectory: Trajectory, hyper: RoutingHyper
) -> Transitions:
    """Return one transition per decision, with the agent's rewards until its next decision.

    Args:
        batch: The episodes, after their last step.
        trajectory: The steps of `batch`.
        hyper: Provides `gamma`, and `shaping`, the weight of the distance in the potential.
    """
    decisions, actions, results = zip(*trajectory, strict=True)
    agent = np.concatenate([item.agents for item in decisions])
    step = np.arange(len(decisions)).repeat([len(item.agents) for item in decisions])
    next_row, order = np.arange(len(agent)), np.argsort(agent, kind="stable")
    has_next = agent[order[:-1]] == agent[order[1:]]
    next_row[order[:-1][has_next]] = order[1:][has_next]

    is_last = next_row == np.arange(len(agent))
    end_step = np.where(is_last, len(decisions), step[next_row])
    decay = hyper.gamma ** (end_step - step)
    returns = _compute_returns(np.array([result.reward for result in results]), hyper.gamma)
    # An agent that ran out of time bootstraps from the value of its own last decision.
    discount = np.where(is_last, hyper.gamma * ~batch.traffic.arrived[agent], decay)
    potential = -hyper.shaping * np.concatenate([item.distance for item in decisions])
    reward = returns[step, agent] - decay * returns[end_step, agent]
    reward += discount * potential[next_row] - potential

    observation, mask = _trim_choices(
        np.concatenate([item.observation for item in decisions]),
        np.concatenate([item.action_mask for item in decisions]),
    )
    return Transitions(
        observation=observation.contiguous(),
        mask=mask.contiguous(),
        action=torch.from_numpy(np.concatenate(actions)),
        successes=_to_tensor(np.concatenate([result.successes for result in results])),
        trials=_to_tensor(np.concatenate([result.trials for result in results])),
        reward=_to_tensor(reward / REWARD_SCALE),
        discount=_to_tensor(discount),
        next_row=torch.from_numpy(next_row),
        step=step,
        episode=batch.traffic.episode[agent],
    )


def compute_advantages(data: Transitions, values: Tensor, gae_lambda: float) -> Tensor:
    """Return each decision's λ-return minus its value estimate, with shape (rows,).

    Args:
        data: The transitions.
        values: The value estimates, with shape (rows,).
        gae_lambda: The λ of the return, applied per decision.
    """
    advantages = (data.reward + data.discount * values[data.next_row] - values).numpy()
    next_row = data.next_row.numpy()
    decay = gae_lambda * data.discount.numpy() * (next_row != np.arange(len(next_row)))
    step_starts = np.flatnonzero(np.diff(data.step)) + 1
    for rows in reversed(np.split(np.arange(len(advantages)), step_starts)):
        advantages[rows] += decay[rows] * advantages[next_row[rows]]
    return _to_tensor(advantages)


def _check_variant(params: Params) -> ZonesParams:
    if not isinstance(params, ZonesParams):
        raise InvalidInputError("algo: the routing algorithms require the parameters of 'zones'")
    if params.simulator != "model":
        raise InvalidInputError("simulator: must be 'model' to train; the policy then runs in SUMO")
    if params.history != 1:
        raise InvalidInputError("history: must be 1 for the routing learners")
    return params


def _compute_returns(rewards: Array, gamma: float) -> Array:
    """Return the sum of `rewards` from each step on, discounted by `gamma`.

    `rewards` has shape (steps, ...). The result has shape (steps + 1, ...), and its last row is 0.
    """
    returns = np.zeros((len(rewards) + 1, *rewards.shape[1:]))
    for step in reversed(range(len(rewards))):
        returns[step] = rewards[step] + gamma * returns[step + 1]
    return returns


def _compute_pace_log_likelihood(logits: Tensor, successes: Tensor, trials: Tensor) -> Tensor:
    """Return the binomial log likelihood k log ν + (n − k) log(1 − ν).

    Here k is `successes`, n is `trials` and ν is sigmoid(`logits`). The arguments and the result
    have shape (rows,).
    """
    return successes * logits - trials * nn.functional.softplus(logits)


def _standardize_values(values: Tensor) -> Tensor:
    return (values - values.mean()) / (values.std(correction=0) + 1e-8)


def _to_tensor(values: Array) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float32)


def _trim_choices(observation: Array, mask: Array) -> tuple[Tensor, Tensor]:
    """Return `observation` and `mask` without the trailing choices that no row allows.

    The inputs have the shapes (rows, len(FEATURE_NAMES)) and (rows, CHOICE_COUNT). The results have
    the same rows, and only the columns up to the last allowed choice.
    """
    last = int(np.flatnonzero(mask.any(axis=0)).max(initial=0))
    width = CHOICE_COLUMNS[last, -1] + 1
    return torch.from_numpy(observation[:, :width]), torch.from_numpy(mask[:, : last + 1])
