"""The Python client of a gyoji server: remote envs, batches and policies.

They have the methods of their local counterparts, and raise the same exceptions.
"""

import contextlib
import os
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import httpx
import msgpack
import numpy as np
from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection, connect

from gyoji.core.arrays import Array, to_numeric_array
from gyoji.core.card import Card
from gyoji.core.episode import resolve_seed
from gyoji.core.errors import (
    ConflictError,
    EnvExpiredError,
    GyojiError,
    InvalidInputError,
    NotFoundError,
    UnavailableError,
    get_error_class,
)
from gyoji.core.policy import Budget, Decision, RawQuery
from gyoji.core.scene import Map, Scene
from gyoji.core.step import BatchStep, Step
from gyoji.envs import wire

_TIMEOUT_S = 600.0
_RETRY_DELAYS_S = (0.0, 0.1, 0.5, 2.0)


class Client:
    """A client that sends JSON requests to the server at `url` over a keep-alive connection.

    `token` defaults to `GYOJI_TOKEN`. Raises `InvalidInputError` unless `url` is HTTP or HTTPS.
    """

    def __init__(self, url: str, token: str | None) -> None:
        if not url.startswith(("http://", "https://")):
            raise InvalidInputError(f"url: must begin with http:// or https://, not {url!r}")
        token = token or os.environ.get("GYOJI_TOKEN")
        self.url = url.rstrip("/")
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._http = httpx.Client(
            base_url=self.url,
            headers=self.headers | {"Content-Type": "application/json"},
            timeout=httpx.Timeout(_TIMEOUT_S, connect=10),
        )

    def send_request(self, method: str, path: str, body: object = None) -> Any:
        """Send `body` as JSON to `path` with the HTTP `method`, and return the parsed response.

        Raises:
            UnavailableError: The server cannot be reached, or is not a gyoji server.
            GyojiError: The subclass that matches the status of the server's error response.
        """
        try:
            content = None if body is None else wire.dump_json(body)
            response = self._http.request(method, path, content=content)
        except httpx.TransportError as error:
            raise UnavailableError(f"{self.url} cannot be reached: {error}") from None
        if response.is_success:
            return response.json() if response.content else None
        if response.headers.get("Content-Type") != "application/problem+json":
            raise UnavailableError(
                f"{self.url} returned status {response.status_code} without a gyoji error body"
            )
        raise get_error_class(response.status_code)(response.json()["detail"])

    def close(self) -> None:
        """Close the connection."""
        self._http.close()


class StepStream:
    """A WebSocket connection to the env or batch at `path` on the server of `client`.

    Each call has a sequence number, and is resent if the connection fails. The server detects the
    repeated number, and does not apply the call twice.
    """

    def __init__(self, client: Client, path: str) -> None:
        self._url = f"ws{client.url.removeprefix('http')}{path}/stream"
        self._headers = client.headers | {wire.PACKED_VERSION_HEADER: wire.PACKED_VERSION}
        self._socket: ClientConnection | None = None
        self._exit_stack = contextlib.ExitStack()
        self._call_count = 0

    def call_method(self, method: wire.StreamMethod, argument: int | bytes) -> wire.PackedStep:
        """Call `method` with `argument`, a seed or an action's bytes, and return the result.

        Raises:
            UnavailableError: The server cannot be reached.
            ConflictError: The server has another `PACKED_VERSION`.
        """
        self._call_count += 1
        request = msgpack.packb([self._call_count, method, argument])
        status, result = msgpack.unpackb(self._send_with_retries(request))
        if status != 200:
            raise get_error_class(status)(result)
        packed: wire.PackedStep = result
        return packed

    def close(self) -> None:
        """Close the connection. The next call opens another."""
        self._socket = None
        self._exit_stack.close()

    def _send_with_retries(self, request: bytes) -> bytes:
        for delay_s in _RETRY_DELAYS_S:
            try:
                return self._send_request(request)
            except (OSError, WebSocketException) as error:
                cause = error
                time.sleep(delay_s)
        raise UnavailableError(f"{self._url} cannot be reached: {cause}")

    def _send_request(self, request: bytes) -> bytes:
        try:
            socket = self._socket = self._socket or self._open_socket()
            socket.send(request)
            return socket.recv(decode=False)
        except BaseException:
            self.close()  # Also on Ctrl-C, or the next call would receive this call's reply.
            raise

    def _open_socket(self) -> ClientConnection:
        socket = self._exit_stack.enter_context(
            connect(self._url, additional_headers=self._headers, compression=None, max_size=None)
        )
        assert socket.response
        headers = socket.response.headers
        server_version = headers.get(wire.PACKED_VERSION_HEADER, wire.DEFAULT_PACKED_VERSION)
        wire.check_packed_versions(wire.PACKED_VERSION, server_version)
        return socket


class _ServerResource:
    """An env or a batch that `client` creates by posting `body` to the path `collection`.

    It is deleted on the server when this object is garbage-collected.
    """

    def __init__(self, client: Client, collection: str, body: Mapping[str, Any]) -> None:
        description = client.send_request("POST", collection, body)
        self.path = f"{collection}/{description['id']}"
        self.stream = StepStream(client, self.path)
        # This also runs at exit, so that an unclosed env does not hold the server's capacity.
        self.finalizer = weakref.finalize(
            self, _delete_resource, client, self.stream, self.path, os.getpid()
        )
        self.layout = wire.layout_from_json(description)


def _delete_resource(client: Client, stream: StepStream, path: str, owner_pid: int) -> bool:
    """Delete the resource at `path` through `client`, close `stream`, and return True.

    In a fork of the process `owner_pid`, which shares that process's sockets, only return False.
    """
    if os.getpid() != owner_pid:
        return False
    with contextlib.suppress(GyojiError):  # It may have expired, or the server may have stopped.
        client.send_request("DELETE", path)
    stream.close()
    return True


class _RemoteBackend:
    """The base class of `RemoteEnv` and `RemoteBatch`, which owns the server's resource."""

    def __init__(self, client: Client, collection: str, body: Mapping[str, Any]) -> None:
        _check_finite(body["params"])
        self._client, self._collection, self._body = client, collection, body
        self._is_closed = False
        self._resource = _ServerResource(client, collection, body)
        self.layout = self._resource.layout

    def close(self) -> None:
        """Delete the env on the server. In a fork of the process that created it, do nothing."""
        self._is_closed = True
        if self._resource.finalizer():
            self._client.close()

    def _send_reset(self, seed: int | None) -> wire.PackedStep:
        """Reset with `seed`. An env that expired, or whose server restarted, is created again."""
        seed = resolve_seed(seed)
        try:
            return self._resource.stream.call_method("reset", seed)
        except NotFoundError, EnvExpiredError:
            if self._is_closed:
                raise
        self._resource.finalizer()
        self._resource = _ServerResource(self._client, self._collection, self._body)
        actual, expected = map(wire.layout_to_json, (self._resource.layout, self.layout))
        if wire.dump_json(actual) != wire.dump_json(expected):
            self._resource.finalizer()
            raise ConflictError(
                f"scenario {self._body['scenario']!r} has different agents, spaces or structure on "
                "the server than when this env was created; create a new env"
            )
        return self._resource.stream.call_method("reset", seed)

    def _send_step(self, action: object, *env_axis: int) -> wire.PackedStep:
        shape = (*env_axis, len(self.layout.agents))
        action_bytes = self.layout.action_space.check_action(action, shape).tobytes()
        try:
            return self._resource.stream.call_method("step", action_bytes)
        except NotFoundError as error:
            hint = "it was closed" if self._is_closed else "the server may have restarted; reset it"
            raise EnvExpiredError(f"{error}: {hint}") from None


class RemoteEnv(_RemoteBackend):
    """An `EnvBackend` for `scenario` with `params` on the server of `client`."""

    def __init__(self, client: Client, scenario: str, params: Mapping[str, Any]) -> None:
        super().__init__(client, "/v1/envs", {"scenario": scenario, "params": params})

    def reset(self, seed: int | None = None) -> Step:
        """Start an episode with `seed`, or a random seed if None, and return its first result."""
        return wire.unpack_step(self.layout, self._send_reset(seed))

    def step(self, action: object) -> Step:
        """Apply `action`, of shape (agent_count, *action_space.shape)."""
        return wire.unpack_step(self.layout, self._send_step(action))

    def get_map(self) -> Map:
        """Return the road network of the current episode."""
        return Map.model_validate(self._client.send_request("GET", f"{self._resource.path}/map"))

    def get_scene(self) -> Scene:
        """Return the current state of the traffic."""
        path = f"{self._resource.path}/state"
        return Scene.model_validate(self._client.send_request("GET", path))


class RemoteBatch(_RemoteBackend):
    """A `VectorEnvBackend` of `env_count` envs on the server of `client`.

    Every env runs `scenario` with `params`.
    """

    def __init__(
        self, client: Client, scenario: str, params: Mapping[str, Any], env_count: int
    ) -> None:
        body = {"scenario": scenario, "params": params, "num_envs": env_count}
        super().__init__(client, "/v1/batches", body)
        self._env_count = env_count

    def reset(self, seed: int | None = None) -> BatchStep:
        """Start an episode in every env, with consecutive seeds from `seed` (random if None)."""
        return wire.unpack_batch_step(self.layout, self._send_reset(seed))

    def step(self, action: object) -> BatchStep:
        """Apply `action`, of shape (env_count, agent_count, *action_space.shape)."""
        return wire.unpack_batch_step(self.layout, self._send_step(action, self._env_count))


class LoadedPolicy(ABC):
    """One version of a policy, as `gyoji.load_policy` returns it. `card` describes it."""

    card: Card

    def act(
        self,
        observation: object,
        action_mask: object = None,
        state: object = None,
        *,
        structure: Mapping[str, object] | None = None,
        sample: bool = False,
        seed: int | None = None,
        budget: Mapping[str, float] | None = None,
    ) -> tuple[Any, Array | None]:
        """Select actions for the observations of an env.

        Args:
            observation: Of shape (features,), (rows, features) or (envs, agents, features).
            action_mask: The env's `info["action_mask"]`, of shape (..., choices) with the leading
                axes of `observation`, or None to allow every choice.
            state: The state that the previous call returned, of shape (..., state_size), or None
                at the start of an episode.
            structure: `env.layout.structure`. Required only if `card.structure` is not empty and
                the policy was loaded without `scenario`.
            sample: Whether to sample from a stochastic policy instead of taking its best action.
            seed: The seed of the policy's randomness.
            budget: A planner's limits for each row: `iterations` and `seconds`.

        Returns:
            The action in the form that the env's `step` takes, and the state for the next call.
            Both have the leading axes of `observation`.

        Raises:
            InvalidInputError: An array has the wrong shape or an invalid value.
        """
        if isinstance(action_mask, Mapping):  # PettingZoo's form, for a mixed action.
            action_mask = action_mask.get("choice")
        limits = None if budget is None else Budget.parse(budget)
        query = RawQuery(observation, action_mask, state, structure, None, sample, seed, limits)
        decision, is_mixed = self._run_query(query)
        action = decision.action
        if is_mixed:
            choice = action[..., 0].astype(np.int64)[()]
            return {"choice": choice, "values": action[..., 1:]}, decision.state
        return action[()], decision.state

    @abstractmethod
    def _run_query(self, query: RawQuery) -> tuple[Decision, bool]:
        """Return the decision for `query`, and whether its actions are of a `Mixed` space."""


class RemotePolicy(LoadedPolicy):
    """The policy `ref` on the server of `client`. See `load_policy` for `scenario` and `params`."""

    def __init__(
        self, client: Client, ref: str, scenario: str | None, params: Mapping[str, Any]
    ) -> None:
        self._client = client
        path = f"/v1/policies/{quote(ref, '@')}"
        self.card = Card.model_validate(client.send_request("GET", path))
        _check_finite(params)
        self._scenario_fields = {"scenario": scenario, "params": params} if scenario else {}

    def _run_query(self, query: RawQuery) -> tuple[Decision, bool]:
        body: dict[str, Any] = {"sample": query.sample, "seed": query.seed, **self._scenario_fields}
        for name in "observation", "action_mask", "state":
            if (value := getattr(query, name)) is not None:
                body[name] = to_numeric_array(name, value)
        if arrays := query.structure:
            body["structure"] = {key: arrays[key] for key in self.card.structure if key in arrays}
        if query.budget:
            body["budget"] = query.budget.model_dump()
        response = self._client.send_request("POST", f"/v1/policies/{self.card.ref}/act", body)
        action = np.array(wire.action_from_json(response["action"]))
        if action.dtype.kind == "f":
            action = action.astype(np.float32)
        is_mixed = isinstance(np.array(response["action"], object).flat[0], dict)
        state = None if response["state"] is None else np.array(response["state"], np.float32)
        return Decision(action, state), is_mixed


def _check_finite(params: Mapping[str, Any]) -> None:
    """Reject NaN and infinity in `params`: JSON would send null, which selects the default."""
    for name, value in params.items():
        if isinstance(value, float | np.floating):
            to_numeric_array(name, value)
