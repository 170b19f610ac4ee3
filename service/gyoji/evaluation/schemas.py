"""The request and the result of an evaluation, as the API and the job store serialize them."""

import json
from itertools import islice
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from gyoji.core.arrays import Metrics
from gyoji.core.card import Estimate
from gyoji.core.episode import SEED_LIMIT
from gyoji.core.params import StrictModel

type Mode = Literal["vehicle", "bus", "pedestrian"]
type EventKind = Literal["gridlock", "collision", "teleport"]

_COMPASS_DIRECTIONS = ("N", "NE", "E", "SE", "S", "SW", "W", "NW")


def format_param_value(value: object) -> str:
    """Return the parameter `value` in the syntax of `--set`: a string as it is, or else JSON."""
    return value if isinstance(value, str) else json.dumps(value)


class Sweep(StrictModel):
    """One scenario parameter, and the values at which to evaluate it."""

    parameter: str
    values: list[Any] = Field(min_length=1, max_length=50)


class EvaluateRequest(StrictModel):
    """The options of `gyoji evaluate`, and of an evaluation job."""

    scenario: str
    params: dict[str, Any] = Field(
        {}, description="Scenario parameters. They override those on a policy's card."
    )
    policies: list[str] = Field(
        [],
        max_length=100,
        description="The policies to compare. The first is the reference for differences. "
        "Default: every compatible policy.",
    )
    episodes: int = Field(10, ge=1, le=10_000)
    seed: int = Field(
        0, ge=0, lt=SEED_LIMIT, description="The first of `episodes` consecutive seeds."
    )
    sweep: Sweep | None = None
    detail: bool = Field(True, description="Collect all data that the HTML report shows.")
    approaches: bool = Field(False, description="Collect figures by approach, even without detail.")
    workers: int | None = Field(None, ge=1, le=4096)

    @property
    def seeds(self) -> list[int]:
        """The episode seeds, which are the same for every policy."""
        return list(range(self.seed, self.seed + self.episodes))

    @property
    def points(self) -> list[dict[str, Any]]:
        """The parameter overrides at each point of the sweep. Without a sweep there is one."""
        if self.sweep is None:
            return [self.params]
        return [self.params | {self.sweep.parameter: value} for value in self.sweep.values]

    @model_validator(mode="after")
    def _check_last_seed(self) -> Self:
        if self.seed + self.episodes > SEED_LIMIT:
            raise ValueError(f"seed: the last seed must be below {SEED_LIMIT}")
        return self


class Timeline(BaseModel):
    """Network totals over one episode, with one entry in each list for each sampled time."""

    time_s: list[float]
    vehicles: list[int]
    halting: list[int]
    mean_speed: list[float | None]


class ApproachFigures(BaseModel):
    """The measures of effectiveness for one mode at one approach or signal, over all seeds."""

    junction: str = Field(description="The signal's id.")
    approach: str | None = Field(description="An edge or a crossing; null for the whole junction.")
    mode: Mode = Field(description="Buses and trams are not counted as vehicles.")
    volume_per_h: float = Field(description="Road users that passed the stop line, per hour.")
    delay_s: float | None = Field(
        description="Mean control delay per arriving road user; null if none arrived."
    )
    delay_change_s: float | None = Field(
        None, description="The difference in `delay_s` from the first policy."
    )
    level_of_service: str | None
    stops: float | None = Field(description="Mean stops per arriving road user.")
    queue_p95: int = Field(description="The 95th percentile over time of the halted road users.")
    x: float | None = Field(description="With `y`, the stop line's position in metres.")
    y: float | None
    heading: float | None = Field(description="Direction of travel, degrees clockwise from north.")

    @property
    def key(self) -> tuple[str, str | None, str]:
        """The junction, approach and mode, which identify this row under every policy."""
        return self.junction, self.approach, self.mode

    @property
    def compass_direction(self) -> str:
        """The direction of travel, such as `NE`, or "" without a heading."""
        return "" if self.heading is None else _COMPASS_DIRECTIONS[round(self.heading / 45) % 8]


class Event(BaseModel):
    """A gridlock, or all the collisions or teleports at one location in one episode."""

    kind: EventKind
    seed: int
    time_s: float = Field(description="The simulation time of the first occurrence.")
    junctions: list[str] = Field(description="The location; for a lane, the junction it leads to.")
    lane: str | None = Field(None, description="The lane of the first occurrence, if known.")
    count: int = 1


class PolicyResult(BaseModel):
    """The results of one policy on all seeds."""

    policy: str = Field(description="The name and version of the evaluated policy.")
    params: dict[str, Any] = Field(description="The scenario parameters of its episodes.")
    episodes: list[Metrics] = Field(description="Each episode's metrics, in the order of `seeds`.")
    mean: Metrics
    intervals: dict[str, Estimate]
    difference: dict[str, Estimate] = Field(
        description="The difference of each metric from the first policy, paired by seed."
    )
    events: list[Event] = Field([], description="The events, sorted by seed and then by time.")
    timeline: Timeline | None = Field(None, description="The timeline of the first seed.")
    space_time_png: str | None = Field(
        None, description="The space-time diagram of the first seed, as a base64 PNG."
    )
    approaches: list[ApproachFigures] = Field(
        [], description="The figures by approach. Empty unless `detail` or `approaches` is set."
    )
    delay_map_png: str | None = Field(None, description="A map of `delay_change_s`, in base64.")


class SweepPoint(BaseModel):
    """The results of all policies at one value of the swept parameter."""

    value: Any
    results: dict[str, PolicyResult] = Field(
        description="The results by policy, without the policies that failed at this value."
    )
    nothing_to_control: bool = Field(False, description="If true, all policies share one run.")

    @property
    def distinct_results(self) -> dict[str, PolicyResult]:
        """The results that a table shows: only the first if there was nothing to control."""
        return dict(islice(self.results.items(), 1 if self.nothing_to_control else None))

    @property
    def label(self) -> str:
        """The parameter's value, formatted for display."""
        return format_param_value(self.value)

    @property
    def caveats(self) -> list[str]:
        """A warning for each policy whose scenario parameters differ from the first policy's."""
        if not self.results:
            return []
        (reference_name, reference), *others = self.distinct_results.items()
        caveats = []
        for name, result in others:
            differences = ", ".join(
                f"{key}={format_param_value(value)}"
                for key, value in result.params.items()
                if value != reference.params[key]
            )
            if differences:
                caveats.append(f"{name} ran with {differences}, unlike {reference_name}.")
        return caveats


class Evaluation(BaseModel):
    """The results of several policies on the same seeds."""

    scenario: str
    seeds: list[int]
    objective: dict[str, float] = Field(description="Weights on metrics; a higher sum is better.")
    results: dict[str, PolicyResult] = Field(
        description="The results by policy. In a sweep, these are the results at its first value."
    )
    swept: str | None = None
    sweep: list[SweepPoint] = []
    skipped: dict[str, str] = Field({}, description="Incompatible policies, and the reason.")
    failed: dict[str, str] = Field({}, description="Policies that failed, and the cause.")
    notes: list[str] = Field(
        [], description="Messages on gridlocks, collisions, teleports, or nothing to control."
    )

    @property
    def points(self) -> list[SweepPoint]:
        """The points of the sweep or, without a sweep, the results as a single point."""
        return self.sweep or [SweepPoint(value=None, results=self.results)]

    @property
    def policies(self) -> list[str]:
        """The name of every policy that has a result at some point of the sweep."""
        return list(dict.fromkeys(name for point in self.points for name in point.results))

    @property
    def metrics(self) -> list[str]:
        """The name of every metric in any result, those of the objective first."""
        results = [result for point in self.points for result in point.results.values()]
        names = [name for result in results for name in result.mean]
        return list(dict.fromkeys([*(name for name in self.objective if name in names), *names]))
