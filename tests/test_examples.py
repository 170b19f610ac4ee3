"""The scripts and the plug-in in examples/ run as written."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cli import run_gyoji_json

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_command(*command):
    """Run `command`, expect exit status 0, and return the last line of its output."""
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.splitlines()[-1]


@pytest.mark.skipif(not all(map(shutil.which, ["curl", "jq"])), reason="needs curl and jq")
def test_curl_episode_reaches_uniform_flow(server):
    metrics = json.loads(run_command(EXAMPLES / "episode.sh", server.url))
    assert metrics["mean_speed"] > 0.95 * metrics["uniform_flow_speed"]


def test_stable_baselines_trains_against_a_server(server):
    last_line = run_command(sys.executable, EXAMPLES / "train_remotely.py", server.url)
    assert last_line.startswith("delay")


def test_pettingzoo_runs_an_episode():
    assert run_command(sys.executable, EXAMPLES / "many_agents.py").startswith("delay")


def test_installed_plugin_can_be_evaluated(tmp_path, monkeypatch):
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    run_command(*pip, "--target", tmp_path, EXAMPLES / "plugin")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    evaluation = run_gyoji_json(
        "evaluate", "speed-limit", "--episodes", 1, "--set", "horizon_s=100"
    )
    results = evaluation["results"]
    assert results["uncontrolled"]["mean"]["mean_speed"] != results["random"]["mean"]["mean_speed"]
