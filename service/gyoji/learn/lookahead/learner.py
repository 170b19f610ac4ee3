"""Policy iteration for `PhaseNetwork`, optionally after imitating a baseline.

One choice of phase changes the delay by a few seconds, whereas an episode's total varies by
thousands. That noise hides the effect from a policy gradient. A fork has identical traffic, so its
difference in reward isolates the effect.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, softplus

from gyoji.core.arrays import Array, Structure
from gyoji.core.card import Card
from gyoji.core.errors import InvalidInputError, describe_unknown_name
from gyoji.core.policy import Policy, Query
from gyoji.learn.context import EpisodeSpec, TrainingContext
from gyoji.learn.experience import Trajectory
from gyoji.learn.graph import MASKED_SCORE
from gyoji.learn.hyper import LookaheadHyper
from gyoji.learn.learner import Learner, Tensors, add_prefix, select_prefix
from gyoji.learn.lookahead.collector import NO_ALTERNATIVE, Branch, LookaheadCollector
from gyoji.learn.lookahead.network import STRUCTURE, PhaseNetwork
from gyoji.learn.torch_utils import get_module_tensors, load_module_tensors, seed_torch

_REFIT_GROWTH = 1.25
"""The network is refitted whenever the dataset has grown by this factor."""
_MAX_NODES = 400_000
"""Above this size, the dataset drops its oldest episodes."""
_MIN_DEPTH, _MIN_UPDATES = 5, 100
_MAX_RELATIVE_ADVANTAGE = 3.0
"""Advantages are clipped to this multiple of their mean magnitude."""
_NO_NEIGHBOUR = -(2**30)
"""A relative index that stays negative whatever row index is added to it."""


class LookaheadLearner(Learner[LookaheadHyper]):
    """The `graph-lookahead` learner. All signals of all road networks share one set of weights."""

    def __init__(self, context: TrainingContext, hyper: LookaheadHyper) -> None:
        super().__init__(context, hyper)
        features = context.layout.entity_features
        if "green" not in features or context.layout.history > 1:
            raise InvalidInputError(
                "algo: 'graph-lookahead' requires an observation by movement, and history=1"
            )
        seed_torch(context)
        network = PhaseNetwork(len(features), features.index("green"), hyper.width, hyper.order)
        self._network, self._exporter = network, network.create_exporter()
        self._teacher = self._find_teacher()
        self._round_count = self._new_node_count = 0
        self._episodes: list[Tensors] = []
        self._initial_weights: Tensors | None = None

    @property
    def card(self) -> Card:
        """The base card, with the required arrays of `structure` in place of fixed spaces."""
        card, method = self.context.card, "learns from forks"
        if teacher := self._teacher:
            method = f"imitates {teacher.card.name}, except where look-ahead on forks found better"
        return card.model_copy(
            update={
                "description": f"{card.description} It {method}.",
                "observation_space": None,
                "action_space": None,
                "structure": list(STRUCTURE),
                "stochastic": True,
            }
        )

    def train_round(self, progress: float) -> None:
        """Collect episodes, and fit the network to the teacher's actions or the forks' advantages.

        `progress` is unused.
        """
        is_imitating = self._teacher is not None and self._round_count < self.hyper.imitation_rounds
        episodes = self._collect_episodes(use_forks=not is_imitating)
        self._round_count += 1
        if is_imitating:
            self._fit_network(NodeDataset(episodes))
            return
        self._episodes += episodes
        self._new_node_count += _count_nodes(episodes)
        while _count_nodes(self._episodes[1:]) > _MAX_NODES:
            del self._episodes[0]
        if self._new_node_count > (1 - 1 / _REFIT_GROWTH) * _count_nodes(self._episodes):
            # Every fit starts from the same weights, or it would overfit the oldest episodes.
            self._initial_weights = self._initial_weights or get_module_tensors(self._network)
            load_module_tensors(self._network, self._initial_weights)
            self._fit_network(NodeDataset(self._episodes))
            self._new_node_count = 0

    def export_model(self) -> bytes:
        """Return the network as ONNX, for any number of agents, phases and movements."""
        return self._exporter.export_model()

    def get_weights(self) -> Tensors:
        """Return the network's tensors and the round count.

        The round count prevents fine-tuning from repeating the imitation rounds.
        """
        network = add_prefix("network", get_module_tensors(self._network))
        return network | {"rounds": np.array([self._round_count])}

    def load_weights(self, weights: Tensors) -> None:
        """Restore the network and the round count from `weights`."""
        load_module_tensors(self._network, select_prefix("network", weights))
        self._round_count = weights["rounds"].item()

    def _find_teacher(self) -> Policy | None:
        name, params = self.hyper.teacher, self.context.card.params
        if name is None:
            return None
        baselines = {
            policy.card.name: policy
            for policy in self.context.scenario.baselines
            if not policy.card.env_only and policy.card.params.items() <= params.items()
        }
        if name not in baselines:
            message = describe_unknown_name("baseline", name, baselines)
            raise InvalidInputError(f"hyper: teacher: {message}")
        return baselines[name]

    def _collect_episodes(self, use_forks: bool) -> list[Tensors]:
        context, card, onnx = self.context, self.card, self.export_model()
        specs, rollouts = context.allocate_episodes(self.hyper.episodes), []
        for spec in specs:
            depth = self._compute_depth(spec) if use_forks else 0
            collector = LookaheadCollector(card, onnx, spec.params.reward_weights, depth)
            rollouts.append(context.build_rollout(spec, collector, collector))
        episodes = []
        for spec, result in zip(specs, context.run_rollouts(rollouts), strict=True):
            trajectory, branches = result.callback_result
            forked = sum(len(branch.reward) for branch in branches)
            context.counters.simulated_steps += forked * result.simulated_steps // result.decisions
            structure = context.executor.get_layout(context.scenario, spec.params).structure
            if branches or not use_forks:
                episodes.append(self._label_episode(trajectory, branches, structure))
        return episodes

    def _compute_depth(self, spec: EpisodeSpec) -> int:
        """Return the number of decisions that `lookahead_s` spans in the episode `spec`.

        The result is at least `_MIN_DEPTH`.
        """
        decision_s: float = spec.params.model_dump()["decision_s"]
        return max(_MIN_DEPTH, math.ceil(self.hyper.lookahead_s / decision_s))

    def _label_episode(
        self, trajectory: Trajectory, branches: Sequence[Branch], structure: Structure
    ) -> Tensors:
        """Return the network inputs and the labels for `trajectory` on `structure`.

        Each array has shape (steps, agents, ...). Only the steps at which `branches` start are
        included, or all steps if `branches` is empty.
        """
        steps = [branch.step for branch in branches] or list(range(len(trajectory.action)))
        inputs = build_node_inputs(trajectory, structure)
        episode = {name: array[steps] for name, array in inputs.items()}
        episode["action"] = episode["teacher_action"] = trajectory.action[steps]
        if teacher := self._teacher:
            states = zip(trajectory.observation[steps], trajectory.action_mask[steps], strict=True)
            queries = (Query(observation=o, action_mask=m, structure=structure) for o, m in states)
            episode["teacher_action"] = np.array([teacher.act(query).action for query in queries])
        if branches:
            advantages = [_compute_advantage(trajectory, branch) for branch in branches]
            episode["alternative"] = np.array([branch.alternative for branch in branches])
            episode["advantage"] = np.array(advantages, np.float32)
        return episode

    def _fit_network(self, dataset: NodeDataset) -> None:
        hyper, rng, arrays = self.hyper, self.context.create_rng(), dataset.arrays
        magnitudes = None
        if "advantage" in arrays:
            magnitudes = np.abs(arrays["advantage"][arrays["alternative"] != NO_ALTERNATIVE])
        optimizer = torch.optim.Adam(self._network.parameters(), fused=True)
        batch_size = min(hyper.batch_size, max(64, len(dataset) * hyper.epochs // _MIN_UPDATES))
        for epoch in range(hyper.epochs):
            optimizer.param_groups[0]["lr"] = hyper.learning_rate * (1 - epoch / hyper.epochs)
            for batch in dataset.iterate_batches(batch_size, rng):
                scores = self._network.compute_scores(batch["observation"], batch)
                scores = scores.masked_fill(~batch["action_mask"], MASKED_SCORE)
                loss = cross_entropy(scores, batch["teacher_action"])
                if magnitudes is not None:
                    # The imitation weight falls with the standard error of the advantages.
                    loss = loss * hyper.caution / math.sqrt(len(magnitudes))
                    loss += _compute_ranking_loss(scores, batch, float(magnitudes.mean()) + 1e-9)
                optimizer.zero_grad()
                torch.autograd.backward(loss)
                optimizer.step()


class NodeDataset:
    """Episodes on different networks as one graph, with a node for each signal at each step."""

    def __init__(self, episodes: Sequence[Tensors]) -> None:
        """Join `episodes`, padding them to the same numbers of movements, phases and neighbours.

        Each is a result of `build_node_inputs`, optionally with labels of shape (steps, agents).
        """
        self.arrays = {name: _pad_and_join(episodes, name) for name in episodes[0]}
        step_counts, agent_counts = np.transpose([e["observation"].shape[:2] for e in episodes])
        self._step_of_node = np.arange(step_counts.sum()).repeat(agent_counts.repeat(step_counts))

    def __len__(self) -> int:
        return len(self._step_of_node)

    def get_batch(self, rows: Array | slice = slice(None)) -> dict[str, Tensor]:
        """Return the tensors of the nodes selected by `rows`, each with shape (nodes, ...).

        `rows` is a slice or an index array of shape (nodes,), and must cover whole steps. In the
        result, `neighbours` holds row indices into the batch.
        """
        batch = {name: array[rows] for name, array in self.arrays.items()}
        relative = batch["neighbours"]
        batch["neighbours"] = np.maximum(relative + np.arange(len(relative))[:, None], -1)
        return {name: torch.from_numpy(array) for name, array in batch.items()}

    def iterate_batches(self, size: int, rng: np.random.Generator) -> Iterator[dict[str, Tensor]]:
        """Yield all steps once, shuffled by `rng` into batches of about `size` nodes.

        Each tensor of a batch has shape (nodes, ...).
        """
        step_count = self._step_of_node[-1] + 1
        batch_count = min(step_count, max(1, round(len(self) / size)))
        batch_of_node = (rng.permutation(step_count) % batch_count)[self._step_of_node]
        for index in range(batch_count):
            yield self.get_batch(np.flatnonzero(batch_of_node == index))


def build_node_inputs(trajectory: Trajectory, structure: Structure) -> Tensors:
    """Return the network's inputs for `trajectory` on the road network described by `structure`.

    For an episode of T decisions, each array has shape (T + 1, agents, ...).
    """
    step_count, agent_count, _ = trajectory.observation.shape
    static = {name: structure[name] for name in STRUCTURE}
    # Indices relative to a node's own row stay valid wherever its step lies in a batch.
    relative = static["neighbours"] - np.arange(agent_count)[:, None]
    static["neighbours"] = np.where(static["neighbours"] < 0, _NO_NEIGHBOUR, relative)
    movement_count = structure["movement_lanes"].shape[1]
    return {
        "observation": trajectory.observation.reshape(step_count, agent_count, movement_count, -1),
        "action_mask": trajectory.action_mask,
        **{name: np.broadcast_to(x, (step_count, *x.shape)) for name, x in static.items()},
    }


def _pad_and_join(episodes: Sequence[Tensors], name: str) -> Array:
    """Concatenate the array `name` of all `episodes` into one array of shape (nodes, ...).

    Each trailing axis is padded to its maximum size over `episodes`.
    """
    parts = [episode[name].reshape(-1, *episode[name].shape[2:]) for episode in episodes]
    max_shape = np.max([part.shape[1:] for part in parts], axis=0).astype(int)
    fill_value = _NO_NEIGHBOUR if name == "neighbours" else 0
    joined = np.full((sum(map(len, parts)), *max_shape), fill_value, parts[0].dtype)
    start = 0
    for part in parts:
        joined[(slice(start, start := start + len(part)), *map(slice, part.shape[1:]))] = part
    return joined


def _count_nodes(episodes: Sequence[Tensors]) -> int:
    return sum(episode["action"].size for episode in episodes)


def _compute_advantage(trajectory: Trajectory, branch: Branch) -> Array:
    """Return each agent's scaled reward on `branch` minus its reward on `trajectory`.

    The result has shape (agents,).
    """
    depth = len(branch.reward)
    baseline = trajectory.reward[branch.step : branch.step + depth]
    # A choice takes effect within half a minute. Later differences are mostly divergence noise.
    weights = np.minimum(1, 2 * np.arange(depth, 0, -1) / depth)
    # The noise grows with the traffic, so without this scale congested states would dominate.
    magnitude = np.abs(baseline + branch.reward).mean(axis=0) / 2
    advantage: Array = weights @ (branch.reward - baseline) / np.sqrt(10 + magnitude)
    return advantage


def _compute_ranking_loss(scores: Tensor, batch: Mapping[str, Tensor], scale: float) -> Tensor:
    """Return a scalar pairwise logistic loss, weighted by the advantages.

    At its minimum, an alternative outscores the action taken iff its mean advantage is positive.

    Args:
        scores: The phase scores, with shape (nodes, phases).
        batch: Provides `action`, `alternative` and `advantage`, each with shape (nodes,).
        scale: The divisor of the advantages.
    """
    rows = (batch["alternative"] != NO_ALTERNATIVE).nonzero()[:, 0]
    margin = scores[rows, batch["alternative"][rows]] - scores[rows, batch["action"][rows]]
    advantage = batch["advantage"][rows] / scale
    advantage = advantage.clamp(-_MAX_RELATIVE_ADVANTAGE, _MAX_RELATIVE_ADVANTAGE)
    return (advantage.abs() * softplus(-advantage.sign() * margin / 2)).sum() / max(len(rows), 1)
