"""Running the episodes of an evaluation, and keeping only the data that its results need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gyoji.core.arrays import Metrics
from gyoji.core.episode import CallbackGroup, Rollout, RolloutCallback, RolloutResult
from gyoji.core.errors import GyojiError
from gyoji.core.layout import Layout
from gyoji.core.params import Params
from gyoji.core.policy import Policy
from gyoji.core.scenario import Scenario
from gyoji.core.step import Step
from gyoji.core.task import Task
from gyoji.evaluation.approach_recorder import ApproachRecorder
from gyoji.evaluation.approaches import NetworkCounts
from gyoji.evaluation.events import EventRecorder
from gyoji.evaluation.schemas import EvaluateRequest, Event
from gyoji.evaluation.trace import Trace, TraceRecorder
from gyoji.workers.executor import RolloutExecutor

_MAX_REPORT_FRAMES = 400


@dataclass(eq=False)
class PolicyRun:
    """The episodes of one policy on all seeds, at one point of the sweep."""

    name: str
    policy: Policy
    params: Params
    layout: Layout
    is_traced: bool = False
    """Whether the first seed's trace is recorded, for the report."""
    metrics_by_seed: dict[int, Metrics] = field(default_factory=dict)
    errors_by_seed: dict[int, GyojiError] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    approach_counts: NetworkCounts = field(default_factory=NetworkCounts)
    trace: Trace | None = None
    no_agent_reasons: list[str] = field(default_factory=list)
    """An explanation for each episode in which no agent was ever active."""
    substitute: PolicyRun | None = None
    """A run without agents whose results also apply to this one, which is then not simulated."""

    @property
    def simulated_run(self) -> PolicyRun:
        """The run that holds this run's results: `substitute` if it is set, or else this run."""
        return self.substitute or self

    def add_result(self, seed: int, result: RolloutResult | GyojiError) -> None:
        """Record `result`, the measurements or the error of the episode with `seed`."""
        if isinstance(result, GyojiError):
            self.errors_by_seed[seed] = result
            return
        outputs = result.callback_result
        self.metrics_by_seed[seed] = result.metrics
        self.events += outputs["events"]
        self.trace = outputs.get("trace", self.trace)
        if "approach_counts" in outputs:
            self.approach_counts.add_counts(outputs["approach_counts"])
        if reason := outputs["no_agent_reason"]:
            self.no_agent_reasons.append(reason)


class _AgentActivityRecorder(RolloutCallback):
    """Detects an episode in which no agent is ever active."""

    def __init__(self) -> None:
        self._had_agent = False

    def on_step(self, task: Task, step: Step) -> None:
        """Record whether `step` has an active agent."""
        self._had_agent = self._had_agent or bool(step.active.any())

    def get_result(self, task: Task) -> str | None:
        """Return the reason why `task` had no active agent, or None if it had one."""
        return None if self._had_agent else task.explain_no_agents()


def execute_runs(
    request: EvaluateRequest,
    scenario: Scenario,
    runs_by_point: Sequence[Sequence[PolicyRun]],
    executor: RolloutExecutor,
    on_progress: Callable[[int, int], None],
) -> None:
    """Simulate every run that has no substitute, in place. A run stops at its first error.

    Args:
        request: Gives the seeds, and which measurements to take.
        scenario: The scenario to simulate.
        runs_by_point: The runs at each point of the sweep.
        executor: Runs the rollouts.
        on_progress: Called with the number of finished episodes and the total.
    """
    batch = [(run, peers) for peers in runs_by_point for run in peers if not run.substitute]
    while batch:
        _execute_batch(request, scenario, batch, executor, on_progress)
        batch = []
        for peers in runs_by_point:
            # If a substitute failed, the first run that depended on it becomes the substitute.
            if orphans := [r for r in peers if r.substitute and r.substitute.errors_by_seed]:
                for run in orphans:
                    run.substitute = None if run is orphans[0] else orphans[0]
                batch.append((orphans[0], peers))


def _execute_batch(
    request: EvaluateRequest,
    scenario: Scenario,
    batch: Sequence[tuple[PolicyRun, Sequence[PolicyRun]]],
    executor: RolloutExecutor,
    on_progress: Callable[[int, int], None],
) -> None:
    """Simulate the runs in `batch`, and record their results in place.

    Each entry of `batch` is a run and the list of all runs at its sweep point. The other parameters
    are those of `execute_runs`.
    """
    untraced, traced = (_create_callback(request, is_traced=flag) for flag in (False, True))
    rollouts = [
        Rollout(scenario, run.params, seed, run.policy, traced if is_traced else untraced)
        for run, _ in batch
        for seed in request.seeds
        for is_traced in [run.is_traced and seed == request.seed]
    ]
    skipped_count = 0

    def should_skip(index: int) -> bool:
        nonlocal skipped_count
        run, _ = batch[index // request.episodes]
        has_failed = any(seed < rollouts[index].seed for seed in run.errors_by_seed)
        skipped_count += (is_skipped := has_failed or run.substitute is not None)
        return is_skipped

    on_progress(0, len(rollouts))
    attempts = executor.attempt_rollouts(rollouts, should_skip)
    for done_count, (index, result) in enumerate(attempts, 1):
        run, peers = batch[index // request.episodes]
        run.add_result(rollouts[index].seed, result)
        if run is peers[0] and len(run.no_agent_reasons) == request.episodes:
            for other in peers[1:]:
                # An `env_only` policy can change the simulation even without an agent.
                if other.params == run.params and not other.policy.card.env_only:
                    other.substitute = run
        on_progress(done_count + skipped_count, len(rollouts))
    on_progress(len(rollouts), len(rollouts))


def _create_callback(request: EvaluateRequest, *, is_traced: bool) -> RolloutCallback:
    """Return the recorders required by `request`, with a trace recorder if `is_traced`."""
    recorders = {"events": EventRecorder(), "no_agent_reason": _AgentActivityRecorder()}
    if request.detail or request.approaches:
        recorders["approach_counts"] = ApproachRecorder()
    if is_traced:
        recorders["trace"] = TraceRecorder(_MAX_REPORT_FRAMES)
    return CallbackGroup(recorders)
