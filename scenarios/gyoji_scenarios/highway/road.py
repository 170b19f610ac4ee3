"""The definition of the highway: its parameters, state layout and spaces. Imports no numba.

The state, called `road` throughout the package, is an array of shape (ROW_COUNT, MAX_CARS) with one
row per state variable and one column per car slot. Column 0 is the AV. Units are SI.
"""

import numpy as np
from pydantic import Field, field_validator

from gyoji.core.arrays import Array
from gyoji.core.errors import InvalidInputError
from gyoji.core.spaces import Box, Discrete
from gyoji.sumo.params import MIN_HORIZON_S, Decision, SumoParams

STEP_S = 0.75
LANE_COUNT = 4
GOAL_M = 1000.0
SENSOR_RANGE_M = 50.0
"""Cars exist only within this distance ahead of and behind the AV."""
CAR_LENGTH_M = 4.8
MAX_CARS = 11
AV = 0

# Observed rows. POSITION is that of the front bumper. A lane change takes two steps: after the
# first, LANE is halfway between two lanes and HEADING is +1 (left) or −1 (right).
PRESENT, POSITION, LANE, SPEED, HEADING = range(5)
# Hidden rows: the driver's IDM and MOBIL parameters.
DESIRED_SPEED, HEADWAY, MIN_GAP, ACCELERATION, DECELERATION = range(5, 10)
POLITENESS, SAFE_BRAKING, THRESHOLD = range(10, 13)
OBSERVED_ROWS, DRIVER_ROWS = 5, 8
ROW_COUNT = OBSERVED_ROWS + DRIVER_ROWS

TIMID_DRIVER = np.array([27.8, 2.0, 4.0, 0.8, 1.0, 1.0, 1.0, 0.2])
AGGRESSIVE_DRIVER = np.array([38.9, 1.0, 0.0, 2.0, 3.0, 0.0, 3.0, 0.0])
NORMAL_DRIVER = np.array([33.3, 1.5, 2.0, 1.4, 2.0, 0.5, 2.0, 0.1])

BRAKE = 9
ACTION_COUNT = 10
ACTION_SPACE = Discrete(n=ACTION_COUNT)

_CAR_FEATURES = ("present", "ahead_m", "lane", "speed", "heading")
OBSERVATION_NAMES = (
    *("distance_m", "lane", "speed", "heading"),
    *(f"car{car}_{name}" for car in range(1, MAX_CARS) for name in _CAR_FEATURES),
)
_CAR_LOW, _CAR_HIGH = (0, -SENSOR_RANGE_M, 0, 0, -1), (1, SENSOR_RANGE_M, LANE_COUNT - 1, 60, 1)
OBSERVATION_SPACE = Box(
    shape=(len(OBSERVATION_NAMES),),
    low=(0, 0, 0, -1, *_CAR_LOW * (MAX_CARS - 1)),
    high=(GOAL_M + 100, LANE_COUNT - 1, 60, 1, *_CAR_HIGH * (MAX_CARS - 1)),
)

PLANNER_PARAMS = ("safety_weight", "correlation", "search_iterations")
"""The parameters that a planner receives in `structure`."""


class HighwayParams(SumoParams):
    """The parameters of `highway`, where the AV must reach the fourth lane within 1,000 m.

    The AV starts in the first lane, and cannot observe the other drivers' parameters.
    """

    REWARD_TERMS = ("goal", "safety")

    safety_weight: float = Field(
        1.0, ge=0, le=1000, description="The cost of a step with hard braking or a slow car."
    )
    correlation: float = Field(
        0.75, ge=0, le=1, description="The correlation between one driver's eight parameters."
    )
    search_iterations: int = Field(
        1000, ge=1, le=100_000, description="A planner's iterations if the request has no budget."
    )
    decision_s: Decision = STEP_S
    horizon_s: float = Field(
        75.0, ge=MIN_HORIZON_S, le=600, description="The maximum episode duration in seconds."
    )
    reward: str | dict[str, float] = Field({"goal": 1.0, "safety": 1.0})

    @field_validator("decision_s")
    @classmethod
    def _check_decision_interval(cls, decision_s: float) -> float:
        if decision_s != STEP_S:
            raise ValueError(f"must be {STEP_S}: the action mask is safe only for that interval")
        return decision_s


def check_observation(observation: Array, name: str = "observation") -> Array:
    """Validate and return `observation`, which must have shape (len(OBSERVATION_NAMES),).

    The validation is required because kernels use its lanes as indices without bounds checks.

    Raises:
        InvalidInputError: If it describes an impossible state. The message starts with `name`.
    """
    row = OBSERVATION_SPACE.check_action(observation, (), name)
    road = decode_observation(row)
    has_wrong_heading = abs(road[HEADING]) != (road[LANE] % 1 != 0)
    if (road[PRESENT] % 1).any() or (road[LANE] % 0.5).any() or has_wrong_heading.any():
        raise InvalidInputError(
            f"{name}: `present` must be 0 or 1, and each car either in an integer `lane` with the "
            "`heading` 0, or halfway between two lanes with the `heading` -1 or 1"
        )
    return row


def encode_observation(road: Array) -> Array:
    """Return the observed rows of `road` as a float32 vector, with positions relative to the AV.

    `road` has shape (ROW_COUNT, MAX_CARS), and the result (len(OBSERVATION_NAMES),).
    """
    cars = road[:OBSERVED_ROWS].T.copy()
    cars[1:, POSITION] -= road[POSITION, AV]
    return (cars * cars[:, [PRESENT]]).ravel()[1:].astype(np.float32)


def decode_observation(observation: Array) -> Array:
    """Return the state that `observation` describes, with `NORMAL_DRIVER` in every car.

    `observation` has shape (len(OBSERVATION_NAMES),), and the result (ROW_COUNT, MAX_CARS).
    """
    road = np.empty((ROW_COUNT, MAX_CARS))
    road[:OBSERVED_ROWS] = np.append(1.0, observation).reshape(MAX_CARS, OBSERVED_ROWS).T
    road[POSITION, 1:] += road[POSITION, AV]
    road[:OBSERVED_ROWS] *= road[PRESENT]
    road[OBSERVED_ROWS:] = NORMAL_DRIVER[:, None]
    return road
