"""Inspection of ONNX models: whether one is safe and valid, and what a run of it costs.

This module imports `onnx`, which is slow to import. Only a worker may call `validate_model`,
because it runs an untrusted graph.
"""

import math
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

from gyoji.core.card import Card
from gyoji.core.errors import InvalidInputError, describe_unknown_name
from gyoji.core.layout import Layout
from gyoji.core.policy import Query
from gyoji.core.step import Step
from gyoji.policies.model import OnnxPolicy

MAX_CALL_S = 1.0
MAX_STATE_SIZE = 65_536

_TEST_ROW_COUNTS = (1, 2, 33)
_STANDARD_DOMAINS = {"", "ai.onnx", "ai.onnx.ml"}
_VENDOR_DOMAIN_PREFIXES = ("com.", "ai.", "org.")
_FEED_FORWARD_OPERATORS = {
    *("Gemm", "MatMul", "Add", "Sub", "Mul", "Div", "Neg", "Abs", "Exp", "Log", "Sqrt"),
    *("Relu", "LeakyRelu", "Elu", "Tanh", "Sigmoid", "Softplus", "Softmax", "LogSoftmax"),
    *("Min", "Max", "Clip", "Where", "Not", "Greater", "Less", "Equal", "ArgMax", "ReduceSum"),
    *("Identity", "Constant", "Cast", "Flatten", "Reshape", "Squeeze", "Unsqueeze"),
    *("Concat", "Split", "Slice", "Gather", "Pad"),
}
_MAX_OPERATIONS_PER_ROW = 200_000
_MAX_FEED_FORWARD_NODES = 200
_ROW_AXIS = "rows"


class GraphCost(NamedTuple):
    """The cost of one run of a model. A tensor whose shape cannot be inferred is not counted."""

    peak_bytes: int
    """The size of the inputs and of the tensors that are live at once, excluding weights."""
    operation_count: int
    output_value_count: int
    """The number of values in `action` and `next_state`."""


def validate_model(card: Card, content: bytes, layout: Layout, first_step: Step) -> Card:
    """Check an untrusted model statically, then run it on sample queries.

    Args:
        card: The card for the model.
        content: The serialized model.
        layout: The spaces and the structure that the model must support.
        first_step: The result of a reset, which provides real observations and masks.

    Returns:
        `card` with `structure`, `stochastic` and `slow` set, and without spaces if the model
        adapts to the network.

    Raises:
        InvalidInputError: The model is invalid, unsafe, too slow or incompatible with `layout`.
    """
    model, policy = parse_self_contained_model(content), OnnxPolicy(card, content)
    try:
        session = policy.session
    except Exception as error:  # The runtime's errors have no common base class.
        raise InvalidInputError(f"file: the model cannot be loaded: {str(error)[-300:]}") from None
    inputs = {tensor.name: tensor.shape for tensor in session.get_inputs()}
    _check_signature(inputs, [tensor.name for tensor in session.get_outputs()], layout)
    structure = [name for name in inputs if name in layout.structure]
    # A model that reads the structure needs one row for each agent.
    row_counts = [len(layout.agents), *(() if structure else _TEST_ROW_COUNTS)]
    for row_count in filter(None, row_counts):
        for query in _generate_queries(layout, first_step, row_count):
            _check_query(policy, query, layout)
    is_slow = not _has_fixed_small_cost(model)
    fields = {"structure": structure, "stochastic": policy.can_sample, "slow": is_slow}
    if structure and not isinstance(inputs["observation"][-1], int):
        fields |= {"observation_space": None, "action_space": None}
    return card.model_copy(update=fields)


def parse_self_contained_model(content: bytes) -> onnx.ModelProto:
    """Parse the serialized model `content` without running it.

    Raises:
        InvalidInputError: It is not ONNX, or it could access other files through external data
            or a non-standard operator.
    """
    try:
        model = onnx.load_model_from_string(content)
    except Exception:  # Protobuf's error types depend on its implementation.
        model = onnx.ModelProto()
    # This magic number makes the runtime parse the bytes in its own format, which is not checked.
    if not model.graph.output or content[4:8] == b"ORTM":
        raise InvalidInputError("file: it is not an ONNX model")
    # The runtime prefers a vendor's operator to a local function of the same name.
    local_functions = {
        (function.domain, function.name)
        for function in model.functions
        if not function.domain.startswith(_VENDOR_DOMAIN_PREFIXES)
    }
    for part in _walk_messages(model):
        if isinstance(part, onnx.TensorProto) and (part.external_data or part.data_location):
            raise InvalidInputError(
                "file: the model keeps weights in another file; export it as one file "
                "(external_data=False)"
            )
        is_custom = isinstance(part, onnx.NodeProto) and part.domain not in _STANDARD_DOMAINS
        if is_custom and (part.domain, part.op_type) not in local_functions:
            raise InvalidInputError(
                f"file: the operator {part.op_type[:80]!r} of {part.domain[:80]!r} is not "
                "standard ONNX"
            )
    return model


def estimate_graph_cost(content: bytes, shapes: Mapping[str, tuple[int, ...]]) -> GraphCost:
    """Return the cost of one run of a model, from shape inference alone.

    Args:
        content: The serialized model.
        shapes: The shape of each input, by name, which sets its dynamic axes. An input that is
            missing has as many rows as `observation`.
    """
    model = onnx.load_model_from_string(content)
    for value in model.graph.input:
        shape = shapes.get(value.name, shapes["observation"][:1])
        for axis, size in zip(value.type.tensor_type.shape.dim, shape, strict=False):
            if axis.dim_value <= 0:
                axis.dim_value = size
    graph = _infer_shapes(model, data_prop=True)
    dims = {weight.name: list(weight.dims) for weight in graph.initializer}
    byte_counts = {}
    for value in (*graph.input, *graph.value_info):
        tensor = value.type.tensor_type
        if tensor.elem_type and value.name not in dims:
            dims[value.name] = [max(axis.dim_value, 1) for axis in tensor.shape.dim]
            item_size = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).itemsize
            byte_counts[value.name] = item_size * math.prod(dims[value.name])

    def count_values(name: str) -> int:
        return math.prod(dims.get(name, [0]))

    # The inputs are live throughout the run. A tensor that no node reads is an output.
    input_names = {value.name for value in graph.input}
    last_reader = {name: index for index, node in enumerate(graph.node) for name in node.input}
    peak_bytes = live_bytes = sum(byte_counts.get(name, 0) for name in input_names)
    operation_count = 0
    for index, node in enumerate(graph.node):
        live_bytes += sum(byte_counts.get(name, 0) for name in node.output)
        peak_bytes = max(peak_bytes, live_bytes)
        released = {name for name in node.input if last_reader[name] == index} - input_names
        live_bytes -= sum(byte_counts.get(name, 0) for name in released)
        operation_count += sum(map(count_values, (*node.input, *node.output)))
        if node.op_type in ("Gemm", "MatMul"):
            inner_size = (dims.get(node.input[0]) or [1])[-1]
            operation_count += count_values(node.output[0]) * inner_size
    # `next_state` has the shape of `state`, which is known even where inference fails.
    return GraphCost(peak_bytes, operation_count, count_values("action") + count_values("state"))


def _has_fixed_small_cost(model: onnx.ModelProto) -> bool:
    """Return whether `model` has a small cost per row, regardless of its input values.

    A server may run such a model inline. This holds for a small feed-forward network whose tensors
    all have a fixed size per row. The check modifies `model`.
    """
    nodes = model.graph.node
    if model.functions or len(nodes) > _MAX_FEED_FORWARD_NODES:
        return False
    if any(node.op_type not in _FEED_FORWARD_OPERATORS for node in nodes):
        return False
    tensors, operation_count = _infer_fixed_tensors(model), 0
    for node in nodes:
        names = [*filter(None, node.input), *node.output]
        if any(name not in tensors for name in names):
            return False
        sizes = [math.prod(tensors[name][1]) for name in names if name]
        operation_count += sum(sizes)
        if node.op_type in ("Gemm", "MatMul"):
            operation_count += sizes[-1] * max(tensors[node.input[0]][1], default=1)
        # An integer division by zero would kill the process.
        if node.op_type == "Div" and tensors[node.output[0]][0] != onnx.TensorProto.FLOAT:
            return False
    return operation_count <= _MAX_OPERATIONS_PER_ROW


def _infer_fixed_tensors(model: onnx.ModelProto) -> dict[str, tuple[int, list[int]]]:
    """Return the element type and the fixed axis sizes of the tensors of `model`, by name.

    A tensor is omitted if it has a dynamic axis other than the row axis.
    """
    graph = model.graph
    weights = {weight.name: (weight.data_type, list(weight.dims)) for weight in graph.initializer}
    for value in graph.input:
        if value.name not in weights:
            for index, axis in enumerate(value.type.tensor_type.shape.dim):
                if not axis.dim_value:
                    axis.dim_param = "free" if index else _ROW_AXIS
    graph, tensors = _infer_shapes(model, data_prop=False), {}
    for value in (*graph.input, *graph.value_info):
        tensor = value.type.tensor_type
        dynamic_axes = [axis.dim_param for axis in tensor.shape.dim if axis.dim_value <= 0]
        if tensor.HasField("shape") and dynamic_axes in ([], [_ROW_AXIS]):
            fixed_axes = [axis.dim_value for axis in tensor.shape.dim if axis.dim_value > 0]
            tensors[value.name] = tensor.elem_type, fixed_axes
    return tensors | weights


def _infer_shapes(model: onnx.ModelProto, *, data_prop: bool) -> onnx.GraphProto:
    """Delete the declared shapes of `model`, which may be false, and infer them from its inputs."""
    del model.graph.value_info[:], model.graph.output[:]
    return onnx.shape_inference.infer_shapes(model, data_prop=data_prop).graph


def _walk_messages(message: Any) -> Iterator[Any]:
    """Yield the protobuf `message` and, recursively, all messages nested in it.

    The traversal is generic because attributes, subgraphs and functions can all hold tensors.
    """
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _walk_messages(child)


def _check_signature(inputs: dict[str, list[object]], outputs: list[str], layout: Layout) -> None:
    mask_names = ["action_mask"] if layout.action_space.choice_count else []
    known_names = ["observation", *mask_names, "state", *layout.structure]
    for name in inputs:
        if name not in known_names:
            raise InvalidInputError(
                f"file: {describe_unknown_name('input', name[:80], known_names)}"
            )
    if not inputs.get("observation"):
        raise InvalidInputError(
            "file: the model requires an input 'observation' of [rows, features]"
        )
    for name in ["action", "next_state"] if "state" in inputs else ["action"]:
        if name not in outputs:
            raise InvalidInputError(
                f"file: the model requires an output {name!r}; it has {outputs[:10]}"
            )
    if "state" in inputs:
        shape = inputs["state"]
        if len(shape) != 2 or not isinstance(shape[1], int) or shape[1] > MAX_STATE_SIZE:
            raise InvalidInputError(
                f"file: 'state' must be [rows, a fixed size up to {MAX_STATE_SIZE}]"
            )


def _generate_queries(layout: Layout, step: Step, row_count: int) -> Iterator[Query]:
    """Yield test queries of `row_count` rows for `layout`.

    Their observations are those of `step`, all zeros (as for an idle slot), and a random sample.
    """
    agents = np.arange(row_count) % max(len(layout.agents), 1)
    mask = step.action_mask[agents] if step.action_mask is not None and layout.agents else None
    sampled = layout.observation_space.sample(np.random.default_rng(0), row_count)
    real = [step.observation[agents]] if layout.agents else []
    for observation in (*real, np.zeros_like(sampled), sampled):
        yield Query(observation=observation, action_mask=mask, structure=layout.structure, seed=0)


def _check_query(policy: OnnxPolicy, query: Query, layout: Layout) -> None:
    """Run `policy` on `query` twice, and validate its CPU time and its outputs against `layout`.

    The second run receives the returned state, and samples if the model is stochastic.
    """
    row_count = len(query.observation)
    for query.sample in (False, policy.can_sample):
        started = time.process_time()
        try:
            decision = policy.act(query)
        except InvalidInputError as error:
            raise InvalidInputError(
                f"file: {error}; the axis of the rows must be dynamic"
            ) from None
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            raise InvalidInputError(
                f"file: the model's tensors cannot be used: {error!r}"
            ) from None
        if time.process_time() - started > MAX_CALL_S:
            raise InvalidInputError(
                f"file: the model takes over {MAX_CALL_S:g} s for {row_count} rows"
            )
        layout.action_space.check_action(decision.action, (row_count,), "file: the model's action")
        state = query.state = decision.state
        if state is not None and not (
            np.shape(state)[:1] == (row_count,) and np.isfinite(state).all()
        ):
            raise InvalidInputError(
                "file: 'next_state' must be finite, and have the shape of 'state'"
            )
