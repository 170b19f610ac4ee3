"""Running an ONNX policy: defaults, sampling and errors."""

import numpy as np
import pytest

from gyoji.core.card import Card
from gyoji.core.errors import InvalidInputError
from gyoji.core.policy import Query
from gyoji.core.spaces import Box, Discrete
from gyoji.learn.graph import Graph
from gyoji.policies.model import OnnxPolicy

BOX = Box(shape=(1,), low=0, high=4)
SAMPLE_COUNT = 20_000


def build_policy(space, add_outputs):
    """Return a policy whose action is its observation, with the outputs of `add_outputs`."""
    graph = Graph()
    x = graph.add_input("observation", "agents", space.choice_count or 1)
    graph.add_action_output(x, space)
    add_outputs(graph, x)
    return OnnxPolicy(Card(name="toy", action_space=space), graph.serialize_model())


def sample_actions(policy, row, seed=1, **fields):
    return policy.act(
        Query(observation=np.tile(row, (SAMPLE_COUNT, 1)), sample=True, seed=seed, **fields)
    ).action


@pytest.fixture
def discrete_policy():
    return build_policy(
        Discrete(n=3),
        lambda graph, x: graph.add_output("logits", graph.mask_scores(x, 3), "agents", 3),
    )


def test_choices_follow_the_softmax_and_the_mask(discrete_policy):
    mask = np.tile([True, True, False], (SAMPLE_COUNT, 1))
    actions = sample_actions(discrete_policy, np.log([1, 3, 100]), action_mask=mask)
    assert actions.max() == 1
    assert actions.mean() == pytest.approx(0.75, abs=0.01)


def test_sampling_is_reproducible_by_seed(discrete_policy):
    assert (
        sample_actions(discrete_policy, [0, 0, 0]) == sample_actions(discrete_policy, [0, 0, 0])
    ).all()
    assert (
        sample_actions(discrete_policy, [0, 0, 0])
        != sample_actions(discrete_policy, [0, 0, 0], seed=2)
    ).any()


def test_normal_samples_are_clipped_to_the_space():
    actions = sample_actions(
        build_policy(BOX, lambda graph, x: graph.add_gaussian_outputs(x, np.array([0.5]))), [3.5]
    )
    assert actions.max() == 4
    assert np.quantile(actions, [0.1587, 0.5]) == pytest.approx([3, 3.5], abs=0.02)


def test_tanh_samples_are_scaled_to_the_space():
    def add_outputs(graph, x):
        graph.add_output("tanh_mean", x, "agents", 1)
        graph.add_output("tanh_std", graph.add_node("Abs", x), "agents", 1)

    actions = sample_actions(build_policy(BOX, add_outputs), [1])
    assert np.quantile(actions, [0.1587, 0.5]) == pytest.approx([2, 2 + 2 * np.tanh(1)], abs=0.05)


def test_missing_mask_allows_every_choice(discrete_policy):
    assert discrete_policy.act(Query(observation=np.array([[0, 1, 2]]))).action.tolist() == [2]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"observation": np.zeros((2, 4))}, r"observation: .* shape \[agents, 3\], not \[2, 4\]"),
        ({"action_mask": np.ones((2, 2))}, r"action_mask: .* shape \[agents, 3\], not \[2, 2\]"),
        ({"action_mask": np.ones((1, 3))}, "action_mask: must have one row per agent, 2, not 1"),
    ],
)
def test_wrong_query_shape_is_named(discrete_policy, query, message):
    with pytest.raises(InvalidInputError, match=message):
        discrete_policy.act(Query(**{"observation": np.zeros((2, 3)), **query}))


def test_missing_structure_and_missing_distribution_are_named():
    policy = build_policy(
        BOX, lambda graph, x: graph.add_output("more", graph.add_input("serves", 2), 2)
    )
    with pytest.raises(InvalidInputError, match=r"structure: .* requires the array 'serves'"):
        policy.act(Query(observation=np.zeros((1, 1))))
    with pytest.raises(InvalidInputError, match="sample: policy 'toy' is deterministic"):
        sample_actions(policy, [0])
