"""The field types that several request and response schemas share."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from gyoji.core.episode import SEED_LIMIT


def declare_examples(*examples: JsonValue) -> ConfigDict:
    """Return a pydantic `model_config` that adds `examples` to the model's JSON schema."""
    return ConfigDict(json_schema_extra={"examples": list(examples)})


class MixedAction(BaseModel):
    """One agent's action in a mixed space: a discrete `choice` and continuous `values`."""

    choice: int
    values: list[float]


type AgentAction = int | list[float] | MixedAction
type Rows = list[list[float]]
type Mask = list[list[bool]]

Seed = Annotated[int, Field(ge=0, lt=SEED_LIMIT)]
Parameters = Annotated[dict[str, Any], Field(description="See the scenario's `params_schema`.")]
Structure = Annotated[
    dict[str, Any], Field(description="Named arrays that are constant within an episode.")
]
