import subprocess
import sys

import numpy as np
import pytest
import torch

from gyoji.core.card import Card
from gyoji.core.errors import InvalidInputError
from gyoji.core.policy import Query
from gyoji.learn.algorithms import get_algorithm
from gyoji.learn.context import TrainingContext
from gyoji.learn.request import TrainRequest
from gyoji.learn.training import train_policy
from gyoji.policies.model import OnnxPolicy
from gyoji.workers.executor import LocalExecutor
from gyoji_scenarios.zones import zones
from gyoji_scenarios.zones.hyper import RoutingHyper
from gyoji_scenarios.zones.learners import (
    REWARD_SCALE,
    build_transitions,
    collect_trajectory,
    compute_advantages,
)
from gyoji_scenarios.zones.params import ZonesParams, build_layout
from tests.support.zones import start_batch

BOTTLENECK = {
    "zones": [{"id": "a"}, {"id": "narrow", "capacity": 1}, *({"id": name} for name in "bcz")],
    "links": [["a", "narrow"], ["narrow", "z"], ["a", "b"], ["b", "c"], ["c", "z"]],
    "directed": True,
    "trips": [["a", "z"]] * 4,
}
"""The short route has capacity for one of the four agents. The other route is one step longer."""
SHARED_HYPER = {"hidden": 16, "learning_rate": 0.02, "episodes": 16, "patience": 8}
HYPER = {
    "dcrl": {"minibatch": 128, "inner_steps": 4},
    "team-gradient": {},
    "hybrid-q": {"minibatch": 128, "inner_steps": 4, "exploration": 0.5},
}


def build_learner(name, **params):
    algorithm, params = get_algorithm(name), ZonesParams.parse(params)
    context = TrainingContext(
        scenario=zones,
        variants=[params],
        scenarios={},
        layout=build_layout(params.fleet_size),
        card=Card(name="draft"),
        executor=None,
        seed=0,
    )
    return algorithm.load_learner()(context, algorithm.hyper_class(**SHARED_HYPER, **HYPER[name]))


@pytest.mark.parametrize("name", HYPER)
def test_algorithm_learns_to_avoid_a_bottleneck_at_speed(name):
    learner = build_learner(name, graph=BOTTLENECK)
    for round_index in range(50):
        learner.train_round(round_index / 50)
    batch = start_batch({"graph": BOTTLENECK}, seeds=range(20))
    collect_trajectory(batch, learner.network, 8)
    episodes = batch.traffic.compute_metrics()
    # On the long route, the untrained pace of 0.5 takes 9 s and full speed takes 3 s.
    assert np.mean([metrics["travel_s"] for metrics in episodes]) < 5
    assert sum(metrics["congestion"] for metrics in episodes) == 0


@pytest.mark.parametrize("name", HYPER)
def test_onnx_export_matches_the_network(name):
    learner = build_learner(name)
    for parameter in learner.network.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    batch = start_batch({"size": 5, "storeys": 2, "agents": 100})
    steps = [step for step in collect_trajectory(batch, learner.network, 1) if len(step[1])]
    model = OnnxPolicy(Card(name="exported"), learner.export_model())
    assert len(steps) > 1
    for decisions, expected, _ in steps:
        query = Query(observation=decisions.observation, action_mask=decisions.action_mask)
        np.testing.assert_allclose(model.act(query).action, expected, atol=1e-5)


def test_first_decision_is_credited_with_its_agents_shaped_return():
    batch = start_batch({"graph": BOTTLENECK}, seeds=range(5))
    trajectory = collect_trajectory(batch, build_learner("dcrl").network.sample_actions, 8)
    data = build_transitions(batch, trajectory, RoutingHyper(gamma=0.9, shaping=2.0))
    advantages = compute_advantages(data, torch.zeros(len(data.action)), 1.0)[data.step == 0]
    returns = sum(0.9**step * result.reward for step, (*_, result) in enumerate(trajectory))
    assert len({*returns[:4]}) > 1
    np.testing.assert_allclose(REWARD_SCALE * advantages, returns + 2.0 * 2, atol=1e-3)


@pytest.mark.parametrize(
    ("params", "field"),
    [({"network": "grid", "simulator": "sumo"}, "simulator"), ({"history": 2}, "history")],
)
def test_unsupported_variant_is_rejected(params, field):
    with pytest.raises(InvalidInputError, match=f"^{field}:"):
        build_learner("dcrl", **params)


def test_same_seed_stores_the_same_policy(catalog, pool):
    hyper = {"episodes": 4, "validations": 1, "validation_episodes": 1, "scoring_episodes": 1}
    params = {"graph": BOTTLENECK, "agents": 4, "storeys": 1, "size": 4}
    request = TrainRequest(scenario="zones", params=params, hyper=hyper, decisions=100)
    first, second = (train_policy(request, catalog, LocalExecutor(pool, 1)) for _ in range(2))
    assert first.training.algo == "dcrl"
    assert first.scores.metrics["stranded"].mean == 0
    assert catalog.export_policy(first.ref) == catalog.export_policy(second.ref)


def test_scenario_imports_no_learner_and_algorithms_import_no_torch():
    script = (
        "import sys, gyoji_scenarios.zones; assert 'gyoji.learn' not in sys.modules\n"
        "import gyoji_scenarios.zones.algorithms; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
