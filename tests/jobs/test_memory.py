"""A job is rejected if its estimated memory is too large, and stopped if it exceeds the limit."""

import pytest
from pydantic import TypeAdapter

from gyoji.core.errors import GyojiError, InvalidInputError
from gyoji.jobs.job import JobRequest, TrainJob, check_job
from gyoji.jobs.queue import JobQueue
from gyoji.jobs.supervisor import resume_in_foreground

GRID = {"scenario": "grid", "params": {"rows": 3, "cols": 3}}
RING = {"scenario": "ring"}
ZONES = {"scenario": "zones", "params": {"agents": 60}}
LARGE_HIDDEN = [1024] * 6


@pytest.fixture
def check_request(catalog, pool, monkeypatch):
    monkeypatch.setenv("GYOJI_JOB_MEMORY_MB", "1024")
    return lambda **job: check_job(TypeAdapter(JobRequest).validate_python(job), catalog, pool)


@pytest.mark.parametrize(
    ("task", "algo", "hyper", "cause"),
    [
        (RING, "cmaes", {"population": 10_000, "episodes": 10_000}, "population=10000 × episodes"),
        (RING, "cmaes", {"population": 10_000, "hidden": [39]}, "population=10000 × 1.. weights"),
        (RING, "cmaes", {"hidden": LARGE_HIDDEN}, "hidden: gives"),
        (RING, "ars", {"n_delta": 1000, "hidden": LARGE_HIDDEN}, "n_delta=1000"),
        (GRID, "ppo", {"episodes": 10_000}, "episodes=10000 × .* 9 agents"),
        (RING, "a2c", {"episodes": 1000, "hidden": LARGE_HIDDEN}, r"hidden=\[1024.* episodes=1000"),
        (RING, "recurrent-ppo", {"episodes": 999, "lstm_hidden_size": 1024}, "lstm_hidden_size"),
        (RING, "sac", {"batch_size": 100_000, "hidden": LARGE_HIDDEN}, "batch_size=100000"),
        (RING, "tqc", {"batch_size": 100_000}, "batch_size=100000"),
        (GRID, "qrdqn", {"batch_size": 10_000, "n_quantiles": 200}, "n_quantiles=200"),
        (GRID | {"minutes": 600}, "dqn", {"buffer_size": 10**7}, "buffer_size=10000000"),
        (GRID, "iql", {"hidden": LARGE_HIDDEN}, r"hidden=\[1024.* 9 agents"),
        (GRID, "maddpg", {"batch_size": 100_000, "hidden": []}, "9 critics"),
        (GRID, "graph-lookahead", {"episodes": 10_000}, "episodes=10000"),
        (ZONES, "dcrl", {"episodes": 4096, "hidden": 1024}, "hidden=1024 × episodes=4096"),
        (ZONES, "hybrid-q", {"minibatch": 65_536, "hidden": 1024}, "minibatch=65536"),
    ],
)
def test_training_above_the_memory_limit_is_rejected(check_request, task, algo, hyper, cause):
    with pytest.raises(InvalidInputError, match=cause):
        check_request(kind="train", **task, algo=algo, hyper=hyper)


def test_memory_estimate_depends_on_the_horizon(check_request):
    job = {"kind": "train", "scenario": "ring", "algo": "a2c", "hyper": {"episodes": 100}}
    assert check_request(**job, params={"horizon_s": 100}).algo == "a2c"
    with pytest.raises(InvalidInputError, match="horizon_s"):
        check_request(**job, params={"horizon_s": 600_000})


@pytest.mark.parametrize("scenario_id", ["ring", "grid", "zones"])
def test_recipes_fit_the_smallest_default_limit(check_request, catalog, scenario_id):
    for recipe in catalog.get_scenario(scenario_id).recipes:
        job = {"kind": "train", "scenario": scenario_id, "algo": recipe.algo}
        assert check_request(**job).algo == check_request(**job, minutes=5).algo == recipe.algo


def test_evaluation_above_the_memory_limit_is_rejected(check_request):
    job = {"kind": "evaluate", **GRID, "policies": ["random"], "episodes": 10_000}
    sweep = {"parameter": "horizon_s", "values": list(range(10, 60))}
    with pytest.raises(InvalidInputError, match="episodes=10000 × 1 policies × 50 sweep values"):
        check_request(**job, sweep=sweep)
    sweep["values"] = [10, 20, 30]
    assert check_request(**job, sweep=sweep, detail=False).episodes == 10_000
    with pytest.raises(InvalidInputError, match="9 signals"):
        check_request(**job, sweep=sweep)


def test_job_that_exceeds_the_limit_fails_without_a_retry(catalog, monkeypatch):
    monkeypatch.setenv("GYOJI_JOB_MEMORY_MB", "256")
    hyper = {"hidden": [1024], "batch_size": 6000, "learning_starts": 1, "episodes": 1}
    request = TrainJob(
        kind="train", scenario="ring", algo="sac", params={"horizon_s": 10}, hyper=hyper, minutes=1
    )
    queue = JobQueue(catalog)
    job_id = queue.submit_job(request).id
    with pytest.raises(GyojiError, match=r"used \d+ MB of memory, and the limit is 256 MB"):
        resume_in_foreground(queue, job_id, lambda job: None)
    assert queue.get_job(job_id).attempts == 1
