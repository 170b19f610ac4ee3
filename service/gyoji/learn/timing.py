"""`timing-plan`: a search for fixed signal times.

The search scans a few initial plans, and then runs an evolution strategy at all signals at once.
An episode attributes its delay to the signals. Each signal therefore ranks the candidates mostly by
the delay near it, and a large network needs hardly more episodes than a small one.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gyoji.core.arrays import Array
from gyoji.core.card import Card
from gyoji.core.episode import TRAINING_SEEDS, RolloutCallback
from gyoji.core.errors import InvalidInputError
from gyoji.core.step import Step
from gyoji.core.task import Task
from gyoji.evaluation.reports import to_csv
from gyoji.learn.context import TrainingContext, TrainingCounters
from gyoji.learn.hyper import TimingHyper
from gyoji.learn.learner import Learner, Snapshot, Tensors, serialize_tensors
from gyoji.policies.baselines import Uncontrolled
from gyoji.policies.model import WEIGHTS_FILE
from gyoji.policies.timing_plan import (
    KIND_UNCHANGED,
    NO_IMPROVEMENT,
    PLAN_FILE,
    SHEET_FILE,
    SOURCE_NETWORK,
    SOURCE_SEARCH,
    TimingPlan,
    serialize_programs,
)
from gyoji.signals.plans import CYCLE, OFFSET, SPLITS, PlanSpace, PlanTemplate
from gyoji.signals.program import Program, get_priority
from gyoji.sumo.task import SumoTask
from gyoji.traffic.signal_agents import get_signal_agents

_STRUCTURE_NAMES = ["phase_movements", "movement_lanes", "movement_kind", "movement_downstream"]
_SCANNED_CYCLE_COUNT = 4
_EXPECTED_OFFSET_GAIN = 0.1
"""The share of the cost that a common cycle is expected to save once its offsets are tuned."""
_NEIGHBOUR_WEIGHT, _DISTANT_WEIGHT = 0.6, 0.1
_CYCLE_STD, _OFFSET_STD, _SPLIT_STD = 0.15, 0.15, 0.2
_FINAL_STD_SCALE = 0.3
"""The standard deviations decay to this share of their initial values."""
_OWN_PROGRAMS_COMMENT = f"<!-- {NO_IMPROVEMENT}. This file repeats those that are fixed-time. -->"
_SHEET_COLUMNS = (
    *("signal", "cycle_s", "offset_s", "phase", "kind"),
    *("start_s", "duration_s", "state", "green_for", "source"),
)
_WALKING_AREA = re.compile(r":.*_w\d+")


class _SignalRecord(NamedTuple):
    """One signal's plan template, served edges and mean green times in one episode.

    `mean_greens_s` has shape (stage_count,).
    """

    template: PlanTemplate
    link_edges: list[list[str]]
    """The approach edges or the crossing that each link serves, by link index."""
    mean_greens_s: Array


class _SignalRecorder(RolloutCallback):
    """Records each signal's plan template and its mean green times under the episode's policy."""

    def __init__(self) -> None:
        self._signals: list[tuple[PlanTemplate, list[list[str]]]] = []
        self._stages: list[Array] = []

    def on_step(self, task: Task, step: Step) -> None:
        """Record the stages of `step`, and at step 0 read the signals of `task`."""
        if step.step == 0:
            assert isinstance(task, SumoTask)
            lights = task.sumo.trafficlight
            for controller in get_signal_agents(task).controllers:
                name, rules = controller.signal_id, controller.rules
                template = PlanTemplate(rules, lights.getPhase(name), lights.getNextSwitch(name))
                links = lights.getControlledLinks(name)
                edges = [[_get_served_edge(*link[:2]) for link in row] for row in links]
                self._signals.append((template, edges))
        self._stages.append(step.applied_action.copy())

    def get_result(self, task: Task) -> list[_SignalRecord]:
        """Return one record for each signal of `task`."""
        records = []
        for (template, edges), stages in zip(
            self._signals, np.transpose(self._stages), strict=True
        ):
            count, decision_s = len(template.stages.states), template.timing.decision_s
            cycle_count = max((np.diff(stages) % count).sum() / count, 1)
            splits_s = np.bincount(stages, minlength=count) * decision_s / cycle_count
            records.append(_SignalRecord(template, edges, splits_s - template.intergreen_s / count))
        return records


class _ReturnRecorder(RolloutCallback):
    """Sums each agent's rewards."""

    def __init__(self) -> None:
        self._returns: Array = np.zeros(())

    def on_step(self, task: Task, step: Step) -> None:
        """Add the rewards of `step` to each agent's sum. `task` is unused."""
        self._returns = self._returns + step.reward

    def get_result(self, task: Task) -> Array:
        """Return each agent's total reward in the episode of `task`, with shape (agent_count,)."""
        return self._returns


class TimingSearch(Learner[TimingHyper]):
    """The `timing-plan` learner: an evolution strategy over one fixed-time plan.

    A plan has shape (signal_count, column_count), with the columns that `PlanSpace` defines.
    """

    KEEPS_EARLIER_ON_TIE = True  # A plan that only equals the network's own is no improvement.

    def __init__(self, context: TrainingContext, hyper: TimingHyper) -> None:
        super().__init__(context, hyper)
        count, neighbours = len(context.layout.agents), context.layout.structure["neighbours"]
        self._plan: Array = np.zeros(
            (count, SPLITS.start + context.layout.action_space.choice_count)
        )
        self._is_common = False
        # The weight of each signal's delay (row) in each signal's ranking (column).
        self._cost_weights = np.full((count, count), _DISTANT_WEIGHT)
        signals, columns = np.nonzero(neighbours >= 0)
        self._cost_weights[neighbours[signals, columns], signals] = _NEIGHBOUR_WEIGHT
        np.fill_diagonal(self._cost_weights, 1)

    @cached_property
    def card(self) -> Card:
        """The plan's card. A plan uses no observation, and is valid only for its own network."""
        context = self.context
        return Card(
            **context.card.model_dump(include={"name", "kind", "scenario", "family"}),
            description=f"Fixed signal times for {context.scenario.id}.",
            structure=_STRUCTURE_NAMES,
            structure_digest=context.layout.compute_digest(_STRUCTURE_NAMES),
            env_only=True,
        )

    def incumbents(self) -> list[Snapshot]:
        """Return a snapshot of the network's own programs, which the search must improve on."""
        programs = {t.signal_id: t.stages.program for t in self._space.templates if t.is_fixed_time}
        weights = {"plan": self._space.encode_plan(), "common": np.array(False)}
        files = self._build_files(programs, weights, SOURCE_NETWORK)
        commented = files[PLAN_FILE].replace(b"\n", f"\n{_OWN_PROGRAMS_COMMENT}\n".encode(), 1)
        return [files | {PLAN_FILE: commented}]

    def train_round(self, progress: float) -> None:
        """Select an initial plan in the first round, and run one generation in each later round.

        `progress` is the spent fraction of the budget, with which the perturbations shrink.
        """
        if self._plan.any():
            self._run_generation(_FINAL_STD_SCALE**progress)
        else:
            self._select_initial_plan()

    def export_model(self) -> bytes:
        """Return the current plan as a SUMO additional file."""
        return serialize_programs(self._space.build_programs(self._plan))

    def snapshot(self) -> Snapshot:
        """Return the plan file, the timing sheet and the weights of the current plan."""
        programs = self._space.build_programs(self._plan)
        return self._build_files(programs, self.get_weights(), SOURCE_SEARCH)

    def get_weights(self) -> Tensors:
        """Return the current plan, and whether it has a common cycle.

        `plan` has shape (signal_count, column_count), and `common` is a boolean scalar.
        """
        return {"plan": self._plan, "common": np.array(self._is_common)}

    def load_weights(self, weights: Tensors) -> None:
        """Restore the plan from `weights`, a result of `get_weights`.

        Unless `hyper.cycles` is `best`, it overrides the stored choice of a common cycle.
        """
        self._plan, cycles = weights["plan"], self.hyper.cycles
        self._is_common = bool(weights["common"]) if cycles == "best" else cycles == "common"

    @cached_property
    def _baseline_records(self) -> list[list[_SignalRecord]]:
        """The records of one episode under each baseline that runs programs, such as Webster's."""
        context = self.context
        (spec,) = context.assign_variants(TRAINING_SEEDS[:1])
        policies = [p for p in context.scenario.baselines if p.card.env_only] or [Uncontrolled()]
        rollouts = [context.build_rollout(spec, policy, _SignalRecorder()) for policy in policies]
        # A resumed search repeats these episodes, which must not count against its budget.
        counters = TrainingCounters() if context.counters.trials else None
        return [result.callback_result for result in context.run_rollouts(rollouts, counters)]

    @cached_property
    def _space(self) -> PlanSpace:
        space = PlanSpace([r.template for r in self._baseline_records[0]], self.hyper.max_cycle_s)
        if self.hyper.cycles == "common" and not space.allows_common_cycle:
            raise InvalidInputError(
                f"hyper: cycles: a common cycle requires at least {space.min_cycles_s.max():g} s, "
                "which max_cycle_s or max_red_s does not allow"
            )
        return space

    def _select_initial_plan(self) -> None:
        """Select the initial plan by evaluating known green splits at several cycle lengths.

        The splits are those of the network's own programs and of the baselines. The finalists
        include plans that combine the best candidate for each signal.
        """
        space = self._space
        own_plan = space.encode_plan()
        greens_s = ([r.mean_greens_s for r in records] for records in self._baseline_records)
        cycle_range_s = 1.2 * space.min_cycles_s.max(), space.max_cycles_s.max()
        cycles_s = np.geomspace(*cycle_range_s, _SCANNED_CYCLE_COUNT)
        plans = np.array([[own_plan, *map(space.encode_plan, greens_s)]] * (1 + len(cycles_s)))
        plans[0, ..., CYCLE] = own_plan[:, CYCLE]  # Existing offsets suit only existing cycles.
        plans[1:, ..., CYCLE] = cycles_s[:, None, None]
        candidates = plans.reshape(-1, *self._plan.shape)
        costs = self._evaluate_plans([space.project_plan(p, is_common=False) for p in candidates])
        costs_by_cycle = costs.reshape(plans.shape[:3])
        best_cycle = costs_by_cycle.min(axis=1).sum(axis=1).argmin()
        # A combined plan can gridlock where its sources did not, so the best source is a finalist.
        best_whole, finalists = candidates[costs.sum(axis=1).argmin()], []
        if space.allows_common_cycle and self.hyper.cycles != "separate":
            combined = _combine_best_rows(plans[best_cycle], costs_by_cycle[best_cycle])
            finalists += [(combined, True), (best_whole, True)]
        if self.hyper.cycles != "common":
            finalists += [(_combine_best_rows(candidates, costs), False), (best_whole, False)]
        feasible = [space.project_plan(plan, is_common=is_common) for plan, is_common in finalists]
        discounts = [1 - _EXPECTED_OFFSET_GAIN * is_common for _, is_common in finalists]
        best = int((self._evaluate_plans(feasible).sum(axis=1) * discounts).argmin())
        self._plan, self._is_common = feasible[best], finalists[best][1]

    def _run_generation(self, std_scale: float) -> None:
        """Evaluate antithetic perturbations of the plan, and add their rank-weighted sum to it.

        `std_scale` multiplies the standard deviations of the perturbations.
        """
        space, plan, is_common = self._space, self._plan, self._is_common
        noise = std_scale * self.context.create_rng().standard_normal(
            (self.hyper.pairs, *plan.shape)
        )
        if is_common:
            noise[..., CYCLE] = noise[:, :1, CYCLE]
        noise[..., CYCLE] *= _CYCLE_STD * plan[:, CYCLE]
        noise[..., OFFSET] *= _OFFSET_STD * plan[:, CYCLE]
        noise[..., SPLITS] *= _SPLIT_STD / np.sqrt(space.stage_counts[:, None])
        noise = np.concatenate([noise, -noise])
        candidates = [space.project_plan(plan + delta, is_common=is_common) for delta in noise]
        costs = self._evaluate_plans(candidates)
        step = np.einsum("ks,ksc->sc", _compute_utilities(costs @ self._cost_weights), noise)
        if is_common:
            step[:, CYCLE] = _compute_utilities(costs.sum(axis=1)) @ noise[..., CYCLE]
        self._plan = space.project_plan(plan + step, is_common=is_common)

    def _evaluate_plans(self, plans: Sequence[Array]) -> Array:
        """Run `plans` on one seed, and return their costs with shape (plan_count, signal_count).

        Each plan has shape (signal_count, column_count). Its negated score is divided among the
        signals in proportion to their delay.
        """
        context = self.context
        (spec,) = context.allocate_episodes(1)
        spec = spec._replace(params=spec.params.model_copy(update={"reward": "delay"}))
        files = (serialize_programs(self._space.build_programs(plan)) for plan in plans)
        policies = [TimingPlan(self.card, xml) for xml in files]
        results = context.run_rollouts(
            context.build_rollout(spec, p, _ReturnRecorder()) for p in policies
        )
        delays_s = np.array([1e-9 - result.callback_result for result in results])
        scores = np.array([[context.scenario.compute_score(result.metrics)] for result in results])
        costs: Array = -scores * delays_s / delays_s.sum(axis=1, keepdims=True)
        return costs

    def _build_files(
        self, programs: Mapping[str, Program], weights: Tensors, source: str
    ) -> Snapshot:
        rows = (
            [*row, source]
            for record in self._baseline_records[0]
            for row in _generate_sheet_rows(record, programs.get(record.template.signal_id))
        )
        return {
            PLAN_FILE: serialize_programs(programs),
            SHEET_FILE: to_csv(_SHEET_COLUMNS, rows).encode(),
            WEIGHTS_FILE: serialize_tensors(weights),
        }


def _generate_sheet_rows(record: _SignalRecord, program: Program | None) -> Iterator[list[object]]:
    """Yield a timing sheet row for each phase of `program`, or one row if it is None."""
    template, start_s = record.template, 0.0
    if program is None:
        yield [template.signal_id, None, None, None, KIND_UNCHANGED, None, None, None, None]
        return
    for index, phase in enumerate(program.phases):
        links = zip(phase.state, record.link_edges, strict=False)
        green_edges = {
            edge: None for state, edges in links if get_priority(state) for edge in edges
        }
        yield [
            *(template.signal_id, program.cycle_s, program.offset_s, index + 1),
            "green" if index in template.stages.phase_indices else "clearance",
            *(round(start_s, 3), phase.duration_s, phase.state, " ".join(green_edges)),
        ]
        start_s += phase.duration_s


def _get_served_edge(from_lane: str, to_lane: str) -> str:
    """Return the id of the edge served by the link from `from_lane` to `to_lane`.

    This is the crossing for a pedestrian link in either direction, and otherwise the approach edge.
    """
    from_edge, to_edge = (lane.rpartition("_")[0] for lane in (from_lane, to_lane))
    return to_edge if _WALKING_AREA.fullmatch(from_edge) else from_edge


def _combine_best_rows(plans: Array, costs: Array) -> Array:
    """Build a plan that takes each signal's row from the plan with the least cost at that signal.

    Args:
        plans: Shape (plan_count, signal_count, column_count).
        costs: Shape (plan_count, signal_count).

    Returns:
        A plan of shape (signal_count, column_count).
    """
    plan: Array = plans[costs.argmin(axis=0), np.arange(costs.shape[1])]
    return plan


def _compute_utilities(costs: Array) -> Array:
    """Return centered rank weights for `costs` along axis 0, which are positive for low costs.

    `costs` and the result have shape (plan_count, ...). Ranking limits the effect of a random
    gridlock.
    """
    ranks = (np.sign(costs[None] - costs[:, None])).sum(axis=1)
    utilities: Array = ranks / np.maximum(np.abs(ranks).sum(axis=0), 1)
    return utilities
