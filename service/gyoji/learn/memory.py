"""The memory that a training run needs, estimated from its shapes before anything is allocated.

The estimates count the arrays that exist at once, and are lower bounds: the memory limit on the
job's process catches what they miss. Imports no torch.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from gyoji.core.errors import InvalidInputError
from gyoji.core.layout import Layout
from gyoji.core.params import Params
from gyoji.core.scenario import Scenario
from gyoji.core.settings import Settings
from gyoji.core.spaces import get_continuous_space
from gyoji.learn.context import MIN_ROLLOUT_CHUNK
from gyoji.learn.experience import MAX_REPLAY_BYTES
from gyoji.learn.hyper import (
    MAX_FULL_COVARIANCE_WEIGHTS,
    ArsHyper,
    CmaHyper,
    LookaheadHyper,
    NetworkHyper,
    OffPolicyHyper,
    OnPolicyHyper,
    PopulationHyper,
    PpoHyper,
    QrDqnHyper,
    RecurrentPpoHyper,
    TimingHyper,
    TqcHyper,
)
from gyoji.sumo.importing.metadata import Manifest

MAX_EPISODES_AT_ONCE = 100_000
"""The limit for one round, which no budget interrupts, and for one evaluation job."""
MAX_CMA_WEIGHTS = 100_000
MAX_PER_AGENT_WEIGHTS = 50_000_000

_INTERPRETER_BYTES = 150 << 20
_MIN_DEFAULT_HORIZON_S = 600.0
"""The shortest episode of a built-in scenario whose `horizon_s` is null."""
_MIN_DECISIONS_PER_MINUTE = 6000
_BYTES_PER_WEIGHT = 48
"""A float32 with its gradient and Adam's moments, and their copies while a checkpoint is saved."""
BYTES_PER_HIDDEN_UNIT = 16
"""A hidden unit for one sample: its float32 input and output, each with a gradient."""
_BYTES_PER_QUANTILE_PAIR = 24
_TQC_QUANTILE_PAIRS = 50 * 46


class Allocation(NamedTuple):
    """An amount of memory, with a description of the parameters that determine it."""

    size_bytes: float
    description: str


@dataclass(frozen=True)
class TaskSize:
    """The dimensions of a training run that no hyper-parameter sets."""

    layout: Layout
    episode_decisions: int
    total_decisions: float
    """The budget in env steps: see `count_total_decisions`."""

    @property
    def agent_count(self) -> int:
        """The number of agent slots."""
        return len(self.layout.agents)

    @property
    def feature_count(self) -> int:
        """The width of one agent's observation."""
        return self.layout.observation_space.shape[0]

    @property
    def output_count(self) -> int:
        """The width of a policy's output: a score for each choice, and each continuous value."""
        values = get_continuous_space(self.layout.action_space)
        return self.layout.action_space.choice_count + (values.shape[0] if values else 0)

    @property
    def sample_bytes(self) -> int:
        """The size in bytes of one agent's observation, mask, action and reward."""
        return 4 * self.feature_count + self.layout.action_space.choice_count + 16

    def count_samples(self, episodes: int) -> int:
        """Return the number of decisions of all agents in `episodes` episodes."""
        return episodes * self.episode_decisions * self.agent_count

    def describe_round(self, episodes: int) -> str:
        """Return the factors of `count_samples(episodes)` as text for an error message."""
        return (
            f"episodes={episodes} × {self.episode_decisions:,} decisions (horizon_s / decision_s) "
            f"× {self.agent_count:,} agents"
        )


type Estimator[H] = Callable[[H, TaskSize], Iterable[Allocation]]
"""Lists a run's allocations. It raises `InvalidInputError` if a size exceeds a fixed limit."""


def count_episode_decisions(scenario: Scenario, params: Params) -> int:
    """Return the number of decisions in an episode of `scenario` with `params`.

    The result is 1 if `params` has no `decision_s`.
    """
    decision_s = getattr(params, "decision_s", None)
    if not decision_s:
        return 1
    horizon_s = getattr(params, "duration_s", None) or getattr(params, "horizon_s", None)
    if not horizon_s and scenario.files:
        manifest = Manifest.from_directory(scenario.files)
        horizon_s = manifest.end_s - manifest.begin_s
    decisions: float = (horizon_s or _MIN_DEFAULT_HORIZON_S) / decision_s
    return math.ceil(decisions)


def count_total_decisions(decisions: int | None, minutes: float | None) -> float:
    """Return a low estimate of the env steps in a run limited by `decisions` or `minutes`."""
    return min(decisions or math.inf, (minutes or math.inf) * _MIN_DECISIONS_PER_MINUTE)


def check_memory(allocations: Iterable[Allocation]) -> None:
    """Raise `InvalidInputError` if the total of `allocations` exceeds a job's memory limit.

    The message names the largest allocations.
    """
    ordered, limit_mb = sorted(allocations, reverse=True), Settings.load().job_memory_mb
    total_bytes = _INTERPRETER_BYTES + sum(item.size_bytes for item in ordered)
    if total_bytes > limit_mb << 20:
        largest = (item for item in ordered if item.size_bytes >= ordered[0].size_bytes / 10)
        causes = "; ".join(f"{size / 2**20:,.0f} MB for {cause}" for size, cause in largest)
        raise InvalidInputError(
            f"the job needs about {total_bytes / 2**20:,.0f} MB of memory, and the limit is "
            f"{limit_mb:,} MB (GYOJI_JOB_MEMORY_MB): {causes}"
        )


def check_episode_count(count: int, factors: str) -> None:
    """Raise `InvalidInputError` if `count` exceeds `MAX_EPISODES_AT_ONCE`.

    `factors` is the text in the message that lists the factors of `count`.
    """
    if count > MAX_EPISODES_AT_ONCE:
        raise InvalidInputError(
            f"{factors} is {count:,} episodes, and the limit is {MAX_EPISODES_AT_ONCE:,}"
        )


def estimate_cma(hyper: CmaHyper, size: TaskSize) -> Iterator[Allocation]:
    """Yield the allocations of `cmaes` with `hyper` on a task of `size`.

    A full covariance takes an outer product of the weights for each candidate.
    """
    population = hyper.population
    factors = f"hyper: a round of population={population} × episodes={hyper.episodes}"
    check_episode_count(population * hyper.episodes, factors)
    inputs = len(hyper.inputs) if hyper.inputs else size.feature_count
    weights = _count_weights((inputs, *hyper.hidden, size.output_count))
    if weights > MAX_CMA_WEIGHTS:
        raise InvalidInputError(
            f"hyper: hidden: gives {weights:,} weights; cmaes allows at most {MAX_CMA_WEIGHTS:,}"
        )
    copies = 2 * weights if weights <= MAX_FULL_COVARIANCE_WEIGHTS else 5
    yield Allocation(
        8 * population * weights * copies,
        f"population={population} × {weights:,} weights (hidden={list(hyper.hidden)})",
    )
    yield _estimate_candidate_models(hyper, population, weights)
    if hyper.input_centre is None or hyper.input_scale is None:
        yield _estimate_trajectories(hyper.episodes, size)


def estimate_ars(hyper: ArsHyper, size: TaskSize) -> Iterator[Allocation]:
    """Yield the allocations of `ars` with `hyper` on a task of `size`."""
    factors = f"hyper: a round of 2 × n_delta={hyper.n_delta} × episodes={hyper.episodes}"
    check_episode_count(2 * hyper.n_delta * hyper.episodes, factors)
    weights = _count_weights((size.feature_count, *hyper.hidden, size.output_count))
    yield Allocation(
        4 * 6 * hyper.n_delta * weights,
        f"n_delta={hyper.n_delta} × {weights:,} weights (hidden={list(hyper.hidden)})",
    )
    yield _estimate_candidate_models(hyper, 2 * hyper.n_delta, weights)
    yield _estimate_trajectories(hyper.episodes, size)


def estimate_on_policy(hyper: OnPolicyHyper, size: TaskSize) -> Iterator[Allocation]:
    """Yield the allocations of an on-policy algorithm with `hyper` on a task of `size`.

    `a2c` and `trpo` process a whole round as one batch.
    """
    samples, description = size.count_samples(hyper.episodes), size.describe_round(hyper.episodes)
    yield _estimate_trajectories(hyper.episodes, size, copies=6)
    yield _estimate_networks(hyper, size)
    if isinstance(hyper, RecurrentPpoHyper):
        width = hyper.lstm_hidden_size
        yield Allocation(4 * 12 * samples * width, f"lstm_hidden_size={width} × {description}")
    if isinstance(hyper, PpoHyper):
        samples, description = min(samples, hyper.batch_size), f"batch_size={hyper.batch_size}"
    yield Allocation(
        samples * sum(hyper.hidden) * BYTES_PER_HIDDEN_UNIT,
        f"hidden={list(hyper.hidden)} × {description}",
    )


def estimate_off_policy(hyper: OffPolicyHyper, size: TaskSize) -> Iterator[Allocation]:
    """Yield the allocations of a shared off-policy network with `hyper` on a task of `size`."""
    yield _estimate_trajectories(hyper.episodes, size)
    yield _estimate_networks(hyper, size)
    yield _estimate_buffer(hyper, size, samples_per_row=1)
    yield _estimate_batch(hyper, size, samples_per_row=1)
    if isinstance(hyper, QrDqnHyper):
        pair_count = hyper.n_quantiles * (hyper.n_quantiles + size.output_count)
        yield Allocation(
            _BYTES_PER_QUANTILE_PAIR * hyper.batch_size * pair_count,
            f"batch_size={hyper.batch_size} × the square of n_quantiles={hyper.n_quantiles}",
        )
    if isinstance(hyper, TqcHyper):
        yield Allocation(
            _BYTES_PER_QUANTILE_PAIR * hyper.batch_size * _TQC_QUANTILE_PAIRS,
            f"batch_size={hyper.batch_size} × the critics' pairs of quantiles",
        )


def estimate_iql(hyper: OffPolicyHyper, size: TaskSize) -> Iterator[Allocation]:
    """Yield the allocations of `iql` with `hyper` on a task of `size`.

    Each agent has a network, and a row of the replay buffer holds a step of all agents.
    """
    yield _estimate_per_agent_networks(hyper, size, size.feature_count, size.output_count)
    yield _estimate_trajectories(hyper.episodes, size)
    yield _estimate_buffer(hyper, size, samples_per_row=size.agent_count)
    yield _estimate_batch(hyper, size, samples_per_row=size.agent_count)


def estimate_maddpg(hyper: OffPolicyHyper, size: TaskSize) -> Iterator[Allocation]:
    """Yield the allocations of `maddpg` with `hyper` on a task of `size`.

    They are those of `iql`, and for each agent a critic with the inputs of all agents.
    """
    yield from estimate_iql(hyper, size)
    inputs = size.agent_count * (size.feature_count + size.output_count)
    yield _estimate_per_agent_networks(hyper, size, inputs, 1)
    yield Allocation(
        4 * 2 * hyper.batch_size * size.agent_count * inputs,
        f"batch_size={hyper.batch_size} × {size.agent_count:,} critics × {inputs:,} inputs",
    )


def estimate_lookahead(hyper: LookaheadHyper, size: TaskSize) -> Iterator[Allocation]:
    """Yield the allocations of `graph-lookahead` with `hyper` on a task of `size`.

    Every sample holds a copy of its signal's structure.
    """
    samples = size.count_samples(hyper.episodes)
    _, phases, movements = size.layout.structure["phase_movements"].shape
    yield _estimate_trajectories(hyper.episodes, size, copies=2)
    yield Allocation(
        4 * samples * phases * (movements + phases),
        f"the signals' structure in {size.describe_round(hyper.episodes)}",
    )
    yield Allocation(
        2 * BYTES_PER_HIDDEN_UNIT * min(hyper.batch_size, samples) * movements * hyper.width,
        f"batch_size={hyper.batch_size} × {movements} movements × width={hyper.width}",
    )


def estimate_timing(hyper: TimingHyper, size: TaskSize) -> Iterator[Allocation]:
    """Yield the allocations of `timing-plan` with `hyper` on a task of `size`.

    It compares all pairs of candidates at every signal.
    """
    yield Allocation(
        8 * 2 * (2 * hyper.pairs) ** 2 * size.agent_count,
        f"the square of pairs={hyper.pairs} × {size.agent_count:,} signals",
    )


def _count_weights(widths: Sequence[int]) -> int:
    return sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths))


def _estimate_trajectories(episodes: int, size: TaskSize, copies: int = 4) -> Allocation:
    return Allocation(
        copies * size.count_samples(episodes) * size.sample_bytes,
        f"{size.describe_round(episodes)} × {size.feature_count:,} features",
    )


def _estimate_candidate_models(hyper: PopulationHyper, count: int, weights: int) -> Allocation:
    in_flight = min(count, math.ceil(MIN_ROLLOUT_CHUNK / hyper.episodes))
    return Allocation(4 * in_flight * weights, f"{in_flight} models of hidden={list(hyper.hidden)}")


def _estimate_networks(hyper: NetworkHyper, size: TaskSize) -> Allocation:
    """Return the allocation of two networks: an actor and a critic, or a network and its target."""
    count = 2 * _count_weights((size.feature_count, *hyper.hidden, size.output_count))
    return Allocation(_BYTES_PER_WEIGHT * count, f"{count:,} weights (hidden={list(hyper.hidden)})")


def _estimate_per_agent_networks(
    hyper: OffPolicyHyper, size: TaskSize, inputs: int, outputs: int
) -> Allocation:
    agents, layers = size.agent_count, pairwise((inputs, *hyper.hidden, outputs))
    weights = agents * sum(map(math.prod, layers))
    if weights > MAX_PER_AGENT_WEIGHTS:
        raise InvalidInputError(
            f"hyper: hidden: a network for each of {agents} agents takes {weights:,} weights, "
            f"and the limit is {MAX_PER_AGENT_WEIGHTS:,}; reduce `hidden`, or choose a shared "
            "policy"
        )
    return Allocation(
        _BYTES_PER_WEIGHT * weights,
        f"{weights:,} weights (hidden={list(hyper.hidden)} × {agents:,} agents)",
    )


def _estimate_buffer(hyper: OffPolicyHyper, size: TaskSize, samples_per_row: int) -> Allocation:
    decisions = size.total_decisions + hyper.episodes * size.episode_decisions
    samples = min(hyper.buffer_size * samples_per_row, decisions * size.agent_count)
    return Allocation(
        min(2 * samples * size.sample_bytes, MAX_REPLAY_BYTES),
        f"buffer_size={hyper.buffer_size} × {samples_per_row * size.feature_count:,} features",
    )


def _estimate_batch(hyper: OffPolicyHyper, size: TaskSize, samples_per_row: int) -> Allocation:
    sample_bytes = 4 * size.sample_bytes + sum(hyper.hidden) * BYTES_PER_HIDDEN_UNIT
    agents = f" × {samples_per_row:,} agents" * (samples_per_row > 1)
    return Allocation(
        hyper.batch_size * samples_per_row * sample_bytes,
        f"batch_size={hyper.batch_size}{agents}, with {size.feature_count:,} features and "
        f"hidden={list(hyper.hidden)}",
    )
