"""Digests of seeded episodes, and the scores of the shipped policies.

`python -m tests.pins.episodes` adds the entries that `episodes.json` lacks, and drops those of
other scenario versions. It never overwrites one: a changed episode needs a new `Scenario.version`.
After retraining a shipped policy, delete its entries first.
"""

import json
from pathlib import Path

import numpy as np

from gyoji.core import plugins
from gyoji.core.scenario import resolve_params
from gyoji.store.catalog import Catalog
from gyoji.workers.env import Env
from gyoji.workers.pool import get_shared_pool

PINS_PATH = Path(__file__).with_name("episodes.json")
SEED = 11
_DIGEST_FIELDS = ("observation", "applied_action", "action_mask", "reward_terms", "active", "done")
_SHORT_PARAMS = {"signals": {"horizon_s": 200}, "highway": {"search_iterations": 20}, "zones": {}}


def list_scenarios():
    """Return the scenarios that ship with gyoji, without any installed plug-in."""
    scenarios = plugins.load_all_scenarios()
    return [entry for entry in scenarios if entry.task.__module__.startswith("gyoji_scenarios")]


def list_digest_cases():
    """Map a key to (scenario, policy name) for a baseline and each shipped policy of a family."""
    cases, scenarios = {}, list_scenarios()
    for scenario in scenarios:
        baseline = "greedy" if scenario.family == "signals" else scenario.baselines[0].card.name
        family = [other for other in scenarios if other.family == scenario.family]
        for name in (baseline, *(name for other in family for name in other.shipped)):
            cases[f"{scenario.id}@{scenario.version} {name}"] = scenario, name
    return cases


def list_score_cases():
    """Map a key to (scenario, policy name) for each shipped policy on its own scenario."""
    return {
        f"{scenario.id}@{scenario.version} {name}": (scenario, name)
        for scenario in list_scenarios()
        for name in scenario.shipped
    }


def open_policy_env(scenario, policy, overrides):
    """Return an env of `scenario` with the parameters that `policy` needs, and `overrides`."""
    return Env(
        get_shared_pool().get_task_process(
            scenario, resolve_params(policy.card, scenario, overrides)
        )
    )


def compute_digest(scenario, policy_name):
    """Return the metrics of a short episode, and a checksum of each field of its step results.

    A checksum is a sum with fixed random weights. Unlike a hash, it can be compared with a
    tolerance, since ONNX Runtime rounds differently on different CPUs.
    """
    policy = Catalog().get_policy(policy_name)
    overrides = _SHORT_PARAMS.get(scenario.family, {"horizon_s": 60})
    reward = dict.fromkeys(scenario.params.REWARD_TERMS, 1.0)
    env = open_policy_env(scenario, policy, {**overrides, "reward": reward})
    steps = [env.reset(SEED)]
    while not steps[-1].ended:
        steps.append(env.run_policy(policy))
    env.close()
    digest = {"step_count": len(steps), **steps[-1].metrics}
    for field in _DIGEST_FIELDS:
        values = np.array([step.record[field] for step in steps], float).ravel()
        weights = np.random.RandomState(0).uniform(1, 2, len(values))  # Its stream is frozen.
        digest[f"{field}_checksum"] = float(values @ weights)
    return digest


def compute_score(scenario, policy_name):
    """Return the objective of one episode with the default parameters, over the whole horizon."""
    policy = Catalog().get_policy(policy_name)
    env = open_policy_env(scenario, policy, {})
    env.reset(SEED)
    metrics = env.run_policy(policy, 10**6).metrics
    env.close()
    return scenario.compute_score(metrics)


def read_pins():
    """Return the contents of `episodes.json`."""
    return json.loads(PINS_PATH.read_text())


def main():
    pins = read_pins()
    for kind, cases, compute in (
        ("digests", list_digest_cases(), compute_digest),
        ("scores", list_score_cases(), compute_score),
    ):
        known = pins[kind]
        pins[kind] = {key: known[key] if key in known else compute(*cases[key]) for key in cases}
    PINS_PATH.write_text(json.dumps(pins, indent=1) + "\n")


if __name__ == "__main__":
    main()
