"""The constraints on how long a link stays green or red: minimum durations and `max_red_s`."""

import math
from collections.abc import Sequence
from itertools import pairwise

from gyoji.signals.program import Timing, Transition, get_priority, has_yellow
from gyoji.signals.stages import Stages

type Deadlines = list[tuple[float, int]]
"""The red link groups, most urgent first: the step by which each must be green, and the group.

A group is a bit set of the stages that serve its links.
"""


class MinimumDurations:
    """The `minDur` and `linkMinDur:N` of `stages`, and `timing.min_green_s`, in steps.

    Consecutive phases with the same state add up their `minDur`.

    Attributes:
        stage_steps: By stage, the minimum duration of its state.
        phase_steps: By stage, the minimum duration of its first phase alone.
        link_steps: By link index, the minimum green across any number of phases.
        has_long_minimums: Whether the program requires a green longer than `min_green_s`.
    """

    def __init__(self, stages: Stages, timing: Timing) -> None:
        self._program, self._timing = stages.program, timing
        phases, min_green = stages.program.phases, timing.ceil_steps(timing.min_green_s)
        self.stage_steps = [max(min_green, self._sum_min_steps(i)) for i in stages.phase_indices]
        self.phase_steps = [
            max(min_green, timing.ceil_steps(phases[i].min_s)) for i in stages.phase_indices
        ]
        self.link_steps = {
            link_index: timing.ceil_steps(min_s)
            for link_index, min_s in stages.program.link_min_s.items()
            if link_index < len(stages.states[0])
        }
        self.has_long_minimums = max([*self.stage_steps, *self.link_steps.values()]) > min_green
        self._state_steps: dict[str, int] = {}
        repeats = stages.program.get_repeats(*range(len(phases)))
        for index, phase in enumerate(phases):
            if index not in repeats and (steps := self._get_binding_steps(index)):
                self._state_steps[phase.state] = min(steps, self.get_steps(phase.state) or steps)

    def get_steps(self, state: str) -> int:
        """Return the minimum number of steps of `state` within a transition, or 0 for none."""
        return self._state_steps.get(state, 0)

    def get_green_steps(self, from_state: str, transition: Transition, stage: int) -> int:
        """Return the minimum green of `stage` in steps, after `transition` from `from_state`.

        A link that stays green throughout has had its minimum in the stage in which it started.
        """
        states = [from_state, *(state for _, state in transition)]
        starting_links = (
            steps
            for link, steps in self.link_steps.items()
            if get_priority(states[-1][link]) and not all(get_priority(s[link]) for s in states)
        )
        return max([self.stage_steps[stage], *starting_links])

    def get_remaining_steps(self, phase_index: int, elapsed_s: float) -> int:
        """Return the number of steps until the current state has lasted its minimum duration.

        Args:
            phase_index: The index of the current phase.
            elapsed_s: The time since that phase started.
        """
        counted_s = min(elapsed_s, self._program.phases[phase_index].min_s)
        return max(self._get_binding_steps(phase_index) - self._timing.floor_steps(counted_s), 0)

    def extend_transition(
        self, from_state: str, transition: Transition, remaining_steps: int = 0
    ) -> Transition:
        """Return `transition` with each of its states extended to its minimum duration.

        Args:
            from_state: The state that is shown before the transition.
            transition: The transition to extend.
            remaining_steps: The number of steps for which `from_state` must still be shown.
        """
        if remaining_steps and transition[0][1] != from_state:
            transition = ((0, from_state), *transition)
        extended, step = [], 0
        for (start, state), (end, _) in pairwise(transition):
            extended.append((step, state))
            minimum = remaining_steps - step if state == from_state else self.get_steps(state)
            step += max(end - start, minimum)
        return (*extended, (step, transition[-1][1]))

    def _sum_min_steps(self, phase_index: int) -> int:
        indices = (phase_index, *self._program.get_repeats(phase_index))
        return self._timing.ceil_steps(sum(self._program.phases[i].min_s for i in indices))

    def _get_binding_steps(self, phase_index: int) -> int:
        """Return the minimum duration in steps of the state at `phase_index`.

        The result is 0 if `yellow_s` or `all_red_s` overrides that duration.
        """
        state = self._program.phases[phase_index].state
        if has_yellow(state):
            is_overridden = self._timing.yellow_s is not None
        else:
            is_overridden = self._timing.all_red_s is not None and set(state) <= set("rs")
        return 0 if is_overridden else self._sum_min_steps(phase_index)


class MaxRedConstraint:
    """The deadlines that keep every link's red within `timing.max_red_s`, in steps.

    Links that the same stages serve form a group, whose red counts from the start of the
    transition. A *recovery sequence* serves the red groups in the order of their deadlines, each
    for its minimum green. A request is allowed only if a recovery sequence directly after it would
    meet every deadline. The first stage of that sequence is therefore always allowed.

    Args:
        states: The state of each stage.
        transition_steps: The duration of each transition, by source stage and target stage.
        min_green_steps: The minimum green after each transition, indexed likewise.
        timing: Provides `max_red_s`, the decision interval and the stage order.

    Attributes:
        covering_stages: A small set of stages that together serve every link, in ascending order.
    """

    def __init__(
        self,
        states: Sequence[str],
        transition_steps: list[list[int]],
        min_green_steps: list[list[int]],
        timing: Timing,
    ) -> None:
        self._stage_count, self._timing = len(states), timing
        self._transition_steps = transition_steps
        # The time from the start of a transition to the first decision that can end its green.
        self._service_steps = [
            [timing.ceil_to_decision(sum(pair)) for pair in zip(*rows, strict=True)]
            for rows in zip(transition_steps, min_green_steps, strict=True)
        ]
        self._max_service_steps = max(map(max, self._service_steps))
        self._groups = _find_link_groups(states)
        self._groups_by_stage = [
            [group for group in self._groups if group >> stage & 1] for stage in range(len(states))
        ]
        self._stage_by_group = _cover_groups(self._groups, len(states))
        self.covering_stages = sorted(set(self._stage_by_group.values()))
        self._sequence_length = len(states if timing.is_cyclic else self.covering_stages)
        self._limit = math.inf if timing.max_red_s is None else timing.floor_steps(timing.max_red_s)

    @property
    def min_feasible_steps(self) -> int:
        """The smallest red time limit, in steps, that can be met for any sequence of requests."""
        if self._timing.is_cyclic:
            stages, groups = range(self._stage_count), self._groups
            reds = (-self.get_force_off_step(stage, [(0, g)]) for stage in stages for g in groups)
            return int(max(reds, default=0))
        stages_in_use = self.covering_stages
        service = {to: max(row[to] for row in self._service_steps) for to in stages_in_use}
        transition = {to: max(row[to] for row in self._transition_steps) for to in stages_in_use}
        total = sum(service.values())
        return max((total - service[to] + transition[to] for to in stages_in_use), default=0)

    @property
    def is_feasible(self) -> bool:
        """Whether `max_red_s` can be met for any sequence of requests."""
        return self.min_feasible_steps <= self._limit

    def get_initial_deadlines(self, stage: int) -> Deadlines:
        """Return the deadlines of a signal that shows `stage` at step 0."""
        return [(self._limit, group) for group in self._groups if not group >> stage & 1]

    def update_deadlines(self, deadlines: Deadlines, old: int, new: int, step: int) -> Deadlines:
        """Return `deadlines` after a transition from the stage `old` to `new` starts at `step`."""
        new_bit, deadline = 1 << new, step + self._limit
        return [entry for entry in deadlines if not entry[1] & new_bit] + [
            (deadline, group) for group in self._groups_by_stage[old] if not group & new_bit
        ]

    def get_unconstrained_until(self, deadlines: Deadlines) -> float:
        """Return a step up to which `deadlines` exclude no request.

        This conservative bound avoids calls of the slower `get_last_request_steps`.
        """
        service = self._max_service_steps
        max_margin = (self._sequence_length + 1) * service
        if self._limit < max_margin:
            return -math.inf
        bound, margin = math.inf, max_margin if self._timing.is_cyclic else 2 * service
        for deadline, _ in deadlines:
            if deadline - margin < bound:
                bound = deadline - margin
            if margin < max_margin:
                margin += service
        return bound

    def get_last_request_steps(self, stage: int, deadlines: Deadlines, step: int) -> list[float]:
        """Return, for each stage, the last step at which a request for it meets `deadlines`.

        `stage` is the active stage, and `step` the current step.
        """

        def get_last_step(new: int) -> float:
            if new == stage:
                return self.get_force_off_step(stage, deadlines) - self._timing.decision_steps
            updated = self.update_deadlines(deadlines, stage, new, step)
            return min(
                deadlines[0][0] - self._transition_steps[stage][new],
                self.get_force_off_step(new, updated) - self._service_steps[stage][new],
            )

        return list(map(get_last_step, range(self._stage_count)))

    def get_most_urgent_stage(self, stage: int, deadlines: Deadlines) -> int:
        """Return the first stage of the recovery sequence after `stage` for `deadlines`."""
        return self._get_next_stage(stage, deadlines[0][1]) if deadlines else stage

    def get_force_off_step(self, stage: int, deadlines: Deadlines) -> float:
        """Return the last step at which `stage` can end so that all `deadlines` are met."""
        force_off_step, visited_stages, elapsed = math.inf, 0, 0
        for deadline, group in deadlines:
            while not group & visited_stages:
                next_stage = self._get_next_stage(stage, group)
                start = deadline - elapsed - self._transition_steps[stage][next_stage]
                if start < force_off_step and group >> next_stage & 1:
                    force_off_step = start
                elapsed += self._service_steps[stage][next_stage]
                stage, visited_stages = next_stage, visited_stages | 1 << next_stage
        return force_off_step

    def _get_next_stage(self, stage: int, group: int) -> int:
        if self._timing.is_cyclic:
            return (stage + 1) % self._stage_count
        return self._stage_by_group[group]


def _find_link_groups(states: Sequence[str]) -> list[int]:
    """Return the sets of stages that serve some link, without supersets of other such sets."""
    groups = set()
    for column in zip(*states, strict=True):
        green = sum(1 << stage for stage, state in enumerate(column) if get_priority(state))
        groups.add(green or sum(1 << stage for stage, state in enumerate(column) if state == "s"))
    groups -= {0, (1 << len(states)) - 1}
    return sorted(g for g in groups if not any(other & g == other for other in groups - {g}))


def _cover_groups(groups: list[int], stage_count: int) -> dict[int, int]:
    """Assign a serving stage to each of `groups` by greedy set cover."""
    stage_by_group: dict[int, int] = {}
    while uncovered := [group for group in groups if group not in stage_by_group]:
        counts = [sum(group >> stage & 1 for group in uncovered) for stage in range(stage_count)]
        best_stage = counts.index(max(counts))
        stage_by_group |= {group: best_stage for group in uncovered if group >> best_stage & 1}
    return stage_by_group
