"""The `highway` scenario: an AV crosses four lanes among drivers with hidden parameters."""

from gyoji.core.scenario import Scenario
from gyoji.core.task import Task, Workspace
from gyoji_scenarios.highway.policies import PLANNERS
from gyoji_scenarios.highway.road import HighwayParams


def _build_task(_: Scenario, params: HighwayParams, workspace: Workspace) -> Task:
    from gyoji_scenarios.highway.task import HighwayTask  # Imports numba.

    return HighwayTask(params, workspace)


highway = Scenario(
    id="highway",
    description="An AV must cross four lanes within 1,000 m, among drivers with hidden parameters.",
    family="highway",
    params=HighwayParams,
    task=_build_task,
    objective={"success": 1.0, "safe": 1.0, "collisions": -10.0},
    baselines=PLANNERS,
)
