"""The files and uploads that the manual's examples expect the reader to have."""

import shutil
from pathlib import Path

import gyoji
from tests.docs.pages import ROOT, read_code_blocks

CITY_DIRECTORY = ROOT / "tests/cases/plain"


def link_tests_directory():
    Path("tests").symlink_to(ROOT / "tests")


def copy_city_directory():
    shutil.copytree(CITY_DIRECTORY, "city")
    Path("city/scenario.sumocfg").rename("city/osm.sumocfg")


def write_city_zip():
    shutil.make_archive("city", "zip", CITY_DIRECTORY)


def write_warehouse_graph():
    """Save the graph that the zones page shows, so that the example also validates it."""
    (block,) = (b for b in read_code_blocks("docs/scenarios/zones.md") if b.info == "json")
    Path("warehouse.json").write_text(block.content)


def save_stable_baselines_models():
    """Save untrained models with the spaces and wrappers that the policies page states."""
    from stable_baselines3 import PPO, SAC
    from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

    with gyoji.make("resco-cologne1", observation="sumo-rl") as env:
        PPO("MlpPolicy", env).save("ppo.zip")
    with gyoji.make("ring") as env:
        normalized_env = VecNormalize(DummyVecEnv([lambda: env]))
        SAC("MlpPolicy", VecFrameStack(normalized_env, 4), buffer_size=10).save("sac.zip")
        normalized_env.save("vecnormalize.pkl")


FILE_WRITERS = {
    "tests/cases/": link_tests_directory,
    "city/osm.sumocfg": copy_city_directory,
    "@city.zip": write_city_zip,
    "@warehouse.json": write_warehouse_graph,
    "ppo.zip": save_stable_baselines_models,
}
"""For text in a page's code, the function that creates its input in the working directory."""

SETUP_COMMANDS = {
    "import model.onnx": ["policies", "export", "pretrained-ring", "model.onnx"],
    "@policy.onnx": ["policies", "export", "pretrained-ring", "policy.onnx"],
    " my-city ": ["scenarios", "add", str(CITY_DIRECTORY), "--name", "my-city"],
}
"""For text in a page's code, the `gyoji` arguments that create its input."""
