"""The scenario: a lightweight description of a task, and of the policies that can run on it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gyoji.core.arrays import Metrics
from gyoji.core.card import Card
from gyoji.core.errors import InvalidInputError
from gyoji.core.layout import Layout
from gyoji.core.params import Params
from gyoji.core.policy import Policy
from gyoji.core.spaces import ValueRange
from gyoji.core.task import Task, Workspace


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The default settings for training one algorithm on a scenario. Users can override them."""

    algo: str
    decisions: int
    """The training budget, in env steps."""
    params: Mapping[str, Any] = field(default_factory=dict)
    """Scenario parameters for every episode."""
    variants: tuple[Mapping[str, Any], ...] = ({},)
    """Further scenario parameters, through which training and validation episodes cycle."""
    hyper: Mapping[str, Any] = field(default_factory=dict)
    """The algorithm's hyperparameters."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Scenario:
    """The definition of a scenario: its parameters, task, objective, policies and recipes.

    An entry point in the group `gyoji.scenarios` refers to an instance. It is pickled to workers.
    """

    id: str
    description: str
    family: str
    """Scenarios of one family define the same task, and share their policies."""
    version: int = 1
    """Incremented whenever a seed would produce a different episode."""
    params: type[Params]
    task: Callable[[Scenario, Any, Workspace], Task]
    """Builds the task from this scenario, its parameters and a workspace. Runs only in workers."""
    objective: Mapping[str, float]
    """Metric weights whose sum is higher for a better episode. The primary metric is first."""
    baselines: tuple[Policy, ...] = ()
    recipes: tuple[Recipe, ...] = ()
    """At most one for each algorithm. The first is the default."""
    shipped: Mapping[str, Path] = field(default_factory=dict)
    """The directories of the trained policies that are packaged with the scenario, by name."""
    observation_range: tuple[float | None, float | None] | None = None
    """The bounds of every feature in the family, for `act` where the space itself has none."""
    structure_ranges: Mapping[str, ValueRange] = field(default_factory=dict)
    """The values that `act` accepts in the family's `structure` arrays, by name."""
    featured: bool = False
    """Whether the web page selects it initially."""
    files: Path | None = None
    """An upload's immutable directory, which must be copied to other machines with it."""

    def compute_score(self, metrics: Metrics) -> float:
        """Return the sum of an episode's `metrics` weighted by `objective`. Higher is better."""
        return sum(weight * metrics[name] for name, weight in self.objective.items())


def is_in_family(card: Card, scenario: Scenario) -> bool:
    """Return whether the policy of `card` is intended for the family of `scenario`."""
    return card.family in (None, scenario.family)


def resolve_params(card: Card, scenario: Scenario, overrides: Mapping[str, Any]) -> Params:
    """Return the parameters of `scenario` that `card` requires, updated with `overrides`.

    Raises:
        InvalidInputError: The policy is for another family, or a parameter is invalid.
    """
    _check_family(card, scenario)
    return scenario.params.parse({**card.params, **overrides})


def check_compatibility(card: Card, scenario: Scenario, params: Params, layout: Layout) -> None:
    """Check that a policy can run on a scenario.

    Args:
        card: The policy's card.
        scenario: The scenario to run.
        params: The scenario's parameters.
        layout: The layout of `scenario` under `params`.

    Raises:
        InvalidInputError: The family, a `PERCEPTION` parameter, the road network, the agents or a
            space differs from what `card` requires.
    """
    _check_family(card, scenario)
    if reason := _find_incompatibility(card, scenario.id, params, layout):
        raise InvalidInputError(f"policy {card.ref!r} {reason}")


def _find_incompatibility(card: Card, name: str, params: Params, layout: Layout) -> str | None:
    """Return why the policy of `card` is incompatible with the scenario `name`, or None.

    `params` and `layout` are those of the scenario. The text follows the policy's name in a
    message.
    """
    actual = params.policy_needs
    for key in params.PERCEPTION:
        if key in card.params and card.params[key] != actual.get(key):
            return f"requires {key}={card.params[key]!r}, but the env has {key}={actual.get(key)!r}"
    if card.structure_digest and card.structure_digest != layout.compute_digest(card.structure):
        return (
            f"was made for another network: it requires the agents and edges of {card.scenario!r}, "
            "with the parameters that it was trained under"
        )
    shape = layout.observation_space.shape
    if card.observation_space and (required := card.observation_space.shape) != shape:
        return f"observes {required[0]} features, but {name!r} provides {shape[0]}"
    if card.agents is not None and tuple(card.agents) != layout.agents:
        return (
            f"has a network for each of {len(card.agents)} agents, "
            f"which differ from the {len(layout.agents)} agents of {name!r}"
        )
    if card.action_space and card.action_space != layout.action_space:
        return f"has action space ({card.action_space}), but {name!r} has ({layout.action_space})"
    return None


def _check_family(card: Card, scenario: Scenario) -> None:
    if not is_in_family(card, scenario):
        raise InvalidInputError(
            f"policy {card.ref!r} is for {card.family} scenarios, "
            f"and is incompatible with {scenario.id!r}"
        )
