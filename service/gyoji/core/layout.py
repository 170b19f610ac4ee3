"""The agents, spaces and array shapes of a decision problem."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from gyoji.core.arrays import Array, Structure
from gyoji.core.params import Params
from gyoji.core.spaces import ActionSpace, Bound, Box
from gyoji.core.step import RECORD_FIELDS, Axis


@dataclass(frozen=True, kw_only=True, eq=False)
class Layout:
    """The agents, spaces and structure of a task. They depend on its parameters, not the seed."""

    agents: tuple[str, ...]
    observation_space: Box
    observation_names: tuple[str, ...]
    action_space: ActionSpace
    structure: Structure = field(default_factory=dict)
    """Named arrays that are constant within an episode, such as the network's topology."""
    observation_sizes: tuple[int, ...] | None = None
    """Each agent's unpadded number of features in one observation, where agents differ."""
    action_sizes: tuple[int, ...] | None = None
    """Each agent's unpadded number of choices, where agents differ."""
    entity_features: tuple[str, ...] = ()
    """The features of one entity, if an observation is a flattened entities × features table."""
    adjusted_params: Mapping[str, float] = field(default_factory=dict)
    """The effective value of each parameter that the task had to adjust."""
    reward_terms: tuple[str, ...] = ()
    """Set by `apply_params`, like `history`: a task omits both."""
    history: int = 1

    def apply_params(self, params: Params) -> Self:
        """Return the layout that clients get, with the reward terms and `history` of `params`."""
        history, space = params.history, self.observation_space

        def repeat_bound(bound: Bound) -> Bound:
            return bound * history if isinstance(bound, tuple) else bound

        names = tuple(
            f"{name}[-{age}]" if age else name
            for age in range(history)
            for name in self.observation_names
        )
        low, high = repeat_bound(space.low), repeat_bound(space.high)
        return replace(
            self,
            observation_space=Box(shape=(len(names),), low=low, high=high),
            observation_names=names,
            reward_terms=tuple(params.reward_weights),
            history=history,
        )

    def dump_params(self, params: Params) -> dict[str, Any]:
        """Return `params` as JSON values, overridden by `adjusted_params`."""
        return params.model_dump(mode="json") | dict(self.adjusted_params)

    def get_feature_columns(self, agent_index: int) -> Array:
        """Return the indices of the unpadded observation columns of the agent `agent_index`.

        The result has the shape (history * feature_count,), where feature_count is that agent's
        number of features in one observation.
        """
        columns = np.arange(self.observation_space.shape[0]).reshape(self.history, -1)
        size = self.observation_sizes[agent_index] if self.observation_sizes else None
        return columns[:, :size].ravel()

    def compute_digest(self, array_names: Iterable[str]) -> str:
        """Return a 16-digit hex hash of `agents` and of the `structure` arrays in `array_names`."""
        values = [np.asarray(self.structure.get(name)).tolist() for name in array_names]
        return hashlib.sha256(repr((self.agents, values)).encode()).hexdigest()[:16]

    @cached_property
    def record(self) -> np.dtype[np.void]:
        """The structured dtype of one step result. Workers send its bytes; batches stack them."""
        shapes: dict[Axis, tuple[int, ...]] = {
            "agent": (len(self.agents),),
            "term": (len(self.reward_terms),),
            "feature": self.observation_space.shape,
            "choice": (self.action_space.choice_count,),
            "action": self.action_space.shape,
        }
        members = []
        for member in sorted(RECORD_FIELDS, key=lambda member: member.index):
            shape = tuple(length for axis in member.axes for length in shapes[axis])
            members.append((member.name, member.dtype or self.action_space.dtype, shape))
        return np.dtype(members, align=True)
