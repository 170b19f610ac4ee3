"""A model that Stable-Baselines3 saved is imported with exactly its actions, or rejected."""

import io
import pickle
from dataclasses import replace
from functools import partial
from zipfile import ZIP_DEFLATED, ZipFile

import gymnasium
import numpy as np
import pytest
import torch
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor

from gyoji.core.card import Card
from gyoji.core.errors import InvalidInputError
from gyoji.core.layout import Layout
from gyoji.core.policy import Query
from gyoji.core.spaces import Box, Discrete
from gyoji.envs.adapters import to_gym_space
from gyoji.learn.sb3.importing import convert_sb3_model
from gyoji.policies.model import OnnxPolicy

CHOICES, VALUES = Discrete(n=4), Box(shape=(2,), low=(-3.5, 0), high=(1.5, 1))
SMALL = {"net_arch": [8, 8]}


class CustomPolicy(ActorCriticPolicy):
    def _predict(self, observation, deterministic=False):
        return super()._predict(-observation, deterministic)


class Tanh(torch.nn.ReLU):
    """Has the name of one of torch's classes, but not its function."""


class DoublingExtractor(FlattenExtractor):
    def forward(self, observations):
        return 2 * observations


def build_layout(actions, features=5):
    return Layout(
        agents=("a", "b"),
        observation_space=Box(shape=(features,)),
        observation_names=tuple(map(str, range(features))),
        action_space=actions,
    )


def save_model(path, algorithm, actions, policy="MlpPolicy", options=SMALL):
    env = gymnasium.Env()
    env.observation_space = gymnasium.spaces.Box(0, 1, (5,))
    env.action_space = to_gym_space(actions)
    model = algorithm(policy, env, policy_kwargs=dict(options), seed=0)
    with torch.no_grad():
        for parameter in model.policy.parameters():
            parameter.normal_(0, 0.5)
    model.save(path)
    return model


def replace_state_dict(path, state_dict):
    with ZipFile(path) as archive:
        attributes = archive.read("data")
    torch.save(state_dict, content := io.BytesIO())
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        archive.writestr("data", attributes)
        archive.writestr("policy.pth", content.getvalue())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.zip"


@pytest.mark.parametrize(
    ("algorithm", "actions", "policy", "options"),
    [
        (PPO, CHOICES, "MlpPolicy", {}),
        (
            PPO,
            VALUES,
            "MlpPolicy",
            {"activation_fn": torch.nn.ELU, "net_arch": {"pi": [4], "vf": []}},
        ),
        (DQN, CHOICES, "MlpPolicy", SMALL),
        (QRDQN, CHOICES, "MlpPolicy", SMALL | {"n_quantiles": 7}),
        (SAC, VALUES, "MlpPolicy", SMALL),
        (CrossQ, VALUES, "MlpPolicy", SMALL),
        (TD3, VALUES, "MlpPolicy", SMALL | {"activation_fn": torch.nn.LeakyReLU}),
        (ARS, VALUES, "LinearPolicy", {}),
        (ARS, VALUES, "MlpPolicy", SMALL),
        (RecurrentPPO, CHOICES, "MlpLstmPolicy", {"n_lstm_layers": 2, "lstm_hidden_size": 6}),
        (
            RecurrentPPO,
            VALUES,
            "MlpLstmPolicy",
            SMALL | {"n_lstm_layers": 2, "lstm_kwargs": {"bias": False, "dropout": 0.5}},
        ),
        (RecurrentPPO, VALUES, "MlpLstmPolicy", {"shared_lstm": True, "enable_critic_lstm": False}),
        (ARS, VALUES, "LinearPolicy", {"with_bias": True}),
        (ARS, VALUES, "LinearPolicy", {"squash_output": True}),
        (ARS, VALUES, "MlpPolicy", SMALL | {"with_bias": False}),
        (ARS, VALUES, "MlpPolicy", SMALL | {"squash_output": False}),
        (ARS, CHOICES, "MlpPolicy", SMALL),
        (CrossQ, VALUES, "MlpPolicy", SMALL | {"batch_norm_eps": 0.5}),
        (CrossQ, VALUES, "MlpPolicy", SMALL | {"batch_norm": False}),
        (A2C, VALUES, "MlpPolicy", {"net_arch": [], "share_features_extractor": False}),
        (TRPO, CHOICES, "MlpPolicy", {"features_extractor_class": FlattenExtractor}),
        (MaskablePPO, CHOICES, "MlpPolicy", SMALL),
        (TQC, VALUES, "MlpPolicy", SMALL | {"n_quantiles": 3, "activation_fn": torch.nn.Sigmoid}),
        (DDPG, VALUES, "MlpPolicy", SMALL),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_imported_model_has_the_actions_of_the_saved_one(
    path, algorithm, actions, policy, options
):
    trained = save_model(path, algorithm, actions, policy, options)
    served = OnnxPolicy(Card(name="imported"), convert_sb3_model(path, build_layout(actions)))

    state = expected_state = None
    for observation in np.random.default_rng(0).normal(size=(3, 50, 5)).astype(np.float32):
        expected, expected_state = trained.predict(observation, expected_state, deterministic=True)
        decision = served.act(Query(observation=observation, state=state))
        state = decision.state
        np.testing.assert_allclose(decision.action, expected, atol=1e-5)
    assert len(np.unique(expected)) > 1


def test_padding_is_hidden_from_the_model(path):
    trained = save_model(path, PPO, CHOICES)
    padded = replace(build_layout(Discrete(n=6), 9), observation_sizes=(5, 3), action_sizes=(4, 2))
    served = OnnxPolicy(Card(name="imported"), convert_sb3_model(path, padded))

    observation = np.random.default_rng(0).normal(size=(50, 9)).astype(np.float32)
    expected, _ = trained.predict(observation[:, :5], deterministic=True)
    assert (served.act(Query(observation=observation)).action == expected).all()
    mask = np.tile(np.arange(6) < 2, (50, 1))
    assert served.act(Query(observation=observation, action_mask=mask)).action.max() == 1


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (build_layout(CHOICES, 7), "observes 5 features, but a has 7, b has 7"),
        (build_layout(Discrete(n=3)), "has 4 choices, but a has 3"),
        (build_layout(VALUES), "actions are not the scenario's"),
    ],
)
def test_a_model_for_other_spaces_is_rejected(path, layout, message):
    save_model(path, PPO, CHOICES)
    with pytest.raises(InvalidInputError, match=message):
        convert_sb3_model(path, layout)


def test_nothing_in_the_file_is_executed(path, tmp_path):
    class FileCreator:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    save_model(path, PPO, CHOICES)
    replace_state_dict(path, {"weight": FileCreator()})

    with pytest.raises(InvalidInputError, match=r"policy\.pth is not a plain state dict"):
        convert_sb3_model(path, build_layout(CHOICES))
    (statistics := tmp_path / "vecnormalize.pkl").write_bytes(pickle.dumps(FileCreator()))
    with pytest.raises(InvalidInputError, match=r"not a valid file that VecNormalize\.save wrote"):
        convert_sb3_model(path, build_layout(CHOICES), vec_normalize=statistics)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("algorithm", "actions", "policy", "options", "message"),
    [
        (PPO, CHOICES, CustomPolicy, {}, "policy_class"),
        (PPO, CHOICES, "MlpPolicy", {"activation_fn": Tanh}, "activation_fn"),
        (PPO, CHOICES, "MlpPolicy", {"activation_fn": torch.nn.GELU}, "activation_fn=.*GELU"),
        (
            DQN,
            CHOICES,
            "MlpPolicy",
            {"features_extractor_class": DoublingExtractor},
            "features_extractor",
        ),
        (partial(PPO, use_sde=True), VALUES, "MlpPolicy", {}, "use_sde"),
        (partial(SAC, use_sde=True), VALUES, "MlpPolicy", SMALL, "use_sde"),
        (RecurrentPPO, CHOICES, "MlpLstmPolicy", {"lstm_kwargs": {"batch_first": True}}, "lstm_kw"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_option_that_is_not_converted_is_rejected_by_name(
    path, algorithm, actions, policy, options, message
):
    save_model(path, algorithm, actions, policy, options)
    with pytest.raises(InvalidInputError, match=f"{message}.* cannot be converted exactly"):
        convert_sb3_model(path, build_layout(actions))


def test_an_unknown_option_layer_or_dtype_is_rejected_by_name(path):
    def assert_rejected(message):
        model.save(path)
        with pytest.raises(InvalidInputError, match=message):
            convert_sb3_model(path, build_layout(CHOICES))

    model = save_model(path, PPO, CHOICES)
    model.policy.mlp_extractor.shared_net = torch.nn.Linear(5, 5)
    assert_rejected(r"tensor mlp_extractor\.shared_net")
    model.policy_kwargs["layer_norm"] = True
    assert_rejected("policy_kwargs layer_norm=True")
    model.policy.double()
    assert_rejected("is torch.float64, not float32")


@pytest.mark.parametrize(
    ("state_dict", "message"),
    [
        ({}, "not one of Stable-Baselines3's MLP policies"),
        ({"action_net.weight": torch.zeros(1).expand(10**6, 10**6)}, "larger than its storage"),
        ({"action_net.weight": torch.zeros(300_000)}, "unpacks to more than 1 MB"),
        ({"action_net.weight": torch.eye(4).to_sparse()}, "not a valid model that"),
        ({"action_net.weight": "text"}, "not a valid model that"),
        ([], "not a valid model that"),
    ],
    ids=["empty", "expanded", "compressed", "sparse", "not-a-tensor", "not-a-dict"],
)
@pytest.mark.filterwarnings("ignore:Validating sparse tensor")
def test_a_malformed_or_oversized_state_dict_is_rejected(path, monkeypatch, state_dict, message):
    monkeypatch.setattr("gyoji.learn.sb3.saved._MAX_BYTES", 1 << 20)
    save_model(path, PPO, CHOICES)
    replace_state_dict(path, state_dict)
    with pytest.raises(InvalidInputError, match=message):
        convert_sb3_model(path, build_layout(CHOICES))


def test_other_files_are_rejected(path):
    with pytest.raises(InvalidInputError, match="cannot be read"):
        convert_sb3_model(path, build_layout(CHOICES))
    path.write_text("no zip")
    with pytest.raises(InvalidInputError, match="not a valid model that Stable-Baselines3 saved"):
        convert_sb3_model(path, build_layout(CHOICES))
