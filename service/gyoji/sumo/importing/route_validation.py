"""Finding the route errors that a dry run does not reliably reveal.

A dry run uses one seed, so it may never sample a broken route of a random flow or a distribution.
And SUMO accepts a trip without an origin or a destination, which is input for a router: it runs
the trip over one edge without a warning, so the vehicle passes no signal.
"""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from gyoji.core.errors import InvalidInputError
from gyoji.sumo.connection import SumoConnection
from gyoji.sumo.demand_files import (
    DEFAULT_TYPE_ID,
    DEPARTURE_TAGS,
    VEHICLE_TAGS,
    Attributes,
    is_random_flow,
)

_LOCATION_SUFFIXES = ("", "Taz", "Junction", "XY", "LonLat")
_ORIGIN_ATTRIBUTES = tuple(f"from{suffix}" for suffix in _LOCATION_SUFFIXES)
_DESTINATION_ATTRIBUTES = tuple(f"to{suffix}" for suffix in _LOCATION_SUFFIXES)
_WAYPOINT_ATTRIBUTES = ("route", "via", "viaJunctions", "viaXY", "viaLonLat")
_WAYPOINT_TAGS = {"route", "routeDistribution", "stop"}
_REROUTE_TAGS = {"destProbReroute", "routeProbReroute", "parkingAreaReroute"}
_TAXI_OPTIONS = {"device.taxi.probability", "device.taxi.explicit"}
_MAX_LISTED_TURN_FILES = 10


@dataclass
class _RouteSet:
    """The routes that a random flow or a route distribution can sample."""

    label: str
    """The file and the element, for an error message."""
    route_ids: list[str]
    edge_pairs: set[tuple[str, str]] = field(default_factory=set)
    """The consecutive edges of the routes that are defined inline."""


class StochasticRouteValidator:
    """Collects randomly sampled routes while the files are read, and checks them in SUMO."""

    def __init__(self) -> None:
        self.allows_gaps = False
        """Whether vehicles can jump or be rerouted, so that a disconnected route is no error."""
        self._labels_by_edge_pair: dict[tuple[str, str], str] = {}
        self._labels_by_route_id: dict[str, str] = {}
        self._labels_by_leg: dict[tuple[str, str, str], str] = {}
        self._unused_distributions: dict[str, _RouteSet] = {}
        self._current_routes: _RouteSet | None = None
        self._current_element: tuple[str, str, str] = "", "", ""

    def start_element(self, file_name: str, tag: str, attributes: Attributes) -> None:
        """Record the `tag` and `attributes` of a top-level demand element in `file_name`."""
        self._current_element = file_name, tag, attributes.get("id", "")
        if distribution := self._unused_distributions.pop(attributes.get("route", ""), None):
            self._require_routes(distribution)
        if tag == "flow" and is_random_flow(attributes):
            label = self._format_label()
            self._current_routes = _RouteSet(label, attributes.get("route", "").split())
            waypoints = " ".join(attributes.get(key, "") for key in ("from", "via", "to")).split()
            for from_edge, to_edge in pairwise(waypoints):
                self._labels_by_leg[from_edge, to_edge, attributes.get("type", "")] = label
        elif tag == "routeDistribution":
            self.add_child(tag, attributes)

    def add_child(self, tag: str, attributes: Attributes) -> None:
        """Record the `tag` and `attributes` of a descendant of the current element."""
        if tag == "routeDistribution":
            route_ids = attributes.get("routes", "").split()
            self._current_routes = _RouteSet(self._format_label(), route_ids)
        elif tag == "route" and self._current_routes and attributes.get("probability") != "0":
            self._current_routes.route_ids += attributes.get("refId", "").split()
            self._current_routes.edge_pairs.update(pairwise(attributes.get("edges", "").split()))

    def end_element(self) -> None:
        """Close the current element. A distribution is checked only if a vehicle uses it."""
        _, tag, element_id = self._current_element
        if self._current_routes and tag in DEPARTURE_TAGS:
            self._require_routes(self._current_routes)
        elif self._current_routes:
            self._unused_distributions[element_id] = self._current_routes
        self._current_routes = None

    def validate_routes(self, sumo: SumoConnection) -> None:
        """Check that every collected route is connected.

        Args:
            sumo: The connection to a simulation that has loaded the whole demand.

        Raises:
            InvalidInputError: Two consecutive edges or waypoints of a route are not connected.
        """
        if self.allows_gaps:
            return
        for route_id in set(sumo.route.getIDList()) & self._labels_by_route_id.keys():
            label = self._labels_by_route_id[route_id]
            self._require_connections(pairwise(sumo.route.getEdges(route_id)), label)
        edges = {edge for edge in sumo.edge.getIDList() if sumo.edge.getLaneNumber(edge)}
        for (from_edge, to_edge), label in self._labels_by_edge_pair.items():
            if {from_edge, to_edge} <= edges and to_edge not in _get_successors(sumo, from_edge):
                raise _create_gap_error(label, from_edge, to_edge)
        type_ids = {"", *sumo.vehicletype.getIDList()}
        for (start, end, type_id), label in self._labels_by_leg.items():
            if type_id in type_ids and not sumo.simulation.findRoute(start, end, type_id).edges:
                raise _create_gap_error(label, start, end)

    def _format_label(self) -> str:
        """Return the file, tag and id of the current element, for an error message."""
        file_name, tag, element_id = self._current_element
        return f"{file_name}: {tag} {element_id!r}"

    def _require_routes(self, routes: _RouteSet) -> None:
        """Mark all of `routes` to be checked."""
        self._labels_by_route_id |= dict.fromkeys(routes.route_ids, routes.label)
        self._require_connections(sorted(routes.edge_pairs), routes.label)

    def _require_connections(self, edge_pairs: Iterable[tuple[str, str]], label: str) -> None:
        """Mark `edge_pairs` to be checked. An error names the first `label` given for a pair."""
        for edge_pair in edge_pairs:
            self._labels_by_edge_pair.setdefault(edge_pair, label)


def _get_successors(sumo: SumoConnection, edge: str) -> set[str]:
    """Return the edges that a lane of `edge` connects to."""
    lanes = (f"{edge}_{index}" for index in range(sumo.edge.getLaneNumber(edge)))
    return {sumo.lane.getEdgeID(link[0]) for lane in lanes for link in sumo.lane.getLinks(lane)}


def _create_gap_error(label: str, start: str, end: str) -> InvalidInputError:
    """Return the error for the element `label`, which has no connection from `start` to `end`."""
    return InvalidInputError(f"{label} has no valid route: no connection from {start!r} to {end!r}")


@dataclass(frozen=True)
class _IncompleteTrip:
    """A trip or flow whose only endpoint is `location`, given by the attribute `attribute`."""

    file_name: str
    label: str
    attribute: str
    location: str
    type_id: str


class TripEndpointValidator:
    """Collects trips that lack an origin or a destination, and rejects the unintended ones.

    `options` are the scenario's SUMO options, which can make any vehicle a taxi.
    """

    def __init__(self, options: Mapping[str, str]) -> None:
        self._has_taxi_options = bool(_TAXI_OPTIONS & options.keys())
        self._incomplete_trips: dict[tuple[str, str, str], _IncompleteTrip] = {}
        self._open_trip: _IncompleteTrip | None = None
        self._edges_with_successors: set[str] = set()
        self._rerouted_edges: set[str] = set()
        self._rerouter_edges: list[str] = []
        self._taxi_type_ids: set[str] = set()
        self._open_type_id: str | None = None

    def add_tag(self, file_name: str, tag: str, attributes: Attributes | None, parent: str) -> None:
        """Record one tag. It must be called for every tag of every file, the network included.

        Args:
            file_name: The file that contains the tag.
            tag: The element's name.
            attributes: The attributes of a start tag, or None for an end tag.
            parent: The name of the enclosing departure, distribution or calibrator, or "".
        """
        if attributes is None:
            self._end_element(tag)
        elif tag in VEHICLE_TAGS and not parent:
            self._open_trip = _parse_incomplete_trip(file_name, tag, attributes)
        elif tag in _WAYPOINT_TAGS:
            self._open_trip = None
        elif tag == "connection":
            self._edges_with_successors.add(attributes.get("from", ""))
        elif tag == "rerouter":
            self._rerouter_edges = attributes.get("edges", "").replace(";", " ").split()
        elif tag in _REROUTE_TAGS:
            self._rerouted_edges.update(self._rerouter_edges)
        elif tag == "vType":
            self._open_type_id = attributes.get("id")
        elif tag == "param" and attributes.get("key") == "has.taxi.device":
            self._open_trip = None
            if self._open_type_id:
                self._taxi_type_ids.add(self._open_type_id)

    def validate_trips(self, network_file: str, turn_files: Sequence[str]) -> None:
        """Raise `InvalidInputError` for the first trip that unintentionally lacks an endpoint.

        The message suggests a `jtrrouter` command that uses `network_file` and `turn_files`.
        """
        for trip in self._incomplete_trips.values():
            if not self._allows_single_endpoint(trip):
                raise InvalidInputError(_describe_incomplete_trip(trip, network_file, turn_files))

    def _end_element(self, tag: str) -> None:
        """Close the element `tag`, and keep it if it is a trip that is still incomplete."""
        if tag == "vType":
            self._open_type_id = None
        elif tag in VEHICLE_TAGS and (trip := self._open_trip):
            self._incomplete_trips.setdefault((trip.attribute, trip.location, trip.type_id), trip)
            self._open_trip = None

    def _allows_single_endpoint(self, trip: _IncompleteTrip) -> bool:
        """Return whether a dispatcher or a rerouter extends `trip`, or it starts on a dead end."""
        if self._has_taxi_options or trip.type_id in self._taxi_type_ids:
            return True
        # An unknown edge has no successors either. SUMO reports that error itself.
        is_dead_end = trip.location not in self._edges_with_successors
        return trip.attribute == "from" and (is_dead_end or trip.location in self._rerouted_edges)


def _parse_incomplete_trip(
    file_name: str, tag: str, attributes: Attributes
) -> _IncompleteTrip | None:
    """Parse the element `tag` of `file_name` as an `_IncompleteTrip`.

    Returns None unless its `attributes` specify exactly one endpoint and no waypoint.
    """
    if any(map(attributes.get, _WAYPOINT_ATTRIBUTES)):
        return None
    origin = next(filter(attributes.get, _ORIGIN_ATTRIBUTES), None)
    destination = next(filter(attributes.get, _DESTINATION_ATTRIBUTES), None)
    if (origin and destination) or not (attribute := origin or destination):
        return None
    label = f"{file_name}: {tag} {attributes.get('id', '')[:80]!r}"
    location, type_id = attributes[attribute].strip(), attributes.get("type", DEFAULT_TYPE_ID)
    return _IncompleteTrip(file_name, label, attribute, location, type_id)


def _describe_incomplete_trip(trip: _IncompleteTrip, network: str, turns: Sequence[str]) -> str:
    """Return the error message for `trip`.

    For a missing destination, it suggests a `jtrrouter` command that uses the network file
    `network` and the turn ratio files `turns`.
    """
    prefix = f"{trip.label} has {trip.attribute}={trip.location[:80]!r} and no"
    if trip.attribute in _DESTINATION_ATTRIBUTES:
        return f"{prefix} origin; add a `from` edge"
    command = ["jtrrouter", "--net-file", network, "--route-files", trip.file_name]
    if turns:
        command += ["--turn-ratio-files", ",".join(turns[:_MAX_LISTED_TURN_FILES])]
    command += ["--accept-all-destinations", "--output-file", "routed.rou.xml"]
    return (
        f"{prefix} destination, so it would never leave its first edge. Add a `to` edge, which may "
        f"equal `from`; or route it by turn ratios with `{shlex.join(command)}`, and upload "
        "routed.rou.xml instead of this file"
    )
