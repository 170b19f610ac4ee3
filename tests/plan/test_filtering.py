import numpy as np
import pytest

from gyoji.core.errors import InvalidInputError
from gyoji.plan import ParticleFilter, normalize_log_weights, resample_indices
from gyoji.plan.examples.light_dark import LIGHT_POSITION, MOVES, light_dark, starts
from gyoji.plan.examples.tiger import LISTEN, TIGER

RIGHT = MOVES.index(1)


def test_filter_follows_bayes_rule():
    rng = np.random.default_rng(0)
    particle_filter = ParticleFilter(
        TIGER, lambda count, rng: rng.integers(2, size=(count, 1)), 20_000
    )
    belief = particle_filter.start(rng)
    for observation, expected in [(1, 0.85), (1, 0.85**2 / (0.85**2 + 0.15**2)), (0, 0.85)]:
        belief = particle_filter.update(belief, LISTEN, [observation], rng)
        assert belief.mean() == pytest.approx(expected, abs=0.01)


def test_filter_recovers_from_a_zero_likelihood_observation():
    particle_filter, rng = ParticleFilter(light_dark(), starts), np.random.default_rng(0)
    # Every particle moves to the light, where observations are exact, but -25 is observed.
    belief = particle_filter.update(np.full((1000, 1), LIGHT_POSITION - 1), RIGHT, [-25.0], rng)
    assert LIGHT_POSITION not in belief
    assert len(np.unique(belief)) > 20
    assert belief.mean() < 0


def test_likely_observation_keeps_a_point_belief():
    particle_filter, rng = ParticleFilter(light_dark(), starts), np.random.default_rng(0)
    assert (particle_filter.update(np.zeros((1000, 1)), RIGHT, [3.0], rng) == 1).all()


def test_normalization_handles_underflow_and_zero_likelihood():
    assert normalize_log_weights(np.array([-5000, -5000 - np.log(3)])) == pytest.approx(
        [0.75, 0.25]
    )
    assert normalize_log_weights(np.full(4, -np.inf)).tolist() == [0.25] * 4


def test_resampled_counts_are_within_one_of_their_expectation():
    rng = np.random.default_rng(0)
    weights = rng.dirichlet(np.ones(30))
    counts = np.bincount(resample_indices(weights, 500, rng), minlength=30)
    assert np.abs(counts - 500 * weights).max() < 1


def test_observation_of_the_wrong_size_is_rejected():
    particle_filter, rng = ParticleFilter(light_dark(), starts), np.random.default_rng(0)
    with pytest.raises(InvalidInputError, match=r"^observation:"):
        particle_filter.update(particle_filter.start(rng), RIGHT, [1.0, 2.0], rng)
