import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from gyoji.sumo.state import TrafficState
from gyoji.traffic.terms import get_registry
from gyoji.traffic.vehicles import SlotAllocator
from gyoji_scenarios.vehicles.closed_road import ClosedRoadAgents, sample_speed_noise
from gyoji_scenarios.vehicles.demand import Flow, IdmParams
from gyoji_scenarios.vehicles.open_road import OpenRoadAgents

ROADS = ["ring", "ring-multilane", "figure-eight", "ems", "merge", "bottleneck", "grid-av"]


@pytest.mark.parametrize(("length_m", "speed"), [(220, 3.00), (250, 4.36), (270, 5.27)])
def test_uniform_flow_has_the_published_speed(length_m, speed):
    assert IdmParams().compute_equilibrium_speed(length_m / 22) == pytest.approx(speed, abs=0.005)


def test_one_second_of_speed_noise_equals_ten_steps_of_acceleration_noise():
    rng = np.random.default_rng(0)
    noise = list(itertools.islice(sample_speed_noise(rng, 22), 500))
    summed = (0.1 * rng.normal(0, 0.2, (10, 10_000))).sum(axis=0)
    assert np.std(noise) == pytest.approx(summed.std(), rel=0.03)


@pytest.mark.parametrize("share", [0, 0.1, 1 / 3, 1])
def test_a_flow_has_its_share_of_avs(share):
    flow = Flow(edges=(), length_m=100, inflow_vph=1, av_share=share)
    assert sum(flow.is_av(n, 0.37) for n in range(300)) == round(300 * share)


def test_a_slot_is_idle_for_a_step_between_two_occupants():
    allocator = SlotAllocator(1)
    allocator.pending_ids += ["first", "never assigned", "second"]
    history = []
    for present_ids in ({"first", "never assigned", "second"}, {"second"}, {"second"}):
        allocator.update_slots(present_ids)
        history.append((dict(allocator.slots), allocator.active[0], allocator.done[0]))
    assert history == [({"first": 0}, True, False), ({}, False, True), ({"second": 0}, True, False)]


def test_reward_terms_are_rates_with_negative_penalties():
    speeds = {"slow": 1, "fast": 3}
    vehicle = SimpleNamespace(getIDList=speeds.keys, getSpeed=speeds.get)
    state = TrafficState(SimpleNamespace(vehicle=vehicle), step_s=2)
    agents = SimpleNamespace(accelerations=-0.5, leader_features=[(3, 0, -1)], exit_count=3)
    terms = get_registry("reward", ClosedRoadAgents) | get_registry("reward", OpenRoadAgents)
    names = ("speed", "speed_spread", "effort", "tailgating", "outflow")
    actual = [terms[name].definition(state, agents) for name in names]
    assert actual == pytest.approx([2, -1, -0.5, -1, 1.5])


@pytest.mark.parametrize("road", ROADS)
def test_every_reward_term_of_a_road_is_nonzero(open_env, catalog, road):
    terms = catalog.get_scenario(road).params.REWARD_TERMS
    env = open_env(road, reward=dict.fromkeys(terms, 1.0), horizon_s=40)
    env.reset(0)
    space = env.layout.action_space
    step = env.step(np.ones((len(env.layout.agents), *space.shape)), 40)
    zero_terms = {name for name, row in zip(terms, step.reward_terms, strict=True) if not row.any()}
    assert zero_terms <= {"collisions", "tailgating"}


@pytest.mark.parametrize(
    ("road", "params"),
    [
        *((road, {}) for road in ROADS),
        ("ring", {"decision_s": 0.1, "horizon_s": 60}),
        ("ring", {"decision_s": 30, "length_m": 1000}),
        ("ring-multilane", {"length_m": 900}),
        ("grid-av", {"av_share": 1, "cols": 2, "decision_s": 5}),
        ("bottleneck", {"av_share": 1, "decision_s": 0.5, "horizon_s": 60}),
    ],
)
def test_no_actions_cause_a_collision(open_env, road, params):
    env = open_env(road, **({"horizon_s": 150} | params))
    space, agents = env.layout.action_space, len(env.layout.agents)
    rng, step = np.random.default_rng(0), env.reset(0)
    while not step.ended:
        # The maximum acceleration in 70% of the decisions, and otherwise the minimum.
        action = space.sample(rng, agents)
        limit = -getattr(space, "values", space).low
        action[:, -1] = np.where(rng.random(agents) < 0.7, limit, -limit)
        step = env.step(action, int(rng.integers(1, 8)))
    assert step.metrics["collisions"] == 0
