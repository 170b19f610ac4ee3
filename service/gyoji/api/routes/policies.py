"""The routes `/v1/policies`: querying policies, and managing their versions and aliases."""

from typing import Annotated

from fastapi import APIRouter, Depends, File, Form, Query, Request, Response, UploadFile
from pydantic import BaseModel, Field, SkipValidation

from gyoji.api.routing import ServiceDep, acquire_upload_slot, add_direct_route, get_service
from gyoji.api.schemas import AgentAction, Mask, Parameters, Rows, Seed, Structure, declare_examples
from gyoji.core.card import Card
from gyoji.core.errors import InvalidInputError
from gyoji.core.params import StrictModel
from gyoji.core.policy import Budget, Decision, RawQuery
from gyoji.envs.wire import action_to_json, dump_json, parse_json_object
from gyoji.policies.inference import get_action_space
from gyoji.workers.model_upload import MAX_MODEL_BYTES, upload_model

act_router = APIRouter(prefix="/v1/policies", tags=["policies"])
"""Separate from `router`, so that `act` is matched before all other routes."""
router = APIRouter(prefix="/v1/policies", tags=["policies"])

_BINARY_MEDIA_TYPE = "application/octet-stream"


class ActRequest(StrictModel):
    """A policy's inputs. Arrays have the shape [n], [rows, n] or [envs, agents, n]."""

    model_config = declare_examples({"observation": [[0.2, 0.0, 0.1]]})

    # `build_query` validates the arrays, much faster than pydantic and with their expected shapes.
    observation: SkipValidation[Rows | list[Rows] | list[float]]
    action_mask: SkipValidation[Mask | list[Mask] | list[bool] | None] = None
    state: SkipValidation[Rows | list[Rows] | list[float] | None] = Field(
        None, description="The previous response's `state`. Null or zeros is the initial state."
    )
    structure: Structure | None = None
    scenario: str | None = Field(
        None, max_length=200, description="The scenario that provides the structure and the spaces."
    )
    params: Parameters | None = None
    sample: bool = Field(False, description="Whether to sample from a stochastic policy.")
    seed: Seed | None = Field(None, description="Makes the policy's sampling reproducible.")
    budget: Budget | None = None


class ActResponse(BaseModel):
    """A policy's actions and next state, with the leading axes of the observation."""

    model_config = declare_examples({"action": [[0.03]], "state": None, "policy": "my-ring@3"})

    action: list[AgentAction] | list[list[AgentAction]] | AgentAction
    state: Rows | list[Rows] | list[float] | None
    policy: str = Field(description="The policy version that computed the actions.")


class SetAliasRequest(StrictModel):
    """The `version` that an alias will resolve to."""

    model_config = declare_examples({"version": 3})

    version: int = Field(ge=1, le=10**9)


@add_direct_route(act_router, "/{ref}/act", response_model=ActResponse)
async def act(request: Request, body: ActRequest, ref: str) -> Response:
    """Return the actions of the policy `ref` for `observation`.

    `observation` has the shape (features,), (rows, features) or (envs, agents, features).
    `action_mask`, `state` and the returned actions have the same leading axes. The server keeps no
    state, so send the previous response's `state` with the next request.
    """
    service = get_service(request)
    policy = service.catalog.get_policy(ref)
    layout = None
    if body.scenario is not None:
        layout = await service.inference.resolve_layout(policy, body.scenario, body.params or {})
    elif body.params:
        raise InvalidInputError("params: requires `scenario`")
    inputs = RawQuery(
        body.observation,
        body.action_mask,
        body.state,
        body.structure,
        layout,
        body.sample,
        body.seed,
        body.budget,
    )

    def encode_decision(decision: Decision) -> Response:
        action = action_to_json(get_action_space(policy.card, layout), decision.action)
        content = {"action": action, "state": decision.state, "policy": policy.card.ref}
        return Response(dump_json(content), media_type="application/json")

    body_bytes = request.scope["body_bytes"]
    return await service.inference.handle_query(policy, lambda: inputs, body_bytes, encode_decision)


@router.get("")
def list_policies(
    service: ServiceDep,
    scenario: Annotated[str | None, Query(description="List only compatible policies.")] = None,
) -> list[Card]:
    """List the card of each policy's latest version, optionally only those for `scenario`."""
    return service.catalog.list_cards(
        None if scenario is None else service.catalog.get_scenario(scenario)
    )


@router.post("", status_code=201, dependencies=[Depends(acquire_upload_slot)])
def upload_policy(
    service: ServiceDep,
    name: Annotated[str, Form(examples=["my-ring"])],
    scenario: Annotated[str, Form(examples=["ring"])],
    file: Annotated[UploadFile, File(description="An ONNX model.")],
    params: Annotated[str, Form(description="Required scenario parameters, as JSON.")] = "{}",
    description: Annotated[str, Form(max_length=2000)] = "",
) -> Card:
    """Validate the ONNX model `file`, store it as a new version of `name`, and return its card.

    The model is checked against the spaces of `scenario` with the JSON parameters `params`.
    `description` is stored on the card.
    """
    overrides = parse_json_object(params, "params")
    onnx = file.file.read(MAX_MODEL_BYTES + 1)  # The extra byte reveals an oversized model.
    pool, catalog = service.pool, service.catalog
    target_scenario = catalog.get_scenario(scenario)
    return upload_model(pool, catalog, name, target_scenario, overrides, onnx, description)


@router.get("/{ref}")
def get_policy(service: ServiceDep, ref: str) -> Card:
    """Return the card of `ref`, which is `name` (the latest version), `name@3` or `name@alias`."""
    return service.catalog.get_card(ref)


@router.delete("/{ref}", status_code=204)
def delete_policy(service: ServiceDep, ref: str) -> None:
    """Delete `ref`: all versions (`name`), one version (`name@3`) or an alias (`name@alias`)."""
    service.catalog.remove_policy(ref)


@router.get("/{name}/versions")
def list_versions(service: ServiceDep, name: str) -> list[Card]:
    """List the card of every version of the policy `name`."""
    return service.catalog.list_versions(name)


@router.get("/{name}/aliases")
def list_aliases(service: ServiceDep, name: str) -> dict[str, int]:
    """Return the version number of each alias of the policy `name`."""
    return service.catalog.get_aliases(name)


@router.put("/{name}/aliases/{alias}")
def set_alias(service: ServiceDep, name: str, alias: str, body: SetAliasRequest) -> Card:
    """Set the `alias` of the policy `name` to `version`, effective from the next request."""
    return service.catalog.set_alias(f"{name}@{body.version}", alias)


@router.get(
    "/{ref}/export", response_class=Response, responses={200: {"content": {_BINARY_MEDIA_TYPE: {}}}}
)
def export_policy(
    service: ServiceDep, ref: str, format: Annotated[str, Query(pattern="^[a-z]{1,20}$")] = "onnx"
) -> Response:
    """Download the policy `ref` in `format`, which is one of the `formats` on its card."""
    card = service.catalog.get_card(ref)
    content = service.catalog.export_policy(card.ref, f".{format}")
    headers = {"Content-Disposition": f'attachment; filename="{card.ref}.{format}"'}
    return Response(content, headers=headers, media_type=_BINARY_MEDIA_TYPE)
