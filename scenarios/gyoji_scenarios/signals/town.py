"""Randomly generated towns, which are the only training data of `pretrained-signals`.

A town is a distorted lattice with gaps, short edges and junctions of several kinds. Its demand is
scaled to a sampled share of the busiest junction's capacity.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise, permutations, product
from pathlib import Path
from random import Random
from typing import NamedTuple
from xml.etree.ElementTree import Element, parse

from pydantic import Field

from gyoji.core.scenario import Recipe, Scenario
from gyoji.core.task import Workspace
from gyoji.sumo.build import element, netconvert, write
from gyoji.sumo.engine import Setup
from gyoji.traffic.signal_task import SignalParams, SignalTask
from gyoji_scenarios.signals.family import GRAPH_REWARD, signal_scenario

type Node = tuple[int, int]
"""A row and a column of the lattice."""
type Route = tuple[Node, ...]

_DURATION_S = 600.0
_TRAINING_TOWN_COUNT = 500
_LOAD_DISTRIBUTION = (0.25, 1.15, 0.4)
"""The minimum, the maximum and the mode of a triangular distribution."""
_PEDESTRIAN_TOWN_SHARE = 0.12
_ROUTES_PER_ENTRY = 30
_SPEED_LIMITS = (8.33, 11.11, 13.89, 13.89, 13.89, 16.67, 19.44)
_CAPACITY_VPH = {"opposites": 2100, "incoming": 1300, "both": 2100, "priority": 1100}
"""The approximate capacity of a junction, as the sum of its arms' flows per lane, by control type.

The types are green for opposite arms together, for one arm at a time, both, and no signal.
"""


class TownParams(SignalParams):
    """The parameters of `town`. One seed determines the streets, programs and demand pattern."""

    town: int = Field(
        0,
        ge=0,
        lt=2**31,
        description="The seed of the generated town. Seeds 0 to 499 are the training set.",
    )


class _Street(NamedTuple):
    """The properties that the edges of one row or column share."""

    lane_count: int
    speed_limit: float
    demand_weight: float


class _TownGenerator:
    """Samples the street layout from `rng`, and later the network and the demand.

    A town has one to nine junctions, at least one of them with a signal. Traffic enters and leaves
    at the nodes with one arm. The order of the calls to `rng` defines the towns.
    """

    def __init__(self, rng: Random) -> None:
        self._rng = rng
        rows, cols = rng.choice(((1, 1), (1, 2), (1, 3), (1, 5), (2, 2), (2, 2), (2, 3), (3, 3)))
        junctions = list(product(range(1, rows + 1), range(1, cols + 1)))
        row_streets = [self._sample_street() for _ in range(rows + 1)]
        col_streets = [self._sample_street() for _ in range(cols + 1)]
        arms: dict[Node, dict[Node, _Street]] = {}
        for (row, col), (down, right) in product(junctions, ((0, 1), (1, 0), (0, -1), (-1, 0))):
            street = row_streets[row] if right else col_streets[col]
            node, other = (row, col), (row + down, col + right)
            arms.setdefault(node, {})[other] = arms.setdefault(other, {})[node] = street
        for node in junctions:
            other = rng.choice(list(arms[node]))
            if rng.random() < 0.35 and len(arms[node]) == 4 and len(arms[other]) != 3:
                del arms[node][other], arms[other][node]
        self._arms = arms
        xs, ys = self._sample_coordinates(cols), self._sample_coordinates(rows)
        self._controls = {n: rng.choices([*_CAPACITY_VPH], (6, 1, 2.5, 1))[0] for n in junctions}
        self._controls[junctions[0]] = rng.choices([*_CAPACITY_VPH], (6, 1, 2.5, 0))[0]
        self._positions = {
            (row, col): (xs[col] + rng.uniform(-6, 6), ys[row] + rng.uniform(-6, 6))
            for (row, col), streets in arms.items()
            if streets
        }
        # The junctions at which the leftmost of several lanes is for left turns only.
        self._left_turn_junctions = [node for node in junctions if rng.random() < 0.55]

    def build_network(self, output_directory: Path, *, has_crossings: bool) -> Path:
        """Write the network to `output_directory`, with sidewalks if `has_crossings`.

        netconvert generates the programs. A junction of the type `both` gets additional phases.
        """
        edges = [
            element(
                "edge",
                id=_format_id(start, end),
                from_=_format_id(start),
                to=_format_id(end),
                numLanes=street.lane_count,
                speed=street.speed_limit,
                priority=street.lane_count,
            )
            for start, streets in self._arms.items()
            for end, street in streets.items()
        ]
        options = {
            "tls.yellow.time": (yellow_s := self._rng.choice((3, 3, 4, 5))),
            "tls.allred.time": self._rng.choice((0, 0, 0, 2)),
            "sidewalks.guess": has_crossings,
            "sidewalks.guess.max-speed": 20,
            "crossings.guess": has_crossings,
        }
        nodes = map(self._build_node, self._positions)
        path = netconvert(output_directory, nodes, edges, self._generate_connections(), options)
        network = parse(path).getroot()
        extended_ids = {_format_id(node) for node, kind in self._controls.items() if kind == "both"}
        for program in network.iter("tlLogic"):
            if program.get("id") in extended_ids:
                program.extend(list(_generate_arm_phases(network, program, yellow_s)))
        return write(path, network)

    def generate_vehicle_flows(self, load: float, duration_s: float) -> Iterator[Element]:
        """Yield the vehicle type, the routes and the vehicle flows.

        Args:
            load: The ratio of demand to capacity at the busiest junction.
            duration_s: The duration of the demand. The flow rates change after half of it.
        """
        rng = self._rng
        length_m, min_gap_m = round(rng.uniform(4.2, 5), 1), rng.choice((1.5, 2.5))
        yield element("vType", id="car", length=length_m, minGap=min_gap_m, speedDev=0.1)
        routes = self._sample_routes()
        for index, route in enumerate(routes):
            yield element(
                "route", id=index, edges=" ".join(_format_id(*e) for e in pairwise(route))
            )
        depart_speed = rng.choice(("max", "0"))
        for half in range(2):
            factors = {node: rng.lognormvariate(0, 0.35) for node in self._positions}
            weights = {route: weight * factors[route[0]] for route, weight in routes.items()}
            vph_per_weight = load / self._compute_max_load(weights)
            for index, weight in enumerate(weights.values()):
                yield element(
                    "flow",
                    id=f"{index}/{half}",
                    type="car",
                    route=index,
                    begin=half * duration_s / 2,
                    end=(half + 1) * duration_s / 2,
                    period=f"exp({weight * vph_per_weight / 3600:.6f})",
                    departLane="best",
                    departSpeed=depart_speed,
                )

    def generate_pedestrian_flows(self, duration_s: float) -> Iterator[Element]:
        """Yield two pedestrian flows per junction, each between two arms, lasting `duration_s`."""
        for node in self._controls:
            arm_pairs = self._rng.sample(list(permutations(self._arms[node], 2)), 2)
            for index, arms in enumerate(arm_pairs):
                source, target = (_format_id(arm, node) for arm in arms)
                walk = element("walk", from_=source, to=target, arrivalPos=-20)
                period = f"exp({self._rng.uniform(20, 120) / 3600:.5f})"
                times = {"begin": 0, "end": duration_s, "period": period}
                flow_id = f"{_format_id(node)}/{index}"
                yield element("personFlow", walk, id=flow_id, departPos=-20, **times)

    def _sample_street(self) -> _Street:
        rng = self._rng
        count = rng.choices((1, 2, 3), (4, 4, 2))[0]
        return _Street(count, rng.choice(_SPEED_LIMITS), count * rng.lognormvariate(0, 0.6))

    def _sample_coordinates(self, junction_count: int) -> list[float]:
        """Return the positions in m of `junction_count` junctions and both ends along one axis.

        A quarter of the blocks are so short that they hold only a few vehicles.
        """
        blocks_m = [
            self._rng.uniform(50, 90) if self._rng.random() < 0.25 else self._rng.uniform(100, 320)
            for _ in range(junction_count + 1)
        ]
        return list(accumulate(blocks_m, initial=0.0))

    def _build_node(self, node: Node) -> Element:
        (x, y), control = self._positions[node], self._controls.get(node, "priority")
        if control == "priority":
            return element("node", id=_format_id(node), x=x, y=y, type="priority")
        layout = "incoming" if control == "incoming" else "opposites"
        return element("node", id=_format_id(node), x=x, y=y, type="traffic_light", tlLayout=layout)

    def _generate_connections(self) -> Iterator[Element]:
        """Yield the lane connections of the four-arm junctions that have left-turn lanes.

        The other junctions use netconvert's default connections.
        """
        for node in self._left_turn_junctions:
            arms = self._arms[node]
            for before, after in permutations(arms, 2) if len(arms) == 4 else ():
                incoming, outgoing = arms[before].lane_count, arms[after].lane_count
                lane_pairs = {
                    -1: [(0, 0)],
                    0: [(lane, lane) for lane in range(max(1, incoming - 1))],
                    1: [(incoming - 1, outgoing - 1)],
                }[_get_turn_direction(before, node, after)]
                edges = {"from_": _format_id(before, node), "to": _format_id(node, after)}
                for from_lane, to_lane in lane_pairs:
                    yield element("connection", **edges, fromLane=from_lane, toLane=to_lane)

    def _sample_routes(self) -> dict[Route, float]:
        """Return weighted random walks from each entry. Every turn has its own probability."""
        turn_weights = {
            (before, node, after): arms[after].demand_weight
            * (0.22 if _get_turn_direction(before, node, after) else 1)
            * self._rng.lognormvariate(0, 0.7)
            for node, arms in self._arms.items()
            for before, after in permutations(arms, 2)
        }
        routes: dict[Route, float] = defaultdict(float)
        for entry, arms in self._arms.items():
            for first, street in arms.items() if len(arms) == 1 else ():
                for _ in range(_ROUTES_PER_ENTRY):
                    route: Route = (entry, first)
                    while candidates := [n for n in self._arms[route[-1]] if n not in route]:
                        weights = [turn_weights[route[-2], route[-1], n] for n in candidates]
                        route += tuple(self._rng.choices(candidates, weights))
                    routes[route] += street.demand_weight
        return routes

    def _compute_max_load(self, flows_vph: Mapping[Route, float]) -> float:
        loads: dict[Node, float] = defaultdict(float)
        for route, flow_vph in flows_vph.items():
            for before, node in pairwise(route[:-1]):
                lane_count = self._arms[node][before].lane_count
                loads[node] += flow_vph / (_CAPACITY_VPH[self._controls[node]] * lane_count)
        return max(loads.values())


def _generate_arm_phases(network: Element, program: Element, yellow_s: int) -> Iterator[Element]:
    """Yield a green and a yellow phase for each incoming edge that `program` controls."""
    links_by_edge = defaultdict(set)
    for link in network.iter("connection"):
        if link.get("tl") == program.get("id") and not link.attrib["from"].startswith(":"):
            links_by_edge[link.attrib["from"]].add(int(link.attrib["linkIndex"]))
    link_indices = range(len(program[0].attrib["state"]))
    for served in links_by_edge.values():
        for link_state, duration_s in ("G", 8), ("y", yellow_s):
            state = "".join(link_state if index in served else "r" for index in link_indices)
            yield element("phase", duration=duration_s, state=state)


def _format_id(*nodes: Node) -> str:
    """Return the id of one node, or of the edge between two `nodes`."""
    return "-".join(f"r{row}c{col}" for row, col in nodes)


def _get_turn_direction(a: Node, b: Node, c: Node) -> int:
    """Return 1 if the route `a`, `b`, `c` turns left, 0 if it is straight, and -1 otherwise."""
    return (b[1] - a[1]) * (c[0] - b[0]) - (b[0] - a[0]) * (c[1] - b[1])


def _build_task(scenario: Scenario, params: TownParams, workspace: Workspace) -> SignalTask:
    rng, duration_s = Random(params.town), params.horizon_s or _DURATION_S
    generator, has_crossings = _TownGenerator(rng), rng.random() < _PEDESTRIAN_TOWN_SHARE
    network = generator.build_network(workspace.folder, has_crossings=has_crossings)
    demand = {
        "vehicles": generator.generate_vehicle_flows(
            rng.triangular(*_LOAD_DISTRIBUTION), duration_s
        ),
        "pedestrians": generator.generate_pedestrian_flows(duration_s) if has_crossings else (),
    }
    routes = tuple(
        write(workspace.folder / f"{kind}.rou.xml", element("routes", *flows))
        for kind, flows in demand.items()
    )
    return SignalTask(params, workspace, Setup(network=network, routes=routes), _DURATION_S)


# Five towns in ten keep the default timing. The others have timings that users commonly set.
_MINIMAL: Mapping[str, object] = {"yellow_s": 3, "all_red_s": 0, "max_red_s": None}
_SLOW, _CYCLIC = {**_MINIMAL, "decision_s": 10}, {"phase_order": "cyclic"}
_TIMINGS: list[Mapping[str, object]] = [
    {},
    _MINIMAL,
    {},
    _SLOW,
    {},
    _MINIMAL,
    {},
    _SLOW,
    {},
    _CYCLIC,
]
_PRETRAINING = Recipe(
    algo="graph-lookahead",
    decisions=120_000,
    params=GRAPH_REWARD,
    variants=tuple({"town": n, **_TIMINGS[n % len(_TIMINGS)]} for n in range(_TRAINING_TOWN_COUNT)),
    hyper={"teacher": "greedy", "episodes": 10, "validations": 4, "validation_episodes": 40},
)

_town = signal_scenario("town", "A generated town with irregular streets.", _build_task, TownParams)
town = replace(
    _town,
    recipes=(_PRETRAINING, *(r for r in _town.recipes if r.algo != _PRETRAINING.algo)),
    shipped={"pretrained-signals": Path(__file__).parent / "pretrained"},
)
