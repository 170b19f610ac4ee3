"""Starting SUMO in this process, which must be a worker."""

import contextlib
import os
import re
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import cast

from gyoji.core.errors import UnavailableError
from gyoji.sumo.connection import SumoConnection

_GUI_SPEEDUP = 10
"""Simulated seconds per second, until the user moves sumo-gui's slider."""

_DEBIAN_PACKAGES = {
    "libX11": "libx11-6",
    "libXext": "libxext6",
    "libXrender": "libxrender1",
    "libGL": "libgl1",
    "libatomic": "libatomic1",
    "libexpat": "libexpat1",
}

_FREQUENT_GETTERS = {
    "vehicle": ("getLanePosition", "getNextTLS", "getSpeed", "getStopState", "getWaitingTime"),
    "edge": ("getLastStepHaltingNumber",),
}
"""The calls that are bound directly to libsumo's C functions, which take the same arguments. Their
Python wrappers only forward, and cost a third of such a call."""

_DEFAULT_OPTIONS = {
    "time-to-teleport": "-1",
    "no-step-log": "true",
    "no-warnings": "true",
    "duration-log.disable": "true",
    "xml-validation": "never",
    "xml-validation.net": "never",
    "xml-validation.routes": "never",
}


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The files and options that SUMO loads. There is no end time: the task stops stepping."""

    network: Path
    routes: tuple[Path, ...] = ()
    additional: tuple[Path, ...] = ()
    weights: tuple[Path, ...] = ()
    begin_s: float = 0.0
    step_s: float = 1.0
    options: Mapping[str, str] = field(default_factory=dict)
    """Further options by their long names, without the leading dashes."""

    def build_arguments(self, seed: int, working_directory: Path | None = None) -> list[str]:
        """Return SUMO's command-line arguments.

        Args:
            seed: SUMO's random seed.
            working_directory: If given, file paths are made relative to this directory.
        """

        def join_paths(*paths: Path) -> str:
            if working_directory:
                return ",".join(os.path.relpath(p.resolve(), working_directory) for p in paths)
            return ",".join(map(str, paths))

        options = {
            **_DEFAULT_OPTIONS,
            **self.options,
            "net-file": join_paths(self.network),
            "route-files": join_paths(*self.routes),
            "additional-files": join_paths(*self.additional),
            "weight-files": join_paths(*self.weights),
            "begin": str(self.begin_s),
            "step-length": str(self.step_s),
            "seed": str(seed),
        }
        return [f"--{name}={value}" for name, value in options.items() if value]


def find_executable(name: str) -> Path:
    """Return the path of the SUMO program `name`, such as `netconvert`.

    Raises:
        UnavailableError: If the package `eclipse-sumo` is not installed.
    """
    spec = find_spec("sumo")
    if spec is None or spec.origin is None:
        raise UnavailableError("the eclipse-sumo package is not installed")
    return Path(spec.origin).parent / "bin" / name


def load_libsumo() -> SumoConnection:
    """Import and return libsumo.

    Raises:
        UnavailableError: If it cannot be loaded, naming any missing system package.
    """
    try:
        libsumo = import_module("libsumo")
    except ImportError as error:
        library = re.search(r"(lib\w+)\.so", str(error))
        package = _DEBIAN_PACKAGES.get(library[1]) if library else None
        if package is None:
            raise UnavailableError(f"SUMO cannot be loaded: {error}") from None
        raise UnavailableError(
            f"SUMO requires the system package {package}. On Debian or Ubuntu, install all "
            f"required packages with: apt-get install {' '.join(_DEBIAN_PACKAGES.values())}"
        ) from None
    for domain, names in _FREQUENT_GETTERS.items():
        for name in names:
            setattr(getattr(libsumo, domain), name, getattr(libsumo._libsumo, f"{domain}_{name}"))
    return cast(SumoConnection, libsumo)


def get_connection(*, gui: bool = False) -> SumoConnection:
    """Return this process's SUMO connection: the module `traci` if `gui`, or else `libsumo`."""
    return cast(SumoConnection, import_module("traci")) if gui else load_libsumo()


def start_simulation(setup: Setup, seed: int, *, gui: bool = False) -> SumoConnection:
    """Start SUMO, and return the connection. A process can call this only once.

    Args:
        setup: The files and options to load.
        seed: SUMO's random seed.
        gui: Whether to run sumo-gui instead of libsumo.

    Raises:
        UnavailableError: If SUMO cannot be loaded, or sumo-gui has no display.
    """
    sumo = get_connection(gui=gui)
    # SUMO splits paths at commas, so the names of parent directories must not reach it.
    directory = setup.network.parent.resolve()
    arguments = setup.build_arguments(seed, directory)
    with contextlib.chdir(directory):
        if gui:
            sumo.start([*_build_gui_command(setup.step_s), *arguments])
        else:
            # SUMO orders some objects by address. A new thread allocates from a new arena, so the
            # same seed gives the same run whatever this process did before.
            with ThreadPoolExecutor(1) as executor:
                executor.submit(sumo.start, ["sumo", *arguments]).result()
    return sumo


def _build_gui_command(step_s: float) -> list[str]:
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        raise UnavailableError("sumo-gui requires a display, and DISPLAY is not set; try --plot")
    delay_ms = 1000 * step_s / _GUI_SPEEDUP
    return [str(find_executable("sumo-gui")), "--start", "--quit-on-end", f"--delay={delay_ms}"]
