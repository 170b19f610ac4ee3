"""A policy as a directory: its card, and files whose names determine its kind.

Every read verifies the file, and raises `StorageError` if it is damaged.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from safetensors.numpy import load as load_weights

from gyoji.core.card import Card
from gyoji.core.errors import StorageError
from gyoji.core.policy import Policy
from gyoji.policies.model import CARD_FILE, MODEL_FILE, WEIGHTS_FILE, OnnxPolicy
from gyoji.policies.timing_plan import PLAN_FILE, TimingPlan, annotate_timing_card

KINDS: Mapping[str, Callable[[Card, bytes], Policy]] = {
    MODEL_FILE: OnnxPolicy,
    PLAN_FILE: TimingPlan,
}
"""The constructor of each kind of policy, by its main file's name. It takes that file's content."""


def read_card(directory: Path) -> Card:
    """Return the card in `directory`, with `formats` set from the policy's files."""
    try:
        card = Card.model_validate_json((directory / CARD_FILE).read_bytes())
        card.formats = list_formats(_list_file_names(card, directory))
        card = annotate_timing_card(card, directory)
    except (OSError, ValueError) as error:
        raise _build_damage_error(directory, f"its {CARD_FILE} cannot be read") from error
    return card


def list_formats(file_names: Iterable[str]) -> list[str]:
    """Return the sorted extensions of `file_names` without the card file, for `Card.formats`."""
    return sorted(name.rpartition(".")[2] for name in file_names if name != CARD_FILE)


def compute_digests(files: Mapping[str, bytes]) -> dict[str, str]:
    """Return the SHA-256 hex digest of each of `files` by name, as stored in `Card.sha256`."""
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def read_policy(card: Card, directory: Path) -> Policy:
    """Return the policy that `card` describes, built from its main file in `directory`."""
    name = _get_main_file_name(card, directory)
    return KINDS[name](card, _read_verified_file(card, directory / name))


def read_file(path: Path) -> bytes:
    """Return the content of the policy file `path`, verified against the card beside it."""
    card = read_card(path.parent)
    return path.read_bytes() if path.name == CARD_FILE else _read_verified_file(card, path)


def read_files(directory: Path) -> dict[str, bytes]:
    """Return the content of each file of the policy in `directory` except its card, by name."""
    paths = list_exportable_files(directory).values()
    return {path.name: read_file(path) for path in paths if path.name != CARD_FILE}


def build_policy(card: Card, files: Mapping[str, bytes]) -> Policy:
    """Return the policy that consists of `card` and `files`, which maps names to contents."""
    name = next(name for name in KINDS if name in files)
    return KINDS[name](card, files[name])


def list_exportable_files(directory: Path) -> dict[str, Path]:
    """Return the paths of the policy's files in `directory`, by their unique suffixes."""
    card = read_card(directory)
    names = {CARD_FILE, _get_main_file_name(card, directory), *_list_file_names(card, directory)}
    return {Path(name).suffix: directory / name for name in sorted(names)}


def _list_file_names(card: Card, directory: Path) -> list[str]:
    """Return the names in `card.sha256` or, if it is empty, the file names in `directory`."""
    names = card.sha256 or (path.name for path in directory.glob("[!.]*.*"))
    return [Path(name).name for name in names]


def _get_main_file_name(card: Card, directory: Path) -> str:
    for name in _list_file_names(card, directory):
        if name in KINDS:
            return name
    raise _build_damage_error(directory, f"it has no {' or '.join(KINDS)}")


def _read_verified_file(card: Card, path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        cause = f"its {path.name} cannot be read ({error.strerror})"
        raise _build_damage_error(path.parent, cause) from error
    if path.name in card.sha256:
        is_intact = compute_digests({path.name: content}).items() <= card.sha256.items()
    else:
        is_intact = _is_well_formed(card, path.name, content)
    if not is_intact:
        cause = f"its {path.name} ({len(content):,} bytes) is truncated or corrupt"
        raise _build_damage_error(path.parent, cause)
    return content


def _is_well_formed(card: Card, name: str, content: bytes) -> bool:
    """Return whether `content` parses as the file `name`. Used if `card` has no digests."""
    try:
        if name == WEIGHTS_FILE:
            load_weights(content)
        elif name == MODEL_FILE and card.slow:
            # Loading an upload into the runtime can run its graph, which only a worker may do.
            from gyoji.policies.inspection import parse_self_contained_model

            return bool(parse_self_contained_model(content).opset_import)
        elif name == MODEL_FILE:
            return bool(OnnxPolicy(card, content).session.get_outputs())
        elif name in KINDS:
            KINDS[name](card, content)
    except ImportError:
        raise
    except Exception:  # The parsers' errors have no common base class.
        return False
    return bool(content)


def _build_damage_error(directory: Path, cause: str) -> StorageError:
    name, version = directory.parent.name, directory.name
    policy = f"policy '{name}@{version}'" if version.isdigit() else f"the policy in {directory}"
    return StorageError(f"{policy} is damaged: {cause}; restore the file from a backup")
