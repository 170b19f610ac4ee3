"""A bootstrap particle filter, which tracks a belief between decisions."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from gyoji.core.arrays import Array, to_numeric_array
from gyoji.core.errors import InvalidInputError
from gyoji.plan.problem import CompiledProblem, Problem, kernel

MAX_PARTICLES = 1_000_000


def normalize_log_weights(log_weights: Array) -> Array:
    """Return the softmax of `log_weights`, or uniform weights if all are minus infinity.

    `log_weights` and the result have shape (count,).
    """
    maximum = log_weights.max()
    weights = np.exp(log_weights - maximum) if maximum > -np.inf else np.ones(len(log_weights))
    return np.asarray(weights / weights.sum())


def resample_indices(weights: Array, count: int, rng: Generator) -> Array:
    """Sample particle indices by systematic resampling, with shape (count,).

    Args:
        weights: The non-negative weights, with shape (particles,). They need not sum to 1.
        count: The number of indices to sample.
        rng: The random generator, from which one value is sampled.
    """
    cumulative = np.cumsum(weights)
    thresholds = (rng.random() + np.arange(count)) / count * cumulative[-1]
    return np.asarray(np.searchsorted(cumulative[:-1], thresholds, side="right"))


@dataclass(frozen=True)
class ParticleFilter:
    """Propagates particles, weights them by the observation's likelihood, and resamples.

    Attributes:
        problem: Provides the transition model and the likelihood.
        prior: `(count, rng) -> states`. Samples initial states with shape (count, state_size).
        particles: The number of particles in a belief.
        doubt: The probability per step that the state is a new sample from `prior`. It lets the
            filter recover from an observation that has zero likelihood under every particle.

    Raises:
        InvalidInputError: If `particles` or `doubt` is out of range.
    """

    problem: Problem
    prior: Callable[[int, Generator], Array]
    particles: int = 1000
    doubt: float = 1e-6

    def __post_init__(self) -> None:
        if not 1 <= self.particles <= MAX_PARTICLES:
            raise InvalidInputError(f"particles: must be from 1 to {MAX_PARTICLES}")
        if not 0 < self.doubt < 1:
            raise InvalidInputError("doubt: must lie between 0 and 1")

    def start(self, rng: Generator) -> Array:
        """Sample the initial belief from `prior`, using `rng`.

        Returns:
            Equally likely states, with shape (particles, state_size).
        """
        return self.problem.check_states(self.prior(self.particles, rng), "prior")

    def update(self, belief: Array, action: int, observation: object, rng: Generator) -> Array:
        """Return the posterior belief, with shape (particles, state_size).

        Args:
            belief: Equally likely states before the action, with shape (count, state_size).
            action: The action taken, which must not have ended the episode.
            observation: The resulting observation, with shape (observation_size,).
            rng: The random generator for transitions and resampling.

        Raises:
            InvalidInputError: If `belief`, `action` or `observation` is invalid.
        """
        problem = self.problem
        observed = np.array(to_numeric_array("observation", observation), np.float64, ndmin=1)
        if observed.shape != (problem.observation_size,):
            raise InvalidInputError(f"observation: must be {problem.observation_size} numbers")
        belief, prior = problem.check_states(belief), self.start(rng)
        states, action = np.concatenate([belief, prior]), problem.check_action(action)
        next_states, log_weights = _propagate_states(
            problem.compiled, states, action, observed, rng
        )
        log_weights[: len(belief)] += math.log((1 - self.doubt) / len(belief))
        log_weights[len(belief) :] += math.log(self.doubt / len(prior))
        weights = normalize_log_weights(log_weights)
        return next_states[resample_indices(weights, self.particles, rng)]


@kernel
def _propagate_states(
    model: CompiledProblem, states: Array, action: int, observation: Array, rng: Generator
) -> tuple[Array, Array]:
    """Return a successor of each row of `states`, and its log likelihood for `observation`.

    `states` and the successors have shape (count, state_size), `observation` has shape
    (observation_size,), and the log likelihoods have shape (count,).
    """
    next_states, log_weights = np.zeros(states.shape), np.empty(len(states))
    discarded = np.empty(len(observation))
    for row in range(len(states)):
        state, next_state = states[row], next_states[row]
        _, ended = model.step(state, action, rng, model.constants, next_state, discarded)
        log_weight = model.log_likelihood(state, action, next_state, observation, model.constants)
        log_weights[row] = -math.inf if ended or math.isnan(log_weight) else log_weight
    return next_states, log_weights
