"""The objective, baselines and recipes that all signal scenarios share."""

from collections.abc import Callable
from pathlib import Path

from gyoji.core.scenario import Recipe, Scenario
from gyoji.core.spaces import ValueRange
from gyoji.core.task import Workspace
from gyoji.traffic.signal_observations import MAX_FEATURE_VALUE
from gyoji.traffic.signal_task import SignalParams, SignalTask
from gyoji_scenarios.signals.baselines import Actuated, Greedy, MaxPressure, Webster

_BASELINES = (Actuated(), Webster(), MaxPressure(), Greedy())
_AGENT_INDEX = ValueRange(-1, is_integer=True, is_agent_index=True)
_STRUCTURE_RANGES = {
    "phase_movements": ValueRange(0, 1),
    "phase_count": ValueRange(1, is_integer=True),
    "phase_change_s": ValueRange(0),
    "cyclic": ValueRange(0, 1, is_integer=True),
    "movement_lanes": ValueRange(0, is_integer=True),
    "movement_kind": ValueRange(0, 4, is_integer=True),
    "movement_downstream": _AGENT_INDEX,
    "neighbours": _AGENT_INDEX,
}
# Throughput is equivalent to a shorter queue, but the reward is immediate, and congestion does not
# dominate it. PPO learns several times faster from it than from `queue` or `delay`.
_THROUGHPUT = {"reward": "throughput"}
_HYPER = {"gamma": 0.9, "input_limit": 4, "learning_rate": 1e-3, "anneal": True, "episodes": 2}
_PPO_HYPER = {
    **_HYPER,
    "gae_lambda": 0.7,
    "n_epochs": 8,
    "clip_range": 0.3,
    "validation_episodes": 2,
}
GRAPH_REWARD = {"reward": {"delay": 1.0, "wait": 0.01}}
"""Under `delay` alone, a single vehicle that has waited for minutes would carry no weight."""
_RECIPES = (
    Recipe(algo="ppo", decisions=28_800, params=_THROUGHPUT, hyper=_PPO_HYPER),
    *(
        Recipe(algo=algo, decisions=28_800, params=_THROUGHPUT, hyper=_HYPER)
        for algo in ("dqn", "iql", "maddpg")
    ),
    Recipe(algo="graph-lookahead", decisions=14_400, params=GRAPH_REWARD, hyper={"validations": 3}),
    Recipe(algo="timing-plan", decisions=216_000),
)


def signal_scenario[P: SignalParams](
    scenario_id: str,
    description: str,
    task: Callable[[Scenario, P, Workspace], SignalTask],
    params: type[SignalParams] = SignalParams,
    files: Path | None = None,
) -> Scenario:
    """Return a scenario of the family `signals`.

    Args:
        scenario_id: The scenario's id.
        description: One sentence for listings.
        task: Builds the task from the scenario, its parameters and a workspace.
        params: The class of the parameters.
        files: The directory of an uploaded scenario.
    """
    return Scenario(
        id=scenario_id,
        description=description,
        family="signals",
        version=2,
        params=params,
        task=task,
        # Under saturation, starving a road lowers the mean delay. `max_wait_s` penalizes that.
        objective={"delay_s": -1.0, "max_wait_s": -0.01},
        baselines=_BASELINES,
        recipes=_RECIPES,
        observation_range=(0, MAX_FEATURE_VALUE),
        structure_ranges=_STRUCTURE_RANGES,
        files=files,
    )
