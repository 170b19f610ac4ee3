"""The arithmetic of fixed-time plans: Webster's method, plans as arrays, and fitting a plan."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gyoji.core.arrays import Array
from gyoji.signals.cycles import Cycle
from gyoji.signals.network import Network
from gyoji.signals.program import Phase, Program
from gyoji.signals.rules import StageRules
from gyoji.signals.stages import Stages

type TurningFlows = Mapping[tuple[str, str], float]
"""Vehicles per hour, by incoming edge and outgoing edge."""

CYCLE, OFFSET, SPLITS = 0, 1, slice(2, None)
"""The columns of a plan. Offsets are in seconds, so a cycle change preserves a green wave."""

_SATURATION_FLOW_VPH = 1600.0
_START_UP_LOST_S = 2.0
_MAX_WEBSTER_CYCLE_S = 120.0


class PlanTemplate:
    """One signal's fixed-time program, of which a plan changes only the greens and the offset.

    Args:
        rules: The rules of the signal.
        phase_index: The phase that its own program shows at step 0.
        next_switch_s: The time at which that phase ends.

    Attributes:
        stages: The signal's own program, with its times adjusted to satisfy the rules.
        min_greens_s: The minimum greens, with shape (stage_count,): `min_green_s`, or more for a
            `minDur` or a `linkMinDur`.
        is_fixed_time: Whether the own program is a plain fixed cycle, or must be replaced by one.
        intergreen_s: The total time between greens in one cycle.
        min_cycle_s: The cycle length with every green at its minimum.
    """

    def __init__(self, rules: StageRules, phase_index: int, next_switch_s: float) -> None:
        own, timing, phases = rules.stages, rules.timing, rules.stages.program.phases
        self.signal_id, self.timing = rules.signal_id, timing
        count = len(phases)
        is_in_order = all(own.program.get_successors(i) == ((i + 1) % count,) for i in range(count))
        keeps_phases = (
            is_in_order
            and own.states == tuple(phases[index].state for index in own.phase_indices)
            and (timing.yellow_s, timing.all_red_s) == (None, None)
            and not own.placeholder_replacements_s
        )
        cycle = Cycle(own, rules.minimums, timing) if keeps_phases else rules.full_cycle
        greens_s = cycle.extend_greens()
        stages = cycle.build_stages(greens_s)
        offset_s = next_switch_s - sum(phase.duration_s for phase in phases[: phase_index + 1])
        # SUMO rejects a second program with the same id.
        program = _retime_program(stages, greens_s, offset_s, f"{own.program.id}-retimed")
        self.stages = replace(stages, program=program)
        self.min_greens_s: Array = np.array(cycle.min_greens_s)
        is_plain_cycle = is_in_order and own.program.kind == "static"
        self.is_fixed_time = is_plain_cycle or rules.program_violates_minimums
        self.intergreen_s = program.cycle_s - float(np.sum(self.stages.greens_s))
        self.min_cycle_s = self.intergreen_s + float(self.min_greens_s.sum())

    def build_program(self, cycle_s: float, offset_s: float, splits: Array) -> Program:
        """Return the fixed-time program for one row of a plan.

        Times are rounded to whole seconds where the step length allows it.

        Args:
            cycle_s: The cycle length.
            offset_s: The start of the cycle, relative to step 0.
            splits: Each stage's fraction of the time above `min_cycle_s`, with shape
                (max_stage_count,). Entries beyond this signal's stages are ignored.
        """
        unit_s = self.timing.ceil_steps(1.0) * self.timing.step_s
        spare_s = max(round(cycle_s / unit_s) * unit_s - self.min_cycle_s, 0)
        ends_s = np.round(np.cumsum(splits[: len(self.stages.states)]) * spare_s / unit_s) * unit_s
        extra_s = np.diff(ends_s, prepend=0)
        extra_s[extra_s.argmax()] += spare_s - ends_s[-1]
        start_s = self.timing.begin_s + round(offset_s / unit_s) * unit_s
        greens_s = (self.min_greens_s + extra_s).tolist()
        return _retime_program(self.stages, greens_s, start_s, self.stages.program.id)


class PlanSpace:
    """The feasible plans for the signals of `templates`, with cycles of at most `max_cycle_s`.

    A plan is an array with shape (signal_count, 2 + max_stage_count). Its columns are `CYCLE` and
    `OFFSET`, both in seconds, and the fractions `SPLITS`.

    Attributes:
        allows_common_cycle: Whether some cycle length is feasible for every signal.
    """

    def __init__(self, templates: Sequence[PlanTemplate], max_cycle_s: float) -> None:
        self.templates = templates
        self.stage_counts = np.array([len(template.stages.states) for template in templates])
        self._stage_mask = np.arange(self.stage_counts.max()) < self.stage_counts[:, None]
        self.min_cycles_s = np.ceil([template.min_cycle_s for template in templates])
        # No link is red for longer than the cycle minus one green.
        limits_s = [(t.timing.max_red_s or math.inf) + t.min_greens_s.min() for t in templates]
        self.max_cycles_s = np.maximum(np.minimum(limits_s, max_cycle_s) // 1, self.min_cycles_s)
        self.allows_common_cycle = bool(self.min_cycles_s.max() <= self.max_cycles_s.min())

    def encode_plan(self, greens_s: Sequence[Array] | None = None) -> Array:
        """Return a feasible plan with the given greens and each signal's own offset.

        Args:
            greens_s: For each signal, an array with shape (stage_count,). The default is the greens
                of the signal's own program.

        Returns:
            A plan with shape (signal_count, 2 + max_stage_count).
        """
        greens_s = greens_s or [np.array(template.stages.greens_s) for template in self.templates]
        plan = np.zeros((len(self.templates), SPLITS.start + self._stage_mask.shape[1]))
        for row, template, greens in zip(plan, self.templates, greens_s, strict=True):
            own, spare_s = template.stages.program, np.maximum(greens - template.min_greens_s, 0)
            half_s = own.cycle_s / 2
            row[CYCLE] = template.min_cycle_s + spare_s.sum()
            row[OFFSET] = (own.offset_s - template.timing.begin_s + half_s) % own.cycle_s - half_s
            row[SPLITS][: len(greens)] = spare_s
        return self.project_plan(plan, is_common=False)

    def project_plan(self, plan: Array, *, is_common: bool) -> Array:
        """Return a copy of `plan` with its cycle lengths clipped and its splits normalized.

        Args:
            plan: An array with shape (signal_count, 2 + max_stage_count).
            is_common: Whether all signals must share one cycle length, the clipped median.

        Returns:
            A feasible plan with the same shape.
        """
        plan = plan.copy()
        if is_common:
            limits_s = self.min_cycles_s.max(), self.max_cycles_s.min()
            plan[:, CYCLE] = np.clip(np.median(plan[:, CYCLE]), *limits_s)
        else:
            plan[:, CYCLE] = plan[:, CYCLE].clip(self.min_cycles_s, self.max_cycles_s)
        splits = np.maximum(plan[:, SPLITS], 1e-9) * self._stage_mask
        plan[:, SPLITS] = splits / splits.sum(axis=1, keepdims=True)
        return plan

    def build_programs(self, plan: Array) -> dict[str, Program]:
        """Return the programs of a feasible `plan`, by signal id.

        `plan` has shape (signal_count, 2 + max_stage_count).
        """
        return {
            t.signal_id: t.build_program(float(row[CYCLE]), float(row[OFFSET]), row[SPLITS])
            for t, row in zip(self.templates, plan, strict=True)
        }


def fit_program(rules: StageRules, program: Program | None) -> Stages | None:
    """Return the stored fixed-time `program` with greens that satisfy `rules`.

    The cycle length is kept unless the minimum greens exceed it. If `program` is None, the signal's
    own program is used. The result is None if `program` lacks one of the signal's stages.
    """
    own = rules.stages
    if program is None:
        return rules.build_program(own.greens_s) if rules.program_violates_minimums else own
    phases = enumerate(program.phases)  # One iterator, so that stages are matched in order.
    indices = [next((i for i, p in phases if p.state == state), -1) for state in own.states]
    if -1 in indices:
        return None
    plan = replace(own, program=program, phase_indices=tuple(indices))
    placeholders_s = {own.program.phases[i].duration_s for i in own.placeholder_replacements_s}
    intergreens = (phase for index, phase in enumerate(program.phases) if index not in indices)
    if any(phase.duration_s in placeholders_s for phase in intergreens):
        return rules.build_program(plan.greens_s, program.offset_s)
    cycle = Cycle(plan, rules.minimums, rules.timing)
    own_greens_s = cycle.extend_greens(own.greens_s)
    if cycle.extend_greens() == own_greens_s:
        return cycle.build_stages(
            own_greens_s
        )  # The network's own times are exempt from max_red_s.
    return cycle.build_stages(cycle.fit_greens(plan.greens_s, sum(plan.greens_s)))


def compute_webster_greens(rules: StageRules, network: Network, flows: TurningFlows) -> list[float]:
    """Return the green of each stage by Webster's method, in seconds.

    Args:
        rules: The rules of the signal.
        network: The network that contains the signal.
        flows: The turning flows in vehicles per hour.
    """
    stage_count = len(rules.stages.states)
    # The share of time that each stage needs. Loads that the fewest stages serve come first.
    ratios = np.zeros(stage_count)
    loads = _generate_lane_loads(rules, network, flows)
    for ratio, service in sorted(loads, key=lambda load: (np.count_nonzero(load[1]), -load[0])):
        if service.any():
            stage = np.argmax(service + 1e-3 * ratios)
            ratios[stage] += max(ratio - service @ ratios, 0) / service[stage]
    lost_s = rules.intergreen_s + stage_count * _START_UP_LOST_S
    min_greens_s = np.array(rules.full_cycle.min_greens_s)
    cycle_s = (1.5 * lost_s + 5) / max(1 - ratios.sum(), 0.01)
    max_cycle_s = min(_MAX_WEBSTER_CYCLE_S, rules.timing.max_red_s or math.inf)
    splits = ratios / ratios.sum() if ratios.any() else np.full(stage_count, 1 / stage_count)
    # A stage that is raised to its minimum green lengthens the cycle, but only to `max_cycle_s`.
    greens_s = splits * (min(cycle_s, max_cycle_s) - lost_s) + _START_UP_LOST_S
    extra_s = np.maximum(greens_s - min_greens_s, 0)
    spare_s = max(max_cycle_s - rules.intergreen_s - min_greens_s.sum(), 0)
    if extra_s.sum() > spare_s:
        extra_s *= spare_s / extra_s.sum()
    return [float(green_s) for green_s in min_greens_s + extra_s]


def _generate_lane_loads(
    rules: StageRules, network: Network, flows: TurningFlows
) -> Iterator[tuple[float, Array]]:
    """Yield the flow ratios that `flows` put on the lanes of the signal of `rules` in `network`.

    Each ratio is paired with its service level in each stage, an array with shape (stage_count,).
    """
    lanes_by_turn = defaultdict(set)
    for link in network.signal_links[rules.signal_id]:
        lanes_by_turn[network.get_edges(link)].add(link.from_lane)
    loads_by_lane = defaultdict(list)
    for movement in rules.movements:
        for turn, lane in dict.fromkeys(
            (network.get_edges(k), k.from_lane) for k in movement.links
        ):
            if ratio := flows.get(turn, 0) / len(lanes_by_turn[turn]) / _SATURATION_FLOW_VPH:
                loads_by_lane[lane].append((ratio, np.array(movement.service)))
    for loads in loads_by_lane.values():
        yield from loads
        # A shared lane discharges only while all its movements do, at the rate of their mix.
        total = sum(ratio for ratio, _ in loads)
        with np.errstate(divide="ignore"):
            yield total, total / np.sum([ratio / service for ratio, service in loads], axis=0)


def _retime_program(
    stages: Stages, greens_s: Sequence[float], offset_s: float, program_id: str
) -> Program:
    durations_s = dict(zip(stages.phase_indices, greens_s, strict=True))
    phases = tuple(
        Phase(phase.state, round(durations_s.get(index, phase.duration_s), 3))
        for index, phase in enumerate(stages.program.phases)
    )
    program = Program(program_id, phases)
    return replace(program, offset_s=round(offset_s % program.cycle_s, 3))
