"""Assertions and requests that the API's tests share. `http` is always an `httpx.Client`."""

import json
import socket
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.models import build_constant_model, parse_model

CASES_DIRECTORY = Path(__file__).parents[1] / "cases"
ZERO_ACTION = {"action": [[0.0]]}
RING_FEATURE_COUNT = 3


def assert_status(response, status=200):
    """Assert that `response` has `status`, and return its JSON, or None if it has no body."""
    assert response.status_code == status, response.text
    return response.json() if response.content else None


def assert_problem(response, status):
    """Assert that `response` is a problem details document with `status`; return its `detail`."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == status
    assert "Traceback" not in response.text
    return response.json()["detail"]


def create_env(http, scenario="ring", seed=1, **params):
    """Open an env of `scenario` with `params`, reset it unless `seed` is None; return its path."""
    return _create_session(http, "/v1/envs", {"scenario": scenario, "params": params}, seed)


def create_batch(http, scenario="ring", num_envs=2, seed=0, **params):
    """Open a batch of `num_envs` envs as `create_env` opens one, and return its path."""
    body = {"scenario": scenario, "params": params, "num_envs": num_envs}
    return _create_session(http, "/v1/batches", body, seed)


def _create_session(http, collection_path, body, seed):
    path = f"{collection_path}/{assert_status(http.post(collection_path, json=body), 201)['id']}"
    if seed is not None:
        assert_status(http.post(f"{path}/reset", json={"seed": seed}))
    return path


def list_session_paths(http):
    """Return the set of the paths of all open envs and batches."""
    return {
        f"{collection_path}/{entry['id']}"
        for collection_path in ("/v1/envs", "/v1/batches")
        for entry in assert_status(http.get(collection_path))
    }


def upload_policy(http, name, onnx=None, scenario="ring", **fields):
    """Upload `onnx`, or a constant model, as `name` for `scenario`, and return the response."""
    files = {"file": ("policy.onnx", onnx or build_constant_model(RING_FEATURE_COUNT))}
    data = {"name": name, "scenario": scenario, **fields}
    return http.post("/v1/policies", data=data, files=files)


def build_counter_model():
    """Return an ONNX model whose state counts its calls, and whose action is 0.1 times that."""
    signature = (
        f"(float[n, {RING_FEATURE_COUNT}] observation, float[n, 1] state)"
        " => (float[n, 1] action, float[n, 1] next_state)"
    )
    body = """
        one = Constant <value_float = 1.0> ()
        tenth = Constant <value_float = 0.1> ()
        next_state = Add(state, one)
        action = Mul(next_state, tenth)
    """
    return parse_model(signature, body).SerializeToString()


def read_case_files(case, prefix=""):
    """Return the files of the test scenario `case` as multipart fields, named with `prefix`."""
    paths = (CASES_DIRECTORY / case).iterdir()
    return [("files", (prefix + path.name, path.read_bytes())) for path in paths]


def iterate_job_events(http, job_id):
    """Yield the name and the JSON data of each server-sent event of the job `job_id`."""
    with http.stream("GET", f"/v1/jobs/{job_id}/events") as stream:
        assert stream.headers["content-type"].startswith("text/event-stream")
        for line in stream.iter_lines():
            if line.startswith("event: "):
                name = line.removeprefix("event: ")
            elif line.startswith("data: "):
                yield name, json.loads(line.removeprefix("data: "))


def get_metric(http, name, **labels):
    """Return the sum of the samples of the Prometheus metric `name` that have `labels`."""
    families = text_string_to_metric_families(http.get("/metrics").text)
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


def get_worker_processes(server):
    """Return the set of all descendant processes of `server`."""
    return set(psutil.Process(server.process.pid).children(recursive=True))


def open_connection(server):
    """Return a TCP socket that is connected to `server`."""
    return socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=120)
