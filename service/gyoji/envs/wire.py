"""The wire formats that the server and its Python client share: JSON, and packed step results."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
import orjson
from pydantic import TypeAdapter

from gyoji.core.arrays import Array
from gyoji.core.errors import ConflictError, InvalidInputError
from gyoji.core.layout import Layout
from gyoji.core.spaces import ActionSpace, Box, Mixed
from gyoji.core.step import RECORD_FIELDS, Axis, BatchStep, Step

PACKED_VERSION = "1"
"""The version of the step stream's messages and of `Layout.record`. Increment it on any change."""
DEFAULT_PACKED_VERSION = "1"
"""The version that is assumed for a peer that sends no `PACKED_VERSION_HEADER`."""
PACKED_VERSION_HEADER = "Gyoji-Packed-Version"
"""The header of the WebSocket handshake in which each side states its version."""

type StreamMethod = Literal["reset", "step"]
type PackedStep = tuple[bytes, Any, list[tuple[int, bytes]]]
"""The record, the metrics of an env or a batch, and `(env index, final observation)` pairs."""

_MAX_VALUES_PER_PIECE = 1 << 16


def dump_json(value: object) -> bytes:
    """Encode `value`, which may contain numpy arrays of any shape, as JSON.

    A float32 is written with the fewest digits that round-trip.
    """
    return orjson.dumps(value, _convert_array, orjson.OPT_SERIALIZE_NUMPY)


def iterate_json(value: object) -> Iterator[bytes]:
    """Yield the text of `dump_json(value)` in pieces, so that no large array is encoded at once."""
    if isinstance(value, dict) and value:
        for index, (key, entry) in enumerate(value.items()):
            yield (b"," if index else b"{") + dump_json(key) + b":"
            yield from iterate_json(entry)
        yield b"}"
    elif isinstance(value, list | np.ndarray) and _needs_splitting(value):
        entry_size = value[0].size if isinstance(value, np.ndarray) else _MAX_VALUES_PER_PIECE
        stride = max(_MAX_VALUES_PER_PIECE // entry_size, 1)
        for start in range(0, len(value), stride):
            yield b"," if start else b"["
            if stride == 1:
                yield from iterate_json(value[start])
            else:
                yield dump_json(value[start : start + stride])[1:-1]
        yield b"]"
    else:
        yield dump_json(value)


def parse_json_object(text: bytes | str, field: str = "the body") -> dict[str, Any]:
    """Parse `text` as a JSON object, or raise an `InvalidInputError` that names `field`."""
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise InvalidInputError(
            f"{field} is not valid JSON (NaN and Infinity are not allowed): {error}"
        ) from None
    if not isinstance(value, dict):
        raise InvalidInputError(f"{field} must be a JSON object")
    return value


def _needs_splitting(value: list[Any] | Array) -> bool:
    if isinstance(value, np.ndarray):
        return value.size > _MAX_VALUES_PER_PIECE
    return any(isinstance(entry, np.ndarray) for entry in value)


def _convert_array(array: Array) -> object:
    """Convert an `array` that orjson cannot serialize to a value that it can.

    A 0-d array becomes a Python scalar, and a strided field of a batch becomes a contiguous copy.
    """
    return array.tolist() if array.flags.c_contiguous else array.copy()


def layout_to_json(layout: Layout) -> dict[str, Any]:
    """Convert `layout` to the fields of an env's description, which `dump_json` can encode."""
    return {
        "agents": layout.agents,
        "observation_space": layout.observation_space.model_dump(),
        "observation_names": layout.observation_names,
        "action_space": layout.action_space.model_dump(),
        "structure": dict(layout.structure),
        "structure_types": {
            name: {"dtype": array.dtype.name, "shape": array.shape}
            for name, array in layout.structure.items()
        },
        "observation_sizes": layout.observation_sizes,
        "action_sizes": layout.action_sizes,
        "reward_terms": layout.reward_terms,
        "history": layout.history,
    }


def layout_from_json(description: Mapping[str, Any]) -> Layout:
    """Return the layout in the parsed `description` of an env or a batch."""
    observation_sizes, action_sizes = description["observation_sizes"], description["action_sizes"]
    return Layout(
        agents=tuple(description["agents"]),
        observation_space=Box.model_validate(description["observation_space"]),
        observation_names=tuple(description["observation_names"]),
        action_space=TypeAdapter(ActionSpace).validate_python(description["action_space"]),
        structure={
            name: np.array(description["structure"][name], spec["dtype"]).reshape(spec["shape"])
            for name, spec in description["structure_types"].items()
        },
        observation_sizes=None if observation_sizes is None else tuple(observation_sizes),
        action_sizes=None if action_sizes is None else tuple(action_sizes),
        reward_terms=tuple(description["reward_terms"]),
        history=description["history"],
    )


def action_to_json(space: ActionSpace | None, action: Array) -> Any:
    """Convert `action`, of shape (..., *space.shape), to a value that `dump_json` can encode.

    If `space` is `Mixed`, each row becomes a `{choice, values}` dict. Any other action is returned
    unchanged.
    """
    return space.to_json(action) if isinstance(space, Mixed) else action


def action_from_json(action: Any) -> Any:
    """Convert the parsed JSON `action` to nested lists of numbers with the same leading axes.

    Each `{choice, values}` dict becomes the row `[choice, *values]`.
    """
    if isinstance(action, dict):
        return [action["choice"], *action["values"]]
    return [action_from_json(entry) for entry in action] if isinstance(action, list) else action


def _split_reward_terms(layout: Layout, terms: Array) -> dict[str, Array]:
    """Split `terms` of shape (..., term_count, agent_count) by the term names of `layout`."""
    return {name: terms[..., row, :] for row, name in enumerate(layout.reward_terms)}


_AXIS_ENCODERS: dict[Axis, Callable[[Layout, Array], object]] = {
    "term": _split_reward_terms,
    "choice": lambda _, mask: mask if mask.shape[-1] else None,
    "action": lambda layout, action: action_to_json(layout.action_space, action),
}
"""The JSON form of a field with one of these axes. All other fields are nested lists."""
_FIELD_NAMES = [field.name for field in RECORD_FIELDS]
_FIELD_ENCODERS = [
    (field.name, encode)
    for field in RECORD_FIELDS
    for axis, encode in _AXIS_ENCODERS.items()
    if axis in field.axes
]


def step_to_json(layout: Layout, step: Step | BatchStep) -> dict[str, Any]:
    """Convert the result `step` of an env or a batch with `layout` to a dict for `dump_json`."""
    record = step.record
    result: dict[str, Any] = {name: record[name] for name in _FIELD_NAMES}
    for name, encode in _FIELD_ENCODERS:
        result[name] = encode(layout, result[name])
    result["metrics"], result["policy"] = step.metrics, step.policy
    if isinstance(step, BatchStep):
        result["final_observation"] = [step.final_observation.get(i) for i in range(len(record))]
    return result


def check_packed_versions(client_version: str, server_version: str) -> None:
    """Raise `ConflictError` unless `client_version` equals `server_version`."""
    if client_version != server_version:
        raise ConflictError(
            f"the client uses version {client_version:.20} of the packed step format, but the "
            f"server uses version {server_version:.20}; install the same release of gyoji on both"
        )


def pack_step(step: Step | BatchStep) -> PackedStep:
    """Return `step` as values for MessagePack, with its arrays as raw bytes."""
    finals = step.final_observation if isinstance(step, BatchStep) else {}
    final_bytes = [(index, observation.tobytes()) for index, observation in finals.items()]
    return step.record.tobytes(), step.metrics, final_bytes


def unpack_step(layout: Layout, packed: PackedStep) -> Step:
    """Decode `packed`, from `pack_step`, to the result of an env with `layout`."""
    record, metrics, _ = packed
    return Step(np.ndarray((), layout.record, bytearray(record)), metrics)


def unpack_batch_step(layout: Layout, packed: PackedStep) -> BatchStep:
    """Decode `packed`, from `pack_step`, to the result of a batch with `layout`."""
    records, metrics, final_bytes = packed
    dtype = layout.record["observation"]
    finals = {i: np.ndarray(dtype.shape, dtype.base, bytearray(data)) for i, data in final_bytes}
    return BatchStep(np.frombuffer(bytearray(records), layout.record), metrics, finals)
