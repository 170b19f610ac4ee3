"""The training loop: train, validate, keep the best checkpoint, score it and store it."""

import math
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import numpy as np
from safetensors.numpy import load

from gyoji.core.arrays import Metrics
from gyoji.core.card import Card, Cost, Scores, Training
from gyoji.core.episode import SCORING_SEEDS, VALIDATION_SEEDS
from gyoji.core.errors import ConflictError, InvalidInputError
from gyoji.core.scenario import resolve_params
from gyoji.evaluation.intervals import summarize_metrics
from gyoji.learn.algorithms import get_algorithm
from gyoji.learn.context import EpisodeSpec, TrainingContext
from gyoji.learn.learner import Snapshot
from gyoji.learn.progress import (
    Checkpoint,
    CurvePoint,
    Progress,
    RunRecord,
    read_checkpoint,
    write_checkpoint,
)
from gyoji.learn.request import InitialPolicy, ResolvedRequest, TrainRequest, check_request
from gyoji.policies.model import WEIGHTS_FILE
from gyoji.policies.stored import build_policy
from gyoji.store.catalog import Catalog
from gyoji.workers.executor import RolloutExecutor

_CHECKPOINT_INTERVAL_S = 5.0
_REPORT_INTERVAL_S = 0.25
_REQUIRED_LIBRARIES = ("gyoji", "libsumo", "numpy", "onnx", "onnxruntime")
_OPTIONAL_LIBRARIES = ("cmaes", "torch", "stable_baselines3", "sb3_contrib")
"""The card lists the versions of those that the run has imported."""

type _Activity = Literal["training", "validating", "scoring"]


def train_policy(
    request: TrainRequest,
    catalog: Catalog,
    executor: RolloutExecutor,
    on_progress: Callable[[Progress], None] = lambda _: None,
    checkpoint_directory: Path | None = None,
) -> Card:
    """Train a policy, store it, and return its card.

    Args:
        request: The scenario, the algorithm and the budget.
        catalog: Resolves the request's names, and stores the policy.
        executor: Runs the episodes.
        on_progress: Receives progress reports. If it raises, the run ends and nothing is stored.
        checkpoint_directory: Receives checkpoints. If it holds one, the run resumes from it.

    Raises:
        InvalidInputError: `request` is invalid, or training diverged.
        ConflictError: The checkpoint does not match the scenario.
    """
    run = _TrainingRun(check_request(request, catalog), executor, on_progress, checkpoint_directory)
    best = run.run_rounds()
    return catalog.stored_policies.add_files(run.score_policy(best), best)


class _TrainingRun:
    """The execution of one training request, which may resume from a checkpoint."""

    def __init__(
        self,
        resolved: ResolvedRequest,
        executor: RolloutExecutor,
        on_progress: Callable[[Progress], None],
        checkpoint_directory: Path | None,
    ) -> None:
        checkpoint = read_checkpoint(checkpoint_directory) if checkpoint_directory else None
        self._resolved, self._on_progress = resolved, on_progress
        self._checkpoint_directory = checkpoint_directory
        self._record = checkpoint.record if checkpoint else RunRecord()
        self._best = checkpoint.best if checkpoint else None
        self._activity: _Activity = "training"
        self._start_time = time.monotonic() - self._record.wall_s
        self._last_checkpoint_s = self._last_report_s = self._record.wall_s
        self._context = self._build_context(executor)
        self._learner = get_algorithm(resolved.algo).load_learner()(self._context, resolved.hyper)
        if checkpoint:
            self._load_checkpoint(checkpoint)
            return
        for incumbent in self._learner.incumbents():
            self._validate_snapshot(incumbent)
        if resolved.initial_policy:
            self._load_initial_policy(resolved.initial_policy)

    def run_rounds(self) -> Snapshot:
        """Train until the budget is spent, and return the best validated policy."""
        record, count = self._record, self._resolved.hyper.validations
        while record.validated_at < 1:
            self._set_activity("training")
            self._train_round()
            progress = self._budget_fraction
            is_due = math.floor(progress * count) > math.floor(record.validated_at * count)
            if is_due:
                self._validate_snapshot(self._learner.snapshot())
                record.validated_at = progress
            if is_due or self._wall_s > self._last_checkpoint_s + _CHECKPOINT_INTERVAL_S:
                self._save_checkpoint()
        assert self._best
        return self._best

    def score_policy(self, snapshot: Snapshot) -> Card:
        """Evaluate `snapshot`, and return its card with the training record and the scores.

        `gyoji evaluate` reproduces these scores.
        """
        resolved, card = self._resolved, self._learner.card
        self._set_activity("scoring")
        params = resolve_params(card, resolved.scenario, resolved.request.params)
        seeds = list(SCORING_SEEDS[: resolved.hyper.scoring_episodes])
        episodes = self._evaluate_snapshot(snapshot, [EpisodeSpec(params, seed) for seed in seeds])
        scores = Scores(seeds=seeds, metrics=summarize_metrics(episodes))
        return card.model_copy(update={"training": self._describe_training(), "scores": scores})

    @property
    def _wall_s(self) -> float:
        return time.monotonic() - self._start_time

    @property
    def _budget_fraction(self) -> float:
        by_decisions = self._record.training.decisions / (self._resolved.decisions or math.inf)
        by_time = self._wall_s / 60 / (self._resolved.request.minutes or math.inf)
        return min(1.0, max(by_decisions, by_time))

    @property
    def _best_point(self) -> CurvePoint | None:
        curve = self._record.curve
        points = curve if self._learner.KEEPS_EARLIER_ON_TIE else reversed(curve)
        return max(points, key=lambda point: point.score, default=None)

    def _build_context(self, executor: RolloutExecutor) -> TrainingContext:
        resolved, scenario = self._resolved, self._resolved.scenario
        layout = executor.get_layout(scenario, resolved.variants[0])
        resolved.check_layout(layout)
        card = Card(
            name=resolved.name,
            kind="trained",
            description=f"Trained on {scenario.id} with {resolved.algo}.",
            scenario=scenario.id,
            family=scenario.family,
            params=resolved.params.policy_needs,
            observation_space=layout.observation_space,
            action_space=layout.action_space,
        )
        return TrainingContext(
            scenario=scenario,
            variants=resolved.variants,
            scenarios=resolved.scenarios,
            layout=layout,
            card=card,
            executor=executor,
            seed=resolved.request.seed,
            counters=self._record.training,
            on_progress=self._report_progress_if_due,
        )

    def _load_checkpoint(self, checkpoint: Checkpoint) -> None:
        if not self._learner.accepts_weights(checkpoint.weights):
            scenario_id = self._resolved.scenario.id
            raise ConflictError(
                f"the checkpoint is incompatible with {scenario_id!r}, which has changed since"
            )
        self._learner.load_weights(checkpoint.weights)
        self._learner.load_state(checkpoint.state)

    def _load_initial_policy(self, policy: InitialPolicy) -> None:
        """Load the weights of `policy` and validate it, so that no worse policy is stored."""
        weights = load(policy.snapshot[WEIGHTS_FILE])
        if not self._learner.accepts_weights(weights):
            raise InvalidInputError(
                f"from: the weights of {policy.card.ref!r} are incompatible with this algorithm's "
                "network on this scenario"
            )
        self._learner.load_weights(weights)
        self._record.started_from = policy.card.ref
        self._validate_snapshot(policy.snapshot)

    def _train_round(self) -> None:
        try:
            self._learner.train_round(self._budget_fraction)
        finally:  # torch may raise on the first NaN, with a message that hides the cause.
            if not all(np.isfinite(array).all() for array in self._learner.get_weights().values()):
                message = "hyper: training diverged; try a lower learning rate"
                raise InvalidInputError(message) from None

    def _validate_snapshot(self, snapshot: Snapshot) -> None:
        self._set_activity("validating")
        seeds = VALIDATION_SEEDS[: self._resolved.hyper.validation_episodes]
        episodes = self._evaluate_snapshot(snapshot, self._context.assign_variants(seeds))
        point = CurvePoint(
            decisions=self._record.training.decisions,
            wall_s=self._wall_s,
            score=float(
                np.mean([self._resolved.scenario.compute_score(metrics) for metrics in episodes])
            ),
            metrics={name: estimate.mean for name, estimate in summarize_metrics(episodes).items()},
        )
        self._record.curve.append(point)
        if self._best_point is point:
            self._best = snapshot

    def _evaluate_snapshot(self, snapshot: Snapshot, specs: list[EpisodeSpec]) -> list[Metrics]:
        context, policy = self._context, build_policy(self._learner.card, snapshot)
        rollouts = [context.build_rollout(spec, policy) for spec in specs]
        return [result.metrics for result in context.run_rollouts(rollouts, self._record.testing)]

    def _save_checkpoint(self) -> None:
        self._last_checkpoint_s = self._record.wall_s = self._wall_s
        if directory := self._checkpoint_directory:
            weights, state = self._learner.get_weights(), self._learner.get_state()
            write_checkpoint(directory, Checkpoint(self._record, weights, state, self._best))

    def _set_activity(self, activity: _Activity) -> None:
        if activity != self._activity:
            self._activity = activity
            self._report_progress()

    def _report_progress_if_due(self) -> None:
        if self._wall_s > self._last_report_s + _REPORT_INTERVAL_S:
            self._report_progress()

    def _report_progress(self) -> None:
        self._last_report_s, counters = self._wall_s, self._record.training
        progress = Progress(
            stage=self._activity,
            fraction=self._budget_fraction,
            episodes=counters.episodes,
            decisions=counters.decisions,
            simulated_steps=counters.simulated_steps,
            wall_s=self._last_report_s,
            best=self._best_point,
            curve=self._record.curve,
        )
        self._on_progress(progress)

    def _describe_training(self) -> Training:
        resolved, training, testing = self._resolved, self._record.training, self._record.testing
        imported = (name for name in _OPTIONAL_LIBRARIES if name in sys.modules)
        return Training(
            algo=resolved.algo,
            seed=resolved.request.seed,
            scenario_version=resolved.scenario.version,
            params=resolved.params.model_dump(mode="json"),
            hyper=resolved.hyper.model_dump(mode="json"),
            started_from=self._record.started_from,
            libraries={name: version(name) for name in (*_REQUIRED_LIBRARIES, *imported)},
            cost=Cost(
                wall_s=round(self._wall_s, 1),
                workers=self._context.executor.worker_count,
                episodes=training.episodes + testing.episodes,
                decisions=training.decisions + testing.decisions,
                simulated_steps=training.simulated_steps + testing.simulated_steps,
            ),
        )
