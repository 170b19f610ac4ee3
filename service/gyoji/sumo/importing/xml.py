"""Parsing and sanitizing untrusted XML.

Files are streamed as tags, so a file of any size needs little memory. The sanitizer removes every
element, attribute and parameter that could make SUMO read a file, write one or open a connection.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

from lxml import etree

from gyoji.core.errors import InvalidInputError, TooLargeError
from gyoji.sumo.demand_files import Attributes, Element, Tag, read_attributes
from gyoji.sumo.importing.metadata import ChangeLog
from gyoji.sumo.importing.upload import MAX_FILES, MAX_INCLUDE_DEPTH, Upload

DETECTOR_TAGS = {
    *("inductionLoop", "laneAreaDetector", "entryExitDetector", "routeProbe"),
    *("e1Detector", "e2Detector", "e3Detector"),
}
"""Detectors are kept, because signals and calibrators read them. They require an output file."""
INCLUDE_ATTRIBUTES = {"include": "href", "variableSpeedSign": "file", "calibrator": "file"}
"""For each element that loads its children from another file, the attribute with the path."""

_NULL_DEVICE = "NUL"  # SUMO accepts this name on every system.
_HTML_START = re.compile(rb"(?i)[^<]*(<\?[^>]*>\s*)?<(!doctype\s+)?html\b")
_HEADER_BYTES = 1024
_ROOT_TAG_BY_ROLE = {"additional": "additional", "routes": "routes", "weights": "meandata"}
_OUTPUT_TAGS = ("edgeData", "laneData", "timedEvent", "vTypeProbe", "instantInductionLoop")
_DROPPED_ELEMENTS = dict.fromkeys(_OUTPUT_TAGS, "output") | {"poly": "shape", "poi": "shape"}
_PATH_ATTRIBUTE = re.compile(r"(file|output|dest|href)$|.*File$")
_UNSAFE_PARAMETER = re.compile(
    r"(^|[._-])(files?|output|path)$|File$|Images$"
    # Devices that only record. The SSM device writes a file even if none is configured.
    r"|(^has|device)\.(ssm|fcd|fcd-replay|btsender|btreceiver|tripinfo|vehroute|example)\."
)
_PLATOONING_PARAMETER_PREFIX = "carFollowModel.cc"
_SAFE_VALUE_PATTERNS = {
    # PHEMlight derives a file name from the emission class.
    "emissionClass": re.compile(r"([\w+-]+/)?[\w+-][\w.+<>=() -]*"),
    # PROJ loads grids and definitions from paths and URLs.
    "projParameter": re.compile(
        r"(?i)(\+nadgrids=@null|\+init=epsg:\d+|(?!grids|file|model|init)[\w\s+=.,:!-])*+"
    ),
}
_FALLBACK_VALUES = {"projParameter": "!"}


def read_elements(upload: Upload, name: str) -> Iterator[tuple[bool, str, Element]]:
    """Parse the file `name` of `upload` incrementally.

    Yields:
        `(is_start, local_name, element)` at the start and at the end of each element. The element
        is cleared after its end.

    Raises:
        InvalidInputError: The file is HTML, is not well-formed, or declares entities.
    """
    with upload.open_file(name) as stream:
        if _HTML_START.match(stream.read(_HEADER_BYTES)):
            raise InvalidInputError(
                f"{name}: is an HTML page, not a SUMO file; download the raw file"
            )
        stream.seek(0)
        events = etree.iterparse(
            stream, ("start", "end"), resolve_entities=False, remove_comments=True, remove_pis=True
        )
        try:
            for index, (event, element) in enumerate(events):
                if index == 0:
                    _reject_entities(name, element)
                yield event == "start", element.tag.rpartition("}")[2], element
                if event == "end" and (parent := element.getparent()) is not None:
                    element.clear()
                    del parent[: parent.index(element)]
        except etree.XMLSyntaxError as error:
            causes = (f"line {entry.line}: {entry.message}" for entry in events.error_log)
            cause = next(causes, error.msg)
            raise InvalidInputError(f"{name}: is not valid XML: {cause.strip()}") from None


def read_tags(upload: Upload, name: str) -> Iterator[Tag]:
    """Yield the tags of the file `name` of `upload`, without text, comments or namespaces."""
    for is_start, tag, element in read_elements(upload, name):
        yield tag, read_attributes(element) if is_start else None


def read_root_tag(upload: Upload, name: str) -> str:
    """Return the name of the root element of the file `name` of `upload`."""
    return next(read_elements(upload, name))[1]


def _reject_entities(name: str, root: Element) -> None:
    """Raise `InvalidInputError` if the file `name`, whose root is `root`, declares entities."""
    dtd = root.getroottree().docinfo.internalDTD
    if dtd is not None and dtd.entities():  # type: ignore[attr-defined]  # Missing from the stubs.
        raise InvalidInputError(
            f"{name}: declares XML entities, which are not allowed; replace them with their "
            'values, or use <include href="…"/>'
        )


class XmlSanitizer:
    """Streams the files of `upload` with includes expanded, and without any path or address.

    Everything that it removes is recorded in `change_log`.
    """

    def __init__(self, upload: Upload, change_log: ChangeLog) -> None:
        self._upload = upload
        self._change_log = change_log
        self._include_count = 0

    def read_document(self, name: str, role: str) -> Iterator[Tag]:
        """Yield the safe tags of a file, inside the standard root element for its role.

        SUMO accepts any element as a root, including an include or one that is dropped here.

        Args:
            name: The name of the file in the upload.
            role: `network`, `additional`, `weights` or `routes`.

        Raises:
            InvalidInputError: The XML is invalid, an include is missing or cyclic, or a parameter
                is unsupported.
            TooLargeError: The files exceed a limit on size or on includes.
        """
        if root := _ROOT_TAG_BY_ROLE.get(role):
            yield root, {}
        yield from self._read_safe_tags(name, role, ())
        if root:
            yield root, None

    def _read_safe_tags(self, name: str, role: str, parents: tuple[str, ...]) -> Iterator[Tag]:
        """Yield the safe tags of the file `name`. `parents` is the chain of files including it."""
        self._upload.charge_size_limit(name)
        is_emitted: list[bool] = []  # For each open element, whether its own tags are yielded.
        dropped_depth = 0
        for tag, attributes in read_tags(self._upload, name):
            if dropped_depth:
                dropped_depth += -1 if attributes is None else 1
            elif attributes is None:
                if is_emitted.pop():
                    yield tag, None
            elif not is_emitted and _is_wrapper(tag, attributes, role, is_included=bool(parents)):
                is_emitted.append(False)
            elif description := _describe_dropped_element(tag, attributes):
                self._change_log.record_dropped(f"{name}: {description}")
                dropped_depth = 1
            else:
                if tag == "param":
                    _reject_platooning_parameter(name, attributes.get("key", ""))
                is_emitted.append(tag != "include")
                reference = attributes.pop(INCLUDE_ATTRIBUTES.get(tag, ""), None)
                if is_emitted[-1]:
                    self._strip_unsafe_attributes(name, tag, attributes)
                    yield tag, attributes
                if reference:
                    yield from self._expand_include(reference, role, (*parents, name))

    def _expand_include(self, reference: str, role: str, parents: tuple[str, ...]) -> Iterator[Tag]:
        """Return the safe tags of the file that the last of `parents` includes as `reference`."""
        name = self._upload.require_file(reference, parents[-1])
        if name in parents:
            raise InvalidInputError(f"{name}: includes itself: {' → '.join((*parents, name))}")
        self._include_count += 1
        if self._include_count > MAX_FILES or len(parents) > MAX_INCLUDE_DEPTH:
            raise TooLargeError(
                f"{parents[0]}: at most {MAX_FILES:,} includes are allowed, "
                f"nested at most {MAX_INCLUDE_DEPTH} deep"
            )
        return self._read_safe_tags(name, role, parents)

    def _strip_unsafe_attributes(self, name: str, tag: str, attributes: Attributes) -> None:
        """Remove every path from the `attributes` of the element `tag` in the file `name`."""
        for key in _filter_path_attributes(tuple(attributes)):
            if key in _SAFE_VALUE_PATTERNS and _SAFE_VALUE_PATTERNS[key].fullmatch(attributes[key]):
                continue
            if attributes.pop(key) not in ("", _NULL_DEVICE):
                self._change_log.record_dropped(f"{name}: the file path in <{tag} {key}=…>")
            if key in _FALLBACK_VALUES:
                attributes[key] = _FALLBACK_VALUES[key]
        if tag in DETECTOR_TAGS:
            attributes["file"] = _NULL_DEVICE


@lru_cache(maxsize=4096)
def _filter_path_attributes(keys: tuple[str, ...]) -> list[str]:
    """Return the attribute names in `keys` whose values SUMO may use as a path."""
    return [key for key in keys if key in _SAFE_VALUE_PATTERNS or _PATH_ATTRIBUTE.match(key)]


def _is_wrapper(root: str, attributes: Attributes, role: str, *, is_included: bool) -> bool:
    """Return whether the element `root`, with `attributes`, only groups a file's elements."""
    if role == "network" and not is_included:
        return False
    # In a weight file, <edgeData> contains the input and defines no output.
    return not attributes or (role == "weights" and root in _DROPPED_ELEMENTS)


def _reject_platooning_parameter(name: str, key: str) -> None:
    """Raise `InvalidInputError` if the parameter `key` in the file `name` is for the model CC.

    Such a parameter is unsafe to pass to SUMO, and dropping it would change the traffic.
    """
    if key.strip().startswith(_PLATOONING_PARAMETER_PREFIX):
        raise InvalidInputError(
            f"{name}: the parameter {key[:80]} is not supported: the platooning "
            'model CC can load files; remove it, or use carFollowModel="CACC"'
        )


def _describe_dropped_element(tag: str, attributes: Attributes) -> str | None:
    """Return the report's text for an element `tag` that is dropped whole, or None to keep it."""
    if tag == "param" and _UNSAFE_PARAMETER.search(key := attributes.get("key", "").strip()):
        return f"the parameter {key[:80]}"
    return f"the {_DROPPED_ELEMENTS[tag]} <{tag}>" if tag in _DROPPED_ELEMENTS else None
