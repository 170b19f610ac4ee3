"""Every general algorithm learns a toy task, and its ONNX export matches the trained network."""

import numpy as np
import pytest
import torch

from gyoji.core.policy import Query
from tests.learn.toy_tasks import SLOTS

ON_POLICY = {"hidden": [16], "episodes": 1, "gamma": 0.5, "learning_rate": 0.02}
PPO = ON_POLICY | {"n_epochs": 4, "batch_size": 128}
TRPO = ON_POLICY | {"target_kl": 0.1, "n_critic_updates": 2, "cg_max_steps": 5}
OFF_POLICY = ON_POLICY | {
    "learning_rate": 0.01,
    "learning_starts": 40,
    "batch_size": 64,
    "updates_per_decision": 0.5,
    "tau": 0.1,
}
ANNEALED = OFF_POLICY | {"hidden": [64], "gamma": 0.2, "anneal": True}
CROSSQ = ANNEALED | {"tau": 1, "policy_delay": 1}
MIXED = ANNEALED | {"hidden": [32], "output_penalty": 0.02, "noise": 0.4, "updates_per_decision": 1}
POPULATION = {"episodes": 1}

CASES = [
    ("cmaes", "discrete", 800, POPULATION | {"population": 6}),
    ("cmaes", "box", 1600, POPULATION | {"population": 6}),
    ("cmaes", "mixed", 2400, POPULATION | {"population": 6, "hidden": [2], "inputs": ["cue"]}),
    ("ppo", "discrete", 240, PPO),
    ("ppo", "box", 320, PPO | {"action_scale": 0.5}),
    ("trpo", "discrete", 240, TRPO),
    ("trpo", "box", 320, TRPO | {"input_centre": [1000, 7], "input_scale": 50}),
    ("a2c", "discrete", 320, ON_POLICY),
    ("maskable-ppo", "discrete", 240, PPO),
    ("recurrent-ppo", "box", 400, PPO | {"lstm_hidden_size": 8}),
    ("dqn", "discrete", 160, OFF_POLICY),
    ("qrdqn", "discrete", 160, OFF_POLICY | {"n_quantiles": 5}),
    ("sac", "box", 400, ANNEALED),
    ("td3", "box", 320, OFF_POLICY),
    ("ddpg", "box", 240, OFF_POLICY),
    ("tqc", "box", 240, OFF_POLICY),
    ("crossq", "box", 560, CROSSQ),
    ("ars", "box", 1200, POPULATION | {"n_delta": 3, "learning_rate": 0.15, "delta_std": 0.2}),
    ("ars", "discrete", 480, POPULATION | {"n_delta": 3}),
    ("iql", "discrete", 240, OFF_POLICY),
    ("maddpg", "discrete", 320, OFF_POLICY),
    ("maddpg", "mixed", 640, MIXED),
]


def select_best_choice(scores, mask):
    return np.where(mask, scores, -np.inf).argmax(axis=1)


def decode_outputs(outputs, mask, scale_values):
    """Return the actions for rows of a score for each column of `mask`, followed by values."""
    scores, values = np.split(outputs, [mask.shape[1]], axis=1)
    if not mask.size:
        return scale_values(values)
    choice = select_best_choice(scores, mask)
    return np.column_stack([choice, scale_values(values)]) if values.size else choice


def predict_cmaes(learner, observation, mask, state):
    """Evaluate the documented formula with numpy, on the stored weights."""
    weights, hyper = learner.get_weights(), learner.hyper
    x = observation[:, :1] if hyper.inputs == ("cue",) else observation
    x = ((x - weights["centre"]) / weights["scale"]).clip(-10, 10)
    remaining = weights["mean"]
    output_count = mask.shape[1] + (learner.card.action_space.type != "discrete")
    for depth, width in enumerate((*hyper.hidden, output_count)):
        layer, remaining = np.split(remaining, [width * (x.shape[1] + 1)])
        x = np.column_stack([np.tanh(x) if depth else x, np.ones(len(x))])
        x = x @ layer.reshape(width, -1).T
    assert not remaining.size
    return decode_outputs(x, mask, lambda values: (4 + 2 * values).clip(2, 6)), None


def predict_multi_agent(learner, observation, mask, state):
    inputs = torch.from_numpy(learner.normalizer.normalize_observations(observation))
    outputs = learner.online["policy"](inputs[:, None])[:, 0].detach().numpy()
    return decode_outputs(outputs, mask, lambda values: 4 + 2 * np.tanh(values)), None


def predict_sb3(learner, observation, mask, state):
    if not learner.USES_GRADIENTS and mask.size:  # The library's `predict` would ignore the mask.
        inputs = torch.from_numpy(learner.normalizer.normalize_observations(observation))
        scores = learner.model.policy.action_net(inputs).detach().numpy()
        return select_best_choice(scores, mask), None
    inputs = learner.encode_observations(observation, mask)
    action, state = learner.model.predict(inputs, state, deterministic=True)
    action_scale = getattr(learner.hyper, "action_scale", 1)
    return action if mask.size else 4 + 2 * action_scale * action, state


REFERENCES = {"cmaes": predict_cmaes, "iql": predict_multi_agent, "maddpg": predict_multi_agent}


@pytest.mark.parametrize(
    ("algo", "actions", "decisions", "hyper"), CASES, ids=[f"{c[0]}-{c[1]}" for c in CASES]
)
def test_algorithm_learns_and_its_export_matches_the_reference(
    train, learners, catalog, algo, actions, decisions, hyper
):
    params = {
        "actions": actions,
        "transient_cue": algo == "recurrent-ppo",
        "invert_odd_slots": algo in ("iql", "maddpg"),
    }
    card = train(algo=algo, params=params, decisions=decisions, hyper=hyper)

    assert card.scores.metrics["hit"].mean > 0.8
    assert card.scores.metrics["forbidden"].mean == 0
    served, predict = catalog.get_policy(card.ref), REFERENCES.get(algo, predict_sb3)
    assert card.stochastic == served.can_sample
    rng, state, expected_state = np.random.default_rng(0), None, None
    for _ in range(4):
        observation = rng.normal((1000, 7), (60, 1), (SLOTS, 2)).astype(np.float32)
        mask = rng.permuted(np.tile([True, True, False], (SLOTS, 1)), axis=1)
        mask = mask[:, : card.action_space.choice_count]
        decision = served.act(Query(observation=observation, action_mask=mask, state=state))
        expected, expected_state = predict(learners[-1], observation, mask, expected_state)
        np.testing.assert_allclose(decision.action, expected, atol=1e-4)
        state = decision.state


@pytest.mark.parametrize(
    ("algo", "hyper"),
    [
        ("ppo", PPO | {"learning_rate": 0.05, "ent_coef": 0.3}),
        ("dqn", OFF_POLICY | {"updates_per_decision": 20}),
    ],
)
def test_returns_bootstrap_at_truncation(train, algo, hyper):
    card = train(scenario="truncation", algo=algo, decisions=15, hyper=hyper | {"gamma": 0.99})
    assert card.scores.metrics["stayed"].mean == 1
