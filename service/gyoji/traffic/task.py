"""The task and step loop that signal control and AV scenarios share."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Concatenate

import numpy as np
from numpy.typing import ArrayLike

from gyoji.core.arrays import Array, Metrics
from gyoji.core.layout import Layout
from gyoji.core.spaces import Box
from gyoji.core.task import Outcome, Workspace
from gyoji.sumo.params import SumoParams
from gyoji.sumo.task import SumoTask
from gyoji.traffic.components import Agents, Component, TrafficModel
from gyoji.traffic.terms import ObservationSpec, ObservationTerm, TermFunction, get_term


class TrafficTask[A: Agents](SumoTask):
    """A task that is composed of a traffic model, agents and terms, without subclassing.

    Args:
        params: The scenario's parameters, of which `reward` selects the reward terms.
        workspace: The worker's directory and settings.
        model: The network and its demand.
        agents: What the policy controls.
        observations: The names of the observation terms, whose columns are concatenated. An
            `ObservationTerm`, which has its own bounds and padding, must be the only one.
        components: Metrics and disturbances. Their hooks run in this order, after the agents'.
    """

    def __init__(
        self,
        params: SumoParams,
        workspace: Workspace,
        model: TrafficModel,
        agents: A,
        observations: Sequence[str],
        components: Sequence[Component] = (),
    ) -> None:
        super().__init__(params, workspace, model.step_s)
        self.model, self.agents = model, agents
        self._components: tuple[Component, ...] = (agents, *components)
        self._preparers = _bind_overrides(Component.prepare_steps, self._components)
        self._recorders = _bind_overrides(Component.record_steps, self._components)

        rewards = {name: get_term("reward", agents, name) for name in params.reward_weights}
        self._rewards = [(name, term.create_function(agents)) for name, term in rewards.items()]
        self._default_options = ChainMap(*(dict(term.sumo_options) for term in rewards.values()))
        self._required_options = ChainMap(*(dict(part.sumo_options) for part in self._components))

        self._observations: list[tuple[slice, TermFunction[A]]] = []
        spec = ObservationSpec(names=())
        for name in observations:
            term = get_term("observation", agents, name)
            function = term.create_function(agents)
            first_column = len(spec.names)
            if not isinstance(function, ObservationTerm):
                spec = ObservationSpec(names=(*spec.names, *term.units))
            elif len(observations) == 1:
                spec = function.spec
            else:
                raise ValueError(
                    f"observations: {name!r} defines its own layout and cannot be combined with "
                    "other observations"
                )
            self._observations.append((slice(first_column, len(spec.names)), function))
        self._additional = spec.additional
        self._observation = np.zeros((len(agents.ids), len(spec.names)), np.float32)

        low, high = spec.bounds
        self.layout = Layout(
            agents=agents.ids,
            observation_space=Box(shape=(len(spec.names),), low=low, high=high),
            observation_names=spec.names,
            action_space=agents.action_space,
            structure=agents.structure,
            observation_sizes=spec.sizes,
            entity_features=spec.entity_features,
            action_sizes=agents.action_sizes,
            adjusted_params=agents.adjusted_params,
        )

    def reset(self, seed: int) -> Outcome:
        """Load the episode of `seed`, and simulate its warm-up without control."""
        model, state = self.model, self.state
        state.seed = seed
        with model.open_setup(state) as setup:
            options = {**self._default_options, **setup.options, **self._required_options}
            setup = replace(setup, additional=setup.additional + self._additional, options=options)
            self.start(setup, seed, model.horizon_s, model.warm_up_s)
        self.corridors = model.read_corridors(state)
        for component in self._components:
            component.start_episode(state)
        self._run_until(state.first_step)
        return self._create_outcome()

    def step(self, action: Array | None) -> Outcome:
        """Apply `action`, and simulate until the next decision.

        Args:
            action: One action for each agent, with shape (agent_count, *action_shape), or None to
                release control.
        """
        state, agents = self.state, self.agents
        agents.apply_action(state, action)
        begin_step, fuel_g, co2_g = state.step, state.fuel_g, state.co2_g
        self._run_until(min(begin_step + self.decision_steps, state.last_step))
        state.interval_s = (state.step - begin_step) * state.step_s
        state.interval_fuel_g, state.interval_co2_g = state.fuel_g - fuel_g, state.co2_g - co2_g
        outcome = self._create_outcome()
        outcome.reward_terms = {name: compute(state, agents) for name, compute in self._rewards}
        return outcome

    def metrics(self) -> Metrics:
        """Return the metrics of all components, followed by those of `SumoTask`."""
        metrics: Metrics = {}
        for component in self._components:
            component.update_metrics(self.state, metrics)
        return metrics | super().metrics()

    def get_marked_vehicles(self) -> Mapping[str, str]:
        """Return the vehicles that the agents highlight, each with its kind."""
        return self.agents.get_marked_vehicles()

    def explain_no_agents(self) -> str:
        """Return the reason, as a clause, why the episode had no active agent."""
        return self.agents.explain_missing_agents()

    def _run_until(self, end_step: int) -> None:
        """Simulate to `end_step`, stopping only at the steps that a component requests."""
        state = self.state
        while (step_count := end_step - state.step) > 0:
            for prepare_steps in self._preparers:
                step_count = prepare_steps(state, step_count)
            self.advance(step_count)
            for record_steps in self._recorders:
                record_steps(state, step_count)

    def _create_outcome(self) -> Outcome:
        state, agents = self.state, self.agents
        agents.finish_decision(state)
        return Outcome(
            time=state.time_s,
            observation=self._read_observation(),
            applied_action=agents.applied_action,
            action_mask=agents.action_mask,
            active=agents.active,
            done=agents.done,
            truncated=state.step == state.last_step,
        )

    def _read_observation(self) -> ArrayLike:
        state, agents, observation = self.state, self.agents, self._observation
        slots = agents.occupied_slots
        if slots is None and len(self._observations) == 1:
            return self._observations[0][1](state, agents)  # Saves a copy.
        if slots is not None:
            observation.fill(0)
        if slots != []:
            for columns, read_features in self._observations:
                observation[slots or slice(None), columns] = read_features(state, agents)
        return observation


def _bind_overrides[**P, R](
    hook: Callable[Concatenate[Component, P], R], components: Sequence[Component]
) -> list[Callable[P, R]]:
    """Return the bound methods of `components` that override `hook`.

    The step loop calls only these, which avoids calls to the default no-op.
    """
    methods = (getattr(component, hook.__name__) for component in components)
    return [method for method in methods if method.__func__ is not hook]
