"""Streaming SUMO's route and additional files, and reading the elements that define demand."""

import gzip
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from lxml import etree

from gyoji.sumo.clock import parse_number, parse_time

type Element = etree._Element
type Attributes = dict[str, str]
type Tag = tuple[str, Attributes | None]
"""An element's name, with its attributes for a start tag and with None for an end tag."""

DEFAULT_TYPE_ID = "DEFAULT_VEHTYPE"
FLOW_TAGS = {"flow", "personFlow", "containerFlow"}
VEHICLE_TAGS = {"vehicle", "trip", "flow"}
DEPARTURE_TAGS = {"person", "container", *VEHICLE_TAGS, *FLOW_TAGS}
ROUTE_FILE_TAGS = {*DEPARTURE_TAGS, "route", "routeDistribution", "vType", "vTypeDistribution"}
_HOURLY_RATES = ("vehsPerHour", "personsPerHour", "containersPerHour", "perHour")
RATE_ATTRIBUTES = {"period", "probability", *_HOURLY_RATES}

_DEMAND_TAGS = {*ROUTE_FILE_TAGS, "calibrator"}
_ESCAPED_CHARACTER = re.compile('[&<"\n\r\t]')


def is_random_flow(flow: Mapping[str, str]) -> bool:
    """Return whether SUMO samples the departure times of a flow with the attributes `flow`."""
    return "probability" in flow or flow.get("period", "").startswith("exp(")


def read_flow_rate(flow: Mapping[str, str]) -> float | None:
    """Return the departures per second of `flow`, or 0 or None if it specifies no rate."""
    period = flow.get("period", "")
    if is_random_flow(flow):
        rate = flow.get("probability") or period.removeprefix("exp(").removesuffix(")")
        return parse_number(rate)
    if period_s := parse_time(period):
        return 1 / period_s
    return sum(parse_number(flow.get(key)) or 0 for key in _HOURLY_RATES) / 3600


def read_attributes(element: Element) -> Attributes:
    """Return the attributes of `element` that have no namespace."""
    return {str(key): str(value) for key, value in element.items() if key[0] != "{"}


def read_nodes(path: Path) -> Iterator[Element | Tag]:
    """Stream the trusted XML file at `path`, which may be gzipped, with its includes expanded.

    Yields:
        An `Element`, with its children, for each departure, route, vehicle type, distribution and
        calibrator; and a `Tag` for the start and the end of every other element.
    """
    depth = 0
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as stream:
        for event, node in etree.iterparse(stream, ("start", "end"), remove_comments=True):
            is_start = event == "start"
            if depth or node.tag in _DEMAND_TAGS:
                depth += 1 if is_start else -1
                if not depth:
                    yield node
            elif node.tag != "include":
                yield node.tag, read_attributes(node) if is_start else None
            elif is_start:
                yield from read_nodes(path.parent / node.get("href", ""))
            if not is_start and not depth and (parent := node.getparent()) is not None:
                del parent[: parent.index(node)]


def serialize_tag(tag: str, attributes: Attributes | None) -> bytes:
    """Return the UTF-8 start tag named `tag`, or the end tag if `attributes` is None."""
    if attributes is None:
        return f"</{tag}>\n".encode()
    if _ESCAPED_CHARACTER.search("".join(attributes.values())):
        attributes = {
            key: _ESCAPED_CHARACTER.sub(lambda match: f"&#{ord(match[0])};", value)
            for key, value in attributes.items()
        }
    pairs = "".join([f' {key}="{value}"' for key, value in attributes.items()])
    return f"<{tag}{pairs}>".encode()
