"""Traffic control on SUMO.

Importing this package is fast: the public names load on first use. Importing Gymnasium would
triple the start-up time of every command and worker, so the scenarios are registered with it, as
`gyoji/ID`, only once the program imports it.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gyoji.core.errors import GyojiError
    from gyoji.factory import make, make_parallel, make_vec
    from gyoji.policy_loader import load_policy

__all__ = ["GyojiError", "load_policy", "make", "make_parallel", "make_vec"]

_MODULES = {"GyojiError": "gyoji.core.errors", "load_policy": "gyoji.policy_loader"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'gyoji' has no attribute {name!r}")
    return getattr(import_module(_MODULES.get(name, "gyoji.factory")), name)


def _register_scenarios() -> None:
    import gymnasium

    from gyoji.core.plugins import list_scenario_ids

    for scenario_id in list_scenario_ids():
        gymnasium.register(
            f"gyoji/{scenario_id}",
            "gyoji:make",
            vector_entry_point="gyoji:make_vec",
            kwargs={"scenario": scenario_id},
        )


class _GymnasiumImportHook:
    """A meta path finder that registers the scenarios after Gymnasium has been imported."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "gymnasium" else None
        if spec and spec.loader:
            exec_module = spec.loader.exec_module

            def exec_module_and_register(module: ModuleType) -> None:
                exec_module(module)
                _register_scenarios()

            spec.loader.exec_module = exec_module_and_register  # type: ignore[method-assign]
        return spec


if "gymnasium" in sys.modules:
    _register_scenarios()
else:
    sys.meta_path.insert(0, _GymnasiumImportHook())
