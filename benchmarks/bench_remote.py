"""Remote stepping of sumo-rl's single intersection, against bare libsumo and a local batch."""

import contextlib
import time
from collections.abc import Callable
from functools import partial

import gymnasium
import numpy as np

import gyoji
from benchmarks import signals_peers
from benchmarks.measurement import print_result, use_temporary_home
from gyoji.store.catalog import Catalog
from gyoji.sumo.importing.metadata import Manifest
from gyoji.workers.pool import get_shared_pool
from tests.support import cli
from tests.support.server import start_server
from tests.support.uploads import SUMO_RL_NETS

SCENARIO_ID = "single-intersection"
DECISION_COUNT, BATCH_DECISION_COUNT, ROUND_COUNT, ENV_COUNT = 720, 240, 5, 16
HORIZON_S = 5 * DECISION_COUNT + 5
ACTIONS = np.repeat(
    np.random.default_rng(0).integers(2, size=(DECISION_COUNT // 4, ENV_COUNT)), 4, axis=0
)
"""A random phase every 20 s, with shape (DECISION_COUNT, ENV_COUNT)."""


def time_steps(env: gymnasium.Env | gymnasium.vector.VectorEnv, actions: np.ndarray) -> float:
    """Return the seconds that `env` takes to step through `actions`, and close it."""
    with contextlib.closing(env):
        env.reset(seed=0)
        start_s = time.perf_counter()
        for action in actions:
            env.step(action)
        return time.perf_counter() - start_s


def time_single_env(url: str | None) -> float:
    """Return the stepping time in seconds of one env at `url`, or of a local one for None."""
    return time_steps(gyoji.make(SCENARIO_ID, url=url, horizon_s=HORIZON_S), ACTIONS[:, 0])


def time_batch(url: str | None) -> float:
    """Return the stepping time in seconds of a batch at `url`, or of a local one for None."""
    envs = gyoji.make_vec(SCENARIO_ID, ENV_COUNT, url=url, horizon_s=HORIZON_S)
    return time_steps(envs, ACTIONS[:BATCH_DECISION_COUNT])


def compare_throughput(
    label: str, subject: Callable[[], float], reference: Callable[[], float], step_count: int
) -> None:
    """Print the throughput of `subject` relative to `reference`, over alternating rounds.

    Both functions run `step_count` steps, and return the seconds taken.
    """
    subject_s, reference_s = np.array([(subject(), reference()) for _ in range(ROUND_COUNT)]).T
    rates = step_count / np.median(subject_s), step_count / np.median(reference_s)
    detail = "{:,.0f} against {:,.0f} steps/s".format(*rates)
    print_result(label, 100 * np.median(reference_s / subject_s), "%", detail=detail)


def measure_stepping(url: str) -> None:
    """Compare local stepping, stepping on the server at `url`, and bare libsumo."""
    pool, directory = get_shared_pool(), Catalog().get_scenario(SCENARIO_ID).files
    setup = Manifest.from_directory(directory).to_setup(directory)
    recording = pool.run_function(
        signals_peers.record_signal_states, setup, HORIZON_S, 0, ACTIONS[:, :1]
    )
    time_libsumo = partial(pool.run_function, signals_peers.time_replay, recording)
    for location, env_url in (("local", None), ("remote", url)):
        label = f"one {location} env: throughput relative to bare libsumo"
        compare_throughput(label, partial(time_single_env, env_url), time_libsumo, DECISION_COUNT)
    label = f"remote batch of {ENV_COUNT}: throughput relative to a local batch"
    step_count = BATCH_DECISION_COUNT * ENV_COUNT
    compare_throughput(label, partial(time_batch, url), partial(time_batch, None), step_count)


if __name__ == "__main__":
    with use_temporary_home() as home:
        cli.run_gyoji("scenarios", "add", SUMO_RL_NETS / SCENARIO_ID, "--name", SCENARIO_ID)
        with start_server(home) as server:
            measure_stepping(server.url)
