import io
import zipfile

import pytest

from tests.api.helpers import assert_problem, assert_status, create_env, read_case_files


def upload_scenario(http, name, files, **fields):
    return http.post("/v1/scenarios", data={"name": name, **fields}, files=files)


def test_a_scenario_lists_its_parameters_and_policies(http):
    listed = {scenario["id"]: scenario for scenario in assert_status(http.get("/v1/scenarios"))}
    ring = assert_status(http.get("/v1/scenarios/ring"))
    assert ring == {**listed["ring"], "report": None}
    assert "length_m" in ring["params_schema"]["properties"]
    assert "follower-stopper" in ring["policies"]
    assert "max-pressure" not in ring["policies"]
    assert "built in" in assert_problem(http.delete("/v1/scenarios/ring"), 409)


def test_an_upload_runs_until_it_is_removed(http):
    imported = assert_status(
        upload_scenario(http, "my-city", read_case_files("plain", "city\\")), 201
    )
    assert assert_status(http.get("/v1/scenarios/my-city"))["report"] == imported["report"]
    env = create_env(http, imported["id"], horizon_s=100)
    result = assert_status(http.post(f"{env}/step", json={"policy": "max-pressure", "steps": 1000}))
    assert result["metrics"]["vehicles"] > 0
    assert "already in use" in assert_problem(
        upload_scenario(http, "my-city", read_case_files("plain")), 409
    )
    assert_status(http.delete("/v1/scenarios/my-city"), 204)
    assert_problem(http.post("/v1/envs", json={"scenario": "my-city"}), 404)


def test_config_selects_among_the_scenarios_in_a_zip(http):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for _, (name, content) in read_case_files("plain", "a/") + read_case_files(
            "no_signal", "b/"
        ):
            archive.writestr(name, content)
    files = [("files", ("both.zip", buffer.getvalue()))]
    assert "b/scenario.sumocfg" in assert_problem(upload_scenario(http, "zipped", files), 422)
    assert_status(upload_scenario(http, "zipped", files, config="b/scenario.sumocfg"), 201)
    env = create_env(http, "zipped", horizon_s=20)
    assert assert_status(http.get(env))["agents"] == []
    assert assert_status(http.post(f"{env}/step", json={"action": []}))["observation"] == []


@pytest.mark.parametrize(
    ("name", "files", "expected_detail"),
    [
        ("broken", read_case_files("unknown_edge"), "scenario.rou.xml"),
        ("../broken", read_case_files("plain"), "name"),
        ("broken", read_case_files("plain", "../"), "without '..'"),
        ("broken", read_case_files("plain") * 2, "used twice"),
        ("broken", [("files", ("a", b"")), ("files", ("a/b", b""))], "used twice"),
    ],
)
def test_an_invalid_upload_is_rejected_and_stores_nothing(http, name, files, expected_detail):
    assert expected_detail in assert_problem(upload_scenario(http, name, files), 422)
    assert_problem(http.get("/v1/scenarios/broken"), 404)
