import numpy as np
import pytest

from gyoji.core.episode import Episode
from gyoji.core.errors import InvalidInputError
from gyoji.core.step import Step
from tests.support.toy import Toy, ToyParams


def run_episode(**overrides):
    params = ToyParams.parse(overrides)
    episode = Episode(Toy(None, params, None), params)
    steps = [Step(episode.reset(9).record.copy())]
    while not episode.last.ended:
        step = episode.step(np.array([1, 0]))
        steps.append(Step(step.record.copy(), step.metrics))
    return episode.layout, steps


def test_the_reward_is_the_weighted_sum_of_the_selected_terms():
    layout, steps = run_episode(reward={"action": 10, "one": -1})
    assert layout.reward_terms == ("action", "one")
    assert steps[1].reward_terms.tolist() == [[1, 0], [1, 1]]
    assert steps[1].reward.tolist() == [9, -1]


def test_only_a_slot_that_acted_receives_a_reward():
    _, steps = run_episode()
    assert [step.reward[1] for step in steps] == [0, 1, 1, 0, 0, 1, 1]


def test_done_marks_each_occupants_last_step():
    _, steps = run_episode()
    assert [step.step for step in steps if step.done[1]] == [2, 6]
    assert [step.step for step in steps if step.done[0]] == [6]
    assert (steps[-1].truncated, steps[-1].metrics) == (True, {"seed": 9})


def test_history_is_newest_first_and_never_shows_an_earlier_occupant():
    layout, steps = run_episode(history=3)
    assert layout.observation_names[::2] == ("count", "count[-1]", "count[-2]")
    assert steps[4].observation[:, ::2].tolist() == [[4, 3, 2], [4, 4, 4]]
    assert not steps[3].observation[1].any()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"step": 3}, r"unknown parameter 'step' \(did you mean 'steps'\?\)"),
        ({"history": 0}, "history: .* greater than or equal to 1"),
        ({"reward": "speed"}, "reward: unknown term 'speed'; choose from one, action"),
        ({"reward": {}}, "reward: unknown term"),
        ({"pause_s": float("nan")}, "pause_s: .* finite"),
    ],
)
def test_invalid_parameter_error_names_the_field(overrides, message):
    with pytest.raises(InvalidInputError, match=message):
        ToyParams.parse(overrides)


def test_a_weight_that_could_overflow_is_rejected():
    with pytest.raises(InvalidInputError, match=r"reward.*1,000,000"):
        ToyParams.parse({"reward": {"one": -1e300}})


def test_policy_seeds_differ_from_the_episode_seed():
    _, steps = run_episode()
    seeds = [steps[0].seed, *(step.policy_seed for step in steps)]
    assert len({np.random.default_rng(seed).random() for seed in seeds}) == len(seeds)
