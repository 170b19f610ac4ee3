"""Sampling the traffic at every signal once a second, inside an episode's worker.

A vehicle is on an approach while that approach has its next signal, so a queue is counted in full
even where the network splits the road into short edges.
"""

from collections import Counter

from gyoji.core.episode import RolloutCallback
from gyoji.core.step import Step
from gyoji.core.task import Task
from gyoji.evaluation.approaches import ApproachCounts, ApproachKey, NetworkCounts, SignalApproaches
from gyoji.evaluation.control_delay import DelayCauseFinder, InsertionBacklog, NextLink, RoadUser
from gyoji.evaluation.schemas import Mode
from gyoji.evaluation.trace import HALTING_SPEED
from gyoji.sumo.task import SumoTask

_APPROACH_LENGTH_M = 500.0
"""An arrival is counted at this distance, or farther away if the signal causes delay there."""
_BUS_CLASSES = {"bus", "coach", "tram"}


class ApproachRecorder(RolloutCallback):
    """Counts volumes, delays, stops and queues at the signals of any `SumoTask`."""

    def __init__(self) -> None:
        self._sampler: _ApproachSampler | None = None

    def on_step(self, task: Task, step: Step) -> None:
        """Start sampling `task` if `step` is the reset.

        A task without signals is not sampled, so it has no overhead.
        """
        if step.step == 0 and isinstance(task, SumoTask):
            approaches = SignalApproaches(task.sumo)
            if approaches.states:
                self._sampler = _ApproachSampler(task, approaches)
                task.step_callbacks.append(self._sampler.sample_step)

    def get_result(self, task: Task) -> NetworkCounts:
        """Return the counts of the episode, which are empty if `task` has no road signal."""
        return self._sampler.finalize_counts() if self._sampler else NetworkCounts()


class _ApproachSampler:
    """Tracks the road users of one episode of `task`, and counts them at `approaches`."""

    def __init__(self, task: SumoTask, approaches: SignalApproaches) -> None:
        self._task, self._sumo, self._approaches = task, task.sumo, approaches
        self._steps_per_sample = max(round(1 / task.step_s), 1)
        self._interval_s = self._steps_per_sample * task.step_s
        self._vehicles: dict[str, RoadUser] = {}
        self._pedestrians: dict[str, RoadUser] = {}
        self._cause_finder = DelayCauseFinder(task.sumo, approaches, self._vehicles)
        self._backlog = InsertionBacklog(task.sumo, self._vehicles)
        self._queue_lengths: Counter[ApproachKey] = Counter()
        self._totals = NetworkCounts(stop_lines=approaches.stop_lines)
        self._counts = self._totals.by_approach
        for key in approaches.car_approaches:
            self._counts[key], self._counts[key.junction_key] = ApproachCounts(), ApproachCounts()

    def sample_step(self) -> None:
        """Sample all road users, if the SUMO step that has just ended completes an interval."""
        if self._task.simulated_steps % self._steps_per_sample:
            return
        self._approaches.update_states()
        vehicle_ids = self._sumo.vehicle.getIDList()
        person_ids = self._sumo.person.getIDList() if self._approaches.crossings else ()
        # Upcoming signals are all on the route, so a user that has left the network passed them.
        for users, present_ids in (self._vehicles, vehicle_ids), (self._pedestrians, person_ids):
            for user_id in users.keys() - present_ids:
                self._set_approach(users.pop(user_id), None)
        for vehicle_id in vehicle_ids:
            self._sample_vehicle(vehicle_id)
        for person_id in person_ids:
            self._sample_pedestrian(person_id)
        self._backlog.update_blocked_time(self._interval_s)
        for key, queue_length in self._queue_lengths.items():
            self._counts[key].queue_histogram[queue_length] += 1
        self._queue_lengths.clear()
        self._totals.sample_count += 1
        self._totals.duration_s += self._interval_s

    def finalize_counts(self) -> NetworkCounts:
        """Add the vehicles whose insertion a signal's queue prevented, and return the counts."""
        vehicle = self._sumo.vehicle
        for vehicle_id in set(self._backlog.entry_edges).intersection(vehicle.getLoadedIDList()):
            for cause, delay_s in self._backlog.split_delay(vehicle_id).items():
                route = vehicle.getRoute(vehicle_id)
                # SUMO routes a trip only when it can depart; until then its route has two edges.
                if cause.approach in route or not vehicle.isRouteValid(vehicle_id):
                    user = RoadUser(self._read_mode(vehicle_id))
                    key = cause._replace(mode=user.mode)
                    self._count_arrival(user, key)
                    self._add_delay(user, key, delay_s)
        return self._totals

    def _read_mode(self, vehicle_id: str) -> Mode:
        is_bus = self._sumo.vehicle.getVehicleClass(vehicle_id) in _BUS_CLASSES
        return "bus" if is_bus else "vehicle"

    def _sample_vehicle(self, vehicle_id: str) -> None:
        """Update the state of `vehicle_id`, and count its time loss if a signal caused it."""
        vehicle = self._sumo.vehicle
        speed, time_loss_s = vehicle.getSpeed(vehicle_id), vehicle.getTimeLoss(vehicle_id)
        is_halted = speed < HALTING_SPEED
        user = self._vehicles.get(vehicle_id)
        if user is None:
            user = self._vehicles[vehicle_id] = RoadUser(self._read_mode(vehicle_id))
            self._update_next_links(vehicle_id, user, speed)
            for cause, delay_s in self._backlog.split_delay(vehicle_id).items():
                self._add_delay(user, self._find_own_approach(vehicle_id, user, cause), delay_s)
        else:
            if speed > 0:
                self._update_next_links(vehicle_id, user, speed)
            loss_s = time_loss_s - user.time_loss_s  # A scheduled stop adds no time loss.
            loss_fraction = loss_s / self._interval_s
            user.cause = self._cause_finder.find_cause(vehicle_id, user, speed, loss_fraction)
            if user.cause:
                key = self._find_own_approach(vehicle_id, user, user.cause)
                self._add_delay(user, key, loss_s, is_halted)
        user.speed, user.time_loss_s, user.is_halted = speed, time_loss_s, is_halted

    def _sample_pedestrian(self, person_id: str) -> None:
        """Update the state of `person_id`, and count the time it stands before a crossing."""
        person = self._sumo.person
        if (user := self._pedestrians.get(person_id)) is None:
            user = self._pedestrians[person_id] = RoadUser("pedestrian")
        self._set_approach(user, self._approaches.crossings.get(person.getNextEdge(person_id)))
        is_halted = person.getSpeed(person_id) < HALTING_SPEED
        self._add_delay(user, user.approach, is_halted * self._interval_s, is_halted)
        user.is_halted = is_halted

    def _update_next_links(self, vehicle_id: str, user: RoadUser, speed: float) -> None:
        """Update `user.next_links` for `vehicle_id`, and count the stop lines that it has passed.

        `speed`, in m/s, bounds the distance that it can have travelled since the last sample.
        """
        vehicle, known_links = self._sumo.vehicle, self._approaches.edges_by_link
        previous = user.next_links
        links = tuple(link for link in vehicle.getNextTLS(vehicle_id) if link[:2] in known_links)
        user.next_links = links
        # Stop lines can be so close together that a vehicle passes several in one interval.
        for passed in previous[: max(len(previous) - len(links), 0)]:
            if passed is previous[0] or passed[2] <= speed * self._interval_s:
                self._set_approach(user, self._find_approach(vehicle_id, user.mode, passed))
                user.previous_link = passed[:2]
        is_near = links and links[0][2] <= _APPROACH_LENGTH_M
        key = self._find_approach(vehicle_id, user.mode, links[0]) if is_near else None
        self._set_approach(user, key)
        if user.previous_link and not vehicle.getLaneID(vehicle_id).startswith(":"):
            user.previous_link = None

    def _find_approach(self, vehicle_id: str, mode: Mode, link: NextLink) -> ApproachKey | None:
        """Return the key of the approach by which `vehicle_id` reaches `link`, for `mode`."""
        edges = self._approaches.edges_by_link[link[:2]]
        if len(edges) > 1:  # One link index controls several edges.
            vehicle = self._sumo.vehicle
            route = vehicle.getRoute(vehicle_id)[vehicle.getRouteIndex(vehicle_id) :]
            edges = [edge for edge in route if edge in edges]
        return ApproachKey(link[0], edges[0], mode) if edges else None

    def _find_own_approach(
        self, vehicle_id: str, user: RoadUser, cause: ApproachKey
    ) -> ApproachKey | None:
        """Return the approach by which `vehicle_id` passes the signal of `cause`, if it does.

        If that approach is still ahead, the arrival of `user` is counted there.
        """
        previous = user.previous_approach
        if previous and previous[:2] == cause[:2]:
            return previous
        for key in user.approach, previous:
            if key and key.junction == cause.junction:
                return key
        link = next((link for link in user.next_links if link[0] == cause.junction), None)
        if key := self._find_approach(vehicle_id, user.mode, link) if link else None:
            self._count_arrival(user, key)
        return key

    def _add_delay(
        self, user: RoadUser, key: ApproachKey | None, delay_s: float, is_halted: bool = False
    ) -> None:
        """Add `delay_s` to `key` and its junction; if `is_halted`, also count `user` as queued."""
        for target in (key, key.junction_key) if key else ():
            counts = self._counts[target]
            counts.delay_s += delay_s
            if is_halted:
                counts.stops += not user.is_halted
                if key in user.arrived_at:  # It has not passed the stop line.
                    self._queue_lengths[target] += 1

    def _count_arrival(self, user: RoadUser, key: ApproachKey) -> None:
        """Count the arrival of `user` at `key` and at its junction, once each."""
        for target in key, key.junction_key:
            if target not in user.arrived_at:
                user.arrived_at.add(target)
                self._counts[target].arrivals += 1

    def _set_approach(self, user: RoadUser, key: ApproachKey | None) -> None:
        """Move `user` to the approach `key`, and count its departure from the previous one.

        A joined signal has several stop lines in a row, which its junction total counts as one.
        """
        previous, user.approach = user.approach, key
        if previous == key:
            return
        if previous:
            user.previous_approach = previous
            is_same_junction = key and key.junction == previous.junction
            for target in (previous,) if is_same_junction else (previous, previous.junction_key):
                user.arrived_at.discard(target)
                self._counts[target].departures += 1
        if key:
            self._count_arrival(user, key)
