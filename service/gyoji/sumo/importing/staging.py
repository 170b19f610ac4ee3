"""The first step of an import: writing sanitized copies of an upload's files, without SUMO."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from gyoji.core.errors import InvalidInputError, StorageError
from gyoji.sumo.clock import parse_time
from gyoji.sumo.demand_files import DEPARTURE_TAGS, ROUTE_FILE_TAGS, Attributes, serialize_tag
from gyoji.sumo.importing.configuration import Configuration, load_configuration
from gyoji.sumo.importing.departures import DepartureSorter, DepartureStatistics
from gyoji.sumo.importing.file_types import TURN_RATIOS_HINT, describe_demand, find_unused_demand
from gyoji.sumo.importing.metadata import ChangeLog, Manifest, format_names
from gyoji.sumo.importing.route_validation import StochasticRouteValidator, TripEndpointValidator
from gyoji.sumo.importing.upload import MAX_DURATION_S, Upload
from gyoji.sumo.importing.xml import XmlSanitizer, read_root_tag

DEFAULT_CLEARANCE_S = 1800
"""The time allowed for the last vehicles to arrive, unless the dry run measures it."""

_SUFFIX_BY_ROLE = {"network": "net", "additional": "add", "weights": "weights", "routes": "rou"}
_PARENT_TAGS = {*DEPARTURE_TAGS, "routeDistribution", "calibrator"}
"""Elements whose descendants are not top-level demand, such as the flows of a calibrator."""


@dataclass
class StagedScenario:
    """A scenario whose sanitized files have been written, and which has not had its dry run."""

    manifest: Manifest
    configuration: Configuration
    source_names: dict[str, str]
    """For each written file, in loading order, the name of the uploaded file that it copies."""
    used_files: list[str]
    """The uploaded files that were read, with those that they include."""
    departures: DepartureStatistics
    route_validator: StochasticRouteValidator
    change_log: ChangeLog
    unused_demand: dict[str, str]
    """For each uploaded file whose demand SUMO does not run, a description of its content."""


def stage_scenario(
    sources: Sequence[Path], config: str | None, output_directory: Path
) -> StagedScenario:
    """Write sanitized copies of a scenario's files, under plain names that SUMO cannot misparse.

    Args:
        sources: The uploaded files, directories and zips.
        config: The configuration file to use, if the upload has several.
        output_directory: An empty directory for the copies.

    Raises:
        InvalidInputError: A file is missing, malformed or unsupported.
        TooLargeError: The upload exceeds a limit.
        StorageError: A copy cannot be written.
    """
    change_log = ChangeLog()
    upload = Upload(sources, output_directory)
    configuration = load_configuration(upload, config, change_log)
    rewriter = _FileRewriter(upload, configuration, change_log)
    source_names: dict[str, str] = {}
    written: dict[str, list[str]] = {role: [] for role in configuration.files}
    for role, names in configuration.files.items():
        for name in names:
            output_path = output_directory / f"{len(source_names)}.{_SUFFIX_BY_ROLE[role]}.xml"
            try:
                rewriter.rewrite_file(name, role, output_path)
            except OSError as error:
                raise StorageError(f"the scenario cannot be stored: {error.strerror}") from None
            source_names[output_path.name] = name
            written[role].append(output_path.name)
    used = {configuration.name, *upload.used_names}
    if unused := [name for name in upload.provided_names if name not in used]:
        change_log.record_dropped(f"files that the scenario does not use: {format_names(unused)}")
    unused_demand = find_unused_demand(upload, unused, configuration.files["additional"])
    turn_files = [name for name, text in unused_demand.items() if text == TURN_RATIOS_HINT]
    rewriter.endpoint_validator.validate_trips(configuration.files["network"][0], turn_files)
    if matches := format_names(f"{n} for {path}" for path, n in upload.inexact_matches.items()):
        change_log.notes.append(f"some paths do not exist, so similar files were used: {matches}")
    manifest = Manifest(
        network=written["network"][0],
        routes=tuple(written["routes"]),
        additional=tuple(written["additional"]),
        weights=tuple(written["weights"]),
        begin_s=configuration.begin_s,
        end_s=_compute_end_time(configuration, rewriter.departures.last_departure_s, change_log),
        step_s=configuration.step_s,
        options=configuration.options,
    )
    return StagedScenario(
        manifest=manifest,
        configuration=configuration,
        source_names=source_names,
        used_files=list(upload.used_names),
        departures=rewriter.departures,
        route_validator=rewriter.route_validator,
        change_log=change_log,
        unused_demand=unused_demand,
    )


def round_up_to_minute(time_s: float, begin_s: float) -> float:
    """Round `time_s` up to a whole number of minutes, at least one, after `begin_s`."""
    return begin_s + 60 * math.ceil(max(time_s - begin_s, 1) / 60)


def _compute_end_time(configuration: Configuration, last_s: float, change_log: ChangeLog) -> float:
    """Return the end of `configuration`, or else a time after the last departure at `last_s`."""
    begin_s = configuration.begin_s
    end_s = configuration.end_s or round_up_to_minute(last_s + DEFAULT_CLEARANCE_S, begin_s)
    if end_s > begin_s + MAX_DURATION_S:
        change_log.notes.append(f"an episode is limited to {MAX_DURATION_S // 86_400} days")
    return min(end_s, begin_s + MAX_DURATION_S)


class _FileRewriter:
    """Copies the files of one scenario, and collects its departures and routes in the same pass."""

    def __init__(self, upload: Upload, configuration: Configuration, change_log: ChangeLog) -> None:
        options = configuration.options
        self.departures = DepartureStatistics(configuration)
        self.route_validator = StochasticRouteValidator()
        self.route_validator.allows_gaps = "device.rerouting.probability" in options
        self.endpoint_validator = TripEndpointValidator(options)
        self._upload, self._change_log = upload, change_log
        self._sanitizer = XmlSanitizer(upload, change_log)
        self._loads_incrementally = (parse_time(options.get("route-steps", "1")) or 0) > 0

    def rewrite_file(self, name: str, role: str, output_path: Path) -> None:
        """Write a sanitized copy of the uploaded file `name` to `output_path`.

        The content is validated against `role`, and a route file is sorted by departure if SUMO
        requires that.
        """
        sorter = DepartureSorter()
        with output_path.open("wb") as stream:
            seen_tags, root_end_offset = self._copy_tags(name, role, stream, sorter)
        _validate_role(self._upload, name, role, seen_tags)
        if role == "routes" and sorter.unsorted_count and self._loads_incrementally:
            sorter.sort_file(output_path, root_end_offset)
            self._change_log.notes.append(
                f"{name}: sorted by departure; SUMO would have ignored those out of order "
                f"({sorter.unsorted_count:,})"
            )

    def _copy_tags(
        self, name: str, role: str, stream: IO[bytes], sorter: DepartureSorter
    ) -> tuple[set[str], int]:
        """Write the safe tags of the file `name` to `stream`, and record departures in `sorter`.

        Returns:
            The names of the elements that occur, and the byte offset of the last tag.
        """
        seen_tags: set[str] = set()
        interval: Attributes = {}
        parent, depth, offset, last_offset = "", 0, 0, 0
        for tag, attributes in self._sanitizer.read_document(name, role):
            self.endpoint_validator.add_tag(name, tag, attributes, parent)
            if attributes is not None:
                seen_tags.add(tag)
                if "jump" in attributes:
                    self.route_validator.allows_gaps = True
                if parent:
                    if parent == "calibrator" and tag == "flow":
                        self.departures.add_departure(name, tag, dict(attributes), {})
                    sorter.add_child(attributes)
                    self.route_validator.add_child(tag, attributes)
                elif tag in _PARENT_TAGS:
                    parent = tag
                    self.route_validator.start_element(name, tag, attributes)
                    if tag in DEPARTURE_TAGS:
                        time_s = self.departures.add_departure(name, tag, attributes, interval)
                        sorter.start_element(tag, attributes, time_s, offset)
            if tag == "interval":
                interval = attributes or {}
            last_offset, offset = offset, offset + stream.write(serialize_tag(tag, attributes))
            if parent and not (depth := depth + (-1 if attributes is None else 1)):
                self.route_validator.end_element()
                if parent in DEPARTURE_TAGS:
                    sorter.end_element(offset)
                parent = ""
        return seen_tags, last_offset


def _validate_role(upload: Upload, name: str, role: str, seen_tags: set[str]) -> None:
    """Raise `InvalidInputError` if the content of the file `name` is incompatible with `role`.

    SUMO treats a file of the wrong type as empty, or crashes on it.

    Args:
        upload: The uploaded files.
        name: The name of the file in `upload`.
        role: `network`, `additional`, `weights` or `routes`.
        seen_tags: The names of the elements that occur in the file.
    """
    root = read_root_tag(upload, name)
    if role == "network" and root != "net":
        raise InvalidInputError(
            f"{name}: is not a network: its root is <{root}>, not the <net> that netconvert or "
            "netedit writes"
        )
    if role == "network" and "lane" not in seen_tags:
        raise InvalidInputError(f"{name}: the network has no roads (no <lane> element)")
    if role != "network" and root == "net":
        raise InvalidInputError(f"{name}: is a network, but is listed among the {role} files")
    if role == "routes" and root != "routes" and not ROUTE_FILE_TAGS & seen_tags:
        content = describe_demand(upload, name) or f"has the root <{root}>, and no vehicles"
        raise InvalidInputError(f"{name}: is not a route file: it {content}")
