"""Fixed signal times as a stored policy.

`PLAN_FILE` is an additional file that plain SUMO can load. `SHEET_FILE` is the timing sheet, which
also records whether the search improved on the network's own programs.
"""

import csv
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import fromstring, indent, tostring

from gyoji.core.card import Card
from gyoji.core.errors import ConflictError, InvalidInputError
from gyoji.core.policy import Driver, Policy
from gyoji.core.task import Task
from gyoji.signals.plans import fit_program
from gyoji.signals.program import Program
from gyoji.sumo.build import element
from gyoji.sumo.network import parse_program
from gyoji.traffic.signal_agents import get_signal_agents

PLAN_FILE, SHEET_FILE = "plan.xml", "plan.csv"
SOURCE_SEARCH, SOURCE_NETWORK = "search", "network"
"""The values of the sheet's `source` column."""
KIND_UNCHANGED = "unchanged"
"""The sheet's `kind` of a signal for which the plan file has no program."""
NO_IMPROVEMENT = "No plan beat the network's own programs"

_FORMATS_WITHOUT_PLAN = ("json", "safetensors")


class TimingPlan(Policy):
    """A policy that runs the fixed-time programs in the SUMO additional file `xml`.

    A signal that `xml` omits keeps its own program. `card` describes the policy.
    """

    def __init__(self, card: Card, xml: bytes) -> None:
        self.card = card
        self._programs = {
            node.attrib["id"]: replace(parse_program(node), offset_s=float(node.attrib["offset"]))
            for node in fromstring(xml)
        }

    def driver(self, task: Task) -> Driver:
        """Return a driver that runs the programs, adjusted to the signal timing rules of `task`.

        Raises:
            InvalidInputError: A program lacks a stage of its signal.
        """
        agents, plans = get_signal_agents(task), []
        for controller in agents.controllers:
            plan = fit_program(controller.rules, self._programs.get(controller.signal_id))
            if plan is None:
                raise InvalidInputError(
                    f"policy {self.card.ref!r} was made for another network: "
                    f"signal {controller.signal_id!r} has other phases here"
                )
            plans.append(plan)
        return agents.run_programs(plans)


def serialize_programs(programs: Mapping[str, Program]) -> bytes:
    """Return a SUMO additional file that contains `programs`, which are keyed by signal id."""
    root = element("additional", *(program.to_xml(signal) for signal, program in programs.items()))
    indent(root)
    return bytes(tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def annotate_timing_card(card: Card, directory: Path) -> Card:
    """Return `card` annotated with whether the timing search improved on the network's programs.

    The outcome is read from the timing sheet in `directory`, so it stays correct for files that
    `--from` keeps unchanged. Without a readable sheet, `card` is returned unchanged.
    """
    try:
        with (directory / SHEET_FILE).open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
    except FileNotFoundError, UnicodeDecodeError, csv.Error:  # A policy runs without its sheet.
        return card
    unchanged = [row.get("kind") == KIND_UNCHANGED for row in rows]
    sources = {row.get("source") for row in rows}  # A stored sheet may lack the column.
    if not any(unchanged) and SOURCE_NETWORK not in sources:
        return card.model_copy(update={"improved": True if SOURCE_SEARCH in sources else None})
    formats = [name for name in card.formats if name in _FORMATS_WITHOUT_PLAN or not all(unchanged)]
    description = f"{NO_IMPROVEMENT} on {card.scenario}, so this policy runs those programs."
    return card.model_copy(
        update={"improved": False, "description": description, "formats": formats}
    )


def check_timing_export(card: Card, suffix: str) -> None:
    """Raise `ConflictError` if exporting as `suffix` requires signal times that `card` lacks."""
    has_no_times = card.improved is False and "xml" not in card.formats
    if has_no_times and suffix.removeprefix(".") not in _FORMATS_WITHOUT_PLAN:
        raise ConflictError(
            f"policy {card.ref!r} has no signal times to export as {suffix!r}. {card.description}"
        )
