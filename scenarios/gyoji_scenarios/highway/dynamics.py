"""Compiled traffic dynamics, shared by the task, the planners' model and the belief update.

A step is `choose_controls`, `move_cars` and `finalize_step`. In the task, SUMO moves the cars.

The functions share these arguments:
    road: The state, with shape (ROW_COUNT, MAX_CARS). `car` and `leader` are column indices.
    neighbors: The nearest car `AHEAD` of and `BEHIND` each car in each lane, or `NO_CAR`, with
        shape (2, MAX_CARS, LANE_COUNT).
    controls: Each car's `LANE_CHANGE` (−1 right, 0, +1 left), and its `COMMANDED` acceleration and
        acceleration `NOISE` in m/s², with shape (3, MAX_CARS).
    drivers: The parameters to sample new drivers from, flattened from shape (count, DRIVER_ROWS).
"""

import math

import numpy as np
from numpy.random import Generator

from gyoji.core.arrays import Array
from gyoji.plan import helper, kernel
from gyoji_scenarios.highway.road import (
    ACCELERATION,
    AV,
    BRAKE,
    CAR_LENGTH_M,
    DECELERATION,
    DESIRED_SPEED,
    DRIVER_ROWS,
    GOAL_M,
    HEADING,
    HEADWAY,
    LANE,
    LANE_COUNT,
    MAX_CARS,
    MIN_GAP,
    OBSERVED_ROWS,
    POLITENESS,
    POSITION,
    PRESENT,
    SAFE_BRAKING,
    SENSOR_RANGE_M,
    SPEED,
    STEP_S,
    THRESHOLD,
)

NO_CAR = -1
NO_ACTION = -1
"""The action under which the AV follows IDM and MOBIL, like the other cars."""
AHEAD, BEHIND = range(2)
LANE_CHANGE, COMMANDED, NOISE = range(3)

MAX_DECELERATION = 8.0
ENTRY_SPEED_STD = 0.5
_MAX_ACCELERATION = 3.0  # That of the most aggressive driver, including noise.
_MAX_AV_SPEED = 45.0
_UNSAFE_DECELERATION, _UNSAFE_SPEED = 4.0, 15.0


@kernel
def allocate_buffers() -> tuple[Array, Array, Array]:
    """Return uninitialized arrays for `neighbors`, `order` and `controls`.

    The shapes are (2, MAX_CARS, LANE_COUNT), (MAX_CARS,) and (3, MAX_CARS).
    """
    neighbors = np.empty((2, MAX_CARS, LANE_COUNT), np.int8)
    return neighbors, np.empty(MAX_CARS, np.int8), np.empty((3, MAX_CARS))


@helper
def _get_lanes(road: Array, car: int) -> tuple[int, int]:
    """Return the indices of the rightmost and the leftmost lane that `car` occupies.

    `road` is the state, with shape (ROW_COUNT, MAX_CARS).
    """
    return int(road[LANE, car]), int(road[LANE, car] + 0.5)


@helper
def compute_gap(road: Array, car: int, leader: int) -> float:
    """Return the bumper-to-bumper distance in m from `car` to `leader`.

    Both are column indices into the state `road`, which has shape (ROW_COUNT, MAX_CARS).
    """
    gap: float = road[POSITION, leader] - road[POSITION, car] - CAR_LENGTH_M
    return gap


@helper
def find_neighbors(road: Array, neighbors: Array, order: Array) -> None:
    """Find the nearest car ahead of and behind each car, in each lane.

    Args:
        road: The state, with shape (ROW_COUNT, MAX_CARS).
        neighbors: Receives the car indices or `NO_CAR`, with shape (2, MAX_CARS, LANE_COUNT).
        order: A buffer for sorting the cars by position, with shape (MAX_CARS,).
    """
    count = 0
    for car in range(MAX_CARS):
        if road[PRESENT, car]:
            index = count
            while index and road[POSITION, order[index - 1]] > road[POSITION, car]:
                order[index] = order[index - 1]
                index -= 1
            order[index] = car
            count += 1
    for side in range(2):
        previous = NO_CAR
        for index in range(count):
            car = order[index if side == BEHIND else count - 1 - index]
            for lane in range(LANE_COUNT):
                neighbors[side, car, lane] = neighbors[side, previous, lane] if index else NO_CAR
            if index:
                right, left = _get_lanes(road, previous)
                neighbors[side, car, right] = neighbors[side, car, left] = previous
            previous = car


@helper
def _compute_desired_gap(road: Array, car: int, leader_speed: float) -> float:
    """Return the desired gap in m of the Intelligent Driver Model (IDM).

    Args:
        road: The state, with shape (ROW_COUNT, MAX_CARS).
        car: The car's column index.
        leader_speed: The speed of its leader, in m/s.
    """
    speed, root_ab = road[SPEED, car], math.sqrt(road[ACCELERATION, car] * road[DECELERATION, car])
    approach_s = (speed - leader_speed) / (2 * root_ab)
    gap: float = road[MIN_GAP, car] + max(0.0, speed * (road[HEADWAY, car] + approach_s))
    return gap


@helper
def _compute_idm(road: Array, car: int, leader: int) -> float:
    """Return the IDM acceleration in m/s² of `car` behind `leader`, which may be `NO_CAR`.

    Both are column indices into the state `road`, which has shape (ROW_COUNT, MAX_CARS).
    """
    factor: float = 1 - (road[SPEED, car] / road[DESIRED_SPEED, car]) ** 4
    if leader != NO_CAR:
        gap = max(compute_gap(road, car, leader), 0.001)
        factor -= (_compute_desired_gap(road, car, road[SPEED, leader]) / gap) ** 2
    # SUMO slows a car to its desired speed in one step, limited by its comfortable deceleration.
    deceleration = max(road[DECELERATION, car], 1.5)
    limit = max((road[DESIRED_SPEED, car] - road[SPEED, car]) / STEP_S, -deceleration)
    return max(float(min(road[ACCELERATION, car] * factor, limit)), -MAX_DECELERATION)


@helper
def compute_acceleration(road: Array, neighbors: Array, car: int) -> float:
    """Return a car's IDM acceleration in m/s² behind its leader.

    During a lane change the result is the minimum over both lanes.

    Args:
        road: The state, with shape (ROW_COUNT, MAX_CARS).
        neighbors: The result of `find_neighbors`, with shape (2, MAX_CARS, LANE_COUNT).
        car: The car's column index.
    """
    right, left = _get_lanes(road, car)
    acceleration = _compute_idm(road, car, neighbors[AHEAD, car, right])
    if left != right:
        acceleration = min(acceleration, _compute_idm(road, car, neighbors[AHEAD, car, left]))
    return acceleration


@helper
def compute_safe_acceleration(road: Array, car: int, leader: int) -> float:
    """Return the highest acceleration in m/s² for one step after which `car` can still stop.

    Args:
        road: The state, with shape (ROW_COUNT, MAX_CARS).
        car: The car's column index.
        leader: The column index of its leader, which is assumed to brake at `MAX_DECELERATION`
            immediately.

    Returns:
        Infinity if `leader` is `NO_CAR`, and minus infinity if no acceleration is safe.
    """
    if leader == NO_CAR:
        return math.inf
    speed, leader_speed = road[SPEED, car], road[SPEED, leader]
    gap, delta_v = compute_gap(road, car, leader), MAX_DECELERATION * STEP_S
    radicand = 8 * gap * MAX_DECELERATION + delta_v * (delta_v - 4 * speed) + 4 * leader_speed**2
    if gap <= 0 or radicand < 0:
        return -math.inf
    limit: float = (math.sqrt(radicand) - delta_v - 2 * speed) / (2 * STEP_S)
    return limit


@helper
def _compute_safe_limit(road: Array, neighbors: Array, car: int) -> float:
    """Return the lowest `compute_safe_acceleration` in m/s² over the lanes that `car` occupies.

    `road` has shape (ROW_COUNT, MAX_CARS), and `neighbors` (2, MAX_CARS, LANE_COUNT).
    """
    right, left = _get_lanes(road, car)
    limit = compute_safe_acceleration(road, car, neighbors[AHEAD, car, right])
    if left != right:
        limit = min(limit, compute_safe_acceleration(road, car, neighbors[AHEAD, car, left]))
    return limit


@helper
def choose_lane_change(road: Array, neighbors: Array, car: int, acceleration: float) -> int:
    """Return the lane change (−1, 0 or +1) that MOBIL selects for a car.

    The car's gain in acceleration must outweigh the followers' loss. A change in progress always
    continues.

    Args:
        road: The state, with shape (ROW_COUNT, MAX_CARS).
        neighbors: The result of `find_neighbors`, with shape (2, MAX_CARS, LANE_COUNT).
        car: The car's column index.
        acceleration: Its acceleration without a lane change, in m/s².
    """
    if road[HEADING, car]:
        return int(road[HEADING, car])
    lane, best_change, best_gain = int(road[LANE, car]), 0, road[THRESHOLD, car]
    for change in (-1, 1):
        target_lane = lane + change
        if not 0 <= target_lane < LANE_COUNT:
            continue
        leader, follower = neighbors[AHEAD, car, target_lane], neighbors[BEHIND, car, target_lane]
        new_acceleration, follower_gain = _compute_idm(road, car, leader), 0.0
        if new_acceleration < -road[SAFE_BRAKING, car]:
            continue
        if follower != NO_CAR:
            imposed = _compute_idm(road, follower, car)
            if imposed < -road[SAFE_BRAKING, car]:
                continue
            follower_gain += imposed - _compute_idm(road, follower, leader)
        old_follower = neighbors[BEHIND, car, lane]
        if old_follower != NO_CAR:
            unblocked = _compute_idm(road, old_follower, neighbors[AHEAD, car, lane])
            follower_gain += unblocked - _compute_idm(road, old_follower, car)
        gain = new_acceleration - acceleration + road[POLITENESS, car] * follower_gain
        if gain > best_gain:
            best_change, best_gain = change, gain
    return best_change


@helper
def _cancel_conflicting_changes(road: Array, changes: Array) -> None:
    """Cancel one of any two new lane changes into the same gap.

    The rear car's change is canceled, or the front car's if the rear car is the AV.

    Args:
        road: The state, with shape (ROW_COUNT, MAX_CARS).
        changes: Each car's lane change, with shape (MAX_CARS,). It is modified in place.
    """
    for car in range(MAX_CARS):
        if not changes[car] or road[HEADING, car]:
            continue
        for other in range(car):
            same_target = road[LANE, other] + changes[other] == road[LANE, car] + changes[car]
            if same_target and changes[car] and changes[other] and not road[HEADING, other]:
                is_ahead = road[POSITION, car] > road[POSITION, other]
                front, rear = (car, other) if is_ahead else (other, car)
                desired_gap = _compute_desired_gap(road, rear, road[SPEED, front])
                if compute_gap(road, rear, front) < desired_gap:
                    changes[front if rear == AV else rear] = 0


@helper
def _sample_noise(
    road: Array, neighbors: Array, car: int, acceleration: float, rng: Generator
) -> float:
    """Sample triangular acceleration noise in m/s², within ± half of IDM's maximum acceleration.

    Positive noise is clipped so that its sum with `acceleration` (m/s²) is safe for `car`. `road`
    has shape (ROW_COUNT, MAX_CARS), and `neighbors` (2, MAX_CARS, LANE_COUNT).
    """
    noise: float = (rng.random() - rng.random()) * road[ACCELERATION, car] / 2
    if noise > 0:
        return min(noise, max(_compute_safe_limit(road, neighbors, car) - acceleration, 0.0))
    return noise


@helper
def compute_av_limit(road: Array, neighbors: Array, lane_change: int) -> float:
    """Return the AV's highest safe acceleration in m/s².

    Args:
        road: The state, with shape (ROW_COUNT, MAX_CARS).
        neighbors: The result of `find_neighbors`, with shape (2, MAX_CARS, LANE_COUNT).
        lane_change: −1, 0 or +1. If this change is not allowed, the result is minus infinity.
    """
    to_max_speed = float(_MAX_AV_SPEED - road[SPEED, AV]) / STEP_S
    limit = min(_compute_safe_limit(road, neighbors, AV), to_max_speed)
    if road[HEADING, AV] or not lane_change:
        return limit if lane_change == road[HEADING, AV] else -math.inf
    lane = int(road[LANE, AV]) + lane_change
    if not 0 <= lane < LANE_COUNT:
        return -math.inf
    follower = neighbors[BEHIND, AV, lane]
    if follower != NO_CAR and compute_safe_acceleration(road, follower, AV) < _MAX_ACCELERATION:
        return -math.inf
    return min(limit, compute_safe_acceleration(road, AV, neighbors[AHEAD, AV, lane]))


@helper
def encode_action(lane_change: int, acceleration: int) -> int:
    """Return the action for `lane_change` and `acceleration` (m/s²), each −1, 0 or +1."""
    return 3 * (lane_change + 1) + acceleration + 1


@helper
def decode_action(action: int) -> tuple[int, int]:
    """Return the lane change and the acceleration (m/s²) of `action`, which must not be `BRAKE`."""
    return action // 3 - 1, action % 3 - 1


@helper
def choose_controls(
    road: Array, neighbors: Array, action: int, rng: Generator, controls: Array
) -> None:
    """Compute every car's lane change, acceleration and noise for the next step.

    The cars other than the AV follow IDM and MOBIL.

    Args:
        road: The state, with shape (ROW_COUNT, MAX_CARS).
        neighbors: The result of `find_neighbors`, with shape (2, MAX_CARS, LANE_COUNT).
        action: The AV's action, or `NO_ACTION`. `BRAKE` completes a lane change in progress.
        rng: The random generator for the acceleration noise.
        controls: Receives the result, with shape (3, MAX_CARS).
    """
    for car in range(MAX_CARS):
        lane_change, acceleration, noise = 0, 0.0, 0.0
        if car == AV and action == BRAKE:
            lane_change, limit = int(road[HEADING, AV]), _compute_safe_limit(road, neighbors, AV)
            acceleration = max(min(limit, -2.0), -MAX_DECELERATION)
        elif car == AV and action != NO_ACTION:
            lane_change, acceleration = decode_action(action)
        elif road[PRESENT, car]:
            acceleration = compute_acceleration(road, neighbors, car)
            lane_change = choose_lane_change(road, neighbors, car, acceleration)
            noise = _sample_noise(road, neighbors, car, acceleration, rng)
        controls[LANE_CHANGE, car], controls[NOISE, car] = lane_change, noise
        controls[COMMANDED, car] = max(acceleration, -road[SPEED, car] / STEP_S)
    _cancel_conflicting_changes(road, controls[LANE_CHANGE])


@helper
def move_cars(road: Array, controls: Array) -> None:
    """Advance the cars by one step at constant acceleration, as SUMO does.

    Args:
        road: The state, with shape (ROW_COUNT, MAX_CARS). It is modified in place.
        controls: The result of `choose_controls`, with shape (3, MAX_CARS).
    """
    for car in range(MAX_CARS):
        road[POSITION, car] += (road[SPEED, car] + controls[COMMANDED, car] * STEP_S / 2) * STEP_S
        road[SPEED, car] += controls[COMMANDED, car] * STEP_S
        road[LANE, car] += controls[LANE_CHANGE, car] / 2
        road[HEADING, car] = controls[LANE_CHANGE, car] - road[HEADING, car]


@helper
def finalize_step(road: Array, controls: Array, drivers: Array, rng: Generator) -> bool:
    """Apply the acceleration noise, remove out-of-range cars, and try to insert one.

    Args:
        road: The state, with shape (ROW_COUNT, MAX_CARS). It is modified in place.
        controls: The result of `choose_controls`, with shape (3, MAX_CARS).
        drivers: The driver pool, flattened from shape (count, DRIVER_ROWS).
        rng: The random generator for the new car.

    Returns:
        Whether the step was unsafe: a car braked harder than 4 m/s² or is slower than 15 m/s.
    """
    is_unsafe, free_slot = False, NO_CAR
    for car in range(MAX_CARS):
        if not road[PRESENT, car]:
            # A slot stays empty for one step, so that observers can tell its occupants apart.
            free_slot = car if free_slot == NO_CAR else free_slot
            continue
        road[SPEED, car] = max(road[SPEED, car] + controls[NOISE, car] * STEP_S, 0.0)
        if controls[COMMANDED, car] < -_UNSAFE_DECELERATION or road[SPEED, car] < _UNSAFE_SPEED:
            is_unsafe = True
        if abs(road[POSITION, car] - road[POSITION, AV]) > SENSOR_RANGE_M:
            for row in range(OBSERVED_ROWS):
                road[row, car] = 0.0
    if free_slot != NO_CAR:
        _insert_car(road, free_slot, drivers, rng)
    return is_unsafe


@helper
def assign_driver(road: Array, car: int, drivers: Array, rng: Generator) -> None:
    """Set a car's hidden rows to the parameters of a randomly selected driver.

    Args:
        road: The state, with shape (ROW_COUNT, MAX_CARS). It is modified in place.
        car: The car's column index.
        drivers: The driver pool, flattened from shape (count, DRIVER_ROWS).
        rng: The random generator.
    """
    offset = int(rng.random() * (len(drivers) // DRIVER_ROWS)) * DRIVER_ROWS
    for row in range(DRIVER_ROWS):
        road[OBSERVED_ROWS + row, car] = drivers[offset + row]


@helper
def _insert_car(road: Array, car: int, drivers: Array, rng: Generator) -> None:
    """Insert `car` in the lane with the largest gap, if that exceeds the follower's desired gap.

    A car that is faster than the AV enters behind it, and a slower one ahead.

    Args:
        road: The state, with shape (ROW_COUNT, MAX_CARS). It is modified in place.
        car: The index of a free column.
        drivers: The driver pool, flattened from shape (count, DRIVER_ROWS).
        rng: The random generator for the driver, the speed and ties between lanes.
    """
    assign_driver(road, car, drivers, rng)
    road[SPEED, car] = speed = road[DESIRED_SPEED, car] + ENTRY_SPEED_STD * rng.standard_normal()
    enters_behind = speed > road[SPEED, AV]
    position = road[POSITION, AV] + (-SENSOR_RANGE_M if enters_behind else SENSOR_RANGE_M)
    best_lane, best_gap, first_lane = -1, 0.0, int(rng.random() * LANE_COUNT)
    for offset in range(LANE_COUNT):
        lane = (first_lane + offset) % LANE_COUNT
        nearest, gap, desired_gap = NO_CAR, math.inf, 0.0
        for other in range(MAX_CARS):
            clearance = abs(road[POSITION, other] - position) - CAR_LENGTH_M
            if road[PRESENT, other] and abs(road[LANE, other] - lane) < 1 and clearance < gap:
                nearest, gap = other, clearance
        if nearest != NO_CAR:
            rear, front = (car, nearest) if enters_behind else (nearest, car)
            desired_gap = _compute_desired_gap(road, rear, road[SPEED, front])
        if gap > max(desired_gap, best_gap):
            best_lane, best_gap = lane, gap
    if best_lane < 0:
        road[SPEED, car] = 0.0
    else:
        road[PRESENT, car], road[POSITION, car], road[LANE, car] = 1.0, position, best_lane


@helper
def check_goal(road: Array) -> tuple[bool, bool]:
    """Return whether the AV reached the last lane by `GOAL_M`, and whether the episode ended.

    `road` is the state, with shape (ROW_COUNT, MAX_CARS).
    """
    is_past_goal = road[POSITION, AV] > GOAL_M
    success = road[LANE, AV] == LANE_COUNT - 1 and not is_past_goal
    return success, success or is_past_goal


@kernel
def fill_action_mask(road: Array, allowed: Array) -> None:
    """Compute the mask of the actions that cannot cause a collision. `BRAKE` is always allowed.

    Args:
        road: The state, with shape (ROW_COUNT, MAX_CARS).
        allowed: Receives the mask, with shape (ACTION_COUNT,).
    """
    neighbors, order, _ = allocate_buffers()
    find_neighbors(road, neighbors, order)
    for lane_change in range(-1, 2):
        limit = compute_av_limit(road, neighbors, lane_change)
        for acceleration in range(-1, 2):
            allowed[encode_action(lane_change, acceleration)] = acceleration <= limit
    allowed[BRAKE] = True


@kernel
def begin_sumo_step(road: Array, action: int, rng: Generator) -> Array:
    """Return the controls for the next step, with shape (3, MAX_CARS).

    Args:
        road: The state, with shape (ROW_COUNT, MAX_CARS).
        action: The AV's action, or `NO_ACTION`.
        rng: The random generator for the acceleration noise.
    """
    neighbors, order, controls = allocate_buffers()
    find_neighbors(road, neighbors, order)
    choose_controls(road, neighbors, action, rng, controls)
    return controls


@kernel
def end_sumo_step(road: Array, controls: Array, drivers: Array, rng: Generator) -> bool:
    """Run `finalize_step` as compiled code, and return whether the step was unsafe.

    Args:
        road: The state, with shape (ROW_COUNT, MAX_CARS). It is modified in place.
        controls: The result of `choose_controls`, with shape (3, MAX_CARS).
        drivers: The driver pool, flattened from shape (count, DRIVER_ROWS).
        rng: The random generator for the new car.
    """
    return finalize_step(road, controls, drivers, rng)


@kernel
def run_warm_up(road: Array, drivers: Array, rng: Generator, min_steps: int) -> None:
    """Populate the road with cars by simulating it while the AV keeps its lane.

    Args:
        road: The state, with shape (ROW_COUNT, MAX_CARS). It is modified in place.
        drivers: The driver pool, flattened from shape (count, DRIVER_ROWS).
        rng: The random generator for new cars and the acceleration noise.
        min_steps: The minimum step count. The run then continues until no lane change is in
            progress.
    """
    neighbors, order, controls = allocate_buffers()
    is_changing = False
    while min_steps > 0 or is_changing:
        find_neighbors(road, neighbors, order)
        choose_controls(road, neighbors, NO_ACTION, rng, controls)
        controls[LANE_CHANGE, AV] = 0
        move_cars(road, controls)
        finalize_step(road, controls, drivers, rng)
        min_steps, is_changing = min_steps - 1, False
        for car in range(MAX_CARS):
            is_changing = is_changing or road[HEADING, car] != 0
