"""Third-party Gymnasium environments as scenarios, limited to those in `GYOJI_GYMNASIUM`."""

import contextlib
import json
import re
from functools import partial
from typing import Any
from urllib.parse import parse_qsl

import numpy as np
from pydantic import Field

from gyoji.core.arrays import Array, Metrics
from gyoji.core.errors import InvalidInputError, UnavailableError
from gyoji.core.layout import Layout
from gyoji.core.params import Params
from gyoji.core.scenario import Scenario
from gyoji.core.settings import BaseGyojiSettings
from gyoji.core.spaces import Box, Discrete
from gyoji.core.task import Outcome, Task, Workspace
from gyoji.store.data_directory import check_name

MAX_FEATURES = 2**17


class GymnasiumSettings(BaseGyojiSettings):
    """The operator's list of Gymnasium environments to offer as scenarios."""

    gymnasium: str = ""
    """Entries `[MODULE:]ID[?KEY=VALUE&…]`, separated by spaces or commas."""


class GymnasiumParams(Params):
    """The parameters of a Gymnasium environment.

    Only the operator may pass arguments to its constructor, because they can name files and code.
    """

    REWARD_TERMS = ("reward",)

    reward: str | dict[str, float] = "reward"
    max_steps: int = Field(
        10_000, ge=1, le=1_000_000, description="Truncates an episode after this many steps."
    )


def build_gymnasium_scenarios() -> dict[str, Scenario]:
    """Return a scenario for each entry of `GYOJI_GYMNASIUM`, by id, without importing its env."""
    entries = GymnasiumSettings.load().gymnasium.replace(",", " ").split()
    return {scenario.id: scenario for scenario in map(_build_scenario, entries)}


def _build_scenario(entry: str) -> Scenario:
    env_id, _, query = entry.partition("?")
    options: dict[str, Any] = dict(parse_qsl(query))
    for key, text in options.items():
        with contextlib.suppress(ValueError):
            options[key] = json.loads(text)
    title = env_id.rpartition(":")[2]
    name = check_name("GYOJI_GYMNASIUM", re.sub(r"[^a-z0-9._]", "-", title.lower()))
    return Scenario(
        id=name,
        description=f"The Gymnasium environment {title}.",
        family=name,
        params=GymnasiumParams,
        task=partial(GymnasiumTask, env_id, options),
        objective={"return": 1.0},
    )


class GymnasiumTask(Task):
    """A single-agent task that wraps a Gymnasium environment and flattens its observations.

    Args:
        env_id: The id to pass to `gymnasium.make`.
        options: The keyword arguments to pass to `gymnasium.make`.
        scenario: Unused; every task receives it.
        params: Provides `max_steps`.
        workspace: Unused; every task receives it.

    Raises:
        UnavailableError: `gymnasium.make` fails.
        InvalidInputError: A space of the environment is not supported.
    """

    def __init__(
        self,
        env_id: str,
        options: dict[str, Any],
        scenario: Scenario,
        params: GymnasiumParams,
        workspace: Workspace,
    ) -> None:
        import gymnasium

        try:
            self._env = gymnasium.make(env_id, **options)
        except (gymnasium.error.Error, ImportError, TypeError) as error:
            raise UnavailableError(
                f"GYOJI_GYMNASIUM: {env_id!r} cannot be created: {error}"
            ) from None
        self._flatten = partial(gymnasium.spaces.flatten, self._env.observation_space)
        observation_space = _convert_box(
            gymnasium.spaces.flatten_space(self._env.observation_space)
        )
        space: Any = self._env.action_space
        self._action_space = space
        self._is_discrete = isinstance(space, gymnasium.spaces.Discrete)
        self._max_steps = params.max_steps
        self._step_count, self._return = 0, 0.0
        self.layout = Layout(
            agents=("agent",),
            observation_space=observation_space,
            observation_names=tuple(f"x{i}" for i in range(observation_space.shape[0])),
            action_space=Discrete(n=int(space.n)) if self._is_discrete else _convert_box(space),
        )

    def reset(self, seed: int) -> Outcome:
        """Reset the environment with `seed`, and return its first observation."""
        return self._build_outcome(*self._env.reset(seed=seed))

    def step(self, action: Array | None) -> Outcome:
        """Step the environment with `action`, and return the outcome.

        `action` has shape (1,) for a discrete space, and (1, values) for a Box. If it is None,
        choice 0 or the valid values nearest to zero are applied.
        """
        space = self._action_space
        applied: int | Array
        if self._is_discrete:
            applied = 0 if action is None else int(action[0])
            env_action = applied + int(space.start)
        else:
            requested = 0 if action is None else action[0].reshape(space.shape)
            env_action = np.clip(requested, space.low, space.high).astype(space.dtype)
            applied = np.ravel(env_action)
        observation, reward, terminated, truncated, info = self._env.step(env_action)
        self._step_count += 1
        self._return += float(reward)
        outcome = self._build_outcome(observation, info)
        outcome.reward_terms, outcome.applied_action = {"reward": float(reward)}, applied
        outcome.terminated = bool(terminated)
        outcome.truncated = bool(truncated) or self._step_count >= self._max_steps
        return outcome

    def metrics(self) -> Metrics:
        """Return the sum of the rewards and the episode's length in steps."""
        return {"return": self._return, "steps": self._step_count}

    def _build_outcome(self, observation: object, info: dict[str, Any]) -> Outcome:
        return Outcome(
            time=self._step_count,
            observation=np.asarray(self._flatten(observation)),
            action_mask=info.get("action_mask", True) if self._is_discrete else True,
        )


def _convert_box(space: Any) -> Box:
    """Return the Gymnasium `space` as a flat `Box`. Infinite bounds become None, for JSON."""
    if not hasattr(space, "low") or space.low.size > MAX_FEATURES:
        raise InvalidInputError(
            f"GYOJI_GYMNASIUM: a {type(space).__name__} space cannot be used; actions must be "
            f"Discrete or Box, and observations must flatten to at most {MAX_FEATURES} numbers"
        )
    low, high = _convert_bound(space.low), _convert_bound(space.high)
    return Box(shape=(space.low.size,), low=low, high=high)


def _convert_bound(values: Array) -> float | tuple[float, ...] | None:
    if not np.isfinite(values).all():
        return None
    flat = values.ravel().astype(float).tolist()
    return flat[0] if len(set(flat)) == 1 else tuple(flat)
