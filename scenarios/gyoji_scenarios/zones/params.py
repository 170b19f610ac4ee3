"""The parameters of `zones`, including the JSON form of a custom graph, and its spaces."""

from collections import Counter
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from gyoji.core.layout import Layout
from gyoji.core.params import StrictModel
from gyoji.core.spaces import Box, Discrete, Mixed
from gyoji.sumo.params import Decision, Horizon, SumoParams

CHOICE_COUNT = 8
"""The maximum number of neighbors of a zone. It is fixed so that one policy runs on any map."""
MAX_AGENTS = 2000
MAX_ZONES = 10_000
MAX_STEPS = 100_000

ZONE_FEATURES = ("narrowness", "heads", "fullness", "full")
AGENT_FEATURES = (*ZONE_FEATURES, "deciding", "distance", "clock", "rank", "crowding")
CHOICE_FEATURES = (*ZONE_FEATURES, "detour", "roomy_detour", "goal", "back")
FEATURE_NAMES = (
    *AGENT_FEATURES,
    *(f"choice{choice}.{name}" for choice in range(CHOICE_COUNT) for name in CHOICE_FEATURES),
)
CHOICE_COLUMNS = np.arange(len(AGENT_FEATURES), len(FEATURE_NAMES)).reshape(CHOICE_COUNT, -1)
"""The observation columns of each choice, with shape (CHOICE_COUNT, len(CHOICE_FEATURES))."""
OBSERVATION_SPACE = Box(shape=(len(FEATURE_NAMES),))
ACTION_SPACE = Mixed(choice=Discrete(n=CHOICE_COUNT), values=Box(shape=(1,), low=0.0, high=1.0))

Name = Annotated[str, Field(min_length=1, max_length=100)]
Coordinate = Annotated[float, Field(ge=-1e6, le=1e6)]


class ZoneSpec(StrictModel):
    """One zone of a custom graph."""

    id: Name
    capacity: int | None = Field(
        None,
        ge=1,
        le=MAX_AGENTS,
        description="The load above which the zone is congested; null for no limit.",
    )
    crossing: int = Field(1, ge=1, le=1000, description="The steps to cross the zone at pace 0.")
    at: tuple[Coordinate, Coordinate] | None = Field(
        None, description="The zone's position on the map, in m."
    )


class GraphSpec(StrictModel):
    """A custom graph of zones."""

    zones: list[ZoneSpec] = Field(min_length=2, max_length=MAX_ZONES)
    links: list[tuple[Name, Name]] = Field(min_length=1, max_length=CHOICE_COUNT * MAX_ZONES)
    directed: bool = Field(
        False, description="Whether a link leads only from its first zone to its second."
    )
    trips: list[tuple[Name, Name]] = Field(
        [],
        max_length=MAX_AGENTS,
        description="(start, goal) pairs, assigned cyclically; if empty, trips are random.",
    )

    @model_validator(mode="after")
    def _check_zone_ids(self) -> Self:
        id_counts = Counter(zone.id for zone in self.zones)
        name, count = id_counts.most_common(1)[0]
        if count > 1:
            raise ValueError(f"zone {name!r} is listed {count} times")
        for field, pairs in ("links", self.links), ("trips", self.trips):
            for index, pair in enumerate(pairs):
                for name in pair:
                    if name not in id_counts:
                        raise ValueError(f"{field}[{index}] names {name!r}, which is not a zone")
                if pair[0] == pair[1]:
                    raise ValueError(f"{field}[{index}] leads from {pair[0]!r} to itself")
        return self


class ZonesParams(SumoParams):
    """The parameters of `zones`, where a fleet crosses a graph of zones with limited capacity."""

    REWARD_TERMS = ("time", "arrival", "congestion")
    SCENARIO_REFS = ("network",)
    CONTROL = ()

    size: int = Field(
        8, ge=3, le=64, description="The number of zones along each side of the grid."
    )
    storeys: int = Field(
        1, ge=1, le=2, description="The number of stacked grids; two are joined by four stairways."
    )
    max_capacity: int | None = Field(
        None,
        ge=1,
        le=MAX_AGENTS,
        description="A grid's capacities are sampled from 1 to this. "
        "Null: 2 up to size 4, 3 up to size 8, then 4.",
    )
    graph: GraphSpec | None = Field(
        None, description="A custom graph of zones, instead of the grid."
    )
    network: Name | None = Field(
        None, description="A scenario with signals, or an upload, whose streets are the zones."
    )
    agents: int | None = Field(
        None,
        ge=1,
        le=MAX_AGENTS,
        description="The number of agents. Null: one for each trip of `graph`, or else 12.",
    )
    instance: int | None = Field(
        None,
        ge=0,
        lt=2**31,
        description="The seed of the capacities and trips; null uses the episode's seed.",
    )
    simulator: Literal["model", "sumo"] = Field(
        "model", description="`model` is the zone model; `sumo` simulates vehicles on `network`."
    )
    demand_scale: float = Field(
        1.0, ge=0, le=10, description="In SUMO, multiplies the network's own traffic."
    )
    # Crossing times are integer step counts, which would overflow with much shorter steps.
    decision_s: Decision = Field(1.0, ge=0.001)
    horizon_s: Horizon | None = Field(
        None,
        description="The maximum episode duration in seconds. "
        "Null: 500 steps, or 3,600 s with a `network`.",
    )
    reward: str | dict[str, float] = Field({"time": 1.0, "arrival": 100.0, "congestion": 50.0})

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.graph and self.network:
            raise ValueError("graph: pass either `graph` or `network`, not both")
        if self.simulator == "sumo" and not self.network:
            raise ValueError("simulator: 'sumo' requires a `network`, such as 'grid'")
        if self.emissions and self.simulator != "sumo":
            raise ValueError("emissions: only simulator='sumo' can measure them")
        if self.duration_s > MAX_STEPS * self.decision_s:
            raise ValueError(f"horizon_s: must be at most {MAX_STEPS} times decision_s")
        return self

    @property
    def fleet_size(self) -> int:
        """The number of agents: `agents`, or its default."""
        return self.agents or (len(self.graph.trips) if self.graph else 0) or 12

    @property
    def duration_s(self) -> float:
        """The maximum episode duration in seconds: `horizon_s`, or its default."""
        return self.horizon_s or (3600.0 if self.network else 500 * self.decision_s)

    @property
    def capacity_bound(self) -> int:
        """The upper bound of a grid's capacities: `max_capacity`, or its default."""
        return self.max_capacity or (2 if self.size <= 4 else 3 if self.size <= 8 else 4)


def build_layout(agent_count: int) -> Layout:
    """Return the layout for `agent_count` agents. The spaces are the same on every map."""
    return Layout(
        agents=tuple(f"agent{index}" for index in range(agent_count)),
        observation_space=OBSERVATION_SPACE,
        observation_names=FEATURE_NAMES,
        action_space=ACTION_SPACE,
        structure={"choice_columns": CHOICE_COLUMNS},
    )
