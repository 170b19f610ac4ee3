"""The baselines of signal control: two that run programs, and two that score the stages."""

from abc import ABC, abstractmethod

import numpy as np

from gyoji.core.arrays import Array
from gyoji.core.card import Card
from gyoji.core.errors import InvalidInputError
from gyoji.core.policy import Decision, Driver, Policy, Query
from gyoji.core.task import Task
from gyoji.signals.plans import compute_webster_greens
from gyoji.traffic.signal_agents import get_signal_agents
from gyoji.traffic.signal_counts import MOVEMENT_FEATURES, Feature
from gyoji_scenarios.signals.demand import compute_turning_flows

_MAX_ACTUATED_GREEN_S = 50.0
_ACTUATED_PARAMETERS = {"max-gap": "3", "detector-gap": "0.3"}
_SWITCHING_PENALTY = 0.5
"""The extra weight of a movement that is already green, since a transition costs time."""
_STALL_TIMEOUT_S = 4.0


class Actuated(Policy):
    """SUMO's gap-based controller, on the network's stages in their order."""

    card = Card(
        name="actuated",
        description="Gap-based actuated control: detectors extend each green, in cyclic order.",
        family="signals",
        env_only=True,
    )

    def driver(self, task: Task) -> Driver:
        """Return a driver that runs an actuated program at every agent of `task`."""
        agents, programs = get_signal_agents(task), []
        for controller in agents.controllers:
            rules, count, max_s = controller.rules, controller.action_count, _MAX_ACTUATED_GREEN_S
            if rules.timing.max_red_s is not None:
                max_s = min(max_s, (rules.timing.max_red_s - rules.intergreen_s) // (count - 1))
            greens_s = [rules.timing.min_green_s] * count
            programs.append(
                rules.build_program(greens_s, 0.0, [max_s] * count, _ACTUATED_PARAMETERS)
            )
        return agents.run_programs(programs)


class Webster(Policy):
    """Webster's fixed-time plan, for each junction in isolation."""

    card = Card(
        name="webster",
        description="Fixed times by Webster's method, from the scenario's own demand.",
        family="signals",
        env_only=True,
    )

    def driver(self, task: Task) -> Driver:
        """Return a driver that runs a fixed-time program at every agent of `task`."""
        agents = get_signal_agents(task)
        controllers, model = agents.controllers, agents.model
        if not controllers:
            return agents.run_programs([])
        flows = compute_turning_flows(model.setup, model.horizon_s, agents.output_directory)
        return agents.run_programs(
            [c.cycle(compute_webster_greens(c.rules, agents.network, flows)) for c in controllers]
        )


def _build_rule_card(name: str, description: str) -> Card:
    return Card(
        name=name,
        description=description,
        family="signals",
        params={"observation": "movements"},
        structure=["phase_movements", "cyclic"],
    )


def _build_weights(**weights: float) -> Array:
    return np.array([weights.get(name, 0.0) for name in MOVEMENT_FEATURES], np.float32)


class StageRule(Policy, ABC):
    """Selects the stage whose movements have the highest total score."""

    @abstractmethod
    def score_movements(self, features: Array) -> Array:
        """Return the score of each movement, with shape (agents, movements).

        `features` has shape (agents, movements, len(MOVEMENT_FEATURES)).
        """

    def act(self, query: Query) -> Decision:
        """Return each agent's best stage that `query.action_mask` allows, with shape (agents,).

        Raises:
            InvalidInputError: The structure, the observation or the mask has the wrong shape.
        """
        service, features = _unpack_query(query)
        green = features[..., Feature.GREEN]
        demand = self.score_movements(features) * (1 + _SWITCHING_PENALTY * green)
        # On equal scores, as on empty roads, the current stage wins.
        distance = np.abs(service - green[:, None]).sum(axis=2)
        # A green during which no vehicle moves, as for a left turn without gaps, has no value.
        green_s = features[..., Feature.GREEN_TIME] * MOVEMENT_FEATURES["green_time"]
        is_stalled = (green_s > _STALL_TIMEOUT_S) & (features[..., Feature.HALTED] > 0)
        is_stalled &= features[..., Feature.NEAR] == 0
        useful_service = service * (service > (green * is_stalled)[:, None])
        scores = (useful_service @ demand[..., None])[..., 0] - 1e-4 * distance.astype(float)
        scores[~service.any(axis=2)] = -np.inf
        if query.action_mask is None:
            return Decision(scores.argmax(axis=1))
        mask = query.action_mask.astype(bool)
        if mask.shape != scores.shape:
            raise InvalidInputError(f"action_mask: the shape must be {list(scores.shape)}")
        if (cyclic := query.structure.get("cyclic")) is not None and cyclic.any():
            # A better stage can be reached only through the next one, even if that is empty.
            scores = np.where(distance > 0, scores.max(axis=1, keepdims=True) - 1e-5, scores)
        return Decision(np.where(mask, scores, -np.inf).argmax(axis=1))


class Greedy(StageRule):
    """Serves the largest number of vehicles that could cross soon."""

    card = _build_rule_card(
        "greedy", "Selects the phase that serves the most nearby vehicles and pedestrians."
    )
    weights = _build_weights(
        halted=1, near=1.5, mid=1, far=0.1, blocked=-0.7, blocking=0.7, upstream=0.3,
        backlog=0.3, pedestrians=1,
    )  # fmt: skip

    def score_movements(self, features: Array) -> Array:
        """Return the weighted counts in `features`, scaled by the free share of each exit.

        `features` has shape (agents, movements, features), and the result (agents, movements).
        """
        free_share = 1 - np.minimum(features[..., Feature.EXIT_JAM], 1)
        scores: Array = (features @ self.weights) * free_share
        return scores


class MaxPressure(StageRule):
    """Varaiya's rule: the queue upstream of a movement minus the queue downstream of it."""

    card = _build_rule_card(
        "max-pressure", "Selects the phase with the highest upstream minus downstream queue."
    )
    weights = _build_weights(
        halted=1, near=1, mid=1, blocked=-0.7, blocking=0.7, backlog=0.3, pedestrians=1,
        exit_jam=-1.5,
    )  # fmt: skip

    def score_movements(self, features: Array) -> Array:
        """Return the pressures in `features`, clipped at 0 so that none penalizes its stage.

        `features` has shape (agents, movements, features), and the result (agents, movements).
        """
        scores: Array = np.maximum(features @ self.weights, 0)
        return scores


def _unpack_query(query: Query) -> tuple[Array, Array]:
    """Return `phase_movements` and the newest observation from `query`.

    The shapes are (agents, phases, movements) and (agents, movements, features).
    """
    service = query.structure.get("phase_movements")
    if service is None or service.ndim != 3 or 0 in service.shape[1:]:
        raise InvalidInputError(
            "structure: this policy requires phase_movements, as agents × phases × movements"
        )
    agent_count, _, movement_count = service.shape
    width = movement_count * len(MOVEMENT_FEATURES)
    row_count, column_count = query.observation.shape
    if row_count != agent_count or column_count % width or not column_count:
        raise InvalidInputError(
            f"observation: the shape must be {[agent_count, width]} for this structure, "
            f"not {[row_count, column_count]}"
        )
    newest = query.observation[:, :width]
    return service, newest.reshape(agent_count, movement_count, len(MOVEMENT_FEATURES))
