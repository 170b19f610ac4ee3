"""The requests and records of jobs, and the validation of a request at submission."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field, model_validator

from gyoji.core.card import Card
from gyoji.core.errors import describe_unknown_name
from gyoji.core.params import StrictModel
from gyoji.evaluation.compare import select_candidates
from gyoji.evaluation.schemas import EvaluateRequest, Evaluation
from gyoji.learn.memory import Allocation, check_episode_count, check_memory
from gyoji.learn.progress import Progress
from gyoji.learn.request import TrainRequest, check_request
from gyoji.store.catalog import Catalog
from gyoji.workers.executor import LocalExecutor
from gyoji.workers.pool import Pool

type Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]

OPEN_STATUSES = ("queued", "running")

_FIELD_BY_FLAG = {"set": "params", "policy": "policies"}
_BYTES_PER_EPISODE = 8_000
_BYTES_PER_SIGNAL_AND_EPISODE = 4_000
"""The size in bytes of one episode's counts at the approaches of one signal."""
_MAX_UNMEASURED_EPISODES = 100
"""Up to this many results fit in memory for any network, so its signals need not be counted."""


class _Options(StrictModel):
    """A request that also accepts the flag names of the matching CLI command as field names."""

    @model_validator(mode="before")
    @classmethod
    def _rename_flags(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        known = [field.alias or name for name, field in cls.model_fields.items()]
        options = {}
        for key, value in data.items():
            name = _FIELD_BY_FLAG.get(key, key)
            if name not in (*known, *cls.model_fields):
                raise ValueError(describe_unknown_name("option", key[:80], known))
            if name in options:
                raise ValueError(f"{name}: it is given twice, under two names")
            options[name] = [value] if key == "policy" and isinstance(value, str) else value
        return options


class TrainJob(TrainRequest, _Options):
    """Train a policy and store it."""

    kind: Literal["train"]


class EvaluateJob(EvaluateRequest, _Options):
    """Compare policies on the same seeds."""

    kind: Literal["evaluate"]


type JobRequest = Annotated[TrainJob | EvaluateJob, Field(discriminator="kind")]


class EvaluationProgress(BaseModel):
    """The progress of an evaluation."""

    fraction: float
    episodes: int
    total_episodes: int


class JobSummary(BaseModel):
    """A job without its request, progress and result."""

    id: str = Field(examples=["9f3c1e7a5b2d4c68"])
    kind: Literal["train", "evaluate"]
    scenario: str
    status: Status = Field(description="A job whose process died is queued until it is resumed.")
    fraction: float = Field(description="The completed fraction of the work, from 0 to 1.")
    attempts: int = Field(description="The number of times that its process was started.")
    created: datetime
    started: datetime | None
    finished: datetime | None
    policy: str | None = Field(description="The policy that it stored.", examples=["ring-ppo@1"])
    error: str | None = Field(description="The cause of its failure.")

    @property
    def ended(self) -> bool:
        """Whether the job has succeeded, failed or been cancelled."""
        return self.status not in OPEN_STATUSES


class Job(JobSummary):
    """A job with its request, progress and result."""

    request: JobRequest
    progress: Progress | EvaluationProgress | None = Field(description="The latest progress.")
    result: Card | Evaluation | None

    @property
    def is_request_lost(self) -> bool:
        """Whether `request` is a placeholder for one that cannot be read."""
        return not self.request.scenario


def check_job(request: JobRequest, catalog: Catalog, pool: Pool | None = None) -> JobRequest:
    """Validate a request at submission, so that it does not fail only when it starts.

    Args:
        request: The submitted request.
        catalog: Resolves the scenario and the policies that `request` names.
        pool: If provided, builds the task to check its layout too.

    Returns:
        The request to store, with `from` pinned to a version.

    Raises:
        GyojiError: A name is unknown, an option is invalid, or the job would not fit in memory.
    """
    if isinstance(request, EvaluateJob):
        candidates, _ = select_candidates(request, catalog)
        _check_evaluation_size(request, len(candidates), catalog, pool)
        if pool and request.policies:
            # Only the first sweep value is checked: building every network would take too long.
            first = request.model_copy(update={"params": request.points[0], "sweep": None})
            select_candidates(first, catalog, LocalExecutor(pool))
        return request
    plan = check_request(request, catalog)
    if pool:
        plan.check_layout(pool.get_task_process(plan.scenario, plan.variants[0]).layout)
    # A checkpoint is valid for one initial policy, even if its name or alias moves later.
    return (
        request.model_copy(update={"from_": plan.initial_policy.card.ref})
        if plan.initial_policy
        else request
    )


def _check_evaluation_size(
    request: EvaluateJob, policy_count: int, catalog: Catalog, pool: Pool | None
) -> None:
    """Raise `InvalidInputError` if the evaluation `request` exceeds the episode or memory limit.

    All results of its `policy_count` policies stay in memory until the job ends. If provided,
    `pool` builds the scenario from `catalog` to count its signals.
    """
    point_count = len(request.points)
    episode_count = request.episodes * policy_count * point_count
    factors = f"episodes={request.episodes} × {policy_count} policies"
    factors += f" × {point_count} sweep values" if request.sweep else ""
    check_episode_count(episode_count, factors)
    allocations = [Allocation(episode_count * _BYTES_PER_EPISODE, factors)]
    if pool and (request.detail or request.approaches) and episode_count > _MAX_UNMEASURED_EPISODES:
        scenario = catalog.get_scenario(request.scenario)
        layout = pool.get_task_process(scenario, scenario.params.parse(request.points[0])).layout
        if signal_count := len(layout.structure.get("phase_movements", ())):
            size_bytes = episode_count * signal_count * _BYTES_PER_SIGNAL_AND_EPISODE
            cause = f"{factors} × {signal_count} signals (detail, approaches)"
            allocations.append(Allocation(size_bytes, cause))
    check_memory(allocations)
