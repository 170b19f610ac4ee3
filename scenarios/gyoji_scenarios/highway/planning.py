"""The highway as a `gyoji.plan.Problem`, and the tree search for one decision.

A state is the flattened `road` array, and an observation is its observed rows.
"""

import math

import numpy as np
from numpy.random import Generator

from gyoji.core.arrays import Array
from gyoji.core.policy import Budget
from gyoji.plan import Mcts, Pomcpow, Problem, Qmdp, helper, kernel
from gyoji_scenarios.highway import dynamics
from gyoji_scenarios.highway.belief import (
    Belief,
    compute_entry_likelihood,
    compute_step_likelihood,
    sample_driver_pool,
)
from gyoji_scenarios.highway.dynamics import AHEAD, BEHIND, NO_CAR
from gyoji_scenarios.highway.road import (
    ACTION_COUNT,
    AV,
    BRAKE,
    HEADING,
    LANE,
    LANE_COUNT,
    MAX_CARS,
    NORMAL_DRIVER,
    OBSERVED_ROWS,
    PRESENT,
    ROW_COUNT,
    HighwayParams,
    decode_observation,
)

DISCOUNT = 0.95
# Offsets in `Problem.constants`. The driver pool fills the rest of the vector.
_SAFETY_WEIGHT, _RESAMPLE_EACH_STEP, _DRIVER_POOL = range(3)
_SETTINGS = {"depth": 40, "exploration": 8.0, "k": 4.5, "alpha": 0.1}
_MCTS, _QMDP, _POMCPOW = (planner.parse(_SETTINGS) for planner in (Mcts, Qmdp, Pomcpow))
_ROOT_PARTICLES = 256


class ActionSearch:
    """The search for one decision. Its methods differ in what they assume about the drivers.

    Args:
        params: Provides the safety weight, the prior's correlation and the default budget.
        rng: The random generator for the driver pool and the search.
        budget: The search limits. If None or empty, `params.search_iterations` applies.
        mask: Further restricts the safe actions, with shape (ACTION_COUNT,).
    """

    def __init__(
        self,
        params: HighwayParams,
        rng: Generator,
        budget: Budget | None = None,
        mask: Array | None = None,
    ) -> None:
        if budget is None or budget == Budget():
            budget = Budget(iterations=params.search_iterations)
        self._safety_weight, self._budget = params.safety_weight, budget
        self._mask, self._rng = True if mask is None else mask, rng
        self._driver_pool = sample_driver_pool(params.correlation, rng)

    def plan_from_observation(self, observation: Array, *, resample_each_step: bool) -> int:
        """Return the action that MCTS selects without a belief about the drivers.

        Args:
            observation: The AV's observation, with shape (len(OBSERVATION_NAMES),).
            resample_each_step: If true, every driver is resampled from the prior at every step.
                Otherwise every driver is `NORMAL_DRIVER`.
        """
        drivers = self._driver_pool if resample_each_step else NORMAL_DRIVER
        roads = decode_observation(observation)[None]
        return self._run_search(_MCTS, roads, drivers, resample_each_step)

    def plan_from_state(self, road: Array) -> int:
        """Return the action that MCTS selects if the drivers are known.

        `road` is the state, including the drivers, with shape (ROW_COUNT, MAX_CARS).
        """
        return self._run_search(_MCTS, road[None], self._driver_pool)

    def plan_from_belief(self, belief: Belief, planner: str) -> int:
        """Select an action for `belief` with `planner`: "mean-mpc", "qmdp" or "pomcpow"."""
        roads = np.tile(decode_observation(belief.observation), (_ROOT_PARTICLES, 1, 1))
        drivers = belief.sample_drivers(_ROOT_PARTICLES, self._rng)
        roads[:, OBSERVED_ROWS:, 1:] = drivers.transpose(1, 2, 0)
        if planner == "mean-mpc":
            return self.plan_from_state(roads.mean(axis=0))
        return self._run_search(_QMDP if planner == "qmdp" else _POMCPOW, roads, self._driver_pool)

    def _run_search(
        self, planner: Qmdp | Pomcpow, roads: Array, drivers: Array, resample: bool = False
    ) -> int:
        problem = build_problem(self._safety_weight, drivers, resample_each_step=resample)
        allowed = np.ones(ACTION_COUNT, bool)
        dynamics.fill_action_mask(roads[0], allowed)
        # The caller's mask can only remove actions: the model has no lane beyond the last.
        allowed &= self._mask
        allowed[BRAKE] |= not allowed.any()
        states = roads.reshape(len(roads), -1)
        return planner.plan(problem, states, self._rng, self._budget, allowed).action


def build_problem(
    safety_weight: float, drivers: Array, *, resample_each_step: bool = False
) -> Problem:
    """Return the planners' model of the highway.

    Args:
        safety_weight: The cost of an unsafe step.
        drivers: The drivers that entering cars are sampled from, with shape (count, DRIVER_ROWS).
        resample_each_step: Whether every car gets a new sample from `drivers` at every step.
    """
    return Problem(
        state_size=ROW_COUNT * MAX_CARS,
        observation_size=OBSERVED_ROWS * MAX_CARS,
        actions=ACTION_COUNT,
        discount=DISCOUNT,
        step=_sample_transition,
        log_likelihood=_compute_log_likelihood,
        forbid=_forbid_unsafe_actions,
        estimate=_run_rollout,
        constants=np.append([safety_weight, resample_each_step], drivers),
    )


@helper
def _step_road(
    road: Array, neighbors: Array, action: int, rng: Generator, constants: Array, controls: Array
) -> tuple[float, bool]:
    """Advance `road` in place, and return the reward and whether the episode has ended.

    The shapes are (ROW_COUNT, MAX_CARS) for `road`, (2, MAX_CARS, LANE_COUNT) for `neighbors`, and
    (3, MAX_CARS) for the buffer `controls`. `constants` is the vector `Problem.constants`.
    """
    drivers = constants[_DRIVER_POOL:]
    if constants[_RESAMPLE_EACH_STEP]:
        for car in range(1, MAX_CARS):
            if road[PRESENT, car]:
                dynamics.assign_driver(road, car, drivers, rng)
    dynamics.choose_controls(road, neighbors, action, rng, controls)
    dynamics.move_cars(road, controls)
    is_unsafe = dynamics.finalize_step(road, controls, drivers, rng)
    success, ended = dynamics.check_goal(road)
    return success - constants[_SAFETY_WEIGHT] * is_unsafe, ended


@kernel
def _sample_transition(
    state: Array, action: int, rng: Generator, constants: Array, result: Array, observation: Array
) -> tuple[float, bool]:
    for index in range(len(state)):
        result[index] = state[index]
    road = result.reshape(ROW_COUNT, MAX_CARS)
    neighbors, order, controls = dynamics.allocate_buffers()
    dynamics.find_neighbors(road, neighbors, order)
    reward, ended = _step_road(road, neighbors, action, rng, constants, controls)
    for index in range(len(observation)):
        observation[index] = result[index]
    return reward, ended


@kernel
def _forbid_unsafe_actions(state: Array, constants: Array, allowed: Array) -> None:
    dynamics.fill_action_mask(state.reshape(ROW_COUNT, MAX_CARS), allowed)


@helper
def _select_rollout_action(road: Array, neighbors: Array) -> int:
    """Return the action of the rollout policy.

    The AV changes left if that is safe, and otherwise moves away from the nearest car in the left
    lane. `road` has shape (ROW_COUNT, MAX_CARS), and `neighbors` (2, MAX_CARS, LANE_COUNT).
    """
    lane_change = int(road[HEADING, AV]) or 1
    limit, acceleration = dynamics.compute_av_limit(road, neighbors, lane_change), 0
    if limit < -1 and not road[HEADING, AV]:
        lane_change, limit = 0, dynamics.compute_av_limit(road, neighbors, 0)
        lane = min(int(road[LANE, AV]) + 1, LANE_COUNT - 1)
        leader, follower = neighbors[AHEAD, AV, lane], neighbors[BEHIND, AV, lane]
        gap_ahead = math.inf if leader == NO_CAR else dynamics.compute_gap(road, AV, leader)
        gap_behind = math.inf if follower == NO_CAR else dynamics.compute_gap(road, follower, AV)
        acceleration = 1 if gap_behind < gap_ahead else -1
    if limit < -1:
        return BRAKE
    return dynamics.encode_action(lane_change, math.floor(min(acceleration, limit)))


@kernel
def _run_rollout(states: Array, steps_left: int, rng: Generator, constants: Array) -> float:
    road, total, discount = states[0].reshape(ROW_COUNT, MAX_CARS), 0.0, 1.0
    neighbors, order, controls = dynamics.allocate_buffers()
    for _ in range(steps_left):
        dynamics.find_neighbors(road, neighbors, order)
        action = _select_rollout_action(road, neighbors)
        reward, ended = _step_road(road, neighbors, action, rng, constants, controls)
        total, discount = total + discount * reward, discount * DISCOUNT
        if ended:
            break
    return total


@kernel
def _compute_log_likelihood(
    state: Array, action: int, next_state: Array, observation: Array, constants: Array
) -> float:
    for index in range(len(observation)):
        next_state[index] = observation[index]
    road, next_road = state.reshape(ROW_COUNT, MAX_CARS), next_state.reshape(ROW_COUNT, MAX_CARS)
    neighbors, order, _ = dynamics.allocate_buffers()
    dynamics.find_neighbors(road, neighbors, order)
    likelihood = 1.0
    for car in range(1, MAX_CARS):
        if next_road[PRESENT, car] and road[PRESENT, car]:
            likelihood *= compute_step_likelihood(road, neighbors, next_road, car)
        elif next_road[PRESENT, car]:
            likelihood *= compute_entry_likelihood(next_road, next_road, car)
    return math.log(likelihood)
