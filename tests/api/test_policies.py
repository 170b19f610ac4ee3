import pytest

from gyoji.core.card import Card
from gyoji.policies.inference import MAX_ROWS
from tests.api.helpers import (
    RING_FEATURE_COUNT,
    assert_problem,
    assert_status,
    build_counter_model,
    create_env,
    upload_policy,
)
from tests.support.models import build_constant_model

ROW = [0.0] * RING_FEATURE_COUNT


def post_act(http, ref, **body):
    return http.post(f"/v1/policies/{ref}/act", json=body)


def get_policy_inputs(result):
    return {name: result[name] for name in ("observation", "action_mask")}


def test_a_client_that_calls_act_and_step_reproduces_max_pressure_on_cologne8(http):
    scenario = {"scenario": "resco-cologne8", "params": {"horizon_s": 300}}
    env = create_env(http, "resco-cologne8", None, horizon_s=300)
    result = assert_status(http.post(f"{env}/reset", json={"seed": 3}))
    while result["metrics"] is None:
        decision = assert_status(
            post_act(http, "max-pressure", **get_policy_inputs(result), **scenario)
        )
        result = assert_status(http.post(f"{env}/step", json={"action": decision["action"]}))

    def compute_metrics(policy):
        assert_status(http.post(f"{env}/reset", json={"seed": 3}))
        return assert_status(http.post(f"{env}/step", json={"policy": policy, "steps": 1000}))[
            "metrics"
        ]

    assert result["metrics"] == compute_metrics("max-pressure")
    assert result["metrics"]["delay_s"] < compute_metrics("uncontrolled")["delay_s"]


def test_a_batch_query_equals_per_env_queries_with_a_structure_or_a_scenario(http):
    created = assert_status(
        http.post("/v1/batches", json={"scenario": "resco-cologne3", "num_envs": 3}), 201
    )
    batch, structure = f"/v1/batches/{created['id']}", created["structure"]
    assert_status(http.post(f"{batch}/reset", json={"seed": 0}))
    arrays = get_policy_inputs(
        assert_status(http.post(f"{batch}/step", json={"policy": "random", "steps": 30}))
    )
    per_env_actions = [
        assert_status(
            post_act(http, "greedy", observation=rows, action_mask=mask, structure=structure)
        )["action"]
        for rows, mask in zip(*arrays.values(), strict=True)
    ]
    assert per_env_actions[0] != per_env_actions[1] or per_env_actions[0] != per_env_actions[2]
    assert (
        assert_status(post_act(http, "greedy", **arrays, structure=structure))["action"]
        == per_env_actions
    )
    assert (
        assert_status(post_act(http, "greedy", **arrays, scenario="resco-cologne3"))["action"]
        == per_env_actions
    )
    assert "structure" in assert_problem(post_act(http, "greedy", **arrays), 422)
    two_rows = arrays["observation"][0][:2]
    assert "3 agents" in assert_problem(
        post_act(http, "greedy", observation=two_rows, scenario="resco-cologne3"), 422
    )
    assert "shape" in assert_problem(
        post_act(http, "greedy", observation=two_rows, structure=structure), 422
    )


def test_a_mixed_action_can_be_passed_unchanged_to_step(http):
    env = create_env(http, "zones", size=4)
    description = assert_status(http.get(env))
    arrays = get_policy_inputs(description["last"])
    action = assert_status(
        post_act(http, "shortest-path", **arrays, structure=description["structure"])
    )["action"]
    assert action[0].keys() == {"choice", "values"}
    assert assert_status(http.post(f"{env}/step", json={"action": action}))["step"] == 1


def test_every_fast_policy_with_fixed_spaces_can_be_queried_without_a_scenario(http):
    queried_names = []
    for card in assert_status(http.get("/v1/policies")):
        if card["observation_space"] and not (
            card["slow"] or card["env_only"] or card["structure"]
        ):
            rows = [[0.5] * card["observation_space"]["shape"][0]] * 2
            choices = Card(**card).action_space.choice_count
            mask = [[True] * choices] * 2 if choices else None
            assert (
                len(
                    assert_status(post_act(http, card["name"], observation=rows, action_mask=mask))[
                        "action"
                    ]
                )
                == 2
            )
            queried_names.append(card["name"])
    assert {"follower-stopper", "pretrained-ring", "ramp-gaps"} <= set(queried_names)


def test_a_seed_makes_sampling_reproducible(http):
    def sample_actions(seed):
        return assert_status(
            post_act(http, "random", observation=[ROW] * 5, scenario="ring", seed=seed)
        )["action"]

    assert sample_actions(1) == sample_actions(1) != sample_actions(2)


@pytest.mark.parametrize(
    ("ref", "body", "status", "expected_detail"),
    [
        ("follower-stopper", {"observation": [[1, 2]]}, 422, "3 features"),
        ("follower-stopper", {"observation": [ROW, [1]]}, 422, "differ in length"),
        ("follower-stopper", {"observation": [[1e39, 0, 0]]}, 422, "finite"),
        ("follower-stopper", {"observation": []}, 422, "not empty"),
        ("follower-stopper", {"observation": [ROW], "sample": True}, 422, "not stochastic"),
        (
            "follower-stopper",
            {"observation": [ROW], "scenario": "zones"},
            422,
            "is incompatible with",
        ),
        ("follower-stopper", {"observation": [ROW] * (MAX_ROWS + 1)}, 413, "100,000 rows"),
        ("pi-saturation", {"observation": [ROW], "state": [[0], [0]]}, 422, "state"),
        ("random", {"observation": [ROW], "action_mask": [True]}, 422, "action_mask"),
        ("uncontrolled", {"observation": [ROW]}, 422, "does not support `act`"),
        ("nobody", {"observation": [ROW]}, 404, "unknown policy"),
    ],
)
def test_an_invalid_query_reports_its_cause(http, ref, body, status, expected_detail):
    assert expected_detail in assert_problem(post_act(http, ref, **body), status)


def test_versions_are_served_immediately_and_promoted_by_alias(http):
    def query_policy(ref):
        decision = assert_status(post_act(http, ref, observation=[ROW]))
        return decision["policy"], decision["action"]

    models = [build_constant_model(RING_FEATURE_COUNT, action) for action in (0.25, 0.5)]
    assert assert_status(upload_policy(http, "mine", models[0]), 201)["version"] == 1
    assert query_policy("mine") == ("mine@1", [[0.25]])
    assert_status(http.put("/v1/policies/mine/aliases/live", json={"version": 1}))
    assert_status(upload_policy(http, "mine", models[1]), 201)
    assert (query_policy("mine"), query_policy("mine@live")) == (
        ("mine@2", [[0.5]]),
        ("mine@1", [[0.25]]),
    )
    assert assert_status(http.get("/v1/policies/mine/aliases")) == {"live": 1}
    assert [card["version"] for card in assert_status(http.get("/v1/policies/mine/versions"))] == [
        1,
        2,
    ]
    assert http.get("/v1/policies/mine@live/export").content == models[0]
    assert "mine" in assert_status(http.get("/v1/scenarios/ring"))["policies"]
    assert "mine" not in [
        card["name"] for card in assert_status(http.get("/v1/policies?scenario=zones"))
    ]
    assert "live" in assert_problem(http.delete("/v1/policies/mine@1"), 409)
    assert_status(http.delete("/v1/policies/mine"), 204)
    assert_problem(post_act(http, "mine", observation=[ROW]), 404)
    assert_problem(http.get("/v1/policies/mine/aliases"), 404)


def test_state_round_trips_with_any_leading_axes(http):
    assert_status(upload_policy(http, "counter", build_counter_model()), 201)
    for observation, expected_state in [
        (ROW, [2]),
        ([ROW], [[2]]),
        ([[ROW], [ROW]], [[[2]], [[2]]]),
    ]:
        state = assert_status(post_act(http, "counter", observation=observation))["state"]
        assert (
            assert_status(post_act(http, "counter", observation=observation, state=state))["state"]
            == expected_state
        )
    many = assert_status(post_act(http, "counter", observation=[ROW] * 10_000))
    assert many["action"] == [[0.1]] * 10_000


def test_an_invalid_model_upload_is_not_stored(http):
    assert "file" in assert_problem(upload_policy(http, "invalid", b"not a model"), 422)
    assert "params" in assert_problem(upload_policy(http, "invalid", params="[1]"), 422)
    assert "name" in assert_problem(upload_policy(http, "../invalid"), 422)
    assert "file" in assert_problem(http.post("/v1/policies", data={"name": "invalid"}), 422)
    assert_problem(http.get("/v1/policies/invalid"), 404)
