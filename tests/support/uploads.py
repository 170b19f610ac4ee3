"""Builders of scenarios to import, and reference runs in plain SUMO."""

import io
import subprocess
import zipfile
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from xml.etree import ElementTree

from gyoji.sumo.engine import find_executable

CASES = Path(__file__).parents[1] / "cases"
SUMO_RL_NETS = Path(find_spec("sumo_rl").origin).parent / "nets"
NETWORK = (CASES / "plain/scenario.net.xml").read_text()
ROUTES = (CASES / "plain/scenario.rou.xml").read_text()
TRIP = '<trip id="trip" depart="0" from="N_in" to="S_out"/>'


def build_configuration(
    options="", network="a.net.xml", routes="a.rou.xml", end='<end value="900"/>'
):
    """Return a .sumocfg for the files `network` and `routes`, with the XML `end` and `options`."""
    files = f'<net-file value="{network}"/><route-files value="{routes}"/>'
    return f"<configuration>{files}{end}{options}</configuration>"


def build_scenario_files(routes=None, additional=None, options="", **overrides):
    """Return the files of the case `plain` by name, with the XML `routes` and `additional`.

    `options` and `overrides` are passed to `build_configuration`.
    """
    files = {"a.net.xml": NETWORK, "a.rou.xml": f"<routes>{routes}</routes>" if routes else ROUTES}
    if additional:
        files["a.add.xml"] = f"<additional>{additional}</additional>"
        options += '<additional-files value="a.add.xml"/>'
    return files | {"a.sumocfg": build_configuration(options, **overrides)}


def write_files(directory, files):
    """Write `files`, which maps relative paths to text or bytes, and return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def build_zip(files, prefix=""):
    """Return the bytes of a zip of `files`, with `prefix` before each name."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(prefix + name, content)
    return buffer.getvalue()


def run_sumo(config, *options):
    """Run plain SUMO on the file `config` with `options`, and return the completed process."""
    command = [find_executable("sumo"), "-c", config, "--xml-validation=never", *options]
    return subprocess.run(command, capture_output=True, text=True, cwd=config.parent, timeout=120)


def measure_sumo_arrivals(config, *options):
    """Run `config` with `options` and seed 42; return the arrivals and their mean time loss."""
    trips = config.with_name("trips.out")
    run = run_sumo(config, "--seed=42", "--time-to-teleport=-1", f"--tripinfo={trips}", *options)
    assert run.returncode == 0, run.stderr
    losses = [float(trip.get("timeLoss")) for trip in ElementTree.parse(trips).iter("tripinfo")]
    return len(losses), fmean(losses)
