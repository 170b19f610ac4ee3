"""The policy card: a policy's identity, requirements, training record and scores."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from gyoji.core.spaces import ActionSpace, Box


def format_number(value: float, digits: int = 4) -> str:
    """Format `value` with `digits` significant digits, without rounding its integer part."""
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"


class Estimate(BaseModel):
    """A mean with its 95% confidence interval, which requires at least two episodes."""

    mean: float
    low: float | None = None
    high: float | None = None

    @property
    def margin(self) -> float:
        """The half-width of the confidence interval, or 0 if there is no interval."""
        return 0.0 if self.high is None else self.high - self.mean

    def __str__(self) -> str:
        suffix = f" ± {format_number(self.margin, 2)}" if self.margin > 1e-9 else ""
        return format_number(self.mean) + suffix


class Scores(BaseModel):
    """Metrics on held-out seeds, used neither for training nor for selecting the checkpoint."""

    seeds: list[int]
    metrics: dict[str, Estimate]


class Cost(BaseModel):
    """The time and simulation that training consumed, including validation."""

    wall_s: float
    workers: int
    episodes: int
    decisions: int
    simulated_steps: int


class Training(BaseModel):
    """The settings and library versions that reproduce a training run."""

    algo: str
    seed: int
    scenario_version: int
    params: dict[str, Any] = Field(description="Every scenario parameter, as resolved.")
    hyper: dict[str, Any]
    started_from: str | None = None
    libraries: dict[str, str]
    cost: Cost


class Card(BaseModel):
    """A policy's metadata, which is shown to users and checked before the policy runs."""

    name: str
    version: int | None = Field(None, description="The version number; null for a baseline.")
    kind: Literal["baseline", "shipped", "trained", "uploaded"] = "baseline"
    description: str = ""
    scenario: str | None = Field(None, description="The scenario that it was created for.")
    family: str | None = Field(None, description="The scenario family; null for all families.")
    params: dict[str, Any] = Field({}, description="The scenario parameters that it requires.")
    observation_space: Box | None = Field(
        None, description="The required observation space; null if it adapts to the road network."
    )
    action_space: ActionSpace | None = Field(
        None, description="The required action space; null if it adapts to the road network."
    )
    agents: list[str] | None = Field(
        None, description="The required agents, if each has its own neural network; else null."
    )
    structure: list[str] = Field([], description="The arrays of `structure` that it reads.")
    structure_digest: str | None = Field(
        None, description="The digest of those arrays, if it works on only one road network."
    )
    env_only: bool = Field(False, description="Whether it supports only `step`, and not `act`.")
    stochastic: bool = Field(False, description="Whether `act` can sample from it.")
    slow: bool = Field(
        False, description="Whether calls are slow, so that the server runs them in a worker."
    )
    formats: list[str] = Field([], description="The file formats that it can be exported to.")
    sha256: dict[str, str] = Field({}, description="The digest of each file, by its name.")
    created: datetime | None = None
    training: Training | None = None
    scores: Scores | None = None
    improved: bool | None = Field(
        None,
        description="Whether a timing search found a plan better than the network's own programs. "
        "Null for any other policy, or if it was not recorded.",
    )

    @property
    def ref(self) -> str:
        """The immutable reference: `name@version`, or `name` for a baseline."""
        return self.name if self.version is None else f"{self.name}@{self.version}"
