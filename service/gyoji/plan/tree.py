"""The search tree, stored in preallocated arrays. Node 0 is the root.

Each node holds weighted particles and one edge per action. The children of an edge are its sampled
outcomes, in a linked list.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from gyoji.core.arrays import Array
from gyoji.plan.problem import Problem, helper

NO_INDEX = -1
UNEXPANDED = -1
"""The `visits` of a node whose edges are not initialized."""

_COUNTS = np.dtype([("nodes", "i8"), ("particles", "i8")])
_NODE = np.dtype(
    [
        ("visits", "i8"),
        ("sibling", "i8"),
        ("samples", "i8"),  # How often the parent's action produced this outcome.
        ("particle", "i8"),  # The index of the newest particle.
        # For belief transitions only: the mean reward, and the fraction of non-terminal particles.
        ("reward", "f8"),
        ("survival", "f8"),
    ]
)
_EDGE = np.dtype(
    [("visits", "i8"), ("value", "f8"), ("child", "i8"), ("children", "i8"), ("samples", "i8")]
)
_PARTICLE = np.dtype([("previous", "i8"), ("skip", "i8"), ("span", "i8"), ("log_total", "f8")])


class Tree(NamedTuple):
    """The arrays of one search.

    Attributes:
        counts: One record with the numbers of nodes and particles in use.
        leaf_states: The buffer for `Problem.estimate`, with shape (leaf_size, state_size).
        nodes: Node records, with shape (max_nodes,).
        edges: Edge records, with shape (max_nodes, actions).
        allowed: Action masks, with shape (max_nodes, actions).
        observations: The observation that leads to each node, with shape
            (max_nodes, observation_size).
        particles: Particle records, with shape (max_particles,).
        states: The state of each particle, with shape (max_particles, state_size).
    """

    counts: Array
    leaf_states: Array
    nodes: Array
    edges: Array
    allowed: Array
    observations: Array
    particles: Array
    states: Array


def allocate_tree(problem: Problem, max_nodes: int, max_particles: int, leaf_size: int = 1) -> Tree:
    """Return an empty tree.

    Args:
        problem: Determines the sizes of states, observations and action masks.
        max_nodes: The node capacity.
        max_particles: The particle capacity, over all nodes.
        leaf_size: The number of states from which a leaf's value is estimated.
    """
    return Tree(
        np.zeros(1, _COUNTS),
        np.empty((leaf_size, problem.state_size)),
        np.empty(max_nodes, _NODE),
        np.empty((max_nodes, problem.actions), _EDGE),
        np.empty((max_nodes, problem.actions), bool),
        np.empty((max_nodes, problem.observation_size)),
        np.empty(max_particles, _PARTICLE),
        np.empty((max_particles, problem.state_size)),
    )


def compute_tree_bytes(problem: Problem, max_nodes: int, max_particles: int) -> int:
    """Return the size in bytes of a tree for `problem` with `max_nodes` and `max_particles`."""
    edge_bytes = problem.actions * (_EDGE.itemsize + 1)
    node_bytes = _NODE.itemsize + edge_bytes + 8 * problem.observation_size
    return max_nodes * node_bytes + max_particles * (_PARTICLE.itemsize + 8 * problem.state_size)


@helper
def copy_vector(source: Array, target: Array) -> None:
    """Copy the vector `source` to `target`. Both have shape (length,).

    A loop compiles much faster than a slice assignment.
    """
    for index in range(len(source)):
        target[index] = source[index]


@helper
def are_vectors_equal(first: Array, second: Array) -> bool:
    """Return whether the vectors `first` and `second`, both of shape (length,), are equal."""
    index = 0
    while index < len(first) and first[index] == second[index]:
        index += 1
    return index == len(first)


@helper
def add_node(tree: Tree) -> int:
    """Add a node without a parent or particles to `tree`, and return its index."""
    index: int = tree.counts[0].nodes
    tree.counts[0].nodes += 1
    node = tree.nodes[index]
    node.visits, node.samples = UNEXPANDED, 0
    node.sibling = node.particle = NO_INDEX
    return index


@helper
def add_child(tree: Tree, parent: int, action: int) -> int:
    """Add an outcome of `action` below the node `parent` of `tree`, and return its index."""
    child, edge = add_node(tree), tree.edges[parent, action]
    tree.nodes[child].sibling = edge.child
    edge.child = child
    edge.children += 1
    return child


@helper
def get_free_row(tree: Tree) -> int:
    """Return the row of `tree.states` that the next call of `add_particle` will use."""
    row: int = tree.counts[0].particles
    return row


@helper
def add_particle(tree: Tree, node: int, log_weight: float) -> None:
    """Add the state in the free row of `tree.states` to `node`, with `log_weight`.

    A node's particles form a linked list of cumulative weights. Additional links skip 1, 2, 4, …
    particles as in a Fenwick tree, so that insertion and sampling take logarithmic time.
    """
    particles, index = tree.particles, get_free_row(tree)
    tree.counts[0].particles += 1
    new = particles[index]
    new.previous = new.skip = tree.nodes[node].particle
    new.span, new.log_total = 1, log_weight
    tree.nodes[node].particle = index
    if new.previous != NO_INDEX:
        previous_total = particles[new.previous].log_total
        high, low = max(previous_total, log_weight), min(previous_total, log_weight)
        new.log_total = high if low == -math.inf else high + math.log1p(math.exp(low - high))
    while new.skip != NO_INDEX and particles[new.skip].span == new.span:
        new.skip = particles[new.skip].skip
        new.span *= 2


@helper
def find_particle(tree: Tree, node: int, quantile: float) -> int:
    """Return the index of the particle at which a node's cumulative weight reaches `quantile`.

    Args:
        tree: The search tree.
        node: The index of a node with at least one particle.
        quantile: A fraction of the node's total weight, from 0 to 1.
    """
    particles = tree.particles
    index: int = tree.nodes[node].particle
    threshold = particles[index].log_total + math.log(quantile)
    while True:
        current = particles[index]
        if current.skip != NO_INDEX and particles[current.skip].log_total > threshold:
            index = current.skip
        elif current.previous != NO_INDEX and particles[current.previous].log_total > threshold:
            index = current.previous
        else:
            return index


@helper
def sample_child(tree: Tree, parent: int, action: int, rng: Generator) -> int:
    """Sample an existing outcome of `action` at the node `parent` of `tree`, using `rng`.

    Each child's probability is proportional to its `samples`.
    """
    edge = tree.edges[parent, action]
    child: int = edge.child
    remainder = rng.random() * edge.samples - tree.nodes[child].samples
    while remainder >= 0:
        child = tree.nodes[child].sibling
        remainder -= tree.nodes[child].samples
    return child
