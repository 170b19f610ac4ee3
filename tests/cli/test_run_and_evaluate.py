"""`gyoji run` and `gyoji evaluate`."""

import json
import shutil
import subprocess

import pytest
from PIL import Image
from pyarrow import parquet

from gyoji.core.card import Card
from tests.support.cli import GYOJI, invoke_gyoji, invoke_gyoji_json, run_gyoji, run_gyoji_json

SHORT_GRID = ["grid", "--set", "rows=1", "--set", "cols=2", "--set", "horizon_s=40"]


def test_evaluate_prints_only_the_documented_json(tmp_path):
    files = "--csv", tmp_path / "a", "--report", tmp_path / "b.csv"
    output = run_gyoji_json("evaluate", *SHORT_GRID, "--episodes", 2, "--seed", 5, *files)
    assert (output["scenario"], output["seeds"]) == ("grid", [5, 6])
    assert output["results"].keys() >= {
        "uncontrolled",
        "random",
        "actuated",
        "max-pressure",
        "greedy",
    }
    result = output["results"]["greedy"]
    assert result["mean"]["delay_s"] == sum(row["delay_s"] for row in result["episodes"]) / 2
    assert len((tmp_path / "a").read_text().splitlines()) == 1 + 2 * len(output["results"])
    assert (tmp_path / "b.csv").read_text() == (tmp_path / "a").read_text()


def test_evaluate_reports_other_results_and_exits_3_if_a_policy_fails(catalog, tmp_path):
    catalog.stored_policies.add_model(Card(name="broken", kind="uploaded"), b"not a model")
    options = "--policy", "broken", "--policy", "random", "--episodes", 1, "--csv", tmp_path / "a"
    completed = invoke_gyoji(
        "evaluate", "ring", "--set", "horizon_s=5", *options, expect_success=False
    )
    assert completed.returncode == 3
    assert "mean_speed" in completed.stdout
    assert "Failed: broken: " in completed.stderr
    assert (tmp_path / "a").read_text().splitlines()[1].startswith("random,0,")


def test_run_plots_and_records_the_episode(tmp_path):
    plot, record = tmp_path / "a.png", tmp_path / "a.parquet"
    output = invoke_gyoji_json(
        "run", *SHORT_GRID, "--policy", "random", "--plot", plot, "--record", record
    )
    assert Image.open(plot).width == 900
    table = parquet.read_table(record)
    metadata, last = json.loads(table.schema.metadata[b"gyoji"]), table.to_pylist()[-1]
    assert table["time"].to_pylist() == list(range(0, 45, 5))
    assert metadata["metrics"] == output["metrics"]
    assert [len(row) for row in last["observation"]] == [len(metadata["observation_names"])] * 2
    assert last["reward_terms"] == {"queue": last["reward"]}
    metrics = output["metrics"]
    assert (
        len(last["vehicles"])
        == metrics["vehicles"] - metrics["arrived"] - metrics["never_inserted"]
    )


@pytest.mark.skipif(not shutil.which("xvfb-run"), reason="needs xvfb-run for a virtual screen")
def test_gui_episode_equals_the_headless_episode():
    arguments = ["run", "ring", "--policy", "random", "--seed", "1", "--set", "horizon_s=2"]
    command = ["xvfb-run", "--auto-servernum", GYOJI, *arguments, "--gui", "--json"]
    completed = subprocess.run(command, capture_output=True, check=True)
    assert json.loads(completed.stdout) == invoke_gyoji_json(*arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "ring", "--set", "length=3"], "did you mean 'length_m'"),
        (["run", "ring", "--set", "length_m"], "expected KEY=VALUE"),
        (["run", "ring", "--plot", "no/such/directory.png"], "--plot"),
        (["run", "ring", "--record", f"{__file__}/a.parquet"], "--record"),
        (["run", "ring", "--record", "long" * 100], "cannot be written"),
        (["evaluate", "ring", "--policy", "greedy"], "is incompatible with 'ring'"),
        (["evaluate", "ring", "--episodes", "0"], "episodes: "),
        (["fly"], "choose from serve"),
    ],
)
def test_invalid_input_gives_an_error_message(arguments, message):
    assert message in invoke_gyoji(*arguments, expect_success=False).stderr


def test_gui_without_a_display_gives_an_error_message(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    assert "requires a display" in run_gyoji("run", "ring", "--gui", expect_success=False).stderr


@pytest.mark.parametrize(
    ("arguments", "excluded"),
    [
        (["--help"], {"typer", "pydantic", "numpy"}),
        (["serve", "--help"], {"fastapi", "numpy"}),
        (["jobs", "--help"], {"torch", "libsumo", "onnxruntime", "matplotlib", "fastapi"}),
    ],
)
def test_help_imports_no_slow_library(arguments, excluded, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    lines = run_gyoji(*arguments).stderr.splitlines()
    modules = {line.rpartition("|")[2].strip() for line in lines}
    assert "gyoji.cli.main" in modules
    assert not modules & excluded
