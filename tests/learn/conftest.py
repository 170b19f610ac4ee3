"""Fixtures that train on the toy tasks."""

import pytest

from gyoji.learn import training
from gyoji.learn.request import TrainRequest
from gyoji.store.catalog import Catalog
from gyoji.workers.executor import LocalExecutor
from tests.learn.toy_tasks import TOY_SCENARIOS

MINIMAL_EVALUATION = {"validations": 1, "validation_episodes": 1, "scoring_episodes": 2}


@pytest.fixture
def catalog(catalog: Catalog):
    """The usual catalog, extended by the toy scenarios."""
    get_installed = catalog.get_scenario
    catalog.get_scenario = lambda name: TOY_SCENARIOS.get(name) or get_installed(name)
    return catalog


@pytest.fixture
def train(catalog, pool):
    """`train(algo="ppo", …)` trains on `cue` with minimal validation, and returns the card."""

    def train_policy(on_progress=lambda _: None, checkpoint_directory=None, workers=2, **options):
        hyper = MINIMAL_EVALUATION | options.get("hyper", {})
        request = TrainRequest.parse({"scenario": "cue", **options, "hyper": hyper})
        executor = LocalExecutor(pool, workers)
        return training.train_policy(request, catalog, executor, on_progress, checkpoint_directory)

    return train_policy


@pytest.fixture
def learners(monkeypatch):
    """The learners of the finished training runs, in order."""
    recorded, score_policy = [], training._TrainingRun.score_policy

    def record_learner(run, snapshot):
        recorded.append(run._learner)
        return score_policy(run, snapshot)

    monkeypatch.setattr(training._TrainingRun, "score_policy", record_learner)
    return recorded
