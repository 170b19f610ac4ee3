"""A learner's access to the simulation: seeds, rollouts and the counters of their cost."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import batched, cycle
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from gyoji.core.card import Card
from gyoji.core.episode import TRAINING_SEEDS, Rollout, RolloutCallback, RolloutResult
from gyoji.core.layout import Layout
from gyoji.core.params import Params
from gyoji.core.policy import Policy
from gyoji.core.scenario import Scenario
from gyoji.workers.executor import RolloutExecutor

MIN_ROLLOUT_CHUNK = 256
_ROLLOUTS_PER_WORKER = 32
"""The rollouts per worker in one chunk, enough that workers are seldom idle at its end."""


class EpisodeSpec(NamedTuple):
    """The parameters and the seed that, with a policy, determine an episode."""

    params: Params
    seed: int


class TrainingCounters(BaseModel):
    """Running totals of a run's simulation. Checkpoints store them under these field names."""

    trials: int = 0
    """The training seeds allocated so far. Several episodes may share one."""
    episodes: int = 0
    decisions: int = 0
    simulated_steps: int = 0

    def add_result(self, result: RolloutResult) -> None:
        """Count the episode that produced `result`."""
        self.episodes += 1
        self.decisions += result.decisions
        self.simulated_steps += result.simulated_steps


@dataclass(kw_only=True)
class TrainingContext:
    """Runs a learner's episodes, so that training has its own seeds and all work is counted.

    Attributes:
        scenario: The scenario to train on.
        variants: Its parameter sets, which episodes use in round-robin order.
        scenarios: The other scenarios that `variants` refer to, by id.
        layout: The layout of the first variant.
        card: The base card of the policy in training.
        executor: Runs the rollouts.
        seed: The run's seed.
        counters: The totals of the training episodes.
        on_progress: Called after each episode, and by learners during long updates. It raises an
            exception to cancel the run.
    """

    scenario: Scenario
    variants: Sequence[Params]
    scenarios: Mapping[str, Scenario]
    layout: Layout
    card: Card
    executor: RolloutExecutor
    seed: int
    counters: TrainingCounters = field(default_factory=TrainingCounters)
    on_progress: Callable[[], None] = lambda: None

    def create_rng(self) -> np.random.Generator:
        """Return a generator seeded by `seed` and the number of training seeds allocated so far.

        A checkpoint therefore need not store a generator's state.
        """
        return np.random.default_rng((self.seed, self.counters.trials))

    def allocate_episodes(self, count: int) -> list[EpisodeSpec]:
        """Return the next `count` training seeds, each with its variant."""
        offset = int(np.random.default_rng(self.seed).integers(len(TRAINING_SEEDS)))
        indices = range(self.counters.trials, self.counters.trials + count)
        self.counters.trials += count
        return [
            EpisodeSpec(
                self.variants[index % len(self.variants)],
                TRAINING_SEEDS[(offset + index) % len(TRAINING_SEEDS)],
            )
            for index in indices
        ]

    def assign_variants(self, seeds: Iterable[int]) -> list[EpisodeSpec]:
        """Return an episode for each of `seeds`, cycling through the variants from the first."""
        return list(map(EpisodeSpec, cycle(self.variants), seeds))

    def build_rollout(
        self, spec: EpisodeSpec, policy: Policy, callback: RolloutCallback | None = None
    ) -> Rollout:
        """Return the rollout of `policy` on the episode `spec`, recorded by `callback`."""
        return Rollout(self.scenario, spec.params, spec.seed, policy, callback)

    def run_rollouts(
        self, rollouts: Iterable[Rollout], counters: TrainingCounters | None = None
    ) -> list[RolloutResult]:
        """Run `rollouts` in parallel, and return their results in order.

        Each result is added to `counters`, which defaults to the training counters.
        """
        return list(self.stream_results(rollouts, counters))

    def stream_results(
        self, rollouts: Iterable[Rollout], counters: TrainingCounters | None = None
    ) -> Iterator[RolloutResult]:
        """Yield the results of `rollouts` in order, and add them to `counters`.

        Unlike `run_rollouts`, it holds only one chunk of rollouts and results in memory.
        """
        chunk_size = max(MIN_ROLLOUT_CHUNK, _ROLLOUTS_PER_WORKER * self.executor.worker_count)
        for chunk in batched(rollouts, chunk_size, strict=False):
            for result in self.executor.run_rollouts(chunk):
                (counters or self.counters).add_result(result)
                self.on_progress()
                yield result
