"""Trajectories, normalization and the replay buffer."""

import numpy as np
import pytest

from gyoji.learn.experience import ReplayBuffer, Trajectory
from gyoji.learn.hyper import OffPolicyHyper
from gyoji.learn.normalization import Normalizer, RunningMeanStd


def build_trajectory(terminated=False):
    """Return an episode in which slot 0 has two agents in succession, and slot 1 has none."""
    active = np.array([[1, 0], [1, 0], [0, 0], [1, 0], [1, 0]], bool)
    return Trajectory(
        observation=np.arange(10, dtype=np.float32).reshape(5, 2, 1),
        action_mask=np.ones((5, 2, 0), bool),
        active=active,
        action=np.zeros((4, 2)),
        reward=np.array([[1, 0], [2, 0], [0, 0], [4, 0]], np.float32),
        terminated=terminated,
    )


def test_idle_slots_add_no_samples():
    assert build_trajectory().select_samples(
        build_trajectory().observation[:-1]
    ).ravel().tolist() == [0, 2, 6]


@pytest.mark.parametrize(("terminated", "last_return"), [(False, 4 + 0.5 * 10), (True, 4)])
def test_a_return_ends_with_its_agent_and_bootstraps_at_truncation(terminated, last_return):
    episode, values = build_trajectory(terminated), np.full((5, 2), 10.0)
    advantages = episode.compute_advantages(episode.reward, values, gamma=0.5, gae_lambda=1)
    assert (episode.select_samples(advantages) + 10).tolist() == [1 + 0.5 * 2, 2, last_return]


def test_reward_normalization_preserves_the_order_of_returns_of_any_length():
    normalizer = Normalizer(1, input_limit=10)
    normalizer.add_trajectories([build_trajectory()], gamma=0.9)

    def compute_return(*rewards):
        non_terminal = np.arange(len(rewards))[::-1] > 0
        normalized = normalizer.normalize_rewards(np.array(rewards), non_terminal, 0.9)
        return normalized @ 0.9 ** np.arange(len(rewards))

    assert compute_return(1.9) == pytest.approx(compute_return(1, 1), abs=1e-5)
    assert compute_return(1.9) < compute_return(1, 1, 0.01)


def test_running_statistics_equal_those_of_all_rows():
    rows, moments = np.random.default_rng(0).normal(50, 3, (100, 2)), RunningMeanStd.create_empty(2)
    for part in np.split(rows, [1, 1, 30]):
        moments.add_rows(part)
    np.testing.assert_allclose([moments.mean, moments.std], [rows.mean(0), rows.std(0)])


def test_a_full_replay_buffer_overwrites_its_oldest_rows():
    replay = ReplayBuffer(OffPolicyHyper(buffer_size=4, batch_size=200))
    for rows, kept in ((range(3), range(3)), (range(3, 6), range(2, 6)), (range(9), range(5, 9))):
        replay.add_rows({"n": np.array(rows)})
        assert set(replay.sample_batch(np.random.default_rng(0))["n"]) == set(kept)
