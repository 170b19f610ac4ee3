"""Converting a policy of Stable-Baselines3 to ONNX from its state dict alone."""

from dataclasses import dataclass

import numpy as np

from gyoji.core.arrays import Array
from gyoji.core.errors import InvalidInputError
from gyoji.core.spaces import Box, Discrete
from gyoji.learn.graph import MASKED_SCORE, Graph
from gyoji.learn.learner import Tensors

_LOG_STD_RANGE = (-20.0, 2.0)
DEFAULT_BATCH_NORM_EPS = 1e-3


@dataclass(kw_only=True)
class PolicyConverter:
    """Adds a policy's network, and the outputs that `Model` reads, to a graph.

    Attributes:
        graph: The model under construction.
        tensors: The policy's state dict. Its names determine the architecture.
        activation: The ONNX operator between the layers.
        action_space: The action space of the exported model.
        choice_count: The policy's own number of choices; fewer than the space's if that is padded.
        output_scaling: The offset and the scale that map an unsquashed output to the space.
        squash_output: Whether an ARS policy ends in tanh.
        batch_norm_eps: The ε of CrossQ's batch renormalization.
        exploration: Makes a deterministic policy stochastic: ε for choices, or the standard
            deviation of values in half action ranges.
    """

    graph: Graph
    tensors: Tensors
    activation: str
    action_space: Box | Discrete
    choice_count: int
    output_scaling: tuple[Array | float, Array | float] = (0.0, 1.0)
    squash_output: bool = True
    batch_norm_eps: float = DEFAULT_BATCH_NORM_EPS
    exploration: float | None = None

    def add_policy(self, x: str) -> None:
        """Add the network on the tensor `x`, of shape (agents, inputs), and declare its outputs.

        Raises:
            InvalidInputError: `tensors` matches no supported architecture.
        """
        if "action_net.weight" in self.tensors:
            self._add_actor_critic(x)
        elif "q_net.q_net.0.weight" in self.tensors:
            self._add_discrete_action(self._add_sequential(x, "q_net.q_net."))
        elif "quantile_net.quantile_net.0.weight" in self.tensors:
            self._add_quantile_network(x)
        elif "actor.log_std.weight" in self.tensors:
            self._add_squashed_gaussian_actor(x)
        elif "actor.mu.0.weight" in self.tensors:
            self._add_squashed_action(self._add_sequential(x, "actor.mu."))
        elif "action_net.0.weight" in self.tensors:
            self._add_ars_policy(x)
        else:
            raise InvalidInputError(
                "file: its network is not one of Stable-Baselines3's MLP policies"
            )

    def _add_actor_critic(self, x: str) -> None:
        graph, space = self.graph, self.action_space
        x = self._add_sequential(self._add_lstm(x), "mlp_extractor.policy_net.", activate_last=True)
        outputs = self._add_linear(x, "action_net.")
        if isinstance(space, Discrete):
            graph.add_logits_output(self._add_discrete_action(outputs), space.n)
        else:
            offset, scale = self.output_scaling
            mean = graph.add_affine(outputs, scale, offset)
            graph.add_action_output(mean, space)
            graph.add_gaussian_outputs(mean, np.exp(self.tensors["log_std"]) * scale)

    def _add_quantile_network(self, x: str) -> None:
        quantiles = self._add_sequential(x, "quantile_net.quantile_net.")
        table = self.graph.add_node("Reshape", quantiles, [0, -1, self.choice_count])
        self._add_discrete_action(self.graph.add_node("ReduceMean", table, axes=[1], keepdims=0))

    def _add_squashed_gaussian_actor(self, x: str) -> None:
        graph, shape = self.graph, self.action_space.shape
        hidden = self._add_sequential(x, "actor.latent_pi.", activate_last=True)
        mean = self._add_linear(hidden, "actor.mu.")
        log_std = self._add_linear(hidden, "actor.log_std.")
        log_std = graph.add_node("Clip", log_std, *_LOG_STD_RANGE)
        self._add_squashed_action(mean)
        graph.add_output("tanh_mean", mean, "agents", *shape)
        graph.add_output("tanh_std", graph.add_node("Exp", log_std), "agents", *shape)

    def _add_ars_policy(self, x: str) -> None:
        outputs = self._add_sequential(x, "action_net.")
        if isinstance(self.action_space, Discrete):
            self._add_discrete_action(outputs)
        elif self.squash_output:
            self._add_squashed_action(outputs)
        else:
            self.graph.add_action_output(outputs, self.action_space)

    def _add_discrete_action(self, scores: str) -> str:
        """Declare the argmax of `scores` as the action, and return `scores` padded to the space.

        `scores` has shape (agents, `choice_count`), and the result has shape
        (agents, `action_space.choice_count`).
        """
        graph, space = self.graph, self.action_space
        if padding := space.choice_count - self.choice_count:
            scores = graph.add_node("Pad", scores, [0, 0, 0, padding], MASKED_SCORE)
        graph.add_action_output(scores, space)
        if self.exploration is not None:
            graph.add_epsilon_greedy_output(scores, space.choice_count, self.exploration)
        return scores

    def _add_squashed_action(self, outputs: str) -> None:
        """Declare the action as the tanh of `outputs`, scaled to the action space.

        `outputs` has shape (agents, values).
        """
        assert isinstance(self.action_space, Box)
        midpoint, half_range = self.action_space.center_and_half_range
        values = self.graph.add_affine(self.graph.add_node("Tanh", outputs), half_range, midpoint)
        self.graph.add_action_output(values, self.action_space)
        if self.exploration is not None:
            self.graph.add_gaussian_outputs(values, self.exploration * half_range)

    def _add_sequential(self, x: str, prefix: str, *, activate_last: bool = False) -> str:
        """Apply the torch `Sequential` whose tensors' names start with `prefix` to `x`.

        `x` has shape (agents, inputs), and the result has shape (agents, outputs). The activation
        follows the last linear layer only if `activate_last`.
        """
        names = (name.removeprefix(prefix) for name in self.tensors if name.startswith(prefix))
        indices = sorted({int(name.partition(".")[0]) for name in names})
        for index in indices:
            layer = f"{prefix}{index}."
            if f"{layer}ra_mean" in self.tensors:
                x = self._add_batch_norm(x, layer)
            else:
                x = self._add_linear(x, layer)
                if activate_last or index != indices[-1]:
                    x = self.graph.add_node(self.activation, x)
        return x

    def _add_linear(self, x: str, prefix: str, suffix: str = "") -> str:
        bias = self.tensors.get(f"{prefix}bias{suffix}", 0.0)
        return self.graph.add_linear(x, self.tensors[f"{prefix}weight{suffix}"], bias)

    def _add_batch_norm(self, x: str, prefix: str) -> str:
        mean, variance, scale, bias = (
            self.tensors[prefix + name] for name in ("ra_mean", "ra_var", "scale", "bias")
        )
        gain = scale / np.sqrt(variance + self.batch_norm_eps)
        return self.graph.add_affine(x, gain, bias - gain * mean)

    def _add_lstm(self, x: str) -> str:
        """Apply the actor's LSTM to `x`, or return `x` unchanged if the actor has none.

        `x` has shape (agents, inputs), and the LSTM's output has shape (agents, hidden size). The
        model's `state` holds the hidden state and the cell state of each layer.
        """
        graph, add_node = self.graph, self.graph.add_node
        for layer in range(sum(name.startswith("lstm_actor.weight_hh_l") for name in self.tensors)):
            size = self.tensors["lstm_actor.weight_hh_l0"].shape[1]
            hidden, cell = graph.read_state(size), graph.read_state(size)
            from_input = self._add_linear(x, "lstm_actor.", f"_ih_l{layer}")
            from_hidden = self._add_linear(hidden, "lstm_actor.", f"_hh_l{layer}")
            gates = add_node("Add", from_input, from_hidden)
            input_gate, forget_gate, cell_candidate, output_gate = (
                add_node(operator, graph.slice_columns(gates, k * size, (k + 1) * size))
                for k, operator in enumerate(("Sigmoid", "Sigmoid", "Tanh", "Sigmoid"))
            )
            retained = add_node("Mul", forget_gate, cell)
            cell = add_node("Add", retained, add_node("Mul", input_gate, cell_candidate))
            x = add_node("Mul", output_gate, add_node("Tanh", cell))
            graph.write_state(x, cell)
        return x
