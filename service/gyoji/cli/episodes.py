"""`gyoji run` and `gyoji evaluate`, the commands that run policies on episodes."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gyoji.cli import common
from gyoji.cli.common import stderr, stdout
from gyoji.core.card import format_number
from gyoji.core.episode import CallbackGroup, Rollout, RolloutCallback, resolve_seed
from gyoji.core.errors import InvalidInputError
from gyoji.core.scenario import resolve_params
from gyoji.evaluation.events import EventRecorder, describe_episode
from gyoji.evaluation.trace import TraceRecorder
from gyoji.store.catalog import Catalog
from gyoji.workers.executor import run_rollouts
from gyoji.workers.pool import get_shared_pool

if TYPE_CHECKING:
    from gyoji.evaluation.schemas import Evaluation

_MAX_PLOT_FRAMES = 1500
_PARTIAL_FAILURE_STATUS = 3

run_app, evaluate_app = common.create_app(), common.create_app()


@run_app.command()
def run_episode(
    scenario: common.ScenarioArgument,
    policy: Annotated[str, typer.Option(help="See `gyoji policies list`.")] = "uncontrolled",
    seed: Annotated[int | None, typer.Option(help="Default: a random seed.")] = None,
    assignments: common.SetOption = None,
    gui: Annotated[bool, typer.Option("--gui", help="Show the episode in sumo-gui.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Write a .png, .svg or .pdf plot.")] = None,
    record: Annotated[Path | None, typer.Option(help="Write every step as Parquet.")] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Run one episode of `scenario` under `policy`, and print its metrics.

    `seed` selects the episode, and `--set` overrides scenario parameters. `gui`
    shows it in sumo-gui. `plot` and `record` are the output paths of a plot and
    of a Parquet file. `--json` prints the metrics as JSON.
    """
    common.check_output("--plot", plot, (".png", ".svg", ".pdf"))
    common.check_output("--record", record)
    catalog, pool, seed = Catalog(), get_shared_pool(), resolve_seed(seed)
    resolved, loaded_policy = catalog.get_scenario(scenario), catalog.get_policy(policy)
    card = loaded_policy.card
    params = resolve_params(card, resolved, common.parse_assignments("--set", assignments))
    observers: dict[str, RolloutCallback] = {"events": EventRecorder()}
    if plot or record:
        observers["trace"] = TraceRecorder(None if record else _MAX_PLOT_FRAMES)
    rollout = Rollout(resolved, params, seed, loaded_policy, CallbackGroup(observers))
    (result,) = run_rollouts(pool, [rollout], gui=gui)
    trace = result.callback_result.get("trace")
    notes = describe_episode(
        f"{policy}, seed {seed}", result.metrics, result.callback_result["events"]
    )

    layout = pool.get_task_process(resolved, params, gui=gui).layout
    title = f"{scenario}, {card.ref}, seed {seed}"
    metadata: dict[str, object] = {"scenario": scenario, "policy": card.ref, "seed": seed}
    metadata |= {"params": layout.dump_params(params), "metrics": result.metrics}
    if as_json:
        common.print_json(metadata | {"notes": notes})
    else:
        rows = ([name, format_number(value)] for name, value in result.metrics.items())
        common.print_table([title, ""], rows)
        for note in notes:
            stdout.print(note)
    if plot:
        from gyoji.evaluation import plots  # Imports matplotlib.

        with common.translate_write_errors(plot):
            plots.plot_episode(trace, title).savefig(plot)
    if record:
        from gyoji.evaluation.record import write_record  # Imports pyarrow.

        with common.translate_write_errors(record):
            write_record(record, trace, layout, metadata)


@evaluate_app.command()
def evaluate_policies(
    scenario: common.ScenarioArgument,
    policy: Annotated[
        list[str] | None, typer.Option(help="Repeatable. Default: all compatible policies.")
    ] = None,
    episodes: Annotated[int, typer.Option(help="The number of episodes per policy.")] = 10,
    seed: Annotated[int, typer.Option(help="The first of the consecutive seeds.")] = 0,
    assignments: common.SetOption = None,
    sweep: Annotated[
        str | None, typer.Option(metavar="KEY=A,B,C", help="Repeat for each value of a parameter.")
    ] = None,
    report: Annotated[Path | None, typer.Option(help="Write an .html or .csv report.")] = None,
    csv: Annotated[Path | None, typer.Option(help="Write a CSV row for each episode.")] = None,
    approaches: Annotated[
        bool, typer.Option("--approaches", help="Also report by junction and approach.")
    ] = False,
    approaches_csv: Annotated[
        Path | None, typer.Option(help="Write the results by approach as CSV.")
    ] = None,
    workers: common.WorkersOption = None,
    ray: common.RayOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Compare policies on the same seeds of `scenario`, with 95% confidence intervals.

    Each `policy` runs `episodes` episodes with consecutive seeds from `seed`.
    `--set` overrides scenario parameters, and `sweep` repeats the comparison for
    each value of one. `workers` simulations run at once, locally or on the
    cluster at `ray`.

    `approaches` adds results by junction and approach. `report`, `csv` and
    `--approaches-csv` are output paths. `--json` prints the results as JSON.

    The exit status is 3 if some policies failed and the results of the others
    were reported.
    """
    # Imported here so that `gyoji run` starts without them.
    from gyoji.evaluation.compare import evaluate_policies
    from gyoji.evaluation.reports import render_approaches_csv, render_csv
    from gyoji.evaluation.schemas import EvaluateRequest
    from gyoji.workers.executor import open_executor

    common.check_output("--report", report, (".html", ".htm", ".csv"))
    common.check_output("--csv", csv)
    common.check_output("--approaches-csv", approaches_csv)
    is_html_report = report is not None and report.suffix.lower() != ".csv"
    request = EvaluateRequest.parse(
        {
            "scenario": scenario,
            "params": common.parse_assignments("--set", assignments),
            "policies": policy or [],
            "episodes": episodes,
            "seed": seed,
            "sweep": _parse_sweep(sweep) if sweep else None,
            "detail": is_html_report,
            "approaches": approaches or approaches_csv is not None,
        }
    )
    with open_executor(workers, ray) as executor, common.create_progress_bar() as bar:
        task_id = bar.add_task("Episodes", total=None)

        def update_bar(completed: int, total: int) -> None:
            bar.update(task_id, completed=completed, total=total)

        evaluation = evaluate_policies(request, Catalog(), executor, update_bar)
    if as_json:
        common.print_json(evaluation)
        _print_failures(evaluation)
    else:
        print_scores(evaluation)
        if approaches:
            _print_approaches(evaluation)
    outputs = [(csv, render_csv), (approaches_csv, render_approaches_csv)]
    for path, render in (*outputs, (report, _render_report if is_html_report else render_csv)):
        if path:
            with common.translate_write_errors(path):
                path.write_bytes(render(evaluation).encode())
    exit_on_partial_failure(evaluation)


def exit_on_partial_failure(evaluation: Evaluation) -> None:
    """Exit with status 3 if any policy of `evaluation` failed."""
    if evaluation.failed:
        raise typer.Exit(_PARTIAL_FAILURE_STATUS)


def print_scores(evaluation: Evaluation) -> None:
    """Print a table of scores for each sweep value of `evaluation`, then its notes and failures."""
    first, *rest = evaluation.seeds
    seeds = f"means over seeds {first} to {rest[-1]}, ± 95% interval" if rest else f"seed {first}"
    for point in evaluation.points:
        if not (results := point.distinct_results):
            continue
        stdout.print(
            f"{evaluation.scenario}{_format_sweep_value(evaluation, point.label)}: {seeds}"
        )
        columns = [result.intervals for result in results.values()]
        rows = (
            [name, *(column.get(name, "–") for column in columns)] for name in evaluation.metrics
        )
        common.print_table(["metric", *results], rows)
        for caveat in point.caveats:
            stdout.print(caveat)
    for note in evaluation.notes:
        stdout.print(note)
    for reason in evaluation.skipped.values():
        stderr.print(f"Skipped: {reason}")
    _print_failures(evaluation)


def _parse_sweep(text: str) -> dict[str, object]:
    parameter, separator, values_text = text.partition("=")
    if not separator:
        raise InvalidInputError(f"--sweep: expected KEY=A,B,C, not {text!r}")
    values = common.parse_value(values_text)
    if not isinstance(values, list):
        values = [common.parse_value(item.strip()) for item in values_text.split(",")]
    return {"parameter": parameter, "values": values}


def _render_report(evaluation: Evaluation) -> str:
    from gyoji.evaluation.reports import render_html  # Imports matplotlib.

    return render_html(evaluation)


def _print_approaches(evaluation: Evaluation) -> None:
    columns = ["junction", "approach", "mode", "per h", "delay_s", "LOS", "stops", "queue_p95"]
    for point in evaluation.points:
        suffix = _format_sweep_value(evaluation, point.label)
        for name, result in point.distinct_results.items():
            stdout.print(
                f"\n{name}{suffix}: {'by approach' if result.approaches else 'no signals'}"
            )
            rows = [
                [
                    *(row.junction, row.approach or "all", row.mode, round(row.volume_per_h)),
                    *(_format_cell(row.delay_s), row.level_of_service or "–"),
                    *(_format_cell(row.stops), row.queue_p95),
                ]
                for row in result.approaches
            ]
            if rows:
                common.print_table(columns, rows)


def _print_failures(evaluation: Evaluation) -> None:
    for name, cause in evaluation.failed.items():
        stderr.print(f"Failed: {name}: {cause}")


def _format_sweep_value(evaluation: Evaluation, label: str) -> str:
    return f", {evaluation.swept}={label}" if evaluation.swept else ""


def _format_cell(value: float | None) -> str:
    return "–" if value is None else format_number(value, 3)
