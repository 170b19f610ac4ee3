"""A generated grid of signals, with traffic that enters at its boundary and turns at random."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise, product
from pathlib import Path
from random import Random
from xml.etree.ElementTree import Element

from pydantic import Field

from gyoji.core.scenario import Scenario
from gyoji.core.task import Workspace
from gyoji.sumo.build import element, netconvert, write
from gyoji.sumo.engine import Setup
from gyoji.traffic.signal_task import SignalParams, SignalTask
from gyoji_scenarios.signals.family import signal_scenario

type Node = tuple[int, int]
"""A row and a column. Roads start and end at the nodes just outside the grid."""

_DURATION_S = 900.0
_SPEED_LIMIT = 13.89
_HEADINGS = ((0, 1), (1, 0), (0, -1), (-1, 0))
_ROUTES_PER_ENTRY = 200
"""The routes that are sampled for each entry. SUMO selects among them with the episode's seed."""


class GridParams(SignalParams):
    """The parameters of `grid`.

    Each road has one lane for through and right-turning traffic, and one for left turns.
    """

    rows: int = Field(3, ge=1, le=20, description="The number of east-west streets.")
    cols: int = Field(3, ge=1, le=20, description="The number of north-south streets.")
    block_m: float = Field(
        200.0, ge=50, le=2000, description="The distance between adjacent junctions, in m."
    )
    row_inflow_vph: float = Field(
        450.0,
        ge=0,
        le=3600,
        description="The inflow at each end of each row, in vehicles per hour.",
    )
    col_inflow_vph: float = Field(
        250.0,
        ge=0,
        le=3600,
        description="The inflow at each end of each column, in vehicles per hour.",
    )
    turn_share: float = Field(
        0.25,
        ge=0,
        le=0.9,
        description="The probability of turning at a junction; left and right are equally likely.",
    )


def _build_task(scenario: Scenario, params: GridParams, workspace: Workspace) -> SignalTask:
    routes = write(workspace.folder / "grid.rou.xml", element("routes", *_generate_demand(params)))
    setup = Setup(network=_build_network(params, workspace.folder), routes=(routes,))
    return SignalTask(params, workspace, setup, _DURATION_S)


def _build_network(params: GridParams, output_directory: Path) -> Path:
    junctions = list(product(range(params.rows), range(params.cols)))
    nodes = [
        element(
            "node",
            id=_format_id(node),
            x=node[1] * params.block_m,
            y=-node[0] * params.block_m,
            type="traffic_light" if _is_junction(params, node) else "dead_end",
        )
        for node in (*junctions, *(entry for entry, _ in _generate_entries(params)))
    ]
    node_pairs, connections = set(), []
    for node, heading in product(junctions, range(4)):
        previous = _get_neighbour(node, heading + 2)
        node_pairs |= {(previous, node), (node, previous)}
        for turn, lane in (1, 0), (0, 0), (-1, 1):
            source = _format_id(previous, node)
            target = _format_id(node, _get_neighbour(node, heading + turn))
            connections += [
                element("connection", from_=source, to=target, fromLane=lane, toLane=lane)
            ]
    lanes = {"numLanes": 2, "speed": _SPEED_LIMIT}
    edges = [
        element("edge", id=_format_id(a, b), from_=_format_id(a), to=_format_id(b), **lanes)
        for a, b in sorted(node_pairs)
    ]
    return netconvert(output_directory, nodes, edges, connections)


def _generate_demand(params: GridParams) -> Iterator[Element]:
    rng = Random(0)
    for entry, heading in _generate_entries(params):
        inflow_vph = params.col_inflow_vph if heading % 2 else params.row_inflow_vph
        if not inflow_vph:
            continue
        counts = Counter(
            _sample_route(params, entry, heading, rng) for _ in range(_ROUTES_PER_ENTRY)
        )
        name = _format_id(entry)
        routes = (
            element("route", id=f"{name}/{index}", edges=edges, probability=count)
            for index, (edges, count) in enumerate(counts.items())
        )
        yield element("routeDistribution", *routes, id=name)
        yield element(
            "flow",
            id=name,
            route=name,
            begin=0,
            end=params.horizon_s or _DURATION_S,
            period=f"exp({inflow_vph / 3600})",
            departLane="best",
            departSpeed="max",
        )


def _sample_route(params: GridParams, entry: Node, heading: int, rng: Random) -> str:
    """Return the edges of a random route from `entry` that never turns towards a visited node."""
    nodes = [entry, _get_neighbour(entry, heading)]
    while _is_junction(params, nodes[-1]):
        turn = rng.choice((-1, 1)) if rng.random() < params.turn_share else 0
        if _get_neighbour(nodes[-1], heading + turn) not in nodes:
            heading += turn
        nodes.append(_get_neighbour(nodes[-1], heading))
    return " ".join(_format_id(*pair) for pair in pairwise(nodes))


def _generate_entries(params: GridParams) -> Iterator[tuple[Node, int]]:
    """Yield each node at which traffic enters, with its index in `_HEADINGS`."""
    for row in range(params.rows):
        yield from (((row, -1), 0), ((row, params.cols), 2))
    for col in range(params.cols):
        yield from (((-1, col), 1), ((params.rows, col), 3))


def _get_neighbour(node: Node, heading: int) -> Node:
    row_step, col_step = _HEADINGS[heading % 4]
    return node[0] + row_step, node[1] + col_step


def _is_junction(params: GridParams, node: Node) -> bool:
    return 0 <= node[0] < params.rows and 0 <= node[1] < params.cols


def _format_id(*nodes: Node) -> str:
    """Return the id of one node, or of the edge between two `nodes`."""
    return "-".join(f"r{row + 1}c{col + 1}" for row, col in nodes)


grid = signal_scenario(
    "grid", "A grid of rows × cols signals, with turning traffic.", _build_task, GridParams
)
