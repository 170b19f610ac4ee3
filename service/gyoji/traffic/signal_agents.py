"""Signals as the agents of a `TrafficTask`: each one requests its next stage."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gyoji.core.arrays import Array, Structure
from gyoji.core.errors import InvalidInputError
from gyoji.core.policy import Driver
from gyoji.core.spaces import Discrete
from gyoji.core.step import Step
from gyoji.core.task import Task
from gyoji.signals.program import Timing
from gyoji.signals.stage_controller import build_controllers
from gyoji.signals.stages import Stages, get_uncontrollable_reasons
from gyoji.sumo.network import read_network
from gyoji.sumo.signals import SignalManager
from gyoji.sumo.state import TrafficState
from gyoji.traffic.components import Agents, FixedModel
from gyoji.traffic.signal_counts import MovementCounter
from gyoji.traffic.task import TrafficTask

_KIND_BY_DIRECTION = {"s": 1, "l": 2, "L": 2, "t": 2, "T": 2, "r": 3, "R": 3}
_CROSSING_KIND = 4
_MAX_LISTED_SIGNALS = 3


class SignalAgents(Agents):
    """The controlled signals of a network. They run their own programs until the first action.

    Args:
        model: The network and its demand.
        signal_ids: The signals to control, or None for all that can be.
        timing: The timing parameters of the controllers.
        output_directory: Where terms and baselines write their generated files.

    Attributes:
        movements: Every movement, with its agent's index and its own index in that agent's row.
        max_movement_count: The largest number of movements of any agent.
        counter: The counts of the latest decision.
        incoming_lanes: By agent, in the order of the link indices.
        outgoing_lanes: By agent, the target of the first link of each link index.
        exit_edges: By agent, the edges on which its vehicles queue after the junction.

    Raises:
        InvalidInputError: A signal is unknown or uncontrollable, or cannot meet `max_red_s`.
    """

    def __init__(
        self,
        model: FixedModel,
        signal_ids: Sequence[str] | None,
        timing: Timing,
        output_directory: Path,
    ) -> None:
        self.model, self.timing, self.output_directory = model, timing, output_directory
        self.network = network = read_network(model.setup)
        self.controllers = build_controllers(network, signal_ids, timing)
        self._manager = SignalManager(self.controllers)
        self.indices = {c.signal_id: agent for agent, c in enumerate(self.controllers)}
        super().__init__(tuple(self.indices), Discrete(n=self._manager.action_mask.shape[1]))
        self.action_mask = self._manager.action_mask
        self.action_sizes = tuple(controller.action_count for controller in self.controllers)
        rows = [controller.rules.movements for controller in self.controllers]
        self.movements = [(a, i, m) for a, row in enumerate(rows) for i, m in enumerate(row)]
        self.max_movement_count = max(map(len, rows), default=1)
        shape = len(rows), self.max_movement_count
        self.counter = MovementCounter(network, self.movements, shape, timing.decision_s)
        self.incoming_lanes: list[list[str]] = []
        self.outgoing_lanes: list[set[str]] = []
        self.exit_edges: list[set[str]] = []
        for signal_id, row in zip(self.ids, rows, strict=True):
            links = sorted(network.signal_links[signal_id], key=lambda link: link.link_index)
            self.incoming_lanes.append(list(dict.fromkeys(link.from_lane for link in links)))
            self.outgoing_lanes.append({*{k.link_index: k.to_lane for k in links[::-1]}.values()})
            exits = (network.find_exit(m.links[0])[0] for m in row if not m.crossing)
            self.exit_edges.append({edge for edges in exits for edge in edges})
        self.structure = self._build_structure()
        max_red_s = max((c.rules.timing.max_red_s or 0 for c in self.controllers), default=0)
        if max_red_s > (timing.max_red_s or 0):
            self.adjusted_params = {"max_red_s": max_red_s}

    def apply_action(self, state: TrafficState, action: Array | None) -> None:
        """Request the next stage of every signal.

        Args:
            state: The current simulation state.
            action: The requested stage indices, with shape (agent_count,), or None to return the
                signals to their programs.
        """
        if action is None:
            self._manager.resume_programs(state.sumo, state.time_s)
        else:
            self._manager.update_states(state.sumo, state.time_s, action.tolist())

    def prepare_steps(self, state: TrafficState, max_step_count: int) -> int:
        """Set the link states that are due at `state.time_s`.

        Returns:
            The number of steps until the next update is due, at most `max_step_count`.
        """
        manager, time_s = self._manager, state.time_s
        if time_s >= manager.next_update_s:
            manager.update_states(state.sumo, time_s)
        return round(min((manager.next_update_s - time_s) / state.step_s, max_step_count))

    def finish_decision(self, state: TrafficState) -> None:
        """Update the action mask, the applied action and the counts from `state`."""
        self._manager.update_masks(state.sumo, state.time_s)
        self.counter.update(state)
        self.applied_action = [controller.applied_action for controller in self.controllers]

    def run_programs(self, programs: Sequence[Stages]) -> Driver:
        """Return a driver under which SUMO runs `programs`, one for each agent.

        Directly after a reset, the run equals that of plain SUMO with the programs in a file.
        `StageController.cycle` builds a program.
        """

        def request_programs(_: Step) -> None:
            for controller, program in zip(self.controllers, programs, strict=True):
                controller.requested_program = program

        return request_programs

    def explain_missing_agents(self) -> str:
        """Return the reason, as a clause, why no signal is an agent."""
        reasons = get_uncontrollable_reasons(self.network)
        if not reasons:
            return "the network has no traffic signal"
        if None in reasons.values():
            return "the parameters select none of the network's signals"
        listed = [f"{name!r}: {reason}" for name, reason in reasons.items()][:_MAX_LISTED_SIGNALS]
        if omitted_count := len(reasons) - len(listed):
            listed.append(f"and {omitted_count:,} more")
        return f"no signal can be controlled ({'; '.join(listed)})"

    def _build_structure(self) -> Structure:
        """Return the `Layout.structure` arrays, which let one policy run on any network.

        Returns:
            Arrays by name, each with agent_count as its first dimension. The other dimensions are
            (stage_count, movement_count) for `phase_movements`, (stage_count, stage_count) for
            `phase_change_s`, (movement_count,) for `movement_*` and (neighbour_count,) for
            `neighbours`. The remaining arrays are one-dimensional.
        """
        agent_count, stage_count = self._manager.action_mask.shape
        service = np.zeros((agent_count, stage_count, self.max_movement_count), np.float32)
        lane_counts, kinds = np.zeros((2, agent_count, self.max_movement_count), np.int64)
        downstream = np.full_like(kinds, -1)
        adjacent: list[set[int]] = [set() for _ in self.ids]
        for agent, index, movement in self.movements:
            service[agent, : len(movement.service), index] = movement.service
            lane_counts[agent, index] = len(movement.lanes)
            kind = _KIND_BY_DIRECTION.get(movement.links[0].direction, 1)
            kinds[agent, index] = _CROSSING_KIND if movement.crossing else kind
            if signal_id := self.network.find_downstream_signal(movement.links[0], self.indices):
                downstream[agent, index] = other = self.indices[signal_id]
                adjacent[agent].add(other)
                adjacent[other].add(agent)
        neighbours = np.full((agent_count, max([1, *map(len, adjacent)])), -1, np.int64)
        transitions_s = np.zeros((agent_count, stage_count, stage_count), np.float32)
        for agent, controller in enumerate(self.controllers):
            neighbours[agent, : len(adjacent[agent])] = sorted(adjacent[agent])
            steps = np.array(controller.rules.transition_steps)
            transitions_s[agent, : len(steps), : len(steps)] = steps * self.timing.step_s
        return {
            "phase_movements": service,
            "phase_count": np.array(self.action_sizes, np.int64),
            "phase_change_s": transitions_s,
            "max_red_s": np.array([c.rules.timing.max_red_s or 0 for c in self.controllers], float),
            "cyclic": np.full(agent_count, self.timing.is_cyclic),
            "movement_lanes": lane_counts,
            "movement_kind": kinds,
            "movement_downstream": downstream,
            "neighbours": neighbours,
        }


def get_signal_agents(task: Task) -> SignalAgents:
    """Return the agents of `task`, or raise `InvalidInputError` if they are not signals."""
    if isinstance(task, TrafficTask) and isinstance(task.agents, SignalAgents):
        return task.agents
    raise InvalidInputError("this policy requires a scenario whose agents are signals")
