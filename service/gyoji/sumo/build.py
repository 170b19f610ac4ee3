"""Generating SUMO's files from parameters."""

import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree

from gyoji.core.errors import SimulationError
from gyoji.sumo.engine import find_executable, load_libsumo


def element(tag: str, /, *children: Element, **attributes: object) -> Element:
    """Return an XML element named `tag`, with `children` and `attributes`.

    A trailing underscore is removed from a name such as `from_`. Values of None are omitted.
    """
    node = Element(tag, {k.rstrip("_"): str(v) for k, v in attributes.items() if v is not None})
    node.extend(children)
    return node


def format_shape(points: Iterable[tuple[float, float]]) -> str:
    """Return `points`, each (x, y) in metres, as the value of SUMO's `shape` attribute."""
    return " ".join(f"{x:.2f},{y:.2f}" for x, y in points)


def write(path: Path, root: Element) -> Path:
    """Save the XML element `root` to `path`, and return `path`."""
    ElementTree(root).write(path, encoding="utf-8")
    return path


def netconvert(
    directory: Path,
    nodes: Iterable[Element],
    edges: Iterable[Element],
    connections: Iterable[Element] = (),
    options: Mapping[str, object] | None = None,
) -> Path:
    """Build a network without shifting its coordinates, and return its path. Takes about 0.1 s.

    Args:
        directory: Where the input files and the network are written.
        nodes: The `node` elements of SUMO's plain XML format.
        edges: The `edge` elements.
        connections: The `connection` elements.
        options: Further netconvert options by their long names.

    Raises:
        SimulationError: If netconvert fails.
    """
    load_libsumo()  # netconvert needs the same system libraries, and this names a missing one.
    network = directory / "generated.net.xml"
    arguments = {
        "node-files": write(directory / "plain.nod.xml", element("nodes", *nodes)),
        "edge-files": write(directory / "plain.edg.xml", element("edges", *edges)),
        "connection-files": write(
            directory / "plain.con.xml", element("connections", *connections)
        ),
        "output-file": network,
        "offset.disable-normalization": True,
        "no-turnarounds": True,
        "xml-validation": "never",
        **(options or {}),
    }
    command = [str(find_executable("netconvert")), *(f"--{k}={v}" for k, v in arguments.items())]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise SimulationError(f"the network cannot be built: {process.stderr.strip()}")
    return network
