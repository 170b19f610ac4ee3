"""The stage-based signal controller: it serves one stage at a time, within the safety rules."""

import math
from collections.abc import Sequence

from gyoji.signals.controller import Detector, DetectorReadings, Handover
from gyoji.signals.gridlock import GridlockGuard, find_signal_pairs
from gyoji.signals.network import Network
from gyoji.signals.program import Timing, Transition
from gyoji.signals.rules import StageRules, build_rules
from gyoji.signals.stages import Stages
from gyoji.signals.transitions import MAX_EXTENSION_S, AllRedExtension


class StageController:
    """A `SignalController` whose actions are the stages of `rules`.

    Attributes:
        applied_action: The stage that is shown, or to which the current transition leads.
        green_start_step: The step at which the green of that stage starts.
        min_green_end_step: The step at which its minimum green ends.
        requested_program: The program that the next `release_control` starts. That call resets it
            to the signal's own program.
    """

    def __init__(self, rules: StageRules) -> None:
        self.rules, self.signal_id = rules, rules.signal_id
        self.action_count = count = len(rules.stages.states)
        self.applied_action = self.green_start_step = self.min_green_end_step = 0
        self.is_in_control = False
        self.next_update_s = math.inf
        self.update_detectors: tuple[Detector, ...] = ()
        self.requested_program = self._running_program = rules.stages
        self._timing = rules.timing
        self._guards: list[GridlockGuard] = []
        self._state: str | None = None
        self._pending_states: list[tuple[int, str]] = []
        self._extension: AllRedExtension | None = None
        self._extension_step, self._max_green_start_step = 0, 0.0
        self._is_extending = self._skips_first_stage = False
        self._remaining_transition: Transition = ()
        self._takeover_deadline: float | None = None
        self._deadlines = rules.max_red.get_initial_deadlines(0)
        self._unconstrained_until = 0.0
        self._last_request_steps: list[float] = []
        self._mask, self._mask_time_s, self._decision_step = b"", -math.inf, 0
        stages, is_cyclic = range(count), rules.timing.is_cyclic
        self._single_stage_masks = [bytes(new == old for new in stages) for old in stages]
        self._stage_order_masks = [
            bytes(not is_cyclic or (new - old) % count < 2 for new in stages) for old in stages
        ]

    def add_guard(self, guard: GridlockGuard) -> None:
        """Register `guard`, which then restricts the action mask at every decision."""
        self._guards.append(guard)

    def cycle(self, greens_s: Sequence[float], offset_s: float = 0.0) -> Stages:
        """Return a fixed-time program with `greens_s` by stage, which starts at `offset_s`.

        The greens are fitted to the rules: see `StageRules.build_program`.
        """
        return self.rules.build_program(greens_s, offset_s)

    def list_mask_detectors(self) -> Sequence[Detector]:
        """Return the detectors that the gridlock guards read at the next decision."""
        return [detector for guard in self._guards for detector in guard.list_detectors()]

    def update_mask(self, time_s: float, readings: DetectorReadings) -> bytes:
        """Start a decision, and compute the action mask.

        Args:
            time_s: The time of the decision.
            readings: The measurements at `time_s`.

        Returns:
            One byte for each stage, which is 1 if a request for that stage is allowed.

        Raises:
            ValueError: A program runs the signal, and `readings.program_status` is None.
        """
        step = self._decision_step = self._synchronize_clock(time_s)
        if not self.is_in_control:
            self._follow_program(step, readings)
        mask = self._compute_mask(step)
        if self._guards:
            for guard in self._guards:
                guard.update(self.applied_action, self._timing.decision_s, readings)
            mask = self._apply_guards(mask)
        self._mask, self._mask_time_s = mask, time_s
        return mask

    def update(self, time_s: float, request: int | None, readings: DetectorReadings) -> str | None:
        """Advance to `time_s`, and start a transition to the stage `request` if it is allowed.

        `readings` are the measurements at `time_s`. A request starts a decision if `update_mask`
        has not. A late call delays the rest of a transition, and never shortens a state.

        Returns:
            The link states, or None while a program runs the signal.
        """
        if request is not None:
            if time_s != self._mask_time_s:
                self.update_mask(time_s, readings)
            # A neighbour may have changed its stage since the mask was computed.
            mask = self._apply_guards(self._mask) if self._guards else self._mask
            if self.is_in_control or self._take_control():
                if not (0 <= request < self.action_count and mask[request]):
                    request = self._select_fallback_stage(request, mask)
                if request != self.applied_action:
                    self._start_transition(request)
        if time_s >= self.next_update_s:
            self._advance_transition(self._synchronize_clock(time_s), readings)
        return self._state

    def release_control(self, time_s: float) -> Handover | None:
        """Start `requested_program`, after `update_mask` for the decision at `time_s`.

        At step 0 the program starts at its own offset, and later from the current green. While
        that would violate `max_red_s`, the controller cycles through the stages and returns None.
        """
        plan, self.requested_program = self.requested_program, self.rules.stages
        if not self.is_in_control and self._running_program is plan:
            return None
        if self._decision_step == 0:
            return self._hand_over(plan, *plan.program.locate_phase(time_s))
        can_end_green = self._decision_step >= self.min_green_end_step
        if can_end_green and (slack_steps := self._compute_handover_slack(plan)) >= 1:
            phases, index = plan.program.phases, plan.phase_indices[self.applied_action]
            green, slack_s = phases[index], slack_steps * self._timing.step_s
            # SUMO times a new actuated program's first switch by phase 0, whatever phase is set.
            is_limited = slack_s < max(green.max_s or 0, green.duration_s, phases[0].duration_s)
            remaining_s = min(slack_s, green.duration_s) if is_limited else None
            return self._hand_over(plan, index, remaining_s)
        if (self.is_in_control or self._take_control()) and can_end_green:
            stage = (self.applied_action + 1) % self.action_count
            stage = stage if self._mask[stage] else self._select_most_urgent_stage(self._mask)
            if stage != self.applied_action:
                self._start_transition(stage)
        return None

    def _synchronize_clock(self, time_s: float) -> int:
        """Return the step at `time_s`, and delay the pending states if the first is overdue."""
        step = round((time_s - self._timing.begin_s) / self._timing.step_s)
        if self._pending_states and step > self._pending_states[0][0]:
            self._delay_transition(step - self._pending_states[0][0])
        return step

    def _compute_mask(self, step: int) -> bytes:
        """Return the stages that the minimum green, the stage order and `max_red_s` allow."""
        stage, deadlines, max_red = self.applied_action, self._deadlines, self.rules.max_red
        if step < self.min_green_end_step:
            return self._single_stage_masks[stage]
        if self._skips_first_stage and step == 0:
            return self._single_stage_masks[max_red.get_most_urgent_stage(stage, deadlines)]
        if step <= self._unconstrained_until or not deadlines:
            return self._stage_order_masks[stage]
        if not self._last_request_steps:
            self._last_request_steps = max_red.get_last_request_steps(stage, deadlines, step)
        pairs = zip(self._stage_order_masks[stage], self._last_request_steps, strict=True)
        allowed = [is_in_order and step <= last_step for is_in_order, last_step in pairs]
        allowed[max_red.get_most_urgent_stage(stage, deadlines)] = True
        return bytes(allowed)

    def _apply_guards(self, mask: bytes) -> bytes:
        """Remove the guards' stages from `mask`, but skip a rule that would leave no stage."""
        conflicts = [guard.get_conflicting_stages(self.applied_action) for guard in self._guards]
        for excluded in conflicts + [guard.spillback_stages for guard in self._guards]:
            reduced = bytes(allowed and stage not in excluded for stage, allowed in enumerate(mask))
            mask = reduced if any(reduced) else mask
        return mask

    def _select_fallback_stage(self, requested_stage: int, mask: bytes) -> int:
        """Return the stage to run when `mask` excludes `requested_stage`.

        Prefers the next stage in cyclic order, since it leads to every other one, then the current
        stage, then the earliest `max_red_s` deadline.
        """
        next_stage = (self.applied_action + 1) % self.action_count
        if self._timing.is_cyclic and mask[next_stage] and requested_stage < self.action_count:
            return next_stage
        if mask[self.applied_action]:
            return self.applied_action
        return self._select_most_urgent_stage(mask)

    def _select_most_urgent_stage(self, mask: bytes) -> int:
        """Return the most urgent stage if `mask` allows it, or else the first allowed stage."""
        stage = self.rules.max_red.get_most_urgent_stage(self.applied_action, self._deadlines)
        return stage if mask[stage] else mask.index(True)

    def _start_transition(self, stage: int) -> None:
        rules, old, step = self.rules, self.applied_action, self._decision_step
        green_start = step + rules.transition_steps[old][stage]
        self._extension, self._is_extending = rules.extensions[old][stage], False
        if self._extension:
            self._extension_step = step + self._extension.offset
            self._max_green_start_step = min(
                green_start + self._timing.floor_steps(MAX_EXTENSION_S),
                self._deadlines[0][0] if self._deadlines else math.inf,
            )
        self._enter_stage(stage, step, green_start, rules.min_green_steps[old][stage])
        self._enqueue_states(rules.transitions[old][stage])

    def _enter_stage(self, stage: int, start: int, green_start: int, min_green: int) -> None:
        """Record a transition to `stage` that lasts from the step `start` to `green_start`."""
        max_red, old = self.rules.max_red, self.applied_action
        self._deadlines = max_red.update_deadlines(self._deadlines, old, stage, start)
        self._unconstrained_until = max_red.get_unconstrained_until(self._deadlines)
        self._last_request_steps = []
        self.applied_action, self.green_start_step = stage, green_start
        self.min_green_end_step = green_start + min_green

    def _enqueue_states(self, transition: Transition) -> None:
        for offset, state in transition:
            self._pending_states.append((self._decision_step + offset, state))
        self.next_update_s = self._mask_time_s

    def _advance_transition(self, step: int, readings: DetectorReadings) -> None:
        """Show the states that are due at `step`, unless `readings` extend the all-red."""
        pending, extension = self._pending_states, self._extension
        if extension and step == self._extension_step:
            delay = 1 if self._is_extending else extension.min_steps
            if (
                not readings.active_detectors.isdisjoint(self.update_detectors)
                and self.green_start_step + delay <= self._max_green_start_step
                and self._can_meet_deadlines(self.min_green_end_step + delay)
            ):
                self._delay_transition(delay)
                self._state, self._is_extending = extension.state, True
            else:
                self._extension = extension = None
        while pending and pending[0][0] <= step:
            self._state = pending.pop(0)[1]
        self.next_update_s, self.update_detectors = math.inf, ()
        if not pending:
            return
        next_step, timing = pending[0][0], self._timing
        self.next_update_s = round(1000 * (timing.begin_s + next_step * timing.step_s)) / 1000
        if extension and next_step == self._extension_step:
            detector = extension.hold_detector if self._is_extending else extension.start_detector
            self.update_detectors = (detector,)

    def _delay_transition(self, steps: int) -> None:
        self._pending_states[:] = [(step + steps, state) for step, state in self._pending_states]
        self._extension_step += steps
        self.green_start_step += steps
        self.min_green_end_step += steps

    def _can_meet_deadlines(self, green_end_step: int) -> bool:
        """Return whether `max_red_s` can be met if the green lasts until `green_end_step`."""
        force_off_step = self.rules.max_red.get_force_off_step(self.applied_action, self._deadlines)
        return self._timing.ceil_to_decision(green_end_step) <= force_off_step

    def _follow_program(self, step: int, readings: DetectorReadings) -> None:
        """Copy the stage of the running program, so that control can be taken at `step`."""
        if (status := readings.program_status) is None:
            raise ValueError(f"program_status is required while a program runs {self.signal_id!r}")
        stage, transition = self.rules.complete_transition(self._running_program, status)
        if status.state == self._running_program.states[stage]:
            green_start = step - min(self._timing.floor_steps(status.elapsed_s), step)
        else:
            green_start = step + transition[-1][0]
        if step == 0:
            self.applied_action, self._deadlines = (
                stage,
                self.rules.max_red.get_initial_deadlines(stage),
            )
        start = max(step - self._timing.decision_steps, 0)
        self._enter_stage(stage, start, green_start, self.rules.worst_min_green_steps[stage])
        # Nothing has been shown yet, so a first stage whose minimum is too long can be skipped.
        skips_stage = step == 0 and not self._can_meet_deadlines(self.min_green_end_step)
        self._skips_first_stage, self._remaining_transition = skips_stage, transition
        if skips_stage:
            self.green_start_step = self.min_green_end_step = 0
            self._remaining_transition = ()

    def _take_control(self) -> bool:
        """Stop the running program, complete its transition, and return whether that succeeded.

        If the controller cannot yet meet the `max_red_s` deadlines, a generated program keeps
        running, for at most `max_red_s`.
        """
        step, timing = self._decision_step, self._timing
        is_generated = self._running_program is not self.rules.stages
        if is_generated and not self._can_meet_deadlines(max(self.min_green_end_step, step)):
            if self._takeover_deadline is None:
                self._takeover_deadline = step + timing.floor_steps(timing.max_red_s or 0)
            if step < self._takeover_deadline:
                return False
        self.is_in_control, self._takeover_deadline = True, None
        self._enqueue_states(self._remaining_transition)
        return True

    def _compute_handover_slack(self, plan: Stages) -> float:
        """Return for how many steps the current green can continue under `plan`."""
        starts = self.rules.predict_green_starts(plan, self.applied_action)
        slack_steps = math.inf
        for deadline, group in self._deadlines:
            start = min(start for stage, start in enumerate(starts) if group >> stage & 1)
            if start < math.inf:
                slack_steps = min(slack_steps, deadline - self._decision_step - start)
        return slack_steps

    def _hand_over(self, plan: Stages, phase_index: int, remaining_s: float | None) -> Handover:
        self._running_program, self.is_in_control = plan, False
        self._state = self._takeover_deadline = None
        return Handover(plan.program, plan is not self.rules.stages, phase_index, remaining_s)


def build_controllers(
    network: Network, signal_ids: Sequence[str] | None, timing: Timing
) -> list[StageController]:
    """Return a `StageController` for each selected signal.

    Pairs of signals that can block each other get gridlock guards.

    Args:
        network: The network that contains the signals.
        signal_ids: The signals to select, or None for every controllable signal.
        timing: The timing parameters.

    Raises:
        InvalidInputError: A signal is unknown or uncontrollable, or cannot meet `timing.max_red_s`.
    """
    controllers = list(map(StageController, build_rules(network, signal_ids, timing)))
    pairs = find_signal_pairs(network, [controller.rules.movements for controller in controllers])
    for (own, other), signal in pairs.items():
        controllers[own].add_guard(GridlockGuard(signal, pairs[other, own], controllers[other]))
    return controllers
