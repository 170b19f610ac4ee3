"""The parts of a `TrafficTask`: what is simulated, what is controlled and what is measured."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType

from numpy.typing import ArrayLike

from gyoji.core.arrays import Array, Metrics, Structure
from gyoji.core.spaces import ActionSpace
from gyoji.sumo.engine import Setup
from gyoji.sumo.state import TrafficState
from gyoji.sumo.trips import TRIP_STATISTICS_OPTIONS, compute_trip_metrics


class Component:
    """The hooks of the step loop, which do nothing by default.

    A component is built once for a set of parameters, and each episode runs in a fork of it.
    """

    sumo_options: Mapping[str, str] = MappingProxyType({})
    """SUMO options required by this component. They override those of the traffic model."""

    def start_episode(self, state: TrafficState) -> None:
        """Initialize the component from `state`, at step 0 of an episode, before the warm-up."""

    def prepare_steps(self, state: TrafficState, max_step_count: int) -> int:
        """Send the commands that are due at `state.step`, before SUMO runs.

        Returns:
            The steps until this component must be called again, from 1 to `max_step_count`.
        """
        return max_step_count

    def record_steps(self, state: TrafficState, step_count: int) -> None:
        """Record measurements from `state` after SUMO has run `step_count` steps."""

    def update_metrics(self, state: TrafficState, metrics: Metrics) -> None:
        """Add entries to `metrics`, from the final `state` of the episode."""


class TrafficModel(ABC):
    """A network and its demand.

    Args:
        step_s: The length of a simulation step, in seconds.
        horizon_s: The length of an episode, in seconds.
        warm_up_s: The seconds that run uncontrolled and unscored before the first decision.
    """

    def __init__(self, step_s: float, horizon_s: float, warm_up_s: float = 0) -> None:
        self.step_s, self.horizon_s, self.warm_up_s = step_s, horizon_s, warm_up_s

    @abstractmethod
    def open_setup(self, state: TrafficState) -> AbstractContextManager[Setup]:
        """Return a context manager that provides one episode's files, sampled with `state.rng`.

        The files must exist while SUMO loads them.
        """

    def read_corridors(self, state: TrafficState) -> Mapping[str, Mapping[str, float]]:
        """Return `Map.corridors` for the network that is loaded in `state`."""
        return {}


class FixedModel(TrafficModel):
    """A traffic model that uses the same files for every episode.

    Args:
        setup: The files and options that SUMO loads.
        horizon_s: The episode duration in seconds.
    """

    def __init__(self, setup: Setup, horizon_s: float) -> None:
        super().__init__(setup.step_s, horizon_s)
        self.setup = setup

    def open_setup(self, state: TrafficState) -> AbstractContextManager[Setup]:
        """Return a context manager that provides the fixed `setup`.

        `state` is unused, since SUMO's own seed varies the traffic.
        """
        return nullcontext(self.setup)


class Agents(Component, ABC):
    """What a policy controls, such as signals or vehicles.

    Args:
        ids: The name of each agent slot.
        action_space: The actions of one agent.

    The attributes `structure`, `action_sizes` and `adjusted_params` become those of the task's
    `Layout`. `applied_action`, `action_mask`, `active` and `done` become those of each `Outcome`,
    so `finish_decision` keeps them current.
    """

    def __init__(self, ids: tuple[str, ...], action_space: ActionSpace) -> None:
        self.ids, self.action_space = ids, action_space
        self.structure: Structure = {}
        self.action_sizes: tuple[int, ...] | None = None
        self.adjusted_params: Mapping[str, float] = {}
        self.applied_action: ArrayLike = 0
        self.action_mask: ArrayLike = True
        self.active: ArrayLike = True
        self.done: ArrayLike = False
        self.occupied_slots: list[int] | None = None
        """The slot of each row that observation terms return, or None if they return all rows."""

    @abstractmethod
    def apply_action(self, state: TrafficState, action: Array | None) -> None:
        """Send the commands for one decision to the simulation.

        Args:
            state: The current simulation state.
            action: One action for each slot, with shape (agent_count, *action_shape), or None to
                release control.
        """

    @abstractmethod
    def finish_decision(self, state: TrafficState) -> None:
        """Update the attributes that the terms and the `Outcome` read, from `state`.

        The task calls this after the warm-up and after each decision interval.
        """

    def get_marked_vehicles(self) -> Mapping[str, str]:
        """Return the ids of the vehicles to highlight, each with its kind, such as `av`."""
        return {}

    @abstractmethod
    def explain_missing_agents(self) -> str:
        """Return the reason, as a clause, why an episode had no active agent."""


class TripMetrics(Component):
    """A component that adds the results of `compute_trip_metrics` to the episode metrics.

    Args:
        *names: The metrics to add. If no name is given, all are added.
    """

    sumo_options = TRIP_STATISTICS_OPTIONS

    def __init__(self, *names: str) -> None:
        self._names = names

    def update_metrics(self, state: TrafficState, metrics: Metrics) -> None:
        """Add to `metrics` the statistics of every trip that was due by `state.time_s`."""
        trip_metrics = compute_trip_metrics(state.sumo)
        metrics.update({name: trip_metrics[name] for name in self._names or trip_metrics})
