"""The Tiger POMDP: one door hides a reward and the other a tiger. Listening is noisy."""

import math

from numpy.random import Generator

from gyoji.core.arrays import Array
from gyoji.plan import Problem, helper, kernel

OPEN_LEFT, OPEN_RIGHT, LISTEN = range(3)
SILENCE = -1.0
"""The observation after opening a door. States and other observations are a door, 0 or 1."""
ACCURACY, DISCOUNT = 0.85, 0.95


@helper
def _apply_action(door: float, action: int, rng: Generator) -> tuple[float, float]:
    """Return the tiger's next door and the reward, for `action` with the tiger at `door`."""
    if action == LISTEN:
        return door, -1.0
    return 1.0 if rng.random() < 0.5 else 0.0, -100.0 if action == door else 10.0


@kernel
def _sample_transition(
    state: Array, action: int, rng: Generator, _: Array, next_state: Array, observation: Array
) -> tuple[float, bool]:
    next_state[0], reward = _apply_action(state[0], action, rng)
    if action == LISTEN:
        observation[0] = state[0] if rng.random() < ACCURACY else 1 - state[0]
    else:
        observation[0] = SILENCE
    return reward, False


@kernel
def _compute_log_likelihood(
    state: Array, action: int, next_state: Array, observation: Array, _: Array
) -> float:
    if action != LISTEN:
        return 0.0
    return math.log(ACCURACY if observation[0] == next_state[0] else 1 - ACCURACY)


@kernel
def _run_random_rollout(states: Array, steps_left: int, rng: Generator, _: Array) -> float:
    door, total, discount = states[0, 0], 0.0, 1.0
    for _step in range(steps_left):
        door, reward = _apply_action(door, int(3 * rng.random()), rng)
        total, discount = total + discount * reward, discount * DISCOUNT
    return total


TIGER = Problem(
    state_size=1,
    observation_size=1,
    actions=3,
    discount=DISCOUNT,
    step=_sample_transition,
    log_likelihood=_compute_log_likelihood,
    estimate=_run_random_rollout,
)
