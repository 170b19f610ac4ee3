"""Stable-Baselines3's PPO on sumo-rl with libsumo: two simulations, one policy for all signals."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from xml.etree.ElementTree import parse

import gymnasium
import numpy as np
import sumo
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv

from gyoji_scenarios.signals.resco import load_resco_setup


def _create_sumo_rl_env(network: str, **options: object) -> gymnasium.Env:
    os.environ.update(SUMO_HOME=sumo.SUMO_HOME, LIBSUMO_AS_TRACI="1")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Discard SUMO's standard output.
    from sumo_rl import SumoEnvironment

    setup, duration_s = load_resco_setup(network)
    return SumoEnvironment(
        str(setup.network),
        str(setup.routes[0]),
        begin_time=int(setup.begin_s),
        num_seconds=int(duration_s),
        yellow_time=3,
        # Both are enabled by default, and would only slow the peer down.
        add_system_info=False,
        add_per_agent_info=False,
        sumo_warnings=False,
        **options,
    )


def _run_env_worker(network: str, pipe: Connection) -> None:
    env = _create_sumo_rl_env(network)
    pipe.send((len(env.ts_ids), env.observation_space, env.action_space))
    pipe.send(list(env.reset().values()))
    while True:
        observations, rewards, dones, _ = env.step(dict(zip(env.ts_ids, pipe.recv(), strict=True)))
        infos = [{} for _ in observations]
        if dones["__all__"]:
            infos = [
                {"terminal_observation": observation, "TimeLimit.truncated": True}
                for observation in observations.values()
            ]
            observations = env.reset()
        columns = observations.values(), rewards.values(), map(bool, infos), infos
        pipe.send(list(zip(*columns, strict=True)))


class SignalVecEnv(VecEnv):
    """Two simulations of `network`, with each signal as a separate env, as in SuperSuit."""

    get_attr = set_attr = env_method = env_is_wrapped = lambda *_: [None]

    def __init__(self, network: str) -> None:
        context = multiprocessing.get_context("fork")
        self.pipes, self.processes = [], []
        for _ in range(2):
            parent_pipe, child_pipe = context.Pipe()
            process = context.Process(target=_run_env_worker, args=(network, child_pipe))
            process.start()
            self.processes.append(process)
            self.pipes.append(parent_pipe)
        agent_count, *spaces = [pipe.recv() for pipe in self.pipes][-1]
        super().__init__(2 * agent_count, *spaces)

    def reset(self) -> np.ndarray:
        """Return the initial observations. The workers reset themselves, so call it only once."""
        return np.concatenate([pipe.recv() for pipe in self.pipes])

    def step_async(self, actions: np.ndarray) -> None:
        """Send each simulation its half of `actions`."""
        for pipe, worker_actions in zip(self.pipes, np.split(actions, 2), strict=True):
            pipe.send(worker_actions.tolist())

    def step_wait(self) -> tuple:
        """Return the observations, rewards, done flags and infos of all signals."""
        *arrays, infos = zip(*(row for pipe in self.pipes for row in pipe.recv()), strict=True)
        return (*map(np.array, arrays), infos)

    def close(self) -> None:
        """Kill the worker processes."""
        for process in self.processes:
            process.kill()
            process.join()


def _measure_delay(network: str, model_path: Path, seed: int) -> float:
    """Return `delay_s`, as gyoji defines it, of the deterministic policy at `model_path`."""
    model = PPO.load(model_path)
    with tempfile.TemporaryDirectory() as directory:
        trips_path = Path(directory, "trips.xml")
        options = f"--tripinfo-output {trips_path}"
        options += " --tripinfo-output.write-unfinished --tripinfo-output.write-undeparted"
        env = _create_sumo_rl_env(network, additional_sumo_cmd=options)
        observations, dones = env.reset(seed=seed), {"__all__": False}
        while not dones["__all__"]:
            actions, _ = model.predict(np.array(list(observations.values())), deterministic=True)
            observations, _, dones, _ = env.step(dict(zip(observations, actions, strict=True)))
        env.close()
        trips = parse(trips_path).iter("tripinfo")
        return np.mean(
            [float(trip.get("timeLoss")) + float(trip.get("departDelay")) for trip in trips]
        )


def time_peer_training(
    network: str,
    threshold_s: float,
    seeds: Sequence[int],
    time_limit_s: float,
    ppo_options: dict[str, object],
) -> tuple[float | None, float]:
    """Train until the mean delay reaches a threshold. Imports and evaluations are not timed.

    Args:
        network: The RESCO network.
        threshold_s: The mean delay to reach.
        seeds: The seeds to evaluate on after each update.
        time_limit_s: The maximum training time.
        ppo_options: Keyword arguments for `PPO`.

    Returns:
        The training time in seconds, or None if `time_limit_s` was reached, and the lowest delay.
    """
    env, training_s, min_delay_s = SignalVecEnv(network), 0.0, np.inf
    model = PPO("MlpPolicy", env, device="cpu", seed=0, **ppo_options)
    try:
        with (
            tempfile.TemporaryDirectory() as directory,
            multiprocessing.get_context("spawn").Pool(2) as evaluation_pool,
        ):
            while training_s < time_limit_s:
                start_s = time.monotonic()
                model.learn(1, reset_num_timesteps=False)
                training_s += time.monotonic() - start_s
                model.save(model_path := Path(directory, "model.zip"))
                arguments = [(network, model_path, seed) for seed in seeds]
                delay_s = np.mean(evaluation_pool.starmap(_measure_delay, arguments))
                min_delay_s = min(min_delay_s, delay_s)
                if min_delay_s <= threshold_s:
                    return training_s, min_delay_s
        return None, min_delay_s
    finally:
        env.close()
