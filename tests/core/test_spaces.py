from functools import reduce

import numpy as np
import pytest

from gyoji.core.errors import InvalidInputError
from gyoji.core.spaces import Box, Discrete, Mixed

BOX = Box(shape=(2,), low=(-1, 0), high=0.3)
CHOICE = Discrete(n=3)
MIXED = Mixed(choice=CHOICE, values=BOX)


@pytest.mark.parametrize(
    ("space", "action", "message"),
    [
        (BOX, [[0, -0.5]], r"action\[0\]\[1\] is -0.5; it must lie from 0 to 0.3"),
        (BOX, [[0, float("nan")]], "finite"),
        (BOX, [[0, 1e300]], "finite"),
        (BOX, [0, 0], r"shape must be \[1, 2\]"),
        (BOX, [[0], [0, 0]], "differ in length"),
        (BOX, [["0", "0"]], "must be a number"),
        (BOX, ["x" * 100_000, *[0] * 100_000], "must be a number"),
        (MIXED, reduce(lambda inner, _: [inner], range(2000), 0), "differ in length"),
        (BOX, None, "must be a number"),
        (CHOICE, [3], "an integer from 0 to 2"),
        (CHOICE, [0.5], "an integer from 0 to 2"),
        (CHOICE, [10**30], "must be a number"),
        (MIXED, [{"choice": 0}], "'choice' and 'values'"),
        (MIXED, [{"choice": 7, "values": [0, 0]}], r"action.choice\[0\] is 7"),
        (MIXED, [{"choice": 0, "values": [0, 9]}], r"action.values\[0\]\[1\] is 9"),
    ],
)
def test_invalid_action_error_names_the_index_and_the_valid_range(space, action, message):
    with pytest.raises(InvalidInputError, match=message):
        space.check_action(action, (1,))


def test_a_bound_that_float32_cannot_hold_exactly_is_accepted():
    assert BOX.check_action([[0.3, 0.3]], (1,)).tolist() == [[np.float32(0.3)] * 2]


@pytest.mark.parametrize("space", [BOX, CHOICE, MIXED])
@pytest.mark.parametrize("agent_count", [0, 4])
def test_samples_round_trip_through_json(space, agent_count):
    action = space.sample(np.random.default_rng(0), agent_count)
    np.testing.assert_array_equal(space.check_action(space.to_json(action), (agent_count,)), action)


def test_samples_respect_the_mask():
    mask = np.tile([True, False, True], (200, 1))
    assert set(CHOICE.sample(np.random.default_rng(0), 200, mask)) == {0, 2}
