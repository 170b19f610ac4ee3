import subprocess
import sys

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import gyoji
from gyoji.core.errors import InvalidInputError, NotFoundError
from gyoji.envs.adapters import GymEnv
from tests.support.toy import toy

SMALL_PARAMS = {
    "ring": {"horizon_s": 6},
    "grid": {"rows": 1, "cols": 2, "horizon_s": 30},
    "zones": {"size": 4, "agents": 2},
}


def run_script(script):
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


@pytest.mark.parametrize("scenario", SMALL_PARAMS)
def test_make_vec_matches_sync_vector_env(scenario):
    native = gyoji.make_vec(scenario, 3, **SMALL_PARAMS[scenario])
    factories = [lambda: gyoji.make(scenario, **SMALL_PARAMS[scenario])] * 3
    reference = SyncVectorEnv(factories, autoreset_mode=AutoresetMode.SAME_STEP)
    assert (native.observation_space, native.action_space) == (
        reference.observation_space,
        reference.action_space,
    )
    np.testing.assert_array_equal(native.reset(seed=4)[0], reference.reset(seed=4)[0])
    native.action_space.seed(0)
    while True:
        action = native.action_space.sample()
        (observation, *rest, info), (expected, *expected_rest, expected_info) = (
            envs.step(action) for envs in (native, reference)
        )
        np.testing.assert_equal(rest, expected_rest)
        if "final_obs" in info:
            break
        np.testing.assert_array_equal(observation, expected)
    np.testing.assert_equal(list(info["final_obs"]), list(expected_info["final_obs"]))
    np.testing.assert_equal(info["final_info"]["metrics"], expected_info["final_info"]["metrics"])


def test_the_reward_is_the_mean_over_the_agents_that_acted(open_env):
    env = GymEnv(open_env(toy, reward="action"))
    env.reset(seed=1)
    assert [env.step([1, 0])[1] for _ in range(6)] == [0.5, 0.5, 1, 1, 0.5, 0.5]


def test_pettingzoo_gets_each_agents_own_spaces():
    env = gyoji.make_parallel("resco-cologne8", horizon_s=10)
    observations, infos = env.reset(seed=1)
    assert len({env.action_space(agent).n for agent in env.agents}) > 1
    for agent in env.agents:
        assert observations[agent] in env.observation_space(agent)
        assert len(infos[agent]["action_mask"]) == env.action_space(agent).n
    with pytest.raises(InvalidInputError, match="missing for agent"):
        env.step({})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gyoji.make("rign"), NotFoundError, "did you mean 'ring'"),
        (lambda: gyoji.make("ring", length_m=1), InvalidInputError, "length_m: .* greater than"),
        (lambda: gyoji.make("ring").reset(seed=2**31), InvalidInputError, "seed: .* 2147483647"),
        (lambda: gyoji.make("ring", render_mode="human"), InvalidInputError, "render_mode"),
        (lambda: gyoji.make_vec("ring", 0), InvalidInputError, "num_envs"),
        (lambda: gyoji.make("ring", url="localhost"), InvalidInputError, "url: must begin"),
        (
            lambda: gyoji.load_policy("greedy", scenario="ring"),
            InvalidInputError,
            "is incompatible with",
        ),
    ],
)
def test_invalid_input_error_names_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_plain_script_needs_no_main_guard_and_imports_no_heavy_library():
    script = """
import sys, gyoji
print(*{"numpy", "gymnasium"} & sys.modules.keys(), "imported")
import gymnasium
gymnasium.make_vec("gyoji/ring", 2).reset()
print(*{"torch", "libsumo"} & sys.modules.keys(), "ran")
"""
    assert run_script(script) == ["imported", "ran"]


def test_the_remote_client_imports_no_unix_only_module(server):
    script = f"""
import sys
sys.modules["fcntl"] = sys.modules["resource"] = None
import gyoji
observation, _ = gyoji.make("ring", url="{server.url}").reset()
print(gyoji.load_policy("follower-stopper", url="{server.url}").act(observation)[0].shape)
"""
    assert run_script(script) == ["(1,)"]


def test_the_envs_package_imports_only_core():
    script = """
import sys
from gyoji.envs import adapters, client, parallel, wire
print(*sorted({name.split(".")[1] for name in sys.modules if name.startswith("gyoji.")}))
print(*{"torch", "libsumo", "sumolib", "traci"} & sys.modules.keys())
"""
    assert run_script(script) == ["core", "envs"]
