"""Validation and storage of an uploaded model. The untrusted file is parsed only in a worker."""

import contextlib
from collections.abc import Mapping
from typing import Any

from pydantic import Field

from gyoji.core.card import Card
from gyoji.core.errors import InvalidInputError, SimulationError, TooLargeError
from gyoji.core.layout import Layout
from gyoji.core.scenario import Scenario
from gyoji.core.settings import BaseGyojiSettings
from gyoji.core.step import Step
from gyoji.policies.model import load_runtime
from gyoji.store.catalog import Catalog
from gyoji.workers.env import Env
from gyoji.workers.pool import Pool

MAX_MODEL_BYTES = 32 << 20


class UploadSettings(BaseGyojiSettings):
    """The operator's timeout for validating a model."""

    model_check_s: float = Field(10, gt=0, le=3600)


def upload_model(
    pool: Pool,
    catalog: Catalog,
    name: str,
    scenario: Scenario,
    params: Mapping[str, Any],
    onnx: bytes,
    description: str = "",
) -> Card:
    """Validate an ONNX model against a scenario's spaces, store it, and return its card.

    Args:
        pool: The pool whose workers run the model.
        catalog: The catalog in which to store it.
        name: The policy's name. An existing name gets a new version.
        scenario: The scenario that the model is for.
        params: The scenario parameters that the model requires.
        onnx: The serialized model.
        description: The card's description.

    Raises:
        InvalidInputError: The model is invalid, incompatible, or slower than `model_check_s`.
        TooLargeError: `onnx` exceeds `MAX_MODEL_BYTES`.
    """
    catalog.check_policy_name(name)
    if len(onnx) > MAX_MODEL_BYTES:
        raise TooLargeError(f"file: a model may have at most {MAX_MODEL_BYTES >> 20} MiB")
    parsed = scenario.params.parse(params)
    with contextlib.closing(Env(pool.get_task_process(scenario, parsed))) as env:
        first_step = env.reset(0)
    card = Card(
        name=name,
        kind="uploaded",
        description=description or f"Uploaded for {scenario.id}.",
        scenario=scenario.id,
        family=scenario.family,
        params=parsed.model_dump(mode="json", include=set(params)) | parsed.policy_needs,
        observation_space=env.layout.observation_space,
        action_space=env.layout.action_space,
    )
    timeout_s = UploadSettings.load().model_check_s
    with contextlib.closing(pool.spawn_worker()) as worker:
        worker.run_function(_import_validator)
        worker.set_timeout(timeout_s)
        try:
            card = worker.run_function(_run_validator, card, onnx, env.layout, first_step)
        except SimulationError as error:
            raise InvalidInputError(
                f"file: the model must load and run within {timeout_s:g} s, but {error}"
            ) from None
    return catalog.stored_policies.add_model(card, onnx)


def _import_validator() -> None:
    """Import the ONNX libraries in the worker, before the timeout of the validation starts."""
    load_runtime()
    from gyoji.policies.inspection import validate_model  # noqa: F401


def _run_validator(card: Card, onnx: bytes, layout: Layout, first_step: Step) -> Card:
    from gyoji.policies.inspection import validate_model

    return validate_model(card, onnx, layout, first_step)
