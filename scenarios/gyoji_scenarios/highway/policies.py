"""The planners as hosted policies. Numba is imported only in a process that runs one."""

import numpy as np

from gyoji.core.arrays import Array
from gyoji.core.card import Card
from gyoji.core.errors import InvalidInputError
from gyoji.core.policy import Budget, Decision, Driver, Policy, Query
from gyoji.core.step import Step
from gyoji.core.task import Task
from gyoji_scenarios.highway.road import (
    ACTION_SPACE,
    OBSERVATION_NAMES,
    OBSERVATION_SPACE,
    PLANNER_PARAMS,
    HighwayParams,
    check_observation,
)


class _HighwayPlanner(Policy):
    def __init__(self, name: str, description: str, *, env_only: bool = False) -> None:
        self.card = Card(
            name=name,
            description=description,
            family="highway",
            params={"history": 1},
            observation_space=OBSERVATION_SPACE,
            action_space=ACTION_SPACE,
            structure=list(PLANNER_PARAMS),
            env_only=env_only,
            slow=True,
        )

    def preload(self) -> None:
        """Run one short search, which loads or compiles every kernel."""
        from gyoji_scenarios.highway.belief import Belief
        from gyoji_scenarios.highway.planning import ActionSearch

        rng, (first, second) = np.random.default_rng(0), np.zeros((2, len(OBSERVATION_NAMES)), "f4")
        second[OBSERVATION_NAMES.index("car1_present")] = 1
        belief = Belief.from_prior(first, 0.0).compute_posterior(second, 0.0, rng)
        search = ActionSearch(HighwayParams(), rng, Budget(iterations=20))
        search.plan_from_belief(belief, "pomcpow")


class ObservationPlanner(_HighwayPlanner):
    """A stateless planner, which searches from the current observation."""

    def act(self, query: Query) -> Decision:
        """Return the action for the single row of `query`, with shape (1,).

        Raises:
            InvalidInputError: If the observation or `structure` of `query` is invalid.
        """
        from gyoji_scenarios.highway.planning import ActionSearch

        params, observation, mask = _parse_query(query)
        search = ActionSearch(params, query.create_rng(), query.budget, mask)
        resample = self.card.name == "all-drivers"
        action = search.plan_from_observation(observation, resample_each_step=resample)
        return Decision(np.array([action]))


class BeliefPlanner(_HighwayPlanner):
    """A planner that keeps a belief about each driver in the policy's `state`."""

    def act(self, query: Query) -> Decision:
        """Update the belief in `query.state`, and select the action for the single row of `query`.

        The decision holds the action, with shape (1,), and the new belief as a one-row `state`.

        Raises:
            InvalidInputError: If the observation, `state` or `structure` of `query` is invalid.
        """
        from gyoji_scenarios.highway.belief import Belief
        from gyoji_scenarios.highway.planning import ActionSearch

        (params, observation, mask), rng = _parse_query(query), query.create_rng()
        if query.state is None or not query.state.any():
            belief = Belief.from_prior(observation, params.correlation)
        else:
            previous = Belief.from_vector(query.state.ravel())
            belief = previous.compute_posterior(observation, params.correlation, rng)
        search = ActionSearch(params, rng, query.budget, mask)
        action = search.plan_from_belief(belief, self.card.name)
        return Decision(np.array([action]), belief.to_vector()[None])


class OmniscientPlanner(_HighwayPlanner):
    """A planner that reads the true driver parameters from the task. No query contains them."""

    def driver(self, task: Task) -> Driver:
        """Return a function that plans each action from the true state of the highway `task`."""
        from gyoji_scenarios.highway.planning import ActionSearch
        from gyoji_scenarios.highway.task import HighwayTask

        assert isinstance(task, HighwayTask)

        def select_action(step: Step) -> Array:
            search = ActionSearch(task.params, np.random.default_rng(step.policy_seed))
            return np.array([search.plan_from_state(task.episode.road)])

        return select_action


def _parse_query(query: Query) -> tuple[HighwayParams, Array, Array | None]:
    """Return the validated parameters, observation and action mask of a one-row `query`.

    The observation has shape (len(OBSERVATION_NAMES),), and the mask (ACTION_COUNT,) or is None.
    """
    if len(query.observation) != 1:
        raise InvalidInputError(
            "observation: a planner takes one row, the AV's; for several, pass `scenario`"
        )
    if any(np.size(query.structure.get(name, ())) != 1 for name in PLANNER_PARAMS):
        raise InvalidInputError(
            f"structure: must contain one number for each of {', '.join(PLANNER_PARAMS)}; "
            "or pass `scenario`"
        )
    values = {name: np.asarray(query.structure[name]).item() for name in PLANNER_PARAMS}
    mask = None if query.action_mask is None else query.action_mask[0]
    return HighwayParams.parse(values), check_observation(query.observation[0]), mask


PLANNERS = (
    ObservationPlanner("assume-normal", "Tree search that assumes every driver is normal."),
    ObservationPlanner("all-drivers", "Tree search that resamples every driver at every step."),
    BeliefPlanner("mean-mpc", "Tree search that assumes each driver is the mean of its belief."),
    BeliefPlanner("qmdp", "Tree search over drivers sampled from the belief, then taken as known."),
    BeliefPlanner("pomcpow", "Tree search over beliefs, which accounts for future observations."),
    OmniscientPlanner("omniscient", "Tree search with the true driver parameters.", env_only=True),
)
