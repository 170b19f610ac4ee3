"""Scaling a scenario's demand, except for timetabled public transport.

SUMO's option `scale` is used where it is sufficient. It also scales public transport, skips
calibrators, separates persons from their cars, and applies twice to a flow with `probability` and
`number`. A scenario that has any of these gets scaled copies of its files instead.
"""

import math
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path

from lxml import etree

from gyoji.sumo.clock import parse_number
from gyoji.sumo.demand_files import (
    DEFAULT_TYPE_ID,
    DEPARTURE_TAGS,
    FLOW_TAGS,
    RATE_ATTRIBUTES,
    VEHICLE_TAGS,
    Element,
    is_random_flow,
    read_attributes,
    read_flow_rate,
    read_nodes,
    serialize_tag,
)
from gyoji.sumo.engine import Setup

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_MAX_PERIOD_S = 1e9
_RIDE_TAGS = ("ride", "transport")
_RAIL_CLASSES = {"tram", "subway", "rail", "rail_urban", "rail_electric", "rail_fast"}
_TRANSIT_CLASSES = {"bus", *_RAIL_CLASSES}
_PARKING_ATTRIBUTES = ("parkingArea", "chargingStation")
_TRIGGERED_DEPARTURES = ("triggered", "containerTriggered")


def scale_demand(setup: Setup, demand_scale: float, output_directory: Path) -> Setup:
    """Return `setup` with all demand but timetabled public transport multiplied by a factor.

    Args:
        setup: The scenario's files and options. Its own option `scale` still applies.
        demand_scale: The factor, 0 or more.
        output_directory: Receives the scaled copies of the demand files, if any are needed.
    """
    if demand_scale == 1:
        return setup
    summary = _summarize_demand(setup)
    if not summary.needs_rewrite:
        scale = float(setup.options.get("scale", 1)) * demand_scale
        return replace(setup, options={**setup.options, "scale": str(scale)})
    scaler = _DemandScaler(summary, demand_scale)
    copies = {
        path: scaler.write_scaled_copy(path, output_directory / f"scaled-{index}.xml")
        for index, path in enumerate(summary.demand_paths)
    }
    return replace(
        setup,
        additional=tuple(copies.get(path, path) for path in setup.additional),
        routes=tuple(copies.get(path, path) for path in setup.routes),
    )


class _TimetableClassifier:
    """Identifies timetabled public transport, from definitions added in SUMO's loading order."""

    def __init__(self) -> None:
        self._classes_by_type: dict[str, set[str]] = {"DEFAULT_RAILTYPE": {"rail"}}
        self._timetabled_route_ids: set[str] = set()

    def add_definition(self, node: Element) -> None:
        """Record `node` if it is a vehicle type, a route or a distribution of either."""
        if node.tag in ("vType", "vTypeDistribution"):
            for definition in (*node.iterfind("vType"), node):
                self._classes_by_type[definition.get("id", "")] = self._read_classes(definition)
        elif node.tag in ("route", "routeDistribution"):
            for definition in (*node.iterfind("route"), node):
                if self._has_timetabled_stop(definition):
                    self._timetabled_route_ids.add(definition.get("id", ""))

    def is_timetabled(self, node: Element) -> bool:
        """Return whether `node` is a vehicle or a flow of public transport."""
        if node.tag not in VEHICLE_TAGS:
            return False
        # Taxis, and cars that wait for a passenger, have a `line` so that persons can name them.
        line = node.get("line", "")
        is_triggered = node.get("depart", node.get("begin")) in _TRIGGERED_DEPARTURES
        if line and not line.startswith("taxi") and not is_triggered:
            return True
        if self._has_timetabled_stop(node):
            return True
        classes = self._classes_by_type.get(node.get("type", DEFAULT_TYPE_ID))
        if not classes or is_random_flow(read_attributes(node)):
            return False
        is_regular = node.tag == "flow" or "route" in node.attrib or node.find("route") is not None
        return classes <= (_TRANSIT_CLASSES if is_regular else _RAIL_CLASSES)

    def _read_classes(self, definition: Element) -> set[str]:
        """Return the vehicle classes that the type or type distribution `definition` can have."""
        if definition.tag == "vType":
            inherited = self._classes_by_type.get(definition.get("refId", ""), {"passenger"})
            return {declared} if (declared := definition.get("vClass")) else inherited
        members = definition.get("vTypes", "").split()
        return set().union(
            *(self._classes_by_type.get(member, {"passenger"}) for member in members),
            *map(self._read_classes, definition.iterfind("vType")),
        )

    def _has_timetabled_stop(self, node: Element) -> bool:
        """Return whether `node`, or a route that it refers to, has a timetabled stop."""
        route_ids = (
            route_id
            for descendant in node.iter()
            for key in ("route", "routes", "refId")
            for route_id in descendant.get(key, "").split()
        )
        has_timetabled_route = not self._timetabled_route_ids.isdisjoint(route_ids)
        return has_timetabled_route or any(map(_is_timetabled_stop, node.iter("stop")))


def _is_timetabled_stop(stop: Element) -> bool:
    """Return whether `stop` is at a station, or has a scheduled time and is not for parking."""
    if stop.get("busStop") or stop.get("trainStop") or stop.get("line"):
        return True
    is_parking = any(map(stop.get, _PARKING_ATTRIBUTES)) or stop.get("parking") in ("true", "1")
    return bool(stop.get("until") or stop.get("arrival")) and not is_parking


@dataclass
class _DemandSummary:
    """The result of a first pass over the demand: which elements are scaled, and by what method."""

    needs_rewrite: bool = False
    """Whether SUMO's option `scale` would give the wrong result."""
    demand_paths: dict[Path, None] = field(default_factory=dict)
    """The files with departures or calibrators, as an ordered set."""
    classifier: _TimetableClassifier = field(default_factory=_TimetableClassifier)
    timetabled_ids: set[str] = field(default_factory=set)
    timetabled_type_ids: set[str] = field(default_factory=set)
    scaled_type_ids: set[str] = field(default_factory=set)
    scaled_vehicle_ids: set[str] = field(default_factory=set)
    """The ids of single vehicles, without flows."""
    ridden_ids: set[str] = field(default_factory=set)
    """The vehicles and lines that persons and containers refer to."""

    def add_element(self, path: Path, node: Element) -> None:
        """Classify the demand element `node` of the file at `path`."""
        self.classifier.add_definition(node)
        if node.tag != "calibrator" and node.tag not in DEPARTURE_TAGS:
            return
        self.demand_paths[path] = None
        if self.classifier.is_timetabled(node):
            self.needs_rewrite = True
            self.timetabled_ids.add(node.get("id", ""))
            self.timetabled_type_ids.add(node.get("type", DEFAULT_TYPE_ID))
            return
        if node.tag == "calibrator" or ("probability" in node.attrib and "number" in node.attrib):
            self.needs_rewrite = True
        if node.tag in ("vehicle", "trip"):
            self.scaled_vehicle_ids.add(node.get("id", ""))
        for vehicle in node.iter(*VEHICLE_TAGS):
            self.scaled_type_ids.add(vehicle.get("type", DEFAULT_TYPE_ID))
        self.ridden_ids.update(_list_ridden_ids(node))


def _summarize_demand(setup: Setup) -> _DemandSummary:
    """Classify every demand element in the additional and route files of `setup`."""
    summary = _DemandSummary()
    for path in (*setup.additional, *setup.routes):
        for node in read_nodes(path):
            if not isinstance(node, tuple):
                summary.add_element(path, node)
    summary.ridden_ids &= summary.scaled_vehicle_ids
    summary.needs_rewrite |= bool(summary.ridden_ids)
    return summary


class _DemandScaler:
    """Multiplies the rates of flows by `factor`, and repeats or omits single departures."""

    def __init__(self, summary: _DemandSummary, factor: float) -> None:
        self._summary = summary
        self._factor = factor
        self._remainders: dict[tuple[str, ...], float] = {}
        self._copy_counts: dict[str, int] = {}

    def write_scaled_copy(self, input_path: Path, output_path: Path) -> Path:
        """Copy `input_path` to `output_path` with its demand scaled, and return `output_path`."""
        with output_path.open("wb") as stream:
            for node in read_nodes(input_path):
                if isinstance(node, tuple):
                    stream.write(serialize_tag(*node))
                else:
                    for scaled in self._scale_element(node):
                        stream.write(etree.tostring(scaled, encoding="utf-8", with_tail=False))
        return output_path

    def _scale_element(self, node: Element) -> Iterator[Element]:
        """Yield the zero or more elements that replace `node`."""
        is_timetabled = node.tag in VEHICLE_TAGS and node.get("id") in self._summary.timetabled_ids
        if node.tag == "calibrator":
            self._scale_calibrator(node)
            yield node
        elif node.tag not in DEPARTURE_TAGS or is_timetabled:
            yield node
        elif node.tag not in FLOW_TAGS:
            for index in range(self._count_copies(node)):
                yield self._copy_departure(node, index) if index else node
        elif self._factor and self._scale_flow(node):
            yield node

    def _scale_calibrator(self, calibrator: Element) -> None:
        """Scale the target flows of `calibrator` in place.

        A calibrator removes surplus vehicles, so it is restricted to the vehicle types that are
        scaled, where these differ from the types of public transport.
        """
        for flow in calibrator.findall("flow"):
            if (rate_vph := parse_number(flow.get("vehsPerHour"))) is None or rate_vph < 0:
                continue
            flow.set("vehsPerHour", str(rate_vph * self._factor))
            if not self._factor:  # A target of 0 would remove every vehicle that passes.
                del flow.attrib["vehsPerHour"]
                flow.attrib.pop("type", "")  # Without a target, it would retype passing vehicles.
                if "speed" not in flow.attrib:
                    calibrator.remove(flow)
        summary = self._summary
        if summary.timetabled_type_ids - summary.scaled_type_ids and not calibrator.get("vTypes"):
            calibrator.set("vTypes", " ".join(sorted(summary.scaled_type_ids)))

    def _scale_flow(self, flow: Element) -> bool:
        """Scale `flow` in place, and return whether it has any departure left."""
        attributes = read_attributes(flow)
        if rate := (read_flow_rate(attributes) or 0) * self._factor:
            for key in RATE_ATTRIBUTES:
                flow.attrib.pop(key, "")
            if "probability" in attributes and rate <= 1:
                flow.set("probability", str(rate))
            elif is_random_flow(attributes):
                flow.set("period", f"exp({rate})")
            else:
                # SUMO keeps milliseconds, and rounding down would add a departure before `end`.
                period_ms = math.ceil(round(min(1 / rate, _MAX_PERIOD_S) * 1000, 6))
                flow.set("period", str(max(period_ms, 1) / 1000))
        if (count := parse_number(flow.get("number"))) is not None:
            flow.set("number", str(self._scale_count(count, _get_group_key(flow))))
        return flow.get("number") != "0"

    def _count_copies(self, node: Element) -> int:
        """Return how many times to write `node`. A vehicle and its passengers share a count."""
        ids = [node.get("id", "")] if node.tag in VEHICLE_TAGS else _list_ridden_ids(node)
        ridden_ids = [vehicle_id for vehicle_id in ids if vehicle_id in self._summary.ridden_ids]
        counts = self._copy_counts
        known_counts = [counts[vehicle_id] for vehicle_id in ridden_ids if vehicle_id in counts]
        count = min(known_counts) if known_counts else self._scale_count(1, _get_group_key(node))
        for vehicle_id in ridden_ids:
            counts.setdefault(vehicle_id, count)
        return count

    def _scale_count(self, count: float, group_key: tuple[str, ...]) -> int:
        """Scale and round `count`, carrying the remainder to the next call with `group_key`."""
        # Evenly distributed initial remainders keep the total right when the groups are small.
        initial_remainder = (0.5 + len(self._remainders) * _GOLDEN_RATIO) % 1
        total = self._remainders.get(group_key, initial_remainder) + count * self._factor
        quotient, self._remainders[group_key] = divmod(total, 1)
        return int(quotient)

    def _copy_departure(self, node: Element, index: int) -> Element:
        """Return copy number `index` of `node`. It rides the same-numbered copy of any vehicle."""
        suffix = f".scaled{index}"
        copy = deepcopy(node)
        copy.set("id", node.get("id", "") + suffix)
        for ride in copy.iter(*_RIDE_TAGS):
            if (vehicle_id := ride.get("lines", "")) in self._summary.ridden_ids:
                ride.set("lines", vehicle_id + suffix)
        return copy


def _list_ridden_ids(node: Element) -> list[str]:
    """Return the `lines` attribute of each ride of the person or container `node`."""
    return [ride.get("lines", "") for ride in node.iter(*_RIDE_TAGS)]


def _get_group_key(node: Element) -> tuple[str, ...]:
    """Return a key that departures with the tag, origin and destination of `node` share."""
    key = [node.tag]
    for descendant in node.iter():
        edges = descendant.get("edges", "").split()
        key += edges[:1] + edges[-1:]
        key += (str(v) for k, v in descendant.items() if str(k).startswith(("from", "to", "route")))
    return tuple(key)
