"""The policy interface: a batched map from observations to actions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from pydantic import Field

from gyoji.core.arrays import Array, Structure
from gyoji.core.card import Card
from gyoji.core.errors import InvalidInputError
from gyoji.core.layout import Layout
from gyoji.core.params import StrictModel
from gyoji.core.spaces import ActionSpace
from gyoji.core.step import Step
from gyoji.core.task import Task

type Driver = Callable[[Step], Array | None]
"""Returns the next action of one episode, or None to leave the agents uncontrolled."""


class Budget(StrictModel):
    """A planner's search limits for one row. The search stops at the first limit reached."""

    iterations: int | None = Field(None, ge=1, le=100_000)
    seconds: float | None = Field(None, gt=0, le=10)


@dataclass(slots=True)
class RawQuery:
    """The arguments of a user's `act` call, before validation turns them into a `Query`."""

    observation: object
    """Of shape (features,), (rows, features) or (envs, agents, features)."""
    action_mask: object = None
    state: object = None
    structure: Mapping[str, object] | None = None
    layout: Layout | None = None
    """Provides the scenario's spaces, and the default for `structure`."""
    sample: bool = False
    seed: int | None = None
    budget: Budget | None = None


@dataclass(slots=True, kw_only=True)
class Query:
    """The validated input of `Policy.act`.

    With `structure`, the rows are the agents of one env; otherwise they are independent.
    `observation` has the shape (row_count, feature_count), `action_mask` has the shape
    (row_count, choice_count), and `state` has the shape (row_count, state_size).
    """

    observation: Array
    action_mask: Array | None = None
    state: Array | None = None
    """The previous `Decision.state`. None, or a row of zeros, is the initial state."""
    structure: Structure = field(default_factory=dict)
    action_space: ActionSpace | None = None
    sample: bool = False
    seed: int | tuple[int, ...] | None = None
    budget: Budget | None = None

    def create_rng(self) -> np.random.Generator:
        """Return a generator seeded with `seed`, for all of the policy's randomness."""
        return np.random.default_rng(self.seed)


@dataclass(slots=True)
class Decision:
    """The output of `Policy.act`: an action for each row, and the state for the next call.

    `action` has the shape (row_count, *action_space.shape). `state` has the shape
    (row_count, state_size), or is None for a stateless policy.
    """

    action: Array
    state: Array | None = None


class Policy:
    """A rule, a model or a planner. It is stateless between calls, and is pickled to workers.

    Most policies implement `act`. One whose card sets `env_only` implements `driver` instead.
    """

    card: Card

    def act(self, query: Query) -> Decision:
        """Select an action for each row of `query`.

        Returns:
            The actions, of shape (row_count, *action_space.shape), and the next state.

        Raises:
            InvalidInputError: The policy is `env_only`, and does not implement this method.
        """
        raise InvalidInputError(
            f"policy {self.card.name!r} is env_only and does not support `act`; "
            'pass it to an env\'s step as {"policy": ...}'
        )

    def driver(self, task: Task) -> Driver:
        """Return the function that controls the running episode of `task`, inside its worker.

        The function maps a `Step` to an action of shape (agent_count, *action_space.shape), or to
        None to leave the agents uncontrolled.
        """
        layout = task.layout
        state: Array | None = None

        def select_action(step: Step) -> Array:
            nonlocal state
            query = Query(
                observation=step.observation,
                action_mask=step.action_mask,
                state=state,
                structure=layout.structure,
                action_space=layout.action_space,
                seed=step.policy_seed,
            )
            decision = self.act(query)
            state = decision.state
            if state is not None:
                # The state of an idle slot must not carry over to its next occupant.
                state = np.where(step.active[:, None], state, 0).astype(state.dtype)
            return decision.action

        return select_action

    def preload(self) -> None:
        """Import or compile the dependencies of `act`, so that forked episodes share them.

        An implementation must not start a thread, because the process is forked afterwards.
        """
