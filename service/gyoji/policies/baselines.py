"""The baselines that are compatible with every scenario."""

from gyoji.core.card import Card
from gyoji.core.errors import InvalidInputError
from gyoji.core.policy import Decision, Driver, Policy, Query
from gyoji.core.spaces import Discrete
from gyoji.core.task import Task


class Uncontrolled(Policy):
    """The baseline that applies no action, so SUMO controls all vehicles and signals."""

    card = Card(
        name="uncontrolled",
        description="No control: SUMO drives, and signals keep their own program.",
        env_only=True,
    )

    def driver(self, task: Task) -> Driver:
        """Return a driver that applies no action to `task` at any step."""
        return lambda _: None


class Random(Policy):
    """The baseline that samples uniformly from the allowed actions."""

    card = Card(
        name="random", description="Samples uniformly from the allowed actions.", stochastic=True
    )

    def act(self, query: Query) -> Decision:
        """Sample an action for each row of `query.observation`.

        Without `query.action_space`, the space is discrete with the width of `query.action_mask`.
        Raises `InvalidInputError` if both are None.
        """
        space, mask = query.action_space, query.action_mask
        if space is None:
            if mask is None:
                raise InvalidInputError(
                    "scenario: required by policy 'random' to determine the action space"
                )
            space = Discrete(n=mask.shape[-1])
        return Decision(space.sample(query.create_rng(), len(query.observation), mask))


COMMON_BASELINES = (Uncontrolled(), Random())
