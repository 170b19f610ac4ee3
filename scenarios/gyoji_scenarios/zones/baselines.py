"""The shortest-path baselines for routing policies."""

import numpy as np

from gyoji.core.arrays import Array
from gyoji.core.card import Card
from gyoji.core.errors import InvalidInputError
from gyoji.core.policy import Decision, Policy, Query
from gyoji_scenarios.zones.params import (
    ACTION_SPACE,
    CHOICE_COLUMNS,
    CHOICE_FEATURES,
    OBSERVATION_SPACE,
)

_DETOUR_COLUMNS = CHOICE_COLUMNS[:, CHOICE_FEATURES.index("detour")]


def select_shortest_path(observation: Array, mask: Array) -> Array:
    """Return each row's first allowed choice that is on a shortest path, with shape (rows,).

    Args:
        observation: The observations, with shape (rows, len(FEATURE_NAMES)).
        mask: The allowed choices, with shape (rows, CHOICE_COUNT).
    """
    return np.asarray(np.where(mask, observation[:, _DETOUR_COLUMNS], np.inf).argmin(axis=1))


class ShortestPath(Policy):
    """Follows a shortest path at a constant `pace` (0 is fastest), ignoring other traffic."""

    def __init__(self, pace: float = 0.0) -> None:
        self.pace = pace
        speed = f"pace {pace:g}, which disperses the agents" if pace else "full speed"
        self.card = Card(
            name="paced-shortest-path" if pace else "shortest-path",
            description=f"The fastest route on an empty map, at {speed}.",
            family="zones",
            params={"history": 1},
            observation_space=OBSERVATION_SPACE,
            action_space=ACTION_SPACE,
        )

    def act(self, query: Query) -> Decision:
        """Return [choice, pace] for each row of `query`, with shape (rows, 2).

        Raises:
            InvalidInputError: If `query.action_mask` is None.
        """
        if query.action_mask is None:
            raise InvalidInputError(f"action_mask: required by policy {self.card.name!r}")
        choice = select_shortest_path(query.observation, query.action_mask)
        action = np.column_stack([choice, np.full(len(choice), self.pace)])
        return Decision(action.astype(np.float32))


# At full speed, agents that start together stay together and congest every zone on their route.
# The second pace is close to optimal on every grid that has congestion.
BASELINES = (ShortestPath(), ShortestPath(0.06))
