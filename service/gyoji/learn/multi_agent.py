"""IQL and MADDPG, the algorithms that give each agent its own network."""

import copy
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gyoji.core.arrays import Array
from gyoji.core.card import Card
from gyoji.core.spaces import get_continuous_space
from gyoji.learn.context import TrainingContext
from gyoji.learn.experience import ReplayBuffer, collect
from gyoji.learn.graph import MASKED_SCORE, Graph
from gyoji.learn.hyper import EpsilonGreedyHyper, MaddpgHyper, OffPolicyHyper
from gyoji.learn.torch_utils import NetworkLearner, seed_torch

type Batch = dict[str, Tensor]
"""Normalized transitions with `acted` and `next_active`, each of shape (agents, samples, ...)."""


class PerAgentMlp(nn.Module):
    """One multilayer perceptron for each agent, all evaluated by batched matrix products."""

    def __init__(self, agent_count: int, widths: Sequence[int], activation: str) -> None:
        """Create `agent_count` networks with random weights.

        Args:
            agent_count: The number of networks.
            widths: The width of each layer, from the inputs to the outputs.
            activation: The name of the torch function to apply between layers.
        """
        super().__init__()
        self._activation = activation
        self.weights = nn.ParameterList(
            torch.empty(agent_count, fan_in, fan_out).uniform_(-(fan_in**-0.5), fan_in**-0.5)
            for fan_in, fan_out in pairwise(widths)
        )
        self.biases = nn.ParameterList(torch.zeros(agent_count, 1, n) for n in widths[1:])

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` of shape (agents, samples, inputs) to (agents, samples, outputs)."""
        activation = getattr(torch, self._activation)
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, activation(x) if depth else x, weight)
        return x

    def add_to_graph(self, graph: Graph, x: str) -> str:
        """Add the networks to `graph`, and return their output tensor of shape (rows, outputs).

        The input tensor `x` has shape (rows, inputs). Its row i belongs to agent i modulo the agent
        count, so the row count must be a multiple of the agent count.
        """
        agent_count, feature_count, _ = self.weights[0].shape
        x = graph.add_node("Reshape", x, [-1, agent_count, 1, feature_count])
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = graph.add_node(self._activation.capitalize(), x) if depth else x
            x = graph.add_node("Add", graph.add_node("MatMul", x, weight.detach()), bias.detach())
        return graph.add_node("Reshape", x, [-1, self.weights[-1].shape[-1]])


class MultiAgentLearner[H: OffPolicyHyper](NetworkLearner[H]):
    """The networks, replay buffer and training round shared by IQL and MADDPG.

    A subclass defines the losses.
    """

    def __init__(
        self, context: TrainingContext, hyper: H, sizes: Mapping[str, tuple[int, int]]
    ) -> None:
        """Create the online and target networks.

        Args:
            context: The training run.
            hyper: Its hyper-parameters.
            sizes: The input and output width of each network, by name. `policy` is exported.
        """
        super().__init__(context, hyper)
        self.agent_count = len(context.layout.agents)
        self.action_space = context.layout.action_space
        self.progress = 0.0
        self._replay_buffer = ReplayBuffer(hyper)
        self.online = {
            name: PerAgentMlp(self.agent_count, (inputs, *hyper.hidden, outputs), hyper.activation)
            for name, (inputs, outputs) in sizes.items()
        }
        self.target = copy.deepcopy(self.online)
        self.module = nn.ModuleDict({**self.online, "target": nn.ModuleDict(self.target)})
        self.optimizers = {
            name: torch.optim.Adam(network.parameters(), fused=True)
            for name, network in self.online.items()
        }

    @property
    def card(self) -> Card:
        """The base card, restricted to scenarios with the same agents."""
        return self.context.card.model_copy(update={"agents": list(self.context.layout.agents)})

    @abstractmethod
    def update_networks(self, batch: Batch) -> None:
        """Compute the losses on `batch`, and pass them to `apply_gradients`.

        Each tensor of `batch` has shape (agents, samples, ...).
        """

    @abstractmethod
    def add_outputs(self, graph: Graph, outputs: str, explore: bool) -> None:
        """Declare the action output of `graph` and, if `explore`, the exploration distribution.

        `outputs` is the policy network's output tensor, with shape (agents, outputs).
        """

    def train_round(self, progress: float) -> None:
        """Collect episodes into the replay buffer, then update the networks.

        `progress` is the spent fraction of the budget, which sets the learning rate and ε.
        """
        self.progress, gamma = progress, self.hyper.gamma
        model = self.export_model(explore=True)
        trajectories = collect(self.context, self.card, model, self.hyper.episodes)
        self.normalizer.add_trajectories(trajectories, gamma)
        for trajectory in trajectories:
            steps = trajectory.to_transitions()
            steps |= {"acted": trajectory.acted, "next_active": trajectory.active[1:]}
            has_agent = trajectory.acted.any(axis=1)
            self._replay_buffer.add_rows({name: rows[has_agent] for name, rows in steps.items()})
        seed_torch(self.context)
        rng = self.context.create_rng()
        for _ in range(self._replay_buffer.count_updates(trajectories)):
            batch = self._replay_buffer.sample_batch(rng)
            for name in ("observation", "next_observation"):
                batch[name] = self.normalizer.normalize_observations(batch[name])
            rewards, non_terminal = batch["reward"], batch["non_terminal"]
            batch["reward"] = self.normalizer.normalize_rewards(rewards, non_terminal, gamma)
            self.update_networks({k: torch.from_numpy(x).transpose(0, 1) for k, x in batch.items()})
            self.context.on_progress()

    def apply_gradients(
        self, name: str, losses: Tensor, acted: Tensor, rate_scale: float = 1.0
    ) -> None:
        """Take a gradient step on each agent's mean loss, then update the target network.

        Args:
            name: The network to update.
            losses: The loss of each sample, with shape (agents, samples).
            acted: Whether each sample contributes to the agent's loss, with the same shape.
            rate_scale: A factor on the learning rate.
        """
        optimizer, parameters = self.optimizers[name], list(self.online[name].parameters())
        loss = ((losses * acted).sum(dim=1) / acted.sum(dim=1).clamp(min=1)).sum()
        learning_rate = self.hyper.compute_learning_rate(self.progress)
        optimizer.param_groups[0]["lr"] = rate_scale * learning_rate
        optimizer.zero_grad()
        torch.autograd.backward(loss, inputs=parameters)
        optimizer.step()
        with torch.no_grad():
            for target, online in zip(self.target[name].parameters(), parameters, strict=True):
                target.lerp_(online, self.hyper.tau)

    def export_model(self, explore: bool = False) -> bytes:
        """Return the policies as one ONNX model, with the exploration distribution if `explore`."""
        graph = Graph()
        outputs = self.online["policy"].add_to_graph(graph, self.normalizer.add_to_graph(graph))
        self.add_outputs(graph, outputs, explore)
        return graph.serialize_model()


class IqlLearner(MultiAgentLearner[EpsilonGreedyHyper]):
    """Independent double Q-learning (Tan, 1993): other agents are part of the environment."""

    def __init__(self, context: TrainingContext, hyper: EpsilonGreedyHyper) -> None:
        layout = context.layout
        sizes = {"policy": (layout.observation_space.shape[0], layout.action_space.choice_count)}
        super().__init__(context, hyper, sizes)

    def update_networks(self, batch: Batch) -> None:
        """Minimize the Huber loss of the temporal-difference errors in `batch`.

        Each tensor of `batch` has shape (agents, samples, ...).
        """
        online, target = self.online["policy"], self.target["policy"]
        with torch.no_grad():
            next_observation = batch["next_observation"]
            scores = online(next_observation).masked_fill(~batch["next_action_mask"], MASKED_SCORE)
            next_q = _gather_choices(target(next_observation), scores.argmax(dim=-1))
            target_q = batch["reward"] + self.hyper.gamma * batch["non_terminal"] * next_q
        q_values = _gather_choices(online(batch["observation"]), batch["action"])
        losses = functional.smooth_l1_loss(q_values, target_q, reduction="none")
        self.apply_gradients("policy", losses, batch["acted"])

    def add_outputs(self, graph: Graph, outputs: str, explore: bool) -> None:
        """Declare the greedy action in `graph` and, if `explore`, the ε-greedy logits.

        `outputs` is the tensor of Q-values, with shape (agents, choices).
        """
        graph.add_action_output(outputs, self.action_space)
        if explore:
            epsilon = self.hyper.compute_epsilon(self.progress)
            graph.add_epsilon_greedy_output(outputs, self.action_space.choice_count, epsilon)


class MaddpgLearner(MultiAgentLearner[MaddpgHyper]):
    """MADDPG (Lowe et al., 2017): decentralized actors, each with a centralized critic.

    A critic's encoding of an action is a one-hot choice, followed by values from −1 to 1.
    """

    def __init__(self, context: TrainingContext, hyper: MaddpgHyper) -> None:
        layout, empty = context.layout, np.zeros(0, np.float32)
        values = get_continuous_space(layout.action_space)
        scaling: tuple[Array, Array] = values.center_and_half_range if values else (empty, empty)
        self._midpoint, self._half_range = scaling
        feature_count = layout.observation_space.shape[0]
        action_size = layout.action_space.choice_count + len(self._midpoint)
        joint_size = len(layout.agents) * (feature_count + action_size)
        sizes = {"policy": (feature_count, action_size), "critic": (joint_size, 1)}
        super().__init__(context, hyper, sizes)

    def update_networks(self, batch: Batch) -> None:
        """Update the critics, then the actors, on `batch`.

        Each tensor of `batch` has shape (agents, samples, ...).
        """
        observation, acted, critic = batch["observation"], batch["acted"], self.online["critic"]
        replayed = self._encode_actions(batch["action"], acted)
        with torch.no_grad():
            next_observation = batch["next_observation"]
            outputs = self.target["policy"](next_observation)
            actions = self._sample_actions(outputs, batch["next_action_mask"], batch["next_active"])
            next_q = self._evaluate_critic(self.target["critic"], next_observation, actions[None])
            target_q = batch["reward"] + self.hyper.gamma * batch["non_terminal"] * next_q
        q_values = self._evaluate_critic(critic, observation, replayed[None])
        losses = functional.smooth_l1_loss(q_values, target_q, reduction="none")
        self.apply_gradients("critic", losses, acted)

        outputs = self.online["policy"](observation)
        actions = self._sample_actions(outputs, batch["action_mask"], acted)
        # Each critic evaluates its own actor's new action with the others' replayed actions.
        is_own = torch.eye(self.agent_count, dtype=torch.bool)[:, :, None, None]
        joint_actions = torch.where(is_own, actions, replayed)
        q_values = self._evaluate_critic(critic, observation, joint_actions)
        losses = self.hyper.output_penalty * outputs.square().mean(dim=-1) - q_values
        self.apply_gradients("policy", losses, acted, self.hyper.actor_rate_share)

    def add_outputs(self, graph: Graph, outputs: str, explore: bool) -> None:
        """Declare the action output of `graph` and, if `explore`, the exploration distribution.

        `outputs` is the actors' output tensor, with shape (agents, choices + values).
        """
        choice_count, value_count = self.action_space.choice_count, len(self._midpoint)
        scores = graph.slice_columns(outputs, 0, choice_count)
        values = graph.slice_columns(outputs, choice_count, choice_count + value_count)
        values = graph.add_affine(graph.add_node("Tanh", values), self._half_range, self._midpoint)
        graph.add_action_output(graph.add_node("Concat", scores, values, axis=1), self.action_space)
        if explore and choice_count:
            graph.add_logits_output(scores, choice_count)
        if explore and value_count:
            graph.add_gaussian_outputs(values, self.hyper.noise * self._half_range)

    def _encode_actions(self, actions: Tensor, active: Tensor) -> Tensor:
        """Encode replayed actions for the critics, with shape (agents, samples, choices + values).

        `actions` has shape (agents, samples, ...). The result is zero wherever `active`, of shape
        (agents, samples), is false.
        """
        rows, choice_count = actions.reshape(*active.shape, -1), self.action_space.choice_count
        midpoint, half_range = map(torch.from_numpy, (self._midpoint, self._half_range))
        one_hot = rows[..., :1] == torch.arange(choice_count)
        values = ((rows[..., bool(choice_count) :] - midpoint) / half_range).clamp(-1, 1)
        return torch.cat([one_hot, values], dim=-1) * active[..., None]

    def _sample_actions(self, outputs: Tensor, action_mask: Tensor, active: Tensor) -> Tensor:
        """Sample encoded actions differentiably, using Gumbel-softmax for the discrete choice.

        Args:
            outputs: The actors' outputs, with shape (agents, samples, choices + values).
            action_mask: The allowed choices, with shape (agents, samples, choices).
            active: Whether each agent is present, with shape (agents, samples).

        Returns:
            A tensor with the shape of `outputs`, which is zero wherever `active` is false.
        """
        choice_count = self.action_space.choice_count
        choice = outputs[..., :choice_count].masked_fill(~action_mask, MASKED_SCORE)
        if choice_count:
            choice = functional.gumbel_softmax(choice, hard=True)
        return torch.cat([choice, outputs[..., choice_count:].tanh()], dim=-1) * active[..., None]

    def _evaluate_critic(self, critic: PerAgentMlp, observation: Tensor, actions: Tensor) -> Tensor:
        """Return each agent's Q-values, with shape (agents, samples).

        Args:
            critic: The online or the target critics.
            observation: Shape (agents, samples, features).
            actions: Encoded actions, with shape (critics or 1, agents, samples, choices + values).
        """
        inputs = [
            part.transpose(1, 2).flatten(2).expand(self.agent_count, -1, -1)
            for part in (observation[None], actions)
        ]
        q_values: Tensor = critic(torch.cat(inputs, dim=-1))
        return q_values[..., 0]


def _gather_choices(values: Tensor, choices: Tensor) -> Tensor:
    return values.gather(-1, choices[..., None])[..., 0]
