"""Estimates of the memory and computation of a policy query, made before it is run."""

import math
from dataclasses import replace
from typing import NamedTuple

from gyoji.core.errors import TooLargeError
from gyoji.core.policy import Budget, Decision, Policy
from gyoji.core.spaces import Mixed
from gyoji.policies.inference import ShapedQuery, run_query, select_rows
from gyoji.policies.model import OnnxPolicy

_RESPONSE_BYTES_PER_VALUE = 24
"""The size in bytes of a float32 and its JSON text."""
_MIXED_ACTION_BYTES = 500
"""The size in bytes of the Python objects that represent a mixed action before JSON encoding."""
_INPUT_BYTES_PER_VALUE = 8
"""The size in bytes of an input value's float32 copy and of its temporaries in validation."""
_RUNTIME_MEMORY_FACTOR = 2
"""A margin on the estimated peak memory: ONNX Runtime reorders nodes and retains buffers."""
_BASELINE_BYTES_PER_VALUE = 32
_BASELINE_OPERATIONS_PER_VALUE = 100
_OPERATIONS_PER_CALL = 1_000_000
"""The overhead of one call of a policy, as multiply-adds of about the same duration."""
_MAX_UNPROBED_ROWS = 32

type CallShape = tuple[tuple[str, tuple[int, ...]], ...]
"""The name and shape of each input to one call of a policy."""


class QueryCost(NamedTuple):
    """The peak memory in bytes, and the multiply-add operations, of a whole query."""

    byte_count: float
    operation_count: float


class RowCost(NamedTuple):
    """A policy's working memory, multiply-adds and output values for each row of one call."""

    working_bytes: float
    operation_count: float
    output_value_count: float


def get_cost_key(shaped: ShapedQuery) -> object:
    """Return a key for the query `shaped` that is fast to compute and to compare.

    Two queries to the same policy have the same cost if their keys are equal.
    """
    query = shaped.query
    return (
        shaped.layout,
        shaped.leading_shape,
        query.observation.size,
        query.action_mask is not None and query.action_mask.size,
        query.state is not None and query.state.size,
        shaped.has_user_structure and [array.shape for array in query.structure.values()],
    )


def get_call_shape(shaped: ShapedQuery) -> CallShape:
    """Return the input shapes of one call for `shaped`, which determine a policy's `RowCost`.

    Without a structure, the row count is rounded up to a power of two, so that few shapes occur.
    """
    query, row_count = shaped.query, shaped.call_row_count
    if not query.structure:
        row_count = 1 << (row_count - 1).bit_length()
    shapes: dict[str, tuple[int, ...]] = {"observation": (row_count, query.observation.shape[1])}
    if query.action_mask is not None:
        shapes["action_mask"] = row_count, query.action_mask.shape[1]
    return *shapes.items(), *[(name, array.shape) for name, array in query.structure.items()]


def estimate_row_cost(policy: Policy, shape: CallShape) -> RowCost:
    """Estimate the memory, operations and output size of `policy` for one input row.

    `shape` holds the name and shape of each input of one call. If `policy` is slow, call this
    function in a worker.
    """
    shapes = dict(shape)
    row_count = shapes["observation"][0]
    if isinstance(policy, OnnxPolicy):
        from gyoji.policies.inspection import estimate_graph_cost  # Slow to import.

        peak_bytes, operation_count, output_value_count = estimate_graph_cost(policy.onnx, shapes)
        return RowCost(
            _RUNTIME_MEMORY_FACTOR * peak_bytes / row_count,
            operation_count / row_count,
            output_value_count / row_count,
        )
    value_count = sum(map(math.prod, shapes.values())) / row_count
    return RowCost(
        _BASELINE_BYTES_PER_VALUE * value_count, _BASELINE_OPERATIONS_PER_VALUE * value_count, 1
    )


def needs_probe(policy: Policy, shaped: ShapedQuery) -> bool:
    """Return whether the output size of `policy` must be measured before `shaped` is admitted.

    This is required for a large query to a policy that has no ONNX graph from which to derive the
    size.
    """
    min_row_count = shaped.call_row_count if shaped.query.structure else 1
    row_count = len(shaped.query.observation)
    return not isinstance(policy, OnnxPolicy) and row_count > max(_MAX_UNPROBED_ROWS, min_row_count)


def build_probe(shaped: ShapedQuery) -> ShapedQuery:
    """Return a query for the first row or env of `shaped`, with the minimum planning budget."""
    row_count = shaped.call_row_count if shaped.query.structure else 1
    query = replace(select_rows(shaped.query, slice(0, row_count)), budget=Budget(iterations=1))
    return replace(shaped, query=query, leading_shape=(row_count,), call_row_count=row_count)


def probe_outputs(policy: Policy, probe: ShapedQuery) -> float:
    """Run `probe`, and return the number of values that `policy` outputs for each of its rows."""
    return _count_output_values(run_query(policy, probe)) / probe.call_row_count


def compute_query_cost(shaped: ShapedQuery, row_cost: RowCost) -> QueryCost:
    """Return the memory and operation count of the whole query `shaped`.

    They cover input validation, the policy's calls at `row_cost` per row, and response encoding.
    """
    query = shaped.query
    row_count = len(query.observation)
    input_count = query.observation.size + (0 if query.state is None else query.state.size)
    if query.action_mask is not None:
        input_count += query.action_mask.size
    elif query.action_space:
        input_count += row_count * query.action_space.choice_count
    response_bytes = _RESPONSE_BYTES_PER_VALUE * row_cost.output_value_count
    if isinstance(query.action_space, Mixed):
        response_bytes += _MIXED_ACTION_BYTES
    return QueryCost(
        _INPUT_BYTES_PER_VALUE * input_count
        + shaped.call_row_count * row_cost.working_bytes
        + row_count * response_bytes,
        row_count // shaped.call_row_count * _OPERATIONS_PER_CALL
        + row_count * row_cost.operation_count,
    )


def check_query_memory(
    policy: Policy, shaped: ShapedQuery, byte_count: float, max_bytes: int
) -> None:
    """Raise `TooLargeError` if `byte_count` exceeds `max_bytes`.

    The message names `policy`, and suggests how to reduce the size of the query `shaped`.
    """
    if byte_count <= max_bytes:
        return
    row_count = len(shaped.query.observation)
    suggestion = f"at most {int(row_count * max_bytes / byte_count):,} rows a call"
    if shaped.query.structure:
        suggestion = "fewer envs, or a smaller structure"
    raise TooLargeError(
        f"observation: {row_count:,} rows need about {math.ceil(byte_count / 2**20):,} MB with "
        f"policy {policy.card.ref!r}, for the inputs, state, intermediate tensors and response; "
        f"the limit is {max_bytes >> 20:,} MB (GYOJI_MAX_ACT_MB). Send {suggestion}"
    )


def run_bounded_query(policy: Policy, shaped: ShapedQuery, max_bytes: int) -> Decision:
    """Return the decision of `policy` for `shaped`, after checking the size of its outputs.

    That size can depend on the input values, which no estimate covers.

    Raises:
        TooLargeError: Encoding the decision would need more than `max_bytes`.
    """
    decision = run_query(policy, shaped)
    response_bytes = _RESPONSE_BYTES_PER_VALUE * _count_output_values(decision)
    check_query_memory(policy, shaped, response_bytes, max_bytes)
    return decision


def _count_output_values(decision: Decision) -> int:
    return decision.action.size + (0 if decision.state is None else decision.state.size)
