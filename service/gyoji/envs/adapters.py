"""The Gymnasium adapters for a local or remote backend, and the base class of PettingZoo's."""

from typing import Any, Protocol

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from gyoji.core.arrays import Array, to_numeric_array
from gyoji.core.episode import TRAINING_SEEDS, resolve_seed
from gyoji.core.errors import ConflictError, InvalidInputError
from gyoji.core.layout import Layout
from gyoji.core.scene import Map, Scene
from gyoji.core.spaces import ActionSpace, Discrete, Mixed
from gyoji.core.step import BatchStep, Step, compute_team_reward
from gyoji.envs.render import Renderer

RENDER_METADATA = {"render_modes": ["rgb_array"], "render_fps": 10}
UNWRAPPED_MARKER = "gyoji_unwrapped"
"""An attribute of gyoji's boxes. A wrapper such as `VecFrameStack` builds a new box without it, so
a saved model's `observation_space` shows whether it was trained on the env's own observations."""


class EnvBackend(Protocol):
    """One env, local or remote, such as `gyoji.workers.env.Env`."""

    layout: Layout

    def reset(self, seed: int | None = None) -> Step:
        """Start an episode with `seed`, or a random seed if None, and return its first result."""

    def step(self, action: object) -> Step:
        """Apply `action`, of shape (agent_count, *action_space.shape), for one decision."""

    def get_map(self) -> Map:
        """Return the road geometry of the current episode."""

    def get_scene(self) -> Scene:
        """Return the current road users and signal states."""

    def close(self) -> None:
        """Release the env's process or connection."""


class VectorEnvBackend(Protocol):
    """A batch of envs, local or remote, such as `gyoji.workers.env.Batch`."""

    layout: Layout

    def reset(self, seed: int | None = None) -> BatchStep:
        """Start an episode in every env, with consecutive seeds from `seed` (random if None)."""

    def step(self, action: object) -> BatchStep:
        """Apply `action`, of shape (env_count, agent_count, *action_space.shape), for one step."""

    def close(self) -> None:
        """Release the batch's processes or connection."""


def to_gym_space(space: ActionSpace, agent_count: int | None = None) -> spaces.Space[Any]:
    """Convert one agent's `space` to a Gymnasium space.

    If `agent_count` is given, the result is the joint space, with a leading axis of that length.
    """
    if isinstance(space, Mixed):
        choice, values = (to_gym_space(part, agent_count) for part in (space.choice, space.values))
        return spaces.Dict({"choice": choice, "values": values})
    if isinstance(space, Discrete):
        if agent_count is None:
            return spaces.Discrete(space.n)
        return spaces.MultiDiscrete(np.full(agent_count, space.n))
    low, high = space.bounds
    if agent_count is not None:
        low, high = np.tile(low, (agent_count, 1)), np.tile(high, (agent_count, 1))
    return build_gym_box(low, high)


def build_gym_box(low: Array, high: Array) -> spaces.Box:
    """Return a Gymnasium `Box` with the bounds `low` and `high`, marked with `UNWRAPPED_MARKER`.

    Both arrays have the shape of the box: (size,) for one agent, or (agent_count, size).
    """
    box = spaces.Box(low, high)
    setattr(box, UNWRAPPED_MARKER, True)
    return box


def to_action_array(space: ActionSpace, action: object) -> Array:
    """Convert a Gymnasium `action` of `space` to one array, without checking its shape or bounds.

    The result keeps the leading axes of `action`. For a `Mixed` space, `choice` of shape (...) and
    `values` of shape (..., value_count) are concatenated to the shape (..., 1 + value_count).

    Raises:
        InvalidInputError: `action` is not numeric, or lacks a part of a mixed action.
    """
    if not (isinstance(space, Mixed) and isinstance(action, dict)):
        return to_numeric_array("action", action)
    try:
        return np.concatenate([np.expand_dims(action["choice"], -1), action["values"]], axis=-1)
    except KeyError, ValueError:
        raise InvalidInputError(
            "action: each agent requires a 'choice' and a list of 'values'"
        ) from None


def build_info(layout: Layout, step: Step | BatchStep, index: Any) -> dict[str, Any]:
    """Return the per-agent entries of the `info` dict.

    Args:
        layout: The env's layout, which names the reward terms.
        step: The result of an env or a batch.
        index: A numpy index that selects agents from the leading axes of the arrays.
    """
    terms = step.reward_terms
    info = {
        "active": step.active[index],
        "done": step.done[index],
        "applied_action": step.applied_action[index],
        "reward_terms": {
            name: terms[..., row, :][index] for row, name in enumerate(layout.reward_terms)
        },
    }
    if (mask := step.action_mask) is not None:
        info["action_mask"] = mask[index].astype(np.int8)  # The dtype that `Space.sample` takes.
    return info


class _SeedSequence:
    """The seeds of consecutive episodes: an explicit seed, and then a series derived from it."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng()

    def select_seed(self, seed: int | None) -> int:
        """Return the seed of the next episode.

        An explicit `seed` is returned unchanged, and reseeds the generator. If `seed` is None, the
        generator samples one from `TRAINING_SEEDS`.
        """
        if seed is None:
            return int(self._rng.integers(TRAINING_SEEDS.start, TRAINING_SEEDS.stop))
        self._rng = np.random.default_rng(resolve_seed(seed))
        return seed


class EnvAdapter:
    """The base class of the single-env adapters. It wraps `backend`, and renders its scenes.

    `render_mode` is "rgb_array" or None; any other value raises `InvalidInputError`.
    """

    def __init__(self, backend: EnvBackend, render_mode: str | None = None) -> None:
        if render_mode not in (None, "rgb_array"):
            raise InvalidInputError(
                f"render_mode: must be 'rgb_array' or None, not {render_mode!r}"
            )
        self.layout = backend.layout
        self.render_mode = render_mode
        self._backend = backend
        self._seeds = _SeedSequence()
        self._last: Step | None = None
        self._renderer: Renderer | None = None

    def render(self) -> Any:
        """Return the scene as a (height, width, 3) uint8 image, or None without a render mode."""
        if self.render_mode is None:
            return None
        self._renderer = self._renderer or Renderer(self._backend.get_map())
        return self._renderer.draw_scene(self._backend.get_scene())

    def close(self) -> None:
        """Close the backend."""
        self._backend.close()

    def _get_last_step(self) -> Step:
        if self._last is None:
            raise ConflictError("the env has not been reset yet")
        return self._last

    def _reset_backend(self, seed: int | None) -> Step:
        self._last, self._renderer = self._backend.reset(self._seeds.select_seed(seed)), None
        return self._last


class GymEnv(EnvAdapter, gymnasium.Env[Array, Any]):
    """A Gymnasium env over `backend`. `render_mode` is "rgb_array" or None.

    With one agent there is no agent axis. With several, the reward is the mean over those that
    acted.
    """

    metadata = RENDER_METADATA

    def __init__(self, backend: EnvBackend, render_mode: str | None = None) -> None:
        super().__init__(backend, render_mode)
        self.observation_space, self.action_space, self._agent_index = _build_spaces(self.layout)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        """Start an episode with `seed`, and return the observation and the info dict.

        `seed` is passed to SUMO unchanged, and `options` is ignored. The observation has the shape
        (agent_count, feature_count), or (feature_count,) for a single agent.
        """
        super().reset(seed=None if seed is None else resolve_seed(seed))
        step = self._reset_backend(seed)
        return step.observation[self._agent_index], self._build_info(step)

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Apply `action`, an element of `action_space`, for one decision.

        Returns:
            The observation, reward, terminated flag, truncated flag and info dict. The observation
            has the shape (agent_count, feature_count), or (feature_count,) for a single agent. The
            info of an episode's last step contains its `metrics`.
        """
        was_active = self._get_last_step().active
        rows = to_action_array(self.layout.action_space, action)
        step = self._last = self._backend.step(rows[None] if self._agent_index == 0 else rows)
        reward = float(compute_team_reward(step.reward, was_active))
        observation = step.observation[self._agent_index]
        return observation, reward, step.terminated, step.truncated, self._build_info(step)

    def action_masks(self) -> Array:
        """Return the action mask, of shape (agent_count * choice_count,), for MaskablePPO.

        sb3-contrib looks this method up by its name.

        Raises:
            InvalidInputError: The actions have no discrete part.
        """
        mask = self._get_last_step().action_mask
        if mask is None:
            raise InvalidInputError("this scenario's actions have no discrete part to mask")
        return mask.ravel()

    def _build_info(self, step: Step) -> dict[str, Any]:
        info = build_info(self.layout, step, self._agent_index)
        info["time"], info["seed"] = step.time, step.seed
        return info | {"metrics": step.metrics} if step.ended else info


class GymVectorEnv(VectorEnv[Array, Any, Array]):
    """A Gymnasium vector env over `backend`, which has `num_envs` envs.

    An env that ends restarts in the same step; the info then has its `final_obs` and `final_info`.
    """

    def __init__(self, backend: VectorEnvBackend, num_envs: int) -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.layout = backend.layout
        self.num_envs = num_envs
        observation_space, action_space, self._agent_index = _build_spaces(self.layout)
        self.single_observation_space, self.single_action_space = observation_space, action_space
        self.observation_space = batch_space(observation_space, num_envs)
        self.action_space = batch_space(action_space, num_envs)
        self._backend = backend
        self._seeds = _SeedSequence()
        self._active: Array | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        """Reset every env, and return the observations and the info dict.

        Episode k of env i has the seed `seed + i + k * num_envs`, and `options` is ignored. The
        observations have the shape (num_envs, *single_observation_space.shape).
        """
        step = self._backend.reset(self._seeds.select_seed(seed))
        self._active = step.active
        return step.observation[:, self._agent_index], self._build_info(step)

    def step(self, actions: Any) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        """Apply `actions`, a batch of `num_envs` elements of `single_action_space`, for one step.

        Returns:
            The observations, of shape (num_envs, *single_observation_space.shape); the rewards,
            terminated flags and truncated flags, each of shape (num_envs,); and the info dict.
        """
        if self._active is None:
            raise ConflictError("the envs have not been reset yet")
        rows = to_action_array(self.layout.action_space, actions)
        step = self._backend.step(rows[:, None] if self._agent_index == 0 and rows.ndim else rows)
        reward, self._active = compute_team_reward(step.reward, self._active), step.active
        observation = step.observation[:, self._agent_index]
        return observation, reward, step.terminated, step.truncated, self._build_info(step)

    def close_extras(self, **_: Any) -> None:
        """Close the backend."""
        self._backend.close()

    def _build_info(self, step: BatchStep) -> dict[str, Any]:
        info = build_info(self.layout, step, np.s_[:, self._agent_index])
        info["time"], info["seed"] = step.time, step.seed
        for index, observation in step.final_observation.items():
            final_info = {"metrics": step.metrics[index]}
            final = {"final_obs": observation[self._agent_index], "final_info": final_info}
            self._add_info(info, final, index)
        return info


def _build_spaces(layout: Layout) -> tuple[spaces.Space[Any], spaces.Space[Any], int | slice]:
    """Return the joint observation and action spaces of `layout`, and the index of its agent axis.

    For a single agent the spaces have no agent axis, and the index 0 removes it from arrays.
    """
    count, index = (None, 0) if len(layout.agents) == 1 else (len(layout.agents), slice(None))
    observation_space = to_gym_space(layout.observation_space, count)
    return observation_space, to_gym_space(layout.action_space, count), index
