"""Signal control on any network: its parameters, and the composition of its task."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from gyoji.core.task import Workspace
from gyoji.signals.program import (
    DEFAULT_DECISION_S,
    DEFAULT_MAX_RED_S,
    DEFAULT_MIN_GREEN_S,
    Timing,
    build_default_timing,
)
from gyoji.sumo.demand_scaling import scale_demand
from gyoji.sumo.engine import Setup
from gyoji.sumo.params import Decision, Horizon, SumoParams
from gyoji.sumo.state import count_steps
from gyoji.traffic import signal_observations, signal_rewards  # noqa: F401  # They register terms.
from gyoji.traffic.components import Component, FixedModel, TripMetrics
from gyoji.traffic.signal_agents import SignalAgents
from gyoji.traffic.task import TrafficTask
from gyoji.traffic.terms import get_reward_names


class SignalParams(SumoParams):
    """Each controlled signal is an agent that chooses its next green phase."""

    REWARD_TERMS = get_reward_names(SignalAgents)
    CONTROL = (*SumoParams.CONTROL, "phase_order")

    signals: list[str] | None = Field(
        None,
        max_length=100_000,
        description="The ids of the signals to control, or null for all controllable signals. "
        "The others run their own programs.",
    )
    observation: Literal["movements", "detectors", "sumo-rl"] = Field(
        "movements", description="Traffic by movement, induction loops only, or sumo-rl's default."
    )
    yellow_s: float | None = Field(
        None,
        ge=1,
        le=30,
        description="The yellow time in seconds, or null for the network's value.",
    )
    all_red_s: float | None = Field(
        None,
        ge=0,
        le=30,
        description="The all-red time in seconds, or null for the network's value.",
    )
    min_green_s: float = Field(
        DEFAULT_MIN_GREEN_S,
        ge=1,
        le=300,
        description="The minimum green time in seconds. A phase's own minDur also applies.",
    )
    max_red_s: float | None = Field(
        DEFAULT_MAX_RED_S,
        ge=1,
        le=3600,
        description="The maximum red time of any link in seconds, or null for no limit. A signal "
        "whose program is incompatible with the default gets a higher limit: see "
        "structure.max_red_s.",
    )
    phase_order: Literal["free", "cyclic"] = Field(
        "free", description="With cyclic, an agent can only keep its phase or select the next one."
    )
    demand_scale: float = Field(
        1.0, ge=0, le=10, description="The scale factor of the traffic demand."
    )
    decision_s: Decision = DEFAULT_DECISION_S
    horizon_s: Horizon | None = Field(
        None, description="The episode duration in seconds, or null for the scenario's default."
    )
    reward: str | dict[str, float] = "queue"


class SignalTask(TrafficTask[SignalAgents]):
    """The `TrafficTask` whose agents are the signals of a fixed network.

    It only composes the task, and overrides nothing.

    Args:
        params: The scenario's parameters.
        workspace: The worker's directory and settings.
        setup: The files that SUMO loads.
        duration_s: The length of an episode if `params.horizon_s` is None.
        components: Further components, which run after those that compute the metrics.

    Attributes:
        setup: The files, with the demand scaled.
        controllers: The `StageController` of each agent.
        run_programs: `SignalAgents.run_programs`.
    """

    def __init__(
        self,
        params: SignalParams,
        workspace: Workspace,
        setup: Setup,
        duration_s: float,
        components: Sequence[Component] = (),
    ) -> None:
        if params.decision_s == DEFAULT_DECISION_S:
            # The default must suit any upload, including one whose step does not divide it.
            decision_s = build_default_timing(setup.step_s).decision_steps * setup.step_s
            params = params.model_copy(update={"decision_s": decision_s})
        timing = Timing(
            step_s=setup.step_s,
            decision_steps=count_steps("decision_s", params.decision_s, setup.step_s),
            min_green_s=params.min_green_s,
            max_red_s=params.max_red_s,
            yellow_s=params.yellow_s,
            all_red_s=params.all_red_s,
            is_cyclic=params.phase_order == "cyclic",
            begin_s=setup.begin_s,
        )
        setup = scale_demand(setup, params.demand_scale, workspace.folder)
        model = FixedModel(setup, params.horizon_s or duration_s)
        agents = SignalAgents(model, params.signals, timing, workspace.folder)
        components = TripMetrics(), agents.counter, *components
        super().__init__(params, workspace, model, agents, [params.observation], components)
        self.setup = setup
        self.controllers, self.run_programs = agents.controllers, agents.run_programs
