"""The grid without signals, where AVs can make gaps for the crossing traffic."""

from itertools import pairwise
from pathlib import Path
from typing import Literal

from pydantic import Field

from gyoji.core.scenario import Recipe, Scenario
from gyoji.core.task import Workspace
from gyoji.sumo.build import element, netconvert
from gyoji.traffic.task import TrafficTask
from gyoji_scenarios.vehicles.demand import SUMO_DEFAULT_IDM, Flow
from gyoji_scenarios.vehicles.open_road import (
    Inflow,
    OpenNetwork,
    OpenRoadAgents,
    OpenRoadParams,
    create_open_road_task,
)
from gyoji_scenarios.vehicles.road import OBSERVATION_RANGE
from gyoji_scenarios.vehicles.rules import AlternatePlatoons, create_rule_card

_BLOCK_M = 100
_SPEED_LIMIT = 13

type _Street = list[tuple[int, int]]
"""The column and row of each node on a street."""


class GridAvParams(OpenRoadParams):
    """The parameters of `grid-av`.

    Traffic does not turn: it drives east along the rows and north along the columns.
    """

    rows: int = Field(2, ge=1, le=10, description="The number of eastbound streets.")
    cols: int = Field(1, ge=1, le=10, description="The number of northbound streets.")
    row_inflow_vph: Inflow = 800.0
    col_inflow_vph: Inflow = 800.0
    priority: Literal["rows", "cols"] = Field(
        "rows", description="The streets that have right of way."
    )


def create_task(
    _: Scenario, params: GridAvParams, workspace: Workspace
) -> TrafficTask[OpenRoadAgents]:
    """Return the task for `params`, built in `workspace`. All vehicles obey right of way."""
    rows, cols = range(1, params.rows + 1), range(1, params.cols + 1)
    streets = {f"row{y}": [(x, y) for x in range(params.cols + 2)] for y in rows}
    streets |= {f"col{x}": [(x, y) for y in range(params.rows + 2)] for x in cols}
    edges = {name: [f"{name}.{n}" for n in range(len(streets[name]) - 1)] for name in streets}
    flows = [
        Flow(
            edges=route,
            length_m=len(route) * _BLOCK_M,
            inflow_vph=params.row_inflow_vph if "row" in name else params.col_inflow_vph,
            av_share=params.av_share,
            is_poisson=True,
        )
        for name, route in edges.items()
    ]
    network = OpenNetwork(
        path=_build_network(workspace.folder, streets, params.priority),
        drivers=SUMO_DEFAULT_IDM,
        flows=flows,
        conflicts=[(f"row{y}.{x - 1}_0", f"col{x}.{y - 1}_0") for y in rows for x in cols],
        hold_m=15,
        corridors={name: [f"{edge}_0" for edge in edges[name]] for name in ("row1", "col1")},
    )
    return create_open_road_task(params, workspace, network)


def _build_network(directory: Path, streets: dict[str, _Street], priority: str) -> Path:
    nodes = [
        element("node", id=f"{x}/{y}", x=x * _BLOCK_M, y=y * _BLOCK_M, type="priority")
        for x, y in sorted({node for street in streets.values() for node in street})
    ]
    edges = [
        element(
            "edge",
            id=f"{name}.{n}",
            from_=f"{x0}/{y0}",
            to=f"{x1}/{y1}",
            speed=_SPEED_LIMIT,
            priority=1 + (name[:3] == priority[:3]),
            spreadType="center",
        )
        for name, street in streets.items()
        for n, ((x0, y0), (x1, y1)) in enumerate(pairwise(street))
    ]
    connections = [
        element("connection", from_=f"{name}.{n}", to=f"{name}.{n + 1}")
        for name, street in streets.items()
        for n in range(len(street) - 2)
    ]
    return netconvert(directory, nodes, edges, connections)


_RULE = AlternatePlatoons(
    card=create_rule_card(
        "make-gaps", "Stops the priority street so that waiting vehicles can cross.", "grid-av"
    ),
    hold_m=10,
    release_lag_m=20,
    min_foe_count=3,
)
_TRAINING_HORIZON_S = 300

_RECIPES = (
    Recipe(
        algo="cmaes",
        decisions=15 * 10 * 3 * _TRAINING_HORIZON_S,
        params={"horizon_s": _TRAINING_HORIZON_S},
        hyper={
            "inputs": (
                "holding_acceleration",
                "gives_way",
                "cars_behind",
                "rival_cars",
                "rival_head_m",
                "rival_head_speed",
                "rival_tail_lag_m",
            ),
            "input_centre": 0,
            "input_scale": (2, 0.5, 4, 5, 15, 4, 30),
            "input_limit": 3,
            "output_scale": 2,
            "bias": 2,
            "sigma": 0.6,
            "population": 10,
            "episodes": 3,
            "validations": 4,
        },
    ),
)

grid_av = Scenario(
    id="grid-av",
    description="Streets cross without signals. The AVs on them share one policy.",
    family="grid-av",
    observation_range=OBSERVATION_RANGE,
    params=GridAvParams,
    task=create_task,
    objective={"outflow_vph": 1.0, "mean_speed": 50.0, "collisions": -1000.0},
    baselines=(_RULE,),
    recipes=_RECIPES,
    shipped={"pretrained-grid-av": Path(__file__).parent / "pretrained"},
)
