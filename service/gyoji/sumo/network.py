"""Reading a network and its signal programs from SUMO's files, without starting SUMO.

`sumolib.net` is not used: it takes twice the time and 6 to 12 times the memory, and it rejects
programs that SUMO accepts, such as those without an `offset` or with durations as `H:M:S`.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from xml.etree.ElementTree import Element, iterparse

from pydantic import BaseModel, Field

from gyoji.signals.network import Lane, Link, Network
from gyoji.signals.program import Phase, Program, build_default_timing
from gyoji.signals.rules import StageRules
from gyoji.signals.stages import get_phase_kind, get_uncontrollable_reasons
from gyoji.sumo.clock import parse_time
from gyoji.sumo.engine import Setup

_TRUE_VALUES = ("true", "1", "yes", "on", "x", "t")
_LINK_MIN_KEY = re.compile(r"linkMinDur:([0-9]{1,9})")


class SignalReport(BaseModel):
    """Whether one of SUMO's traffic lights can be controlled."""

    id: str
    controllable: bool
    reason: str | None = Field(None, description="Why the signal is uncontrollable, or null.")
    notes: list[str] = Field(
        [], description="How its controller differs from the network file or the defaults."
    )


def read_network(setup: Setup) -> Network:
    """Read the network file of `setup`, and then its additional files, in SUMO's order."""
    flags = {name for name, value in setup.options.items() if value.lower() in _TRUE_VALUES}
    network = Network(are_signals_off="tls.all-off" in flags)
    skipped_functions = ("crossing", "walkingarea") if "no-internal-links" in flags else ()
    for path in (setup.network, *setup.additional):
        for node in _iterate_elements(path):
            # Edge data has `edge` elements too, but without lanes.
            if node.tag == "edge" and len(node) and node.get("function") not in skipped_functions:
                _add_edge(network, node)
            elif node.tag == "connection":
                _add_link(network, node.attrib)
            elif node.tag == "junction" and node.get("type") in ("rail_signal", "rail_crossing"):
                network.railway_signals[node.get("id", "")] = node.attrib["type"]
            elif node.tag == "wautJunction":
                network.scheduled_signals.add(node.get("junctionID", ""))
            elif node.tag == "tlLogic":
                _add_program(network, node.get("id", ""), parse_program(node))
    return network


def parse_program(logic: Element) -> Program:
    """Return the program of the `tlLogic` element `logic`, without its offset."""
    phases = tuple(
        Phase(
            state=phase.get("state", ""),
            duration_s=parse_time(phase.get("duration")) or 0.0,
            max_s=parse_time(phase.get("maxDur")),
            next_indices=tuple(map(int, phase.get("next", "").split())),
            min_s=max(parse_time(phase.get("minDur")) or 0.0, 0.0),
        )
        for phase in logic.iter("phase")
    )
    link_min_s = {
        int(match[1]): parse_time(param.get("value")) or 0.0
        for param in logic.iter("param")
        if (match := _LINK_MIN_KEY.fullmatch(param.get("key", "")))
    }
    program_id, kind = logic.get("programID", "<unknown>"), logic.get("type", "static")
    return Program(program_id, phases, kind, link_min_s=link_min_s)


def inspect_signals(setup: Setup) -> list[SignalReport]:
    """Return a report on every signal of `setup`, sorted by id."""
    network, timing = read_network(setup), build_default_timing(setup.step_s)
    return [
        SignalReport(
            id=signal_id,
            controllable=reason is None,
            reason=reason,
            notes=[] if reason else _list_notes(StageRules(network, signal_id, timing)),
        )
        for signal_id, reason in get_uncontrollable_reasons(network).items()
    ]


def _list_notes(rules: StageRules) -> list[str]:
    phases = rules.stages.program.phases
    replacements_s = {
        (get_phase_kind(phases[index].state), phases[index].duration_s): usable_s
        for index, usable_s in rules.stages.placeholder_replacements_s.items()
    }
    notes = [
        f"its {kind} of {duration_s:.10g} s is taken for a placeholder; "
        f"every policy but uncontrolled uses {usable_s:.10g} s"
        for (kind, duration_s), usable_s in replacements_s.items()
    ]
    if not rules.max_red.is_feasible:
        notes.append(
            "its minimum greens and clearances do not fit the default max_red_s of "
            f"{rules.timing.max_red_s:g} s; its limit is {rules.min_feasible_max_red_s} s"
        )
    return [f"signal {rules.signal_id!r}: {note}" for note in notes]


def _add_edge(network: Network, edge: Element) -> None:
    edge_id, lanes = edge.get("id", ""), edge.findall("lane")
    if edge.get("function") == "crossing":
        network.crossings.add(edge_id)
    network.driving_lane_counts[edge_id] = sum(lane.get("allow") != "pedestrian" for lane in lanes)
    for index, lane in enumerate(lanes):
        length_m, speed_limit = float(lane.get("length", 0)), float(lane.get("speed", 0))
        network.lanes[f"{edge_id}_{index}"] = Lane(edge_id, length_m, speed_limit)


def _add_link(network: Network, attributes: Mapping[str, str]) -> None:
    link = Link(
        from_lane=f"{attributes.get('from')}_{attributes.get('fromLane')}",
        to_lane=f"{attributes.get('to')}_{attributes.get('toLane')}",
        direction=attributes.get("dir", "s"),
        signal_id=attributes.get("tl") or None,
        link_index=int(attributes.get("linkIndex", -1)),
        via_lane=attributes.get("via", ""),
    )
    if link.from_lane not in network.lanes or link.to_lane not in network.lanes:
        return
    if link.signal_id and link.link_index >= 0:
        network.signal_links[link.signal_id].append(link)
    if not link.from_lane.startswith(":") and not link.to_lane.startswith(":"):
        network.outgoing_links[attributes["from"]].append(link)


def _add_program(network: Network, signal_id: str, program: Program) -> None:
    """Make `program` the active program of `signal_id` in `network`.

    A program without phases only amends an earlier program with the same id.
    """
    if program.phases or program.id == "off" or signal_id not in network.programs:
        network.programs[signal_id] = program
    elif program.id == (amended := network.programs[signal_id]).id:
        amended.link_min_s.update(program.link_min_s)


def _iterate_elements(path: Path) -> Iterator[Element]:
    """Yield every element of `path` when it ends, at any depth, since included files are nested."""
    with path.open("rb") as file:
        events = iterparse(file, ("start", "end"))
        _, root = next(events)
        depth = 0
        for event, node in events:
            depth += 1 if event == "start" else -1
            if event == "end":
                yield node
            if depth == 0 and root.tag != "tlLogic":  # A root tlLogic still needs its phases.
                root.clear()
