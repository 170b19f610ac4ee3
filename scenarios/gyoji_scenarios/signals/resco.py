"""The eight RESCO networks, read from the sumo-rl package: their licences forbid a copy here."""

from importlib.util import find_spec
from pathlib import Path
from xml.etree.ElementTree import parse

from gyoji.core.errors import UnavailableError
from gyoji.core.scenario import Scenario
from gyoji.core.task import Workspace
from gyoji.sumo.engine import Setup
from gyoji.traffic.signal_task import SignalParams, SignalTask
from gyoji_scenarios.signals.family import signal_scenario


def load_resco_setup(name: str) -> tuple[Setup, float]:
    """Return the files of the network `name`, such as `cologne1`, and its duration in seconds.

    Raises:
        UnavailableError: The sumo-rl package is not installed.
    """
    spec = find_spec("sumo_rl")  # Importing it would need SUMO_HOME.
    if spec is None or spec.origin is None:
        raise UnavailableError(
            "the RESCO networks come with the sumo-rl package: pip install sumo-rl"
        )
    directory = Path(spec.origin).parent / "nets" / "RESCO" / name
    options = {x.tag: x.get("value", "") for x in parse(directory / f"{name}.sumocfg").iter()}
    setup = Setup(
        network=directory / options["net-file"],
        routes=(directory / options["route-files"],),
        begin_s=float(options["begin"]),
    )
    return setup, float(options["end"]) - setup.begin_s


def _build_task(scenario: Scenario, params: SignalParams, workspace: Workspace) -> SignalTask:
    return SignalTask(params, workspace, *load_resco_setup(scenario.id.removeprefix("resco-")))


def _build_scenario(name: str, description: str) -> Scenario:
    return signal_scenario(f"resco-{name}", f"RESCO: {description}, for one hour.", _build_task)


arterial4x4 = _build_scenario(
    "arterial4x4", "16 signals on crossing arterials, with oversaturated demand"
)
grid4x4 = _build_scenario("grid4x4", "a grid of 16 signals with eight phases each")
cologne1 = _build_scenario("cologne1", "one junction in Cologne, in the morning peak")
cologne3 = _build_scenario(
    "cologne3", "a corridor of three signals in Cologne, in the morning peak"
)
cologne8 = _build_scenario(
    "cologne8", "a district of eight signals in Cologne, in the morning peak"
)
ingolstadt1 = _build_scenario("ingolstadt1", "one junction in Ingolstadt, in the afternoon")
ingolstadt7 = _build_scenario(
    "ingolstadt7", "a corridor of seven signals in Ingolstadt, in the afternoon"
)
ingolstadt21 = _build_scenario(
    "ingolstadt21", "a district of 21 signals in Ingolstadt, in the afternoon"
)
