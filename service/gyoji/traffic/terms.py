"""The registries of observation and reward terms.

A term is a function of the `TrafficState` and the agents. One that keeps values between decisions
is a subclass of `Term` instead. A term that is registered for a class of agents is available to
its subclasses too.
"""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, KeysView, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

from numpy.typing import ArrayLike

from gyoji.core.errors import InvalidInputError, describe_unknown_name
from gyoji.sumo.state import TrafficState
from gyoji.traffic.components import Agents

type TermKind = Literal["observation", "reward"]
type TermFunction[A] = Callable[[TrafficState, A], ArrayLike]


class Term[A: Agents](ABC):
    """A term with state, which is constructed once from the task's `agents`."""

    def __init__(self, agents: A) -> None:
        self.agents = agents

    @abstractmethod
    def __call__(self, state: TrafficState, agents: A, /) -> ArrayLike:
        """Compute the term for `agents` from the simulation `state`.

        Returns:
            For an observation, an array with shape (agent_count, feature_count). For a reward, an
            array with shape (agent_count,) or a scalar. It is valid only until the next call.
        """


@dataclass(frozen=True, kw_only=True)
class ObservationSpec:
    """The columns that an observation term returns."""

    names: tuple[str, ...]
    sizes: tuple[int, ...] | None = None
    """Each agent's number of features without padding, where agents differ."""
    entity_features: tuple[str, ...] = ()
    """See `Layout.entity_features`."""
    bounds: tuple[float | None, float | None] = (None, None)
    additional: tuple[Path, ...] = ()
    """Files that SUMO must load for the term, such as detector definitions."""


class ObservationTerm[A: Agents](Term[A]):
    """An observation term whose columns, `spec`, depend on the `agents`."""

    def __init__(self, agents: A, spec: ObservationSpec) -> None:
        super().__init__(agents)
        self.spec = spec


@dataclass(frozen=True)
class RegisteredTerm:
    """An entry of a registry."""

    definition: Callable[..., Any]
    """A `TermFunction`, or a subclass of `Term`."""
    units: Mapping[str, str]
    """The unit of each feature of an observation, or of a reward under the term's own name."""
    sumo_options: Mapping[str, str] = field(default_factory=dict)

    def create_function[A: Agents](self, agents: A) -> TermFunction[A]:
        """Return the callable that computes the term for `agents`."""
        return self.definition(agents) if isinstance(self.definition, type) else self.definition


@cache
def get_registry(kind: TermKind, agents_type: type) -> ChainMap[str, RegisteredTerm]:
    """Return the registry of observation or reward terms, selected by `kind`, by term name.

    It holds the terms that are registered for `agents_type` and for its base classes.
    """
    bases = [base for base in agents_type.__bases__ if issubclass(base, Agents)]
    return ChainMap({}, *(get_registry(kind, base) for base in bases))


def get_term(kind: TermKind, agents: Agents, name: str) -> RegisteredTerm:
    """Return the term that is registered as `name` for the class of `agents`.

    `kind` selects the observation registry or the reward registry.

    Raises:
        InvalidInputError: If this process has not imported the module that registers it.
    """
    registry = get_registry(kind, type(agents))
    if name not in registry:
        cause = describe_unknown_name("term", name, registry)
        raise InvalidInputError(f"{kind}: {cause}. Register terms in the scenario's module")
    return registry[name]


def get_reward_names(agents_type: type) -> KeysView[str]:
    """Return a live view of the reward terms of `agents_type`, for `Params.REWARD_TERMS`."""
    return get_registry("reward", agents_type).keys()


def list_features(agents_type: type, *term_names: str) -> tuple[str, ...]:
    """Return the feature names of the observation terms `term_names` of `agents_type`, in order."""
    registry = get_registry("observation", agents_type)
    return tuple(feature for name in term_names for feature in registry[name].units)


def register_reward[F: Callable[..., Any]](
    agents_type: type, name: str, unit: str, sumo_options: Mapping[str, str] | None = None
) -> Callable[[F], F]:
    """Return a decorator that registers a reward term.

    The term returns an array of shape (agent_count,), or one value for all agents. Higher is
    better, so a penalty is negative.

    Args:
        agents_type: The class of agents that the term applies to.
        name: The term's name in the parameter `reward`.
        unit: The unit of its values.
        sumo_options: SUMO options for it, which apply unless the traffic model sets them.
    """
    return _create_decorator(get_registry("reward", agents_type), name, {name: unit}, sumo_options)


def register_observation[F: Callable[..., Any]](
    agents_type: type, name: str, units: Mapping[str, str]
) -> Callable[[F], F]:
    """Return a decorator that registers an observation term.

    The term returns an array of shape (agent_count, feature_count). See `Agents.occupied_slots`.

    Args:
        agents_type: The class of agents that the term applies to.
        name: The name by which a task selects the term.
        units: The name and unit of each feature. For a function, these are the columns.
    """
    return _create_decorator(get_registry("observation", agents_type), name, units)


def _create_decorator[F: Callable[..., Any]](
    registry: ChainMap[str, RegisteredTerm],
    name: str,
    units: Mapping[str, str],
    sumo_options: Mapping[str, str] | None = None,
) -> Callable[[F], F]:
    def register_term(definition: F) -> F:
        if name in registry:
            raise ValueError(f"a term named {name!r} is already registered for these agents")
        registry[name] = RegisteredTerm(definition, units, sumo_options or {})
        return definition

    return register_term
