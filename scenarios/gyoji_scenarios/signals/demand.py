"""Computing the turning flows of a scenario before an episode runs.

duarouter expands and routes plain demand quickly. Any other demand, such as a calibrator's or a
rerouter's, is measured in a run of SUMO in which no signal or queue delays traffic.
"""

import os
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from gyoji.core.errors import SimulationError
from gyoji.signals.plans import TurningFlows
from gyoji.sumo.clock import parse_number
from gyoji.sumo.demand_files import (
    DEPARTURE_TAGS,
    Element,
    read_attributes,
    read_flow_rate,
    read_nodes,
)
from gyoji.sumo.engine import Setup, find_executable

_SHARED_OPTIONS = {
    *("net-file", "route-files", "additional-files", "begin"),
    *("junction-taz", "no-warnings", "xml-validation"),
}
"""The options of SUMO's command line that duarouter needs too."""
_ROUTING_OPTION_PREFIXES = ("device.", "weights.", "mapmatch.", "persontrip.", "replay-rerouting")
_SIMULATED_ELEMENTS = {"calibrator", "rerouter", "vaporizer", "taz", "personTrip", "preference"}
_SIMULATED_ATTRIBUTES = {
    *("scale", "repeat", "departEdge", "arrivalEdge", "jump", "refId", "probabilities"),
}
"""duarouter ignores these elements and attributes, or reads them differently from SUMO."""
_FREE_FLOW_OPTIONS = {
    "tls.all-off": "true",
    "time-to-teleport": "1",
    "time-to-teleport.remove": "false",
    "collision.action": "none",
    "intermodal-collision.action": "none",
    "max-depart-delay": "",
    "pedestrian.model": "nonInteracting",
    "vehroute-output.last-route": "true",
    "vehroute-output.exit-times": "true",
    "vehroute-output.intended-depart": "true",
    "vehroute-output.write-unfinished": "true",
}
# SUMO's option `end` would change flows that have no end, and this process may hold a simulation.
_SIMULATION_SCRIPT = """
import sys, libsumo
libsumo.start(["sumo", *sys.argv[2:]])
libsumo.simulation.step(float(sys.argv[1]))
libsumo.close()
"""


def compute_turning_flows(setup: Setup, horizon_s: float, cache_directory: Path) -> TurningFlows:
    """Return the turning flows, in vehicles per hour, of the demand in `setup`.

    Only the departures within `horizon_s` count. The routes are cached in `cache_directory`.

    Raises:
        SimulationError: SUMO cannot run the demand.
    """
    routed_path = cache_directory / "demand.rou.xml"
    simulated_path = cache_directory / "simulated-demand.rou.xml"
    end_s = setup.begin_s + horizon_s
    if not routed_path.exists() and not simulated_path.exists():
        is_routed = _is_plain_demand(setup) and _route_demand(setup, end_s, routed_path)
        if not is_routed:
            _simulate_demand(setup, end_s, simulated_path)
    if routed_path.exists():
        routes_path, scale, calibrator_edges = routed_path, float(setup.options.get("scale", 1)), {}
    else:
        routes_path, scale, calibrator_edges = simulated_path, 1, _read_calibrator_edges(setup)
    counts: Counter[tuple[str, str]] = Counter()
    demand_span_s = min(horizon_s, 60.0)  # An episode may continue long after the last departure.
    for vehicle in _read_elements(routes_path, "vehicle"):
        for route in vehicle.iter("route"):
            counts.update(pairwise(_read_driven_edges(vehicle, route, calibrator_edges)))
        # A departure that waits for a passenger has no time.
        demand_span_s = max(
            demand_span_s, (parse_number(vehicle.get("depart")) or 0) - setup.begin_s
        )
    per_hour = scale * 3600 / demand_span_s
    return {turn: count * per_hour for turn, count in counts.items()}


def _is_plain_demand(setup: Setup) -> bool:
    """Return whether duarouter would produce the same demand from `setup` as SUMO does."""
    if setup.weights or any(name.startswith(_ROUTING_OPTION_PREFIXES) for name in setup.options):
        return False
    for path in (*setup.additional, *setup.routes):
        tags = _SIMULATED_ELEMENTS | (DEPARTURE_TAGS if path in setup.additional else set())
        for node in read_nodes(path):
            if isinstance(node, tuple):
                if node[0] in tags:
                    return False
            elif any(part.tag in tags or _requires_simulation(part) for part in node.iter()):
                return False
    return True


def _requires_simulation(node: Element) -> bool:
    attributes = read_attributes(node)
    is_endless_flow = node.tag == "flow" and "end" not in attributes
    return (
        not _SIMULATED_ATTRIBUTES.isdisjoint(attributes)
        or attributes.get("key") == "has.taxi.device"
        or (is_endless_flow and not read_flow_rate(attributes))
    )


def _route_demand(setup: Setup, end_s: float, output_path: Path) -> bool:
    """Write duarouter's routes to `output_path`, and return whether it succeeded."""
    command = [
        str(find_executable("duarouter")),
        *(x for x in _list_arguments(setup) if x[2:].partition("=")[0] in _SHARED_OPTIONS),
        *(f"--end={end_s}", "--alternatives-output=NUL", "--skip-new-routes", "--ignore-errors"),
    ]
    return _run_command(command, setup, "output-file", output_path) is None


def _simulate_demand(setup: Setup, end_s: float, output_path: Path) -> None:
    """Write the routes that vehicles drive in free flow to `output_path`."""
    # The mesoscopic model is several times faster, but applies a lane's calibrator to its edge.
    has_lane_calibrator = any(node.get("lane") for node in _read_calibrators(setup))
    for mesosim in ("false",) if has_lane_calibrator else ("true", "false"):
        options = {**setup.options, **_FREE_FLOW_OPTIONS, "mesosim": mesosim}
        arguments = _list_arguments(replace(setup, options=options))
        command = [sys.executable, "-P", "-c", _SIMULATION_SCRIPT, str(end_s), *arguments]
        if not (failure := _run_command(command, setup, "vehroute-output", output_path)):
            return
    raise SimulationError(f"the demand cannot be measured: {failure}")


def _list_arguments(setup: Setup) -> list[str]:
    return setup.build_arguments(0, setup.network.parent.resolve())


def _run_command(
    command: list[str], setup: Setup, output_option: str, output_path: Path
) -> str | None:
    """Run `command` in the directory of the network, and return the cause if it fails."""
    # Episodes share the output directory, so each writes under its own name.
    partial_path = output_path.with_name(f"{os.getpid()}-{output_path.name}")
    directory = setup.network.parent.resolve()
    output = f"--{output_option}={os.path.relpath(partial_path.resolve(), directory)}"
    process = subprocess.run([*command, output], capture_output=True, text=True, cwd=directory)
    if process.returncode:
        # An indented line is a frame of a traceback.
        lines = [x for x in process.stderr.splitlines() if not x.startswith((" ", "Traceback"))]
        return " ".join(lines).strip() or f"SUMO exited with status {process.returncode}"
    partial_path.replace(output_path)
    return None


def _read_elements(path: Path, tag: str) -> Iterator[Element]:
    return (node for node in read_nodes(path) if not isinstance(node, tuple) and node.tag == tag)


def _read_calibrators(setup: Setup) -> Iterator[Element]:
    return (node for path in setup.additional for node in _read_elements(path, "calibrator"))


def _read_calibrator_edges(setup: Setup) -> dict[str, str]:
    return {
        node.get("id", ""): node.get("edge") or node.get("lane", "").rpartition("_")[0]
        for node in _read_calibrators(setup)
    }


def _read_driven_edges(
    vehicle: Element, route: Element, calibrator_edges: Mapping[str, str]
) -> list[str]:
    """Return the edges of `route` that `vehicle` drives, which may exclude both of its ends.

    `calibrator_edges` maps each calibrator's id to the edge on which it inserts vehicles.
    """
    edges = route.get("edges", "").split()
    # A calibrator inserts vehicles on its own edge, and names them CALIBRATOR.BEGIN.INDEX.
    first_edge = calibrator_edges.get(vehicle.get("id", "").rsplit(".", 2)[0])
    start = edges.index(first_edge) if first_edge in edges else int(vehicle.get("departEdge", 0))
    edges = edges[start:]
    if vehicle.get("arrival") and (exit_times := route.get("exitTimes")):
        return edges[: sum(time != "-1" for time in exit_times.split())]
    return edges
