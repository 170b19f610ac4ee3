import csv

import pytest

from tests.api.helpers import get_metric, iterate_job_events
from tests.support.cli import run_gyoji

EVALUATION = {
    "kind": "evaluate",
    "scenario": "ring",
    "params": {"horizon_s": 10},
    "policies": ["uncontrolled", "follower-stopper"],
    "episodes": 2,
}


def test_an_evaluation_streams_its_progress_and_produces_a_report(job_server, monkeypatch):
    http = job_server.http
    succeeded_count = get_metric(http, "gyoji_jobs", status="succeeded")
    accepted = http.post("/v1/jobs", json=EVALUATION)
    assert accepted.status_code == 202
    url, job_id = accepted.headers["location"], accepted.json()["id"]
    assert http.get(f"{url}/report").status_code == 409
    *earlier_events, (last_event, job) = iterate_job_events(http, job_id)
    assert {name for name, _ in earlier_events} == {"progress"}
    assert (last_event, job["status"], job["progress"]["episodes"]) == ("end", "succeeded", 4)
    assert job == http.get(url).json() == http.delete(url).json()

    rows = list(csv.DictReader(http.get(f"{url}/episodes.csv").text.splitlines()))
    episodes = job["result"]["results"]["follower-stopper"]["episodes"]
    assert [float(row["mean_speed"]) for row in rows[2:]] == [
        episode["mean_speed"] for episode in episodes
    ]
    report = http.get(f"{url}/report")
    assert report.headers["content-type"].startswith("text/html")
    assert "follower-stopper" in report.text
    assert get_metric(http, "gyoji_jobs", status="succeeded") == succeeded_count + 1
    assert http.post(f"{url}/resume").status_code == 409

    monkeypatch.setenv("GYOJI_HOME", str(job_server.home))
    assert "mean_speed" in run_gyoji("jobs", "show", job_id).stdout
    assert job_id in run_gyoji("jobs", "list").stdout
    assert http.delete(url, params={"purge": True}).is_success
    assert http.get(url).status_code == http.get(f"{url}/events").status_code == 404


def test_a_full_queue_gives_429_with_retry_after(job_server):
    http, long_training = job_server.http, {"kind": "train", "scenario": "ring", "minutes": 60}
    job_ids = [http.post("/v1/jobs", json=long_training).json()["id"] for _ in range(2)]
    rejected = http.post("/v1/jobs", json=long_training)
    assert (rejected.status_code, "retry-after" in rejected.headers) == (429, True)
    for job_id in reversed(job_ids):
        assert http.delete(f"/v1/jobs/{job_id}").json()["status"] == "cancelled"
    listed = http.get("/v1/jobs", params={"status": "cancelled"}).json()
    assert [job["id"] for job in listed] == job_ids[::-1]


@pytest.mark.parametrize(
    ("overrides", "status", "expected_detail"),
    [
        ({"kind": "dance"}, 422, "kind"),
        ({"scenario": "rink"}, 404, "did you mean 'ring'"),
        ({"params": {"length_m": -1}}, 422, "length_m"),
        ({"algo": "dqn"}, 422, "ppo"),
        ({"name": "random"}, 422, "built-in"),
        ({"ray": "127.0.0.1:1"}, 422, "unknown option 'ray'; choose from"),
        ({"set": {"length_m": -1}}, 422, "length_m"),
        ({"set": {}, "params": {}}, 422, "twice"),
        ({"kind": "evaluate", "policy": "absent"}, 404, "absent"),
        ({"kind": "evaluate", "policies": ["absent"]}, 404, "absent"),
    ],
)
def test_an_invalid_job_is_rejected_at_submission(job_server, overrides, status, expected_detail):
    before = job_server.http.get("/v1/jobs").json()
    response = job_server.http.post(
        "/v1/jobs", json={"kind": "train", "scenario": "ring"} | overrides
    )
    assert response.status_code == status
    assert expected_detail in response.json()["detail"]
    assert job_server.http.get("/v1/jobs").json() == before


@pytest.mark.parametrize(
    ("content", "media_type", "expected_detail"),
    [
        ("{}", "application/json", "'kind' is required"),
        ("{", "application/json", "not valid JSON"),
        ("{}", "application/x-www-form-urlencoded", "Content-Type"),
    ],
)
def test_a_malformed_body_gets_422_with_its_cause(job_server, content, media_type, expected_detail):
    response = job_server.http.post(
        "/v1/jobs", content=content, headers={"Content-Type": media_type}
    )
    assert (response.status_code, expected_detail in response.json()["detail"]) == (422, True)
