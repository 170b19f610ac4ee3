"""References for the signal benchmarks: bare libsumo and sumo-rl, and a CPU clock for both.

libsumo holds one simulation per process, so each function that simulates needs its own process.
"""

import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import psutil

from gyoji.core.scene import Scene
from gyoji.core.task import Workspace
from gyoji.sumo import engine
from gyoji.sumo.engine import Setup
from gyoji.sumo.scene import read_scene
from gyoji.traffic.signal_task import SignalParams, SignalTask
from gyoji_scenarios.signals.resco import load_resco_setup


class SignalRecording(NamedTuple):
    """The data needed to replay an episode's signal states in bare libsumo."""

    setup: Setup
    seed: int
    state_changes: list[tuple[float, str, str]]
    """The time in seconds, the signal id and the link states of each change."""
    end_s: float
    final_scene: Scene


def record_signal_states(
    setup: Setup, duration_s: float, seed: int, actions: np.ndarray
) -> SignalRecording:
    """Run a signal task, and record every state that it sets.

    Args:
        setup: The network and the demand.
        duration_s: The scenario's episode length.
        seed: The episode's seed.
        actions: Phases with shape (decision_count, agent_count).
    """
    task = SignalTask(SignalParams(), Workspace(Path()), setup, duration_s)
    task.reset(seed)
    state_changes, set_state = [], task.sumo.trafficlight.setRedYellowGreenState

    def record_and_set_state(signal_id: str, state: str) -> None:
        state_changes.append((task.time, signal_id, state))
        set_state(signal_id, state)

    with patch.object(task.sumo.trafficlight, "setRedYellowGreenState", record_and_set_state):
        for action in actions:
            task.step(action)
    return SignalRecording(setup, seed, state_changes, task.time, task.scene())


def time_replay(recording: SignalRecording) -> float:
    """Return the CPU seconds of bare libsumo for only setting the states in `recording`.

    Raises:
        RuntimeError: The replay ends with different traffic than the recorded episode.
    """
    sumo, now_s = engine.start_simulation(recording.setup, recording.seed), recording.setup.begin_s
    start_s = time.process_time()
    for time_s, signal_id, state in recording.state_changes:
        if time_s > now_s:
            sumo.simulation.step(now_s := time_s)
        sumo.trafficlight.setRedYellowGreenState(signal_id, state)
    sumo.simulation.step(recording.end_s)
    cpu_s = time.process_time() - start_s
    if read_scene(sumo, {}) != recording.final_scene:
        raise RuntimeError("the replay's final scene differs from the recorded one")
    return cpu_s


def time_sumo_rl(network: str, seed: int, actions: np.ndarray, backend: str) -> float:
    """Return the CPU seconds of sumo-rl with its defaults, including any SUMO subprocess.

    Args:
        network: The RESCO network.
        seed: SUMO's seed.
        actions: Phases with shape (decision_count, agent_count).
        backend: `libsumo` or `traci`.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_time_sumo_rl, network, seed, actions, backend).result()


def _time_sumo_rl(network: str, seed: int, actions: np.ndarray, backend: str) -> float:
    os.environ["SUMO_HOME"] = str(engine.find_executable("sumo").parents[1])
    if backend == "libsumo":
        os.environ["LIBSUMO_AS_TRACI"] = "1"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Discard SUMO's standard output.
    from sumo_rl import SumoEnvironment

    setup, _ = load_resco_setup(network)
    env = SumoEnvironment(
        str(setup.network),
        str(setup.routes[0]),
        begin_time=int(setup.begin_s),
        yellow_time=3,
        sumo_seed=seed,
        sumo_warnings=False,
    )
    env.reset()
    read_clock = create_cpu_clock()
    start_s = read_clock()
    for action in actions.tolist():
        env.step(dict(zip(env.ts_ids, action, strict=True)))
    cpu_s = read_clock() - start_s
    env.close()
    return cpu_s


def list_process_tree() -> list[psutil.Process]:
    """Return this process and all of its descendants."""
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def create_cpu_clock() -> Callable[[], float]:
    """Return a function that reads the total CPU seconds of the current process tree."""
    # This is how Linux encodes the id of a process's CPU clock.
    clock_ids = [~process.pid << 3 | 2 for process in list_process_tree()]
    latest_readings_s = {}

    def read_clock() -> float:
        for clock_id in clock_ids:
            with suppress(OSError):  # The process has exited.
                latest_readings_s[clock_id] = time.clock_gettime(clock_id)
        return sum(latest_readings_s.values())

    return read_clock


def pin_to_one_core() -> None:
    """Pin the process tree to one core. New child processes inherit the affinity."""
    core = min(os.sched_getaffinity(0))
    for process in list_process_tree():
        with suppress(psutil.NoSuchProcess):
            process.cpu_affinity([core])
