"""Reading which files of an upload make up the scenario, and which options it runs with.

SUMO never loads a user's configuration file: its command line is built from what is read here.
Each option is kept (options.txt), dropped (dropped_options.txt) or rejected.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache, partial
from pathlib import Path

from gyoji.core.errors import InvalidInputError
from gyoji.sumo.clock import parse_time
from gyoji.sumo.importing.file_types import find_included_files, has_dependencies, infer_role
from gyoji.sumo.importing.metadata import ChangeLog, format_names
from gyoji.sumo.importing.upload import MAX_STEP_S, MIN_STEP_S, Upload, is_configuration
from gyoji.sumo.importing.xml import read_elements

FILE_OPTIONS = {
    "network": ("net-file", "net", "n"),
    "additional": ("additional-files", "additional", "a"),
    "weights": ("weight-files", "weights", "w"),
    "routes": ("route-files", "routes", "r"),
}
"""Each file role, in SUMO's loading order, and the names of the option that lists its files."""

_ROLE_BY_OPTION = {name: role for role, names in FILE_OPTIONS.items() for name in names}
_MAX_COMMAS_IN_FILE_NAME = 8
_SEED_OPTIONS = ("random", "abs-rand", "seed", "srand")
_THREAD_OPTIONS = ("threads", "device.rerouting.threads", "routing-threads")
_DROP_REASONS = dict.fromkeys(_SEED_OPTIONS, ": each episode has its own seed")
_DROP_REASONS |= dict.fromkeys(_THREAD_OPTIONS, ": episodes would not be reproducible")


@dataclass(frozen=True)
class _Restriction:
    """Why an option is unsupported, unless its value matches `supported_pattern`."""

    reason: str
    supported_pattern: str = ""


_REPLAY_RESTRICTION = _Restriction(
    "replayed trajectories do not react to signals; remove the option, and define the vehicles "
    "in a route file"
)
RESTRICTED_OPTIONS = {
    "mesosim": _Restriction(
        "signal control needs the microscopic model; remove the option to run the scenario with it",
        "(?i)false|f|no|off|0|-",
    ),
    "load-state": _Restriction(
        "a saved state does not restore a run exactly; remove the option, and set begin early "
        "enough for the route files to fill the network"
    ),
    "pedestrian.model": _Restriction(
        "only SUMO's built-in models can run; set it to striping or nonInteracting",
        "striping|nonInteracting",
    ),
    "device.fcd-replay.files": _REPLAY_RESTRICTION,
    "device.fcd-replay.file": _REPLAY_RESTRICTION,
}


@dataclass
class Configuration:
    """A scenario as the upload describes it."""

    name: str | None = None
    """The name of the configuration file, or None if the configuration was inferred."""
    files: dict[str, list[str]] = field(default_factory=lambda: {r: [] for r in FILE_OPTIONS})
    """The names of the uploaded files, by role."""
    begin_s: float = 0.0
    end_s: float | None = None
    step_s: float = 1.0
    options: dict[str, str] = field(default_factory=dict)
    """The kept options by their long names, without those for files and times."""


def load_configuration(upload: Upload, config: str | None, change_log: ChangeLog) -> Configuration:
    """Read a configuration file, or infer the configuration from the files if there is none.

    Args:
        upload: The uploaded files.
        config: The name of the configuration file, with or without `.sumocfg`. It is required only
            if the upload has several.
        change_log: Records the options that are dropped.

    Raises:
        InvalidInputError: The choice of files is missing or ambiguous, or an option is invalid.
    """
    names = [name for name in upload.provided_names if is_configuration(name)]
    if config:
        name = upload.find_file(config) or upload.find_file(f"{config}.sumocfg")
        if name is None:
            raise InvalidInputError(
                f"config: {config[:300]!r} is not in the upload, whose configurations are: "
                f"{format_names(names) or 'none'}"
            )
        names = [name]
    if len(names) > 1:
        raise InvalidInputError(
            f"config: the upload has several configurations; choose one of {format_names(names)}"
        )
    return _read_file(upload, names[0], change_log) if names else _infer_configuration(upload)


@cache
def read_option_names(file_name: str) -> dict[str, str]:
    """Map every name and synonym in the option list `file_name` to the option's long name."""
    lines = Path(__file__).with_name(file_name).read_text().splitlines()
    return {name: line.split()[0] for line in lines if line[0] != "#" for name in line.split()}


def _read_file(upload: Upload, name: str, change_log: ChangeLog) -> Configuration:
    """Read and validate the configuration file `name` of `upload`."""
    configuration = Configuration(name)
    for is_start, option, element in read_elements(upload, name):
        value = (element.get("value") or element.get("v") or element.text or "").strip()
        if is_start or len(element) or not value:
            continue
        if role := _ROLE_BY_OPTION.get(option):
            configuration.files[role] = list(dict.fromkeys(_split_file_list(upload, value, name)))
        elif long_name := _resolve_option(name, option, value):
            configuration.options[long_name] = value
        else:
            change_log.record_dropped(f"{name}: option {option}{_DROP_REASONS.get(option, '')}")
    if len(configuration.files["network"]) != 1:
        raise InvalidInputError(
            f'{name}: must name one network, as in <net-file value="a.net.xml"/>'
        )
    _extract_times(configuration)
    return configuration


def _split_file_list(upload: Upload, value: str, referrer: str) -> Iterator[str]:
    """Split the file list `value`, and yield the name in `upload` of each file.

    Paths are relative to the file `referrer`. A comma separates two names, unless it is part of the
    name of an uploaded file.
    """
    parts = value.split(",")
    while parts:
        counts = range(1, min(len(parts), _MAX_COMMAS_IN_FILE_NAME + 1) + 1)
        count = next((n for n in counts if upload.find_file(",".join(parts[:n]), referrer)), 1)
        reference, parts = ",".join(parts[:count]).strip(), parts[count:]
        if reference:
            yield upload.require_file(reference, referrer)


def _resolve_option(name: str, option: str, value: str) -> str | None:
    """Return the long name of `option` if it is kept, or None if it cannot change the traffic.

    `name` is the configuration file, for error messages.

    Raises:
        InvalidInputError: `option` is unknown or `value` is unsupported.
    """
    kept, dropped = read_option_names("options.txt"), read_option_names("dropped_options.txt")
    restriction = RESTRICTED_OPTIONS.get(option)
    if restriction and not re.fullmatch(restriction.supported_pattern, value):
        raise InvalidInputError(
            f"{name}: option {option}={value[:80]!r} is not supported: {restriction.reason}"
        )
    if option in kept:
        if "$" in value:  # SUMO would substitute the server's environment variables.
            raise InvalidInputError(f"{name}: {option} must be a plain value, not {value[:80]!r}")
        return kept[option]
    if restriction or option in dropped:
        return None
    matches = get_close_matches(option[:80], [*kept, *dropped, *RESTRICTED_OPTIONS], 1)
    raise InvalidInputError(
        f"{name}: SUMO has no option {option[:80]!r}; remove or correct it"
        + "".join(f" (did you mean {match!r}?)" for match in matches)
    )


def _extract_times(configuration: Configuration) -> None:
    """Move `begin`, `end` and `step-length` from the options of `configuration` to its fields."""
    name = configuration.name

    def pop_time(option: str, default: str) -> float:
        text = configuration.options.pop(option, default)
        if (time_s := parse_time(text)) is None:
            raise InvalidInputError(f"{name}: {option} must be seconds or H:M:S, not {text[:80]!r}")
        return round(time_s, 3)

    begin_s, end_s = pop_time("begin", "0"), pop_time("end", "-1")
    step_s = pop_time("step-length", "1")
    if begin_s < 0:
        raise InvalidInputError(f"{name}: begin must be 0 or more, not {begin_s:.10g} s")
    if 0 <= end_s <= begin_s:
        raise InvalidInputError(
            f"{name}: end must come after begin, but end is {end_s:.10g} s and begin is "
            f"{begin_s:.10g} s"
        )
    if not MIN_STEP_S <= step_s <= MAX_STEP_S:
        raise InvalidInputError(
            f"{name}: step-length must be {MIN_STEP_S:g} to {MAX_STEP_S:g} s, not {step_s:g} s"
        )
    configuration.begin_s, configuration.step_s = begin_s, step_s
    configuration.end_s = None if end_s < 0 else end_s


def _infer_configuration(upload: Upload) -> Configuration:
    """Assign the files of `upload` to roles by their content, with definitions first."""
    configuration = Configuration()
    roles = {name: role for name in upload.provided_names if (role := infer_role(upload, name))}
    included = find_included_files(upload, [n for n, role in roles.items() if role != "network"])
    for name, role in roles.items():
        if name not in included:
            configuration.files[role].append(name)
    networks = configuration.files["network"]
    if len(networks) > 1:
        raise InvalidInputError(
            f"the upload has several networks: {format_names(networks)}; "
            "upload only one, or add a .sumocfg that names one"
        )
    if not networks:
        raise InvalidInputError(
            "the upload has neither a .sumocfg nor a network (.net.xml); "
            f"it contains {format_names(upload.provided_names) or 'no files'}"
        )
    for role in ("additional", "routes"):
        configuration.files[role].sort(key=partial(has_dependencies, upload))
    return configuration
