"""The ring road, where one AV can dissolve a stop-and-go wave."""

from dataclasses import replace
from pathlib import Path

from numpy.random import Generator
from pydantic import Field

from gyoji.core.scenario import Recipe, Scenario
from gyoji.core.task import Workspace
from gyoji.traffic.task import TrafficTask
from gyoji_scenarios.ring.baselines import FollowerStopper, PiSaturation
from gyoji_scenarios.vehicles.closed_road import (
    SAFETY_OBJECTIVE,
    ClosedNetwork,
    ClosedRoad,
    ClosedRoadAgents,
    ClosedRoadParams,
    create_closed_road_task,
    create_jammed_ring,
)
from gyoji_scenarios.vehicles.road import OBSERVATION_RANGE

VEHICLE_COUNT = 22
LENGTH_RANGE_M = (220.0, 270.0)


class RingParams(ClosedRoadParams):
    """The parameters of `ring`, a circular road with 21 human-driven cars and one AV."""

    length_m: float | None = Field(
        None, ge=170, le=2000, description="The circumference; null samples it from 220 to 270 m."
    )


def create_task(
    _: Scenario, params: RingParams, workspace: Workspace
) -> TrafficTask[ClosedRoadAgents]:
    """Return the task for `params`, with its files in `workspace`.

    An episode begins as a standing queue, because from even spacing the waves would take up to ten
    minutes to develop.
    """

    def sample_network(rng: Generator) -> ClosedNetwork:
        length_m = params.length_m or round(rng.uniform(*LENGTH_RANGE_M), 1)
        return create_jammed_ring(length_m, [(VEHICLE_COUNT, 5.0)])

    road = ClosedRoad(workspace.folder, params.horizon_s, sample_network)
    agents = ClosedRoadAgents(road, params.decision_s)
    return create_closed_road_task(params, workspace, agents, ["leader"])


_CMAES = Recipe(
    algo="cmaes",
    decisions=16 * 8 * 2 * 300,
    variants=tuple({"length_m": length_m} for length_m in LENGTH_RANGE_M),
    hyper={
        "input_centre": (3.5, 0.0, 0.0),
        # Inputs are clipped at ten times their scale, which limits the response to a large gap.
        "input_scale": (1.5, 0.3, 1.0),
        "output_scale": 0.003,
        "sigma": 1.0,
        "population": 8,
        "validations": 4,
        "validation_episodes": 8,
    },
)

# An action's effect on the mean speed is small and delayed, so gradient methods get few decisions
# and small actions. Normalizing the gap by its deviation in a jam would lose too much resolution.
_ACTOR_CRITIC = {
    "hidden": (32, 32),
    "input_centre": (4.0, 0.0, 2.0),
    "input_scale": (1.5, 0.5, 3.0),
    "input_limit": 5,
    "action_scale": 0.03,
    "gamma": 0.96,
    "gae_lambda": 0.9,
    "episodes": 8,
    "batch_size": 480,
    "learning_rate": 3e-3,
    "validation_episodes": 6,
}
_PPO = Recipe(
    algo="ppo",
    decisions=40 * 480,
    params={"decision_s": 5, "reward": {"uniform_flow_share": 1.0, "tailgating": 0.07}},
    variants=tuple({"length_m": length_m} for length_m in (*LENGTH_RANGE_M, None)),
    hyper={**_ACTOR_CRITIC, "anneal": True},
)
# Given its speed at full weight, TRPO converges to one speed, which is too slow for a long ring.
_TRPO = replace(
    _PPO,
    algo="trpo",
    decisions=48 * 720,
    hyper={**_ACTOR_CRITIC, "input_scale": (15, 0.5, 3.0), "episodes": 12, "target_kl": 0.02},
)


ring = Scenario(
    id="ring",
    description="22 cars on a ring road. One AV tries to dissolve their stop-and-go wave.",
    family="ring",
    observation_range=OBSERVATION_RANGE,
    params=RingParams,
    task=create_task,
    objective={"uniform_flow_share": 1.0, **SAFETY_OBJECTIVE},
    baselines=(FollowerStopper(), PiSaturation()),
    shipped={"pretrained-ring": Path(__file__).parent / "pretrained"},
    featured=True,
    recipes=(_CMAES, _PPO, _TRPO),
)
