"""The parts of the rule-based AV policies, and the rule that two open roads share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gyoji.core.arrays import Array
from gyoji.core.card import Card
from gyoji.core.policy import Decision, Policy, Query
from gyoji.core.spaces import ActionSpace, Box
from gyoji.traffic.vehicles import create_acceleration_space
from gyoji_scenarios.vehicles.conflicts import HOLDING_DECELERATION, MAX_OVERRUN_M
from gyoji_scenarios.vehicles.open_road import FEATURES, MAX_ACCELERATION


def create_rule_card(
    name: str,
    description: str,
    family: str,
    features: Sequence[str] = FEATURES,
    action_space: ActionSpace | None = None,
    **required_params: str,
) -> Card:
    """Return the card of a rule that reads one observation and decides once a second.

    Args:
        name: The policy's name.
        description: One sentence for listings.
        family: The scenario family that the policy controls.
        features: The observation's columns, by default those of an open road.
        action_space: Its actions, by default those of an open road.
        required_params: Further scenario parameter values that the policy requires.
    """
    return Card(
        name=name,
        description=description,
        family=family,
        params={"decision_s": 1.0, "history": 1, **required_params},
        observation_space=Box(shape=(len(features),)),
        action_space=action_space or create_acceleration_space(MAX_ACCELERATION),
    )


def get_columns(query: Query, features: Sequence[str]) -> dict[str, Array]:
    """Return the columns of `query.observation`, keyed by the names in `features`.

    Each column has shape (rows,).
    """
    return dict(zip(features, query.observation.T, strict=True))


def compute_stopping_acceleration(distance_m: Array, speed: Array, deceleration: float) -> Array:
    """Return the highest acceleration, applied for one second, that still allows a stop in time.

    Args:
        distance_m: The distance to the stopping point, with shape (rows,).
        speed: The current speed in m/s, with shape (rows,).
        deceleration: The deceleration of the stop itself, in m/s².

    Returns:
        The acceleration in m/s², with shape (rows,).
    """
    safe_square = deceleration**2 + 2 * deceleration * np.maximum(distance_m, 0)
    return np.sqrt(safe_square) - deceleration - speed


def clip_action(acceleration: Array, limit: float) -> Array:
    """Clip `acceleration`, of shape (rows,), to ±`limit`. Both are in m/s².

    Returns:
        The float32 action, with shape (rows, 1).
    """
    return acceleration[:, None].clip(-limit, limit).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class AlternatePlatoons(Policy):
    """Stops the AV, and so its lane, until the platoon on the foe lane has almost passed."""

    card: Card
    hold_m: float
    """The distance before its lane's end at which the AV waits."""
    release_lag_m: float
    """The AV is released when the tail of the foe platoon is less than this far behind it."""
    min_foe_count: int = 1
    """The minimum number of vehicles on the foe lane for which the AV waits."""

    def act(self, query: Query) -> Decision:
        """Return the acceleration in m/s² for each row of `query`, with shape (rows, 1).

        An AV without right of way is released to the human driver model.
        """
        columns = get_columns(query, FEATURES)
        distance_m = columns["distance_m"] - self.hold_m
        is_holding = (
            (columns["rival_tail_lag_m"] > self.release_lag_m)
            & (columns["rival_cars"] >= self.min_foe_count)
            & (columns["gives_way"] == 0)
            & (distance_m > -MAX_OVERRUN_M)
        )
        holding = compute_stopping_acceleration(distance_m, columns["speed"], HOLDING_DECELERATION)
        return Decision(clip_action(np.where(is_holding, holding, np.inf), MAX_ACCELERATION))
