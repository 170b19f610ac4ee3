"""The request and response bodies of `/v1/envs` and `/v1/batches`."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, FailFast, Field, SkipValidation, create_model, model_validator

from gyoji.api.schemas import AgentAction, Parameters, Rows, Seed, Structure, declare_examples
from gyoji.core.params import StrictModel
from gyoji.core.scene import Scene
from gyoji.core.spaces import ActionSpace, Box
from gyoji.core.step import RECORD_FIELDS, RecordField

MAX_STEPS = 1_000_000

StepCount = Annotated[int, Field(ge=0)]


class CreateEnvRequest(StrictModel):
    """The scenario and parameters of a new env."""

    model_config = declare_examples({"scenario": "ring", "params": {"length_m": 260}})

    scenario: str = Field(max_length=200)
    params: Parameters | None = None


class CreateBatchRequest(CreateEnvRequest):
    """The scenario, parameters and size of a new batch."""

    model_config = declare_examples({"scenario": "ring", "num_envs": 8})

    num_envs: int = Field(ge=1)


class ResetRequest(StrictModel):
    """The seed of the next episode."""

    model_config = declare_examples({"seed": 42})

    seed: Seed | None = Field(None, description="Null selects a random seed.")


class StepRequest(StrictModel):
    """An action to apply, or a policy that selects the actions."""

    action: object = None
    policy: str | None = Field(
        None, max_length=200, description="A policy reference: name, name@3 or name@alias."
    )
    steps: int = Field(
        1, ge=1, le=MAX_STEPS, description="The number of decisions, up to the episode's end."
    )
    expect_step: object = None
    expect_seed: object = None

    @model_validator(mode="after")
    def _check_action_source(self) -> Self:
        if (self.action is None) == (self.policy is None):
            raise ValueError("exactly one of `action` and `policy` is required")
        return self


class EnvStepRequest(StepRequest):
    """An action to apply, or a policy that selects the actions."""

    model_config = declare_examples({"action": [[0.5]]}, {"policy": "uncontrolled", "steps": 100})

    # The action space validates arrays much faster, and also checks their shape.
    action: SkipValidation[list[AgentAction] | None] = Field(
        None, description="One action per agent."
    )
    expect_step: StepCount | None = Field(
        None, description="The last result's `step`. A mismatch returns 409, so a retry is safe."
    )
    expect_seed: Seed | None = Field(None, description="The last result's `seed`.")


class BatchStepRequest(StepRequest):
    """An action for each env, or a policy that selects the actions."""

    model_config = declare_examples({"action": [[[0.5]], [[-0.5]]]}, {"policy": "uncontrolled"})

    action: SkipValidation[list[list[AgentAction]] | None] = None
    expect_step: Annotated[list[StepCount], FailFast()] | StepCount | None = Field(
        None, description="The last result's `step`, or one number for all envs."
    )
    expect_seed: Annotated[list[Seed], FailFast()] | None = Field(
        None, description="The last result's `seed`. It distinguishes episodes."
    )


class FilmRequest(StrictModel):
    """The policy that selects the actions for the recorded decision."""

    model_config = declare_examples({"policy": "uncontrolled"})

    policy: str = Field(max_length=200)


def _derive_json_type(field: RecordField, is_batch: bool) -> Any:
    """Return the JSON type of `field` as an annotation, with an env axis if `is_batch`."""
    annotation: Any = type(np.zeros((), field.dtype).item()) if field.dtype else AgentAction
    for _ in range(is_batch + sum(axis not in ("term", "action") for axis in field.axes)):
        annotation = list[annotation]
    if "term" in field.axes:
        annotation = dict[str, annotation]
    return annotation | None if "choice" in field.axes else annotation


def _create_record_model(*, is_batch: bool) -> type[BaseModel]:
    """Return a model of `RECORD_FIELDS`, each with a leading env axis if `is_batch`."""
    fields: dict[str, Any] = {
        field.name: (_derive_json_type(field, is_batch), Field(description=field.description))
        for field in RECORD_FIELDS
    }
    return create_model("Record", **fields)


class StepResult(_create_record_model(is_batch=False)):  # type: ignore[misc]
    """The result of a reset or a step. Each array has one row per agent."""

    model_config = declare_examples(
        {field.name: field.example for field in RECORD_FIELDS} | {"metrics": None, "policy": None}
    )

    metrics: dict[str, float] | None = Field(description="Null until the episode has ended.")
    policy: str | None = Field(description="The policy version that selected the actions, if any.")


class BatchResult(_create_record_model(is_batch=True)):  # type: ignore[misc]
    """A step result with a leading env axis. An env whose episode ended is already reset."""

    metrics: list[dict[str, float] | None]
    policy: list[str] | None
    final_observation: list[Rows | None] = Field(
        description="The last observation of each episode that just ended; otherwise null."
    )


class FilmResponse(BaseModel):
    """The result of one decision, and the scenes recorded until the next decision."""

    result: StepResult
    scenes: list[Scene]


class EnvSummary(BaseModel):
    """An open env or batch."""

    id: str = Field(examples=["5f0c9a7be3d24d1c8a6b0e4f7d213c98"])
    scenario: str = Field(examples=["ring"])
    params: Parameters
    num_envs: int = Field(description="The number of envs in a batch; 1 for a single env.")
    idle_s: float = Field(description="The time since its last use, in seconds.")


class ArrayType(BaseModel):
    """The dtype and shape of an array, which JSON does not preserve."""

    dtype: str = Field(examples=["float32"])
    shape: list[int]


class _Description(EnvSummary):
    """An env or batch with its agents and spaces."""

    agents: list[str]
    observation_space: Box
    observation_names: list[str]
    action_space: ActionSpace
    structure: Structure
    structure_types: dict[str, ArrayType]
    observation_sizes: list[int] | None = Field(
        description="Each agent's unpadded number of features, if they differ."
    )
    action_sizes: list[int] | None = Field(
        description="Each agent's unpadded number of choices, if they differ."
    )
    reward_terms: list[str]
    history: int = Field(description="The number of stacked observations, the newest first.")


class EnvDescription(_Description):
    """An env with its agents, spaces and latest result."""

    last: StepResult | None = Field(description="The latest result, in case a response was lost.")


class BatchDescription(_Description):
    """A batch with its agents, spaces and latest result."""

    last: BatchResult | None = Field(description="The latest result, in case a response was lost.")
