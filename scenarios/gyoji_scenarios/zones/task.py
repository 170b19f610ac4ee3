"""The zones tasks: one episode in the zone model, or with vehicles that SUMO drives."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from gyoji.core.arrays import Array, Metrics
from gyoji.core.scene import Map, Scene
from gyoji.core.task import Outcome, Task, Workspace
from gyoji.sumo.build import element, write
from gyoji.sumo.connection import SumoConnection
from gyoji.sumo.demand_scaling import scale_demand
from gyoji.sumo.engine import Setup
from gyoji.sumo.task import SumoTask
from gyoji_scenarios.zones import maps, rendering
from gyoji_scenarios.zones.baselines import select_shortest_path
from gyoji_scenarios.zones.maps import Instance, InstanceSampler
from gyoji_scenarios.zones.model import MAX_DELAY_FACTOR, EpisodeBatch, Traffic
from gyoji_scenarios.zones.params import AGENT_FEATURES, CHOICE_COUNT, ZonesParams, build_layout

_DECIDING_COLUMN = AGENT_FEATURES.index("deciding")
_TYPE_ID = "gyoji.fleet"
_REROUTING_PERIOD_S = 10


def build_task(params: ZonesParams, workspace: Workspace) -> Task:
    """Return the task for `params.simulator`, with its generated files in `workspace`."""
    if params.network and params.simulator == "sumo":
        return FleetTask(params, maps.build_network_setup(params.network, workspace), workspace)
    return ModelTask(maps.build_sampler(params, workspace))


class ModelTask(Task):
    """The zone model on the map of `sampler`."""

    def __init__(self, sampler: InstanceSampler) -> None:
        self.layout = build_layout(sampler.params.fleet_size)
        self._sampler = sampler
        self._current_episode: _ModelEpisode | None = None

    @property
    def _episode(self) -> _ModelEpisode:
        assert self._current_episode is not None
        return self._current_episode

    def reset(self, seed: int) -> Outcome:
        """Sample the instance for `seed`, with every agent in its start zone."""
        self._current_episode = episode = _ModelEpisode(EpisodeBatch([self._sampler], [seed]))
        return episode.build_outcome(0.0, episode.batch.deciding_agents, None)

    def step(self, action: Array | None) -> Outcome:
        """Apply `action`, of shape (agents, 2). None selects the shortest path at full speed."""
        episode, batch = self._episode, self._episode.batch
        episode.decision_step[batch.deciding_agents] = batch.traffic.step_count
        reward_terms = batch.step(episode.resolve_actions(action)).reward_terms
        time = batch.traffic.step_count * self._sampler.params.decision_s
        return episode.build_outcome(time, batch.deciding_agents, reward_terms)

    def metrics(self) -> Metrics:
        """Return the fleet's return, travel times, congestion and stranded agents."""
        return self._episode.traffic.compute_metrics()[0]

    def map(self) -> Map:
        """Return the zones with this episode's capacities, and the links between them."""
        return rendering.build_map(self._episode.traffic.instances[0])

    def scene(self) -> Scene:
        """Return the agents' positions and the zone loads."""
        episode = self._episode
        return rendering.build_scene(
            episode.traffic, self.layout.agents, episode.decision_step, episode.batch.exit_step
        )


class FleetTask(SumoTask):
    """Routing in SUMO: each agent is a vehicle that chooses its next street and its speed.

    Args:
        params: The scenario's parameters.
        setup: The SUMO files of `params.network`.
        workspace: Receives the fleet's vehicle type and the scaled demand.
    """

    def __init__(self, params: ZonesParams, setup: Setup, workspace: Workspace) -> None:
        self._sampler = InstanceSampler(params, maps.read_street_graph(setup, params.decision_s))
        super().__init__(params, workspace, setup.step_s)
        self.layout = build_layout(params.fleet_size)
        self._vehicle_ids = [f"{_TYPE_ID}.{agent}" for agent in self.layout.agents]
        vehicle_type = element(
            "vType",
            element("param", key="has.rerouting.device", value="true"),
            # A rerouting period in the network's own options would override the agents' choices.
            element("param", key="device.rerouting.period", value="0"),
            id=_TYPE_ID,
            vClass=maps.VEHICLE_CLASS,
            speedDev=0,
        )
        type_file = write(workspace.folder / "fleet.add.xml", element("additional", vehicle_type))
        setup = scale_demand(setup, params.demand_scale, workspace.folder)
        options = _disable_vehicle_removal(setup.options)
        self._setup = replace(setup, additional=(*setup.additional, type_file), options=options)
        self._current_episode: _FleetEpisode | None = None

    @property
    def _episode(self) -> _FleetEpisode:
        assert self._current_episode is not None
        return self._current_episode

    def reset(self, seed: int) -> Outcome:
        """Start SUMO and queue the vehicles for `seed`. Each first decides once it is inserted."""
        self.start(self._setup, seed, self._sampler.params.duration_s)
        instance = self._sampler.sample_instance(seed)
        self._current_episode = episode = _FleetEpisode(self.sumo, instance, self._vehicle_ids)
        return episode.build_outcome(self.time, np.zeros(0, np.int64), None)

    def step(self, action: Array | None) -> Outcome:
        """Apply `action`, of shape (agents, 2), and simulate one decision interval.

        With None, the vehicles follow SUMO's rerouting, which uses the speed on every edge.
        """
        episode = self._episode
        episode.command_vehicles(action)
        self.advance(self.decision_steps)
        deciding_agents = episode.locate_vehicles()
        reward_terms = episode.traffic.finalize_step(episode.count_vehicles())
        return episode.build_outcome(self.time, deciding_agents, reward_terms)

    def metrics(self) -> Metrics:
        """Return the fleet's metrics, with those of every SUMO task."""
        return self._episode.traffic.compute_metrics()[0] | super().metrics()

    def get_marked_vehicles(self) -> dict[str, str]:
        """Return the fleet's vehicle ids with the kind `av`, which highlights them in a scene."""
        return dict.fromkeys(self._vehicle_ids, "av")

    def map(self) -> Map:
        """Return SUMO's network, with the zone outlines added."""
        zones = rendering.build_zone_outlines(self._episode.traffic.instances[0])
        return super().map().model_copy(update={"zones": zones})

    def scene(self) -> Scene:
        """Return SUMO's traffic, with the zone loads added."""
        zone_loads = rendering.get_zone_loads(self._episode.traffic)
        return super().scene().model_copy(update={"zone_loads": zone_loads})


class _Episode:
    """Converts `traffic` to task outcomes, which have a row for every agent, deciding or not.

    An agent decides when it enters a zone, and its action stays fixed until it leaves.
    """

    def __init__(self, traffic: Traffic) -> None:
        self.traffic = traffic
        self._applied_action = np.zeros((len(traffic.zone), 2), np.float32)
        self._was_active = traffic.traveling.copy()
        # The deciding agents of the last outcome, with their rows of it.
        self._deciding_agents = self._observation = self._mask = np.zeros(0, np.int64)

    def resolve_actions(self, action: Array | None) -> Array:
        """Return the deciding agents' actions, with shape (count, 2), and record them as applied.

        `action` has shape (agents, 2). If it is None, or a choice is masked, the choice on the
        shortest path is used.
        """
        agents, mask = self._deciding_agents, self._mask
        rows = np.zeros((len(agents), 2), np.float32) if action is None else action[agents]
        is_valid = mask[np.arange(len(agents)), rows[:, 0].astype(np.int64)] & (action is not None)
        rows[:, 0] = np.where(is_valid, rows[:, 0], select_shortest_path(self._observation, mask))
        self._applied_action[agents] = rows
        return rows

    def build_outcome(
        self, time: float, deciding_agents: Array, reward_terms: dict[str, Array] | None
    ) -> Outcome:
        """Return the outcome of a reset or a step, with a row for every agent.

        Args:
            time: The simulation time, in seconds.
            deciding_agents: The indices of the agents that act next, with shape (count,).
            reward_terms: The unweighted terms, each with shape (agents,), or None after a reset.
        """
        traffic = self.traffic
        observation, mask = traffic.observe_agents(np.arange(len(traffic.zone)))
        observation[:, _DECIDING_COLUMN] = 0
        observation[deciding_agents, _DECIDING_COLUMN] = 1
        observation[traffic.arrived] = 0
        self._deciding_agents = deciding_agents
        self._observation, self._mask = observation[deciding_agents], mask[deciding_agents]
        action_mask = self._applied_action[:, :1] == np.arange(CHOICE_COUNT)
        action_mask[deciding_agents] = self._mask
        done, self._was_active = self._was_active & traffic.arrived, ~traffic.arrived
        return Outcome(
            time=time,
            observation=observation,
            reward_terms=reward_terms,
            applied_action=self._applied_action,
            action_mask=action_mask,
            active=self._was_active,
            done=done,
            terminated=bool(traffic.arrived.all()),
            truncated=not traffic.traveling.any(),
        )


class _ModelEpisode(_Episode):
    """The only episode of `batch`. `decision_step` is the step of each agent's last decision."""

    def __init__(self, batch: EpisodeBatch) -> None:
        super().__init__(batch.traffic)
        self.batch = batch
        self.decision_step = np.zeros_like(batch.exit_step)


class _FleetEpisode(_Episode):
    """An episode of `instance` in `sumo`, to which it adds one vehicle per id in `vehicle_ids`."""

    def __init__(
        self, sumo: SumoConnection, instance: Instance, vehicle_ids: Sequence[str]
    ) -> None:
        super().__init__(Traffic([instance]))
        self._sumo, self._vehicle_ids, self._edge_ids = sumo, vehicle_ids, instance.graph.names
        self._zone_indices = {edge_id: zone for zone, edge_id in enumerate(self._edge_ids)}
        self._has_departed, self._is_rerouting = np.zeros((2, len(vehicle_ids)), np.bool_)
        for agent, vehicle_id in enumerate(vehicle_ids):
            sumo.route.add(vehicle_id, self._find_route(agent, self.traffic.zone[agent]))
            # As in the zone model, a trip ends on entering the goal.
            sumo.vehicle.add(vehicle_id, vehicle_id, _TYPE_ID, departLane="best", arrivalPos="0")
        self.traffic.loads = self.count_vehicles()

    def command_vehicles(self, action: Array | None) -> None:
        """Set the routes and speeds of the deciding vehicles.

        `action` holds [choice, pace] rows, with shape (agents, 2). None enables SUMO's rerouting.
        """
        self._set_rerouting(action is None)
        rows, traffic, vehicle = self.resolve_actions(action), self.traffic, self._sumo.vehicle
        if action is None:
            return
        agents = self._deciding_agents.tolist()
        for agent, (choice, pace) in zip(agents, rows.tolist(), strict=True):
            vehicle_id, zone = self._vehicle_ids[agent], traffic.zone[agent]
            route = self._find_route(agent, traffic.neighbors[zone, int(choice)])
            vehicle.setRoute(vehicle_id, [self._edge_ids[zone], *route])
            # This fraction of the speed limit gives the zone model's mean crossing time.
            vehicle.setSpeedFactor(vehicle_id, 1 / (1 + MAX_DELAY_FACTOR * pace))

    def locate_vehicles(self) -> Array:
        """Move each agent to the zone of its vehicle's street.

        A vehicle on a junction stays in the zone of the street that it came from.

        Returns:
            The indices of the agents that must decide, with shape (count,).
        """
        traffic, entered = self.traffic, {}
        loaded_ids = {*self._sumo.vehicle.getLoadedIDList()}
        for agent in np.flatnonzero(traffic.traveling).tolist():
            vehicle_id = self._vehicle_ids[agent]
            if vehicle_id not in loaded_ids:
                entered[agent] = traffic.goal[agent]
                continue
            zone = self._zone_indices.get(self._sumo.vehicle.getRoadID(vehicle_id))
            if zone is not None and (zone != traffic.zone[agent] or not self._has_departed[agent]):
                entered[agent] = zone
        agents, zones = np.array([[*entered], [*entered.values()]], np.int64)
        traffic.move_agents(agents, zones)
        self._has_departed[agents] = True
        distance = traffic.get_distances(agents, zones)
        return np.asarray(agents[(distance > 0) & (distance < np.inf)])

    def count_vehicles(self) -> Array:
        """Return each zone's vehicle count, including other traffic, with shape (zones,)."""
        return np.array(list(map(self._sumo.edge.getLastStepVehicleNumber, self._edge_ids)))

    def _find_route(self, agent: int, zone: int) -> list[str]:
        """Return the shortest route from `zone` to the goal of `agent`.

        A full route lets a vehicle pass streets that are too short to be observed between steps.
        """
        traffic, route = self.traffic, [self._edge_ids[zone]]
        while zone != traffic.goal[agent]:
            next_zones = traffic.neighbors[zone]
            zone = next_zones[traffic.get_distances(agent, next_zones).argmin()]
            route.append(self._edge_ids[zone])
        return route

    def _set_rerouting(self, enabled: bool) -> None:
        # SUMO crashes if a rerouting period expires for a vehicle that has not departed.
        is_driving = self._has_departed & self.traffic.traveling
        vehicle, period = self._sumo.vehicle, str(_REROUTING_PERIOD_S * enabled)
        for agent in np.flatnonzero(is_driving & (self._is_rerouting != enabled)).tolist():
            self._is_rerouting[agent] = enabled
            vehicle.setParameter(self._vehicle_ids[agent], "device.rerouting.period", period)
            vehicle.setSpeedFactor(self._vehicle_ids[agent], 1.0)


def _disable_vehicle_removal(options: Mapping[str, str]) -> dict[str, str]:
    """Return SUMO `options` that remove no vehicle, since a removed one would count as arrived."""
    result = {**options, "max-depart-delay": "-1", "time-to-teleport.remove": "false"}
    for name in "collision.action", "intermodal-collision.action":
        if result.get(name) == "remove":
            result[name] = "teleport"
    return result
