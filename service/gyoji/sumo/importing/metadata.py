"""The metadata of an imported scenario: its manifest, and the report for its user."""

from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field

from gyoji.core.errors import EnvExpiredError
from gyoji.sumo.engine import Setup
from gyoji.sumo.network import SignalReport

_MANIFEST_FILE = "manifest.json"
_MAX_REPORT_LINES = 100
_MAX_LISTED_NAMES = 30


class Manifest(BaseModel):
    """The files and options of an imported scenario.

    File names are relative to the scenario's directory, so the directory can be moved.
    """

    model_config = ConfigDict(frozen=True)

    network: str
    routes: tuple[str, ...] = ()
    additional: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()
    begin_s: float = 0.0
    end_s: float
    """In simulation time, so an episode lasts `end_s - begin_s`."""
    step_s: float = 1.0
    options: dict[str, str] = {}

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read the manifest of the scenario in `directory`.

        Raises:
            EnvExpiredError: The scenario has been removed.
        """
        try:
            return cls.model_validate_json((directory / _MANIFEST_FILE).read_bytes())
        except FileNotFoundError:
            raise EnvExpiredError("the scenario has been removed") from None

    def write_file(self, directory: Path) -> None:
        """Write the manifest to `directory`, which contains the files that it lists."""
        (directory / _MANIFEST_FILE).write_text(self.model_dump_json(indent=2), encoding="utf-8")

    def select_files(self, names: Collection[str]) -> Self:
        """Return a copy that lists only the route, additional and weight files in `names`."""
        roles = {"routes": self.routes, "additional": self.additional, "weights": self.weights}
        selected = {role: tuple(n for n in files if n in names) for role, files in roles.items()}
        return self.model_copy(update=selected)

    def to_setup(self, directory: Path) -> Setup:
        """Return the `Setup` with which SUMO loads the scenario from `directory`."""
        return Setup(
            network=directory / self.network,
            routes=tuple(directory / name for name in self.routes),
            additional=tuple(directory / name for name in self.additional),
            begin_s=self.begin_s,
            step_s=self.step_s,
            weights=tuple(directory / name for name in self.weights),
            options=self.options,
        )


class Report(BaseModel):
    """The contents of an imported scenario, and how it differs from the upload."""

    configuration: str | None = Field(description="The configuration file that was used, if any.")
    files: list[str] = Field(description="The uploaded files that the scenario uses.")
    begin_s: float
    end_s: float
    step_s: float
    options: dict[str, str] = Field(description="The SUMO options that were kept.")
    vehicles: int = Field(description="The vehicles scheduled before `end_s`, for one seed.")
    persons: int = Field(description="The persons scheduled before `end_s`, for one seed.")
    signals: list[SignalReport]
    left_out: list[str] = Field(description="Options, outputs and files that were dropped.")
    notes: list[str] = Field(description="Other changes, and warnings.")


class ChangeLog:
    """Collects the lines of a report's `left_out` and `notes` during an import."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self._dropped: Counter[str] = Counter()

    def record_dropped(self, description: str) -> None:
        """Record that the option, element or file described by `description` was dropped."""
        self._dropped[description] += 1

    def list_dropped(self) -> list[str]:
        """Return each description in order of first occurrence, with its count if it repeats."""
        lines = [text + (f" ({n:,} times)" if n > 1 else "") for text, n in self._dropped.items()]
        return shorten_list(lines)


def format_names(names: Iterable[str]) -> str:
    """Join the first 30 of `names` with commas, and append the number of omitted names."""
    return ", ".join(shorten_list(list(names), _MAX_LISTED_NAMES))


def shorten_list(items: list[str], max_count: int = _MAX_REPORT_LINES) -> list[str]:
    """Return the first `max_count` of `items`, followed by the number of omitted items, if any."""
    omitted_count = len(items) - max_count
    return items if omitted_count <= 0 else [*items[:max_count], f"and {omitted_count:,} more"]
