"""A graph network that scores each phase from its movements, for any number of either."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from gyoji.learn.graph import MASKED_SCORE
from gyoji.learn.torch_utils import ModuleExporter

STRUCTURE: dict[str, tuple[torch.dtype, tuple[str, ...]]] = {
    "phase_movements": (torch.float32, ("phases", "movements")),
    "phase_change_s": (torch.float32, ("phases", "phases")),
    "cyclic": (torch.bool, ()),
    "movement_lanes": (torch.int64, ("movements",)),
    "movement_kind": (torch.int64, ("movements",)),
    "neighbours": (torch.int64, ("neighbours",)),
}
"""The arrays of `structure` that the network reads: their dtypes, and their axes after `agents`."""

_MOVEMENT_KINDS = torch.arange(1.0, 5.0)


class PhaseNetwork(nn.Module):
    """Embeds movements, mixes them between junctions by graph convolution, and scores phases."""

    def __init__(self, feature_count: int, green_index: int, width: int, order: int) -> None:
        """Create the network with random weights.

        Args:
            feature_count: The number of features of one movement.
            green_index: The feature that holds the movement's entry of `phase_movements` for the
                current phase.
            width: The size of the embeddings.
            order: The order of the Chebyshev convolution, which is its range in junctions.
        """
        super().__init__()
        self._feature_count, self._green_index, self._order = feature_count, green_index, order
        fan_ins = {
            **dict.fromkeys(("plain", "logarithmic"), feature_count),
            **dict.fromkeys(("lanes", "current", "change", "cyclic"), 1),
            "kind": len(_MOVEMENT_KINDS),
            **dict.fromkeys((f"chebyshev{k}" for k in range(order + 1)), width),
            **dict.fromkeys(("movement", "to_movement", "to_phase", "served", "protected"), width),
        }
        shapes = {name: (fan_in, width) for name, fan_in in fan_ins.items()}
        shapes |= dict.fromkeys(("score", "claim"), (width, 1))
        weights = {k: torch.randn(shape) * max(shape[0], 16) ** -0.5 for k, shape in shapes.items()}
        self.weights = nn.ParameterDict(weights)
        self.biases = nn.Parameter(torch.zeros(4, width))

    def forward(self, observation: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the outputs of the exported model.

        Args:
            observation: Shape (agents, movements × features).
            inputs: The arrays in `STRUCTURE`, with the axes listed there, followed by the action
                mask, with shape (agents, phases).

        Returns:
            The action, with shape (agents,), and the masked logits, with shape (agents, phases).
        """
        *arrays, action_mask = inputs
        movements = observation.reshape(observation.shape[0], -1, self._feature_count)
        scores = self.compute_scores(movements, dict(zip(STRUCTURE, arrays, strict=True)))
        logits = torch.where(action_mask, scores, MASKED_SCORE)
        return logits.argmax(-1), logits

    def create_exporter(self) -> ModuleExporter:
        """Return an exporter of this network, for which every axis is dynamic."""
        inputs = {**STRUCTURE, "action_mask": (torch.bool, ("phases",))}
        axes = {"observation": ["agents", "features"]}
        examples = {"observation": torch.zeros(2, 2 * self._feature_count)}
        for name, (dtype, trailing_axes) in inputs.items():
            axes[name] = ["agents", *trailing_axes]
            examples[name] = torch.zeros([2] * len(axes[name]), dtype=dtype)
        outputs = {"action": ["agents"], "logits": ["agents", "phases"]}
        return ModuleExporter(self, examples, list(outputs), axes | outputs)

    def compute_scores(self, observation: Tensor, structure: Mapping[str, Tensor]) -> Tensor:
        """Return the scores of the phases, with shape (agents, phases).

        Args:
            observation: Shape (agents, movements, features).
            structure: The arrays in `STRUCTURE`, with the axes listed there.
        """
        w, b = self.weights, self.biases
        lanes = structure["movement_lanes"].float().unsqueeze(-1)
        exists = (lanes > 0.0).float()
        kind = (structure["movement_kind"].float().unsqueeze(-1) == _MOVEMENT_KINDS).float()
        # The logarithm separates one vehicle from none as clearly as ten from five.
        inputs = observation @ w["plain"] + (observation * 10.0 + 1.0).log() @ w["logarithmic"]
        local = (inputs + lanes * w["lanes"] + kind @ w["kind"] + b[0]).relu() * exists
        context = self._convolve_junctions(local.sum(1) * 0.1, structure["neighbours"])
        context = (context + b[1]).relu().unsqueeze(1)
        movements = (local @ w["movement"] + context @ w["to_movement"] + b[2]).relu() * exists

        service = structure["phase_movements"]
        green = observation[:, :, self._green_index].unsqueeze(1)
        current = ((service - green).abs().sum(2, keepdim=True) < 0.01).float()
        change_s = (current * structure["phase_change_s"]).sum(1).unsqueeze(-1)
        cyclic = structure["cyclic"].float().unsqueeze(-1).unsqueeze(-1)
        served, protected = service @ movements, (service > 0.9).float() @ movements
        phases = (served @ w["served"] + protected @ w["protected"]) * 0.3 + context @ w["to_phase"]
        phases += current * w["current"] + change_s * 0.2 * w["change"] + cyclic * w["cyclic"]
        scores: Tensor = (phases + b[3]).relu() @ w["score"] + served @ w["claim"]
        return scores.sum(2)

    def _convolve_junctions(self, junctions: Tensor, neighbours: Tensor) -> Tensor:
        """Apply a Chebyshev graph convolution to the junction embeddings.

        It uses the graph's normalized Laplacian, whose eigenvalues are at most 2.

        Args:
            junctions: The embeddings, with shape (agents, width).
            neighbours: Agent indices padded with -1, with shape (agents, neighbours).

        Returns:
            A tensor of shape (agents, width).
        """
        is_linked = (neighbours > -1).float().unsqueeze(-1)
        scale = ((is_linked.sum(1) - 1.0).relu() + 1.0) ** -0.5
        terms = [junctions]
        for k in range(1, self._order + 1):
            laplacian = ((terms[-1] * scale)[neighbours] * is_linked).sum(1) * scale * -1.0
            terms.append(laplacian if k == 1 else laplacian * 2.0 - terms[-2])
        weighted: list[Tensor] = [x @ self.weights[f"chebyshev{k}"] for k, x in enumerate(terms)]
        return sum(weighted[1:], weighted[0])
