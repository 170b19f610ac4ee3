"""The options, parsers and output functions that the commands share."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic_core import to_json
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from gyoji.core.errors import InvalidInputError

if TYPE_CHECKING:
    from gyoji.core.card import Scores  # Imports numpy.

ScenarioArgument = Annotated[str, typer.Argument(help="See `gyoji scenarios list`.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Set a scenario parameter to a JSON value."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print only JSON.")]
WorkersOption = Annotated[
    int | None, typer.Option(min=1, help="Concurrent simulations. Default: one per core.")
]
RayOption = Annotated[
    str | None, typer.Option("--ray", metavar="ADDRESS", help="Simulate on this Ray cluster.")
]

# Users' text is not interpreted as markup, and lines are not wrapped in a pipe or a log.
_create_console = partial(Console, markup=False, highlight=False, emoji=False, soft_wrap=True)
stdout, stderr = _create_console(), _create_console(stderr=True)


def create_app() -> typer.Typer:
    """Return a Typer app for one command or for a group of subcommands."""
    return typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
    )


def parse_value(text: str) -> object:
    """Parse `text` as JSON, or read the JSON file `@FILE`. Any other text is returned as it is.

    Raises `InvalidInputError` if the file cannot be read or parsed.
    """
    if text.startswith("@"):
        try:
            return json.loads(Path(text[1:]).read_bytes())
        except (OSError, ValueError) as error:
            raise InvalidInputError(f"{text[1:]} cannot be read as JSON: {error}") from None
    try:
        return json.loads(text)
    except ValueError:
        return text


def parse_assignments(option: str, assignments: Iterable[str] | None) -> dict[str, object]:
    """Return the `KEY=VALUE` strings `assignments` as a dict of parsed values.

    Raises `InvalidInputError`, naming the flag `option`, if a string has no `=`.
    """
    values = {}
    for assignment in assignments or ():
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InvalidInputError(f"{option}: expected KEY=VALUE, not {assignment!r}")
        values[key] = parse_value(text)
    return values


@contextlib.contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` inside the context to an `InvalidInputError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise InvalidInputError(f"{path} cannot be written: {error.strerror or error}") from None


def check_output(option: str, path: Path | None, suffixes: Sequence[str] = ()) -> None:
    """Validate an output path before the work that produces its content starts.

    Args:
        option: The flag to name in the error.
        path: The output file, or None if the flag was omitted.
        suffixes: The allowed suffixes, or empty to allow any.

    Raises:
        InvalidInputError: `path` cannot be written, or has another suffix.
    """
    if path is None:
        return
    with translate_write_errors(path):
        writable = os.access(path if path.exists() else path.parent, os.W_OK)
        if path.is_dir() or not path.parent.is_dir() or not writable:
            raise InvalidInputError(f"{option}: {path} is not a file in a writable directory")
    if suffixes and path.suffix.lower() not in suffixes:
        raise InvalidInputError(
            f"{option}: the file's name must end in one of {', '.join(suffixes)}"
        )


def create_progress_bar() -> Progress:
    """Return a transient progress bar on standard error, which is shown only in a terminal."""
    return Progress(console=stderr, transient=True, disable=not stderr.is_terminal)


def print_json(value: object) -> None:
    """Print `value`, which is plain data or pydantic models, as indented JSON."""
    sys.stdout.write(to_json(value, indent=2).decode() + "\n")


def print_result(message: str, value: object, as_json: bool) -> None:
    """Print `value` as JSON if `as_json` is set, and otherwise print `message`."""
    if as_json:
        print_json(value)
    else:
        stdout.print(message)


def print_card_scores(scores: Scores) -> None:
    """Print the `scores` of a policy's card as a table."""
    print_table(["metric", f"mean of {len(scores.seeds)} unseen episodes"], scores.metrics.items())


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` under the headings `columns`. Long cells are wrapped, never truncated."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        table.add_column(Text(column), overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    (stdout if stdout.is_terminal else Console(width=1000)).print(table)
