"""`gyoji train` and `gyoji jobs`, the commands that run and manage jobs."""

from typing import Annotated

import typer

from gyoji.cli import common
from gyoji.cli.common import JsonOption, RayOption, print_json, print_table, stderr, stdout
from gyoji.cli.episodes import exit_on_partial_failure, print_scores
from gyoji.core.card import Card, format_number
from gyoji.evaluation.schemas import Evaluation
from gyoji.jobs.job import Job, JobSummary
from gyoji.jobs.queue import JobQueue
from gyoji.jobs.supervisor import resume_in_foreground, train_in_foreground
from gyoji.learn.algorithms import list_algorithm_names
from gyoji.learn.progress import CurvePoint, Progress
from gyoji.learn.request import TrainRequest, check_request
from gyoji.store.catalog import Catalog

_COLUMNS = ("id", "kind", "scenario", "status", "done", "created", "policy")
_MAX_LOG_LINES = 40

train_app, jobs_app = common.create_app(), common.create_app()

JobArgument = Annotated[str, typer.Argument(metavar="ID", help="See `gyoji jobs list`.")]


@train_app.command()
def train_policy(
    scenario: common.ScenarioArgument,
    algo: Annotated[
        str | None,
        typer.Option(help=f"{', '.join(list_algorithm_names())}. Default: the first recipe's."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="Default: SCENARIO-ALGO.")] = None,
    initial_policy: Annotated[
        str | None, typer.Option("--from", metavar="POLICY", help="Fine-tune this policy.")
    ] = None,
    assignments: common.SetOption = None,
    hyper: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Set a hyper-parameter.")
    ] = None,
    seed: Annotated[int, typer.Option(help="The random seed of the training run.")] = 0,
    minutes: Annotated[float | None, typer.Option(help="The budget in minutes.")] = None,
    decisions: Annotated[int | None, typer.Option(help="The budget in env steps.")] = None,
    workers: common.WorkersOption = None,
    ray: RayOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train a policy on `scenario` with the algorithm `algo`, and store it as `name`.

    `--from` selects a policy to fine-tune. `--set` overrides scenario parameters,
    `hyper` overrides hyperparameters, and `seed` seeds the run. `minutes` and
    `decisions` set the budget. Omitted options default to the scenario's recipe.

    `workers` simulations run at once, locally or on the cluster at `ray`.
    `--json` prints the new policy's card as JSON.
    """
    request = TrainRequest.parse(
        {
            "scenario": scenario,
            "params": common.parse_assignments("--set", assignments),
            "algo": algo,
            "hyper": common.parse_assignments("--hyper", hyper),
            "name": name,
            "from": initial_policy,
            "seed": seed,
            "workers": workers,
            "minutes": minutes,
            "decisions": decisions,
        }
    )
    catalog = Catalog()
    metric = next(iter(check_request(request, catalog).scenario.objective))
    with common.create_progress_bar() as bar:
        task_id, printed_count = bar.add_task("starting", total=1), 0

        def show_progress(job: Job) -> None:
            nonlocal printed_count
            if isinstance(progress := job.progress, Progress):
                for point in progress.curve[printed_count:]:
                    stderr.print(_format_point(point, metric, is_best=point == progress.best))
                printed_count = len(progress.curve)
                bar.update(task_id, completed=progress.fraction, description=progress.stage)

        card = train_in_foreground(catalog, request, show_progress, ray)
    if as_json:
        print_json(card)
    else:
        _print_trained_card(card)


@jobs_app.command("list")
def list_jobs(as_json: JsonOption = False) -> None:
    """List every job, newest first.

    `--json` prints the list as JSON.
    """
    jobs = JobQueue(Catalog()).list_jobs()
    if as_json:
        print_json(jobs)
    else:
        print_table(_COLUMNS, map(_format_row, jobs))


@jobs_app.command("show")
def show_job(job_id: JobArgument, as_json: JsonOption = False) -> None:
    """Show the status, learning curve or results, and log tail of the job ID.

    `--json` prints the job as JSON, without the log.
    """
    queue = JobQueue(Catalog())
    job = queue.get_job(job_id)
    _print_job(job, as_json)
    if as_json:
        return
    stdout.print(f"\nRequest: {job.request.model_dump_json(exclude_defaults=True)}")
    if isinstance(job.progress, Progress) and job.progress.curve:
        rows = (
            [f"{point.wall_s:.0f}", f"{point.decisions:,}", format_number(point.score)]
            for point in job.progress.curve
        )
        stdout.print()
        print_table(["seconds", "decisions", "validation score"], rows)
    if isinstance(job.result, Evaluation):
        stdout.print()
        print_scores(job.result)
    if log_lines := queue.read_log(job.id).splitlines():
        stdout.print("\nLog:", *log_lines[-_MAX_LOG_LINES:], sep="\n")


@jobs_app.command("cancel")
def cancel_job(job_id: JobArgument, as_json: JsonOption = False) -> None:
    """Cancel the job ID, in whichever process runs it, and keep its checkpoint.

    `--json` prints the job as JSON.
    """
    _print_job(JobQueue(Catalog()).cancel_job(job_id), as_json)


@jobs_app.command("resume")
def resume_job(job_id: JobArgument, ray: RayOption = None, as_json: JsonOption = False) -> None:
    """Run the cancelled, failed or queued job ID in the foreground.

    The job continues from its checkpoint if it has one. `ray` is the address of a
    Ray cluster to simulate on. `--json` prints the job as JSON.
    """
    queue = JobQueue(Catalog())
    with common.create_progress_bar() as bar:
        task_id = bar.add_task(job_id, total=1)
        job = resume_in_foreground(
            queue, job_id, lambda job: bar.update(task_id, completed=job.fraction), ray
        )
    _print_job(job, as_json)
    if isinstance(job.result, Evaluation):
        exit_on_partial_failure(job.result)


@jobs_app.command("remove")
def remove_job(job_id: JobArgument, as_json: JsonOption = False) -> None:
    """Cancel the job ID, and delete its record and files.

    A policy that the job stored is kept. `--json` prints the job as JSON.
    """
    _print_job(JobQueue(Catalog()).remove_job(job_id), as_json)


def _format_point(point: CurvePoint, metric: str, *, is_best: bool) -> str:
    return (
        f"{point.wall_s:6.0f} s {point.decisions:>11,} decisions   "
        f"{metric} {format_number(point.metrics[metric])}, score {format_number(point.score)}"
    ) + (" (best)" if is_best else "")


def _print_trained_card(card: Card) -> None:
    assert card.training
    assert card.scores
    cost = card.training.cost
    stdout.print(f"Stored {card.ref}: {cost.wall_s:g} s, {cost.simulated_steps:,} simulated steps.")
    if card.improved is False:
        stdout.print(card.description)
    common.print_card_scores(card.scores)


def _print_job(job: Job, as_json: bool) -> None:
    if as_json:
        print_json(job)
        return
    print_table(_COLUMNS, [_format_row(job)])
    if job.error:
        stdout.print(f"\nError: {job.error}")
    if isinstance(job.result, Card) and job.result.improved is False:
        stdout.print(f"\n{job.result.description}")


def _format_row(job: JobSummary) -> list[str]:
    created, percentage = f"{job.created.astimezone():%Y-%m-%d %H:%M}", f"{job.fraction:.0%}"
    return [job.id, job.kind, job.scenario, job.status, percentage, created, job.policy or ""]
