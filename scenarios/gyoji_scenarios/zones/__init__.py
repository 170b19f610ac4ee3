"""The `zones` scenario: agents choose their next zone and their pace, under capacity limits."""

from pathlib import Path

from gyoji.core.scenario import Recipe, Scenario
from gyoji.core.task import Task, Workspace
from gyoji_scenarios.zones.baselines import BASELINES
from gyoji_scenarios.zones.params import ZonesParams

_TRAINING_MAPS = (
    {"size": 4, "agents": 2},
    {"size": 4, "agents": 6},
    {"size": 8, "agents": 6},
    {"size": 8, "agents": 20},
    {"size": 10, "agents": 10},
    {"size": 10, "agents": 30},
    {"size": 6, "storeys": 2, "agents": 12},
)


def _build_recipe(algo: str, congestion_weight: float, **hyper: float) -> Recipe:
    return Recipe(
        algo=algo,
        decisions=500_000,
        params={"reward": {"time": 1.0, "arrival": 100.0, "congestion": congestion_weight}},
        variants=_TRAINING_MAPS,
        hyper={"validations": 4, "validation_episodes": 42, "scoring_episodes": 30, **hyper},
    )


def _build_task(_: Scenario, params: ZonesParams, workspace: Workspace) -> Task:
    from gyoji_scenarios.zones.task import build_task  # Imports scipy and sumolib.

    return build_task(params, workspace)


zones = Scenario(
    id="zones",
    description="Route a fleet across a map of zones, minimizing travel time and congestion.",
    family="zones",
    params=ZonesParams,
    task=_build_task,
    objective={"return": 1.0},
    baselines=BASELINES,
    shipped={"pretrained-zones": Path(__file__).parent / "pretrained"},
    recipes=(
        # Learners on per-agent returns double the congestion weight, because an agent that exceeds
        # a zone's capacity also penalizes the others in it.
        _build_recipe("dcrl", 100.0, learning_rate=0.007),
        _build_recipe("team-gradient", 50.0, learning_rate=0.01, episodes=7, gamma=0.9),
        _build_recipe("hybrid-q", 100.0, exploration=0.05),
    ),
)
