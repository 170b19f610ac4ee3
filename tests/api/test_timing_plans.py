import csv
import shutil
from pathlib import Path
from xml.etree.ElementTree import fromstring

import pytest

from tests.api.helpers import iterate_job_events
from tests.support.cli import run_gyoji
from tests.support.uploads import NETWORK, build_scenario_files, build_zip

GRID = {"scenario": "grid", "params": {"rows": 1, "cols": 1, "horizon_s": 30}, "workers": 1}
MINIMAL_HYPERPARAMETERS = {"validation_episodes": 1, "scoring_episodes": 1}
NO_IMPROVEMENT = "No plan beat the network's own programs"
# Data directory format 1: the result of a search without improvement on `actuated-junction`.
FORMAT_1_POLICY = Path(__file__).parent / "stored_policies" / "old-plan"


@pytest.fixture(scope="module")
def server(job_server):
    return job_server


def run_job(http, **request):
    *_, (_, job) = iterate_job_events(http, http.post("/v1/jobs", json=GRID | request).json()["id"])
    assert job["status"] == "succeeded", job["error"]
    return job


def test_a_job_produces_a_plan_that_can_be_exported_and_evaluated(server, tmp_path, monkeypatch):
    http = server.http
    run_job(
        http,
        kind="train",
        algo="timing-plan",
        name="street",
        decisions=1,
        hyper=MINIMAL_HYPERPARAMETERS,
    )
    assert http.get("/v1/policies/street/export?format=csv").text.startswith("signal,cycle_s,")
    monkeypatch.setenv("GYOJI_HOME", str(server.home))
    run_gyoji("policies", "export", "street", tmp_path / "plan.xml")
    plan = http.get("/v1/policies/street/export?format=xml").text
    assert plan == (tmp_path / "plan.xml").read_text()
    assert '<tlLogic id="r1c1" type="static"' in plan

    options = {"policies": ["street"], "episodes": 1, "detail": False, "approaches": True}
    job = run_job(http, kind="evaluate", **options)
    rows = csv.DictReader(http.get(f"/v1/jobs/{job['id']}/approaches.csv").text.splitlines())
    assert [(row["policy"], row["junction"]) for row in rows] == [("street", "r1c1")] * 5


@pytest.fixture(scope="module")
def junctions(server):
    """Upload the plain junction as `static-junction` and `actuated-junction`."""
    program_types = "static", "actuated"
    for program_type in program_types:
        files = build_scenario_files() | {
            "a.net.xml": NETWORK.replace('type="static"', f'type="{program_type}"')
        }
        upload = {"files": ("junction.zip", build_zip(files))}
        response = server.http.post(
            "/v1/scenarios", data={"name": f"{program_type}-junction"}, files=upload
        )
        assert response.status_code == 201, response.text
    yield
    for program_type in program_types:
        server.http.delete(f"/v1/scenarios/{program_type}-junction")


def search_plan(http, scenario_id, name, horizon_s=1, **options):
    """Run a search. With the default `horizon_s`, no vehicle reaches the signal: all plans tie."""
    request = {
        "kind": "train",
        "algo": "timing-plan",
        "decisions": 1,
        "hyper": MINIMAL_HYPERPARAMETERS,
    } | options
    params = {"horizon_s": horizon_s}
    return run_job(http, scenario=scenario_id, name=name, params=params, **request)


def assert_has_no_plan(http, name):
    card = http.get(f"/v1/policies/{name}").json()
    assert (card["improved"], card["formats"]) == (False, ["safetensors"])
    assert NO_IMPROVEMENT in card["description"]
    for file_format in "xml", "csv":
        response = http.get(f"/v1/policies/{name}/export?format={file_format}")
        assert response.status_code == 409
        assert NO_IMPROVEMENT in response.json()["detail"]
    assert http.get(f"/v1/policies/{name}/export?format=safetensors").status_code == 200

    params = {"horizon_s": 100}
    env = http.post("/v1/envs", json={"scenario": "actuated-junction", "params": params}).json()
    url, metrics = f"/v1/envs/{env['id']}", []
    for policy in name, "uncontrolled":
        http.post(f"{url}/reset", json={"seed": 3})
        result = http.post(f"{url}/step", json={"policy": policy, "steps": 100}).json()
        metrics.append(result["metrics"])
    assert metrics[0] == metrics[1]
    assert metrics[0]["delay_s"] > 0


@pytest.mark.usefixtures("junctions")
def test_a_search_that_outperforms_no_actuated_program_has_no_plan(
    server, http, tmp_path, monkeypatch
):
    job = search_plan(http, "actuated-junction", "no-plan")
    assert job["result"] == http.get("/v1/policies/no-plan").json()
    assert_has_no_plan(http, "no-plan")
    monkeypatch.setenv("GYOJI_HOME", str(server.home))
    assert NO_IMPROVEMENT in " ".join(run_gyoji("jobs", "show", job["id"]).stdout.split())
    result = run_gyoji("policies", "export", "no-plan", tmp_path / "plan.xml", expect_success=False)
    assert NO_IMPROVEMENT in " ".join(result.stderr.split())
    assert not (tmp_path / "plan.xml").exists()


@pytest.mark.usefixtures("junctions")
def test_a_stored_policy_with_an_empty_plan_runs_and_is_not_exported(server, http):
    shutil.copytree(FORMAT_1_POLICY, server.home / "policies" / "old-plan")
    assert_has_no_plan(http, "old-plan")


@pytest.mark.usefixtures("junctions")
def test_exports_distinguish_the_original_fixed_program_from_an_improved_plan(
    server, http, monkeypatch
):
    def get_sources(name):
        sheet = http.get(f"/v1/policies/{name}/export?format=csv").text
        return {row["source"] for row in csv.DictReader(sheet.splitlines())}

    monkeypatch.setenv("GYOJI_HOME", str(server.home))
    options = "--algo timing-plan --name own --decisions 1 --workers 1 --set horizon_s=1"
    output = run_gyoji("train", "static-junction", *options.split()).stdout
    assert NO_IMPROVEMENT in " ".join(output.split())
    plan = http.get("/v1/policies/own/export?format=xml").text
    assert NO_IMPROVEMENT in plan
    assert [logic.get("id") for logic in fromstring(plan)] == ["C"]
    assert get_sources("own") == {"network"}

    card = search_plan(http, "static-junction", "better", 150, **{"from": "own"})["result"]
    assert card["improved"] is True
    assert NO_IMPROVEMENT not in card["description"]
    assert NO_IMPROVEMENT not in http.get("/v1/policies/better/export?format=xml").text
    assert get_sources("better") == {"search"}
