"""OpenEnv's and Triton's clients against `/ws` and `/v2`."""

import json

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype
from websockets.sync.client import connect

from gyoji.envs.wire import layout_from_json
from tests.api.helpers import (
    ZERO_ACTION,
    assert_problem,
    assert_status,
    build_counter_model,
    create_env,
    get_metric,
    upload_policy,
)
from tests.support.waiting import wait_until


def test_the_openenv_client_gets_the_same_episode_as_rest(server, http):
    from openenv.core.generic_client import GenericEnvClient  # Slow to import.

    env = create_env(http, seed=5, horizon_s=2)
    expected = [assert_status(http.post(f"{env}/step", json=ZERO_ACTION)) for _ in range(2)]
    before = get_metric(http, "gyoji_envs")
    with GenericEnvClient(base_url=server.url).sync() as client:
        with pytest.raises(RuntimeError, match="reset first"):
            client.step(ZERO_ACTION)
        first = client.reset(scenario="ring", params={"horizon_s": 2}, seed=5)
        assert (first.reward, first.done) == (None, False)
        with pytest.raises(RuntimeError, match=r"from -1 to 1.*VALIDATION_ERROR"):
            client.step({"action": [[9]]})
        with pytest.raises(RuntimeError, match="unknown scenario"):
            client.reset(scenario="nowhere")
        results = [client.step(ZERO_ACTION) for _ in range(2)]
        assert [result.observation for result in results] == expected
        assert [result.reward for result in results] == [step["reward"][0] for step in expected]
        assert [result.done for result in results] == [False, True]
        assert client.state()["step_count"] == 2
        assert client.reset(seed=5).observation == first.observation
        client.reset(scenario="zones", params={"size": 4})
        assert client.state()["action_space"]["type"] == "mixed"
        assert get_metric(http, "gyoji_envs") == before + 1
    wait_until(lambda: get_metric(http, "gyoji_envs") == before)


def test_a_malformed_message_keeps_the_connection_and_a_disconnect_closes_its_env(server, http):
    before = get_metric(http, "gyoji_envs")
    with connect(server.url.replace("http", "ws") + "/ws") as socket:
        for malformed in ("{", b"\xff", "[]", '{"type": "dance"}', '{"type": "reset"}'):
            socket.send(malformed)
            assert json.loads(socket.recv())["type"] == "error"
        socket.send(json.dumps({"type": "reset", "data": {"scenario": "ring"}}))
        assert json.loads(socket.recv())["type"] == "observation"
        socket.send(json.dumps({"type": "step", "data": {"policy": "random", "steps": 50}}))
    wait_until(lambda: get_metric(http, "gyoji_envs") == before)


@pytest.fixture(scope="module")
def client(server):
    assert_status(upload_policy(server.http, "v2-counter", build_counter_model()), 201)
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        yield client


def build_tensors(binary=True, **arrays):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, binary
        )
        for name, array in arrays.items()
    ]


def test_the_triton_client_reads_server_and_model_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.get_server_metadata()["name"] == "gyoji"
    assert client.is_model_ready("v2-counter", "1")
    assert not client.is_model_ready("v2-counter", "2")
    metadata = client.get_model_metadata("v2-counter")
    assert metadata["versions"] == ["1"]
    assert metadata["inputs"][0] == {"name": "observation", "datatype": "FP32", "shape": [-1, 3]}
    assert [output["name"] for output in metadata["outputs"]] == ["action", "next_state"]


@pytest.mark.parametrize("binary", [True, False])
def test_the_triton_client_infers_with_binary_or_json_tensors(client, binary):
    state = np.array([[1], [4]], np.float32)
    inputs = build_tensors(binary, observation=np.zeros((2, 3), np.float32), state=state)
    result = client.infer("v2-counter", inputs, request_id="q1")
    np.testing.assert_array_equal(result.as_numpy("next_state"), state + 1, strict=True)
    assert result.get_response()["id"] == "q1"
    requested_outputs = [triton.InferRequestedOutput("action", binary)]
    result = client.infer("v2-counter", inputs, "1", requested_outputs)
    np.testing.assert_allclose(result.as_numpy("action"), [[0.2], [0.5]])
    assert result.as_numpy("next_state") is None


def test_a_structure_is_passed_as_tensors_or_by_scenario_id(client, http):
    env = create_env(http, "resco-cologne3")
    result = assert_status(http.post(f"{env}/step", json={"policy": "uncontrolled", "steps": 30}))
    rows = {name: result[name] for name in ("observation", "action_mask")}
    body = {**rows, "scenario": "resco-cologne3"}
    expected = assert_status(http.post("/v1/policies/greedy/act", json=body))["action"]
    structure = layout_from_json(assert_status(http.get(env))).structure
    arrays = {name: np.array(value) for name, value in rows.items()}
    for response in (
        client.infer("greedy", build_tensors(**arrays, **structure)),
        client.infer("greedy", build_tensors(**arrays), parameters={"scenario": "resco-cologne3"}),
    ):
        assert response.as_numpy("action").tolist() == expected


@pytest.mark.parametrize(
    ("name", "arrays", "expected_message"),
    [
        ("nobody", {"observation": np.zeros((1, 3))}, "unknown policy"),
        ("v2-counter", {"observation": np.zeros((1, 2))}, "3 features"),
        ("v2-counter", {"observation": np.full((1, 3), np.nan)}, "NaN"),
        ("v2-counter", {"observation": np.full((1, 3), np.inf, np.float16)}, "infinite"),
        (
            "qmdp",
            {"observation": np.zeros((1, 1)), "action_mask": np.full((1, 1), 2, "u1").view("?")},
            "0 or 1",
        ),
        (
            "random",
            {"observation": np.zeros((1, 3)), "action_mask": np.zeros((1, 2), bool)},
            "allows no choice",
        ),
        ("v2-counter", {"obs": np.zeros((1, 3))}, "choose from observation"),
    ],
)
def test_the_triton_client_reports_the_cause_of_an_error(client, name, arrays, expected_message):
    with pytest.raises(InferenceServerException, match=expected_message):
        client.infer(name, build_tensors(**arrays))


def test_tensors_that_contradict_their_metadata_are_rejected(client, http):
    def post_infer(**tensor):
        inputs = [{"name": "observation", "datatype": "FP32", "shape": [1, 3], **tensor}]
        return http.post("/v2/models/v2-counter/infer", json={"inputs": inputs})

    assert "do not match shape" in assert_problem(post_infer(data=[1, 2]), 422)
    assert "bytes sent" in assert_problem(post_infer(parameters={"binary_data_size": 12}), 422)
    assert "datatype" in assert_problem(post_infer(datatype="BYTES", data=["a"]), 422)
