import numpy as np
import pytest

from gyoji.core.episode import Rollout
from gyoji.core.errors import InvalidInputError
from gyoji.workers.executor import run_rollouts
from gyoji_scenarios.zones import zones
from gyoji_scenarios.zones.params import ZonesParams

FORK = {
    "zones": [{"id": "a"}, {"id": "narrow", "capacity": 1}, {"id": "wide"}, {"id": "z"}],
    "links": [["a", "narrow"], ["a", "wide"], ["narrow", "z"], ["wide", "z"]],
    "trips": [["a", "z"], ["a", "z"]],
}
HUB = {
    "zones": [{"id": str(number)} for number in range(10)],
    "links": [["0", str(number)] for number in range(1, 10)],
}


def build_actions(*rows):
    return [{"choice": choice, "values": [pace]} for choice, pace in rows]


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"graph": FORK | {"links": [["a", "b"]]}}, r"links\[0\] names 'b', which is not a zone"),
        ({"graph": FORK | {"trips": [["a", "a"]]}}, r"trips\[0\] leads from 'a' to itself"),
        ({"graph": FORK | {"zones": 2 * FORK["zones"]}}, "zone 'a' is listed 2 times"),
        ({"graph": FORK | {"zones": [{"id": "a", "capacity": 0}]}}, "graph.zones.0.capacity"),
        ({"graph": FORK | {"links": [["a", "wide"]]}}, "goal 'z' .* cannot be reached from 'a'"),
        ({"graph": FORK | {"trips": [["z", "a"]], "directed": True}}, "cannot be reached"),
        ({"graph": HUB}, "zone '0' has too many neighbours; the maximum is 8"),
        ({"graph": "map.json"}, "graph: "),
        ({"graph": FORK, "network": "grid"}, "not both"),
        ({"network": "zones"}, "'zones' has no streets"),
        ({"simulator": "sumo"}, "requires a `network`"),
        ({"emissions": True}, "emissions: "),
        ({"decision_s": 1e-30}, "decision_s: "),
    ],
)
def test_invalid_map_error_names_the_cause(open_env, params, cause):
    with pytest.raises(InvalidInputError, match=cause):
        open_env("zones", **params)


def test_action_is_fixed_until_the_zone_is_crossed(open_env):
    env = open_env("zones", graph=FORK)
    env.reset(0)
    env.step(build_actions((1, 1), (0, 1)))
    for _ in range(3):
        step = env.step(build_actions((0, 0), (1, 0)))
        assert step.applied_action.tolist() == [[1, 1], [0, 1]]
        assert np.argwhere(step.action_mask).tolist() == [[0, 1], [1, 0]]
        assert env.get_scene().zone_loads == {"a": 2}
    env.step(build_actions((0, 0), (1, 0)))
    assert [vehicle.lane for vehicle in env.get_scene().vehicles] == ["wide", "narrow"]


def test_masked_choice_falls_back_to_the_shortest_path(open_env):
    env = open_env("zones", graph=FORK)
    env.reset(0)
    assert env.step(build_actions((7, 0), (1, 0))).applied_action[:, 0].tolist() == [0, 1]


def test_scene_shows_an_overflow_and_an_arrived_agent(open_env):
    env = open_env("zones", graph=FORK)
    env.reset(0)
    assert env.step(build_actions((0, 0), (0, 0))).reward.tolist() == [-51, -51]
    assert env.get_scene().zone_loads == {"narrow": 2}
    assert [zone.capacity for zone in env.get_map().zones] == [None, 1, None, None]

    step = env.step(build_actions((7, 0), (7, 1)))
    assert (step.reward.tolist(), step.done.tolist()) == ([99, -1], [True, False])
    assert step.active.tolist() == [False, True]
    assert not step.observation[0].any()
    assert [vehicle.kind for vehicle in env.get_scene().vehicles] == ["arrived", "av"]


def test_return_metric_is_the_sum_of_the_rewards(pool, catalog):
    params = ZonesParams.parse({"size": 4, "agents": 8, "horizon_s": 60})
    (result,) = run_rollouts(pool, [Rollout(zones, params, 0, catalog.get_policy("random"))])
    assert 0 < result.metrics["stranded"] < 8
    assert result.metrics["return"] == result.total_reward


def test_shipped_policy_avoids_congestion_on_an_unseen_size(pool, catalog):
    params = ZonesParams.parse({"size": 12, "agents": 30})

    def sum_metrics(policy):
        rollouts = [Rollout(zones, params, seed, catalog.get_policy(policy)) for seed in range(6)]
        episodes = [result.metrics for result in run_rollouts(pool, rollouts)]
        return {name: sum(metrics[name] for metrics in episodes) for name in episodes[0]}

    pretrained, baseline = sum_metrics("pretrained-zones"), sum_metrics("shortest-path")
    assert pretrained["stranded"] == 0
    assert pretrained["congestion"] < 0.3 * baseline["congestion"]
