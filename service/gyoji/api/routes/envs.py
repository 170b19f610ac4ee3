"""The routes `/v1/envs` and `/v1/batches`: opening, stepping, inspecting and closing sessions."""

from typing import Any

import orjson
from fastapi import APIRouter, Request, Response

from gyoji.api.responses import ArrayResponse, stream_json
from gyoji.api.routing import ServiceDep, add_direct_route, get_service
from gyoji.api.schemas.envs import (
    BatchDescription,
    BatchResult,
    BatchStepRequest,
    CreateBatchRequest,
    CreateEnvRequest,
    EnvDescription,
    EnvStepRequest,
    EnvSummary,
    FilmRequest,
    FilmResponse,
    ResetRequest,
    StepRequest,
    StepResult,
)
from gyoji.api.sessions import BatchSession, EnvSession, Precondition, Session
from gyoji.core.scene import Map, Scene
from gyoji.envs.wire import layout_to_json, step_to_json

env_router = APIRouter(prefix="/v1/envs", tags=["envs"])
batch_router = APIRouter(prefix="/v1/batches", tags=["batches"])

type _Content = dict[str, Any] | Response


@add_direct_route(env_router, "/{env_id}/step", response_model=StepResult)
async def step_env(request: Request, body: EnvStepRequest, env_id: str) -> _Content:
    """Advance the env `env_id` by `steps` decisions, and return the result.

    The body has either `action`, with one entry per agent, or the `policy` that selects the
    actions. If `expect_step` or `expect_seed` differs from the last result, the response is 409.
    """
    env = get_service(request).sessions.get_session(EnvSession, env_id)
    return _stream_if_large(env, await apply_step_request(env, body))


@add_direct_route(env_router, "/{env_id}/reset", response_model=StepResult)
async def reset_env(request: Request, body: ResetRequest, env_id: str) -> _Content:
    """Start an episode with `seed` in the env `env_id`, and return its first result.

    If the env's worker has failed, a new worker replaces it.
    """
    env = get_service(request).sessions.get_session(EnvSession, env_id)
    return _stream_if_large(env, step_to_json(env.layout, await env.reset(body.seed)))


@add_direct_route(env_router, "/{env_id}/film", response_model=FilmResponse)
async def film_env(request: Request, body: FilmRequest, env_id: str) -> _Content:
    """Run `policy` for one decision in the env `env_id`.

    The response has the step result, and the intermediate scenes for an animation.
    """
    env = get_service(request).sessions.get_session(EnvSession, env_id)
    result, scenes = await env.record_step(body.policy)
    fragments = [orjson.Fragment(scene.model_dump_json()) for scene in scenes]
    return _stream_if_large(env, {"result": step_to_json(env.layout, result), "scenes": fragments})


@add_direct_route(env_router, "", response_model=EnvDescription, status_code=201)
async def create_env(request: Request, body: CreateEnvRequest) -> _Content:
    """Open an env of `scenario` with `params`. It must be reset before its first step."""
    sessions = get_service(request).sessions
    return _describe_session(await sessions.open_env(body.scenario, body.params))


@env_router.get("", response_model=list[EnvSummary])
async def list_envs(service: ServiceDep) -> Response:
    """List the open envs, oldest first."""
    return ArrayResponse([*map(_summarize_session, service.sessions.list_sessions(EnvSession))])


@env_router.get("/{env_id}", response_model=EnvDescription)
async def get_env(service: ServiceDep, env_id: str) -> Response:
    """Return the agents, spaces and last result of the env `env_id`."""
    return _build_description_response(service.sessions.get_session(EnvSession, env_id))


@env_router.get("/{env_id}/state")
async def get_state(service: ServiceDep, env_id: str) -> Scene:
    """Return the current state of the vehicles and signals in the env `env_id`."""
    return await service.sessions.get_session(EnvSession, env_id).get_scene()


@env_router.get("/{env_id}/map")
async def get_map(service: ServiceDep, env_id: str) -> Map:
    """Return the network geometry of the current episode of the env `env_id`."""
    return await service.sessions.get_session(EnvSession, env_id).get_map()


@env_router.post("/{env_id}/fork", response_model=EnvDescription, status_code=201)
async def fork_env(service: ServiceDep, env_id: str) -> Response:
    """Open a new env with an exact copy of the state of the env `env_id`."""
    clone = await service.sessions.fork_env(service.sessions.get_session(EnvSession, env_id))
    return _build_description_response(clone, 201)


@env_router.delete("/{env_id}", status_code=204)
async def delete_env(service: ServiceDep, env_id: str) -> None:
    """Close the env `env_id`. A step in progress is aborted."""
    service.sessions.close_session(service.sessions.get_session(EnvSession, env_id))


@add_direct_route(batch_router, "/{batch_id}/step", response_model=BatchResult)
async def step_batch(request: Request, body: BatchStepRequest, batch_id: str) -> _Content:
    """Advance every env of the batch `batch_id` by `steps` decisions, and return the results.

    The body has either `action`, with leading axes (num_envs, agent_count), or the `policy` that
    selects the actions. An env whose episode ends is reset. If `expect_step` or `expect_seed`
    differs from the last result, the response is 409.
    """
    batch = get_service(request).sessions.get_session(BatchSession, batch_id)
    return _stream_if_large(batch, await apply_step_request(batch, body))


@add_direct_route(batch_router, "/{batch_id}/reset", response_model=BatchResult)
async def reset_batch(request: Request, body: ResetRequest, batch_id: str) -> _Content:
    """Start an episode in every env of the batch `batch_id`, and return the first results.

    Episode k of env i has the seed `seed + i + k × num_envs`.
    """
    batch = get_service(request).sessions.get_session(BatchSession, batch_id)
    return _stream_if_large(batch, step_to_json(batch.layout, await batch.reset(body.seed)))


@add_direct_route(batch_router, "", response_model=BatchDescription, status_code=201)
async def create_batch(request: Request, body: CreateBatchRequest) -> _Content:
    """Open a batch of `num_envs` envs of `scenario` with `params`.

    The envs are stepped together, in parallel. The batch must be reset before its first step.
    """
    sessions = get_service(request).sessions
    return _describe_session(await sessions.open_batch(body.scenario, body.params, body.num_envs))


@batch_router.get("", response_model=list[EnvSummary])
async def list_batches(service: ServiceDep) -> Response:
    """List the open batches, oldest first."""
    return ArrayResponse([*map(_summarize_session, service.sessions.list_sessions(BatchSession))])


@batch_router.get("/{batch_id}", response_model=BatchDescription)
async def get_batch(service: ServiceDep, batch_id: str) -> Response:
    """Return the agents, spaces and last result of the batch `batch_id`."""
    return _build_description_response(service.sessions.get_session(BatchSession, batch_id))


@batch_router.delete("/{batch_id}", status_code=204)
async def delete_batch(service: ServiceDep, batch_id: str) -> None:
    """Close the batch `batch_id`. A step in progress is aborted."""
    service.sessions.close_session(service.sessions.get_session(BatchSession, batch_id))


async def apply_step_request(session: Session[Any], body: StepRequest) -> dict[str, Any]:
    """Step `session` with the action or policy in `body`, and return the result as JSON data."""
    expected = Precondition(body.expect_step, body.expect_seed)
    if body.policy is None:
        result = await session.step(body.action, body.steps, expected)
    else:
        result = await session.run_policy(body.policy, body.steps, expected)
    return step_to_json(session.layout, result)


def _stream_if_large(session: Session[Any], content: dict[str, Any]) -> _Content:
    """Return `content` unchanged, or as a streaming response if `session` has large results."""
    return stream_json(content) if session.has_large_results else content


def _build_description_response(session: Session[Any], status: int = 200) -> Response:
    build_response = stream_json if session.has_large_results else ArrayResponse
    return build_response(_describe_session(session), status)


def _summarize_session(session: Session[Any]) -> dict[str, Any]:
    """Return the entry for `session` in a list of envs or batches."""
    return {
        "id": session.id,
        "scenario": session.task_process.scenario.id,
        "params": session.layout.dump_params(session.task_process.params),
        "num_envs": session.env_count,
        "idle_s": round(session.idle_s, 3),
    }


def _describe_session(session: Session[Any]) -> dict[str, Any]:
    """Return the summary, the layout and the last result of `session`."""
    last = session.last_result and step_to_json(session.layout, session.last_result)
    return {**_summarize_session(session), **layout_to_json(session.layout), "last": last}
