"""The observation and reward terms of signal agents."""

import numpy as np
import pytest

from gyoji.core.errors import InvalidInputError
from tests.support.signals import CASES, get_feature, run_sumo_rl_episode

PLAIN = next((CASES / "plain").glob("*.net.xml"))
NORTH_RIGHT, NORTH_STRAIGHT, EAST_RIGHT, EAST_STRAIGHT, EAST_LEFT = 0, 1, 3, 4, 5


@pytest.fixture(scope="module")
def east_queue_scenario(upload, tmp_path_factory):
    """Thirty cars that go straight on from the east, more than the road holds."""
    routes = tmp_path_factory.mktemp("east") / "east.rou.xml"
    routes.write_text('<routes><flow id="f" from="E_in" to="W_out" end="30" number="30"/></routes>')
    return upload("east", PLAIN, routes)


def hold_at_red(open_env, scenario, **params):
    env = open_env(scenario, max_red_s=None, horizon_s=400, **params)
    env.reset(1)
    env.step([0], 19)
    env.step([0])
    return env


def test_a_queue_and_its_backlog_count_for_their_movement(open_env, east_queue_scenario):
    env = hold_at_red(open_env, east_queue_scenario, reward={"queue": 1, "delay": 0, "pressure": 0})
    vehicle_count = len(env.get_scene().vehicles)
    one_hot = np.eye(12)[EAST_STRAIGHT]
    assert 10 < vehicle_count < 30
    assert (get_feature(env, "halted") == vehicle_count * one_hot).all()
    assert (get_feature(env, "backlog") == (30 - vehicle_count) * one_hot).all()
    assert 80 < get_feature(env, "wait")[EAST_STRAIGHT] < 100
    assert get_feature(env, "green")[[NORTH_STRAIGHT, 2, EAST_STRAIGHT]].tolist() == [1, 0.5, 0]
    assert get_feature(env, "red_time")[[NORTH_STRAIGHT, EAST_STRAIGHT]].tolist() == [0, 100]
    assert set(get_feature(env, "green_time")) == {100}
    assert env.last.reward_terms[:, 0] == pytest.approx([-30, -150, -vehicle_count], abs=0.1)


def test_rewards_sum_to_the_episode_metrics(open_env, east_queue_scenario):
    terms = dict.fromkeys(["throughput", "fuel", "co2"], 1)
    env = open_env(east_queue_scenario, max_red_s=None, horizon_s=200, reward=terms, emissions=True)
    env.reset(1)
    end = env.step([1], 100)
    assert end.metrics["fuel_g"] > 100
    totals = [30, -end.metrics["fuel_g"], -end.metrics["co2_g"]]
    assert end.reward_terms[:, 0] == pytest.approx(totals)


def test_loops_detect_a_standing_queue_and_count_its_discharge(open_env, east_queue_scenario):
    env = hold_at_red(open_env, east_queue_scenario, observation="detectors")
    lane = np.isin(range(12), [EAST_RIGHT, EAST_STRAIGHT, EAST_LEFT])  # A loop knows no route.
    assert (get_feature(env, "stop_occupancy") == lane).all()
    assert (get_feature(env, "upstream_occupancy") == lane).all()
    assert ((get_feature(env, "arrived_on_red") > 0.5) == lane).all()
    counted = 0
    for _ in range(30):
        env.step([1])
        counted += 2.5 * get_feature(env, "stop_count")[EAST_STRAIGHT]
    assert counted == pytest.approx(30)
    assert not get_feature(env, "stop_occupancy").any()


def test_the_first_vehicle_of_a_shared_lane_blocks_those_with_another_green(
    upload, open_env, tmp_path
):
    routes = tmp_path / "shared.rou.xml"
    routes.write_text("""<routes><trip id="left" from="E_in" to="S_out" depart="0"/>
        <flow id="f" from="E_in" to="W_out" begin="3" end="15" number="4"/></routes>""")
    env = hold_at_red(open_env, upload("shared", PLAIN, routes))
    assert (get_feature(env, "blocked") == 4 * np.eye(12)[EAST_STRAIGHT]).all()
    assert (get_feature(env, "blocking") == 4 * np.eye(12)[EAST_LEFT]).all()


def test_waiting_pedestrians_appear_in_features_rewards_and_metrics(upload, open_env):
    env = open_env(upload("ped_only_phase"), max_red_s=None, reward={"queue": 1, "wait": 0})
    env.reset(1)
    env.step([0], 56)
    last = env.step([0])
    crossings = env.layout.structure["movement_kind"][0] == 4
    assert (
        get_feature(env, "pedestrians")[crossings].sum()
        == get_feature(env, "pedestrians").sum()
        == 20
    )
    assert last.reward[0] == -20 - (get_feature(env, "halted") + get_feature(env, "backlog")).sum()
    assert last.reward_terms[1, 0] < -20 * 60
    assert env.step([0], 200).metrics["max_pedestrian_wait_s"] > 280


def test_a_queue_at_the_next_signal_shows_as_a_jammed_exit(open_env):
    env = open_env("grid", rows=1, cols=2, block_m=60, max_red_s=None, row_inflow_vph=900)
    structure = env.layout.structure
    assert structure["neighbours"].tolist() == [[1], [0]]
    eastwards = structure["movement_downstream"][0] == 1
    assert eastwards.sum() == 3
    straight = eastwards & (structure["movement_kind"][0] == 1)
    through = structure["phase_movements"][0][:, straight].argmax()
    env.reset(1)
    env.step([through, (through + 2) % 4], 40)
    assert get_feature(env, "exit_jam")[eastwards].min() > 0.3
    assert not get_feature(env, "exit_jam")[~eastwards].any()
    assert get_feature(env, "upstream", agent=1).sum() > 2


@pytest.mark.parametrize(("name", "switches_stages"), [("grid4x4", True), ("cologne3", False)])
def test_sumo_rls_observation_and_rewards_equal_its_own(pool, open_env, name, switches_stages):
    terms = ["diff-waiting-time", "average-speed", "queue", "pressure"]
    env = open_env(
        f"resco-{name}",
        observation="sumo-rl",
        reward={f"sumo-rl-{term}": 1 for term in terms},
        max_red_s=None,
    )
    layout = env.layout
    actions = np.random.default_rng(0).integers(layout.action_sizes, size=(12, len(layout.agents)))
    actions = np.repeat(actions, 5, axis=0) * switches_stages
    actions[:5] = 0
    by_name = [dict(zip(layout.agents, row, strict=True)) for row in actions.tolist()]
    env.reset(7)
    expected_steps = pool.run_function(run_sumo_rl_episode, name, by_name, 7)
    for action, (observations, rewards) in zip(actions, expected_steps, strict=True):
        step = env.step(action)
        for agent, signal in enumerate(layout.agents):
            own = step.observation[agent, layout.get_feature_columns(agent)]
            assert own.tolist() == observations[signal].tolist()
            assert step.reward_terms[:, agent] == pytest.approx([rewards[signal][t] for t in terms])
    assert step.reward_terms.any(axis=1).all()


def test_unselected_signals_keep_their_programs(open_env, catalog):
    controlled = open_env("grid", rows=1, cols=2, signals=["r1c2"], max_red_s=None)
    uncontrolled = open_env("grid", rows=1, cols=2, signals=[])
    assert (controlled.layout.agents, uncontrolled.layout.agents) == (("r1c2",), ())
    controlled.reset(1)
    uncontrolled.reset(1)
    states = set()
    for _ in range(20):
        controlled.step([0])
        uncontrolled.step([])
        assert controlled.get_scene().signals["r1c1"] == uncontrolled.get_scene().signals["r1c1"]
        states.add(
            (controlled.get_scene().signals["r1c2"], uncontrolled.get_scene().signals["r1c2"])
        )
    held, cycled = map(set, zip(*states, strict=True))
    assert len(held) == 1 < len(cycled)


@pytest.mark.parametrize("observation", ["movements", "detectors", "sumo-rl"])
def test_every_observation_and_reward_works_with_no_agents(upload, run_episode, observation):
    scenario = upload("no_signal")
    reward = dict.fromkeys(scenario.params.REWARD_TERMS, 1)
    assert run_episode(scenario, "webster", observation=observation, reward=reward)["arrived"] == 60


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"signals": ["D"]}, "signals: unknown signal 'D'; choose from C$"),
        ({"signals": ["X"]}, "signals: 'X' cannot be controlled, as it is a level crossing"),
        ({"decision_s": 200}, "max_red_s: must be at least 203 or null"),
        ({"yellow_s": 0}, "yellow_s: .* greater than or equal to 1"),
    ],
)
def test_invalid_parameters_are_rejected_by_name(upload, open_env, params, message):
    with pytest.raises(InvalidInputError, match=message):
        open_env(upload("rail_crossing"), **params)
