import numpy as np
import onnx
import pytest

from gyoji.core.errors import InvalidInputError, TooLargeError
from gyoji.core.policy import Query
from gyoji.workers.model_upload import MAX_MODEL_BYTES, upload_model
from tests.support.models import build_constant_model, parse_model

RING = "(float[n, 3] observation) => (float[n, 1] action)"
WEIGHTS = "w = Constant <value = float[3, 1] {0.5, -0.25, 0.125}> ()"
LINEAR = f"{WEIGHTS} z = MatMul(observation, w) action = Tanh(z)"


@pytest.fixture
def upload(pool, catalog):
    def upload_content(content, **params):
        if not isinstance(content, bytes):
            content = content.SerializeToString()
        return upload_model(pool, catalog, "mine", catalog.get_scenario("ring"), params, content)

    return upload_content


def build_loop_model(iteration_count):
    body = f"""
        {WEIGHTS}
        z = MatMul(observation, w)
        times = Constant <value = int64 {{{iteration_count}}}> ()
        go = Constant <value = bool {{1}}> ()
        action = Loop(times, go, z) <body = again (int64 i, bool c, float[n, 1] x)
            => (bool d, float[n, 1] y) {{ d = Identity(c) y = Tanh(x) }}>
    """
    return parse_model(RING, body)


def test_an_upload_is_stored_unchanged_and_controls_its_scenario(upload, catalog, open_env):
    content = parse_model(RING, LINEAR).SerializeToString()
    card = upload(content, decision_s=2)
    assert (card.ref, card.kind, card.params["decision_s"]) == ("mine@1", "uploaded", 2)
    assert catalog.export_policy("mine") == content
    env = open_env("ring", decision_s=2)
    first = env.reset(0)
    action = catalog.get_policy("mine").act(Query(observation=first.observation)).action
    np.testing.assert_allclose(action, np.tanh(first.observation @ [[0.5], [-0.25], [0.125]]), 1e-5)
    assert env.run_policy(catalog.get_policy("mine"), 3).step == 3


def test_only_a_graph_of_small_fixed_cost_may_run_in_the_server(upload):
    all_pairs = f"""
        {WEIGHTS}
        pairs = Gemm <transB = 1> (observation, observation)
        mixed = MatMul(pairs, observation)
        z = MatMul(mixed, w)
        action = Tanh(z)
    """
    assert not upload(parse_model(RING, LINEAR)).slow
    assert upload(parse_model(RING, all_pairs)).slow
    assert upload(build_loop_model(2)).slow


def test_a_recurrent_model_keeps_its_state(upload, catalog):
    signature = (
        "(float[n, 3] observation, float[n, 3] state) "
        "=> (float[n, 1] action, float[n, 3] next_state)"
    )
    upload(parse_model(signature, f"{LINEAR} next_state = Add(state, observation)"))
    ones = np.ones((2, 3), np.float32)
    assert (catalog.get_policy("mine").act(Query(observation=ones, state=ones)).state == 2).all()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not an ONNX model"),
        (b"<html>not found</html>", "not an ONNX model"),
        (build_constant_model(3)[:-40], "not an ONNX model"),
        (build_constant_model(4), r"requires the shape \[n, 4\]"),
        (build_constant_model(3, action=5), "must lie from -1 to 1"),
        (parse_model(RING.replace("n,", "1,"), LINEAR), "must be dynamic"),
        (parse_model(RING, f"{WEIGHTS} z = MatMul(observation, w) action = Div(z, z)"), "finite"),
        (parse_model(RING.replace("1]", "3]"), "action = Tanh(observation)"), r"must be \[1, 1\]"),
        (parse_model("(float[n, 3] x) => (float[n, 3] action)", "action = Tanh(x)"), "input 'x'"),
        (
            parse_model(RING.replace("action", "z"), f"{WEIGHTS} z = MatMul(observation, w)"),
            "'action'",
        ),
        (parse_model(RING, "action = Unheard(observation)"), "cannot be loaded"),
        (parse_model(RING, "action = com.microsoft.EPContext(observation)"), "not standard ONNX"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_is_incompatible_is_rejected_with_the_cause(upload, home, content, cause):
    with pytest.raises(InvalidInputError, match=f"file: .*{cause}"):
        upload(content)
    assert not (home / "policies").exists()


@pytest.mark.parametrize("location", ["initializer", "attribute", "subgraph"])
def test_a_model_cannot_read_another_file(upload, tmp_path, location):
    (tmp_path / "other").write_bytes(bytes(12))
    tensor = onnx.TensorProto(name="outside", data_type=1, dims=[3, 1], data_location=1)
    tensor.external_data.add(key="location", value=str(tmp_path / "other"))
    graph = (proto := build_loop_model(1)).graph
    if location == "attribute":
        graph.node[0].attribute[0].t.CopyFrom(tensor)
    else:
        (graph if location == "initializer" else graph.node[-1].attribute[0].g).initializer.append(
            tensor
        )
    with pytest.raises(InvalidInputError, match="another file"):
        upload(proto)


def test_size_and_running_time_are_bounded(upload, monkeypatch):
    with pytest.raises(TooLargeError, match="32 MiB"):
        upload(bytes(MAX_MODEL_BYTES + 1))
    monkeypatch.setenv("GYOJI_MODEL_CHECK_S", "0.5")
    with pytest.raises(InvalidInputError, match=r"within 0\.5 s"):
        upload(build_loop_model(2**60))
