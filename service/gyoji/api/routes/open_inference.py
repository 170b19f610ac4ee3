"""The routes `/v2`: the Open Inference Protocol, with Triton's binary tensor extension.

The protocol has its own specification, so the OpenAPI document omits these routes.
"""

import math
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field

from gyoji.api.routes.probes import get_health, get_readiness
from gyoji.api.routing import ServiceDep, get_service
from gyoji.api.schemas import Seed
from gyoji.core.arrays import Array, to_numeric_array
from gyoji.core.errors import InvalidInputError, describe_unknown_name
from gyoji.core.layout import Layout
from gyoji.core.params import StrictModel
from gyoji.core.policy import Decision, Policy, RawQuery
from gyoji.envs.wire import dump_json, parse_json_object
from gyoji.policies.model import OnnxPolicy

router = APIRouter(prefix="/v2", include_in_schema=False)

_JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
_ROW_INPUT_NAMES = ("observation", "action_mask", "state")
_OUTPUT_NAMES = ("action", "next_state")
_DTYPE_BY_DATATYPE = {
    "BOOL": np.dtype("?"),
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
}
_DATATYPE_BY_DTYPE = {dtype: datatype for datatype, dtype in _DTYPE_BY_DATATYPE.items()}


class _ProtocolMessage(StrictModel):
    """A part of a request. Unknown keys are ignored, since the protocol has optional extensions."""

    model_config = ConfigDict(extra="ignore")


class _TensorParameters(_ProtocolMessage):
    """The byte length of a binary input, or whether an output is requested as binary."""

    binary_data_size: int | None = Field(None, ge=0)
    binary_data: bool | None = None


class _InputTensor(_ProtocolMessage):
    """An input array. Its values are in `data`, flat or nested, or in the bytes after the JSON."""

    name: str = Field(max_length=200)
    shape: list[Annotated[int, Field(ge=1, lt=2**31)]] = Field(max_length=8)
    datatype: str = Field(max_length=20)
    data: object = None
    parameters: _TensorParameters = _TensorParameters()


class _RequestedOutput(_ProtocolMessage):
    """The `name` of an output to include in the response, and its encoding."""

    name: str = Field(max_length=200)
    parameters: _TensorParameters = _TensorParameters()


class _InferParameters(_ProtocolMessage):
    """The options of `act`. `params` is JSON text, since the protocol allows only scalars here."""

    binary_data_output: bool = False
    scenario: str | None = Field(None, max_length=200)
    params: str = "{}"
    sample: bool = False
    seed: Seed | None = None


class _InferRequest(_ProtocolMessage):
    """The JSON part of an inference request. Without `outputs`, all outputs are returned."""

    id: str | None = None
    inputs: list[_InputTensor] = Field(max_length=64)
    outputs: list[_RequestedOutput] | None = Field(None, max_length=64)
    parameters: _InferParameters = _InferParameters()


router.get("/health/live")(get_health)
router.get("/health/ready")(get_readiness)


@router.post("/models/{name}/infer")
@router.post("/models/{name}/versions/{version}/infer")
async def run_inference(request: Request) -> Response:
    """Run the policy `name` on the `inputs` tensors, and return the requested `outputs`.

    `name` and the optional `version` are path parameters of `request`. The tensors have the same
    shapes as the arrays of `act`.
    """
    service, policy = get_service(request), _resolve_policy(request)
    content = await request.body()
    json_length = _parse_json_length(request, content)
    body = _InferRequest.parse(parse_json_object(content[:json_length]))
    layout = None
    if body.parameters.scenario is not None:
        params = parse_json_object(body.parameters.params, "params")
        layout = await service.inference.resolve_layout(policy, body.parameters.scenario, params)
    read_inputs = partial(_read_inputs, policy, body, memoryview(content)[json_length:], layout)
    encode_decision = partial(_encode_decision, policy, body)
    return await service.inference.handle_query(policy, read_inputs, len(content), encode_decision)


@router.get("")
async def get_server_metadata() -> dict[str, Any]:
    """Return the server's name, version and supported protocol extensions."""
    return {"name": "gyoji", "version": version("gyoji"), "extensions": ["binary_tensor_data"]}


@router.get("/models/{name}/ready")
@router.get("/models/{name}/versions/{version}/ready")
def get_model_readiness(request: Request) -> dict[str, Any]:
    """Report that the policy is ready, which is true of every stored policy.

    Its `name` and optional `version` are path parameters of `request`.
    """
    return {"name": _resolve_policy(request).card.name, "ready": True}


@router.get("/models/{name}")
@router.get("/models/{name}/versions/{version}")
def get_model_metadata(request: Request, service: ServiceDep) -> dict[str, Any]:
    """Return the versions of an ONNX policy, and the types and shapes of its tensors.

    Its `name` and optional `version` are path parameters of `request`.
    """
    policy = _resolve_policy(request)
    if not isinstance(policy, OnnxPolicy):
        raise InvalidInputError(
            f"policy {policy.card.ref!r} is a baseline and has no metadata; `infer` accepts it"
        )
    import onnx

    def describe_tensor(value: onnx.ValueInfoProto) -> dict[str, Any]:
        tensor = value.type.tensor_type
        datatype = _DATATYPE_BY_DTYPE[onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)]
        shape = [axis.dim_value or -1 for axis in tensor.shape.dim]  # -1 is a dynamic axis.
        return {"name": value.name, "datatype": datatype, "shape": shape}

    # The file is only parsed: loading an uploaded model into ONNX Runtime could execute its graph.
    graph = onnx.load_model_from_string(policy.onnx).graph
    constants = {tensor.name for tensor in graph.initializer}
    return {
        "name": policy.card.name,
        "versions": [str(card.version) for card in service.catalog.list_versions(policy.card.name)],
        "platform": "onnx_onnxv1",
        "inputs": [describe_tensor(value) for value in graph.input if value.name not in constants],
        "outputs": [describe_tensor(out) for out in graph.output if out.name in _OUTPUT_NAMES],
    }


def _resolve_policy(request: Request) -> Policy:
    """Return the policy in the path of `request`, whose version is a number or an alias."""
    ref = "@".join(request.path_params.values())
    policy = get_service(request).catalog.get_policy(ref)
    if policy.card.env_only:
        raise InvalidInputError(f"policy {ref!r} runs only inside a simulation, and is not a model")
    return policy


def _parse_json_length(request: Request, content: bytes) -> int:
    """Return the length of the JSON prefix of `content`, from the headers of `request`."""
    header = request.headers.get(_JSON_LENGTH_HEADER, str(len(content)))
    if not (header.isdecimal() and len(header) < 12 and int(header) <= len(content)):
        raise InvalidInputError(f"{_JSON_LENGTH_HEADER}: must be from 0 to the body's length")
    return int(header)


def _read_inputs(
    policy: Policy, body: _InferRequest, binary: memoryview, layout: Layout | None
) -> RawQuery:
    """Return the query for `policy` that the tensors in `body` and `binary` define.

    Tensors other than `observation`, `action_mask` and `state` form the structure. `layout` is that
    of the requested scenario, or None.
    """
    arrays = _decode_tensors(body.inputs, binary)
    structure_names = [name for name in arrays if name not in _ROW_INPUT_NAMES]
    if structure_names and not policy.card.structure:
        raise InvalidInputError(
            describe_unknown_name("input", structure_names[0], _ROW_INPUT_NAMES)
        )
    if "observation" not in arrays:
        raise InvalidInputError("inputs: `observation` is required")
    observation, mask, state = (arrays.pop(name, None) for name in _ROW_INPUT_NAMES)
    options = body.parameters
    return RawQuery(observation, mask, state, arrays, layout, options.sample, options.seed)


def _decode_tensors(tensors: Sequence[_InputTensor], binary: memoryview) -> dict[str, Array]:
    """Decode `tensors` to arrays of their declared shapes, keyed by name.

    The values of binary tensors are read consecutively from `binary`.
    """
    arrays: dict[str, Array] = {}
    offset = 0
    for tensor in tensors:
        name, byte_count = tensor.name, tensor.parameters.binary_data_size
        if name in arrays:
            raise InvalidInputError(f"inputs: {name} occurs twice")
        if (dtype := _DTYPE_BY_DATATYPE.get(tensor.datatype)) is None:
            raise InvalidInputError(
                describe_unknown_name("datatype", tensor.datatype, _DTYPE_BY_DATATYPE)
            )
        if byte_count is None:
            values = to_numeric_array(name, tensor.data)
        elif byte_count % dtype.itemsize or offset + byte_count > len(binary):
            raise InvalidInputError(f"{name}: binary_data_size does not match the bytes sent")
        else:
            values = np.frombuffer(binary[offset : offset + byte_count], dtype)
            offset += byte_count
            if dtype.kind == "b" and values.view(np.uint8).max(initial=0) > 1:
                raise InvalidInputError(f"{name}: every byte of a BOOL tensor must be 0 or 1")
            values = np.require(values, requirements=["ALIGNED"])
        if values.size != math.prod(tensor.shape):
            raise InvalidInputError(
                f"{name}: {values.size} values do not match shape {tensor.shape}"
            )
        arrays[name] = values.reshape(tensor.shape)
    return arrays


def _encode_decision(policy: Policy, body: _InferRequest, decision: Decision) -> Response:
    """Encode the `decision` of `policy` as a response with the outputs requested in `body`."""
    arrays = {"action": decision.action}
    if decision.state is not None:
        arrays["next_state"] = decision.state
    outputs, binary = _encode_tensors(arrays, body)
    content: dict[str, Any] = {"model_name": policy.card.name, "outputs": outputs}
    if policy.card.version is not None:
        content["model_version"] = str(policy.card.version)
    if body.id is not None:
        content["id"] = body.id
    json_bytes = dump_json(content)
    if not binary:
        return Response(json_bytes, media_type="application/json")
    headers = {_JSON_LENGTH_HEADER: str(len(json_bytes))}
    return Response(json_bytes + binary, 200, headers, "application/octet-stream")


def _encode_tensors(
    arrays: dict[str, Array], body: _InferRequest
) -> tuple[list[dict[str, Any]], bytes]:
    """Encode the `arrays` that `body` requests, each with its own shape, as output tensors.

    Returns:
        The JSON entry of each tensor, and the concatenated bytes of the binary ones.
    """
    requested = {output.name: output.parameters.binary_data for output in body.outputs or ()}
    tensors, binary = [], b""
    for name, is_binary in (requested or dict.fromkeys(arrays)).items():
        if name not in arrays:
            raise InvalidInputError(describe_unknown_name("output", name, arrays))
        array = arrays[name]
        datatype = _DATATYPE_BY_DTYPE[array.dtype]
        tensor: dict[str, Any] = {"name": name, "datatype": datatype, "shape": array.shape}
        if body.parameters.binary_data_output if is_binary is None else is_binary:
            tensor["parameters"] = {"binary_data_size": array.nbytes}
            binary += array.tobytes()
        else:
            tensor["data"] = array.ravel()
        tensors.append(tensor)
    return tensors, binary
