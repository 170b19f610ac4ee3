"""Evaluating several policies on the same seeds, and comparing their results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gyoji.core.card import Card
from gyoji.core.errors import GyojiError, InvalidInputError, SimulationError, StorageError
from gyoji.core.params import Params
from gyoji.core.policy import Policy
from gyoji.core.scenario import Scenario, check_compatibility, resolve_params
from gyoji.evaluation.events import describe_events
from gyoji.evaluation.intervals import summarize_metrics
from gyoji.evaluation.runs import PolicyRun, execute_runs
from gyoji.evaluation.schemas import EvaluateRequest, Evaluation, PolicyResult, SweepPoint
from gyoji.evaluation.trace import Trace
from gyoji.store.catalog import Catalog
from gyoji.workers.executor import RolloutExecutor


@dataclass(frozen=True)
class Candidate:
    """A policy to evaluate, with the scenario parameters for each point of the sweep."""

    name: str
    policy: Policy
    params: list[Params]


class _IncompatiblePolicyError(InvalidInputError):
    """One policy is incompatible with the scenario or the requested parameters."""


class _PolicyBuildError(SimulationError):
    """The task cannot be built with the parameters on one policy's card."""


def select_candidates(
    request: EvaluateRequest, catalog: Catalog, executor: RolloutExecutor | None = None
) -> tuple[list[Candidate], dict[str, GyojiError]]:
    """Load the policies of an evaluation, and resolve the scenario parameters of each.

    Args:
        request: Names the scenario and the policies. Without names, all policies are considered.
        catalog: Resolves the names.
        executor: Builds the tasks to check observation and action shapes. With None, no network
            is built and no shape is checked.

    Returns:
        The candidates, and the error of each policy that is excluded.

    Raises:
        InvalidInputError: A policy that `request` names is incompatible.
        GyojiError: Every policy is excluded. The error has the type of the first one's.
    """
    scenario, points = catalog.get_scenario(request.scenario), request.points
    candidates = []
    excluded: dict[str, GyojiError] = {}
    for name in dict.fromkeys(
        request.policies or [card.name for card in catalog.list_cards(scenario)]
    ):
        try:
            card = catalog.get_card(name)
            params = [_resolve_policy_params(card, scenario, point, executor) for point in points]
            candidates.append(Candidate(name, _load_policy(catalog, card), params))
        except (_IncompatiblePolicyError, _PolicyBuildError, StorageError) as error:
            if request.policies and isinstance(error, _IncompatiblePolicyError):
                raise
            excluded[name] = error
    if not candidates:
        error_type = type(next(iter(excluded.values())))
        raise error_type(_describe_total_failure(excluded))
    return candidates, excluded


def evaluate_policies(
    request: EvaluateRequest,
    catalog: Catalog,
    executor: RolloutExecutor,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Evaluation:
    """Run every policy on the same seeds, and return the comparison.

    A policy that fails is listed in the result's `failed`, and the others are still compared.

    Args:
        request: The scenario, policies, seeds and sweep.
        catalog: Resolves the names in `request`.
        executor: Runs the rollouts.
        on_progress: Called with the number of finished episodes and the total.

    Raises:
        InvalidInputError: A parameter is invalid, or a policy that `request` names is incompatible.
        SimulationError: Every policy failed.
    """
    scenario, sweep = catalog.get_scenario(request.scenario), request.sweep
    candidates, excluded = select_candidates(request, catalog, executor)
    values = sweep.values if sweep else [None]
    runs_by_point = [_create_runs(scenario, candidates, i, executor) for i in range(len(values))]
    for run in runs_by_point[0]:
        run.is_traced = request.detail
    execute_runs(request, scenario, runs_by_point, executor, on_progress)

    skipped = {n: str(e) for n, e in excluded.items() if isinstance(e, _IncompatiblePolicyError)}
    causes = {name: [str(error)] for name, error in excluded.items() if name not in skipped}
    points, notes = [], []
    for value, runs in zip(values, runs_by_point, strict=True):
        completed = [run for run in runs if not run.simulated_run.errors_by_seed]
        point = _summarize_point(value, completed, request.seeds)
        points.append(point)
        suffix = f" at {sweep.parameter}={point.label}" if sweep else ""
        for run in runs:
            if errors := run.simulated_run.errors_by_seed:
                seed = min(errors)
                causes.setdefault(run.name, []).append(f"seed {seed}{suffix}: {errors[seed]}")
        if point.nothing_to_control:
            reason = completed[0].simulated_run.no_agent_reasons[-1]
            notes.append(f"Nothing to control{suffix}: {reason}. All policies share one result.")
        for name, result in point.distinct_results.items():
            notes += describe_events(name + suffix, result, request.seeds)
    failed = {name: "; ".join(messages) for name, messages in causes.items()}
    if not any(point.results for point in points):
        raise SimulationError(_describe_total_failure(failed))
    if all(point.nothing_to_control for point in points):
        for point in points:
            point.results = point.distinct_results
    return Evaluation(
        scenario=scenario.id,
        seeds=request.seeds,
        objective=dict(scenario.objective),
        results=points[0].results,
        swept=sweep.parameter if sweep else None,
        sweep=points if sweep else [],
        skipped=skipped,
        failed=failed,
        notes=notes,
    )


def _load_policy(catalog: Catalog, card: Card) -> Policy:
    """Load the policy of `card` from `catalog`, and raise any failure as a `StorageError`."""
    try:
        return catalog.get_policy(card.ref)
    except StorageError:
        raise
    except Exception as error:  # A damaged file can raise anything in the library that parses it.
        raise StorageError(f"policy {card.ref!r} cannot be loaded: {error}") from error


def _describe_total_failure(causes: Mapping[str, str | GyojiError]) -> str:
    """Return one message for `causes`, by policy name, that lists each distinct cause once."""
    names_by_cause: dict[str, list[str]] = {}
    for name, cause in causes.items():
        names_by_cause.setdefault(str(cause), []).append(name)
    clauses = (f"{', '.join(names)}: {cause}" for cause, names in names_by_cause.items())
    return f"every policy failed: {'; '.join(clauses)}"


def _resolve_policy_params(
    card: Card, scenario: Scenario, overrides: dict[str, Any], executor: RolloutExecutor | None
) -> Params:
    """Return the parameters of `scenario` required by `card`, with the user's `overrides`.

    If `executor` is given, it builds the task to check the observation and action shapes.

    Raises:
        _IncompatiblePolicyError: The policy cannot run with them.
        _PolicyBuildError: `executor` cannot build the task with them.
    """
    try:
        params = resolve_params(card, scenario, overrides)
        if executor:
            check_compatibility(card, scenario, params, executor.get_layout(scenario, params))
    except (InvalidInputError, SimulationError) as error:
        # If the overrides also fail without the card's parameters, raise that error instead.
        user_params = scenario.params.parse(overrides)
        if executor:
            executor.get_layout(scenario, user_params)
        if isinstance(error, SimulationError):
            raise _PolicyBuildError(f"the scenario cannot be built for it: {error}") from None
        subject, reason = f"policy {card.ref!r}", str(error)
        if not reason.startswith(subject):
            reason = f"{subject} requires parameters that {scenario.id!r} rejects: {reason}"
        raise _IncompatiblePolicyError(reason) from None
    return params


def _create_runs(
    scenario: Scenario, candidates: Sequence[Candidate], point_index: int, executor: RolloutExecutor
) -> list[PolicyRun]:
    """Return a run for each of `candidates` at the sweep point `point_index`.

    If the scenario has no agents, the first run is the substitute of all the others.
    """
    runs = []
    for candidate in candidates:
        params = candidate.params[point_index]
        layout = executor.get_layout(scenario, params)
        runs.append(PolicyRun(candidate.name, candidate.policy, params, layout))
    if not any(run.layout.agents for run in runs):
        for run in runs[1:]:
            run.substitute = runs[0]
    return runs


def _summarize_point(value: object, runs: Sequence[PolicyRun], seeds: Sequence[int]) -> SweepPoint:
    """Summarize the successful `runs` on `seeds` at the swept parameter's `value`.

    Paired differences are relative to the first run.
    """
    if not runs:
        return SweepPoint(value=value, results={})
    reference = runs[0].simulated_run
    results = {run.name: _summarize_run(run, reference, seeds) for run in runs}
    nothing_to_control = all(
        len(run.no_agent_reasons) == len(seeds) and run.metrics_by_seed == reference.metrics_by_seed
        for run in (run.simulated_run for run in runs)
    )
    if not nothing_to_control:
        _add_delay_changes(results, reference.trace)
    return SweepPoint(value=value, results=results, nothing_to_control=nothing_to_control)


def _summarize_run(run: PolicyRun, reference: PolicyRun, seeds: Sequence[int]) -> PolicyResult:
    """Return the result of `run` on `seeds`, with its paired differences from `reference`."""
    simulated = run.simulated_run
    episodes = [simulated.metrics_by_seed[seed] for seed in seeds]
    baselines = [reference.metrics_by_seed[seed] for seed in seeds]
    differences = [
        {name: value - baseline[name] for name, value in episode.items() if name in baseline}
        for episode, baseline in zip(episodes, baselines, strict=True)
    ]
    intervals = summarize_metrics(episodes)
    result = PolicyResult(
        policy=run.policy.card.ref,
        params=run.layout.dump_params(run.params),
        episodes=episodes,
        mean={name: interval.mean for name, interval in intervals.items()},
        intervals=intervals,
        difference=summarize_metrics(differences),
        events=sorted(simulated.events, key=lambda event: event.seed),
        approaches=simulated.approach_counts.compute_figures(),
    )
    if run.trace and not run.substitute:
        result.timeline = run.trace.compute_timeline()
        if run.trace.map.corridors:
            from gyoji.evaluation.plots import encode_figure, plot_space_time

            result.space_time_png = encode_figure(plot_space_time(run.trace), "png")
    return result


def _add_delay_changes(results: dict[str, PolicyResult], trace: Trace | None) -> None:
    """Set `delay_change_s` of each approach in `results`, relative to the first policy.

    If `trace` is given, the changes are also plotted on its map and stored in `delay_map_png`.
    """
    (reference_name, reference), *others = results.items()
    reference_delays_s = {row.key: row.delay_s for row in reference.approaches}
    for _, result in others:
        mapped_rows = []
        for row in result.approaches:
            reference_s = reference_delays_s.get(row.key)
            if row.delay_s is not None and reference_s is not None:
                row.delay_change_s = row.delay_s - reference_s
                if row.approach and row.mode == "vehicle":
                    mapped_rows.append(row)
        if trace and mapped_rows:
            from gyoji.evaluation.plots import encode_figure, plot_delay_map

            figure = plot_delay_map(trace.map, mapped_rows, reference_name)
            result.delay_map_png = encode_figure(figure, "png")
