"""`graph-lookahead`: one policy for any network of signals."""

import numpy as np
import pytest
import torch

from gyoji.core.card import Card
from gyoji.core.episode import Rollout
from gyoji.core.errors import InvalidInputError
from gyoji.learn.experience import Trajectory
from gyoji.learn.lookahead.collector import LookaheadCollector
from gyoji.learn.lookahead.learner import NodeDataset, build_node_inputs
from gyoji.learn.lookahead.network import STRUCTURE, PhaseNetwork
from gyoji.policies.inspection import estimate_graph_cost, parse_self_contained_model
from gyoji.policies.model import OnnxPolicy
from gyoji.workers.env import Env
from gyoji.workers.executor import LocalExecutor

FEATURES, GREEN = 14, 11
JUNCTION = {"rows": 1, "cols": 1, "horizon_s": 300}


def build_network(order):
    torch.manual_seed(0)
    return PhaseNetwork(FEATURES, GREEN, width=8, order=order)


def export_network(network):
    return network.create_exporter().export_model()


def build_inputs(observation, layout):
    """Return the model's inputs, with every phase of each signal allowed."""
    mask = np.arange(layout.action_space.n) < np.array(layout.action_sizes)[:, None]
    structure = {name: layout.structure[name] for name in STRUCTURE}
    return structure | {"observation": observation, "action_mask": mask}


def compute_logits(onnx, inputs):
    return OnnxPolicy(Card(name="net"), onnx).session.run(["logits"], inputs)[0]


def observe_traffic(env, catalog):
    env.reset(1)
    return env.run_policy(catalog.get_policy("random"), 20).observation


def measure_delay(env, policy):
    env.reset(1)
    return env.run_policy(policy, 1000).metrics["delay_s"]


def test_the_export_on_each_network_equals_torch_on_a_padded_batch_of_all(open_env, catalog):
    network, episodes, served = build_network(order=2), [], []
    exporter = network.create_exporter()
    with torch.no_grad():  # The export must have the weights of its own time, not of the trace.
        for parameter in network.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    for env in (open_env("town", town=0), open_env("town", town=16)):
        inputs = build_inputs(observe_traffic(env, catalog), env.layout)
        observation, mask = inputs["observation"], inputs["action_mask"]
        served += 2 * [compute_logits(exporter.export_model(), inputs)[mask]]
        trajectory = Trajectory(np.stack(2 * [observation]), np.stack(2 * [mask]), *[None] * 4)
        episodes.append(build_node_inputs(trajectory, env.layout.structure))
    batch = NodeDataset(episodes).get_batch()
    scores = network.compute_scores(batch["observation"], batch)[batch["action_mask"]]
    np.testing.assert_allclose(scores.detach(), np.concatenate(served), atol=1e-4)


def test_the_export_is_self_contained_and_its_cost_can_be_estimated():
    onnx = export_network(build_network(order=1))
    sizes = {"phases": 4, "movements": 12, "neighbours": 3}
    shapes = {name: (50, *map(sizes.get, axes)) for name, (_, axes) in STRUCTURE.items()}
    shapes |= {"observation": (50, 12 * FEATURES), "action_mask": (50, 4)}
    assert {value.name for value in parse_self_contained_model(onnx).graph.input} == set(shapes)
    assert estimate_graph_cost(onnx, shapes).output_value_count == 50


def test_the_receptive_field_is_order_junctions(open_env, catalog):
    env = open_env("grid", rows=1, cols=4)
    observation = observe_traffic(env, catalog)
    perturbed = observation + np.float32([[1], [0], [0], [0]])
    for order in range(3):
        onnx = export_network(build_network(order))
        before, after = (
            compute_logits(onnx, build_inputs(x, env.layout)) for x in (observation, perturbed)
        )
        assert (before != after).any(axis=1).tolist() == [hops <= order for hops in range(4)]


def test_forks_do_not_change_the_episode_and_have_its_traffic(pool, catalog):
    grid, card = catalog.get_scenario("grid"), Card(name="net", structure=list(STRUCTURE))
    params = grid.params.parse({**JUNCTION, "horizon_s": 150, "reward": "delay"})
    onnx = export_network(build_network(order=0))
    collectors = [LookaheadCollector(card, onnx, params.reward_weights, depth) for depth in (0, 6)]
    rollouts = [Rollout(grid, params, 3, collector, collector) for collector in collectors]
    plain, forked = LocalExecutor(pool).run_rollouts(rollouts)
    trajectory, branches = forked.callback_result
    assert forked.metrics == plain.metrics
    assert not plain.callback_result[1]
    assert len(branches) > 3

    for branch in branches[1:3]:
        env = Env(pool.get_task_process(grid, params))
        env.reset(3)
        for action in trajectory.action[: branch.step]:
            env.step(action)
        assert branch.alternative != trajectory.action[branch.step]
        assert env.step(branch.alternative).reward == pytest.approx(branch.reward[0])
        env.close()


def test_lookahead_without_a_teacher_outperforms_the_fixed_program(train, open_env, catalog):
    card = train(scenario="grid", params=JUNCTION, algo="graph-lookahead", decisions=1200)
    env = open_env("grid", **JUNCTION)
    fixed_delay_s = measure_delay(env, catalog.get_policy("uncontrolled"))
    assert measure_delay(env, catalog.get_policy(card.ref)) < 0.8 * fixed_delay_s


def test_a_policy_trained_on_one_junction_transfers_to_another_network(train, open_env, catalog):
    hyper = {"teacher": "greedy", "episodes": 2, "epochs": 10, "imitation_rounds": 4}
    card = train(
        scenario="grid", params=JUNCTION, algo="graph-lookahead", decisions=600, hyper=hyper
    )
    assert "imitates greedy" in card.description
    env = open_env("grid", rows=2, cols=2, horizon_s=300)
    fixed_delay_s = measure_delay(env, catalog.get_policy("uncontrolled"))
    assert measure_delay(env, catalog.get_policy(card.ref)) < 0.8 * fixed_delay_s


@pytest.mark.parametrize(
    ("params", "hyper", "message"),
    [
        ({"observation": "sumo-rl"}, {}, "requires an observation by movement"),
        ({}, {"teacher": "actuated"}, "teacher: unknown baseline 'actuated'"),
    ],
)
def test_an_unsupported_observation_or_teacher_is_rejected(train, params, hyper, message):
    with pytest.raises(InvalidInputError, match=message):
        train(scenario="grid", algo="graph-lookahead", params=JUNCTION | params, hyper=hyper)
