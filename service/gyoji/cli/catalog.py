"""`gyoji scenarios` and `gyoji policies`, the commands that read and change the catalog."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer
from pydantic_core import to_json

from gyoji.cli import common
from gyoji.cli.common import JsonOption, ScenarioArgument, print_json, print_table, stdout
from gyoji.core.card import Card
from gyoji.core.errors import InvalidInputError
from gyoji.core.scenario import Scenario
from gyoji.policies.stored import list_exportable_files, read_file
from gyoji.store.catalog import Catalog
from gyoji.sumo.importing.metadata import Report
from gyoji.workers.model_upload import MAX_MODEL_BYTES, upload_model
from gyoji.workers.pool import get_shared_pool

scenarios_app, policies_app = common.create_app(), common.create_app()

PolicyArgument = Annotated[str, typer.Argument(help="NAME, NAME@VERSION or NAME@ALIAS.")]


@scenarios_app.command("list")
def list_scenarios(as_json: JsonOption = False) -> None:
    """List the built-in scenarios, then the uploaded ones.

    `--json` prints the list as JSON.
    """
    rows = [_summarize_scenario(scenario) for scenario in Catalog().list_scenarios()]
    if as_json:
        print_json(rows)
    else:
        print_table(["Scenario", "Description"], [(row["id"], row["description"]) for row in rows])


@scenarios_app.command("show")
def show_scenario(scenario: ScenarioArgument, as_json: JsonOption = False) -> None:
    """Show the parameters and compatible policies of `scenario`.

    The import report of an uploaded scenario is also shown. `--json` prints all
    of this as JSON.
    """
    catalog = Catalog()
    resolved = catalog.get_scenario(scenario)
    policies = [card.name for card in catalog.list_cards(resolved)]
    report = catalog.uploads.read_report(scenario) if resolved.files else None
    if as_json:
        details = {"params": resolved.params.model_json_schema(), "policies": policies}
        print_json(_summarize_scenario(resolved) | details | {"report": report})
        return
    stdout.print(f"{resolved.id}: {resolved.description}\n")
    defaults = resolved.params.parse().model_dump(mode="json")
    rows = [
        (name, to_json(defaults[name]).decode(), field.description or "")
        for name, field in resolved.params.model_fields.items()
    ]
    print_table(["Parameter", "Default", "Meaning"], rows)
    stdout.print(f"\nReward terms: {', '.join(resolved.params.REWARD_TERMS)}")
    stdout.print(f"Policies: {', '.join(policies)}")
    if report:
        stdout.print(f"\n{_format_report(report)}")


@scenarios_app.command("add")
def add_scenario(
    paths: Annotated[
        list[Path],
        typer.Argument(help="A .sumocfg, a directory, a zip, or a network and its route files."),
    ],
    name: Annotated[str, typer.Option(help="The id of the new scenario.")],
    config: Annotated[
        str | None, typer.Option(help="The configuration to use, if there are several.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Import the SUMO scenario in `paths` with the id `name`.

    The files are copied, and the originals are not modified. `config` selects the
    .sumocfg file if there are several. `--json` prints the report as JSON.
    """
    from gyoji.workers.scenario_import import import_scenario  # Slow to import.

    report = import_scenario(get_shared_pool(), Catalog(), name, paths, config)
    message = f"{_format_report(report)}\n\nAdded. Next: gyoji evaluate {name}"
    common.print_result(message, {"id": name, "report": report}, as_json)


@scenarios_app.command("remove")
def remove_scenario(scenario: ScenarioArgument, as_json: JsonOption = False) -> None:
    """Remove the uploaded scenario `scenario`.

    `--json` prints the result as JSON.
    """
    Catalog().uploads.remove_scenario(scenario)
    common.print_result(f"Removed {scenario}.", {"removed": scenario}, as_json)


@policies_app.command("list")
def list_policies(
    scenario: Annotated[
        str | None, typer.Option(help="List only the policies for this scenario.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List the latest version of every policy.

    `scenario` restricts the list to the policies that are compatible with it.
    `--json` prints their cards as JSON.
    """
    catalog = Catalog()
    cards = catalog.list_cards(None if scenario is None else catalog.get_scenario(scenario))
    if as_json:
        print_json(cards)
        return
    rows = []
    for card in cards:
        aliases = _format_pairs(catalog.get_aliases(card.name))
        rows.append([card.ref, card.kind, card.family or "all", aliases, card.description])
    print_table(["policy", "kind", "for", "aliases", "description"], rows)


@policies_app.command("show")
def show_policy(policy: PolicyArgument, as_json: JsonOption = False) -> None:
    """Show the card of `policy`.

    `--json` prints the card as JSON.
    """
    catalog = Catalog()
    card = catalog.get_card(policy)
    if as_json:
        print_json(card)
        return
    fields = _describe_card(card) | {
        "versions": ", ".join(map(str, catalog.stored_policies.get_index(card.name).versions)),
        "aliases": _format_pairs(catalog.get_aliases(card.name)),
    }
    print_table(["policy", card.ref], [(label, value) for label, value in fields.items() if value])
    if card.scores:
        stdout.print()
        common.print_card_scores(card.scores)


@policies_app.command("import")
def import_policy(
    file: Annotated[
        Path,
        typer.Argument(exists=True, dir_okay=False, help="ONNX, or a Stable-Baselines3 zip."),
    ],
    name: Annotated[str, typer.Option(help="Store it as the next version of this name.")],
    scenario: Annotated[str, typer.Option(help="The scenario that it was trained on.")],
    assignments: common.SetOption = None,
    description: Annotated[str, typer.Option(help="The description on its card.")] = "",
    vec_normalize: Annotated[
        Path | None,
        typer.Option(
            exists=True, dir_okay=False, help="For a zip: the file that VecNormalize.save wrote."
        ),
    ] = None,
    raw_observations: Annotated[
        bool,
        typer.Option("--raw-observations", help="For a zip: observations were not normalised."),
    ] = False,
    frame_stack: Annotated[
        int | None, typer.Option(min=1, help="For a zip: n_stack of VecFrameStack; 1 for none.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Validate the external model in `file`, and store it as a version of `name`.

    The model is checked against `scenario` with the parameters from `--set`.
    `description` is stored on its card, which `--json` prints as JSON.

    For a Stable-Baselines3 zip, `--vec-normalize`, `--raw-observations` and
    `--frame-stack` specify how observations were preprocessed in training.
    """
    catalog, pool = Catalog(), get_shared_pool()
    catalog.check_policy_name(name)
    resolved = catalog.get_scenario(scenario)
    params = common.parse_assignments("--set", assignments)
    if zipfile.is_zipfile(file):
        from gyoji.learn.sb3.importing import convert_sb3_model  # Slow to import.

        onnx = convert_sb3_model(
            file,
            pool.get_task_process(resolved, resolved.params.parse(params)).layout,
            vec_normalize=vec_normalize,
            raw_observations=raw_observations,
            frame_stack=frame_stack,
        )
    elif vec_normalize or raw_observations or frame_stack:
        raise InvalidInputError(
            "--vec-normalize, --raw-observations and --frame-stack apply only to a "
            f"Stable-Baselines3 zip, and {file.name} is not a zip"
        )
    else:
        with file.open("rb") as stream:
            onnx = stream.read(MAX_MODEL_BYTES + 1)  # The extra byte reveals an oversized file.
    card = upload_model(pool, catalog, name, resolved, params, onnx, description)
    common.print_result(f"Stored {card.ref}.", card, as_json)


@policies_app.command("alias")
def set_alias(
    policy: PolicyArgument,
    alias: Annotated[str, typer.Argument(help="The alias to set, such as production.")],
    as_json: JsonOption = False,
) -> None:
    """Make `alias` resolve to the policy version `policy`.

    A running server applies the change from its next request. `--json` prints the
    version's card as JSON.
    """
    card = Catalog().set_alias(policy, alias)
    common.print_result(f"{card.name}@{alias} is now {card.ref}.", card, as_json)


@policies_app.command("remove")
def remove_policy(policy: PolicyArgument, as_json: JsonOption = False) -> None:
    """Remove `policy`: all versions (NAME), one (NAME@3) or an alias (NAME@ALIAS).

    `--json` prints the result as JSON.
    """
    Catalog().remove_policy(policy)
    common.print_result(f"Removed {policy}.", {"removed": policy}, as_json)


@policies_app.command("export")
def export_policy(
    policy: PolicyArgument,
    file: Annotated[
        Path,
        typer.Argument(help="A file whose suffix is the format, such as .onnx, or a directory."),
    ],
    as_json: JsonOption = False,
) -> None:
    """Export `policy` to the path `file`.

    If `file` has a suffix, that selects the format. A directory receives the
    card, the model and the weights. `--json` prints the card as JSON.
    """
    catalog = Catalog()
    card = catalog.get_card(policy)
    with common.translate_write_errors(file):
        if file.suffix and not file.is_dir():
            file.write_bytes(catalog.export_policy(card.ref, file.suffix.lower()))
        else:
            _copy_policy_directory(catalog.get_policy_directory(card.ref), file)
    outcome = f" {card.description}" if card.improved is False else ""
    common.print_result(f"Wrote {card.ref} to {file}.{outcome}", card, as_json)


def _summarize_scenario(scenario: Scenario) -> dict[str, object]:
    return {"id": scenario.id, "description": scenario.description, "family": scenario.family}


def _format_report(report: Report) -> str:
    fixed = [f"{row.id}: {row.reason}" for row in report.signals if not row.controllable]
    lines = [
        f"Files: {', '.join(report.files)}",
        f"Time: {report.begin_s:.10g} to {report.end_s:.10g} s, in steps of {report.step_s:g} s",
        f"Demand: {report.vehicles:,} vehicles, {report.persons:,} persons",
        f"Controllable signals: {len(report.signals) - len(fixed)} of {len(report.signals)}",
    ]
    sections = {
        "Signals that keep their own program": fixed,
        "Options kept": [f"{name} = {value}" for name, value in report.options.items()],
        "Left out": report.left_out,
        "Notes": report.notes,
    }
    lines += ["\n  ".join([f"{heading}:", *items]) for heading, items in sections.items() if items]
    return "\n".join(lines)


def _copy_policy_directory(source: Path, target: Path) -> None:
    files = {path.name: read_file(path) for path in list_exportable_files(source).values()}
    target.mkdir(parents=True, exist_ok=True)
    # Another policy's weights or model in `target` would be mistaken for this policy's.
    if others := [path.name for path in target.glob("[!.]*") if path.name not in files]:
        raise InvalidInputError(f"file: {target} contains {others[0]}, which is not a policy file")
    for name, content in files.items():
        (target / name).write_bytes(content)


def _format_pairs(values: Mapping[str, object]) -> str:
    from gyoji.evaluation.schemas import format_param_value  # Slow to import.

    return ", ".join(f"{key}={format_param_value(value)}" for key, value in values.items())


def _describe_card(card: Card) -> dict[str, object]:
    """Return the table rows that describe `card`, by label. The caller omits empty values."""
    traits = {"env_only": card.env_only, "stochastic": card.stochastic, "slow": card.slow}
    fields: dict[str, object] = {
        "description": card.description,
        "kind": ", ".join([card.kind, *filter(traits.get, traits)]),
        "for": f"{card.family or 'all'} scenarios",
        "made on": card.scenario,
        "needs": _format_pairs(card.params),
        "structure": ", ".join(card.structure),
        "observes": card.observation_space and f"{card.observation_space.shape[0]} features",
        "acts in": card.action_space,
        "created": card.created and f"{card.created.astimezone():%Y-%m-%d %H:%M}",
    }
    if training := card.training:
        cost = f"{training.cost.simulated_steps:,} simulated steps in {training.cost.wall_s:g} s"
        fields["trained"] = f"{training.algo}, seed {training.seed}, {cost}"
        fields["started from"] = training.started_from
    return fields
