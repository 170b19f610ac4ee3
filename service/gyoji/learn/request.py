"""A training request, and its resolution against the catalog and the recipes. Imports no torch."""

from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict, Field

from gyoji.core.card import Card, Training
from gyoji.core.episode import SEED_LIMIT
from gyoji.core.errors import InvalidInputError
from gyoji.core.layout import Layout
from gyoji.core.params import Params, StrictModel
from gyoji.core.scenario import Recipe, Scenario, check_compatibility, resolve_params
from gyoji.learn.algorithms import check_algorithm_compatibility, get_algorithm
from gyoji.learn.hyper import Hyper
from gyoji.learn.learner import Snapshot
from gyoji.learn.memory import (
    TaskSize,
    check_memory,
    count_episode_decisions,
    count_total_decisions,
)
from gyoji.policies.stored import read_files
from gyoji.store.catalog import Catalog

_FALLBACK_ALGO = "ppo"


class TrainRequest(StrictModel):
    """The options of `gyoji train`. Omitted options come from the scenario's recipe."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    scenario: str = Field(max_length=200, examples=["ring"])
    params: dict[str, Any] = Field({}, description="Scenario parameters.")
    algo: str | None = Field(
        None, max_length=200, description="The algorithm. Default: that of `from`, if given."
    )
    hyper: dict[str, Any] = Field({}, description="The algorithm's hyper-parameters.")
    name: str | None = Field(
        None, max_length=200, description="The policy name. Default: SCENARIO-ALGO."
    )
    from_: str | None = Field(
        None, alias="from", max_length=200, description="The policy to fine-tune."
    )
    seed: int = Field(0, ge=0, lt=SEED_LIMIT)
    workers: int | None = Field(
        None, ge=1, le=4096, description="The number of parallel simulations."
    )
    minutes: float | None = Field(
        None, gt=0, le=43_200, description="The wall-time budget in minutes."
    )
    decisions: int | None = Field(None, ge=1, le=10**11, description="The budget in env steps.")


@dataclass(frozen=True)
class InitialPolicy:
    """The stored policy from which fine-tuning starts."""

    card: Card
    snapshot: Snapshot


@dataclass(frozen=True, kw_only=True)
class ResolvedRequest:
    """A request with every name looked up and every default filled in."""

    request: TrainRequest
    scenario: Scenario
    algo: str
    name: str
    params: Params
    variants: tuple[Params, ...]
    scenarios: dict[str, Scenario]
    """The other scenarios that the variants refer to, by id."""
    hyper: Hyper
    decisions: int | None
    """The budget in env steps; None if only time limits the run."""
    initial_policy: InitialPolicy | None

    def check_layout(self, layout: Layout) -> None:
        """Check the request against `layout`, the layout of its first variant.

        This is separate from `check_request` because only a worker can build a layout.

        Raises:
            InvalidInputError: The algorithm or the initial policy is incompatible with `layout`, or
                the run would exceed the memory limit.
        """
        check_algorithm_compatibility(self.algo, self.scenario.id, layout)
        if self.initial_policy:
            check_compatibility(self.initial_policy.card, self.scenario, self.variants[0], layout)
        episode_decisions = count_episode_decisions(self.scenario, self.variants[0])
        total_decisions = count_total_decisions(self.decisions, self.request.minutes)
        size = TaskSize(layout, episode_decisions, total_decisions)
        check_memory(get_algorithm(self.algo).estimate_memory(self.hyper, size))


def check_request(request: TrainRequest, catalog: Catalog) -> ResolvedRequest:
    """Validate `request` and resolve its names in `catalog`, without starting a worker.

    Raises:
        InvalidInputError: An option is invalid.
        NotFoundError: A scenario or the policy to fine-tune does not exist.
    """
    scenario = catalog.get_scenario(request.scenario)
    initial = _read_initial_policy(request.from_, catalog) if request.from_ is not None else None
    initial_training = initial.card.training if initial else None
    recipe = _select_recipe(request.algo, scenario, initial_training)
    if initial:
        resolve_params(initial.card, scenario, request.params)  # Rejects conflicting parameters.
    overrides = {**(initial.card.params if initial else {}), **request.params}
    variants = tuple(
        scenario.params.parse({**recipe.params, **variant, **overrides})
        for variant in recipe.variants
    )
    default_name = f"{scenario.id[: 63 - len(recipe.algo)]}-{recipe.algo}"
    return ResolvedRequest(
        request=request,
        scenario=scenario,
        algo=recipe.algo,
        name=catalog.check_policy_name(default_name if request.name is None else request.name),
        params=scenario.params.parse({**recipe.params, **overrides}),
        variants=variants,
        scenarios={name: catalog.get_scenario(name) for v in variants for name in v.referenced_ids},
        hyper=_resolve_hyper(recipe, request.hyper, initial_training),
        decisions=request.decisions or (None if request.minutes else recipe.decisions),
        initial_policy=initial,
    )


def _read_initial_policy(ref: str, catalog: Catalog) -> InitialPolicy:
    card = catalog.get_card(ref)
    catalog.read_weights(card.ref)  # Rejects a policy without weights.
    return InitialPolicy(card, read_files(catalog.get_policy_directory(card.ref)))


def _select_recipe(algo: str | None, scenario: Scenario, initial: Training | None) -> Recipe:
    """Return the recipe of `scenario` for `algo`, or one with the algorithm's defaults."""
    if algo is None and initial:
        algo = initial.algo
    if algo is None:
        algo = scenario.recipes[0].algo if scenario.recipes else _FALLBACK_ALGO
    default = Recipe(algo=algo, decisions=get_algorithm(algo).default_decisions)
    return next((recipe for recipe in scenario.recipes if recipe.algo == algo), default)


def _resolve_hyper(recipe: Recipe, overrides: dict[str, Any], initial: Training | None) -> Hyper:
    """Merge `overrides` into the values of `recipe`, keeping the network fields of `initial`."""
    hyper_class: type[Hyper] = get_algorithm(recipe.algo).hyper_class
    initial_values = initial.hyper if initial else {}
    network = {name: initial_values[name] for name in hyper_class.NETWORK if name in initial_values}
    try:
        hyper = hyper_class.parse({**recipe.hyper, **network, **overrides})
    except InvalidInputError as error:
        raise InvalidInputError(f"hyper: {error}") from None
    resolved = hyper.model_dump(mode="json")
    for name, value in network.items():
        if resolved[name] != value:
            raise InvalidInputError(
                f"hyper: {name}: must stay {value!r}, as in the policy to fine-tune"
            )
    return hyper
