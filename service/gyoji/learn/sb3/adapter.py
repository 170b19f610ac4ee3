"""The base of the learners that wrap an algorithm of Stable-Baselines3, and its action masking."""

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from gyoji.core.arrays import Array
from gyoji.core.card import Card
from gyoji.core.spaces import Box, Mixed
from gyoji.learn.context import TrainingContext
from gyoji.learn.graph import MASKED_SCORE, Graph
from gyoji.learn.hyper import NetworkHyper
from gyoji.learn.sb3.export import PolicyConverter
from gyoji.learn.torch_utils import NetworkLearner, get_module_tensors, seed_torch

_ACTIVATIONS = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}


def select_kwargs(library_class: type, values: Mapping[str, object]) -> dict[str, Any]:
    """Return the entries of `values` that the constructor of `library_class` accepts."""
    parameters = inspect.signature(library_class).parameters
    return {name: value for name, value in values.items() if name in parameters}


class MaskExtractor(BaseFeaturesExtractor):
    """Adds action masking to the algorithms that have none.

    The mask is the last columns of the observation. This features extractor removes it, and a hook
    on the network's last layer applies it, so that every loss and every target respects it.
    """

    def __init__(self, observation_space: gymnasium.spaces.Box, choice_count: int) -> None:
        """Treat the last `choice_count` columns of `observation_space` as the mask."""
        super().__init__(observation_space, observation_space.shape[0] - choice_count)
        self._is_masked = torch.empty(0)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        """Store the mask of `observations` for the hook, and return the other columns.

        `observations` has shape (samples, features + choices), and the result has shape
        (samples, features).
        """
        self._is_masked = observations[:, self.features_dim :] == 0
        return observations[:, : self.features_dim]

    def register_mask_hook(self, layer: torch.nn.Module) -> None:
        """Register a forward hook that applies the stored mask to the outputs of `layer`.

        The outputs have shape (samples, choices), or (samples, quantiles × choices) for QR-DQN.
        """

        def mask_scores(_: torch.nn.Module, __: object, scores: torch.Tensor) -> torch.Tensor:
            repeat_count = scores.shape[1] // self._is_masked.shape[1]
            return scores.masked_fill(self._is_masked.repeat(1, repeat_count), MASKED_SCORE)

        layer.register_forward_hook(mask_scores)


class Sb3Learner[H: NetworkHyper](NetworkLearner[H]):
    """Holds one model of Stable-Baselines3, which all agents share.

    The model never steps an env. Its inputs are normalized observations followed by the action
    mask, and its continuous actions are centered on 0.
    """

    ALGORITHM: ClassVar[type[BaseAlgorithm]]
    POLICY: ClassVar[str] = "MlpPolicy"
    OPTIMIZER_KWARGS: ClassVar[Mapping[str, object]] = {}
    STOCHASTIC: ClassVar[bool] = False
    USES_GRADIENTS: ClassVar[bool] = True
    """If False, the policy has no optimizer, and needs the action mask only when exported."""

    def __init__(self, context: TrainingContext, hyper: H, action_scale: float = 1.0) -> None:
        """Create the Stable-Baselines3 model.

        Args:
            context: The training run.
            hyper: Its hyper-parameters.
            action_scale: The action offset for a continuous output of 1, in half action ranges.
        """
        super().__init__(context, hyper)
        assert not isinstance(context.layout.action_space, Mixed)
        self.action_space = context.layout.action_space
        self._output_scaling: tuple[Array | float, Array | float] = (0.0, 1.0)
        if isinstance(self.action_space, Box):
            midpoint, half_range = self.action_space.center_and_half_range
            self._output_scaling = midpoint, half_range * action_scale
        env, policy_kwargs = self._build_spaces_env(1 / action_scale), self._get_policy_kwargs()
        self.model: Any = self.ALGORITHM(
            self.POLICY, env, policy_kwargs=policy_kwargs, **self.get_algorithm_kwargs()
        )
        self.model.set_logger(Logger(None, []))
        self.module = self.model.policy
        parts = self.model.policy.named_modules(prefix="policy")
        self.optimizers = {name: m.optimizer for name, m in parts if getattr(m, "optimizer", None)}

    @property
    def card(self) -> Card:
        """The base card, which states whether the policy can be sampled."""
        return self.context.card.model_copy(update={"stochastic": self.STOCHASTIC})

    def get_algorithm_kwargs(self) -> dict[str, Any]:
        """Return the keyword arguments of `ALGORITHM`, with the hyper-parameters it accepts."""
        return select_kwargs(self.ALGORITHM, dict(self.hyper)) | {
            "learning_rate": lambda remaining: self.hyper.compute_learning_rate(1 - remaining),
            "device": "cpu",
        }

    def prepare_update(self, progress: float) -> None:
        """Set the model's schedules to the budget fraction `progress`, and seed its update."""
        self.model._current_progress_remaining = 1 - progress
        seed_torch(self.context)

    def encode_observations(self, observations: Array, action_mask: Array) -> Array:
        """Return the model's inputs, with shape (..., features + choices).

        They are the normalized `observations`, of shape (..., features), followed by `action_mask`,
        of shape (..., choices).
        """
        normalized = self.normalizer.normalize_observations(observations)
        return np.concatenate([normalized, action_mask], axis=-1)

    def encode_actions(self, actions: Array) -> Array:
        """Return the env's `actions` in the units of the model's outputs.

        Continuous actions have shape (..., values), which the result keeps. Discrete actions, of
        any shape, are returned unchanged.
        """
        offset, scale = self._output_scaling
        return (actions - offset) / scale if isinstance(self.action_space, Box) else actions

    def export_model(self, exploration: float | None = None) -> bytes:
        """Return the policy as a serialized ONNX model.

        Unless None, `exploration` makes a deterministic policy stochastic. It is ε for discrete
        actions, and the standard deviation in half action ranges for continuous actions.
        """
        graph = Graph()
        PolicyConverter(
            graph=graph,
            tensors=get_module_tensors(self.module),
            activation=self.hyper.activation.capitalize(),
            action_space=self.action_space,
            choice_count=self.action_space.choice_count,
            output_scaling=self._output_scaling,
            exploration=exploration,
        ).add_policy(self.normalizer.add_to_graph(graph))
        return graph.serialize_model()

    def _get_policy_kwargs(self) -> dict[str, Any]:
        kwargs = select_kwargs(self.ALGORITHM.policy_aliases[self.POLICY], dict(self.hyper))
        kwargs["net_arch"] = list(self.hyper.hidden)
        kwargs["activation_fn"] = _ACTIVATIONS[self.hyper.activation]
        if self.USES_GRADIENTS:
            kwargs["optimizer_kwargs"] = {"fused": True, **self.OPTIMIZER_KWARGS}
            kwargs["features_extractor_class"] = MaskExtractor
            kwargs["features_extractor_kwargs"] = {"choice_count": self.action_space.choice_count}
        return kwargs

    def _build_spaces_env(self, bound: float) -> gymnasium.Env[Array, Any]:
        """Return a placeholder env from which the library reads the model's spaces.

        Continuous actions are bounded by ±`bound`.
        """
        env: gymnasium.Env[Array, Any] = gymnasium.Env()
        mask_size = self.action_space.choice_count * self.USES_GRADIENTS
        input_size = self.context.layout.observation_space.shape[0] + mask_size
        env.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (input_size,))
        if isinstance(self.action_space, Box):
            env.action_space = gymnasium.spaces.Box(-bound, bound, self.action_space.shape)
        else:
            env.action_space = gymnasium.spaces.Discrete(self.action_space.n)
        return env
