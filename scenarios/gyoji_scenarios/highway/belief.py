"""The distribution of driver parameters: the population's prior, and the AV's belief per car.

Each parameter is uniform between the timid and the aggressive driver's value. A Gaussian copula
joins them: a driver's latent parameters are correlated standard normal variables.

The belief is a Gaussian particle filter over the latent parameters. Between calls it keeps only
their mean and covariance, which is exact for the prior, small enough to send as JSON, and immune to
particle depletion.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.random import Generator
from scipy.special import ndtr

from gyoji.core.arrays import Array
from gyoji.core.errors import InvalidInputError
from gyoji.plan import helper, kernel
from gyoji_scenarios.highway import dynamics
from gyoji_scenarios.highway.road import (
    ACCELERATION,
    AGGRESSIVE_DRIVER,
    AV,
    DESIRED_SPEED,
    DRIVER_ROWS,
    LANE,
    MAX_CARS,
    OBSERVATION_NAMES,
    OBSERVED_ROWS,
    POSITION,
    PRESENT,
    SPEED,
    STEP_S,
    TIMID_DRIVER,
    check_observation,
    decode_observation,
)

_POOL_SIZE = 1024
_BELIEF_PARTICLES, _PRIOR_PARTICLES = 768, 256
_RESET_PROBABILITY = 0.002
"""The probability per step that a car's driver is a new sample from the prior."""
# No observation has zero likelihood: a neighbor may be misestimated, or a lane change canceled.
_UNEXPECTED_CHANGE_FACTOR, _MIN_DENSITY = 0.05, 0.001
_UPPER_TRIANGLE = np.triu_indices(DRIVER_ROWS)
_PACKED_SIZE = len(OBSERVATION_NAMES) + (MAX_CARS - 1) * (DRIVER_ROWS + len(_UPPER_TRIANGLE[0]))
_MAX_MOMENT = 1000.0


def sample_driver_pool(correlation: float, rng: Generator) -> Array:
    """Sample a pool of drivers from the prior.

    A kernel then needs only one random number to sample a driver.

    Args:
        correlation: The correlation between one driver's parameters.
        rng: The random generator.

    Returns:
        The IDM and MOBIL parameters, with shape (1024, DRIVER_ROWS).
    """
    return _decode_latents(_sample_prior(correlation, _POOL_SIZE, rng))


@dataclass(frozen=True)
class Belief:
    """A Gaussian over the latent driver parameters of each car except the AV.

    Attributes:
        observation: The latest observation, with shape (len(OBSERVATION_NAMES),).
        means: The latent means, with shape (MAX_CARS - 1, DRIVER_ROWS).
        covariances: The latent covariances, with shape (MAX_CARS - 1, DRIVER_ROWS, DRIVER_ROWS).
    """

    observation: Array
    means: Array
    covariances: Array

    @classmethod
    def from_prior(cls, observation: Array, correlation: float) -> Self:
        """Return the belief in which every car's driver has the prior distribution.

        Args:
            observation: The latest observation, with shape (len(OBSERVATION_NAMES),).
            correlation: The correlation between one driver's parameters.
        """
        covariances = np.tile(_build_prior_covariance(correlation), (MAX_CARS - 1, 1, 1))
        return cls(observation, np.zeros((MAX_CARS - 1, DRIVER_ROWS)), covariances)

    @classmethod
    def from_vector(cls, state: Array) -> Self:
        """Decode `state`, a result of `to_vector` with shape (_PACKED_SIZE,).

        Raises:
            InvalidInputError: If the length or a value of `state` is invalid.
        """
        if len(state) != _PACKED_SIZE:
            raise InvalidInputError(
                f"state: each row must be the {_PACKED_SIZE} numbers that the last call returned"
            )
        observation, moments = np.split(state, [len(OBSERVATION_NAMES)])
        if np.abs(moments).max() > _MAX_MOMENT:
            raise InvalidInputError("state: pass the value that the last call returned, or omit it")
        means, upper = np.hsplit(moments.reshape(MAX_CARS - 1, -1).astype(float), [DRIVER_ROWS])
        covariances = np.empty((MAX_CARS - 1, DRIVER_ROWS, DRIVER_ROWS))
        covariances[:, *_UPPER_TRIANGLE] = covariances[:, *_UPPER_TRIANGLE[::-1]] = upper
        return cls(check_observation(observation, "state"), means, covariances)

    def to_vector(self) -> Array:
        """Encode the belief as a float32 vector with shape (_PACKED_SIZE,).

        It holds the observation, then each car's mean and the upper triangle of its covariance.
        """
        moments = np.hstack([self.means, self.covariances[:, *_UPPER_TRIANGLE]])
        return np.append(self.observation, moments).astype(np.float32)

    def sample_drivers(self, count: int, rng: Generator) -> Array:
        """Sample `count` drivers per car from the belief, using `rng`. `count` must be even.

        Returns:
            The IDM and MOBIL parameters, with shape (MAX_CARS - 1, count, DRIVER_ROWS).
        """
        return _decode_latents(_sample_latents(self.means, self.covariances, count, rng))

    def compute_posterior(self, observation: Array, correlation: float, rng: Generator) -> Self:
        """Return the belief after one more step.

        Args:
            observation: The next observation, with shape (len(OBSERVATION_NAMES),). If it equals
                the latest one, the belief is unchanged. If it cannot be one step later, the result
                is the prior.
            correlation: The correlation of the prior.
            rng: The random generator for the particles.
        """
        if np.array_equal(observation, self.observation):
            return self
        posterior = self.from_prior(observation, correlation)
        road, next_road = decode_observation(self.observation), decode_observation(observation)
        expected_m = (road[SPEED, AV] + next_road[SPEED, AV]) / 2 * STEP_S
        if abs(next_road[POSITION, AV] - road[POSITION, AV] - expected_m) > 1:
            return posterior
        road[OBSERVED_ROWS:, 1:] = _decode_latents(self.means).T
        prior_particles = _sample_prior(correlation, _PRIOR_PARTICLES, rng)
        counts = np.array([_BELIEF_PARTICLES, _PRIOR_PARTICLES])
        mixture = np.repeat([1 - _RESET_PROBABILITY, _RESET_PROBABILITY] / counts, counts)
        cars = np.flatnonzero(next_road[PRESENT, 1:])
        particles = _sample_latents(self.means[cars], self.covariances[cars], counts[0], rng)
        for car, car_particles in zip(cars, particles, strict=True):
            latents = np.vstack([car_particles, prior_particles])
            drivers = _decode_latents(latents)
            weights = mixture * _compute_likelihoods(road, next_road, int(car) + 1, drivers)
            moments = _fit_gaussian(latents, weights / weights.sum())
            posterior.means[car], posterior.covariances[car] = moments
        return posterior


@helper
def compute_entry_likelihood(road: Array, next_road: Array, car: int) -> float:
    """Return the unnormalized likelihood of the speed at which a car entered.

    Args:
        road: A state that holds the car's driver, with shape (ROW_COUNT, MAX_CARS).
        next_road: The state after the car entered, with the same shape.
        car: The car's column index.
    """
    error = (next_road[SPEED, car] - road[DESIRED_SPEED, car]) / dynamics.ENTRY_SPEED_STD
    return math.exp(-error * error / 2) + _MIN_DENSITY


@helper
def compute_step_likelihood(road: Array, neighbors: Array, next_road: Array, car: int) -> float:
    """Return the likelihood of a car's speed and lane after one step.

    Args:
        road: The previous state, including the car's driver, with shape (ROW_COUNT, MAX_CARS).
        neighbors: The neighbor indices for `road`, with shape (2, MAX_CARS, LANE_COUNT).
        next_road: The state after the step, with the shape of `road`.
        car: The car's column index.
    """
    acceleration = dynamics.compute_acceleration(road, neighbors, car)
    half_range = road[ACCELERATION, car] / 2
    error = (next_road[SPEED, car] - road[SPEED, car]) / STEP_S - acceleration
    density: float = max(1 - abs(error) / half_range, 0.0) / half_range + _MIN_DENSITY
    lane_change = 2 * (next_road[LANE, car] - road[LANE, car])
    is_expected = lane_change == dynamics.choose_lane_change(road, neighbors, car, acceleration)
    return density if is_expected else density * _UNEXPECTED_CHANGE_FACTOR


@kernel
def _compute_likelihoods(road: Array, next_road: Array, car: int, drivers: Array) -> Array:
    """Return the likelihood of one car's step under each candidate driver, with shape (count,).

    Args:
        road: The previous state, with shape (ROW_COUNT, MAX_CARS). The other cars keep the drivers
            that they have in it.
        next_road: The state after the step, with the same shape.
        car: The car's column index.
        drivers: The candidates, with shape (count, DRIVER_ROWS).
    """
    neighbors, order, _ = dynamics.allocate_buffers()
    dynamics.find_neighbors(road, neighbors, order)
    road, likelihoods = road.copy(), np.empty(len(drivers))
    for index in range(len(drivers)):
        for row in range(DRIVER_ROWS):
            road[OBSERVED_ROWS + row, car] = drivers[index, row]
        if road[PRESENT, car]:
            likelihoods[index] = compute_step_likelihood(road, neighbors, next_road, car)
        else:
            likelihoods[index] = compute_entry_likelihood(road, next_road, car)
    return likelihoods


def _build_prior_covariance(correlation: float) -> Array:
    return correlation + (1 - correlation) * np.eye(DRIVER_ROWS)


def _sample_latents(means: Array, covariances: Array, count: int, rng: Generator) -> Array:
    """Sample `count` latent vectors from each Gaussian, with shape (cars, count, DRIVER_ROWS).

    Args:
        means: The means, with shape (cars, DRIVER_ROWS).
        covariances: The covariances, with shape (cars, DRIVER_ROWS, DRIVER_ROWS).
        count: The sample size, which must be even.
        rng: The random generator.
    """
    # Cholesky decomposition would fail at a correlation of 1, where the covariance is singular.
    variances, axes = np.linalg.eigh(covariances)
    roots = axes * np.sqrt(variances.clip(0))[:, None]
    # Antithetic pairs keep the mean from drifting in steps that carry no information.
    half = rng.standard_normal((len(means), count // 2, DRIVER_ROWS)) @ roots.transpose(0, 2, 1)
    return np.asarray(means[:, None] + np.concatenate([half, -half], axis=1))


def _sample_prior(correlation: float, count: int, rng: Generator) -> Array:
    covariances = _build_prior_covariance(correlation)[None]
    return _sample_latents(np.zeros((1, DRIVER_ROWS)), covariances, count, rng).squeeze(0)


def _decode_latents(latents: Array) -> Array:
    """Map standard normal `latents`, of shape (..., DRIVER_ROWS), to IDM and MOBIL parameters.

    The result has the same shape.
    """
    return np.asarray(TIMID_DRIVER + (AGGRESSIVE_DRIVER - TIMID_DRIVER) * ndtr(latents))


def _fit_gaussian(latents: Array, weights: Array) -> tuple[Array, Array]:
    """Return the mean and the covariance of `latents` under normalized `weights`.

    `latents` has shape (count, DRIVER_ROWS) and `weights` (count,). The results have the shapes
    (DRIVER_ROWS,) and (DRIVER_ROWS, DRIVER_ROWS).
    """
    mean = weights @ latents
    offsets = latents - mean
    # A small effective sample size underestimates the variance, so uniform weights are mixed in
    # with the weight of one effective sample.
    uniform_fraction = weights @ weights
    weights = (1 - uniform_fraction) * weights + uniform_fraction / len(weights)
    return mean, offsets.T * weights @ offsets
