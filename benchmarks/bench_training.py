"""The time that PPO needs to reach a delay: `gyoji train` against Stable-Baselines3 on sumo-rl.

Both train from scratch on two cores, and are evaluated on the same seeds. gyoji's time includes
its imports, its workers' startup and its validation; the peer's time includes none of these.
The peer stops at a time limit, so a ratio may be an upper bound.
"""

import contextlib
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks.measurement import print_result, use_temporary_home
from gyoji.core.episode import VALIDATION_SEEDS, Rollout
from gyoji.learn.progress import Progress
from gyoji.learn.request import TrainRequest, check_request
from gyoji.store.catalog import Catalog
from gyoji.workers.executor import open_executor

SEEDS = VALIDATION_SEEDS[:2]
DECISIONS_PER_EPISODE = 720
SHARED_HYPERPARAMETERS = {"gamma", "gae_lambda", "learning_rate", "batch_size", "n_epochs"}


class ThresholdReachedError(Exception):
    """Stops training once a checkpoint's delay is at or below the threshold."""


def time_gyoji_training(request: TrainRequest, threshold_s: float) -> float:
    """Return the seconds until `request` reaches a delay of `threshold_s`, or infinity.

    Run it in a new process, so that the time includes the imports.
    """
    start_s = time.monotonic()
    from gyoji.learn.training import train_policy

    def check_threshold(progress: Progress) -> None:
        if any(point.metrics["delay_s"] <= threshold_s for point in progress.curve):
            raise ThresholdReachedError

    with open_executor(2) as executor, contextlib.suppress(ThresholdReachedError):
        train_policy(request, Catalog(), executor, check_threshold)
        return np.inf
    return time.monotonic() - start_s


def compare_training_time(
    network: str, params: dict[str, float], threshold_s: float, time_limit_factor: float
) -> None:
    """Print gyoji's training time, and its ratio to the peer's time.

    Args:
        network: The RESCO network.
        params: The scenario parameters for gyoji.
        threshold_s: The mean delay to reach.
        time_limit_factor: The peer's time limit, as a multiple of gyoji's time.
    """
    request = TrainRequest(scenario=f"resco-{network}", algo="ppo", params=params)
    config = check_request(request, Catalog())
    round_count = config.decisions // (config.hyper.episodes * DECISIONS_PER_EPISODE)
    hyper = {"validations": round_count // 2, "validation_episodes": len(SEEDS)}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        timed_request = request.model_copy(update={"hyper": hyper})
        gyoji_s = process.submit(time_gyoji_training, timed_request, threshold_s).result()
    print_result(f"{network}: gyoji's time to a delay of {threshold_s:.1f} s", gyoji_s, " s")
    if gyoji_s == np.inf:
        raise SystemExit(f"the recipe's budget ended before the delay reached {threshold_s:.1f} s")

    from benchmarks.training_peer import time_peer_training

    recipe_options = config.hyper.model_dump(include=SHARED_HYPERPARAMETERS)
    recipe_options["n_steps"] = DECISIONS_PER_EPISODE
    limit_s = time_limit_factor * gyoji_s
    for name, options in (("its defaults", {}), ("the recipe's settings", recipe_options)):
        peer_s, min_delay_s = time_peer_training(network, threshold_s, SEEDS, limit_s, options)
        if peer_s:
            detail = f"the peer took {peer_s:.0f} s"
        else:
            detail = f"upper bound: after {limit_s:.0f} s, its best delay was {min_delay_s:.1f} s"
        label = f"{network}: time relative to the peer with {name}"
        print_result(label, gyoji_s / (peer_s or limit_s), "×", detail=detail)


def measure_original_delay(network: str) -> float:
    """Return the mean `delay_s` of the original programs of `network` on `SEEDS`."""
    catalog = Catalog()
    scenario, policy = catalog.get_scenario(f"resco-{network}"), catalog.get_policy("uncontrolled")
    rollouts = [Rollout(scenario, scenario.params.parse(), seed, policy) for seed in SEEDS]
    with open_executor(2) as executor:
        return np.mean([result.metrics["delay_s"] for result in executor.run_rollouts(rollouts)])


if __name__ == "__main__":
    with use_temporary_home():
        compare_training_time("grid4x4", {}, measure_original_delay("grid4x4") / 2, 2.5)
        compare_training_time("cologne1", {"yellow_s": 3, "all_red_s": 0}, 22.5, 5)
