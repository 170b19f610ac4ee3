"""A scenario composed of a user's own agents and terms, which no shipped code knows."""

from gyoji.core.scenario import Scenario
from gyoji.core.spaces import Discrete
from gyoji.sumo.engine import Setup
from gyoji.sumo.params import Decision, Horizon, SumoParams
from gyoji.traffic.components import Agents, Component, FixedModel, TripMetrics
from gyoji.traffic.task import TrafficTask
from gyoji.traffic.terms import (
    ObservationSpec,
    ObservationTerm,
    get_reward_names,
    register_observation,
    register_reward,
)
from tests.support.uploads import CASES

SPEED_LIMITS = (13.0, 2.0)


class SpeedLimitAgents(Agents):
    def __init__(self):
        super().__init__(("N_in", "S_in"), Discrete(n=len(SPEED_LIMITS)))

    def apply_action(self, state, action):
        self.applied_action = [0, 0] if action is None else action.tolist()
        for edge_id, choice in zip(self.ids, self.applied_action, strict=True):
            state.sumo.edge.setMaxSpeed(edge_id, SPEED_LIMITS[choice])

    def finish_decision(self, state):
        pass

    def explain_missing_agents(self):
        return "no edge was selected"


class StopCounter(Component):
    """Stops the step loop at every third simulation step, and counts all stops."""

    def __init__(self):
        self.step_counts = []

    def prepare_steps(self, state, max_step_count):
        return min(max_step_count, 3 - state.step % 3)

    def record_steps(self, state, step_count):
        self.step_counts.append(step_count)

    def update_metrics(self, state, metrics):
        metrics.update(stop_count=len(self.step_counts), step_count=sum(self.step_counts))
        metrics["precision"] = float(state.sumo.simulation.getOption("precision"))


class SpeedLimitParams(SumoParams):
    REWARD_TERMS = get_reward_names(SpeedLimitAgents)

    terms: tuple[str, ...] = ("count", "clock")
    decision_s: Decision = 5
    horizon_s: Horizon = 60
    reward: str | dict[str, float] = "speed_sum"


@register_observation(SpeedLimitAgents, "count", {"vehicles": "vehicles"})
def count_vehicles(state, agents):
    return [[state.sumo.edge.getLastStepVehicleNumber(edge_id)] for edge_id in agents.ids]


@register_observation(SpeedLimitAgents, "clock", {"time_s": "s", "progress": "ratio"})
def read_clock(state, agents):
    return state.time_s, state.progress


@register_observation(SpeedLimitAgents, "padded", {"zero": "ratio"})
class PaddedObservation(ObservationTerm):
    def __init__(self, agents):
        super().__init__(agents, ObservationSpec(names=("zero", "padding"), sizes=(1, 2)))

    def __call__(self, state, agents):
        return 0


@register_reward(SpeedLimitAgents, "speed_sum", unit="m/s")
def sum_speeds(state, agents):
    return sum(state.speeds)


@register_reward(SpeedLimitAgents, "repeated_queries", unit="calls")
def count_repeated_queries(state, agents):
    queried_ids = []

    def get_speed(vehicle_id):
        queried_ids.append(vehicle_id)
        return state.sumo.vehicle.getSpeed(vehicle_id)

    for _ in range(3):
        for vehicle_id in state.vehicle_ids:
            state.query_object(get_speed, vehicle_id)
        state.query_vehicles(get_speed)
    return len(queried_ids)


def create_task(_, params, workspace):
    directory = CASES / "plain"
    setup = Setup(
        network=directory / "scenario.net.xml",
        routes=(directory / "scenario.rou.xml",),
        options={"precision": "1"},
    )
    model, components = FixedModel(setup, params.horizon_s), [TripMetrics("delay_s"), StopCounter()]
    return TrafficTask(params, workspace, model, SpeedLimitAgents(), params.terms, components)


speed_limits = Scenario(
    id="speed-limits",
    description="Speed limits on two approaches.",
    family="speed-limits",
    params=SpeedLimitParams,
    task=create_task,
    objective={"delay_s": -1.0},
)
