"""The routes `/v1/scenarios`: listing, describing, uploading and deleting scenarios."""

import shutil
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from fastapi import APIRouter, Depends, File, Form, UploadFile
from pydantic import BaseModel, Field

from gyoji.api.routing import ServiceDep, acquire_upload_slot
from gyoji.core.card import Card
from gyoji.core.errors import InvalidInputError
from gyoji.core.params import Params
from gyoji.core.scenario import Scenario, is_in_family
from gyoji.store.data_directory import check_name, translate_os_errors
from gyoji.sumo.importing.metadata import Report
from gyoji.workers.scenario_import import import_scenario

router = APIRouter(prefix="/v1/scenarios", tags=["scenarios"])

_MAX_FILENAME_BYTES = 255


class ScenarioSummary(BaseModel):
    """A scenario's metadata, compatible policies and parameter schema."""

    id: str = Field(examples=["ring"])
    description: str
    family: str = Field(description="Scenarios of one family share their policies.")
    version: int = Field(description="Incremented whenever a seed would give a different episode.")
    uploaded: bool
    featured: bool = Field(description="Whether it is the web page's default scenario.")
    objective: dict[str, float] = Field(
        description="Metric weights, primary metric first. A higher weighted sum is better."
    )
    reward_terms: list[str]
    algos: list[str] = Field(description="The algorithms that have a recipe, the default first.")
    policies: list[str] = Field(description="The names of the compatible policies.")
    params_schema: dict[str, Any] = Field(description="The JSON Schema of its parameters.")


class ScenarioDescription(ScenarioSummary):
    """A scenario's summary, with its import `report` if it was uploaded."""

    report: Report | None


class UploadScenarioResponse(BaseModel):
    """The `id` and import `report` of an uploaded scenario."""

    id: str = Field(examples=["my-city"])
    report: Report


@router.get("")
def list_scenarios(service: ServiceDep) -> list[ScenarioSummary]:
    """List the built-in and the uploaded scenarios."""
    cards = service.catalog.list_cards()
    return [_summarize_scenario(scenario, cards) for scenario in service.catalog.list_scenarios()]


@router.post("", status_code=201, dependencies=[Depends(acquire_upload_slot)])
def upload_scenario(
    service: ServiceDep,
    name: Annotated[str, Form(examples=["my-city"])],
    files: Annotated[list[UploadFile], File(description="A zip archive, or individual files.")],
    config: Annotated[str | None, Form(description="The .sumocfg, if there are several.")] = None,
) -> UploadScenarioResponse:
    """Import the SUMO scenario in `files` as `name`, after a dry run over its whole demand.

    `config` selects the .sumocfg file if `files` contains several.
    """
    check_name("name", name)
    with service.pool.create_temporary_directory() as upload_directory:
        for file in files:
            _save_upload(file, upload_directory)
        report = import_scenario(service.pool, service.catalog, name, [upload_directory], config)
    return UploadScenarioResponse(id=name, report=report)


@router.get("/{scenario_id}")
def get_scenario(service: ServiceDep, scenario_id: str) -> ScenarioDescription:
    """Return the parameter schema, compatible policies and import report of `scenario_id`."""
    catalog = service.catalog
    summary = _summarize_scenario(catalog.get_scenario(scenario_id), catalog.list_cards())
    report = catalog.uploads.read_report(scenario_id) if summary.uploaded else None
    return ScenarioDescription(**dict(summary), report=report)


@router.delete("/{scenario_id}", status_code=204)
def delete_scenario(service: ServiceDep, scenario_id: str) -> None:
    """Delete the uploaded scenario `scenario_id`."""
    service.catalog.uploads.remove_scenario(scenario_id)


def _summarize_scenario(scenario: Scenario, cards: list[Card]) -> ScenarioSummary:
    return ScenarioSummary(
        id=scenario.id,
        description=scenario.description,
        family=scenario.family,
        version=scenario.version,
        uploaded=scenario.files is not None,
        featured=scenario.featured,
        objective=dict(scenario.objective),
        reward_terms=list(scenario.params.REWARD_TERMS),
        algos=[recipe.algo for recipe in scenario.recipes],
        policies=[card.name for card in cards if is_in_family(card, scenario)],
        params_schema=_get_params_schema(scenario.params),
    )


@cache
def _get_params_schema(params_type: type[Params]) -> dict[str, Any]:
    return params_type.model_json_schema()


def _save_upload(file: UploadFile, upload_directory: Path) -> None:
    """Write `file` under `upload_directory`, at the relative path that a .sumocfg may refer to."""
    name = file.filename or ""
    parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts
    if not parts or ".." in parts or "\0" in name or len(name.encode()) > _MAX_FILENAME_BYTES:
        raise InvalidInputError(
            f"files: {name[:80]!r} must be a name of 1 to {_MAX_FILENAME_BYTES} bytes, without '..'"
        )
    path = upload_directory.joinpath(*parts)
    with translate_os_errors():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as destination:
                shutil.copyfileobj(file.file, destination)
        except FileExistsError, NotADirectoryError:
            raise InvalidInputError(f"files: the name {name!r} is used twice") from None
