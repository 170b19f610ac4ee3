"""The observation terms of signal agents: the values of the parameter `observation`."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from gyoji.core.arrays import Array
from gyoji.signals.stage_controller import StageController
from gyoji.sumo.build import element, write
from gyoji.sumo.state import TrafficState
from gyoji.traffic.signal_agents import SignalAgents
from gyoji.traffic.signal_counts import MOVEMENT_FEATURES, SIGNAL_FEATURES, Feature, get_flat_view
from gyoji.traffic.terms import ObservationSpec, ObservationTerm, register_observation

MAX_FEATURE_VALUE = 5.0
"""Features are clipped to this, so that congestion stays near a policy's training data."""
_MIN_SERVED_GREEN = 0.5
"""The smallest value of the feature `green` at which a movement does not count as red."""

_LOOP_SETBACKS_M = {"stop": 2.0, "upstream": 50.0}
"""The distance from the stop line to each loop. On a shorter lane, the loop is at its start."""
_LOOP_LENGTH_M = 3.0
"""Longer than the gaps in a standing queue, which a point detector could miss."""
_DETECTOR_FEATURES = {
    "stop_count": 2.5,
    "stop_occupancy": 100.0,
    "upstream_count": 2.5,
    "upstream_occupancy": 100.0,
    "arrived_on_red": 10.0,
    "button": 1.0,
    **SIGNAL_FEATURES,
}
_UPSTREAM_COUNT, _ARRIVED_ON_RED, _BUTTON = 2, 4, 5
_UNITS_BY_SCALE = {1: "share", 2.5: "2.5 vehicles", 10: "10 road users", 60: "min", 100: "share"}
_SUMO_RL_GAP_M = 2.5


class _PerMovementObservation(ObservationTerm[SignalAgents]):
    """Scales per-movement features, and fills in the last three: `SIGNAL_FEATURES`.

    A SUMO step leaves the CPU's caches cold, so each distinct numpy operation is expensive. A
    decision therefore uses only a few, on whole arrays, and an agent's signal features are
    rewritten only when its stage changes.

    Args:
        agents: The observed agents.
        scales: By feature name, the value that is observed as 1.
        values: The unscaled features, with shape (agent_count, movement_count, feature_count).
        additional: The files that SUMO must load.
    """

    def __init__(
        self, agents: SignalAgents, scales: Mapping[str, float], values: Array, *additional: Path
    ) -> None:
        names = tuple(f"{name}[{index}]" for index in range(values.shape[1]) for name in scales)
        sizes = tuple(len(c.rules.movements) * len(scales) for c in agents.controllers)
        spec = ObservationSpec(
            names=names,
            sizes=sizes,
            entity_features=tuple(scales),
            bounds=(0, MAX_FEATURE_VALUE),
            additional=additional,
        )
        super().__init__(agents, spec)
        self._values, self._feature_count = values, len(scales)
        # `_signals` holds the last three features, and grows by `_increments` at each decision.
        buffers = np.zeros((4, *values.shape), np.float32)
        self._signals, self._increments, self._factors, self._result = buffers
        for agent, controller in enumerate(agents.controllers):
            self._factors[agent, : len(controller.rules.movements)] = 1 / np.array(
                [*scales.values()]
            )
        self._increments[..., -1] = agents.timing.decision_s
        self._limits = np.full_like(values, MAX_FEATURE_VALUE)
        self._rows: Array = self._result.reshape(len(sizes), len(names))
        self._flat_views = get_flat_view(self._signals), get_flat_view(self._increments)
        self._service = agents.structure["phase_movements"].tolist()
        self._written_greens: list[tuple[int, int] | None] = [None] * len(sizes)
        self._last_step = 0

    def __call__(self, state: TrafficState, agents: SignalAgents) -> Array:
        """Return the scaled and clipped features of `agents` at the decision `state.step`.

        Returns:
            An array with shape (agent_count, movement_count * feature_count).
        """
        for agent, controller in enumerate(agents.controllers):
            if self._written_greens[agent] != (
                controller.applied_action,
                controller.green_start_step,
            ):
                self._write_signal_features(agent, controller, state.step)
        increments, result = self._increments, self._result
        if (step_count := state.step - self._last_step) != agents.timing.decision_steps:
            increments = increments * (step_count / agents.timing.decision_steps)
        self._last_step = state.step
        np.add(self._signals, increments, self._signals)
        np.add(self._signals, self._values, result)
        np.multiply(result, self._factors, result)
        np.minimum(result, self._limits, out=result)
        return self._rows

    def _write_signal_features(self, agent: int, controller: StageController, step: int) -> None:
        """Write the `SIGNAL_FEATURES` of row `agent` from the state of `controller` at `step`.

        The values exclude the time increment that `__call__` adds afterwards.
        """
        (signals, increments), timing = self._flat_views, self.agents.timing
        stage, green_start = controller.applied_action, controller.green_start_step
        green_s = (self._last_step - min(green_start, step)) * timing.step_s
        decision_s, end = timing.decision_s, agent * len(self.spec.names)
        for green in self._service[agent][stage]:
            end += self._feature_count
            signals[end - 3], signals[end - 1] = green, green_s
            if green >= _MIN_SERVED_GREEN:
                signals[end - 2] = increments[end - 2] = 0
            else:
                increments[end - 2] = decision_s
        # During a transition the green time must stay 0, so it is rewritten at every decision.
        self._written_greens[agent] = (stage, green_start) if green_start <= step else None


def _get_units(scales: Mapping[str, float]) -> dict[str, str]:
    return {name: _UNITS_BY_SCALE[scale] for name, scale in scales.items()}


@register_observation(SignalAgents, "movements", _get_units(MOVEMENT_FEATURES))
class MovementObservation(_PerMovementObservation):
    """The vehicles and pedestrians of each movement of `agents`, counted along their routes."""

    def __init__(self, agents: SignalAgents) -> None:
        super().__init__(agents, MOVEMENT_FEATURES, agents.counter.counts)


@register_observation(SignalAgents, "detectors", _get_units(_DETECTOR_FEATURES))
class DetectorObservation(_PerMovementObservation):
    """An observation of only the induction loops and push buttons at the signals of `agents`.

    A movement gets the mean of its lanes' loops, so movements that share a lane get equal values.
    """

    def __init__(self, agents: SignalAgents) -> None:
        lanes: dict[str, int] = {}
        entries = [
            (agent, index, lanes.setdefault(lane, len(lanes)), len(movement.lanes))
            for agent, index, movement in agents.movements
            for lane in movement.lanes
            if not movement.crossing
        ]
        rows, columns, self._lane_indices, lane_counts = np.array(entries, int).reshape(-1, 4).T
        self._movement_indices, self._weights = (rows, columns), 1 / lane_counts[:, None]
        loops = [
            element(
                "inductionLoop",
                id=f"gyoji-{location}-{lane}",
                lane=lane,
                pos=max(agents.network.lanes[lane].length_m - setback_m - _LOOP_LENGTH_M, 0),
                length=min(_LOOP_LENGTH_M, agents.network.lanes[lane].length_m / 2),
                period=agents.timing.decision_s,
                friendlyPos=True,
                file="NUL",
            )
            for lane in lanes
            for location, setback_m in _LOOP_SETBACKS_M.items()
        ]
        self._loop_ids = [loop.attrib["id"] for loop in loops]
        path = write(agents.output_directory / "loops.add.xml", element("additional", *loops))
        shape = len(agents.ids), agents.max_movement_count, len(_DETECTOR_FEATURES)
        super().__init__(agents, _DETECTOR_FEATURES, np.zeros(shape, np.float32), path)

    def __call__(self, state: TrafficState, agents: SignalAgents) -> Array:
        """Read the detectors of `agents` from the simulation `state`.

        Counts cover the interval since the last decision, and occupancies the last simulation step.

        Returns:
            The scaled features, with shape (agent_count, movement_count * feature_count).
        """
        loop, values = state.sumo.inductionloop, self._values
        loop_values = values[..., :_ARRIVED_ON_RED]
        loop_values[...] = 0
        if state.step:
            # SUMO's occupancy over an interval omits a vehicle that stands on the loop.
            readings = [
                (loop.getLastIntervalVehicleNumber(name), loop.getLastStepOccupancy(name))
                for name in self._loop_ids
            ]
            by_lane = np.reshape(readings, (-1, _ARRIVED_ON_RED))[self._lane_indices]
            np.add.at(loop_values, self._movement_indices, by_lane * self._weights)
        values[..., _ARRIVED_ON_RED] += values[..., _UPSTREAM_COUNT]
        values[..., _ARRIVED_ON_RED] *= (
            self._signals[..., -len(SIGNAL_FEATURES)] < _MIN_SERVED_GREEN
        )
        values[..., _BUTTON] = agents.counter.counts[..., Feature.PEDESTRIANS] > 0
        return super().__call__(state, agents)


@register_observation(
    SignalAgents, "sumo-rl", dict.fromkeys(["phase", "min_green", "density", "queue"], "share")
)
class SumoRlObservation(ObservationTerm[SignalAgents]):
    """The default observation of sumo-rl, for the signals of `agents`.

    A row holds the one-hot stage, a flag for whether the minimum green has elapsed, and the density
    and the queue of each incoming lane.
    """

    def __init__(self, agents: SignalAgents) -> None:
        row_names = [
            (
                *(f"phase[{stage}]" for stage in range(controller.action_count)),
                "min_green",
                *(f"{kind}[{n}]" for kind in ("density", "queue") for n in range(len(lanes))),
            )
            for controller, lanes in zip(agents.controllers, agents.incoming_lanes, strict=True)
        ]
        sizes = tuple(map(len, row_names))
        # If the agents differ, a column has a different meaning for each of them.
        generic_names = tuple(f"x[{n}]" for n in range(max(sizes, default=1)))
        names = row_names[0] if len(set(row_names)) == 1 else generic_names
        super().__init__(agents, ObservationSpec(names=names, sizes=sizes, bounds=(0, 1.0)))
        self._min_green_steps = agents.timing.ceil_steps(agents.timing.min_green_s)
        self._result = np.zeros((len(sizes), len(names)), np.float32)

    def __call__(self, state: TrafficState, agents: SignalAgents) -> Array:
        """Read the stages and incoming lanes of `agents` from the simulation `state`.

        Returns:
            Values from 0 to 1, zero-padded to the shape (agent_count, feature_count).
        """
        lane, lanes = state.sumo.lane, agents.network.lanes
        for agent, controller in enumerate(agents.controllers):
            row = [float(i == controller.applied_action) for i in range(controller.action_count)]
            # sumo-rl starts an episode as if the first stage had just been requested.
            first_end = controller.rules.intergreens.max_yellow_steps + self._min_green_steps
            row.append(state.step >= max(controller.min_green_end_step, first_end))
            capacities = {
                name: lanes[name].length_m / (_SUMO_RL_GAP_M + lane.getLastStepLength(name))
                for name in agents.incoming_lanes[agent]
            }
            for get_count in lane.getLastStepVehicleNumber, lane.getLastStepHaltingNumber:
                row += [min(get_count(name) / capacity, 1) for name, capacity in capacities.items()]
            self._result[agent, : len(row)] = row
        return self._result
