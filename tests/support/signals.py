"""Recording signal episodes. Workers import this module to run its functions."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from xml.etree.ElementTree import parse

import numpy as np

from gyoji.core.card import Card
from gyoji.core.policy import Policy
from gyoji.core.task import Workspace
from gyoji.policies.timing_plan import TimingPlan
from gyoji.sumo.build import element, write
from gyoji.sumo.engine import Setup, find_executable, load_libsumo
from gyoji.traffic.signal_counts import MOVEMENT_FEATURES
from gyoji.traffic.signal_task import SignalParams, SignalTask
from gyoji_scenarios.signals.resco import load_resco_setup

CASES = Path(__file__).parents[1] / "cases"


def build_case_setup(case, *additional, **options):
    directory = CASES / case
    additional = (*directory.glob("*.add.xml"), *additional)
    return Setup(network=next(directory.glob("*.net.xml")), additional=additional, options=options)


def get_feature(env, name, agent=0):
    """Return the feature `name` of each movement, in vehicles or seconds."""
    columns = [
        n for n, column in enumerate(env.layout.observation_names) if column.startswith(name + "[")
    ]
    return (env.last.observation[agent, columns] * MOVEMENT_FEATURES.get(name, 1)).round(3)


def create_recorded_task(setup, params, directory):
    """Return a task, and a dict to which it appends each agent's state after every SUMO step."""
    task = SignalTask(SignalParams.parse(params), Workspace(Path(directory)), setup, 86_400)
    states = {signal: [] for signal in task.layout.agents}

    def append_states():
        for signal, history in states.items():
            history.append(task.sumo.trafficlight.getRedYellowGreenState(signal))

    task.step_callbacks.append(append_states)
    return task, states


def record_decisions(setup, params, actions):
    """Return signal C's state in each SUMO step, and each decision's mask and applied action."""
    task, states = create_recorded_task(setup, params, ".")
    outcome, decisions = task.reset(0), []
    for action in actions:
        mask = outcome.action_mask[0].tolist()
        outcome = task.step(None if action is None else np.array([action % len(mask)]))
        decisions.append((mask, outcome.applied_action[0]))
    return states["C"], decisions


def record_states(setup, params, segments, seed=0):
    """Return each agent's state in each SUMO step, and the structure.

    A segment is a number of decisions and what drives them: a policy, a plan's XML, None for the
    network's own programs, or the actions to sample from.
    """
    with tempfile.TemporaryDirectory() as directory:
        task, states = create_recorded_task(setup, params, directory)
        task.reset(seed)
        rng, drivers = np.random.default_rng(seed), {None: lambda _: None}
        for decision_count, source in segments:
            if not isinstance(source, list) and source not in drivers:
                policy = TimingPlan(FixedPlan.card, source) if isinstance(source, bytes) else source
                drivers[source] = policy.driver(task)
            for _ in range(decision_count):
                if isinstance(source, list):
                    task.step(rng.choice(source, len(task.controllers)) % task.layout.action_sizes)
                else:
                    task.step(drivers[source](None))
    return states, task.layout.structure


class FixedPlan(Policy):
    """Uneven greens and offsets at every signal, also written to a file for plain SUMO."""

    card = Card(name="fixed-plan", family="signals", env_only=True)

    def __init__(self, output_path):
        self.output_path = output_path

    def driver(self, task):
        plans = {
            c.signal_id: c.cycle([21 - 4 * n for n in range(c.action_count)], 13 + 17 * agent)
            for agent, c in enumerate(task.controllers)
        }
        logics = (plan.program.to_xml(signal) for signal, plan in plans.items())
        write(self.output_path, element("additional", *logics))
        return task.run_programs(list(plans.values()))


def run_plain_sumo(*arguments, seed=42):
    """Return the delay and the number of vehicles, from the trip records of the sumo program."""
    with tempfile.NamedTemporaryFile(suffix=".xml") as trips:
        options = f"--seed={seed} --time-to-teleport=-1 --precision=3 --xml-validation=never"
        output = [f"--tripinfo-output={trips.name}", "--tripinfo-output.write-undeparted"]
        command = [find_executable("sumo"), *map(str, arguments), *options.split(), *output]
        subprocess.run(command, check=True, capture_output=True)
        records = [node.attrib for node in parse(trips.name).iter("tripinfo")]
    # A vehicle that is due at the very end gets a record, but was not due before it.
    due = [trip for trip in records if trip["depart"] != "-1" or float(trip["departDelay"])]
    delay_s = fmean(float(trip["timeLoss"]) + float(trip["departDelay"]) for trip in due)
    return {"delay_s": delay_s, "vehicles": len(due)}


def run_sumo_rl_episode(name, actions, seed):
    """Return sumo-rl's own observations and rewards on a RESCO network, by step and agent."""
    os.environ |= {"SUMO_HOME": str(find_executable("sumo").parents[1]), "LIBSUMO_AS_TRACI": "1"}
    sys.modules["traci"] = load_libsumo()
    from sumo_rl import SumoEnvironment, TrafficSignal

    setup, _ = load_resco_setup(name)
    env = SumoEnvironment(
        net_file=str(setup.network),
        route_file=str(setup.routes[0]),
        begin_time=int(setup.begin_s),
        yellow_time=3,
        sumo_seed=seed,
        sumo_warnings=False,
        reward_fn=lambda signal: {k: f(signal) for k, f in TrafficSignal.reward_fns.items()},
    )
    env.reset()
    return [env.step(action)[:2] for action in actions]
