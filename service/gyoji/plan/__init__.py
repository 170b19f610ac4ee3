"""Online planners, belief filters and dynamic programming. Importing this package loads numba."""

from gyoji.core.policy import Budget
from gyoji.plan.exact import Solution, Tabular, backward_induction, value_iteration
from gyoji.plan.filtering import ParticleFilter, normalize_log_weights, resample_indices
from gyoji.plan.planners import Mcts, PftDpw, Pomcp, Pomcpow, Qmdp, SearchResult, SparseSampling
from gyoji.plan.problem import Problem, helper, kernel

__all__ = [
    "Budget",
    "Mcts",
    "ParticleFilter",
    "PftDpw",
    "Pomcp",
    "Pomcpow",
    "Problem",
    "Qmdp",
    "SearchResult",
    "Solution",
    "SparseSampling",
    "Tabular",
    "backward_induction",
    "helper",
    "kernel",
    "normalize_log_weights",
    "resample_indices",
    "value_iteration",
]
