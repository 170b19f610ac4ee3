"""The baselines are competitive, and those with actions need only a query."""

import numpy as np
import pytest

from gyoji.core.errors import InvalidInputError
from gyoji.core.policy import Query
from tests.support.signals import CASES

SMALL = {"rows": 1, "cols": 2, "horizon_s": 600}


@pytest.mark.parametrize("order", ["free", "cyclic"])
def test_adaptive_baselines_outperform_the_fixed_program(run_episode, order):
    fixed_s = run_episode("grid", "uncontrolled", **SMALL)["delay_s"]
    for policy in "actuated", "max-pressure", "greedy":
        assert run_episode("grid", policy, phase_order=order, **SMALL)["delay_s"] < 0.9 * fixed_s


def test_webster_splits_the_cycle_by_flow_ratio(upload, open_env, catalog, tmp_path):
    routes = tmp_path / "uneven.rou.xml"
    routes.write_text("""<routes>
        <flow id="n" from="N_in" to="S_out" end="3600" vehsPerHour="640"/>
        <flow id="e" from="E_in" to="W_out" end="3600" vehsPerHour="320"/></routes>""")
    env = open_env(
        upload("uneven", next((CASES / "plain").glob("*.net.xml")), routes), decision_s=1
    )
    webster, states = catalog.get_policy("webster"), []
    env.reset(1)
    # Flow ratios of 0.4 and 0.2, and 10 s lost: the cycle is (1.5 × 10 + 5) / (1 − 0.6) = 50 s.
    for _ in range(2 * 50):
        env.run_policy(webster)
        states.append(env.get_scene().signals["C"])
    assert states[:50] == states[50:]
    assert [sum(state[link] == "G" for state in states[:50]) for link in (1, 4)] == [29, 15]


def test_a_signal_returns_to_its_own_program_after_a_baseline(upload, open_env, catalog):
    env = open_env(upload("plain"))
    env.reset(1)
    env.step([1], 4)

    def measure_max_green_s(policy):
        env.run_policy(policy, 4)
        times = [env.run_policy(policy).observation[0, 13] for _ in range(20)]
        return 60 * max(times)

    assert measure_max_green_s(catalog.get_policy("actuated")) < 25
    assert measure_max_green_s(catalog.get_policy("uncontrolled")) > 37


@pytest.mark.parametrize("name", ["greedy", "max-pressure"])
def test_act_matches_the_driver_of_a_rule(open_env, catalog, name):
    env, policy, applied_actions = (
        open_env("grid", history=2, **SMALL),
        catalog.get_policy(name),
        set(),
    )
    step = env.reset(1)
    for _ in range(40):
        query = Query(
            observation=step.observation,
            action_mask=step.action_mask,
            structure=env.layout.structure,
        )
        action = policy.act(query).action
        step = env.run_policy(policy)
        assert (step.applied_action == action).all()
        applied_actions |= {*action}
    assert len(applied_actions) > 1


@pytest.mark.parametrize(
    ("overrides", "field"),
    [
        ({"structure": {}}, "structure"),
        ({"observation": np.zeros((1, 5))}, "observation"),
        ({"action_mask": np.ones((1, 3), bool)}, "action_mask"),
    ],
)
def test_a_rule_names_the_invalid_query_field(catalog, overrides, field):
    query = {"observation": np.zeros((1, 28)), "structure": {"phase_movements": np.eye(2)[None]}}
    with pytest.raises(InvalidInputError, match=f"^{field}: "):
        catalog.get_policy("greedy").act(Query(**query | overrides))


def test_webster_handles_zero_demand(run_episode):
    metrics = run_episode("grid", "webster", row_inflow_vph=0, col_inflow_vph=0, **SMALL)
    assert metrics["vehicles"] == metrics["delay_s"] == 0


def test_cross_traffic_waits_until_left_turns_have_cleared_the_junction(run_episode):
    # Without the all-red extension, this run gridlocks after 450 s.
    assert run_episode("resco-cologne1", "max-pressure", seed=0, horizon_s=900)["max_wait_s"] < 150


@pytest.mark.parametrize("seed", [1, 10])
def test_all_red_extension_covers_accelerating_vehicles(run_episode, seed):
    # With an extension of only 5 s, these runs gridlock at 1,100 s.
    metrics = run_episode("resco-cologne3", "pretrained-signals", seed=seed, horizon_s=1400)
    assert metrics["max_wait_s"] < 200


def test_gridlock_guard_prevents_spillback_into_a_blocked_neighbour(run_episode):
    # Without the guard, this run gridlocks both junctions at 490 s.
    assert run_episode("resco-ingolstadt21", "greedy", seed=2, horizon_s=800)["max_wait_s"] < 200


def test_gridlock_guard_separates_permissive_stages_of_a_close_pair(open_env, catalog):
    """Without the guard, their left turns block each other from minute 9 of this seed."""
    env, greedy = open_env("resco-ingolstadt21", horizon_s=900), catalog.get_policy("greedy")
    pair = [env.layout.agents.index(name) for name in ("243641585", "gneJ257")]
    step, stages = env.reset(1_000_005), []
    while not step.ended:
        step = env.run_policy(greedy)
        stages.append(tuple(step.applied_action[pair]))
    first, second = np.array(stages).T == 0  # In phase 0, each lets its left turn wait for a gap.
    assert min(first.mean(), second.mean()) > 0.1
    assert (first & second).mean() < 0.05
    assert step.metrics["max_wait_s"] < 200


@pytest.mark.parametrize("decision_s", [5, 10])
def test_paired_signals_alternate_without_max_red(open_env, decision_s):
    timing = {"decision_s": decision_s, "yellow_s": 3, "all_red_s": 0, "max_red_s": None}
    env = open_env("resco-ingolstadt21", demand_scale=0, **timing)
    pair = [env.layout.agents.index(name) for name in ("243641585", "gneJ257")]
    env.reset(0)
    stages = np.array([env.step([0] * 21).applied_action[pair] for _ in range(60)])[20:]
    assert (stages == 0).mean(axis=0).min() > 0.3
    assert not (stages == 0).all(axis=1).any()


def test_paired_signals_alternate_when_spillback_masks_every_stage(open_env):
    env = open_env("resco-ingolstadt21", phase_order="cyclic", max_red_s=None, horizon_s=400)
    pair = [env.layout.agents.index(name) for name in ("243641585", "gneJ257")]
    step, stages = env.reset(0), []
    while not step.ended:
        requests = (step.applied_action + 1) % env.layout.action_sizes
        requests[pair[0]] = 0
        step = env.step(requests)
        stages.append(step.applied_action[pair] == 0)
    assert np.mean(stages[20:], axis=0).min() > 0.05
    assert not np.all(stages[20:], axis=1).any()
