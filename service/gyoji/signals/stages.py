"""Finding the stages of a program: the green phases that a controller can select.

The phases between two stages form a transition. A network whose signals a script switches often
gives those phases arbitrary durations, which are detected here as placeholders.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from gyoji.signals.network import Link, Network
from gyoji.signals.program import Phase, Program, get_priority, has_yellow

_MAX_CLEARANCE_GREEN_S = 8.0
"""A green phase up to this duration can be a clearance or a staggered start."""
_MIN_YELLOW_S, _MAX_USUAL_YELLOW_S, _MAX_YELLOW_S = 3.0, 6.0, 10.0
_RED_AMBER_S, _MAX_RED_AMBER_S = 1.0, 5.0
_MIN_ALL_RED_S, _MAX_USUAL_ALL_RED_S, _MAX_ALL_RED_S = 2.0, 10.0, 60.0
_REACTION_S, _DECELERATION = 1.0, 3.5
_CLEARING_SPEED, _WALKING_SPEED = 8.0, 1.0
_RAILWAY_REASONS = {
    "rail_signal": "it is a rail signal, which the trains work",
    "rail_crossing": "it is a level crossing, which the trains work",
}


@dataclass(frozen=True)
class Stages:
    """A signal's program, with the phases that are stages."""

    program: Program
    phase_indices: tuple[int, ...]
    """By stage: the index of its phase in `program`."""
    states: tuple[str, ...]
    """By stage."""
    pedestrian_links: frozenset[int]
    """The link indices that control only pedestrians, and therefore show no yellow."""
    placeholder_replacements_s: Mapping[int, float] = field(default_factory=dict)
    """By phase index: the duration to use instead of a placeholder."""
    crossing_times_s: Mapping[int, float] = field(default_factory=dict)
    """By link index: the walking time, which replaced placeholders must still provide."""

    @property
    def greens_s(self) -> list[float]:
        """The duration of each stage in `program`."""
        return [self.program.phases[index].duration_s for index in self.phase_indices]

    def list_phases_to_stage(self, first_index: int) -> list[int]:
        """Return the phase indices from `first_index` up to and including the next stage."""
        indices = [first_index]
        for _ in self.program.phases:
            if indices[-1] in self.phase_indices:
                return indices
            indices.append(self.program.get_successors(indices[-1])[0])
        return [*indices[:-1], self.phase_indices[0]]  # The program loops without reaching a stage.


def find_stages(network: Network, signal_id: str) -> Stages:
    """Return the stages of the program with which `signal_id` starts in `network`."""
    program = network.programs[signal_id]
    pedestrian_links = network.find_pedestrian_links(signal_id)
    columns = list(zip(*(phase.state for phase in program.phases), strict=False))
    switched = [i for i, column in enumerate(columns) if len(set(map(get_priority, column))) > 1]
    states = {
        index: phase.state
        for index, phase in enumerate(program.phases)
        if any(get_priority(phase.state[link_index]) for link_index in switched)
        and _is_stage(program, index, pedestrian_links)
    }
    for link_index in switched:
        # A link that is green only during transitions would otherwise never be served.
        if not any(get_priority(state[link_index]) for state in states.values()):
            index = next(i for i, state in enumerate(columns[link_index]) if get_priority(state))
            states[index] = program.phases[index].state.translate(str.maketrans("yYu", "rrr"))
    indices = tuple(sorted(states))
    replacements_s = _find_placeholders(network, signal_id, indices, pedestrian_links)
    crossing_times_s: dict[int, float] = {}
    for link in network.signal_links[signal_id] if replacements_s else ():
        if crossing := network.get_crossing(link):
            walk_s = network.lanes[f"{crossing}_0"].length_m / _WALKING_SPEED
            previous_s = crossing_times_s.get(link.link_index, 0)
            crossing_times_s[link.link_index] = max(walk_s, previous_s)
    stages = tuple(states[index] for index in indices)
    return Stages(program, indices, stages, pedestrian_links, replacements_s, crossing_times_s)


def get_uncontrollable_reasons(network: Network) -> dict[str, str | None]:
    """Map each signal id of `network`, in sorted order, to the reason it is uncontrollable.

    The value is None for a controllable signal.
    """
    signal_ids = sorted({*network.programs, *network.railway_signals})
    return {signal_id: _get_uncontrollable_reason(network, signal_id) for signal_id in signal_ids}


def get_phase_kind(state: str) -> str:
    """Classify the `state` of a transition as `yellow`, `red-amber`, `all-red` or `clearance`."""
    if has_yellow(state):
        return "yellow"
    if "u" in state:
        return "red-amber"
    return "clearance" if "G" in state else "all-red"


def _get_uncontrollable_reason(network: Network, signal_id: str) -> str | None:
    if signal_id in network.railway_signals:
        return _RAILWAY_REASONS[network.railway_signals[signal_id]]
    program = network.programs[signal_id]
    if network.are_signals_off or "off" in (program.id, program.kind):
        return "it is switched off"
    if signal_id in network.scheduled_signals:
        return "a timetable (WAUT) switches its programs"
    if program.kind == "NEMA":
        return "it is a NEMA controller, whose phases run in two rings at once"
    if not network.signal_links[signal_id]:
        return "it governs no link"
    if not any("G" in phase.state or "g" in phase.state for phase in program.phases):
        return "its program has no green phase"
    if len(set(find_stages(network, signal_id).states)) < 2:
        return "its program has only one green phase, so there is nothing to choose"
    return None


def _is_stage(program: Program, index: int, pedestrian_links: frozenset[int]) -> bool:
    phase = program.phases[index]
    previous = program.phases[program.get_predecessor(index)]
    following = program.phases[program.get_successors(index)[0]]
    if _is_transitional(phase) or previous.state == phase.state:
        return False
    is_short = max(phase.duration_s, phase.max_s or 0) <= _MAX_CLEARANCE_GREEN_S
    if _is_subset(phase, previous):
        pairs = enumerate(zip(previous.state, phase.state, strict=False))
        ended_links = {link_index for link_index, (old, new) in pairs if old != new}
        return not is_short and not ended_links <= pedestrian_links
    is_early_start = phase.state != following.state and _is_subset(phase, following)
    return not (is_short and is_early_start and not _is_transitional(following))


def _is_transitional(phase: Phase) -> bool:
    return has_yellow(phase.state) or "u" in phase.state


def _is_subset(phase: Phase, other: Phase) -> bool:
    """Return whether no link has a higher priority in `phase` than in `other`."""
    pairs = zip(phase.state, other.state, strict=False)
    return all(get_priority(first) <= get_priority(second) for first, second in pairs)


def _find_placeholders(
    network: Network, signal_id: str, stage_indices: Collection[int], pedestrians: Collection[int]
) -> dict[int, float]:
    """Return a replacement duration in seconds for each placeholder phase, by phase index.

    Args:
        network: The network that contains the signal.
        signal_id: The id of the signal.
        stage_indices: The phase indices of its stages.
        pedestrians: The indices of its pedestrian links.
    """
    program = network.programs[signal_id]
    links = [link for link in network.signal_links[signal_id] if link.link_index not in pedestrians]
    greens = {*stage_indices, *program.get_repeats(*stage_indices)}
    kinds = {i: get_phase_kind(p.state) for i, p in enumerate(program.phases) if i not in greens}
    durations_s = [phase.duration_s for phase in program.phases]

    # Any phase that lasts exactly as long as an implausible yellow is a placeholder too.
    yellows = [program.phases[index] for index, kind in kinds.items() if kind == "yellow"]
    has_plausible_yellow = any(phase.duration_s <= _MAX_YELLOW_S for phase in yellows)
    implausible_s = {
        phase.duration_s
        for phase in yellows
        # Beside plausible yellows, a long one that keeps a protected green is an overlap.
        if phase.duration_s > _MAX_YELLOW_S and not (has_plausible_yellow and "G" in phase.state)
    }
    is_uniform = len(set(durations_s)) == 1 and yellows
    if is_uniform and not _MIN_YELLOW_S <= durations_s[0] <= _MAX_USUAL_YELLOW_S:
        implausible_s.add(durations_s[0])
    red_ambers_s = {durations_s[index] for index, kind in kinds.items() if kind == "red-amber"}
    # Between the junctions of a joined signal, as at roadworks, traffic can need a long all-red.
    # A network without internal lanes does not show whether a signal is joined.
    may_be_joined = len({link.via_lane.rsplit("_", 2)[0] for link in links if link.via_lane}) != 1

    def is_placeholder(index: int) -> bool:
        duration_s = durations_s[index]
        if duration_s in implausible_s:
            return kinds[index] == "yellow" or duration_s > _MAX_USUAL_YELLOW_S
        if kinds[index] == "red-amber":
            return duration_s > _MAX_RED_AMBER_S
        if kinds[index] != "all-red" or may_be_joined or duration_s <= _MAX_USUAL_ALL_RED_S:
            return False
        is_arbitrary = duration_s > _MAX_ALL_RED_S or duration_s in red_ambers_s
        return is_arbitrary and not _is_walk_clearance(program, index, stage_indices, pedestrians)

    usable_s = {
        index: max(_compute_usable_s(network, links, kinds[index]), program.phases[index].min_s)
        for index in filter(is_placeholder, kinds)
    }
    return {index: seconds for index, seconds in usable_s.items() if seconds != durations_s[index]}


def _compute_usable_s(network: Network, links: list[Link], phase_kind: str) -> float:
    """Return the duration in seconds that a phase of `phase_kind` requires for `links`."""
    if phase_kind == "red-amber":
        return _RED_AMBER_S
    if phase_kind == "yellow":
        speed = max((network.lanes[link.from_lane].speed_limit for link in links), default=0)
        stopping_s = math.ceil(_REACTION_S + speed / (2 * _DECELERATION))
        return min(max(stopping_s, _MIN_YELLOW_S), _MAX_USUAL_YELLOW_S)
    lengths_m = (network.lanes[k.via_lane].length_m for k in links if k.via_lane in network.lanes)
    return max(math.ceil(max(lengths_m, default=0) / _CLEARING_SPEED), _MIN_ALL_RED_S)


def _is_walk_clearance(
    program: Program, index: int, stage_indices: Collection[int], pedestrians: Collection[int]
) -> bool:
    """Return whether the phase at `index` is part of the clearance of a link in `pedestrians`."""
    state = program.phases[index].state
    for _ in program.phases:
        index = program.get_predecessor(index)
        earlier = program.phases[index].state
        if any(get_priority(earlier[k]) and not get_priority(state[k]) for k in pedestrians):
            return True
        if index in stage_indices:
            break
    return False
