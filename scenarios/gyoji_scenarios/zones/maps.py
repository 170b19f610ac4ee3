"""Zone graphs, built from a grid, JSON or a SUMO network, and the problem instances on them."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.random import Generator
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, dijkstra
from sumolib.net import readNet
from sumolib.net.lane import Lane

from gyoji.core.arrays import Array
from gyoji.core.errors import InvalidInputError
from gyoji.core.task import Workspace
from gyoji.sumo.engine import Setup
from gyoji_scenarios.zones.params import CHOICE_COUNT, MAX_ZONES, GraphSpec, ZonesParams

UNLIMITED = np.inf
VEHICLE_CLASS = "passenger"
ZONE_SPACING_M = 20.0
"""The rendered distance between the centers of adjacent zones."""
_JAM_SPACING_M = 7.5
_HEADWAY_S = 1.0


@dataclass(frozen=True, kw_only=True, eq=False)
class Graph:
    """A directed graph of zones. Each attribute's first axis has one entry per zone.

    Attributes:
        names: The zone ids.
        neighbors: The zone that each choice leads to, with shape (zones, CHOICE_COUNT). An unused
            choice leads to the zone itself.
        capacity: The number of agents above which a zone is congested, or `UNLIMITED`.
        crossing_steps: The steps to cross a zone at pace 0.
        paths: For rendering: a zone's center or a street's polyline in m, with shape (points, 2).
    """

    names: Sequence[str]
    neighbors: Array
    capacity: Array
    crossing_steps: Array
    paths: Sequence[Array]

    @cached_property
    def _reversed_links(self) -> csr_array:
        """The adjacency matrix, with shape (zones, zones), indexed by (end, start)."""
        zone_count = len(self.names)
        start, choice = np.nonzero(self.neighbors != np.arange(zone_count)[:, None])
        indices = self.neighbors[start, choice].astype(np.int32), start.astype(np.int32)
        return csr_array((np.ones(len(start)), indices), shape=(zone_count, zone_count))

    @cached_property
    def destinations(self) -> Array:
        """The indices of the zones that have an incoming link, with shape (count,)."""
        return np.flatnonzero(np.diff(self._reversed_links.indptr))

    def compute_distances(self, goals: Array, cost: Array) -> Array:
        """Return the shortest distance from each zone to each goal, with shape (len(goals), zones).

        Args:
            goals: The zone indices of the goals, as a vector.
            cost: The cost of each zone, with shape (zones,). A path's length is the sum over its
                zones, excluding the goal.
        """
        links = self._reversed_links
        links.data = cost[links.indices].astype(np.float64)
        return np.asarray(dijkstra(links, indices=goals), np.float32)

    def find_origins(self, goal: int) -> Array:
        """Return the indices of the other zones that can reach `goal`, with shape (count,)."""
        return breadth_first_order(self._reversed_links, goal, return_predecessors=False)[1:]


@dataclass(frozen=True, eq=False)
class Instance:
    """One episode's routing problem.

    Attributes:
        params: The scenario's parameters.
        graph: The zones and their links.
        capacity: Each zone's capacity, with shape (zones,).
        starts: Each agent's start zone, with shape (agents,).
        goals: Each agent's goal zone, with shape (agents,).
    """

    params: ZonesParams
    graph: Graph
    capacity: Array
    starts: Array
    goals: Array


class InstanceSampler:
    """Samples instances for `params` on `graph`, with random trips and the graph's capacities."""

    def __init__(self, params: ZonesParams, graph: Graph) -> None:
        self.params = params
        self.graph = graph

    def sample_instance(self, seed: int) -> Instance:
        """Return the instance for the episode `seed`, unless `params.instance` overrides it."""
        instance_seed = seed if self.params.instance is None else self.params.instance
        rng = np.random.default_rng([instance_seed, 1])
        capacity = self._sample_capacities(rng)
        return Instance(self.params, self.graph, capacity, *self._sample_trips(rng))

    def _sample_capacities(self, rng: Generator) -> Array:
        return self.graph.capacity

    def _sample_trips(self, rng: Generator) -> tuple[Array, Array]:
        goals = rng.choice(self.graph.destinations, self.params.fleet_size)
        return np.array([rng.choice(self.graph.find_origins(goal)) for goal in goals]), goals


class _GridSampler(InstanceSampler):
    """A grid with random capacities. Trips join the top and bottom rows, and change storey."""

    def __init__(self, params: ZonesParams) -> None:
        size, storeys = params.size, params.storeys
        self._cells = cells = np.arange(storeys * size * size).reshape(storeys, size, size)
        storey, row, column = np.indices(cells.shape).reshape(3, -1)
        stair_indices = (size // 3, size - 1 - size // 3)
        stairs = cells[np.ix_(range(storeys), stair_indices, stair_indices)]
        # Ties between shortest paths go to the first choice. This order crosses the rows first, and
        # then follows the goal's row, whose capacity is unlimited.
        adjacent_pairs = [
            (stairs[:-1], stairs[1:]),
            (cells[:, :-1], cells[:, 1:]),
            (cells[:, :, :-1], cells[:, :, 1:]),
        ]
        links = itertools.chain.from_iterable(
            zip(start.ravel().tolist(), end.ravel().tolist(), strict=True)
            for pair in adjacent_pairs
            for start, end in (pair, pair[::-1])
        )
        names = [f"{'AB'[s] if storeys > 1 else ''}{r},{c}" for s, r, c in np.ndindex(cells.shape)]
        centers = ZONE_SPACING_M * np.column_stack([column + storey * (size + 1), size - 1 - row])
        graph = Graph(
            names=names,
            neighbors=_build_neighbors("size", names, links),
            capacity=np.where(row % (size - 1), params.capacity_bound, UNLIMITED),
            crossing_steps=np.ones(cells.size, np.int64),
            paths=list(centers[:, None]),
        )
        super().__init__(params, graph)

    def _sample_capacities(self, rng: Generator) -> Array:
        capacity = rng.integers(1, self.params.capacity_bound + 1, self._cells.size)
        return np.where(self.graph.capacity == UNLIMITED, UNLIMITED, capacity)

    def _sample_trips(self, rng: Generator) -> tuple[Array, Array]:
        shape = 2, self.params.fleet_size
        storey, row = -rng.integers(2, size=shape)  # Index 0 or -1; `~` gives the opposite end.
        start, goal = rng.integers(self.params.size, size=shape)
        return self._cells[storey, row, start], self._cells[~storey, ~row, goal]


class _CustomGraphSampler(InstanceSampler):
    """The graph of a `GraphSpec`, with its listed trips, or random ones if it lists none."""

    def __init__(self, params: ZonesParams, spec: GraphSpec) -> None:
        names = [zone.id for zone in spec.zones]
        indices = {name: index for index, name in enumerate(names)}
        links = [(indices[start], indices[end]) for start, end in spec.links]
        if not spec.directed:
            links += [(end, start) for start, end in links]
        graph = Graph(
            names=names,
            neighbors=_build_neighbors("graph", names, links),
            capacity=np.array([zone.capacity or UNLIMITED for zone in spec.zones], np.float64),
            crossing_steps=np.array([zone.crossing for zone in spec.zones]),
            paths=[
                np.array([zone.at or _compute_circle_position(index, len(names))])
                for index, zone in enumerate(spec.zones)
            ],
        )
        super().__init__(params, graph)
        for index, (start, goal) in enumerate(spec.trips):
            if indices[start] not in graph.find_origins(indices[goal]):
                raise InvalidInputError(
                    f"graph: the goal {goal!r} of trips[{index}] cannot be reached from {start!r}"
                )
        self._trips = np.array([[indices[name] for name in trip] for trip in spec.trips])

    def _sample_trips(self, rng: Generator) -> tuple[Array, Array]:
        if not self._trips.size:
            return super()._sample_trips(rng)
        starts, goals = np.resize(self._trips, (self.params.fleet_size, 2)).T
        return starts, goals


def build_sampler(params: ZonesParams, workspace: Workspace) -> InstanceSampler:
    """Return the sampler for the map that `params` selects. Only a `network` uses `workspace`.

    Raises:
        InvalidInputError: If the map is invalid.
    """
    if params.network:
        setup = build_network_setup(params.network, workspace)
        return InstanceSampler(params, read_street_graph(setup, params.decision_s))
    return _CustomGraphSampler(params, params.graph) if params.graph else _GridSampler(params)


def build_network_setup(scenario_id: str, workspace: Workspace) -> Setup:
    """Build the SUMO files of the scenario `scenario_id` in `workspace`, with default parameters.

    Raises:
        InvalidInputError: If the scenario's task has no public `setup`.
    """
    scenario = workspace.scenarios[scenario_id]
    network_directory = workspace.folder / "network"
    network_directory.mkdir(exist_ok=True)
    task = scenario.task(scenario, scenario.params.parse(), Workspace(network_directory))
    setup = getattr(task, "setup", None)
    if not isinstance(setup, Setup):
        raise InvalidInputError(
            f"network: {scenario_id!r} has no streets to route on; use an upload, or a scenario "
            "with signals such as 'grid'"
        )
    return setup


def read_street_graph(setup: Setup, step_s: float) -> Graph:
    """Return a graph with one zone per edge of `setup.network` that allows cars.

    A zone's capacity is the number of cars that fit at the speed limit. Its crossing time is the
    free-flow time, in steps of `step_s` seconds.

    Raises:
        InvalidInputError: If the network has too many edges or neighbors, or no connection.
    """
    network = readNet(str(setup.network), withFoes=False)
    edges = [edge for edge in network.getEdges() if edge.allows(VEHICLE_CLASS)]
    if len(edges) > MAX_ZONES:
        raise InvalidInputError(f"network: it has {len(edges)} streets; the maximum is {MAX_ZONES}")
    indices = {edge: index for index, edge in enumerate(edges)}
    links = [
        (indices[edge], indices[successor])
        for edge in edges
        for successor in edge.getAllowedOutgoing(VEHICLE_CLASS)
        if successor is not edge
    ]
    if not links:
        raise InvalidInputError("network: no street that cars may use leads to another")
    names = [edge.getID() for edge in edges]
    edge_lanes = [[lane for lane in e.getLanes() if lane.allows(VEHICLE_CLASS)] for e in edges]
    capacity = [sum(map(_compute_lane_capacity, lanes)) for lanes in edge_lanes]
    free_flow_s = [
        min(lane.getLength() / _get_speed_limit(lane) for lane in lanes) for lanes in edge_lanes
    ]
    return Graph(
        names=names,
        neighbors=_build_neighbors("network", names, links),
        capacity=np.maximum(1, np.floor(capacity)),
        crossing_steps=np.maximum(1, np.rint(np.array(free_flow_s) / step_s)).astype(np.int64),
        paths=[np.array(lanes[len(lanes) // 2].getShape()) for lanes in edge_lanes],
    )


def _get_speed_limit(lane: Lane) -> float:
    # A network may close a lane with a speed limit of 0.
    return max(float(lane.getSpeed()), 0.1)


def _compute_lane_capacity(lane: Lane) -> float:
    return float(lane.getLength()) / (_JAM_SPACING_M + _HEADWAY_S * _get_speed_limit(lane))


def _build_neighbors(param: str, names: Sequence[str], links: Iterable[tuple[int, int]]) -> Array:
    """Return `Graph.neighbors` for the zones `names`, with shape (zones, CHOICE_COUNT).

    The choices are in the order of `links`. An error message starts with `param`.
    """
    neighbors = np.arange(len(names))[:, None].repeat(CHOICE_COUNT, axis=1)
    degrees = [0] * len(names)
    for start, end in dict.fromkeys(links):
        if degrees[start] == CHOICE_COUNT:
            problem = f"has too many neighbours; the maximum is {CHOICE_COUNT}"
            raise InvalidInputError(f"{param}: zone {names[start]!r} {problem}")
        neighbors[start, degrees[start]] = end
        degrees[start] += 1
    return neighbors


def _compute_circle_position(index: int, count: int) -> tuple[float, float]:
    angle, radius = math.tau * index / count, ZONE_SPACING_M * count / 4
    return radius * math.sin(angle), radius * math.cos(angle)
