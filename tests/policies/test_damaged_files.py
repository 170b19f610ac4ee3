"""A damaged file of a stored policy is reported as such everywhere, until it is restored."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from gyoji.cli.catalog import policies_app
from gyoji.core.card import Card
from gyoji.core.errors import StorageError
from gyoji.learn.request import TrainRequest, check_request
from gyoji.policies.stored import read_files
from gyoji.store.catalog import Catalog
from tests.api.helpers import assert_problem, assert_status, create_env, upload_policy
from tests.support.cli import invoke_gyoji

PLAN = (
    b'<additional><tlLogic id="a" type="static" programID="p" offset="0">'
    b'<phase duration="9" state="G"/></tlLogic></additional>'
)


def list_damaged_contents(content):
    half = len(content) // 2
    return [content[:half], b"", b"garbage" * 9, content[:half] + bytes(len(content) - half)]


def remove_digests(directory):
    """Remove `sha256` from the card in `directory`, as in the cards of release 0.1.0."""
    card = json.loads((directory / "card.json").read_text())
    card.pop("sha256", None)
    (directory / "card.json").write_text(json.dumps(card))


def store_ring_policy(catalog, **changes):
    card = catalog.get_card("pretrained-ring").model_copy(update={"name": "mine", **changes})
    catalog.stored_policies.add_files(
        card, read_files(catalog.get_policy_directory("pretrained-ring"))
    )
    return catalog.get_policy_directory("mine")


def export_policy(target):
    return CliRunner().invoke(policies_app, ["export", "mine", str(target)], catch_exceptions=False)


@pytest.mark.parametrize("has_digests", [True, False])
@pytest.mark.parametrize("name", ["policy.onnx", "weights.safetensors", "card.json"])
def test_export_and_fine_tuning_name_the_damaged_file(catalog, tmp_path, name, has_digests):
    path = store_ring_policy(catalog) / name
    if not has_digests:
        remove_digests(path.parent)
    content, exported = path.read_bytes(), tmp_path / f"exported{path.suffix}"
    request = TrainRequest.parse({"scenario": "ring", "from": "mine"})
    operations = [
        lambda: export_policy(exported),
        lambda: export_policy(tmp_path / "directory"),
        lambda: check_request(request, catalog),
    ]
    for damaged in list_damaged_contents(content):
        if not has_digests and name == "weights.safetensors" and len(damaged) == len(content):
            continue  # Zeros are valid weights.
        path.write_bytes(damaged)
        for operation in operations:
            with pytest.raises(StorageError, match=f"'mine@1' is damaged: its {name}"):
                operation()
    assert not exported.exists()
    path.write_bytes(content)
    for operation in operations:
        operation()
    assert exported.read_bytes() == content


@pytest.mark.parametrize("slow", [False, True])
def test_truncation_at_any_size_is_detected_without_digests(catalog, slow):
    path = store_ring_policy(catalog, slow=slow) / "policy.onnx"
    remove_digests(path.parent)
    content = path.read_bytes()
    for size in range(len(content)):
        path.write_bytes(content[:size])
        with pytest.raises(StorageError, match=r"policy\.onnx"):
            catalog.get_policy("mine")
    path.write_bytes(content)
    assert catalog.get_policy("mine").onnx == content


def test_flipped_bit_and_missing_file_are_detected(catalog):
    directory = store_ring_policy(catalog)
    (directory / "weights.safetensors").unlink()
    with pytest.raises(StorageError, match=r"weights\.safetensors cannot be read"):
        catalog.read_weights("mine")
    content = bytearray(Catalog().get_policy("mine").onnx)
    content[len(content) // 2] ^= 1
    (directory / "policy.onnx").write_bytes(content)
    error = invoke_gyoji(
        "evaluate", "ring", "--policy", "mine", "--episodes", "1", expect_success=False
    )
    assert "'mine@1' is damaged: its policy.onnx" in " ".join((error.stderr + error.stdout).split())


def test_damaged_plan_is_named(catalog):
    catalog.stored_policies.add_files(Card(name="mine", env_only=True), {"plan.xml": PLAN})
    path = catalog.get_policy_directory("mine") / "plan.xml"
    remove_digests(path.parent)
    for damaged in list_damaged_contents(PLAN):
        path.write_bytes(damaged)
        with pytest.raises(StorageError, match=r"'mine@1' is damaged: its plan\.xml"):
            catalog.get_policy("mine")
    path.write_bytes(PLAN)
    assert catalog.get_policy("mine").card.ref == "mine@1"


def test_server_reports_a_truncated_model_until_it_is_restored(server, tmp_path):
    http, row = server.http, [0.0] * 3
    assert_status(upload_policy(http, "truncated"), 201)
    env = create_env(http)
    tensor = {"name": "observation", "datatype": "FP32", "shape": [1, 3], "data": row}

    def send_requests():
        return [
            http.post("/v1/policies/truncated/act", json={"observation": row}),
            http.post("/v2/models/truncated/infer", json={"inputs": [tensor]}),
            http.get("/v2/models/truncated"),
            http.post(f"{env}/step", json={"policy": "truncated"}),
            http.get("/v1/policies/truncated/export"),
        ]

    path = server.home / "policies/truncated/1/policy.onnx"
    backup = shutil.copy(path, tmp_path)
    path.write_bytes(path.read_bytes()[:-40])
    for response in send_requests():
        assert "'truncated@1' is damaged: its policy.onnx" in assert_problem(response, 507)
    shutil.copy(backup, path)
    assert [response.status_code for response in send_requests()] == [200] * 5
    assert_status(http.delete(env), 204)
    assert_status(http.delete("/v1/policies/truncated"), 204)
