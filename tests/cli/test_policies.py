"""`gyoji policies`."""

import gymnasium
import numpy as np

from gyoji.core.card import Card
from gyoji.core.policy import Query
from gyoji.store.catalog import ShippedPolicy
from tests.support.cli import invoke_gyoji, run_gyoji_json
from tests.support.models import build_constant_model


def invoke_policies(*arguments, **options):
    return invoke_gyoji("policies", *arguments, **options)


def test_model_is_imported_aliased_exported_and_removed(home, tmp_path):
    model, copy = tmp_path / "model.onnx", tmp_path / "copy.onnx"
    for action in (0.25, 0.5):
        model.write_bytes(build_constant_model(3, action))
        invoke_policies(
            "import", model, "--name", "mine", "--scenario", "ring", "--set", "decision_s=2"
        )
    assert "mine@live is now mine@1" in invoke_policies("alias", "mine@1", "live").stdout
    assert "live=1" in invoke_policies("list", "--scenario", "ring").stdout
    assert "decision_s=2" in invoke_policies("show", "mine").stdout
    assert run_gyoji_json("policies", "show", "mine@live")["version"] == 1
    invoke_policies("export", "mine@live", copy)
    assert copy.read_bytes() == build_constant_model(3, 0.25)
    assert "mine@live" in invoke_policies("remove", "mine@1", expect_success=False).stderr
    invoke_policies("remove", "mine")
    assert "mine" not in invoke_policies("list", "--json").stdout


def test_exported_directory_loads_as_a_shipped_policy(catalog, tmp_path):
    catalog.stored_policies.add_model(Card(name="mine", kind="trained"), b"model", b"weights")
    invoke_policies("export", "mine", tmp_path / "out")
    shipped = ShippedPolicy("pretrained-mine", tmp_path / "out")
    assert (shipped.card.ref, shipped.card.kind) == ("pretrained-mine@1", "shipped")
    assert shipped.policy.onnx == b"model"
    assert (tmp_path / "out" / "weights.safetensors").read_bytes() == b"weights"
    invoke_policies("export", "mine", tmp_path / "out")
    catalog.stored_policies.add_model(Card(name="mine", kind="uploaded"), b"another")
    assert (
        "contains weights.safetensors"
        in invoke_policies("export", "mine", tmp_path / "out", expect_success=False).stderr
    )
    assert (
        ".onnx"
        in invoke_policies("export", "mine", tmp_path / "plan.xml", expect_success=False).stderr
    )


def test_imported_sb3_zip_gives_the_same_actions_and_is_not_slow(catalog, tmp_path):
    from stable_baselines3 import PPO

    env = gymnasium.Env()
    env.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    env.action_space = gymnasium.spaces.Box(-1, 1, (1,))
    trained = PPO("MlpPolicy", env, seed=0)
    trained.save(tmp_path / "ppo.zip")
    invoke_policies("import", tmp_path / "ppo.zip", "--name", "mine", "--scenario", "ring")
    observation = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    action = catalog.get_policy("mine").act(Query(observation=observation)).action
    np.testing.assert_allclose(
        action, trained.predict(observation, deterministic=True)[0], atol=1e-6
    )
    assert not catalog.get_card("mine").slow
