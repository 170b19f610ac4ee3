"""Classifying uploaded files by content: SUMO's inputs by role, and demand that it cannot run."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import islice

from gyoji.core.errors import InvalidInputError
from gyoji.sumo.demand_files import DEPARTURE_TAGS, Attributes
from gyoji.sumo.importing.upload import Upload
from gyoji.sumo.importing.xml import DETECTOR_TAGS, INCLUDE_ATTRIBUTES, read_root_tag, read_tags

TURN_RATIOS_HINT = (
    "contains turn ratios; convert them to routes with `jtrrouter --net-file NETWORK --route-files "
    "FLOWS --turn-ratio-files FILE --accept-all-destinations --output-file routed.rou.xml`"
)
_COUNTS_HINT = (
    "contains counts; convert them to routes with SUMO's `routeSampler.py --route-files "
    "CANDIDATE_ROUTES {option} FILE --output-file routed.rou.xml`"
)
_MATRIX_HINT = (
    "contains an origin-destination matrix; convert it to trips with `od2trips --taz-files ZONES "
    "{option} FILE --output-file trips.rou.xml`"
)
_VEHICLES_HINT = (
    "contains vehicles or persons, but the configuration does not list it in route-files"
)
_MATRIX_HEADER = re.compile(rb"\$[VO]")
_MAX_INSPECTED_TAGS = 1000

_ADDITIONAL_ROOT_TAGS = (
    *("additional", "additionals", "add", "tazs", "tlLogics", "vTypes"),
    *("vType", "vTypeDistribution", "route", "routeDistribution", "taz", "tlLogic", "WAUT"),
    *("calibrator", "rerouter", "variableSpeedSign", "vaporizer"),
    *("busStop", "trainStop", "containerStop", "parkingArea", "chargingStation"),
    *DETECTOR_TAGS,
)
_ROLE_BY_ROOT_TAG = {
    "net": "network",
    **dict.fromkeys(_ADDITIONAL_ROOT_TAGS, "additional"),
    **dict.fromkeys(("routes", "trips", "flows", "flowdefs", *DEPARTURE_TAGS), "routes"),
}
_DEPENDENT_TAGS = {*DEPARTURE_TAGS, "rerouter", "include", "WAUT", "wautJunction"}


def infer_role(upload: Upload, name: str) -> str | None:
    """Return the role of the file `name` of `upload`: `network`, `additional` or `routes`.

    Returns None if the file is not an input of a simulation.
    """
    stem = name.lower().removesuffix(".gz")
    # duarouter writes an .alt.xml file with the same vehicles beside each route file.
    if not stem.endswith((".xml", ".rou")) or stem.endswith(".alt.xml"):
        return None
    if ".rou." in stem or stem.endswith(".rou"):
        return _ROLE_BY_ROOT_TAG.get(read_root_tag(upload, name), "routes")
    with upload.open_file(name) as stream:
        if not stream.read(1):  # The output of an interrupted run can be empty.
            return None
    root = read_root_tag(upload, name)
    if root == "tlLogics" and any(tag == "connection" for tag, _ in read_tags(upload, name)):
        return None  # An input of netconvert, which the network already contains.
    if root in _ROLE_BY_ROOT_TAG or root == "snapshot":  # A saved state also lists vehicles.
        return _ROLE_BY_ROOT_TAG.get(root)
    with suppress(InvalidInputError):  # The output of an interrupted run can be truncated.
        first_child, _ = next(islice(read_tags(upload, name), 1, None))
        if first_child in {*DEPARTURE_TAGS, "vType", "vTypeDistribution"}:
            return "routes"  # SUMO accepts any name for the root of a route file.
    return None


def find_included_files(upload: Upload, names: Iterable[str]) -> set[str]:
    """Return the files of `upload` that are included by any of the files `names`.

    These must not be loaded a second time on their own.
    """
    return {
        included
        for name in names
        for tag, attributes in read_tags(upload, name)
        if attributes and (reference := attributes.get(INCLUDE_ATTRIBUTES.get(tag, "")))
        if (included := upload.find_file(reference, name)) and included != name
    }


def has_dependencies(upload: Upload, name: str) -> bool:
    """Return whether the file `name` of `upload` may refer to definitions in other files.

    A file that only defines types, routes and stops does not, and is loaded first.
    """
    return any(tag in _DEPENDENT_TAGS for tag, _ in read_tags(upload, name))


def find_unused_demand(
    upload: Upload, unused_names: Iterable[str], additional_names: Collection[str]
) -> dict[str, str]:
    """Map each file whose demand SUMO does not run to a description of its content.

    Args:
        upload: The uploaded files.
        unused_names: The files that the scenario does not load.
        additional_names: The additional files that it loads. SUMO runs their vehicles, but ignores
            their counts and turn ratios.
    """
    return {
        name: description
        for name in (*unused_names, *additional_names)
        if ".alt.xml" not in name.lower() and (description := describe_demand(upload, name))
        if description != _VEHICLES_HINT or name not in additional_names
    }


def describe_demand(upload: Upload, name: str) -> str | None:
    """Return a description of the demand in the file `name` of `upload`, with a usage hint.

    Returns None if the file contains no demand.
    """
    with suppress(InvalidInputError):  # Any other file that is not XML contains no demand.
        with upload.open_file(name) as stream:
            if _MATRIX_HEADER.match(stream.read(2)):
                return _MATRIX_HINT.format(option="--od-matrix-files")
        previous_tag = ""
        for tag, attributes in islice(read_tags(upload, name), _MAX_INSPECTED_TAGS):
            if attributes is None:
                continue
            if tag in ("timestep", "snapshot", "tripinfos"):  # Outputs that list vehicles.
                return None
            if description := _describe_element(tag, attributes, previous_tag):
                return description
            previous_tag = tag
    return None


def _describe_element(tag: str, attributes: Attributes, previous_tag: str) -> str | None:
    """Describe the demand that the start tag `tag` indicates after `previous_tag`, if any."""
    match tag:
        case "edgeRelation" | "toEdge" if "probability" in attributes:
            return TURN_RATIOS_HINT
        case "edgeRelation":
            return _COUNTS_HINT.format(option="--turn-files")
        case "edge" if previous_tag == "interval":
            return _COUNTS_HINT.format(option="--edgedata-files")
        case "tazRelation":
            return _MATRIX_HINT.format(option="--tazrelation-files")
        case "odPair":
            return _MATRIX_HINT.format(option="--od-amitran-files")
    return _VEHICLES_HINT if tag in DEPARTURE_TAGS else None
