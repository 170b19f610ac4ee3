"""The departure times of an upload's demand: their range, their count and their order in a file."""

import math
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from gyoji.core.errors import TooLargeError
from gyoji.sumo.clock import parse_number, parse_time
from gyoji.sumo.demand_files import FLOW_TAGS, RATE_ATTRIBUTES, Attributes, read_flow_rate
from gyoji.sumo.importing.configuration import Configuration
from gyoji.sumo.importing.upload import MAX_DEPARTURES, MAX_DURATION_S

_DEFAULT_FLOW_DURATION_S = 86_400  # SUMO's duration for a flow without an end.
_CHUNK_BYTES = 1 << 20


@dataclass
class DepartureStatistics:
    """The time range and the count of the departures in all files of `configuration`."""

    configuration: Configuration
    first_departure_s: float = math.inf
    last_start_s: float = 0.0
    """The latest time at which a single vehicle or person departs, or a flow begins."""
    last_departure_s: float = 0.0
    """The latest time of any departure, including those of flows."""
    before_begin_count: int = 0
    """The elements whose departures all precede the configuration's begin."""
    departure_count: float = 0.0
    """The departures after the option `scale`. A random flow adds its expected value."""

    def add_departure(
        self, file_name: str, tag: str, attributes: Attributes, interval: Attributes
    ) -> float | None:
        """Count a vehicle, person, container or flow.

        Args:
            file_name: The file that contains the element.
            tag: The element's name, one of `DEPARTURE_TAGS`.
            attributes: Its attributes. A flow's inherited `begin` and `end` are added in place.
            interval: The attributes of the enclosing `<interval>`, or an empty dict.

        Returns:
            The time of its first departure in seconds, or None if it waits for a trigger.

        Raises:
            TooLargeError: The demand exceeds `MAX_DEPARTURES`.
        """
        begin_s, is_flow = self.configuration.begin_s, tag in FLOW_TAGS
        if is_flow:
            self._fill_inherited_times(attributes, interval)
        text = attributes.get("begin" if is_flow else "depart")
        start_s = begin_s if text == "begin" else parse_time(text)
        if start_s is None:
            return None
        last_s, count = self._measure_flow(attributes, start_s) if is_flow else (start_s, 1.0)
        if last_s < begin_s:
            self.before_begin_count += 1
        elif start_s < begin_s + MAX_DURATION_S:
            self.first_departure_s = min(self.first_departure_s, start_s)
            self.last_start_s = max(self.last_start_s, start_s)
            self.last_departure_s = max(self.last_departure_s, last_s)
            scale = parse_number(self.configuration.options.get("scale")) or 1
            self.departure_count += max(0, count) * max(1, scale)
            if self.departure_count > MAX_DEPARTURES:
                limit = f"{MAX_DEPARTURES:,} departures"
                raise TooLargeError(f"{file_name}: the demand has over {limit}")
        return start_s

    def _fill_inherited_times(self, flow: Attributes, interval: Attributes) -> None:
        """Set the `begin` and `end` that `flow` inherits from `interval` or the configuration.

        Sorting moves a flow out of its interval, and episodes run without the option `end`.
        """
        flow.setdefault("begin", interval.get("begin", str(self.configuration.begin_s)))
        if "end" in flow or ("number" in flow and RATE_ATTRIBUTES & flow.keys()):
            return
        if "end" in interval:
            flow["end"] = interval["end"]
        elif self.configuration.end_s is not None:
            flow["end"] = str(max(self.configuration.end_s, parse_time(flow["begin"]) or 0))

    def _measure_flow(self, flow: Attributes, start_s: float) -> tuple[float, float]:
        """Return the last departure time of `flow` in seconds, and its departure count.

        The count covers the time from `start_s` to the end of the flow or of the scenario.
        """
        rate, count = read_flow_rate(flow), parse_number(flow.get("number"))
        end_s = parse_time(flow.get("end"))
        if end_s is None:
            end_s = start_s + (count / rate if count and rate else _DEFAULT_FLOW_DURATION_S)
        last_s = end_s
        if end_s > self.configuration.begin_s + MAX_DURATION_S:
            last_s = self.configuration.end_s or start_s + _DEFAULT_FLOW_DURATION_S
        if end_s <= start_s:
            return start_s, count or 0.0
        active_s = min(last_s, self.configuration.end_s or last_s) - start_s
        return last_s, max(0, active_s) * (rate or (count or 0) / (end_s - start_s))


class DepartureSorter:
    """Records the time and byte range of each departure in a file, and sorts the file by time.

    SUMO ignores departures that are out of order, with only a warning.
    """

    def __init__(self) -> None:
        self.unsorted_count = 0
        """The departures that SUMO would ignore."""
        self._times_s, self._start_offsets, self._end_offsets = array("d"), array("q"), array("q")
        self._latest_time_s = -math.inf
        self._vehicle_times_s: dict[str, float] = {}
        self._awaits_vehicle = False

    def start_element(
        self, tag: str, attributes: Attributes, time_s: float | None, offset: int
    ) -> None:
        """Record the start tag of a departure.

        Args:
            tag: The element's name, one of `DEPARTURE_TAGS`.
            attributes: Its attributes.
            time_s: Its departure time, or None if it waits for a trigger. It is then sorted
                first, so that SUMO has loaded it when the trigger occurs.
            offset: The byte offset of the start tag in the written file.
        """
        is_transportable = tag.startswith(("person", "container"))
        self._awaits_vehicle = is_transportable and time_s is None
        self._times_s.append(-math.inf if time_s is None else time_s)
        self._start_offsets.append(offset)
        if time_s is None:
            return
        if not is_transportable:
            self._vehicle_times_s[attributes.get("id", "")] = time_s
        if time_s < self._latest_time_s:
            self.unsorted_count += 1
        elif not attributes.get("line"):  # SUMO allows public transport to be listed early.
            self._latest_time_s = time_s

    def add_child(self, attributes: Attributes) -> None:
        """Record the `attributes` of a child element of the current departure.

        A person or container that starts in a vehicle gets that vehicle's departure time, so that
        it is sorted with the vehicle.
        """
        if self._awaits_vehicle and "lines" in attributes:
            self._times_s[-1] = self._vehicle_times_s.get(attributes["lines"], -math.inf)
            self._awaits_vehicle = False

    def end_element(self, offset: int) -> None:
        """Record that the current departure ends before the byte `offset`."""
        self._end_offsets.append(offset)

    def sort_file(self, path: Path, root_end_offset: int) -> None:
        """Rewrite a file with its definitions first, and then its departures in stable order.

        Args:
            path: The file whose elements were recorded.
            root_end_offset: The byte offset of the root element's end tag.
        """
        starts, ends = self._start_offsets, self._end_offsets
        unsorted_path = path.rename(path.with_suffix(".unsorted"))
        with unsorted_path.open("rb") as source, path.open("wb") as target:
            for start, end in zip([0, *ends], [*starts, root_end_offset], strict=True):
                _copy_bytes(source, target, start, end)
            for index in np.argsort(self._times_s, kind="stable"):
                _copy_bytes(source, target, starts[index], ends[index])
            _copy_bytes(source, target, root_end_offset, unsorted_path.stat().st_size)
        unsorted_path.unlink()


def _copy_bytes(source: IO[bytes], target: IO[bytes], start: int, end: int) -> None:
    """Append the bytes of `source` from the offset `start` up to `end` to `target`."""
    source.seek(start)
    for offset in range(start, end, _CHUNK_BYTES):
        target.write(source.read(min(_CHUNK_BYTES, end - offset)))
