"""The routing algorithms, for the entry-point group `gyoji.algorithms`. Imports no torch."""

from collections.abc import Callable, Iterator

from gyoji.learn.algorithms import Algorithm
from gyoji.learn.learner import Learner
from gyoji.learn.memory import BYTES_PER_HIDDEN_UNIT, Allocation, TaskSize
from gyoji_scenarios.zones.hyper import DcrlHyper, HybridQHyper, RoutingHyper

_TYPICAL_DECISIONS_PER_TRIP, _TYPICAL_ALLOWED_CHOICES = 30, 4


def _estimate_memory(hyper: RoutingHyper, size: TaskSize) -> Iterator[Allocation]:
    """Yield the allocations of a round, all of whose episodes run in the job's own process."""
    decision_count = min(size.episode_decisions, _TYPICAL_DECISIONS_PER_TRIP)
    sample_count = hyper.episodes * size.agent_count * decision_count
    batch = f"episodes={hyper.episodes} × {size.agent_count:,} agents"
    activation_bytes = BYTES_PER_HIDDEN_UNIT * _TYPICAL_ALLOWED_CHOICES * hyper.hidden
    yield Allocation(2 * sample_count * size.sample_bytes, f"the decisions of {batch}")
    if isinstance(hyper, DcrlHyper | HybridQHyper):
        description = f"minibatch={hyper.minibatch} × hidden={hyper.hidden}"
        yield Allocation(2 * hyper.minibatch * activation_bytes, description)
    if isinstance(hyper, HybridQHyper):
        round_count = min(hyper.replay, size.total_decisions / (hyper.episodes * decision_count))
        replay_bytes = round_count * sample_count * size.sample_bytes / 2
        yield Allocation(replay_bytes, f"replay={hyper.replay} × {batch}")
        sample_count //= decision_count  # The network sees only one step's decisions at a time.
    yield Allocation(sample_count * activation_bytes, f"hidden={hyper.hidden} × {batch}")


def _load_dcrl() -> type[Learner[DcrlHyper]]:
    from gyoji_scenarios.zones.learners import DcrlLearner

    return DcrlLearner


def _load_team_gradient() -> type[Learner[RoutingHyper]]:
    from gyoji_scenarios.zones.learners import TeamGradientLearner

    return TeamGradientLearner


def _load_hybrid_q() -> type[Learner[HybridQHyper]]:
    from gyoji_scenarios.zones.learners import HybridQLearner

    return HybridQLearner


def _build_algorithm[H: RoutingHyper](
    load_learner: Callable[[], type[Learner[H]]], hyper_class: type[H]
) -> Algorithm[H]:
    return Algorithm(
        load_learner,
        hyper_class,
        action_types=("mixed",),
        required_structure=("choice_columns",),
        estimate_memory=_estimate_memory,
    )


# Algorithms are listed to users in the alphabetical order of these names.
DCRL = _build_algorithm(_load_dcrl, DcrlHyper)
POLICY_GRADIENT = _build_algorithm(_load_team_gradient, RoutingHyper)
Q_LEARNING = _build_algorithm(_load_hybrid_q, HybridQHyper)
