import contextlib
import itertools

import numpy as np
import pytest
from scipy.stats import kstest, spearmanr

from gyoji.core.errors import InvalidInputError
from gyoji.policies.baselines import Random, Uncontrolled
from gyoji_scenarios.highway import dynamics, highway
from gyoji_scenarios.highway.belief import Belief, sample_driver_pool
from gyoji_scenarios.highway.planning import build_problem
from gyoji_scenarios.highway.road import (
    ACCELERATION,
    AGGRESSIVE_DRIVER,
    AV,
    BRAKE,
    CAR_LENGTH_M,
    HEADING,
    LANE,
    NORMAL_DRIVER,
    OBSERVATION_NAMES,
    OBSERVED_ROWS,
    POSITION,
    PRESENT,
    SPEED,
    STEP_S,
    TIMID_DRIVER,
    check_observation,
    decode_observation,
    encode_observation,
)
from tests.support.highway import run_episodes

KEEP, RIGHT = dynamics.encode_action(0, 0), dynamics.encode_action(-1, 0)
LEFT = dynamics.encode_action(1, 0)


@pytest.fixture(scope="module")
def random_episodes(pool):
    return run_episodes(pool, Random(), range(40))


def iterate_transitions(episodes):
    for episode in episodes:
        for (_, before), (action, after) in itertools.pairwise(episode.callback_result):
            yield before, action, after


def test_model_predicts_sumo(random_episodes):
    problem, rng = build_problem(1, NORMAL_DRIVER), np.random.default_rng(0)
    errors, noise, changes = [], [], 0
    for before, action, after in iterate_transitions(random_episodes):
        predicted = problem.simulate(before.ravel(), action, rng)[0].reshape(before.shape)
        cars = (before[PRESENT] * after[PRESENT] * predicted[PRESENT]).astype(bool)
        errors.append(np.abs(after - predicted)[:OBSERVED_ROWS, cars])
        noise.append(errors[-1][SPEED] / (before[ACCELERATION, cars] * STEP_S))
        changes += np.count_nonzero(after[HEADING, 1:])
    errors, noise = np.hstack(errors), np.hstack(noise)
    print(
        f"{len(noise)} car steps, {changes} lane changes; position error: "
        f"{np.quantile(errors[POSITION], [0.5, 0.99, 0.999, 1])} m"
    )
    assert changes > 100
    assert not errors[[LANE, HEADING]].any()
    assert errors[POSITION].max() < 1e-9
    # The speeds differ by two independent samples of the acceleration noise.
    assert np.quantile(noise, 0.999) < 1


def test_no_allowed_action_causes_a_collision(random_episodes):
    assert not any(episode.metrics["collisions"] for episode in random_episodes)


def test_every_observation_is_valid_and_round_trips(random_episodes):
    for *_, after in iterate_transitions(random_episodes[:10]):
        decoded = decode_observation(check_observation(encode_observation(after)))
        np.testing.assert_allclose(decoded[:OBSERVED_ROWS], after[:OBSERVED_ROWS], atol=1e-3)


def test_unsafe_steps_are_those_with_hard_braking_or_a_slow_car(random_episodes):
    counts = []
    for episode in random_episodes:
        unsafe = 0
        for before, _, after in iterate_transitions([episode]):
            cars = (before[PRESENT] * after[PRESENT]).astype(bool)
            acceleration = (
                2 * (after[POSITION] - before[POSITION] - before[SPEED] * STEP_S) / STEP_S**2
            )
            unsafe += ((acceleration < -4) | (after[SPEED] < 15))[cars].any()
        counts.append((unsafe, episode.metrics["unsafe_steps"]))
        assert episode.metrics["safe"] == (episode.metrics["unsafe_steps"] == 0)
        assert episode.total_reward == episode.metrics["success"] - episode.metrics["unsafe_steps"]
    recounted, reported = np.transpose(counts)
    assert recounted.any()
    # A car may also brake in the step in which it is removed.
    assert set(reported - recounted) <= {0, 1}


@pytest.mark.parametrize("correlation", [0, 0.75, 1])
def test_belief_converges_to_the_desired_speeds(pool, correlation):
    rng, errors, prior_errors, is_covered = np.random.default_rng(0), [], [], []
    for episode in run_episodes(
        pool, Uncontrolled(), range(3), correlation=correlation, horizon_s=15
    ):
        roads = [road for _, road in episode.callback_result[:20]]
        belief = Belief.from_prior(encode_observation(roads[0]), correlation)
        for road in roads[1:]:
            belief = belief.compute_posterior(encode_observation(road), correlation, rng)
            belief = Belief.from_vector(belief.to_vector())
        cars = road[PRESENT, 1:] == 1
        actual = road[OBSERVED_ROWS, 1:][cars]
        samples = belief.sample_drivers(400, rng)[cars, :, 0]
        errors.extend(samples.mean(axis=1) - actual)
        prior_errors.extend(NORMAL_DRIVER[0] - actual)
        is_covered.extend(np.abs(samples.mean(axis=1) - actual) < 3 * samples.std(axis=1) + 0.05)
    assert np.abs(errors).mean() < 0.5 * np.abs(prior_errors).mean()
    assert np.mean(is_covered) > 0.85


def test_belief_recovers_from_a_wrong_point_estimate():
    rng, road = np.random.default_rng(0), decode_observation(np.zeros(len(OBSERVATION_NAMES)))
    road[:OBSERVED_ROWS, AV], road[:OBSERVED_ROWS, 1] = (1, 0, 0, 37, 0), (1, 0, 3, 37, 0)
    belief = Belief.from_prior(encode_observation(road), 0.75)
    belief.means[:], belief.covariances[:] = -2, 0  # A point mass on a timid, slower driver.
    for _ in range(10):
        road[POSITION] += road[SPEED] * STEP_S
        belief = belief.compute_posterior(encode_observation(road), 0.75, rng)
    assert belief.sample_drivers(400, rng)[0, :, 0].mean() > 36.5


@pytest.mark.parametrize("correlation", [0, 0.75, 1])
def test_drivers_are_uniform_with_the_requested_correlation(correlation):
    drivers = sample_driver_pool(correlation, np.random.default_rng(0))
    quantiles = (drivers - TIMID_DRIVER) / (AGGRESSIVE_DRIVER - TIMID_DRIVER)
    assert kstest(quantiles.ravel(), "uniform").statistic < 0.05
    ranks = spearmanr(quantiles).statistic[np.triu_indices(8, 1)]
    assert ranks.mean() == pytest.approx(6 / np.pi * np.arcsin(correlation / 2), abs=0.04)


@pytest.mark.parametrize(
    ("speed", "leader_speed", "gap"), [(33, 33, 20), (35, 25, 60), (20, 30, 3)]
)
def test_safe_acceleration_stops_just_behind_a_braking_leader(speed, leader_speed, gap):
    road = decode_observation(np.zeros(len(OBSERVATION_NAMES)))
    road[SPEED, :2], road[POSITION, 1] = (speed, leader_speed), gap + CAR_LENGTH_M
    next_speed = speed + dynamics.compute_safe_acceleration(road, AV, 1) * STEP_S
    stopping_m = (speed + next_speed) / 2 * STEP_S + next_speed**2 / 16
    assert stopping_m == pytest.approx(gap + leader_speed**2 / 16)


def test_lane_change_takes_two_steps_and_cannot_be_aborted(open_env):
    env = open_env("highway")
    step = next(step for step in map(env.reset, range(20)) if step.action_mask[0, LEFT])
    with contextlib.closing(env.fork()) as clone:
        assert clone.step([RIGHT]).applied_action[0] in (KEEP, KEEP - 1, BRAKE)
    step = env.step([LEFT])
    assert step.observation[0, [1, 3]].tolist() == [0.5, 1]
    assert not step.action_mask[0, :6].any()
    assert env.step([RIGHT]).observation[0, [1, 3]].tolist() == [1, 0]


def test_braking_to_a_stop_is_unsafe_but_not_a_collision(open_env):
    env = open_env("highway", safety_weight=3, horizon_s=24)
    for seed in range(5):
        env.reset(seed)
        step = env.step([BRAKE], steps=1000)
        assert step.truncated
        assert (step.metrics["safe"], step.metrics["collisions"]) == (0, 0)
        assert step.reward[0] == -3 * step.metrics["unsafe_steps"]


def test_other_decision_interval_is_rejected():
    with pytest.raises(InvalidInputError, match=r"decision_s: must be 0\.75"):
        highway.params.parse({"decision_s": 1.5})
