"""The PettingZoo adapter."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from pettingzoo import ParallelEnv

from gyoji.core.arrays import Array
from gyoji.core.errors import InvalidInputError, describe_unknown_name
from gyoji.core.layout import Layout
from gyoji.core.spaces import ActionSpace, Box, Discrete, Mixed
from gyoji.core.step import Step
from gyoji.envs import adapters


class PettingZooEnv(adapters.EnvAdapter, ParallelEnv):  # type: ignore[misc]
    """A parallel env over `backend`, with unpadded spaces. `render_mode` is "rgb_array" or None.

    An agent is a slot, and stays for the whole episode, because PettingZoo does not let an agent
    return. Its info reports whether it is `active`, and when its occupant is `done`.
    """

    metadata = adapters.RENDER_METADATA | {"name": "gyoji"}

    def __init__(self, backend: adapters.EnvBackend, render_mode: str | None = None) -> None:
        super().__init__(backend, render_mode)
        layout = self.layout
        self.possible_agents = list(layout.agents)
        self.agents: list[str] = []
        self._columns = [layout.get_feature_columns(row) for row in range(len(layout.agents))]
        low, high = layout.observation_space.bounds
        self.observation_spaces: dict[str, Space[Any]] = {}
        self.action_spaces: dict[str, Space[Any]] = {}
        for row, (name, columns) in enumerate(zip(layout.agents, self._columns, strict=True)):
            self.observation_spaces[name] = adapters.build_gym_box(low[columns], high[columns])
            self.action_spaces[name] = adapters.to_gym_space(_get_unpadded_space(layout, row))

    def observation_space(self, agent: str) -> Space[Any]:
        """Return the unpadded observation space of `agent`."""
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Space[Any]:
        """Return the unpadded action space of `agent`."""
        return self.action_spaces[agent]

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Array], dict[str, Any]]:
        """Start an episode with `seed`, and return the observations and infos by agent name.

        `seed` is passed to SUMO unchanged, and `options` is ignored. Each observation has the shape
        `observation_space(agent).shape`.
        """
        step = self._reset_backend(seed)
        self.agents = list(self.possible_agents)
        return self._split_observation(step), self._build_infos(step)

    def step(self, actions: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        """Apply `actions` for one decision.

        Args:
            actions: An element of `action_space(agent)` for each agent name. An inactive agent may
                be omitted.

        Returns:
            The observations, rewards, terminated flags, truncated flags and infos, each by agent
            name. Each observation has the shape `observation_space(agent).shape`.
        """
        step = self._last = self._backend.step(self._stack_actions(actions))
        if step.ended:
            self.agents = []
        return (
            self._split_observation(step),
            dict(zip(self.possible_agents, step.reward.tolist(), strict=True)),
            dict.fromkeys(self.possible_agents, step.terminated),
            dict.fromkeys(self.possible_agents, step.truncated),
            self._build_infos(step),
        )

    def _stack_actions(self, actions: Mapping[str, Any]) -> list[Array]:
        layout, space = self.layout, self.layout.action_space
        for name in actions.keys() - self.action_spaces.keys():
            raise InvalidInputError(describe_unknown_name("agent", str(name), layout.agents))
        rows = []
        for row, name in enumerate(layout.agents):
            if name in actions:
                limits = _get_unpadded_space(layout, row) if isinstance(space, Discrete) else space
                action = adapters.to_action_array(space, actions[name])
                rows.append(limits.check_action(action, (), f"action[{name!r}]"))
            elif self._get_last_step().active[row]:
                raise InvalidInputError(f"action: missing for agent {name!r}")
            else:
                rows.append(space.sample(np.random.default_rng(0), 1)[0])  # It has no effect.
        return rows

    def _split_observation(self, step: Step) -> dict[str, Array]:
        rows = zip(self.possible_agents, step.observation, self._columns, strict=True)
        return {name: observation[columns] for name, observation, columns in rows}

    def _build_infos(self, step: Step) -> dict[str, Any]:
        infos, sizes = {}, self.layout.action_sizes
        for row, name in enumerate(self.possible_agents):
            info = infos[name] = adapters.build_info(self.layout, step, row)
            if sizes:
                info["action_mask"] = info["action_mask"][: sizes[row]]
            if isinstance(self.layout.action_space, Mixed):  # The form that `Dict.sample` takes.
                info["action_mask"] = {"choice": info["action_mask"], "values": None}
            if step.ended:
                info["metrics"] = step.metrics
        return infos


def _get_unpadded_space(layout: Layout, agent_index: int) -> ActionSpace:
    """Return the action space of the agent `agent_index` in `layout`, without padded choices."""
    space = layout.action_space
    if not layout.action_sizes or isinstance(space, Box):
        return space
    choice = Discrete(n=layout.action_sizes[agent_index])
    return Mixed(choice=choice, values=space.values) if isinstance(space, Mixed) else choice
