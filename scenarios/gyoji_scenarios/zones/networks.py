"""The routing networks. All agents and zones share one, with the same weights for each choice.

The functions and methods share these arguments:
    observation: Shape (rows, agent features + choices × choice features). Trailing choices may be
        omitted if `mask` omits them too.
    mask: The allowed choices, with shape (rows, choices).

The attribute names of the modules are keys in stored weights.
"""

import torch
from torch import Tensor, nn

from gyoji_scenarios.zones.params import AGENT_FEATURES, CHOICE_FEATURES

_MASKED_SCORE = -1e9
"""Finite, so that a probability of 0 times its logarithm is 0 and not NaN."""
_PACE_POWERS = torch.arange(3)
_PACE_INTERVALS = 20
_PACE_BASIS = torch.linspace(0, 1, _PACE_INTERVALS + 1) ** _PACE_POWERS[:, None]


class ChoiceNetwork(nn.Module):
    """Computes `output_size` values per choice, with hidden layers of width `hidden`."""

    def __init__(self, hidden: int, output_size: int) -> None:
        super().__init__()
        self.own = nn.Linear(len(AGENT_FEATURES), hidden)
        self.choice = nn.Linear(len(CHOICE_FEATURES), hidden, bias=False)
        self.context = nn.Linear(hidden, hidden)
        self.mix = nn.Linear(hidden, hidden, bias=False)
        self.head = nn.Linear(hidden, output_size)
        nn.init.normal_(self.head.weight, std=0.01)
        nn.init.zeros_(self.head.bias)

    def forward(self, observation: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs of each choice, and an embedding pooled over the allowed choices.

        Args:
            observation: The observations, with shape (rows, features).
            mask: The allowed choices, with shape (rows, choices).

        Returns:
            Tensors with the shapes (rows, choices, output_size) and (rows, hidden).
        """
        offset = len(AGENT_FEATURES)
        # With -1 in this shape, ONNX could not infer the sizes that limit a query's cost.
        choices = observation[:, offset:].reshape(*mask.shape, len(CHOICE_FEATURES))
        hidden = (self.own(observation[:, :offset])[:, None] + self.choice(choices)).relu()
        weights = mask.to(hidden.dtype)[..., None]
        pooled = self.context((hidden * weights).sum(1) / weights.sum(1).clamp(min=1))
        return self.head((self.mix(hidden) + pooled[:, None]).relu()), pooled


class ActorCritic(nn.Module):
    """A stochastic policy and a state value, with hidden layers of width `hidden`."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.body = ChoiceNetwork(hidden, output_size=2)
        self.value = nn.Linear(hidden, 1)

    def forward(self, observation: Tensor, mask: Tensor) -> Tensor:
        """Return the most likely allowed [choice, pace] for each row, with shape (rows, 2).

        Args:
            observation: The observations, with shape (rows, features).
            mask: The allowed choices, with shape (rows, choices).
        """
        outputs, _ = self.body(observation, mask)
        return _select_best_action(outputs[..., 0], outputs[..., 1].sigmoid(), mask)

    def compute_heads(self, observation: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the choices' log probabilities, the pace logits and the state values.

        Args:
            observation: The observations, with shape (rows, features).
            mask: The allowed choices, with shape (rows, choices).

        Returns:
            Tensors with the shapes (rows, choices), (rows, choices) and (rows,).
        """
        outputs, pooled = self.body(observation, mask)
        log_probs = outputs[..., 0].masked_fill(~mask, _MASKED_SCORE).log_softmax(1)
        return log_probs, outputs[..., 1], self.value(pooled.relu()).squeeze(1)

    def sample_actions(self, observation: Tensor, mask: Tensor) -> Tensor:
        """Sample an allowed [choice, pace] for each row, with shape (rows, 2).

        The pace needs no exploration noise, because the crossing time is random given the pace.

        Args:
            observation: The observations, with shape (rows, features).
            mask: The allowed choices, with shape (rows, choices).
        """
        log_probs, pace_logits, _ = self.compute_heads(observation, mask)
        gumbel = -torch.empty_like(log_probs).exponential_().log()
        return _select_best_action(log_probs + gumbel, pace_logits.sigmoid(), mask)


class QNetwork(nn.Module):
    """An action value that is quadratic in the pace, with hidden layers of width `hidden`.

    The best pace therefore needs no actor. With an actor, as in P-DQN (Xiong et al., 2018),
    training on this task stalls at pace 1.
    """

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.body = ChoiceNetwork(hidden, output_size=len(_PACE_POWERS))
        self.shared_value = nn.Linear(hidden, 1)

    def forward(self, observation: Tensor, mask: Tensor) -> Tensor:
        """Return the greedy allowed [choice, pace] for each row, with shape (rows, 2).

        Args:
            observation: The observations, with shape (rows, features).
            mask: The allowed choices, with shape (rows, choices).
        """
        return _select_best_action(*self._maximize_over_pace(observation, mask), mask)

    def compute_values(self, observation: Tensor, mask: Tensor, action: Tensor) -> Tensor:
        """Return the Q-value of each row's action, with shape (rows,).

        Args:
            observation: The observations, with shape (rows, features).
            mask: The allowed choices, with shape (rows, choices).
            action: The [choice, pace] of each row, with shape (rows, 2).
        """
        coefficients, pooled = self.body(observation, mask)
        coefficients = coefficients[torch.arange(len(action)), action[:, 0].long()]
        values: Tensor = (coefficients * action[:, 1:] ** _PACE_POWERS).sum(1)
        values += self.shared_value(pooled.relu()).squeeze(1)
        return values

    def sample_actions(self, observation: Tensor, mask: Tensor, epsilon: float) -> Tensor:
        """Sample an ε-greedy allowed [choice, pace] for each row, with shape (rows, 2).

        Args:
            observation: The observations, with shape (rows, features).
            mask: The allowed choices, with shape (rows, choices).
            epsilon: The probability of a uniform sample instead of the greedy value, applied
                independently to the choice and the pace.
        """
        values, paces = self._maximize_over_pace(observation, mask)
        explores_choice, explores_pace = torch.rand(2, len(paces), 1) < epsilon
        scores = torch.where(explores_choice, torch.rand_like(paces), values)
        paces = torch.where(explores_pace, torch.rand_like(paces), paces)
        return _select_best_action(scores, paces, mask)

    def _maximize_over_pace(self, observation: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return each choice's highest Q, without the shared term, and the pace that attains it.

        `observation` has shape (rows, features). `mask` and both results have shape (rows,
        choices).
        """
        values, indices = (self.body(observation, mask)[0] @ _PACE_BASIS).max(2)
        return values, indices / _PACE_INTERVALS


def gather_choices(values: Tensor, choices: Tensor) -> Tensor:
    """Return the selected entry of each row, with shape (rows,).

    Args:
        values: One value per choice, with shape (rows, choices).
        choices: The column index for each row, with shape (rows,).
    """
    return values.gather(1, choices[:, None]).squeeze(1)


def _select_best_action(scores: Tensor, paces: Tensor, mask: Tensor) -> Tensor:
    choices = scores.masked_fill(~mask, _MASKED_SCORE).argmax(1)
    return torch.stack([choices.to(paces.dtype), gather_choices(paces, choices)], dim=1)
