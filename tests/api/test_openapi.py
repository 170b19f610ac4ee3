"""The server against its OpenAPI document: every operation succeeds, and no input breaks it."""

import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.api.helpers import (
    RING_FEATURE_COUNT,
    ZERO_ACTION,
    assert_status,
    create_batch,
    create_env,
    read_case_files,
    upload_policy,
)
from tests.support.models import build_constant_model
from tests.support.server import start_server

CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]
EXAMPLES_PER_BODY = 10
EVALUATION = {
    "kind": "evaluate",
    "scenario": "grid",
    "params": {"rows": 1, "cols": 1, "horizon_s": 30},
    "policies": ["uncontrolled"],
    "episodes": 1,
    "workers": 1,
    "detail": False,
    "approaches": True,
}


class ConformanceClient:
    """Calls the operations of `server` by their ids, and validates each response's schema."""

    def __init__(self, server):
        self._http = server.http
        self._operations = {
            operation.definition.raw["operationId"]: operation
            for operation in list_operations(server)
        }
        self._path_parameters = {}
        self.uncovered_ids = set(self._operations)
        """The operations that have not yet had a conforming 2xx response."""

    def set_path_parameters(self, **values):
        """Use `values` for the placeholders of these names in later calls."""
        self._path_parameters |= values

    def call_operation(self, operation_id, **options):
        """Send `operation_id` with httpx's `options`; return its successful, validated response."""
        operation = self._operations[operation_id]
        path = operation.path.format(**self._path_parameters)
        response = self._http.request(operation.method, path, **options)
        assert response.is_success, f"{operation_id}: {response.status_code} {response.text}"
        response.request.read()  # Schemathesis reads the body, and a multipart body is a stream.
        operation.Case().validate_response(response, checks=CHECKS)
        self.uncovered_ids.discard(operation_id)
        return response


def list_operations(server):
    schema = schemathesis.openapi.from_dict(assert_status(server.http.get("/openapi.json")))
    schema.config.update(base_url=server.url)
    return [result.ok() for result in schema.get_all_operations()]


def call_env_operations(client):
    env = client.call_operation("create_env", json={"scenario": "ring"}).json()
    client.set_path_parameters(env_id=env["id"])
    client.call_operation("reset_env", json={"seed": 1})
    client.call_operation("step_env", json=ZERO_ACTION)
    client.call_operation("film_env", json={"policy": "uncontrolled"})
    for operation_id in "list_envs", "get_env", "get_state", "get_map":
        assert client.call_operation(operation_id).json()
    clone = client.call_operation("fork_env").json()
    for env_id in env["id"], clone["id"]:
        client.set_path_parameters(env_id=env_id)
        client.call_operation("delete_env")


def call_batch_operations(client):
    body = {"scenario": "ring", "params": {"horizon_s": 2}, "num_envs": 2}
    client.set_path_parameters(
        batch_id=client.call_operation("create_batch", json=body).json()["id"]
    )
    client.call_operation("reset_batch", json={"seed": 1})
    client.call_operation("step_batch", json={"action": [[[0.0]], [[0.5]]]})
    last_result = client.call_operation("step_batch", json={"policy": "random"}).json()
    assert all(last_result["metrics"]), "the fields of a finished episode must be validated too"
    for operation_id in "list_batches", "get_batch":
        assert client.call_operation(operation_id).json()
    client.call_operation("delete_batch")


def call_policy_operations(client):
    client.set_path_parameters(name="conforming", ref="conforming", alias="live")
    files = {"file": build_constant_model(RING_FEATURE_COUNT)}
    data = {"name": "conforming", "scenario": "ring"}
    client.call_operation("upload_policy", data=data, files=files)
    client.call_operation("act", json={"observation": [[0.0] * RING_FEATURE_COUNT]})
    client.call_operation("set_alias", json={"version": 1})
    for operation_id in "list_policies", "get_policy", "list_versions", "list_aliases":
        assert client.call_operation(operation_id).json()
    client.call_operation("export_policy")
    client.call_operation("delete_policy")


def call_scenario_operations(client):
    client.set_path_parameters(scenario_id="conforming")
    files = read_case_files("plain")
    client.call_operation("upload_scenario", data={"name": "conforming"}, files=files)
    for operation_id in "list_scenarios", "get_scenario", "delete_scenario":
        client.call_operation(operation_id)


def call_job_operations(client):
    first_id, second_id = (
        client.call_operation("submit_job", json=EVALUATION).json()["id"] for _ in range(2)
    )
    client.set_path_parameters(id=second_id)  # It stays queued while the first one runs.
    client.call_operation("cancel_job")
    client.call_operation("resume_job")
    client.call_operation("cancel_job", params={"purge": True})
    client.set_path_parameters(id=first_id)
    client.call_operation("follow_job")  # The stream ends when the job does.
    assert client.call_operation("get_job").json()["status"] == "succeeded"
    for operation_id in "list_jobs", "get_report", "get_episodes", "get_approaches":
        assert client.call_operation(operation_id).content
    client.call_operation("cancel_job", params={"purge": True})


def test_every_operation_succeeds_with_a_response_that_conforms_to_its_schema(job_server):
    client = ConformanceClient(job_server)
    call_env_operations(client)
    call_batch_operations(client)
    call_policy_operations(client)
    call_scenario_operations(client)
    call_job_operations(client)
    for operation_id in "get_health", "get_readiness", "get_metrics":
        client.call_operation(operation_id)
    assert not client.uncovered_ids, f"no 2xx response from {sorted(client.uncovered_ids)}"


@pytest.fixture
def fuzzed_server(tmp_path):
    """A server without job slots, so that no generated request starts a training run."""
    with start_server(tmp_path, job_slots=0) as server:
        yield server


@pytest.fixture
def existing_ids(fuzzed_server):
    """A valid value for each path parameter. Generated values would only ever give 404."""
    http = fuzzed_server.http
    assert_status(upload_policy(http, "fuzzed"), 201)
    job = assert_status(http.post("/v1/jobs", json={"kind": "evaluate", "scenario": "ring"}), 202)
    return {
        "env_id": create_env(http).rpartition("/")[2],
        "batch_id": create_batch(http).rpartition("/")[2],
        "id": job["id"],
        "scenario_id": "ring",
        "ref": "fuzzed",
        "name": "fuzzed",
    }


def test_generated_requests_cause_no_server_error_and_no_schema_violation(
    fuzzed_server, existing_ids
):
    # The event stream of a job that stays queued never ends.
    operations = [op for op in list_operations(fuzzed_server) if not op.path.endswith("/events")]
    successful_labels = set()
    for operation in sorted(operations, key=lambda operation: operation.method == "delete"):
        modes = [operation.as_strategy(mode) for mode in schemathesis.GenerationMode]

        @hypothesis.settings(
            max_examples=EXAMPLES_PER_BODY if operation.body else 3,
            derandomize=True,
            deadline=None,
            database=None,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(hypothesis.strategies.one_of(modes), hypothesis.strategies.booleans())
        def check_case(case, uses_generated_ids):
            if not uses_generated_ids:
                generated = case.path_parameters or {}
                case.path_parameters = {k: existing_ids.get(k, v) for k, v in generated.items()}
            if case.call_and_validate(checks=CHECKS).status_code < 300:
                successful_labels.add(case.operation.label)

        check_case()
    assert len(successful_labels) > len(operations) / 2, "`existing_ids` did not reach the routes"
