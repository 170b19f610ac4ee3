"""The Light Dark POMDP: localize near position 10, where observations are exact, then stop at 0."""

import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from gyoji.core.arrays import Array
from gyoji.plan import ParticleFilter, Problem, Solution, Tabular, helper, kernel, value_iteration

MOVES = (-10, -1, 0, 1, 10)
MAX_POSITION, LIGHT_POSITION, DISCOUNT = 60, 10, 0.95


@helper
def _apply_action(position: float, action: int) -> tuple[float, float, bool]:
    """Return the position after `action`, the reward, and whether the episode has ended."""
    if MOVES[action] == 0:
        return position, 100.0 if position == 0 else -100.0, True
    return min(max(position + MOVES[action], -MAX_POSITION), MAX_POSITION), -1.0, False


@helper
def _compute_noise_std(position: float) -> float:
    return abs(position - LIGHT_POSITION) + 0.0001


@helper
def _sample_observation(position: float, rng: Generator) -> float:
    return position + _compute_noise_std(position) * rng.standard_normal()


@kernel
def _sample_transition(
    state: Array, action: int, rng: Generator, _: Array, next_state: Array, observation: Array
) -> tuple[float, bool]:
    next_state[0], reward, ended = _apply_action(state[0], action)
    observation[0] = _sample_observation(next_state[0], rng)
    return reward, ended


@helper
def _compute_log_density(position: float, observation: float) -> float:
    std = _compute_noise_std(position)
    return -0.5 * ((observation - position) / std) ** 2 - math.log(std)


@kernel
def _compute_log_likelihood(
    state: Array, action: int, next_state: Array, observation: Array, _: Array
) -> float:
    return _compute_log_density(next_state[0], observation[0])


@helper
def _select_qmdp_action(positions: Array, weights: Array, q_table: Array) -> tuple[int, float]:
    best_action, best_value = 0, -math.inf
    for action in range(len(MOVES)):
        value = 0.0
        for row in range(len(positions)):
            state = int(positions[row]) + MAX_POSITION
            value += weights[row] * q_table[state * len(MOVES) + action]
        if value > best_value:
            best_action, best_value = action, value
    return best_action, best_value


@kernel
def _run_qmdp_rollout(states: Array, steps_left: int, rng: Generator, q_table: Array) -> float:
    """Estimate a belief's value by a QMDP rollout, which ends once the position is certain.

    Args:
        states: Equally likely positions, with shape (count, 1). They are overwritten.
        steps_left: The remaining search depth.
        rng: The random generator for the true position and the observations.
        q_table: The fully observable action values, flattened from shape (positions, actions).
    """
    positions, weights = states[:, 0], np.full(len(states), 1 / len(states))
    true_row, total, discount = int(rng.random() * len(positions)), 0.0, 1.0
    for _ in range(steps_left + 1):
        action, value = _select_qmdp_action(positions, weights, q_table)
        certainty = 0.0
        for row in range(len(positions)):
            certainty += weights[row] * (positions[row] == positions[true_row])
        if MOVES[action] == 0 or certainty > 0.999:
            return total + discount * value
        position, reward, _ended = _apply_action(positions[true_row], action)
        observation, total_weight = _sample_observation(position, rng), 0.0
        for row in range(len(positions)):
            positions[row] = _apply_action(positions[row], action)[0]
            weights[row] *= math.exp(_compute_log_density(positions[row], observation))
            total_weight += weights[row]
        for row in range(len(positions)):
            weights[row] /= total_weight
        total, discount = total + discount * reward, discount * DISCOUNT
    return total


def solve_fully_observable() -> Solution:
    """Solve the problem with a known position. State 0 is the position `-MAX_POSITION`."""
    count = 2 * MAX_POSITION + 1
    transitions, rewards = np.zeros((count, len(MOVES), count)), np.zeros((count, len(MOVES)))
    for state, action in np.ndindex(rewards.shape):
        position, rewards[state, action], ended = _apply_action(state - MAX_POSITION, action)
        transitions[state, action, int(position) + MAX_POSITION] = not ended
    return value_iteration(Tabular(transitions, rewards, DISCOUNT))


def light_dark() -> Problem:
    """Return the Light Dark problem, with leaf values estimated by a QMDP rollout."""
    return Problem(
        state_size=1,
        observation_size=1,
        actions=len(MOVES),
        discount=DISCOUNT,
        step=_sample_transition,
        log_likelihood=_compute_log_likelihood,
        estimate=_run_qmdp_rollout,
        constants=solve_fully_observable().action_values,
    )


def starts(count: int, rng: Generator) -> Array:
    """Sample `count` initial positions from −30 to 30 with `rng`, with shape (count, 1)."""
    return rng.integers(-30, 31, (count, 1))


def run_episode(problem: Problem, policy: Callable[[Array, Generator], int], seed: int) -> float:
    """Return the discounted return of one episode of at most 100 steps.

    Args:
        problem: The result of `light_dark`.
        policy: `(belief, rng) -> action`, where `belief` has shape (particles, 1).
        seed: Seeds the environment, the particle filter and `policy`.
    """
    env_rng, agent_rng = np.random.default_rng(seed).spawn(2)
    particle_filter = ParticleFilter(problem, starts, particles=2000)
    state, belief, total = starts(1, env_rng), particle_filter.start(agent_rng), 0.0
    for step in range(100):
        action = policy(belief, agent_rng)
        state, observation, reward, ended = problem.simulate(state, action, env_rng)
        total += DISCOUNT**step * reward
        if ended:
            break
        belief = particle_filter.update(belief, action, observation, agent_rng)
    return total
