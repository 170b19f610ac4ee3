"""Types for the TraCI API, which the modules `libsumo` and `traci` both implement without any.

These are protocols, not wrappers, so a call costs what it costs in libsumo. They declare the calls
that gyoji makes; all others work too. Units are SUMO's: metres, seconds and m/s.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

type Getter[T] = Callable[[str], T]
"""Takes an object's id."""
type Setter[T] = Callable[[str, T], None]
"""Takes an object's id and the new value."""
type Ids = tuple[str, ...]
type Shape = tuple[tuple[float, float], ...]
type Neighbor = tuple[str, float]
"""A vehicle's id, empty if there is none, and the gap beyond the follower's minimum gap."""
type UpcomingSignal = tuple[str, int, float, str]
"""The signal's id, the link index, the distance to the stop line and the link state."""
type LaneLink = tuple[str, bool, bool, bool, str, str, str, float]
"""To-lane, has priority, is open, has a foe, internal lane, link state, direction and length."""
type JunctionFoe = tuple[str, float, float, float, float, str, str, bool, bool]
"""The foe's id, then pairs for the vehicle and the foe: entry distance, exit distance, lane, and
whether it must yield."""


class Domain(Protocol):
    """The calls that every kind of object has."""

    getIDList: Callable[[], Ids]
    getIDCount: Callable[[], int]


class RoadUserDomain(Domain, Protocol):
    """The calls that vehicles and persons share."""

    getAngle: Getter[float]
    getLaneID: Getter[str]
    getLanePosition: Getter[float]
    getLength: Getter[float]
    getPosition: Getter[tuple[float, float]]
    getRoadID: Getter[str]
    getSpeed: Getter[float]
    getWaitingTime: Getter[float]


class PersonDomain(RoadUserDomain, Protocol):
    """The interface of the TraCI domain `traci.person`."""

    getNextEdge: Getter[str]
    getVehicle: Getter[str]


class VehicleDomain(RoadUserDomain, Protocol):
    """The interface of the TraCI domain `traci.vehicle`."""

    getAccumulatedWaitingTime: Getter[float]
    getAllowedSpeed: Getter[float]
    getCO2Emission: Getter[float]
    getDepartDelay: Getter[float]
    getDeparture: Getter[float]
    getDistance: Getter[float]
    getFollower: Callable[[str, float], Neighbor]
    getFuelConsumption: Getter[float]
    getJunctionFoes: Callable[[str, float], tuple[JunctionFoe, ...]]
    getLaneChangeState: Callable[[str, int], tuple[int, int]]
    getLaneIndex: Getter[int]
    getLeader: Callable[[str, float], Neighbor | None]
    getLine: Getter[str]
    getLoadedIDList: Callable[[], Ids]
    getMinGap: Getter[float]
    getNeighbors: Callable[[str, int], tuple[Neighbor, ...]]
    getNextLinks: Getter[tuple[LaneLink, ...]]
    getNextTLS: Getter[tuple[UpcomingSignal, ...]]
    getRoute: Getter[Ids]
    getRouteIndex: Getter[int]
    getStopState: Getter[int]
    getTimeLoss: Getter[float]
    getVehicleClass: Getter[str]
    add: Callable[..., None]
    changeLane: Callable[[str, int, float], None]
    isRouteValid: Getter[bool]
    moveTo: Callable[[str, str, float], None]
    remove: Callable[[str], None]
    setAcceleration: Callable[[str, float, float], None]
    setLaneChangeMode: Setter[int]
    setParameter: Callable[[str, str, str], None]
    setPreviousSpeed: Callable[..., None]
    setRoute: Setter[Sequence[str]]
    setSpeed: Setter[float]
    setSpeedFactor: Setter[float]
    setSpeedMode: Setter[int]
    setType: Setter[str]


class VehicleTypeDomain(Domain, Protocol):
    """The interface of the TraCI domain `traci.vehicletype`."""

    copy: Setter[str]
    setAccel: Setter[float]
    setDecel: Setter[float]
    setMinGap: Setter[float]
    setTau: Setter[float]


class RoadDomain(Domain, Protocol):
    """The calls that edges and lanes share."""

    getLastStepHaltingNumber: Getter[int]
    getLastStepLength: Getter[float]
    getLastStepMeanSpeed: Getter[float]
    getLastStepOccupancy: Getter[float]
    getLastStepVehicleIDs: Getter[Ids]
    getLastStepVehicleNumber: Getter[int]
    setMaxSpeed: Setter[float]


class EdgeDomain(RoadDomain, Protocol):
    """The interface of the TraCI domain `traci.edge`."""

    getLaneNumber: Getter[int]
    getToJunction: Getter[str]


class LaneDomain(RoadDomain, Protocol):
    """The interface of the TraCI domain `traci.lane`."""

    getAllowed: Getter[Ids]
    getDisallowed: Getter[Ids]
    getEdgeID: Getter[str]
    getFoes: Callable[[str, str], Ids]
    getLength: Getter[float]
    getLinks: Getter[tuple[LaneLink, ...]]
    getShape: Getter[Shape]
    getWidth: Getter[float]


class JunctionDomain(Domain, Protocol):
    """The interface of the TraCI domain `traci.junction`."""

    getIncomingEdges: Getter[Ids]
    getShape: Getter[Shape]


class RouteDomain(Domain, Protocol):
    """The interface of the TraCI domain `traci.route`."""

    add: Setter[Sequence[str]]
    getEdges: Getter[Ids]


class InductionLoopDomain(Domain, Protocol):
    """The interface of the TraCI domain `traci.inductionloop`."""

    getLastIntervalVehicleNumber: Getter[int]
    getLastStepOccupancy: Getter[float]


class ProgramLogic(Protocol):
    """A signal program as TraCI holds it."""

    type: int
    subParameter: Mapping[str, str]


class TrafficLightDomain(Domain, Protocol):
    """The interface of the TraCI domain `traci.trafficlight`."""

    Logic: Callable[..., ProgramLogic]
    Phase: Callable[..., object]
    getAllProgramLogics: Getter[tuple[ProgramLogic, ...]]
    getControlledLinks: Getter[Sequence[Sequence[tuple[str, str, str]]]]
    getNextSwitch: Getter[float]
    getPhase: Getter[int]
    getRedYellowGreenState: Getter[str]
    getSpentDuration: Getter[float]
    setPhase: Setter[int]
    setPhaseDuration: Setter[float]
    setProgram: Setter[str]
    setProgramLogic: Setter[ProgramLogic]
    setRedYellowGreenState: Setter[str]


class Collision(Protocol):
    """One collision of the last step."""

    collider: str
    victim: str
    lane: str
    type: str


class Route(Protocol):
    """The result of a route search, with no edges if there is no route."""

    edges: Ids


class SimulationDomain(Protocol):
    """The interface of the TraCI domain `traci.simulation`."""

    findRoute: Callable[[str, str, str], Route]
    getArrivedIDList: Callable[[], Ids]
    getCollidingVehiclesNumber: Callable[[], int]
    getCollisions: Callable[[], tuple[Collision, ...]]
    getDeltaT: Callable[[], float]
    getDepartedIDList: Callable[[], Ids]
    getDepartedNumber: Callable[[], int]
    getDepartedPersonNumber: Callable[[], int]
    getMinExpectedNumber: Callable[[], int]
    getOption: Getter[str]
    getParameter: Callable[[str, str], str]
    getPendingVehicles: Callable[[], Ids]
    getStartingTeleportIDList: Callable[[], Ids]
    getStartingTeleportNumber: Callable[[], int]
    getTime: Callable[[], float]

    def step(self, time_s: float = 0.0, /) -> None:
        """Simulate until `time_s`, or for one step if `time_s` is 0.

        Unlike `simulationStep`, this does not fetch subscription results.
        """


class SumoConnection(Protocol):
    """The module `libsumo`, or `traci` for sumo-gui."""

    edge: EdgeDomain
    inductionloop: InductionLoopDomain
    junction: JunctionDomain
    lane: LaneDomain
    person: PersonDomain
    route: RouteDomain
    simulation: SimulationDomain
    trafficlight: TrafficLightDomain
    vehicle: VehicleDomain
    vehicletype: VehicleTypeDomain
    start: Callable[[list[str]], object]
    close: Callable[[], None]
