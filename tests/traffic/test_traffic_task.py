import pytest

from gyoji.core.errors import InvalidInputError, SimulationError
from gyoji.traffic.terms import get_reward_names, register_reward
from gyoji.traffic.vehicles import VehicleAgents
from tests.support.speed_limits import SpeedLimitAgents, SpeedLimitParams, speed_limits, sum_speeds


def test_observation_terms_are_concatenated_in_order(open_env):
    env = open_env(speed_limits)
    env.reset(0)
    step = env.step([0, 0], 6)
    assert env.layout.observation_names == ("vehicles", "time_s", "progress")
    lanes = [vehicle.lane for vehicle in env.get_scene().vehicles]
    counts = [sum(lane.startswith(edge) for lane in lanes) for edge in env.layout.agents]
    assert step.observation.tolist() == [[count, 30, 0.5] for count in counts]
    assert any(counts)


def test_a_registered_function_is_a_reward_with_fresh_values_at_every_step(open_env):
    env = open_env(speed_limits, reward={"speed_sum": 2.0})
    env.reset(0)
    rewards = []
    for _ in range(8):
        rewards.append(env.step([0, 1]).reward[0])
        assert rewards[-1] == pytest.approx(2 * sum(v.speed for v in env.get_scene().vehicles))
    assert len(set(rewards)) > 4


def test_a_repeated_query_reaches_sumo_once_in_a_step(open_env):
    env = open_env(speed_limits, reward="repeated_queries")
    env.reset(0)
    env.step([0, 0], 5)
    query_count = env.step([0, 0]).reward[0]
    assert query_count == 2 * len(env.get_scene().vehicles) > 0  # Once in each of the two forms.


def test_the_loop_stops_only_for_components_and_decisions(open_env):
    env = open_env(speed_limits, horizon_s=58)
    env.reset(0)
    metrics = env.step([0, 0], 100).metrics
    assert metrics["step_count"] == 58
    assert metrics["stop_count"] == len({*range(3, 58, 3), *range(5, 58, 5), 58})
    assert list(metrics)[:3] == ["delay_s", "stop_count", "step_count"]


def test_the_options_that_a_component_needs_override_the_models(open_env):
    env = open_env(speed_limits, horizon_s=5)
    env.reset(0)
    assert env.step([0, 0]).metrics["precision"] == 6


def test_a_term_that_the_worker_lacks_is_named(open_env):
    with pytest.raises(InvalidInputError, match=r"observation: unknown term 'clok'.*'clock'"):
        open_env(speed_limits, terms=["clok"])


def test_a_padded_observation_must_be_the_only_one(open_env):
    assert open_env(speed_limits, terms=["padded"]).layout.observation_sizes == (1, 2)
    with pytest.raises(SimulationError, match="'padded' defines its own layout"):
        open_env(speed_limits, terms=["clock", "padded"])


def test_an_unknown_reward_names_the_registered_ones():
    with pytest.raises(InvalidInputError, match="choose from speed_sum, repeated_queries"):
        SpeedLimitParams.parse({"reward": "queue"})


def test_a_subclass_of_agents_inherits_terms_and_keeps_its_own():
    class TruckAgents(VehicleAgents):
        pass

    names = get_reward_names(TruckAgents)
    register_reward(TruckAgents, "speed_sum", unit="m/s")(sum_speeds)
    assert list(names) == [*get_reward_names(VehicleAgents), "speed_sum"]


def test_a_term_cannot_be_registered_twice():
    with pytest.raises(ValueError, match="'speed_sum' is already registered"):
        register_reward(SpeedLimitAgents, "speed_sum", unit="m/s")(sum_speeds)
