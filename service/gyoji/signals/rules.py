"""The constant safety rules of one signal, computed once from its program and the timing."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

from gyoji.core.errors import InvalidInputError, describe_unknown_name
from gyoji.signals.constraints import MaxRedConstraint, MinimumDurations
from gyoji.signals.controller import ProgramStatus
from gyoji.signals.cycles import Cycle, build_template
from gyoji.signals.network import Network
from gyoji.signals.program import DEFAULT_MAX_RED_S, Timing, Transition, build_default_timing
from gyoji.signals.stages import Stages, find_stages, get_uncontrollable_reasons
from gyoji.signals.transitions import IntergreenTable, find_all_red_extension


class StageRules:
    """The stages, transitions and constraints of the signal `signal_id` in `network`.

    Tables are indexed by source stage and then by target stage. Durations are in the steps of
    `timing`.

    Attributes:
        transitions: The table of transitions.
        transition_steps: The table of their durations.
        min_green_steps: The table of the minimum greens after them.
        extensions: The table of their all-red extension points.
        worst_min_green_steps: By stage, the minimum green when the previous stage is unknown.
    """

    def __init__(self, network: Network, signal_id: str, timing: Timing) -> None:
        self.signal_id, self.timing = signal_id, timing
        self.stages = stages = find_stages(network, signal_id)
        self.movements = network.find_movements(signal_id, stages.states)
        self.intergreens = IntergreenTable(stages, timing)
        self.minimums = minimums = MinimumDurations(stages, timing)
        states, links = stages.states, network.signal_links[signal_id]
        build_transition = self.intergreens.build_transition
        self.transitions = [
            [minimums.extend_transition(old, build_transition(old, new)) for new in states]
            for old in states
        ]
        rows = list(zip(states, self.transitions, strict=True))
        self.transition_steps = [[transition[-1][0] for transition in row] for _, row in rows]
        self.min_green_steps = [
            [minimums.get_green_steps(old, transition, new) for new, transition in enumerate(row)]
            for old, row in rows
        ]
        self.worst_min_green_steps = list(map(max, zip(*self.min_green_steps, strict=True)))
        self.extensions = [
            [find_all_red_extension(old, transition, links, minimums) for transition in row]
            for old, row in rows
        ]
        self.max_red = MaxRedConstraint(states, self.transition_steps, self.min_green_steps, timing)

    @property
    def min_feasible_max_red_s(self) -> int:
        """The smallest `max_red_s` that the signal can meet, in whole seconds."""
        return math.ceil(self.timing.to_seconds(self.max_red.min_feasible_steps))

    @property
    def intergreen_s(self) -> float:
        """The total time between greens in one cycle through all stages."""
        steps = self.transition_steps
        return sum(steps[new - 1][new] for new in range(len(steps))) * self.timing.step_s

    @cached_property
    def full_cycle(self) -> Cycle:
        """The cycle through all stages in order, connected by `transitions`."""
        return self._build_cycle(range(len(self.transitions)))

    @property
    def program_violates_minimums(self) -> bool:
        """Whether the signal's own program is fixed-time and has a green below its minimum.

        SUMO ignores `minDur` and `linkMinDur` in a fixed-time program.
        """
        declared = MinimumDurations(self.stages, replace(self.timing, min_green_s=0))
        greens_s = Cycle(self.stages, declared, self.timing).extend_greens()
        return self.stages.program.kind == "static" and greens_s != self.stages.greens_s

    def build_program(
        self,
        greens_s: Sequence[float],
        offset_s: float = 0.0,
        max_greens_s: Sequence[float] | None = None,
        parameters: dict[str, str] | None = None,
    ) -> Stages:
        """Return a program that runs the stages in order, connected by `transitions`.

        The greens are fitted to the minimums and to `max_red_s`. If even the minimum greens exceed
        that limit, the cycle contains only the stages that are needed to serve every link.

        Args:
            greens_s: The green of each stage; its minimum if the program is actuated.
            offset_s: The time at which the first stage starts.
            max_greens_s: The maximum green of each stage, which makes the program actuated.
            parameters: The `param` elements of the program.
        """
        timing, cycle = self.timing, self.full_cycle
        if not cycle.satisfies_max_red(cycle.min_greens_s):
            cycle = self._build_cycle(self.max_red.covering_stages or [0])
        offset_s, *greens_s = (
            timing.to_seconds(round(seconds / timing.step_s)) for seconds in (offset_s, *greens_s)
        )
        greens_s = cycle.fit_greens(greens_s)
        if max_greens_s is not None:
            max_greens_s = cycle.fit_greens([*map(max, max_greens_s, greens_s, strict=True)])
            greens_s = [*map(min, greens_s, max_greens_s, strict=True)]
        stages = cycle.build_stages(greens_s, max_greens_s)
        program = replace(stages.program, offset_s=offset_s, parameters=parameters or {})
        return replace(stages, program=program)

    def complete_transition(self, running: Stages, status: ProgramStatus) -> tuple[int, Transition]:
        """Compute the remainder of the transition that a running program has started.

        Args:
            running: The program that runs the signal.
            status: Its current phase, elapsed time and state.

        Returns:
            The stage that the program shows or approaches, and the remaining transition to it.
        """
        *indices, stage_index = running.list_phases_to_stage(status.phase_index)
        stage = running.phase_indices.index(stage_index)
        target = running.states[stage]
        if status.state == target:
            return stage, ((0, target),)
        phases = [running.program.phases[index] for index in indices]
        durations_s = [phase.duration_s for phase in phases]
        if phases:
            durations_s[0] = max(durations_s[0] - status.elapsed_s, 0)
        if running is not self.stages:  # A generated program's transitions satisfy every rule.
            starts = accumulate(map(self.timing.ceil_steps, durations_s), initial=0)
            return stage, tuple(zip(starts, [*(p.state for p in phases), target], strict=True))
        # The state does not show which links have just turned red, so the program's delay is kept.
        min_pivot = self.timing.ceil_steps(sum(durations_s))
        if running.placeholder_replacements_s:
            min_pivot = min(min_pivot, max(map(max, self.transition_steps)))
        transition = self.intergreens.build_transition(status.state, target, min_pivot)
        remaining_steps = self.minimums.get_remaining_steps(status.phase_index, status.elapsed_s)
        return stage, self.minimums.extend_transition(status.state, transition, remaining_steps)

    def predict_green_starts(self, plan: Stages, stage: int) -> list[float]:
        """Return the maximum number of steps from the end of `stage` to each stage's start.

        The prediction assumes that the program `plan` runs. A start is infinite if `plan` never
        reaches the stage. All are infinite if `plan` does not satisfy `max_red_s`, since the limit
        does not apply to such a program.
        """
        program, indices = plan.program, plan.phase_indices
        is_fixed = program.kind == "static"
        max_s = [p.duration_s if is_fixed else p.max_s or p.duration_s for p in program.phases]
        starts: dict[int, float] = {}
        if Cycle(plan, self.minimums, self.timing).satisfies_max_red([max_s[i] for i in indices]):
            index, elapsed_s = indices[stage], 0.0
            for _ in program.phases:
                index = program.get_successors(index)[0]
                starts.setdefault(index, self.timing.ceil_steps(elapsed_s))
                elapsed_s += max_s[index]
        return [starts.get(index, math.inf) for index in indices]

    def _build_cycle(self, order: Sequence[int]) -> Cycle:
        template = build_template(self.stages, self.transitions, order, self.timing)
        return Cycle(template, self.minimums, self.timing)


def build_rules(
    network: Network, signal_ids: Sequence[str] | None, timing: Timing
) -> list[StageRules]:
    """Return the `StageRules` of each selected signal.

    The default `max_red_s` must work on any network, so it is raised for a signal whose own
    program is too long for it.

    Args:
        network: The network that contains the signals.
        signal_ids: The signals to select, or None for every controllable signal.
        timing: The timing parameters.

    Raises:
        InvalidInputError: A signal is unknown or uncontrollable, or cannot meet `timing.max_red_s`.
    """
    reasons = get_uncontrollable_reasons(network)
    controllable = tuple(name for name, reason in reasons.items() if reason is None)
    for name in signal_ids or ():
        if name not in reasons:
            raise InvalidInputError(
                f"signals: {describe_unknown_name('signal', name, controllable)}"
            )
        if reasons[name]:
            raise InvalidInputError(f"signals: {name!r} cannot be controlled, as {reasons[name]}")
    names = controllable if signal_ids is None else signal_ids
    rules = {name: StageRules(network, name, timing) for name in names}
    limits_s = {n: r.min_feasible_max_red_s for n, r in rules.items() if not r.max_red.is_feasible}
    defaults = replace(build_default_timing(timing.step_s), is_cyclic=timing.is_cyclic)
    for name, limit_s in limits_s.items():
        if timing.max_red_s != DEFAULT_MAX_RED_S or not (
            rules[name].minimums.has_long_minimums
            or not StageRules(network, name, defaults).max_red.is_feasible
        ):
            worst = max(limits_s, key=limits_s.__getitem__)
            raise InvalidInputError(
                f"max_red_s: must be at least {limits_s[worst]} or null, as signal {worst!r} "
                "requires that time to serve every link with this decision_s, min_green_s, yellow "
                "and all-red, and its own minDur"
            )
        rules[name] = StageRules(network, name, replace(timing, max_red_s=limit_s))
    return list(rules.values())
