"""Recording and describing where and when an episode had gridlocks, collisions and teleports."""

from collections import Counter
from collections.abc import Sequence

from gyoji.core.arrays import Metrics
from gyoji.core.episode import RolloutCallback
from gyoji.core.step import Step
from gyoji.core.task import Task
from gyoji.evaluation.schemas import Event, EventKind, PolicyResult
from gyoji.sumo.blocking import get_junction
from gyoji.sumo.task import SumoTask

_EVENT_KINDS: tuple[EventKind, ...] = ("gridlock", "collision", "teleport")
_MAX_RECORDED_LOCATIONS = 20
"""The limit for each of collisions and teleports in one episode. The metrics count them all."""
_MAX_DESCRIBED_EPISODES = 10
_MAX_DESCRIBED_LOCATIONS = 3
_MAX_DESCRIBED_JUNCTIONS = 8


class EventRecorder(RolloutCallback):
    """Records the gridlocks, collisions and teleports of any `SumoTask`."""

    def __init__(self) -> None:
        self._log: _EventLog | None = None

    def on_step(self, task: Task, step: Step) -> None:
        """If `step` is the reset, start recording every SUMO step of `task`."""
        if step.step == 0 and isinstance(task, SumoTask):
            self._log = _EventLog(task, step.seed)
            task.step_callbacks.append(self._log.record_step)

    def get_result(self, task: Task) -> list[Event]:
        """Return the events in chronological order; none if `task` does not use SUMO."""
        return self._log.list_events() if self._log else []


class _EventLog:
    """The events of the episode of `task` with `seed`, grouped by kind and junction."""

    def __init__(self, task: SumoTask, seed: int) -> None:
        self._task, self._sumo, self._seed = task, task.sumo, seed
        self._simulation = simulation = task.sumo.simulation
        self._teleport_removes = simulation.getOption("time-to-teleport.remove") == "true"
        self._totals = self._read_totals()
        self._colliding_pairs: set[tuple[str, str]] = set()
        self._events: dict[tuple[EventKind, str | None], Event] = {}
        self._location_counts: Counter[EventKind] = Counter()

    def record_step(self) -> None:
        """Record the collisions and teleports of the SUMO step that has just ended."""
        simulation = self._simulation
        # These two calls cost a tenth of reading the totals, and most steps have no event.
        has_event = simulation.getCollisions() or simulation.getStartingTeleportNumber()
        if not (has_event or self._teleport_removes):
            return
        previous, self._totals = self._totals, self._read_totals()
        if self._totals == previous:
            return
        # SUMO lists a collision while the vehicles overlap, but counts it once. Sort new first.
        collisions = sorted(
            simulation.getCollisions(),
            key=lambda collision: (collision.collider, collision.victim) in self._colliding_pairs,
        )
        self._colliding_pairs = {(c.collider, c.victim) for c in collisions}
        for collision in collisions[: self._totals[0] - previous[0]]:
            self._add_event("collision", collision.lane)
        collision_lanes = {v: c.lane for c in collisions for v in (c.collider, c.victim)}
        for lane_id in self._locate_teleports(collision_lanes)[: self._totals[1] - previous[1]]:
            self._add_event("teleport", lane_id)

    def list_events(self) -> list[Event]:
        """Return the recorded events and the task's gridlocks, in chronological order."""
        gridlocks = (
            Event(kind="gridlock", seed=self._seed, time_s=lock.time_s, junctions=[*lock.junctions])
            for lock in self._task.gridlock_detector.gridlocks
        )
        return sorted([*gridlocks, *self._events.values()], key=lambda event: event.time_s)

    def _read_totals(self) -> list[int]:
        """Return SUMO's counts of collisions and of teleports so far."""
        keys = "stats.safety.collisions", "stats.teleports.total"
        return [int(self._simulation.getParameter("", key)) for key in keys]

    def _locate_teleports(self, collision_lanes: dict[str, str]) -> list[str | None]:
        """Return the lane that each teleported vehicle left, or None where it is unknown.

        `collision_lanes` maps the ids of colliding vehicles to their lanes, and takes precedence.
        """
        simulation = self._simulation
        lanes = self._task.gridlock_detector.halted_lanes | collision_lanes
        teleported = simulation.getStartingTeleportIDList()
        # With `time-to-teleport.remove`, SUMO lists the vehicle only as arrived.
        removed = [v for v in simulation.getArrivedIDList() if v in lanes and v not in teleported]
        return [lanes.get(v) or self._find_previous_lane(v) for v in (*teleported, *removed)]

    def _find_previous_lane(self, vehicle_id: str) -> str | None:
        """Return a lane of the edge that the teleporting `vehicle_id` left; None if it arrived.

        A teleport starts by moving the vehicle to the next edge of its route.
        """
        vehicle = self._sumo.vehicle
        if vehicle_id in self._simulation.getArrivedIDList():
            return None
        return f"{vehicle.getRoute(vehicle_id)[max(vehicle.getRouteIndex(vehicle_id) - 1, 0)]}_0"

    def _add_event(self, kind: EventKind, lane_id: str | None) -> None:
        """Count one occurrence of `kind` at the junction of `lane_id`."""
        junction = get_junction(self._sumo, lane_id) if lane_id else None
        if event := self._events.get((kind, junction)):
            event.count += 1
        elif self._location_counts[kind] < _MAX_RECORDED_LOCATIONS:
            self._location_counts[kind] += 1
            self._events[kind, junction] = Event(
                kind=kind,
                seed=self._seed,
                # As in SUMO's own outputs, a step has the time at which it begins.
                time_s=round(self._task.time - self._task.step_s, 3),
                junctions=[junction] if junction else [],
                lane=lane_id,
            )


def describe_events(subject: str, result: PolicyResult, seeds: Sequence[int]) -> list[str]:
    """Return, for each kind of event, a sentence for each of the first episodes that had one.

    Args:
        subject: The start of each sentence, such as the policy's name.
        result: The policy's metrics and events.
        seeds: The seed of each of `result.episodes`.
    """
    episodes, notes = dict(zip(seeds, result.episodes, strict=True)), []
    for kind in _EVENT_KINDS:
        affected = [seed for seed, metrics in episodes.items() if metrics.get(f"{kind}s")]
        for seed in affected[:_MAX_DESCRIBED_EPISODES]:
            events = [event for event in result.events if event.seed == seed]
            notes.append(_describe_kind(f"{subject}, seed {seed}", kind, episodes[seed], events))
        if len(affected) > _MAX_DESCRIBED_EPISODES:
            notes.append(
                f"{subject}: {len(affected):,} of {len(seeds):,} episodes had {kind}s; "
                "the JSON lists them under `events`."
            )
    return notes


def describe_episode(subject: str, metrics: Metrics, events: Sequence[Event]) -> list[str]:
    """Return one sentence for each kind of event that occurred in an episode.

    Args:
        subject: The start of each sentence, such as the policy's name.
        metrics: The episode's metrics, which give the event counts.
        events: The episode's events, which give the locations and times.
    """
    kinds = [kind for kind in _EVENT_KINDS if metrics.get(f"{kind}s")]
    return [_describe_kind(subject, kind, metrics, events) for kind in kinds]


def _describe_kind(subject: str, kind: EventKind, metrics: Metrics, events: Sequence[Event]) -> str:
    """Return a sentence that lists the first `events` of `kind` and the number omitted."""
    matching = [event for event in events if event.kind == kind]
    listed, total = matching[:_MAX_DESCRIBED_LOCATIONS], round(metrics[f"{kind}s"])
    clauses = [_describe_event(event) for event in listed]
    if kind == "gridlock":  # The metric counts junctions, not gridlocks.
        omitted_count = len(matching) - len(listed)
    else:
        omitted_count = total - sum(event.count for event in listed)
    if not clauses:
        clauses.append(_format_count(total, kind))
    elif omitted_count > 0:
        clauses.append(f"and {omitted_count:,} more")
    return f"{subject}: {'; '.join(clauses)}."


def _describe_event(event: Event) -> str:
    """Return a clause with the count, location and time of `event`."""
    time = f"{event.time_s:.10g} s"
    junctions = ", ".join(map(repr, event.junctions[:_MAX_DESCRIBED_JUNCTIONS]))
    if (omitted_count := len(event.junctions) - _MAX_DESCRIBED_JUNCTIONS) > 0:
        junctions += f" and {omitted_count:,} more"
    if event.kind == "gridlock":
        return f"gridlock at junction{'s' * (len(event.junctions) > 1)} {junctions} from {time}"
    location = ""
    if event.lane:
        location = f" {'in' if event.lane.startswith(':') else 'before'} junction {junctions}"
        time += f" on lane {event.lane!r}"
    first = ", the first" if event.count > 1 else ""
    return f"{_format_count(event.count, event.kind)}{location}{first} at {time}"


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
