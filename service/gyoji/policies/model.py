"""Inference and sampling for policies that are ONNX models."""

import os
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from gyoji.core.arrays import Array
from gyoji.core.card import Card
from gyoji.core.errors import InvalidInputError
from gyoji.core.policy import Decision, Policy, Query
from gyoji.core.spaces import get_continuous_space

CARD_FILE = "card.json"
MODEL_FILE = "policy.onnx"
WEIGHTS_FILE = "weights.safetensors"

_ONNX_DTYPES = {"float": "float32", "double": "float64"}
_DISTRIBUTION_OUTPUTS = ("logits", "mean", "std", "tanh_mean", "tanh_std")


def load_runtime() -> ModuleType:
    """Import and return ONNX Runtime, with telemetry disabled because its thread breaks forks."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    runtime: ModuleType = onnxruntime
    return runtime


class _InputSpec(NamedTuple):
    dtype: np.dtype
    shape: list[int | str | None]
    """An integer is a fixed size; a name or None is a dynamic axis."""


class OnnxPolicy(Policy):
    """A policy that runs an ONNX model.

    The model's inputs are `observation` and optionally `action_mask`, `state` and arrays of
    `structure`. Its outputs are `action` and, with `state`, `next_state`. A stochastic model also
    outputs its distribution: `logits` for a choice, and for values either `mean` and `std` of a
    normal that is clipped to the action space, or `tanh_mean` and `tanh_std` of one that tanh
    squashes into it.

    Args:
        card: The policy's card.
        onnx: The serialized model, which is loaded on first use.
    """

    def __init__(self, card: Card, onnx: bytes) -> None:
        self.card = card
        self.onnx = onnx

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.card, self.onnx)

    def preload(self) -> None:
        """Import ONNX Runtime, so that forked episodes do not each import it."""
        load_runtime()

    @cached_property
    def session(self) -> Any:
        """The `InferenceSession`, single-threaded because models are small and workers fork."""
        runtime = load_runtime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.enable_cpu_mem_arena = False  # It would never free the largest query's memory.
        options.log_severity_level = 4  # Errors are raised to the caller, so do not log them.
        return runtime.InferenceSession(self.onnx, options, providers=["CPUExecutionProvider"])

    @cached_property
    def can_sample(self) -> bool:
        """Whether the model outputs a distribution."""
        return any(name in self._outputs for name in _DISTRIBUTION_OUTPUTS)

    def act(self, query: Query) -> Decision:
        """Return the action and the next state for each row of `query.observation`.

        Raises:
            InvalidInputError: An input is missing or has the wrong shape, or `query.sample` is
                set and the model is deterministic.
        """
        if not query.sample:
            return Decision(*self._run_session(self._deterministic_outputs, query))
        if not self.can_sample:
            raise InvalidInputError(f"sample: policy {self.card.ref!r} is deterministic")
        sampled = self.sample_action(query, query.create_rng())
        return Decision(self.clip_action(sampled.action), sampled.state)

    def sample_action(self, query: Query, rng: np.random.Generator) -> Decision:
        """Sample a decision for `query` from the model's distribution, using `rng`.

        The action has shape (rows, ...), and is not clipped to the action space.
        """
        outputs = dict(zip(self._outputs, self._run_session(self._outputs, query), strict=True))
        parts: list[Array] = []
        if "logits" in outputs:
            scores = outputs["logits"] + rng.gumbel(size=outputs["logits"].shape)
            if query.action_mask is not None and "action_mask" not in self._inputs:
                scores = np.where(query.action_mask, scores, -np.inf)
            parts.append(scores.argmax(axis=1))
        if "mean" in outputs:
            parts.append(
                outputs["mean"] + outputs["std"] * rng.standard_normal(outputs["mean"].shape)
            )
        elif "tanh_mean" in outputs and (space := get_continuous_space(self.card.action_space)):
            noise = outputs["tanh_std"] * rng.standard_normal(outputs["tanh_mean"].shape)
            middle, half_range = space.center_and_half_range
            parts.append(middle + half_range * np.tanh(outputs["tanh_mean"] + noise))
        action = parts[0] if len(parts) == 1 else np.column_stack(parts)
        return Decision(action.astype(outputs["action"].dtype), outputs.get("next_state"))

    def clip_action(self, action: Array) -> Array:
        """Return `action`, of shape (rows, ...), with its values clipped to the card's space."""
        if (space := get_continuous_space(self.card.action_space)) is None:
            return action
        clipped = action.copy()
        values = clipped[:, -space.shape[0] :]
        values.clip(*space.bounds, out=values)
        return clipped

    @cached_property
    def _inputs(self) -> dict[str, _InputSpec]:
        tensors = self.session.get_inputs()
        return {info.name: _InputSpec(_parse_dtype(info.type), info.shape) for info in tensors}

    @cached_property
    def _outputs(self) -> list[str]:
        return [tensor.name for tensor in self.session.get_outputs()]

    @cached_property
    def _deterministic_outputs(self) -> list[str]:
        return ["action", "next_state"] if "state" in self._inputs else ["action"]

    def _run_session(self, output_names: list[str], query: Query) -> list[Array]:
        feed = {name: self._build_input(name, spec, query) for name, spec in self._inputs.items()}
        try:
            results: list[Array] = self.session.run(output_names, feed)
        except Exception as error:  # The runtime's errors have no common base class.
            raise InvalidInputError(self._describe_failure(feed, error)) from None
        return results

    def _build_input(self, name: str, spec: _InputSpec, query: Query) -> Array:
        if name == "observation":
            return np.asarray(query.observation, spec.dtype)
        if name not in ("action_mask", "state"):
            if name not in query.structure:
                raise InvalidInputError(
                    f"structure: policy {self.card.ref!r} requires the array {name!r}"
                )
            return np.asarray(query.structure[name], spec.dtype)
        row_count = len(query.observation)
        provided = query.state if name == "state" else query.action_mask
        if provided is None:
            if not isinstance(spec.shape[-1], int):
                raise InvalidInputError(f"{name}: required by policy {self.card.ref!r}")
            return np.full((row_count, spec.shape[-1]), name == "action_mask", spec.dtype)
        # The runtime would silently broadcast a single row to all agents.
        if len(provided) != row_count:
            raise InvalidInputError(
                f"{name}: must have one row per agent, {row_count}, not {len(provided)}"
            )
        return np.asarray(provided, spec.dtype)

    def _describe_failure(self, feed: dict[str, Array], error: Exception) -> str:
        """Return a message that explains why the inputs `feed` caused the runtime's `error`.

        Shapes are compared only here, to keep the comparison off the hot path.
        """
        for name, (_, shape) in self._inputs.items():
            actual = feed[name].shape
            if len(actual) != len(shape) or any(
                isinstance(size, int) and size != actual_size
                for size, actual_size in zip(shape, actual, strict=True)
            ):
                expected = ", ".join(str(size or "any") for size in shape)
                return (
                    f"{name}: policy {self.card.ref!r} requires the shape [{expected}], "
                    f"not {list(actual)}"
                )
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feed.items())
        cause = str(error).rpartition("Status Message: ")[2].strip()[-200:]
        return f"policy {self.card.ref!r} failed on {shapes}: {cause}"


def _parse_dtype(onnx_type: str) -> np.dtype:
    element = onnx_type.removeprefix("tensor(").removesuffix(")")
    return np.dtype(_ONNX_DTYPES.get(element, element))
