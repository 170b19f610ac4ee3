"""The decision problem that a scenario defines."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self

from numpy.typing import ArrayLike

from gyoji.core.arrays import Array, Metrics
from gyoji.core.layout import Layout
from gyoji.core.params import Params
from gyoji.core.scene import Map, Scene


class TaskSource(Protocol):
    """The fields of a `Scenario` with which one task can build another scenario's task."""

    @property
    def params(self) -> type[Params]:
        """The class of the scenario's parameters."""

    @property
    def task(self) -> Callable[[Self, Any, Workspace], Task]:
        """The function that builds the scenario's task."""


@dataclass(frozen=True)
class Workspace:
    """The resources that a worker provides to a task."""

    folder: Path
    """A temporary directory for generated files, shared by all episodes with these parameters."""
    gui: bool = False
    scenarios: Mapping[str, TaskSource] = field(default_factory=dict)
    """The other scenarios that the parameters refer to, by id."""


@dataclass(slots=True, kw_only=True)
class Outcome:
    """The result of `Task.reset` or `Task.step`. `time` is the simulation time in seconds.

    Each array is broadcast to its full shape: (agent_count, feature_count) for `observation`,
    (agent_count, choice_count) for `action_mask`, (agent_count, *action_space.shape) for
    `applied_action`, and (agent_count,) for `active`, `done` and each reward term.
    """

    time: float
    observation: ArrayLike
    reward_terms: Mapping[str, ArrayLike] | None = None
    """At least the terms that the parameters select; None after a reset."""
    applied_action: ArrayLike = 0
    action_mask: ArrayLike = True
    active: ArrayLike = True
    """Whether the slot has an occupant after this step."""
    done: ArrayLike = False
    """Whether the occupant left in this step. Its slot stays idle until the next step."""
    terminated: bool = False
    truncated: bool = False


class Task(ABC):
    """A decision problem on arrays, with a fixed number of agent slots.

    The constructor runs once for a set of parameters and does the slow work, such as building
    a network; it must start neither SUMO nor a thread. Each episode then runs in a new fork of the
    constructed object, so `reset` is called at most once and no cleanup is needed.
    """

    layout: Layout
    film: list[Scene] | None = None
    """A list while scenes are recorded. A task may append the scenes between two decisions."""

    @abstractmethod
    def reset(self, seed: int) -> Outcome:
        """Start the episode. All of its randomness must derive from `seed`."""

    @abstractmethod
    def step(self, action: Array | None) -> Outcome:
        """Advance by one decision.

        Args:
            action: A validated array of shape (agent_count, *action_space.shape), or None to
                leave the agents uncontrolled.
        """

    @abstractmethod
    def metrics(self) -> Metrics:
        """Return the metrics of the episode that has ended, as finite numbers."""

    @property
    def simulated_steps(self) -> int:
        """The number of simulator steps so far, including warm-up.

        The default, 0, means that the task takes one simulator step per decision.
        """
        return 0

    def explain_no_agents(self) -> str:
        """Return the reason why the finished episode had no active agent, for use in a message."""
        return "the scenario has no active agent with these parameters"

    def map(self) -> Map:
        """Return the road network of the running episode."""
        return Map()

    def scene(self) -> Scene:
        """Return the current state of the traffic."""
        return Scene(time=0.0)
