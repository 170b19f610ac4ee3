"""Rendering an evaluation as CSV tables or as an HTML page."""

import csv
import io
from collections.abc import Iterable, Sequence

from gyoji.core.card import Estimate
from gyoji.evaluation.schemas import ApproachFigures, Evaluation, PolicyResult, SweepPoint

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_MAX_PAIRED_PLOTS = 4
_MAX_SWEEP_PLOTS = 2


def render_csv(evaluation: Evaluation) -> str:
    """Return CSV with the metrics of each episode of `evaluation`, one episode to a row."""
    sweep_columns = [evaluation.swept] if evaluation.swept else []
    metrics = evaluation.metrics
    rows = (
        [policy, *_get_sweep_cells(evaluation, point), seed, *map(episode.get, metrics)]
        for point in evaluation.points
        for policy, result in point.results.items()
        for seed, episode in zip(evaluation.seeds, result.episodes, strict=True)
    )
    return to_csv(["policy", *sweep_columns, "seed", *metrics], rows)


def render_approaches_csv(evaluation: Evaluation) -> str:
    """Return CSV with a row for each policy, junction, approach and mode of `evaluation`."""
    sweep_columns = [evaluation.swept] if evaluation.swept else []
    rows = (
        [policy, *_get_sweep_cells(evaluation, point), *row.model_dump().values()]
        for point in evaluation.points
        for policy, result in point.results.items()
        for row in result.approaches
    )
    return to_csv(["policy", *sweep_columns, *ApproachFigures.model_fields], rows)


def to_csv(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return CSV with the header `columns` and the data `rows`.

    Text that a spreadsheet would evaluate as a formula is escaped.
    """
    text = io.StringIO()
    csv.writer(text).writerows(map(_escape_formula, row) for row in (columns, *rows))
    return text.getvalue()


def _get_sweep_cells(evaluation: Evaluation, point: SweepPoint) -> list[object]:
    """Return the cell with the value of `point`, or no cell if `evaluation` has no sweep."""
    # A number must stay a number, or its minus sign would be escaped.
    cell = point.value if type(point.value) in (int, float) else point.label
    return [cell] if evaluation.swept else []


def _escape_formula(cell: object) -> object:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) else cell


def render_html(evaluation: Evaluation) -> str:
    """Return the report of `evaluation` as one HTML page, without scripts or external files."""
    # These are slow to import, and the CSV tables need neither.
    from jinja2 import Environment, PackageLoader, StrictUndefined

    from gyoji.evaluation import plots

    metrics = [metric for metric in evaluation.metrics if _is_varying(evaluation, metric)]
    paired_metrics = metrics[:_MAX_PAIRED_PLOTS] if evaluation.results else []
    timelines = {name: r.timeline for name, r in evaluation.results.items() if r.timeline}
    sweep_plots = []
    if evaluation.sweep:
        sweep_plots = [plots.plot_sweep(evaluation, name) for name in metrics[:_MAX_SWEEP_PLOTS]]
        if len(evaluation.metrics) >= 2:
            sweep_plots.append(plots.plot_trade_off(evaluation, *evaluation.metrics[:2]))
    loader = PackageLoader("gyoji.evaluation", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return environment.get_template("report.html").render(
        evaluation=evaluation,
        paired_plots={m: plots.plot_paired_differences(evaluation, m) for m in paired_metrics},
        sweep_plots=sweep_plots,
        timeline_plot=plots.plot_timelines(timelines) if timelines else None,
        to_data_url=lambda plot: "data:image/svg+xml;base64," + plots.encode_figure(plot, "svg"),
        align_approach_rows=_align_approach_rows,
        classify_difference=_classify_difference,
    )


def _is_varying(evaluation: Evaluation, metric: str) -> bool:
    """Return whether `metric` differs between any two episodes of `evaluation`."""
    results = [result for point in evaluation.points for result in point.results.values()]
    return len({episode.get(metric) for result in results for episode in result.episodes}) > 1


def _align_approach_rows(
    results: dict[str, PolicyResult], mode: str
) -> list[tuple[ApproachFigures, list[ApproachFigures | None]]]:
    """Return, for each approach of `mode`, a header row and its row in each of `results`."""
    columns = [{r.key: r for r in p.approaches if r.mode == mode} for p in results.values()]
    rows = {key: row for column in columns for key, row in column.items()}
    ordered = sorted(rows.values(), key=lambda row: (row.junction, row.approach or ""))
    return [(row, [column.get(row.key) for column in columns]) for row in ordered]


def _classify_difference(difference: Estimate, weight: float | None) -> str:
    """Classify `difference` as `better` or `worse`, by the sign of the objective's `weight`.

    Returns "" if the metric has no weight or the difference is not statistically significant.
    """
    if not weight or difference.high is None or abs(difference.mean) <= difference.margin:
        return ""
    return "better" if weight * difference.mean > 0 else "worse"
