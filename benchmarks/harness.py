"""Training and evaluation for the benchmarks that measure policy scores."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from benchmarks.measurement import use_temporary_home
from gyoji.core.card import Card
from gyoji.core.episode import SCORING_SEEDS, Rollout
from gyoji.core.policy import Policy
from gyoji.core.scenario import resolve_params
from gyoji.learn.progress import CurvePoint, Progress
from gyoji.learn.request import TrainRequest
from gyoji.learn.training import train_policy
from gyoji.store.catalog import Catalog
from gyoji.workers.executor import RolloutExecutor, open_executor


class Harness:
    """Trains and evaluates policies on `executor`, in the data directory `GYOJI_HOME`."""

    def __init__(self, executor: RolloutExecutor) -> None:
        self.executor = executor
        self.catalog = Catalog()

    def evaluate_policy(
        self, scenario_id: str, policy: Policy | str, episode_count: int, **params: object
    ) -> dict[str, np.ndarray]:
        """Run a policy on the first scoring seeds.

        Args:
            scenario_id: The scenario to run.
            policy: A policy, or its reference.
            episode_count: The number of seeds.
            **params: Scenario parameters, in addition to those on the policy's card.

        Returns:
            Each metric's values, with shape (episode_count,).
        """
        scenario = self.catalog.get_scenario(scenario_id)
        if isinstance(policy, str):
            policy = self.catalog.get_policy(policy)
        parsed_params = resolve_params(policy.card, scenario, params)
        seeds = SCORING_SEEDS[:episode_count]
        rollouts = [Rollout(scenario, parsed_params, seed, policy) for seed in seeds]
        episodes = [result.metrics for result in self.executor.run_rollouts(rollouts)]
        return {name: np.array([metrics[name] for metrics in episodes]) for name in episodes[0]}

    def train_policy(self, **request: object) -> tuple[Card, list[CurvePoint]]:
        """Train with the `TrainRequest` fields in `request`; return the card and learning curve."""
        updates: list[Progress] = []
        card = train_policy(
            TrainRequest.parse(request), self.catalog, self.executor, updates.append
        )
        return card, updates[-1].curve


@contextmanager
def open_harness(worker_count: int | None = None) -> Iterator[Harness]:
    """Yield a harness with a temporary data directory and `worker_count` workers, or all cores."""
    with use_temporary_home(), open_executor(worker_count) as executor:
        yield Harness(executor)


def run_parts(
    parts: Mapping[str, Callable[[Harness], None]], default_names: Iterable[str] = ()
) -> None:
    """Run the `parts` that the command line names, or else `default_names`, or else all."""
    with open_harness() as harness:
        for name in sys.argv[1:] or default_names or parts:
            parts[name](harness)
