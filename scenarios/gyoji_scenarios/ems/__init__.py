"""Corridor clearance: an AV opens a gap for an ambulance at a signal."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from numpy.random import Generator
from pydantic import Field, model_validator

from gyoji.core.policy import Decision, Policy, Query
from gyoji.core.scenario import Recipe, Scenario
from gyoji.core.task import Workspace
from gyoji.traffic.task import TrafficTask
from gyoji.traffic.terms import get_reward_names, list_features
from gyoji.traffic.vehicles import create_acceleration_space
from gyoji_scenarios.ems.agents import MAX_ACCELERATION, EmsAgents
from gyoji_scenarios.ems.road import CYCLE_S, EmsRoad, InitialConditions
from gyoji_scenarios.vehicles.demand import CAR_LENGTH_M
from gyoji_scenarios.vehicles.road import DELAY_METRICS, Horizon, RoadParams
from gyoji_scenarios.vehicles.rules import (
    clip_action,
    compute_stopping_acceleration,
    create_rule_card,
    get_columns,
)

_MAX_QUEUE_LENGTH = 35
_OBSERVATIONS = ("leader", "ems", "signal")
_FEATURES = list_features(EmsAgents, *_OBSERVATIONS)
_Count = Annotated[int, Field(ge=1, le=_MAX_QUEUE_LENGTH)]


class EmsParams(RoadParams):
    """The parameters of `ems`.

    Queue positions count from 1 at the stop line. A null value is sampled for each episode.
    """

    REWARD_TERMS = get_reward_names(EmsAgents)
    PERCEPTION = (*RoadParams.PERCEPTION, "hears_signal")

    ems_place: _Count | None = Field(
        None, description="The EMS vehicle's position in the right queue; null samples 4 to 20."
    )
    av_place: _Count | None = Field(
        None, description="The AV's position in the left queue; null samples 1 to 25."
    )
    right_queue: _Count | None = Field(
        None, description="The vehicle count of the right queue; null samples 20 to 30."
    )
    left_queue: _Count | None = Field(
        None, description="The vehicle count of the left queue; null samples 20 to 30."
    )
    inflow_vph: float | None = Field(
        None,
        ge=0,
        le=3600,
        description="The left lane's inflow in vehicles per hour; null samples 600 to 1,200.",
    )
    cycle_point_s: int | None = Field(
        None,
        ge=0,
        lt=CYCLE_S,
        description="The initial seconds since the green began; null samples the whole cycle.",
    )
    hears_signal: bool = Field(True, description="Whether the AV observes the signal's state.")
    horizon_s: Horizon = 300.0
    reward: str | dict[str, float] = Field({"ems_waiting": 1.0, "speed": 0.05})

    @model_validator(mode="after")
    def _check_positions(self) -> Self:
        for position, queue in (("ems_place", "right_queue"), ("av_place", "left_queue")):
            if (getattr(self, position) or 1) > (getattr(self, queue) or _MAX_QUEUE_LENGTH):
                raise ValueError(f"{position}: must be at most {queue}, {getattr(self, queue)}")
        return self

    def sample_conditions(self, rng: Generator) -> InitialConditions:
        """Return an episode's initial conditions, with the null parameters sampled using `rng`.

        Every value is sampled even if it is set, so that setting one does not change the others.
        """
        ems, av, right, left, inflow, point = rng.integers(
            (4, 1, 20, 20, 600, 0), (20, 25, 30, 30, 1200, CYCLE_S - 1), endpoint=True
        ).tolist()
        ems = self.ems_place or min(ems, self.right_queue or ems)
        av = self.av_place or min(av, self.left_queue or av)
        return InitialConditions(
            ems_position=ems,
            av_position=av,
            right_queue=self.right_queue or max(right, ems),
            left_queue=self.left_queue or max(left, av),
            inflow_vph=inflow if self.inflow_vph is None else self.inflow_vph,
            cycle_point_s=point if self.cycle_point_s is None else self.cycle_point_s,
        )


def create_task(_: Scenario, params: EmsParams, workspace: Workspace) -> TrafficTask[EmsAgents]:
    """Return the task for `params`, with its network built in `workspace`."""
    road = EmsRoad(workspace.folder, params.horizon_s, params.sample_conditions)
    agents = EmsAgents(road, params.decision_s, params.hears_signal)
    return TrafficTask(params, workspace, road, agents, _OBSERVATIONS, [DELAY_METRICS])


def compute_split_ratio(wave_speed: float, traffic_speed: float, ems_speed: float) -> float:
    """Return the ratio of the split point's to the EMS vehicle's distance from the stop line.

    Args:
        wave_speed: The speed at which the queue's discharge wave moves upstream, in m/s.
        traffic_speed: The speed of the discharged traffic, in m/s.
        ems_speed: The EMS vehicle's free speed, in m/s.
    """
    wave, traffic = 1 / wave_speed, 1 / traffic_speed
    return (wave + traffic) / (wave + 2 * traffic - 1 / ems_speed)


@dataclass(frozen=True)
class QueueSplit(Policy):
    """Holds the left queue at a point from shock-wave theory, until the EMS vehicle has merged."""

    card = create_rule_card(
        "queue-split",
        "Stops the left lane at a split point computed by shock-wave theory.",
        "ems",
        _FEATURES,
        create_acceleration_space(MAX_ACCELERATION),
    )

    split_ratio: float = compute_split_ratio(wave_speed=5.0, traffic_speed=12.0, ems_speed=13.9)
    margin_m: float = 14.0
    """Added to the theoretical point, which assumes vehicles of zero length."""
    max_lead_m: float = 80.0
    """An AV that is further ahead of the EMS vehicle than this does not stop."""
    deceleration: float = 1.5

    def act(self, query: Query) -> Decision:
        """Return the acceleration in m/s² for each row of `query`, with shape (rows, 1).

        While the EMS vehicle is blocked, the AV brakes to stop at the split point, or immediately
        if it has passed that point.
        """
        columns = get_columns(query, _FEATURES)
        distance_m, lead_m = columns["distance_m"], columns["ems_behind_m"]
        ems_distance_m = distance_m - columns["ems_ahead_m"] + lead_m - CAR_LENGTH_M
        to_split_m = distance_m - (self.split_ratio * ems_distance_m + self.margin_m)
        holding = compute_stopping_acceleration(to_split_m, columns["speed"], self.deceleration)
        is_holding = (columns["ems_stuck"] > 0) & (lead_m < self.max_lead_m)
        return Decision(clip_action(np.where(is_holding, holding, np.inf), MAX_ACCELERATION))


_TRAINING_HORIZON_S = 200

_RECIPES = (
    Recipe(
        algo="cmaes",
        decisions=16 * 10 * 6 * _TRAINING_HORIZON_S,
        params={"horizon_s": _TRAINING_HORIZON_S},
        hyper={
            "inputs": ("speed", "ems_ahead_m", "ems_behind_m", "ems_relative_speed"),
            "input_centre": 0,
            "input_scale": (5, 4, 30, 1.5),
            "output_scale": 1,
            "sigma": 0.6,
            "episodes": 6,
            "validations": 4,
            "validation_episodes": 24,
            "scoring_episodes": 20,
        },
    ),
)

ems = Scenario(
    id="ems",
    description="An AV opens a gap so that an ambulance can leave a slow queue at a signal.",
    family="ems",
    params=EmsParams,
    task=create_task,
    objective={"ems_travel_s": -1.0, "delay_s": -0.1, "collisions": -1000.0},
    recipes=_RECIPES,
    shipped={"pretrained-ems": Path(__file__).parent / "pretrained"},
    baselines=(QueueSplit(),),
)
