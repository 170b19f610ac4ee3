"""Programs that run stages in a fixed order, with greens that satisfy the constraints."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, groupby, pairwise

from gyoji.signals.constraints import MinimumDurations
from gyoji.signals.program import Phase, Program, Timing, Transition, get_priority
from gyoji.signals.stages import Stages


class Cycle:
    """A program whose stages have variable durations, and whose other phases are fixed.

    Every `greens_s` argument holds one duration for each stage.

    Args:
        template: The program and its stages.
        minimums: The minimum durations that the greens must satisfy.
        timing: Provides the step length and `max_red_s`.
    """

    def __init__(self, template: Stages, minimums: MinimumDurations, timing: Timing) -> None:
        self.template, self._minimums, self._timing = template, minimums, timing
        program = template.program
        self._order = program.get_phase_order()
        self._states = [phase.state for phase in program.phases]
        self._durations_s = [max(phase.duration_s, phase.min_s) for phase in program.phases]
        repeats = program.get_repeats(*self._order)
        for index in set(self._order) - set(repeats) - set(template.phase_indices):
            self._extend_phase(self._durations_s, index, minimums.get_steps(self._states[index]))

    @cached_property
    def min_greens_s(self) -> list[float]:
        """The minimum green of each stage. Any longer greens also satisfy every minimum."""
        return self.extend_greens([0.0] * len(self.template.states))

    def extend_greens(self, greens_s: Sequence[float] | None = None) -> list[float]:
        """Return `greens_s`, extended to `min_green_s` and every `minDur` and `linkMinDur`.

        `greens_s` defaults to the durations in `template`.
        """
        minimums, indices = self._minimums, self.template.phase_indices
        phases = self.template.program.phases
        durations_s = self._get_durations_s(greens_s or self.template.greens_s)
        for stage, index in enumerate(indices):
            phase_min_s = self._timing.to_seconds(minimums.phase_steps[stage])
            durations_s[index] = max(durations_s[index], phase_min_s)
            self._extend_phase(durations_s, index, minimums.stage_steps[stage])
        for link, min_steps in minimums.link_steps.items():
            for run in self._find_runs([bool(get_priority(s[link])) for s in self._states]):
                # The longest stage is extended, so that a leading turn can stay short.
                index = max(run, key=lambda i: (i in indices, phases[i].duration_s))
                if index in indices:
                    self._extend_phase(durations_s, index, min_steps, run)
        return [durations_s[index] for index in indices]

    def satisfies_max_red(self, greens_s: Sequence[float]) -> bool:
        """Return whether no link is red for longer than `max_red_s` with `greens_s`."""
        timing, durations_s = self._timing, self._get_durations_s(greens_s)
        if timing.max_red_s is None:
            return True
        longest_s = max((sum(durations_s[i] for i in run) for run in self._red_runs), default=0)
        return timing.ceil_steps(longest_s) <= timing.floor_steps(timing.max_red_s)

    def fit_greens(self, greens_s: Sequence[float], max_total_s: float = math.inf) -> list[float]:
        """Return `greens_s` if they satisfy the constraints, or else the nearest greens that do.

        Greens shrink in proportion to their time above the minimum, until they satisfy
        `max_red_s` and sum to at most `max_total_s`. They never fall below the minimum.
        """

        def is_valid(candidate_s: Sequence[float]) -> bool:
            is_within_total = round(sum(candidate_s) - max_total_s, 3) <= 0
            return is_within_total and self.satisfies_max_red(candidate_s)

        extended_s = self.extend_greens(greens_s)
        return extended_s if is_valid(extended_s) else self._shrink_greens(extended_s, is_valid)

    def build_stages(
        self, greens_s: Sequence[float], max_greens_s: Sequence[float] | None = None
    ) -> Stages:
        """Return a copy of `template` whose stages have the durations `greens_s`.

        The program is fixed-time, unless `max_greens_s` gives each stage's maximum green, which
        makes it actuated.
        """
        program, durations_s = self.template.program, self._get_durations_s(greens_s)
        max_s = dict(zip(self.template.phase_indices, max_greens_s or (), strict=False))
        phases = tuple(
            Phase(phase.state, round(durations_s[index], 3), max_s.get(index), phase.next_indices)
            for index, phase in enumerate(program.phases)
        )
        kind = "actuated" if max_s else "static"
        return replace(self.template, program=Program(program.id, phases, kind, program.offset_s))

    @cached_property
    def _red_runs(self) -> set[tuple[int, ...]]:
        """The runs of consecutive phase indices in which some link is red.

        For a link that never has green, the link state `s` (stop, then go) does not count as red.
        """
        runs: set[tuple[int, ...]] = set()
        for column in set(zip(*self._states, strict=False)):
            has_green = any(map(get_priority, column))
            is_red = [not get_priority(state) if has_green else state != "s" for state in column]
            runs.update(self._find_runs(is_red))
        return runs

    def _find_runs(self, matches: Sequence[bool]) -> Iterator[tuple[int, ...]]:
        """Yield the runs of consecutive phases for which `matches` is true, unless all match."""
        order = self._order
        start = next((position for position, index in enumerate(order) if not matches[index]), None)
        if start is not None:
            groups = groupby(order[start:] + order[:start], matches.__getitem__)
            yield from (tuple(run) for is_match, run in groups if is_match)

    def _get_durations_s(self, greens_s: Sequence[float]) -> list[float]:
        by_index = dict(zip(self.template.phase_indices, greens_s, strict=True))
        return [by_index.get(index, fixed_s) for index, fixed_s in enumerate(self._durations_s)]

    def _extend_phase(
        self, durations_s: list[float], index: int, min_steps: int, run: Sequence[int] = ()
    ) -> None:
        """Extend `durations_s[index]` until the phases of `run` last `min_steps` together.

        `run` defaults to the phase at `index` and its repeats.
        """
        run = run or (index, *self.template.program.get_repeats(index))
        missing = min_steps - self._timing.floor_steps(sum(durations_s[i] for i in run))
        durations_s[index] = round(durations_s[index] + max(missing, 0) * self._timing.step_s, 3)

    def _shrink_greens(
        self, greens_s: Sequence[float], is_valid: Callable[[Sequence[float]], bool]
    ) -> list[float]:
        """Return the longest proportional reduction of `greens_s` for which `is_valid` holds."""
        timing, min_greens_s = self._timing, self.min_greens_s
        pairs = zip(greens_s, min_greens_s, strict=True)
        ends = [0, *accumulate(max(timing.floor_steps(green - low), 0) for green, low in pairs)]

        def distribute_steps(total: int) -> list[float]:
            scaled = pairwise(end * total // max(ends[-1], 1) for end in ends)
            return [
                round(min_s + (end - start) * timing.step_s, 3)
                for min_s, (start, end) in zip(min_greens_s, scaled, strict=True)
            ]

        totals = range(1, ends[-1] + 1)
        return distribute_steps(
            bisect_left(totals, True, key=lambda total: not is_valid(distribute_steps(total)))
        )


def build_template(
    stages: Stages, transitions: list[list[Transition]], order: Sequence[int], timing: Timing
) -> Stages:
    """Return a program that repeats the stages in `order`.

    The remaining stages are appended and lead into the cycle, so it can start from any stage.

    Args:
        stages: Provides the state and the green of each stage.
        transitions: The transitions by source stage and target stage.
        order: The stages of the cycle, in ascending order.
        timing: Provides the step length.
    """
    stage_count = len(stages.states)
    sources = [*order, *(stage for stage in range(stage_count) if stage not in order)]
    targets = [next((stage for stage in order if stage > source), order[0]) for source in sources]
    blocks = []
    for source, target in zip(sources, targets, strict=True):
        intergreen = (
            Phase(state, timing.to_seconds(end - start))
            for (start, state), (end, _) in pairwise(transitions[source][target])
        )
        blocks.append([Phase(stages.states[source], stages.greens_s[source]), *intergreen])
    starts = dict(zip(sources, accumulate(map(len, blocks), initial=0), strict=False))
    if len(order) < stage_count:
        for block, target in zip(blocks, targets, strict=True):
            block[-1] = replace(block[-1], next_indices=(starts[target],))
    program = Program("gyoji", tuple(phase for block in blocks for phase in block))
    indices = tuple(starts[stage] for stage in range(stage_count))
    return Stages(program, indices, stages.states, stages.pedestrian_links)
