"""The registry of training algorithms. Reading it imports no torch.

The built-in algorithms are in `ALGORITHMS`. An installed package registers more as entry points
of the group `gyoji.algorithms`, each of which names an `Algorithm`.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from gyoji.core.errors import InvalidInputError, UnavailableError, describe_unknown_name
from gyoji.core.layout import Layout
from gyoji.learn import hyper, memory
from gyoji.learn.learner import Learner

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Algorithm[H: hyper.Hyper]:
    """An algorithm's classes, and the tasks that it supports.

    Attributes:
        load_learner: Imports and returns the learner class. Only a training run calls it, so the
            import may be slow.
        hyper_class: The model of its hyper-parameters.
        action_types: The types of action space that it supports.
        required_structure: The arrays that the layout's `structure` must contain.
        default_decisions: The budget in env steps if the scenario has no recipe for it.
        estimate_memory: Lists what a run allocates. Without it, only the memory limit on the
            job's process applies.
    """

    load_learner: Callable[[], type[Learner[H]]]
    hyper_class: type[H]
    action_types: tuple[str, ...] = ("box", "discrete", "mixed")
    required_structure: tuple[str, ...] = ()
    default_decisions: int = 200_000
    estimate_memory: memory.Estimator[H] = lambda hyper, size: ()

    def find_incompatibility(self, layout: Layout) -> str | None:
        """Return why the algorithm cannot train on a task with `layout`, or None if it can."""
        if layout.action_space.type not in self.action_types:
            supported = " or ".join(self.action_types)
            return f"it requires {supported} actions, not {layout.action_space.type}"
        if missing := [name for name in self.required_structure if name not in layout.structure]:
            return f"it requires {', '.join(missing)} in the scenario's structure"
        return None


def _load_cmaes() -> type[Learner[hyper.CmaHyper]]:
    from gyoji.learn.cma import CmaLearner

    return CmaLearner


def _load_sb3(name: str) -> type[Learner[Any]]:
    from gyoji.learn.sb3 import off_policy, on_policy

    learners: dict[str, type[Learner[Any]]] = {
        "ppo": on_policy.PpoLearner,
        "trpo": on_policy.TrpoLearner,
        "a2c": on_policy.A2cLearner,
        "ars": on_policy.ArsLearner,
        "recurrent-ppo": on_policy.RecurrentPpoLearner,
        "maskable-ppo": on_policy.MaskablePpoLearner,
        "dqn": off_policy.DqnLearner,
        "qrdqn": off_policy.QrDqnLearner,
        "sac": off_policy.SacLearner,
        "td3": off_policy.Td3Learner,
        "ddpg": off_policy.DdpgLearner,
        "tqc": off_policy.TqcLearner,
        "crossq": off_policy.CrossQLearner,
    }
    return learners[name]


def _load_iql() -> type[Learner[hyper.EpsilonGreedyHyper]]:
    from gyoji.learn.multi_agent import IqlLearner

    return IqlLearner


def _load_maddpg() -> type[Learner[hyper.MaddpgHyper]]:
    from gyoji.learn.multi_agent import MaddpgLearner

    return MaddpgLearner


def _load_lookahead() -> type[Learner[hyper.LookaheadHyper]]:
    from gyoji.learn.lookahead.learner import LookaheadLearner

    return LookaheadLearner


def _load_timing() -> type[Learner[hyper.TimingHyper]]:
    from gyoji.learn.timing import TimingSearch

    return TimingSearch


_BOX, _DISCRETE, _UNMIXED = ("box",), ("discrete",), ("box", "discrete")
_for_signals = partial(Algorithm, action_types=_DISCRETE, required_structure=("phase_movements",))
_on_policy = partial(Algorithm, estimate_memory=memory.estimate_on_policy)
_off_policy = partial(
    Algorithm[Any], default_decisions=50_000, estimate_memory=memory.estimate_off_policy
)

ALGORITHMS: dict[str, Algorithm[Any]] = {
    "cmaes": Algorithm(_load_cmaes, hyper.CmaHyper, estimate_memory=memory.estimate_cma),
    "ppo": _on_policy(partial(_load_sb3, "ppo"), hyper.PpoHyper, _UNMIXED),
    "trpo": _on_policy(partial(_load_sb3, "trpo"), hyper.TrpoHyper, _UNMIXED),
    "a2c": _on_policy(partial(_load_sb3, "a2c"), hyper.A2cHyper, _UNMIXED),
    "dqn": _off_policy(partial(_load_sb3, "dqn"), hyper.DqnHyper, _DISCRETE),
    "qrdqn": _off_policy(partial(_load_sb3, "qrdqn"), hyper.QrDqnHyper, _DISCRETE),
    "sac": _off_policy(partial(_load_sb3, "sac"), hyper.SacHyper, _BOX),
    "td3": _off_policy(partial(_load_sb3, "td3"), hyper.Td3Hyper, _BOX),
    "ddpg": _off_policy(partial(_load_sb3, "ddpg"), hyper.DdpgHyper, _BOX),
    "tqc": _off_policy(partial(_load_sb3, "tqc"), hyper.TqcHyper, _BOX),
    "crossq": _off_policy(partial(_load_sb3, "crossq"), hyper.CrossQHyper, _BOX),
    "ars": Algorithm(
        partial(_load_sb3, "ars"), hyper.ArsHyper, _UNMIXED, estimate_memory=memory.estimate_ars
    ),
    "recurrent-ppo": _on_policy(
        partial(_load_sb3, "recurrent-ppo"), hyper.RecurrentPpoHyper, _UNMIXED
    ),
    "maskable-ppo": _on_policy(partial(_load_sb3, "maskable-ppo"), hyper.PpoHyper, _DISCRETE),
    "iql": _off_policy(
        _load_iql, hyper.EpsilonGreedyHyper, _DISCRETE, estimate_memory=memory.estimate_iql
    ),
    "maddpg": _off_policy(_load_maddpg, hyper.MaddpgHyper, estimate_memory=memory.estimate_maddpg),
    "graph-lookahead": _for_signals(
        _load_lookahead, hyper.LookaheadHyper, estimate_memory=memory.estimate_lookahead
    ),
    "timing-plan": _for_signals(
        _load_timing, hyper.TimingHyper, estimate_memory=memory.estimate_timing
    ),
}
"""The built-in algorithms by name. An entry point cannot replace one."""


def list_algorithm_names() -> list[str]:
    """Return the names of the built-in algorithms, then the registered ones, importing none."""
    return list(ALGORITHMS | _find_entry_points())


def get_algorithm(name: str) -> Algorithm[Any]:
    """Return the built-in or registered algorithm called `name`.

    Raises:
        InvalidInputError: No algorithm has that name.
        UnavailableError: Its entry point cannot be imported, or is not an `Algorithm`.
    """
    if name in ALGORITHMS:
        return ALGORITHMS[name]
    if name not in _find_entry_points():
        message = describe_unknown_name("algorithm", name, list_algorithm_names())
        raise InvalidInputError(f"algo: {message}")
    try:
        algorithm = _find_entry_points()[name].load()
    except Exception as error:
        raise UnavailableError(f"algorithm {name!r} cannot be loaded: {error!r}") from error
    if not isinstance(algorithm, Algorithm):
        raise UnavailableError(f"algorithm {name!r} cannot be loaded: it is not an Algorithm")
    return algorithm


def check_algorithm_compatibility(name: str, scenario_id: str, layout: Layout) -> None:
    """Check that the algorithm `name` supports `layout`, the layout of scenario `scenario_id`.

    Raises:
        InvalidInputError: `layout` has no agents, or is incompatible with the algorithm. In the
            latter case, the message lists the compatible algorithms.
    """
    if not layout.agents:
        raise InvalidInputError(f"{scenario_id!r} has no agent to train under these parameters")
    if reason := get_algorithm(name).find_incompatibility(layout):
        compatible = ", ".join(_find_compatible_algorithms(layout))
        raise InvalidInputError(
            f"algo: {name!r} is incompatible with {scenario_id!r}: {reason}; "
            f"choose from {compatible}"
        )


def _find_compatible_algorithms(layout: Layout) -> Iterator[str]:
    """Yield the names of the algorithms that support `layout`, skipping broken plug-ins."""
    for name in list_algorithm_names():
        try:
            if not get_algorithm(name).find_incompatibility(layout):
                yield name
        except UnavailableError as error:
            _log.warning("%s", error)


@cache
def _find_entry_points() -> dict[str, EntryPoint]:
    """Return the entry points by name, sorted by `module:object` to group them by package."""
    entries = sorted(entry_points(group="gyoji.algorithms"), key=lambda entry: entry.value)
    return {entry.name: entry for entry in entries}
