"""The route `/ws`: OpenEnv's WebSocket protocol. Each connection owns one env, and closes it."""

import contextlib
from typing import Any, Literal

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import Field

from gyoji.api.limits import check_message_size
from gyoji.api.registry import SessionRegistry
from gyoji.api.responses import encode_json_chunks
from gyoji.api.routes.envs import apply_step_request
from gyoji.api.routing import get_service
from gyoji.api.schemas import Parameters
from gyoji.api.schemas.envs import EnvStepRequest, ResetRequest
from gyoji.api.sessions import EnvSession
from gyoji.core.errors import (
    CapacityError,
    ConflictError,
    EnvExpiredError,
    GyojiError,
    InvalidInputError,
    NotFoundError,
)
from gyoji.core.params import StrictModel
from gyoji.core.step import compute_team_reward
from gyoji.envs.wire import dump_json, layout_to_json, parse_json_object, step_to_json

router = APIRouter()

_ERROR_CODES: dict[type[GyojiError], str] = {
    InvalidInputError: "VALIDATION_ERROR",
    NotFoundError: "VALIDATION_ERROR",
    CapacityError: "CAPACITY_REACHED",
    EnvExpiredError: "SESSION_ERROR",
    GyojiError: "EXECUTION_ERROR",
}


class _ClientMessage(StrictModel):
    """A message from the client. Its `type` determines the schema of `data`."""

    type: Literal["reset", "step", "state", "close"]
    data: dict[str, Any] = Field(default_factory=dict)


class _ResetData(ResetRequest):
    """The data of a `reset` message, which also selects the env's `scenario` and `params`."""

    scenario: str | None = Field(None, max_length=200)
    params: Parameters | None = None
    episode_id: str | None = Field(None, max_length=255)


class _StepData(EnvStepRequest):
    """The data of a `step` message. OpenEnv's typed actions add `metadata`, which is ignored."""

    metadata: object = None


class _OpenEnvSession:
    """The state of one connection, whose env is opened in `registry` by the first reset."""

    def __init__(self, registry: SessionRegistry) -> None:
        self._registry = registry
        self._env: EnvSession | None = None
        self._episode_id: str | None = None

    async def handle_message(self, message: _ClientMessage) -> dict[str, Any]:
        """Return the response to a `message` of type `reset`, `step` or `state`.

        Raises:
            ConflictError: A `step` or `state` message precedes the first reset.
        """
        if message.type == "reset":
            return await self._reset_env(_ResetData.parse(message.data))
        if self._env is None or self._env.last_result is None:
            raise ConflictError("the env must be reset first; send a `reset` with a `scenario`")
        if message.type == "step":
            was_active = self._env.last_result.active
            result = await apply_step_request(self._env, _StepData.parse(message.data))
            reward = float(compute_team_reward(result["reward"], was_active))
            return _build_observation_message(result, reward)
        state = {
            "episode_id": self._episode_id,
            "step_count": self._env.last_result.step,
            "scenario": self._env.task_process.scenario.id,
            **layout_to_json(self._env.layout),
            **(await self._env.get_scene()).model_dump(),
        }
        return {"type": "state", "data": state}

    async def encode_response(self, response: dict[str, Any]) -> str:
        """Return `response` as JSON text, without blocking the event loop if it is large."""
        if self._env and self._env.has_large_results:
            return b"".join([chunk async for chunk in encode_json_chunks(response)]).decode()
        return dump_json(response).decode()

    def close(self) -> None:
        """Close the connection's env, if it has opened one."""
        if self._env:
            self._registry.close_session(self._env)

    async def _reset_env(self, data: _ResetData) -> dict[str, Any]:
        """Start an episode. The env is replaced only if `data` has a `scenario` or `params`."""
        env = self._env
        if env is None:
            if data.scenario is None:
                raise InvalidInputError("scenario: required in the first reset; see /v1/scenarios")
            env = self._env = await self._registry.open_env(data.scenario, data.params)
        elif data.scenario is not None or data.params is not None:
            scenario_id = data.scenario or env.task_process.scenario.id
            env = self._env = await self._registry.open_env(scenario_id, data.params, replaced=env)
        env.add_connection()
        result = await env.reset(data.seed)
        self._episode_id = data.episode_id or f"{env.task_process.scenario.id}-{result.seed}"
        return _build_observation_message(step_to_json(env.layout, result), None)


def _build_observation_message(result: dict[str, Any], reward: float | None) -> dict[str, Any]:
    done = result["metrics"] is not None
    return {"type": "observation", "data": {"observation": result, "reward": reward, "done": done}}


def _build_error_message(error: GyojiError) -> dict[str, Any]:
    code = next(code for error_type, code in _ERROR_CODES.items() if isinstance(error, error_type))
    return {"type": "error", "data": {"message": str(error), "code": code, "status": error.status}}


@router.websocket("/ws")
async def serve_openenv(socket: WebSocket) -> None:
    """Handle the OpenEnv messages on `socket` in order, until the client disconnects.

    An error is sent as a message, and does not close the connection or reset the episode.
    """
    await socket.accept()
    service = get_service(socket)
    session = _OpenEnvSession(service.sessions)
    with contextlib.closing(session), contextlib.suppress(WebSocketDisconnect):
        while (frame := await socket.receive())["type"] == "websocket.receive":
            try:
                text = frame.get("text") or frame.get("bytes") or ""
                check_message_size(text, service.settings.max_body_mb)
                message = _ClientMessage.parse(parse_json_object(text))
                if message.type == "close":
                    await socket.close()
                    break
                response = await session.handle_message(message)
            except GyojiError as error:
                response = _build_error_message(error)
            await socket.send_text(await session.encode_response(response))
