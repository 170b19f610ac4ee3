"""A data directory that release 0.1.0 wrote opens completely, through the documented interfaces.

`released_data_writer.py` wrote the archive, and recorded the release's responses in it.
"""

import hashlib
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import gyoji
from tests.support.cli import invoke_gyoji, invoke_gyoji_json
from tests.support.server import start_server
from tests.support.waiting import wait_until

ARCHIVE = Path(__file__).with_name("released_data.tar.xz")
with tarfile.open(ARCHIVE) as _archive:
    EXPECTED = json.load(_archive.extractfile("expected.json"))


def extract_data_directory(parent):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(parent, filter="data")
    return parent / "home"


def read_checkpoint_record(home, job_name):
    directory = home / "jobs" / EXPECTED["unfinished_job_ids"][job_name]
    with safe_open(directory / "checkpoint/checkpoint.safetensors", "numpy") as file:
        return json.loads(file.metadata()["record"])


def restrict_fields(actual, expected):
    """Return `actual` without the fields that `expected` lacks, which later versions may add."""
    if isinstance(actual, dict) and isinstance(expected, dict) and expected:
        return {
            key: restrict_fields(actual[key], expected[key]) for key in expected if key in actual
        }
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(restrict_fields, actual, expected, strict=True))
    return actual


def assert_same_json(actual, expected):
    assert restrict_fields(actual, expected) == expected


def assert_close(actual, expected):
    """Compare actions or states, with a tolerance for other processors' float32 rounding."""
    if isinstance(expected, list) and isinstance(expected[0], dict):  # Mixed actions.
        actual, expected = (
            [[row["choice"], *row["values"]] for row in rows] for rows in (actual, expected)
        )
    if expected is None:
        assert actual is None
    else:
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


def assert_same_behaviour(http, ref, recording):
    """Assert that policy `ref` gives the actions and the episode metrics in `recording`."""
    assert bool(recording["calls"]) != http.get(f"/v1/policies/{ref}").json()["env_only"]
    for call in recording["calls"]:
        response = (
            http.post(f"/v1/policies/{ref}/act", json=call["query"]).raise_for_status().json()
        )
        assert response["policy"] == call["response"]["policy"]
        assert_close(response["action"], call["response"]["action"])
        assert_close(response["state"], call["response"]["state"])
    env = "/v1/envs/" + http.post("/v1/envs", json=recording["task"]).json()["id"]
    http.post(f"{env}/reset", json={"seed": recording["seed"]})
    result = (
        http.post(f"{env}/step", json={"policy": ref, "steps": 10_000}).raise_for_status().json()
    )
    http.delete(env)
    expected = recording["metrics"]
    assert restrict_fields(result["metrics"], expected) == pytest.approx(
        expected, rel=1e-3, abs=1e-5
    )


@pytest.fixture(scope="module")
def released_server(tmp_path_factory):
    """A server that runs no job, so that the directory stays as the release left it."""
    with start_server(
        extract_data_directory(tmp_path_factory.mktemp("released")), job_slots=0
    ) as server:
        yield server


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A copy of the released data directory, which `GYOJI_HOME` names."""
    monkeypatch.setenv("GYOJI_HOME", str(directory := extract_data_directory(tmp_path)))
    return directory


def test_cards_aliases_and_jobs_match_the_release(released_server):
    statuses = {job["status"] for job in EXPECTED["responses"]["/v1/jobs"]}
    assert statuses == {"succeeded", "failed", "cancelled", "queued"}
    for path, expected in EXPECTED["responses"].items():
        assert_same_json({path: released_server.http.get(path).json()}, {path: expected})
    assert not list(released_server.home.rglob("*.damaged-*"))


def test_exports_and_reports_are_byte_identical(released_server):
    downloads = {path: released_server.http.get(path).content for path in EXPECTED["downloads"]}
    digests = {path: hashlib.sha256(content).hexdigest() for path, content in downloads.items()}
    assert digests == EXPECTED["downloads"]


@pytest.mark.parametrize("ref", EXPECTED["policies"])
def test_policy_actions_and_rollouts_match_the_release(released_server, ref):
    assert_same_behaviour(released_server.http, ref, EXPECTED["policies"][ref])


def test_commands_report_what_the_release_reported(home):
    def select_stored(cards):
        return [card for card in cards if card["kind"] in ("trained", "uploaded")]

    cards = select_stored(invoke_gyoji_json("policies", "list"))
    assert_same_json(cards, select_stored(EXPECTED["cards"]))
    assert_same_json(invoke_gyoji_json("jobs", "list"), EXPECTED["responses"]["/v1/jobs"])
    scenario = invoke_gyoji_json("scenarios", "show", "city")
    assert_same_json(scenario["report"], EXPECTED["scenario"]["report"])
    assert set(scenario["policies"]) >= set(EXPECTED["scenario"]["policies"])
    for job in EXPECTED["responses"]["/v1/jobs"]:
        assert job["status"] in invoke_gyoji("jobs", "show", job["id"]).stdout
    log = EXPECTED["log"]
    assert log["last_line"] in invoke_gyoji("jobs", "show", log["job_id"]).stdout


def test_python_api_loads_an_alias(home):
    call = EXPECTED["policies"]["ring-cmaes@production"]["calls"][0]
    policy = gyoji.load_policy("ring-cmaes@production")
    assert policy.card.version == 1
    assert_close(policy.act(call["query"]["observation"])[0], call["response"]["action"])


def test_removed_version_number_is_not_reused(home, tmp_path):
    invoke_gyoji("policies", "export", "ring-upload", model := tmp_path / "model.onnx")
    card = invoke_gyoji_json("policies", "import", model, "--name=ring-upload", "--scenario=ring")
    assert card["version"] == 3


def test_unfinished_jobs_end_as_in_the_release(home):
    """A cancelled PPO run, a killed CMA-ES run, and a queued fine-tuning run."""
    urls = {name: f"/v1/jobs/{job_id}" for name, job_id in EXPECTED["unfinished_job_ids"].items()}
    records = {name: read_checkpoint_record(home, name) for name in ("cancelled", "interrupted")}
    assert records["interrupted"]["curve"]
    with start_server(home, job_nice=0, job_slots=2) as server:
        http = server.http
        assert http.post(f"{urls['cancelled']}/resume").status_code == 202
        wait_until(lambda: all(job["finished"] for job in http.get("/v1/jobs").json()), 280)
        for name, url in urls.items():
            job, expected = http.get(url).json(), EXPECTED["resumed"][name]
            for field in ("status", "error", "policy", "attempts"):
                assert job[field] == expected["job"][field]
            if record := records.get(name):
                # A run that ignored its checkpoint would not continue the recorded wall times.
                curve, saved_count = job["progress"]["curve"], len(record["curve"])
                assert_same_json(curve[:saved_count], record["curve"])
                assert curve[saved_count]["wall_s"] > record["wall_s"]
            assert_same_behaviour(http, name, expected["policy"])
