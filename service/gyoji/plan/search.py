"""The compiled tree searches. The planners differ only in how they transition to a child node."""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from gyoji.core.arrays import Array
from gyoji.plan.problem import CompiledProblem, helper, kernel
from gyoji.plan.tree import (
    NO_INDEX,
    UNEXPANDED,
    Tree,
    add_child,
    add_node,
    add_particle,
    are_vectors_equal,
    copy_vector,
    find_particle,
    get_free_row,
    sample_child,
)

# Node types: what a node below the root holds.
ONE_STATE, MATCHING_STATES, WEIGHTED_STATES, FILTERED_BELIEF = range(4)


class SearchConfig(NamedTuple):
    """The settings of a Monte Carlo tree search.

    Attributes:
        node_type: `ONE_STATE`, `MATCHING_STATES`, `WEIGHTED_STATES` or `FILTERED_BELIEF`.
        depth: The maximum number of steps in a simulation.
        exploration: The constant of the upper confidence bound.
        k: Progressive widening allows an action with n visits about `k * n ** alpha` outcomes.
        alpha: The exponent of progressive widening.
    """

    node_type: int
    depth: int
    exploration: float
    k: float
    alpha: float


@kernel
def init_root(tree: Tree, states: Array, allowed: Array) -> None:
    """Add the root node to an empty tree.

    Args:
        tree: The tree, from `allocate_tree`.
        states: The root's equally likely states, with shape (count, state_size).
        allowed: The root's action mask, with shape (actions,).
    """
    root = add_node(tree)
    for row in range(len(states)):
        copy_vector(states[row], tree.states[get_free_row(tree)])
        add_particle(tree, root, 0.0)
    _init_edges(tree, root)
    for action in range(len(allowed)):
        tree.allowed[root, action] = allowed[action]


@kernel
def run_simulations(
    tree: Tree, model: CompiledProblem, config: SearchConfig, rng: Generator, count: int
) -> int:
    """Run Monte Carlo tree search from the root.

    Args:
        tree: The tree to extend, after `init_root`.
        model: The problem.
        config: The search settings.
        rng: The random generator for transitions and rollouts.
        count: The number of simulations to run.

    Returns:
        The number of completed simulations, which is below `count` if `tree` is full.
    """
    path, backups = np.empty((config.depth, 2), np.int64), np.empty((config.depth, 2))
    for completed in range(count):
        free_nodes = len(tree.nodes) - tree.counts[0].nodes
        free_particles = len(tree.particles) - tree.counts[0].particles
        if free_nodes < 2 or free_particles <= config.depth + len(tree.leaf_states):
            return completed
        _run_simulation(tree, model, config, rng, path, backups)
    return count


@kernel
def run_sparse_sampling(
    tree: Tree, model: CompiledProblem, rng: Generator, depth: int, width: int
) -> None:
    """Build a full sparse-sampling tree and back up the optimal values to the root's edges.

    Args:
        tree: The tree to fill, after `init_root`. It must have capacity for every node.
        model: The problem.
        rng: The random generator for transitions and leaf estimates.
        depth: The number of levels below the root.
        width: The number of outcomes sampled for each action.
    """
    first_leaf = 0
    for _ in range(depth):
        level_end = tree.counts[0].nodes
        for node in range(first_leaf, level_end):
            _sample_outcomes(tree, model, rng, node, width)
        first_leaf = level_end
    _back_up_values(tree, model, rng, first_leaf, width, np.empty(len(tree.nodes)))


@helper
def _run_simulation(
    tree: Tree,
    model: CompiledProblem,
    config: SearchConfig,
    rng: Generator,
    path: Array,
    backups: Array,
) -> None:
    """Descend from the root of `tree` to a leaf, and back up the leaf's value.

    `path` is a buffer for each level's (node, action), and `backups` for its (reward, discount).
    Both have shape (config.depth, 2).
    """
    node, length, value = 0, 0, 0.0
    particle = find_particle(tree, node, rng.random())
    while node != NO_INDEX:
        state = tree.states[particle]
        _expand_node(tree, model, node, state)
        action, first_new = _select_action(tree, node, config.exploration), tree.counts[0].nodes
        edge = tree.edges[node, action]
        can_widen = edge.children <= config.k * float(edge.visits) ** config.alpha
        path[length, 0], path[length, 1] = node, action
        if config.node_type == FILTERED_BELIEF:
            node = _step_belief(tree, model, rng, node, action, can_widen)
            reward, survival = tree.nodes[node].reward, tree.nodes[node].survival
            particle = tree.nodes[node].particle
            if survival == 0:
                node = NO_INDEX
        else:
            node, reward, particle = _step_state(
                tree, model, config.node_type, rng, node, action, can_widen, state
            )
            survival = 1.0
        backups[length, 0], backups[length, 1] = reward, model.discount * survival
        length += 1
        if node >= first_new or (node != NO_INDEX and length == config.depth):
            value = _estimate_leaf(tree, model, rng, node, config.depth - length)
            break
    for level in range(length - 1, -1, -1):
        value = backups[level, 0] + backups[level, 1] * value
        tree.nodes[path[level, 0]].visits += 1
        edge = tree.edges[path[level, 0], path[level, 1]]
        edge.visits += 1
        edge.value += (value - edge.value) / edge.visits


@helper
def _init_edges(tree: Tree, node: int) -> None:
    tree.nodes[node].visits = 0
    for action in range(tree.edges.shape[1]):
        edge = tree.edges[node, action]
        edge.visits = edge.children = edge.samples = 0
        edge.value, edge.child = 0.0, NO_INDEX
        tree.allowed[node, action] = True


@helper
def _expand_node(tree: Tree, model: CompiledProblem, node: int, state: Array) -> None:
    """Initialize the edges of `node` lazily, because most leaves are never visited.

    `state`, of shape (state_size,), determines the node's action mask.
    """
    if tree.nodes[node].visits == UNEXPANDED:
        _init_edges(tree, node)
        model.forbid(state, model.constants, tree.allowed[node])


@helper
def _select_action(tree: Tree, node: int, exploration: float) -> int:
    """Return an unvisited action of `node`, or the one with the highest upper confidence bound."""
    best_action, best_bound = 0, -math.inf
    bonus = exploration * math.sqrt(math.log(max(tree.nodes[node].visits, 1)))
    for action in range(tree.edges.shape[1]):
        if tree.allowed[node, action]:
            edge = tree.edges[node, action]
            if edge.visits == 0:
                return action
            bound = edge.value + bonus / math.sqrt(edge.visits)
            if bound > best_bound:
                best_action, best_bound = action, bound
    return best_action


@helper
def _step_state(
    tree: Tree,
    model: CompiledProblem,
    node_type: int,
    rng: Generator,
    node: int,
    action: int,
    can_widen: bool,
    state: Array,
) -> tuple[int, float, int]:
    """Sample a transition, and return the child node, the reward and the next particle.

    `state`, of shape (state_size,), is a particle of `node`, and `action` is applied to it. The
    child is `NO_INDEX` if the episode ends. The reward is sampled even if `can_widen` is false, so
    that a rare penalty is weighted by its probability however few outcomes are stored.
    """
    next_state = tree.states[get_free_row(tree)]
    observation = tree.observations[tree.counts[0].nodes]
    reward, ended = model.step(state, action, rng, model.constants, next_state, observation)
    if ended:
        return NO_INDEX, reward, NO_INDEX
    edge = tree.edges[node, action]
    child = edge.child
    while child != NO_INDEX and not (
        are_vectors_equal(next_state, tree.states[tree.nodes[child].particle])
        if node_type == ONE_STATE
        else are_vectors_equal(observation, tree.observations[child])
    ):
        child = tree.nodes[child].sibling
    if child == NO_INDEX and can_widen:
        child = add_child(tree, node, action)
    has_match = child != NO_INDEX
    if has_match:
        tree.nodes[child].samples += 1
        edge.samples += 1
    # Weighting a state by the observation that it generated would count that evidence twice.
    if not has_match or (node_type == WEIGHTED_STATES and tree.nodes[child].particle != NO_INDEX):
        child = sample_child(tree, node, action, rng)
    if node_type == WEIGHTED_STATES:
        observed = tree.observations[child]
        log_weight = model.log_likelihood(state, action, next_state, observed, model.constants)
        add_particle(tree, child, log_weight)
    elif has_match:
        if node_type == MATCHING_STATES or tree.nodes[child].particle == NO_INDEX:
            add_particle(tree, child, 0.0)
        return child, reward, tree.nodes[child].particle
    return child, reward, find_particle(tree, child, rng.random())


@helper
def _step_belief(
    tree: Tree, model: CompiledProblem, rng: Generator, node: int, action: int, can_widen: bool
) -> int:
    """Return a child of `node`: a new one if `can_widen`, otherwise an existing one.

    A new child is one particle filter update, on the first non-terminal particle's observation.
    """
    if not can_widen:
        return sample_child(tree, node, action, rng)
    child = add_child(tree, node, action)
    tree.nodes[child].samples = 1
    tree.edges[node, action].samples += 1
    observed, discarded = tree.observations[child], tree.observations[child + 1]
    count, offset, total_reward, survivor_count = len(tree.leaf_states), rng.random(), 0.0, 0
    for index in range(count):
        # Systematic sampling from a random offset, so that the first survivor is unbiased.
        quantile = offset + index / count
        state = tree.states[find_particle(tree, node, quantile - math.floor(quantile))]
        next_state = tree.states[get_free_row(tree)]
        observation = discarded if survivor_count else observed
        reward, ended = model.step(state, action, rng, model.constants, next_state, observation)
        total_reward += reward
        if not ended:
            survivor_count += 1
            log_weight = model.log_likelihood(state, action, next_state, observed, model.constants)
            add_particle(tree, child, log_weight)
    tree.nodes[child].reward = total_reward / count
    tree.nodes[child].survival = survivor_count / count
    return child


@helper
def _estimate_leaf(
    tree: Tree, model: CompiledProblem, rng: Generator, node: int, steps_left: int
) -> float:
    offset, count = rng.random(), len(tree.leaf_states)
    for row in range(count):
        particle = find_particle(tree, node, (row + offset) / count)
        copy_vector(tree.states[particle], tree.leaf_states[row])
    return model.estimate(tree.leaf_states, steps_left, rng, model.constants)


@helper
def _sample_outcomes(
    tree: Tree, model: CompiledProblem, rng: Generator, node: int, width: int
) -> None:
    state = tree.states[tree.nodes[node].particle]
    _expand_node(tree, model, node, state)
    for action in range(tree.edges.shape[1]):
        edge = tree.edges[node, action]
        while tree.allowed[node, action] and edge.visits < width:
            reward = _step_state(tree, model, ONE_STATE, rng, node, action, True, state)[1]
            edge.value += reward / width
            edge.visits += 1


@helper
def _back_up_values(
    tree: Tree, model: CompiledProblem, rng: Generator, first_leaf: int, width: int, values: Array
) -> None:
    # Children have higher indices than their parents, so one reverse pass computes every value.
    for node in range(tree.counts[0].nodes - 1, -1, -1):
        if node >= first_leaf:
            values[node] = _estimate_leaf(tree, model, rng, node, 0)
            continue
        values[node] = -math.inf
        for action in range(tree.edges.shape[1]):
            edge = tree.edges[node, action]
            child = edge.child
            while child != NO_INDEX:
                edge.value += model.discount * values[child] * tree.nodes[child].samples / width
                child = tree.nodes[child].sibling
            if edge.visits:
                values[node] = max(values[node], edge.value)
