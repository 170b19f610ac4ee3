"""The highway task. SUMO moves the cars with its own IDM and detects collisions."""

from itertools import product, starmap
from pathlib import Path

import numpy as np
from numpy.random import Generator

from gyoji.core.arrays import Array, Metrics
from gyoji.core.layout import Layout
from gyoji.core.task import Outcome, Workspace
from gyoji.sumo.build import element, netconvert, write
from gyoji.sumo.connection import SumoConnection
from gyoji.sumo.engine import Setup
from gyoji.sumo.task import SumoTask
from gyoji_scenarios.highway import dynamics
from gyoji_scenarios.highway.belief import sample_driver_pool
from gyoji_scenarios.highway.dynamics import COMMANDED, LANE_CHANGE, NO_ACTION
from gyoji_scenarios.highway.road import (
    ACCELERATION,
    ACTION_COUNT,
    ACTION_SPACE,
    AV,
    BRAKE,
    CAR_LENGTH_M,
    DECELERATION,
    DESIRED_SPEED,
    GOAL_M,
    HEADING,
    HEADWAY,
    LANE,
    LANE_COUNT,
    MIN_GAP,
    NORMAL_DRIVER,
    OBSERVATION_NAMES,
    OBSERVATION_SPACE,
    PLANNER_PARAMS,
    POSITION,
    PRESENT,
    SPEED,
    STEP_S,
    HighwayParams,
    decode_observation,
    encode_observation,
)

_EDGE_ID, _AV_ID, _TYPE_ID = "highway", "av", "driver"
_MARGIN_M = 150.0
_LANE_WIDTH_M = 3.2
_SPEED_LIMIT = 60.0
_NO_CHECKS, _ALL_CHECKS = 0, 31
_WARM_UP_STEPS = 200


class HighwayTask(SumoTask):
    """One AV that observes the other cars' positions and speeds, but not their drivers.

    Args:
        params: The scenario's parameters.
        workspace: Receives the generated SUMO files.
    """

    def __init__(self, params: HighwayParams, workspace: Workspace) -> None:
        super().__init__(params, workspace, STEP_S)
        self.params = params
        self.corridors = {f"lane {lane}": {f"{_EDGE_ID}_{lane}": 0.0} for lane in range(LANE_COUNT)}
        self.layout = Layout(
            agents=(_AV_ID,),
            observation_space=OBSERVATION_SPACE,
            observation_names=OBSERVATION_NAMES,
            action_space=ACTION_SPACE,
            structure={name: np.array([getattr(params, name)]) for name in PLANNER_PARAMS},
        )
        self._setup = _build_setup(workspace.folder)
        self._episode: HighwayEpisode | None = None
        # Run each kernel once without SUMO, so that forked episodes inherit the compiled code.
        rng = np.random.default_rng(0)
        road, drivers, _ = _generate_traffic(params.correlation, rng)
        dynamics.end_sumo_step(road, dynamics.begin_sumo_step(road, NO_ACTION, rng), drivers, rng)

    @property
    def episode(self) -> HighwayEpisode:
        """The running episode, which `reset` creates."""
        assert self._episode is not None
        return self._episode

    def reset(self, seed: int) -> Outcome:
        """Start SUMO and insert the initial traffic for `seed`."""
        self.start(self._setup, seed, self.params.horizon_s)
        self._episode = episode = HighwayEpisode(self.sumo, self.params.correlation, seed)
        observation = encode_observation(episode.road)
        return Outcome(time=self.time, observation=observation, action_mask=episode.action_mask)

    def step(self, action: Array | None) -> Outcome:
        """Simulate one step under `action`, of shape (1,). With None the AV is a normal driver."""
        episode = self.episode
        applied = NO_ACTION if action is None else episode.select_allowed_action(int(action[0]))
        controls = episode.begin_step(applied)
        self.advance(1)
        has_collision = self.sumo.simulation.getCollidingVehiclesNumber() > 0
        is_unsafe = episode.end_step(controls, has_collision)
        success, ended = dynamics.check_goal(episode.road)
        if action is None:
            acceleration = round(np.clip(controls[COMMANDED, AV], -1, 1))
            applied = dynamics.encode_action(int(controls[LANE_CHANGE, AV]), acceleration)
        return Outcome(
            time=self.time,
            observation=encode_observation(episode.road),
            reward_terms={"goal": success, "safety": -self.params.safety_weight * is_unsafe},
            applied_action=applied,
            action_mask=episode.action_mask,
            terminated=bool(ended or has_collision),
            truncated=not self.steps_left,
        )

    def metrics(self) -> Metrics:
        """Return the AV's success, safety and distance, with the metrics of every SUMO task."""
        return {
            "success": float(dynamics.check_goal(self.episode.road)[0]),
            "safe": float(not self.episode.unsafe_step_count),
            "unsafe_steps": self.episode.unsafe_step_count,
            "distance_m": self.episode.road[POSITION, AV],
            **super().metrics(),
        }

    def get_marked_vehicles(self) -> dict[str, str]:
        """Return the AV's id with the kind `av`, which highlights it in a scene."""
        return {_AV_ID: "av"}


class HighwayEpisode:
    """The state of one episode, kept in sync with SUMO's vehicles.

    Args:
        sumo: A simulation that has just started.
        correlation: The correlation between one driver's parameters.
        seed: Seeds the drivers, the entering cars and the acceleration noise.

    Attributes:
        road: The true state, including the driver parameters, with shape (ROW_COUNT, MAX_CARS).
        action_mask: The safe actions in that state, with shape (ACTION_COUNT,).
        unsafe_step_count: The steps so far with hard braking, a slow car or a collision.
    """

    def __init__(self, sumo: SumoConnection, correlation: float, seed: int) -> None:
        self._types, self._vehicle = sumo.vehicletype, sumo.vehicle
        self._rng = np.random.default_rng(seed)
        self.road, self._drivers, self.action_mask = _generate_traffic(correlation, self._rng)
        self.unsafe_step_count = self._inserted_count = 0
        self._vehicle_ids: dict[int, str] = {}
        self._sync_vehicles()

    def select_allowed_action(self, action: int) -> int:
        """Return `action` if the mask allows it, and otherwise the nearest allowed action.

        The fallback first reduces the acceleration, then drops the lane change, and finally brakes.
        """
        if self.action_mask[action]:
            return action
        lane_change, acceleration = dynamics.decode_action(action)
        changes = lane_change, int(self.road[HEADING, AV])
        fallbacks = starmap(dynamics.encode_action, product(changes, range(acceleration, -2, -1)))
        return next((fallback for fallback in fallbacks if self.action_mask[fallback]), BRAKE)

    def begin_step(self, action: int) -> Array:
        """Send the new lane changes, and the AV's speed under `action`, to SUMO.

        Returns:
            The controls of this step, with shape (3, MAX_CARS).
        """
        road, vehicle = self.road, self._vehicle
        controls = dynamics.begin_sumo_step(road, action, self._rng)
        for car, vehicle_id in self._vehicle_ids.items():
            if (lane_change := controls[LANE_CHANGE, car]) and not road[HEADING, car]:
                vehicle.changeLane(vehicle_id, int(road[LANE, car] + lane_change), STEP_S)
        speed = max(road[SPEED, AV] + controls[COMMANDED, AV] * STEP_S, 0.0)
        vehicle.setSpeedMode(_AV_ID, _ALL_CHECKS if action == NO_ACTION else _NO_CHECKS)
        vehicle.setSpeed(_AV_ID, -1 if action == NO_ACTION else speed)  # -1 selects SUMO's IDM.
        return controls

    def end_step(self, controls: Array, has_collision: bool) -> bool:
        """Read SUMO's step into `road`, then apply noise, and remove and insert cars.

        Args:
            controls: The result of `begin_step`, with shape (3, MAX_CARS). It receives the
                accelerations that SUMO applied, in m/s².
            has_collision: Whether SUMO detected a collision.

        Returns:
            Whether the step was unsafe.
        """
        road, vehicle, previous_speeds = self.road, self._vehicle, self.road[SPEED].copy()
        for car, vehicle_id in self._vehicle_ids.items():
            x, y = vehicle.getPosition(vehicle_id)
            lane = round(2 * (y / _LANE_WIDTH_M + LANE_COUNT - 0.5)) / 2
            road[HEADING, car] = 2 * (lane - road[LANE, car]) if lane % 1 else 0
            road[POSITION, car], road[LANE, car] = x, lane
            road[SPEED, car] = vehicle.getSpeed(vehicle_id)
        controls[COMMANDED] = (road[SPEED] - previous_speeds) / STEP_S
        is_unsafe = dynamics.end_sumo_step(road, controls, self._drivers, self._rng) | has_collision
        self.unsafe_step_count += is_unsafe
        # SUMO's IDM is deterministic, so the noisy speeds are written back.
        for car, vehicle_id in self._vehicle_ids.items():
            vehicle.setPreviousSpeed(vehicle_id, float(road[SPEED, car]))
        self._sync_vehicles()
        dynamics.fill_action_mask(road, self.action_mask)
        return is_unsafe

    def _sync_vehicles(self) -> None:
        present = np.flatnonzero(self.road[PRESENT]).tolist()
        for car in sorted(self._vehicle_ids.keys() - present):
            self._vehicle.remove(self._vehicle_ids.pop(car))
        for car in sorted(present - self._vehicle_ids.keys()):
            self._insert_vehicle(car)

    def _insert_vehicle(self, car: int) -> None:
        column, types, vehicle = self.road[:, car].tolist(), self._types, self._vehicle
        vehicle_id = self._vehicle_ids[car] = _AV_ID if car == AV else f"car{self._inserted_count}"
        self._inserted_count += 1
        # SUMO's IDM computes sqrt(a × b) only when a type is created, so set them before the copy.
        types.setAccel(_TYPE_ID, column[ACCELERATION])
        types.setDecel(_TYPE_ID, column[DECELERATION])
        types.setTau(_TYPE_ID, column[HEADWAY])
        types.setMinGap(_TYPE_ID, column[MIN_GAP])
        types.copy(_TYPE_ID, vehicle_id)
        # Without an arrival speed, a car above its desired speed brakes for the end of the edge.
        vehicle.add(vehicle_id, _EDGE_ID, vehicle_id, arrivalSpeed=str(_SPEED_LIMIT))
        vehicle.setSpeedFactor(vehicle_id, column[DESIRED_SPEED] / _SPEED_LIMIT)
        vehicle.setLaneChangeMode(vehicle_id, _NO_CHECKS)
        vehicle.moveTo(vehicle_id, f"{_EDGE_ID}_{column[LANE]:.0f}", column[POSITION] + _MARGIN_M)
        vehicle.setPreviousSpeed(vehicle_id, column[SPEED], 0)


def _generate_traffic(correlation: float, rng: Generator) -> tuple[Array, Array, Array]:
    """Sample the initial traffic with `rng`, from the driver prior with the given `correlation`.

    Returns:
        The state after the warm-up, with the AV at position 0 and shape (ROW_COUNT, MAX_CARS); the
        driver pool, flattened from (count, DRIVER_ROWS); and the action mask, with shape
        (ACTION_COUNT,).
    """
    drivers = sample_driver_pool(correlation, rng).ravel()
    road, mask = decode_observation(np.zeros(len(OBSERVATION_NAMES))), np.ones(ACTION_COUNT, bool)
    road[SPEED, AV] = NORMAL_DRIVER[0]
    dynamics.run_warm_up(road, drivers, rng, _WARM_UP_STEPS)
    road[POSITION] -= road[POSITION, AV] * road[PRESENT]
    dynamics.fill_action_mask(road, mask)
    return road, drivers, mask


def _build_setup(directory: Path) -> Setup:
    """Write a straight road and its vehicle type to `directory`, and return the SUMO setup.

    The x coordinate equals the AV's distance in m. The road has a margin at each end.
    """
    nodes = [
        element("node", id="start", x=-_MARGIN_M, y=0),
        element("node", id="end", x=GOAL_M + _MARGIN_M, y=0),
    ]
    lanes = {"numLanes": LANE_COUNT, "speed": _SPEED_LIMIT, "width": _LANE_WIDTH_M}
    edge = element("edge", id=_EDGE_ID, from_="start", to="end", **lanes)
    vehicle_type = element(
        "vType",
        id=_TYPE_ID,
        carFollowModel="IDM",
        stepping=STEP_S,
        length=CAR_LENGTH_M,
        maxSpeed=_SPEED_LIMIT,
        speedDev=0,
        emergencyDecel=dynamics.MAX_DECELERATION,
        # SUMO's lane change model would slow cars in preparation, even with changes disabled.
        lcStrategic=-1,
        lcCooperative=-1,
        lcSpeedGain=0,
        lcKeepRight=0,
        lcMaxSpeedLatStanding=_LANE_WIDTH_M,  # Keeps a lane change at two steps at low speed.
    )
    additional = element("additional", vehicle_type, element("route", id=_EDGE_ID, edges=_EDGE_ID))
    return Setup(
        network=netconvert(directory, nodes, [edge]),
        additional=(write(directory / "types.add.xml", additional),),
        step_s=STEP_S,
        options={
            "step-method.ballistic": "true",
            "lanechange.duration": str(2 * STEP_S),
            "lanechange.overtake-right": "true",
            "collision.action": "warn",
            "collision.mingap-factor": "0",
            "precision": "12",  # Types are copied as text, which would round driver parameters.
        },
    )
