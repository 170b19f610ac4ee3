"""`act` rejects values that no env gives, and accepts all that one does."""

from dataclasses import replace

import numpy as np
import pytest

import gyoji
from gyoji.core import plugins
from gyoji.core.card import Card
from gyoji.core.episode import Episode
from gyoji.core.errors import InvalidInputError
from gyoji.core.layout import Layout
from gyoji.core.policy import RawQuery
from gyoji.core.spaces import Box, Discrete
from gyoji.core.task import Outcome
from gyoji.learn.graph import Graph
from gyoji.policies.baselines import Random
from gyoji.policies.inference import select_actions
from gyoji.policies.model import OnnxPolicy

SCENARIO = "resco-cologne3"


@pytest.fixture(scope="module")
def signal_query():
    with gyoji.make(SCENARIO) as env:
        observation, info = env.reset(seed=0)
    structure = env.layout.structure
    return {"observation": observation, "action_mask": info["action_mask"], "structure": structure}


def replace_entry(array, index, value):
    changed = array.astype(float)
    changed[index] = value
    return changed


def build_maskless_model(observation_space=None):
    """Return a policy without an `action_mask` input, whose logits are its observation."""
    graph = Graph()
    x = graph.add_input("observation", "agents", 3)
    graph.add_output(
        "action", graph.add_node("ArgMax", x, axis=1, keepdims=0), "agents", dtype=np.int64
    )
    graph.add_output("logits", x, "agents", 3)
    spaces = {"observation_space": observation_space, "action_space": Discrete(n=3)}
    return OnnxPolicy(Card(name="maskless", stochastic=True, **spaces), graph.serialize_model())


@pytest.mark.parametrize("is_remote", [False, True], ids=["local", "remote"])
@pytest.mark.parametrize("scenario", [None, SCENARIO])
@pytest.mark.parametrize("name", ["greedy", "pretrained-signals"])
def test_invalid_value_is_named(server, signal_query, name, scenario, is_remote):
    policy = gyoji.load_policy(name, scenario=scenario, url=server.url if is_remote else None)
    assert len(policy.act(**signal_query)[0]) == 3
    for field, index, value, message in [
        ("observation", (2, 5), -999, r"row 2, feature 5.* is -999.* from 0 to 5"),
        ("observation", (0, 1), 6, r"row 0, feature 1.* is 6.* from 0 to 5"),
        ("observation", (1, 3), np.nan, r"observation\[1\]\[3\] is nan"),
        ("observation", (1, 3), 1e39, r"observation\[1\]\[3\] is 1e\+39"),
        ("action_mask", 1, 0, "row 1 allows no choice"),
        ("action_mask", (2, 0), 0.5, "row 2, choice 0 is 0.5"),
        ("action_mask", (2, 1), -1, "row 2, choice 1 is -1"),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            policy.act(**signal_query | {field: replace_entry(signal_query[field], index, value)})


def test_structure_outside_its_ranges_is_rejected(signal_query):
    policy, structure = gyoji.load_policy("pretrained-signals"), signal_query["structure"]
    for name, array, message in [
        *(
            ("neighbours", replace_entry(structure["neighbours"], (1, 0), value), "from -1 to 2")
            for value in (3, -2, 0.5, 1e30)
        ),
        ("phase_movements", structure["phase_movements"] * 9, "from 0 to 1"),
        ("cyclic", structure["cyclic"][:1], "a row for each of the observation's 3 agents"),
    ]:
        with pytest.raises(InvalidInputError, match=rf"structure\.{name}.*{message}"):
            policy.act(**signal_query | {"structure": structure | {name: array}})


def test_zeros_and_values_near_a_bound_are_accepted():
    policy = build_maskless_model(Box(shape=(3,), low=10, high=(20, 20, 30)))
    assert select_actions(policy, RawQuery([[0, 0, 0], [9.5, 20.5, 31]])).action.tolist() == [0, 2]
    with pytest.raises(InvalidInputError, match=r"env 1, row 0, feature 1 is 31.* from 10 to 20"):
        select_actions(policy, RawQuery([[[0, 0, 0]], [[10, 31, 31]]]))
    with pytest.raises(InvalidInputError, match=r"is -1, .* from 0 to inf"):
        select_actions(build_maskless_model(Box(shape=(3,), low=0)), RawQuery([1e9, -0.05, -1]))


def test_float16_infinity_is_rejected():
    with pytest.raises(InvalidInputError, match=r"observation\[0\] is inf"):
        select_actions(build_maskless_model(), RawQuery(np.array([np.inf, 0, 0], np.float16)))


def test_model_that_ignores_the_mask_gives_no_forbidden_choice():
    policy, observation = build_maskless_model(), [[0, 1, 9]] * 2
    assert select_actions(
        policy, RawQuery(observation, [[1, 1, 1], [0, 1, 0]])
    ).action.tolist() == [2, 1]
    question = RawQuery(observation, [[1, 1, 1], [1, 1, 0]])
    assert select_actions(policy, question).action.tolist() == [2, 0]
    assert select_actions(policy, replace(question, sample=True, seed=0)).action[1] in (0, 1)


@pytest.mark.parametrize(
    ("state", "message"), [([1, 2], "takes 3 values per row, not 2"), ([1, np.inf, 0], "finite")]
)
def test_invalid_state_is_rejected(state, message):
    with pytest.raises(InvalidInputError, match=f"state: .*{message}"):
        gyoji.load_policy("pi-saturation").act([1, 0, 1], state=state)


@pytest.mark.parametrize(
    ("scenario_id", "history"),
    [*((name, 1) for name in plugins.list_scenario_ids()), (SCENARIO, 3), ("highway", 3)],
)
def test_every_step_result_is_accepted(open_env, catalog, scenario_id, history):
    scenario = catalog.get_scenario(scenario_id)
    overrides = {"horizon_s": 30} if "horizon_s" in scenario.params.model_fields else {}
    env = open_env(scenario, history=history, **overrides)
    policies = [
        catalog.get_policy(card.name)
        for card in catalog.list_cards(scenario)
        if card.family and not (card.env_only or card.slow)
        if card.params.get("history", history) == history
    ]
    layout, step = env.layout, env.reset(1)
    while True:
        question = RawQuery(step.observation, step.action_mask, None, layout.structure, seed=0)
        for policy in policies:
            assert len(select_actions(policy, question).action) == len(layout.agents)
        action = select_actions(Random(), replace(question, layout=layout, seed=step.step)).action
        if step.ended:
            break
        step = env.step(action)
    assert step.step > 0


def test_idle_slot_with_an_all_false_mask_is_accepted():
    class HalfIdleTask:
        layout = Layout(
            agents=("active", "idle"),
            observation_space=Box(shape=(3,), low=1, high=2),
            observation_names=("a", "b", "c"),
            action_space=Discrete(n=3),
        )

        def reset(self, seed):
            rows = [[1, 2, 1], [0, 0, 0]]
            return Outcome(time=0, observation=rows, action_mask=rows, active=[True, False])

    step = Episode(HalfIdleTask(), plugins.load_scenario("ring").params()).reset(0)
    question = RawQuery(step.observation, step.action_mask, layout=HalfIdleTask.layout)
    assert select_actions(build_maskless_model(), question).action.tolist() == [1, 0]
