"""gyoji works when it is installed outside its checkout."""

import subprocess
import sys
from pathlib import Path

from tests.support.cli import run_gyoji_json
from tests.support.server import start_server

ROOT = Path(__file__).parents[1]


def list_files(directory):
    """Return the files under `directory` as relative paths, excluding compiled caches."""
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {path for path in paths if "__pycache__" not in path.parts}


def test_wheel_contains_all_source_files_and_can_train_and_serve(tmp_path, monkeypatch, home):
    target = tmp_path / "installed"
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--no-build-isolation", "--target", target, ROOT], check=True)

    assert list_files(ROOT / "service") | list_files(ROOT / "scenarios") <= list_files(target)
    monkeypatch.setenv("PYTHONPATH", str(target))
    monkeypatch.chdir(tmp_path)
    locate_command = [sys.executable, "-c", "import gyoji; print(gyoji.__file__)"]
    assert subprocess.check_output(locate_command, text=True).startswith(str(target))
    hyper_options = ["--hyper=validation_episodes=1", "--hyper=scoring_episodes=1"]
    card = run_gyoji_json(
        "train", "ring", "--set", "horizon_s=5", "--decisions", 10, *hyper_options
    )
    with start_server(home) as server:
        assert "<canvas" in server.http.get("/").text
        for name in ("pretrained-ring", card["name"]):
            response = server.http.post(
                f"/v1/policies/{name}/act", json={"observation": [[3, 0, 1]]}
            )
            assert response.is_success
