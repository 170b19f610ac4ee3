"""A builder of ONNX models that needs no torch.

It exports the policies that are not a torch module: the candidates of CMA-ES, and the named tensors
of Stable-Baselines3, whether trained here or imported. A 64 × 64 perceptron takes 0.5 ms of CPU to
build, against 4.5 s and 85 MB for the first call of `torch.onnx.export`. For a network that is
defined as a module, use `torch_utils.ModuleExporter`.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from gyoji.core.arrays import Array
from gyoji.core.spaces import ActionSpace, Box, Discrete

OPSET_VERSION = 17
MASKED_SCORE = -1e8
"""The score of a masked choice. It is finite, so that its product with 0 is not NaN."""


class Graph:
    """An ONNX model under construction.

    Methods take and return tensors by name. Any operand that is not a string becomes a constant.
    """

    def __init__(self) -> None:
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        self._inputs: dict[str, ValueInfoProto] = {}
        self._outputs: list[ValueInfoProto] = []
        self._state_size = 0
        self._next_state: list[str] = []

    def add_input(self, name: str, *shape: int | str, dtype: type[np.generic] = np.float32) -> str:
        """Declare the graph input `name` with `shape` and `dtype`, and return `name`.

        A string in `shape` names a dynamic axis.
        """
        self._inputs[name] = build_value_info(name, dtype, shape)
        return name

    def add_output(
        self, name: str, value: str, *shape: int | str, dtype: type[np.generic] = np.float32
    ) -> None:
        """Declare the tensor `value`, which has `shape` and `dtype`, as the output `name`."""
        self._nodes.append(helper.make_node("Identity", [value], [name]))
        self._outputs.append(build_value_info(name, dtype, shape))

    def read_state(self, size: int) -> str:
        """Allocate the next `size` columns of the input `state`, and return them.

        The returned tensor has shape (agents, `size`).
        """
        self._state_size += size
        self.add_input("state", "agents", self._state_size)
        return self.slice_columns("state", self._state_size - size, self._state_size)

    def write_state(self, *values: str) -> None:
        """Append `values` to the output `next_state`, in the order of the `read_state` calls.

        Each tensor has shape (agents, size), with the size of the matching `read_state` call.
        """
        self._next_state += values

    def add_node(self, operator: str, *operands: str | ArrayLike, **attributes: Any) -> str:
        """Apply the ONNX `operator` with `attributes` to `operands`, and return its output's name.

        The operator determines the valid shapes. Floating-point constants become float32.
        """
        names = [x if isinstance(x, str) else self._add_constant(x) for x in operands]
        output = f"{operator}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def add_linear(self, x: str, weight: ArrayLike, bias: ArrayLike) -> str:
        """Add nodes that compute `x @ weight.T + bias`, with shape (..., outputs).

        Args:
            x: A tensor of shape (..., inputs).
            weight: Shape (outputs, inputs), as in torch.
            bias: A scalar, or shape (outputs,).
        """
        return self.add_node("Add", self.add_node("MatMul", x, np.transpose(weight)), bias)

    def add_affine(self, x: str, scale: ArrayLike, shift: str | ArrayLike) -> str:
        """Add nodes that compute `x * scale + shift` elementwise, and return the result.

        `x` may have any shape, which the result keeps. `scale` and `shift` must broadcast to it.
        """
        return self.add_node("Add", self.add_node("Mul", x, scale), shift)

    def slice_columns(self, x: str, start: int, stop: int) -> str:
        """Add a node that computes `x[..., start:stop]`, and return the result.

        `x` has shape (..., columns), and the result has shape (..., `stop` - `start`).
        """
        return self.add_node("Slice", x, [start], [stop], [-1])

    def add_standardization(self, x: str, mean: ArrayLike, std: ArrayLike, limit: float) -> str:
        """Add nodes that compute `(x - mean) / std` clipped to ±`limit`, and return the result.

        `x` and the result have shape (..., features). `mean` and `std` have shape (features,).
        """
        scaled = self.add_node("Div", self.add_node("Sub", x, mean), std)
        return self.add_node("Clip", scaled, -limit, limit)

    def mask_scores(self, scores: str, choice_count: int) -> str:
        """Return `scores` with `MASKED_SCORE` wherever the input `action_mask` is false.

        Both have shape (agents, `choice_count`).
        """
        mask = self.add_input("action_mask", "agents", choice_count, dtype=np.bool_)
        return self.add_node("Where", mask, scores, MASKED_SCORE)

    def add_action_output(self, outputs: str, space: ActionSpace) -> None:
        """Declare the output `action`: the best unmasked choice, and values clipped to `space`.

        `outputs` has shape (agents, choices + values): a score for each choice, followed by each
        continuous value. `action` has shape (agents, *`space.shape`).
        """
        if isinstance(space, Discrete):
            action = self._add_argmax(outputs, space.n)
        elif isinstance(space, Box):
            action = self._clip_values(outputs, space)
        else:
            count = space.choice_count
            choice = self._add_argmax(self.slice_columns(outputs, 0, count), count)
            choice = self.add_node("Unsqueeze", choice, [1])
            choice = self.add_node("Cast", choice, to=TensorProto.FLOAT)
            values = self.slice_columns(outputs, count, count + space.values.shape[0])
            values = self._clip_values(values, space.values)
            action = self.add_node("Concat", choice, values, axis=1)
        self.add_output("action", action, "agents", *space.shape, dtype=space.dtype)

    def add_logits_output(self, scores: str, choice_count: int) -> None:
        """Mask `scores`, of shape (agents, `choice_count`), and declare the result as `logits`."""
        self.add_output("logits", self.mask_scores(scores, choice_count), "agents", choice_count)

    def add_epsilon_greedy_output(self, scores: str, choice_count: int, epsilon: float) -> None:
        """Declare the output `logits` of an ε-greedy policy.

        Args:
            scores: Action values with shape (agents, `choice_count`).
            choice_count: The size of the action space.
            epsilon: The probability of a uniform sample from the unmasked choices.
        """
        greedy = self.add_node("Hardmax", self.mask_scores(scores, choice_count))
        zeros = self.add_node("Mul", scores, 0.0)
        uniform = self.add_node("Softmax", self.mask_scores(zeros, choice_count))
        exploration = self.add_node("Mul", uniform, float(epsilon))
        probabilities = self.add_affine(greedy, 1.0 - epsilon, exploration)
        self.add_output("logits", self.add_node("Log", probabilities), "agents", choice_count)

    def add_gaussian_outputs(self, mean: str, std: Array) -> None:
        """Declare the outputs `mean` and `std` of a Gaussian policy.

        `mean` is a tensor of shape (agents, values), and `std` a constant of shape (values,).
        """
        self.add_output("mean", mean, "agents", len(std))
        self.add_output("std", self._add_constant(std), len(std))

    def serialize_model(self) -> bytes:
        """Declare `next_state` if the model has a state, and return the ONNX file. Call it once."""
        if self._next_state:
            next_state = self.add_node("Concat", *self._next_state, axis=1)
            self.add_output("next_state", next_state, "agents", self._state_size)
        inputs = list(self._inputs.values())
        graph = helper.make_graph(self._nodes, "policy", inputs, self._outputs, self._constants)
        opsets = [helper.make_opsetid("", OPSET_VERSION)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=8, producer_name="gyoji")
        content: bytes = model.SerializeToString()
        return content

    def _add_argmax(self, scores: str, choice_count: int) -> str:
        return self.add_node("ArgMax", self.mask_scores(scores, choice_count), axis=-1, keepdims=0)

    def _clip_values(self, values: str, space: Box) -> str:
        low, high = space.bounds
        return self.add_node("Min", self.add_node("Max", values, low), high)

    def _add_constant(self, value: ArrayLike) -> str:
        array = np.asarray(value)
        name = f"constant_{len(self._constants)}"
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self._constants.append(numpy_helper.from_array(array, name))
        return name


def build_value_info(
    name: str, dtype: type[np.generic], shape: tuple[int | str, ...]
) -> ValueInfoProto:
    """Return the ONNX declaration of the tensor `name` with `dtype` and `shape`.

    A string in `shape` names a dynamic axis.
    """
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element_type, shape)
