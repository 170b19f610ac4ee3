"""The online planners. Each call searches from the current belief and keeps no state."""

import math
import time
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.random import Generator
from pydantic import Field, ValidationError

from gyoji.core.arrays import Array, to_numeric_array
from gyoji.core.errors import InvalidInputError, TooLargeError
from gyoji.core.params import StrictModel
from gyoji.core.policy import Budget
from gyoji.plan import search
from gyoji.plan.problem import Problem
from gyoji.plan.tree import Tree, allocate_tree, compute_tree_bytes

MAX_TREE_BYTES = 1 << 29
_DEFAULT_ITERATIONS = 1000
_DEADLINE_CHECK_INTERVAL_S = 0.005
_UNLIMITED = 1 << 40
_TYPICAL_PATH_LENGTH = 4
"""The particles that a typical simulation adds, if every node on its path stores its state."""


@dataclass(frozen=True)
class SearchResult:
    """The statistics of a search tree's root.

    Attributes:
        action: The action with the highest value.
        values: The estimated discounted return of each action, with shape (actions,); minus
            infinity if unvisited.
        visits: The number of simulations that started with each action, with shape (actions,).
    """

    action: int
    values: Array
    visits: Array

    @property
    def iterations(self) -> int:
        """The total number of simulations from the root."""
        return int(self.visits.sum())


class _Planner(StrictModel):
    """Validates a planner's settings, and raises `InvalidInputError` for an invalid one."""

    def __init__(self, **settings: float | None) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise InvalidInputError.from_validation(error, type(self).model_fields) from None


class _TreeSearch(_Planner):
    """Monte Carlo tree search with progressive widening.

    Attributes:
        depth: The maximum number of steps in a simulation.
        exploration: The constant of the upper confidence bound, on the scale of the returns.
        k: An action with n visits has about `k * n ** alpha` outcomes. None means no limit.
        alpha: The exponent of progressive widening.
    """

    _NODE_TYPE: ClassVar[int]

    depth: int = Field(20, ge=1, le=1000)
    exploration: float = Field(1.0, ge=0, description="UCB's constant, on the scale of returns.")
    k: float | None = Field(
        4.0, gt=0, description="The factor of progressive widening; null disables the limit."
    )
    alpha: float = Field(0.1, ge=0, le=1)

    @property
    def _leaf_size(self) -> int:
        return 1

    def plan(
        self,
        problem: Problem,
        belief: object,
        rng: Generator,
        budget: Budget | None = None,
        allowed: object = None,
    ) -> SearchResult:
        """Search until a limit of `budget` is reached or the tree is full.

        Args:
            problem: The model to simulate.
            belief: One state, or equally likely states with shape (count, state_size).
            rng: The random generator for the whole search.
            budget: Limits on iterations and seconds. Defaults to 1,000 iterations.
            allowed: A mask with shape (actions,) that replaces `problem.forbid` at the root.

        Raises:
            InvalidInputError: If `belief` or `allowed` is invalid, or a value is NaN.
            TooLargeError: If `belief` does not fit in `MAX_TREE_BYTES`.
        """
        budget = budget or Budget()
        deadline = time.perf_counter() + (budget.seconds or math.inf)
        remaining = budget.iterations or (_UNLIMITED if budget.seconds else _DEFAULT_ITERATIONS)
        states = self._check_belief(problem, belief)
        tree = self._allocate_tree(problem, len(states), remaining)
        search.init_root(tree, states, _build_root_mask(problem, states, allowed))
        k = float(self.k or _UNLIMITED)
        config = search.SearchConfig(self._NODE_TYPE, self.depth, self.exploration, k, self.alpha)
        batch_size = min(remaining, problem.actions) if budget.seconds else remaining
        while True:
            started_at = time.perf_counter()
            completed = search.run_simulations(tree, problem.compiled, config, rng, batch_size)
            remaining, now = remaining - completed, time.perf_counter()
            if not remaining or completed < batch_size or now >= deadline:
                return _read_result(tree)
            growth = 2 if now - started_at < _DEADLINE_CHECK_INTERVAL_S else 1
            batch_size = min(remaining, growth * batch_size)

    def _check_belief(self, problem: Problem, belief: object) -> Array:
        return problem.check_states(belief)

    def _allocate_tree(self, problem: Problem, root_size: int, iterations: int) -> Tree:
        """Allocate a tree for the worst case of `iterations` simulations of `problem`.

        The root holds `root_size` states. Overallocation is harmless, since untouched pages use no
        memory. If the worst case exceeds `MAX_TREE_BYTES`, the memory is divided between nodes and
        particles in the ratio of a typical search.
        """
        if self._NODE_TYPE in (search.ONE_STATE, search.FILTERED_BELIEF):
            max_particles = typical_particles = self._leaf_size
        else:
            max_particles, typical_particles = self.depth, min(self.depth, _TYPICAL_PATH_LENGTH)
        reserved = root_size + self.depth + self._leaf_size + 1
        free_bytes = MAX_TREE_BYTES - compute_tree_bytes(problem, 3, reserved)
        iteration_bytes = compute_tree_bytes(problem, 1, typical_particles)
        iterations = min(iterations, free_bytes // iteration_bytes)
        if iterations < 1:
            raise TooLargeError(f"belief: the search tree must fit in {MAX_TREE_BYTES >> 20} MiB")
        free_bytes -= compute_tree_bytes(problem, iterations, 0)
        particles = min(iterations * max_particles, free_bytes // compute_tree_bytes(problem, 0, 1))
        return allocate_tree(problem, iterations + 3, reserved + particles, self._leaf_size)


class Qmdp(_TreeSearch):
    """Tree search that assumes full observability after one step, and so gathers no information."""

    _NODE_TYPE = search.ONE_STATE


class Mcts(Qmdp):
    """Monte Carlo tree search with progressive widening, from one known state."""

    def _check_belief(self, problem: Problem, belief: object) -> Array:
        return _check_single_state(problem, belief)


class Pomcp(_TreeSearch):
    """POMCP: a node holds the states that generated its observation. With `k` it is POMCP-DPW."""

    _NODE_TYPE = search.MATCHING_STATES

    k: float | None = Field(
        None, gt=0, description="The factor of progressive widening; null disables the limit."
    )


class Pomcpow(_TreeSearch):
    """POMCPOW: a node holds every state that visited it, weighted by observation likelihood."""

    _NODE_TYPE = search.WEIGHTED_STATES


class PftDpw(_TreeSearch):
    """PFT-DPW: a node holds a belief of `particles` states, from one particle filter update."""

    _NODE_TYPE = search.FILTERED_BELIEF

    particles: int = Field(20, ge=1, le=10_000)

    @property
    def _leaf_size(self) -> int:
        return self.particles


class SparseSampling(_Planner):
    """Samples `width` outcomes of every action, `depth` steps deep, from one known state."""

    depth: int = Field(3, ge=1, le=40)
    width: int = Field(4, ge=1, le=100_000)

    def plan(
        self, problem: Problem, state: object, rng: Generator, allowed: object = None
    ) -> SearchResult:
        """Build the whole tree. There is no budget: `depth` and `width` determine the run time.

        Args:
            problem: The model to simulate.
            state: The current state, with shape (state_size,).
            rng: The random generator for the whole search.
            allowed: A mask with shape (actions,) that replaces `problem.forbid` at the root.

        Raises:
            InvalidInputError: If `state` or `allowed` is invalid, or a value is NaN.
            TooLargeError: If the tree does not fit in `MAX_TREE_BYTES`.
        """
        states = _check_single_state(problem, state)
        size = 1 + sum((problem.actions * self.width) ** level for level in range(self.depth + 1))
        if compute_tree_bytes(problem, size, size) > MAX_TREE_BYTES:
            raise TooLargeError(
                f"depth and width: the whole tree must fit in {MAX_TREE_BYTES >> 20} MiB"
            )
        tree = allocate_tree(problem, size, size)
        search.init_root(tree, states, _build_root_mask(problem, states, allowed))
        search.run_sparse_sampling(tree, problem.compiled, rng, self.depth, self.width)
        return _read_result(tree)


def _check_single_state(problem: Problem, state: object) -> Array:
    states = problem.check_states(state, "state")
    if len(states) > 1:
        raise InvalidInputError("state: this planner takes one state; Qmdp takes a belief")
    return states


def _build_root_mask(problem: Problem, states: Array, allowed: object) -> Array:
    if allowed is None:
        mask = np.ones(problem.actions, bool)
        problem.forbid(states[0], problem.compiled.constants, mask)
    else:
        mask = to_numeric_array("allowed", allowed).astype(bool)
    if mask.shape != (problem.actions,) or not mask.any():
        raise InvalidInputError(f"allowed: must be {problem.actions} flags, at least one true")
    return mask


def _read_result(tree: Tree) -> SearchResult:
    visits = tree.edges[0]["visits"].copy()
    values = np.where(visits > 0, tree.edges[0]["value"], -np.inf)
    if np.isnan(values).any():
        raise InvalidInputError("step: every reward must be finite, and so must every estimate")
    return SearchResult(int(values.argmax()), values, visits)
