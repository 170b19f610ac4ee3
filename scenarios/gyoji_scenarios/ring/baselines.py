"""The two classical wave dampers. Neither is given the ring's length."""

from dataclasses import dataclass

import numpy as np

from gyoji.core.arrays import Array
from gyoji.core.policy import Decision, Policy, Query
from gyoji.traffic.terms import (
    list_features,
)
from gyoji.traffic.vehicles import create_acceleration_space
from gyoji_scenarios.vehicles.closed_road import DRIVERS, MAX_ACCELERATION, ClosedRoadAgents
from gyoji_scenarios.vehicles.rules import clip_action, create_rule_card

_FEATURES = list_features(ClosedRoadAgents, "leader")
_ACTION_SPACE = create_acceleration_space(MAX_ACCELERATION)


def _compute_ramp(value: Array, start: Array | float, width: Array | float) -> Array:
    """Return 0 for a `value` below `start`, rising linearly to 1 at `start + width`.

    `value` and the result have shape (rows,). `start` and `width` are scalars or have that shape.
    """
    return np.clip((value - start) / width, 0, 1)


def _read_observation(query: Query) -> tuple[Array, Array, Array]:
    """Return the AV's speed (m/s), its leader's speed (m/s) and the gap (m) from `query`.

    Each has shape (rows,). The gap is measured from bumper to bumper.
    """
    speed, relative_speed, spare_gap_m = query.observation.T
    gap_m = spare_gap_m + DRIVERS.min_gap_m + DRIVERS.headway_s * speed
    return speed, speed + relative_speed, gap_m


def _read_state(query: Query, *initial_values: Array) -> Array:
    """Return the controller's state variables from `query.state`, with shape (variables, rows).

    The first column of `query.state` flags the initialized rows. The other rows get
    `initial_values`, which holds one array of shape (rows,) per variable.
    """
    if query.state is None:
        return np.array(initial_values)
    return np.where(query.state[:, 0] != 0, query.state[:, 1:].T, initial_values)


def _create_decision(acceleration: Array, *state_columns: Array) -> Decision:
    state = np.column_stack([np.ones_like(acceleration), *state_columns]).astype(np.float32)
    return Decision(clip_action(acceleration, MAX_ACCELERATION), state)


@dataclass(frozen=True)
class FollowerStopper(Policy):
    """Drives at a desired speed, and slows to the leader's speed or stops as the gap shrinks.

    Three braking envelopes separate these regimes. The published controller is given its desired
    speed. This one starts from a low estimate, and adjusts it by a proportional-integral law on the
    spare gap.
    """

    card = create_rule_card(
        "follower-stopper",
        "Tracks a desired speed that it adapts to its spare gap.",
        "ring",
        _FEATURES,
        _ACTION_SPACE,
    )

    initial_speed: float = 1.0
    gain: float = 0.002
    """The proportional gain, in 1/s."""
    integral_gain: float = 0.002
    """The integral gain, in 1/s²."""
    margin_m: float = 0.8
    envelope_m: float = 0.0
    """The innermost envelope's gap at equal speeds; the others lie 0.75 and 1.5 m beyond."""

    def act(self, query: Query) -> Decision:
        """Return the acceleration in m/s² for each row of `query`, with shape (rows, 1).

        It reaches the commanded speed in one second, unless `MAX_ACCELERATION` limits it.
        """
        speed, leader_speed, gap_m = _read_observation(query)
        (cruise,) = _read_state(query, np.full_like(speed, self.initial_speed))
        spare_m = query.observation[:, 2] - self.margin_m
        cruise = np.maximum(cruise + self.integral_gain * spare_m, 0)
        desired = np.maximum(cruise + self.gain * spare_m, 0)
        closing = np.minimum(leader_speed - speed, 0) ** 2
        stop, follow, free = (
            self.envelope_m + extra_m + closing / (2 * braking)
            for extra_m, braking in ((0.0, 1.5), (0.75, 1.0), (1.5, 0.5))
        )
        matched = np.clip(leader_speed, 0, desired)
        command = matched * _compute_ramp(gap_m, stop, follow - stop)
        command += (desired - matched) * _compute_ramp(gap_m, follow, free - follow)
        return _create_decision(command - speed, cruise)


@dataclass(frozen=True)
class PiSaturation(Policy):
    """Drives at its own mean speed, and slightly faster when the gap is large."""

    card = create_rule_card(
        "pi-saturation",
        "Tracks its own recent mean speed, and closes large gaps.",
        "ring",
        _FEATURES,
        _ACTION_SPACE,
    )

    initial_speed: float = 1.85
    time_constant_s: float = 15.5
    """The time constant of the mean speed."""
    max_speed_bonus: float = 0.63
    """The maximum that a large gap adds to the mean speed, in m/s."""
    low_gap_m: float = 7.9
    gap_range_m: float = 25.6
    safe_gap_m: float = 1.5

    def act(self, query: Query) -> Decision:
        """Return the acceleration in m/s² for each row of `query`, with shape (rows, 1).

        It reaches the commanded speed in one second, unless `MAX_ACCELERATION` limits it.
        """
        speed, leader_speed, gap_m = _read_observation(query)
        mean, command = _read_state(query, np.full_like(speed, self.initial_speed), speed)
        mean = mean + (speed - mean) / self.time_constant_s
        target = mean + self.max_speed_bonus * _compute_ramp(
            gap_m, self.low_gap_m, self.gap_range_m
        )
        alpha = _compute_ramp(gap_m, np.maximum(2 * (leader_speed - speed), self.safe_gap_m), 2.0)
        beta = 1 - alpha / 2
        command = beta * (alpha * target + (1 - alpha) * leader_speed) + (1 - beta) * command
        return _create_decision(command - speed, mean, command)
