"""Policies that fail, and scenarios with nothing to control."""

import ctypes
import re
import time

import numpy as np
import pytest

from gyoji.core.card import Card
from gyoji.core.errors import SimulationError, StorageError
from gyoji.core.policy import Decision, Policy
from gyoji.core.settings import Settings
from gyoji.evaluation.compare import evaluate_policies
from gyoji.evaluation.reports import render_csv, render_html
from gyoji.evaluation.schemas import EvaluateRequest, Evaluation
from gyoji.workers.executor import LocalExecutor
from tests.support.models import build_constant_model
from tests.support.toy import toy
from tests.support.uploads import CASES

SHORT_HORIZON = {"horizon_s": 10}


class FaultyPolicy(Policy):
    """A toy policy that fails as `fault` names, at step 4 of every seed from 1."""

    def __init__(self, fault):
        self.card = Card(name=fault)

    def preload(self):
        if self.card.name == "preload-crash":
            ctypes.string_at(0)

    def act(self, query):
        step, seed = query.observation[0]
        fault = self.card.name if step == 4 and seed >= 1 else None
        if fault == "error":
            raise RuntimeError("no weights")
        if fault == "crash":
            ctypes.string_at(0)
        if fault == "hang":
            time.sleep(3600)
        return Decision(np.full(2, 99 if fault == "bad-action" else 0))


class PreloadingPolicy(FaultyPolicy):
    """A separate class, because a task's process preloads each policy class only once."""


class CountingExecutor(LocalExecutor):
    episode_count = 0

    def attempt_rollouts(self, rollouts, should_skip):
        for attempt in super().attempt_rollouts(rollouts, should_skip):
            self.episode_count += 1
            yield attempt


@pytest.fixture
def evaluate_toy(catalog, pool, monkeypatch):
    def make_policy(name):
        return (PreloadingPolicy if name == "preload-crash" else FaultyPolicy)(name)

    monkeypatch.setattr(catalog, "get_scenario", lambda _: toy)
    monkeypatch.setattr(catalog, "get_policy", make_policy)
    monkeypatch.setattr(catalog, "get_card", lambda name: make_policy(name).card)

    def evaluate_toy(*policies, compute=None, **options):
        request = {"scenario": "toy", "policies": [*policies], "episodes": 3, "detail": False}
        request = EvaluateRequest.parse(request | options)
        return evaluate_policies(request, catalog, compute or LocalExecutor(pool))

    return evaluate_toy


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("error", "seed 1: no weights"),
        ("crash", "seed 1: the worker crashed"),
        ("bad-action", "seed 1: the action of policy 'bad-action'"),
        ("preload-crash", "seed 0: the worker crashed"),
    ],
)
def test_a_failing_reference_is_reported_and_the_others_are_compared(evaluate_toy, fault, cause):
    evaluation = evaluate_toy(fault, "first", "second")
    assert list(evaluation.failed) == [fault]
    assert evaluation.failed[fault].startswith(cause)
    assert evaluation.results == evaluate_toy("first", "second").results


def test_a_policy_that_hangs_is_not_run_on_its_remaining_seeds(evaluate_toy, pool, monkeypatch):
    monkeypatch.setattr(
        pool.get_task_process(toy, toy.params()), "settings", Settings(load_timeout_s=2)
    )
    compute = CountingExecutor(pool, 1)
    evaluation = evaluate_toy("healthy", "hang", compute=compute, episodes=4)
    assert evaluation.failed["hang"].startswith("seed 1: the worker hung")
    assert (list(evaluation.results), compute.episode_count) == (["healthy"], 4 + 2)


def test_in_a_sweep_a_policy_lacks_only_the_points_at_which_it_failed(evaluate_toy):
    evaluation = evaluate_toy("error", "healthy", sweep={"parameter": "steps", "values": [6, 3]})
    assert evaluation.failed == {"error": "seed 1 at steps=6: no weights"}
    assert [list(point.results) for point in evaluation.sweep] == [
        ["healthy"],
        ["error", "healthy"],
    ]
    assert len(render_csv(evaluation).splitlines()) == 1 + 3 * 3
    page = render_html(evaluation)
    assert "<b>error</b> failed: seed 1 at steps=6: no weights" in page
    assert "Difference from error" in page


def test_a_sweep_survives_a_point_at_which_every_policy_failed(evaluate_toy):
    evaluation = evaluate_toy("error", sweep={"parameter": "steps", "values": [6, 3]})
    assert [list(point.results) for point in evaluation.sweep] == [[], ["error"]]
    assert re.findall(r"Scores at steps = (\d)", render_html(evaluation)) == ["3"]


def test_it_is_an_error_if_every_policy_fails(evaluate_toy):
    with pytest.raises(SimulationError, match="error: seed 1: no weights; crash: seed 1: the"):
        evaluate_toy("error", "crash")


@pytest.mark.parametrize("file_name", ["card.json", "policy.onnx"])
def test_a_policy_with_a_missing_file_does_not_block_the_others(run_evaluation, catalog, file_name):
    catalog.stored_policies.add_model(Card(name="mine", kind="uploaded"), build_constant_model(3))
    (catalog.get_policy_directory("mine") / file_name).unlink()
    evaluation = run_evaluation("ring", params=SHORT_HORIZON, policies=["mine", "random"])
    assert "damaged" in evaluation.failed["mine"]
    assert list(evaluation.results) == ["random"]
    with pytest.raises(StorageError, match="damaged"):
        run_evaluation("ring", params=SHORT_HORIZON, policies=["mine"])


def test_a_stored_evaluation_without_the_optional_fields_deserializes(run_evaluation):
    sweep = {"parameter": "length_m", "values": [230]}
    evaluation = run_evaluation("ring", params=SHORT_HORIZON, sweep=sweep)
    results = {"results": {"__all__": {"events"}}}
    excluded = {"failed": True, "notes": True, **results}
    excluded["sweep"] = {"__all__": {"nothing_to_control": True, **results}}
    assert (
        Evaluation.model_validate_json(evaluation.model_dump_json(exclude=excluded)) == evaluation
    )


@pytest.mark.parametrize(
    ("case", "params", "reason"),
    [
        ("no_signal", {}, "the network has no traffic signal"),
        ("plain", {"signals": []}, "the parameters select none of the network's signals"),
        ("blinking_signal", {}, "'C': its program has no green phase"),
    ],
)
def test_without_a_signal_to_control_one_policy_runs(
    add_upload, catalog, pool, case, params, reason
):
    network = (CASES / case / "scenario.net.xml").read_text()
    request = EvaluateRequest(
        scenario=add_upload(None, network), params=SHORT_HORIZON | params, episodes=2
    )
    compute = CountingExecutor(pool)
    evaluation = evaluate_policies(request, catalog, compute)
    assert (list(evaluation.results), compute.episode_count) == (["uncontrolled"], 2)
    (note,) = evaluation.notes
    assert note.startswith("Nothing to control: ")
    assert reason in note


def test_without_a_signal_the_first_working_policy_gives_the_only_result(
    add_upload, run_evaluation, catalog, monkeypatch
):
    load_policy, crashing = catalog.get_policy, PreloadingPolicy("preload-crash")
    monkeypatch.setattr(
        catalog, "get_policy", lambda n: crashing if n == "random" else load_policy(n)
    )
    options = {
        "params": SHORT_HORIZON | {"signals": []},
        "policies": ["random", "greedy", "actuated"],
    }
    evaluation = run_evaluation(add_upload(None), **options)
    assert (list(evaluation.failed), list(evaluation.results)) == (["random"], ["greedy"])


def test_without_avs_one_policy_runs(catalog, pool):
    options = {"params": SHORT_HORIZON | {"av_share": 0}, "episodes": 1, "detail": False}
    request = EvaluateRequest(scenario="merge", policies=["uncontrolled", "random"], **options)
    compute = CountingExecutor(pool, 1)
    evaluation = evaluate_policies(request, catalog, compute)
    assert (list(evaluation.results), compute.episode_count) == (["uncontrolled"], 1)
    assert "such as an AV" in evaluation.notes[0]


def test_a_sweep_from_no_avs_keeps_every_policys_curve(run_evaluation):
    sweep = {"parameter": "av_share", "values": [0, 0.5]}
    policies = ["uncontrolled", "random"]
    evaluation = run_evaluation("merge", params=SHORT_HORIZON, policies=policies, sweep=sweep)
    assert [list(point.results) for point in evaluation.sweep] == [policies, policies]
    assert [len(point.distinct_results) for point in evaluation.sweep] == [1, 2]
    assert [note.split(":")[0] for note in evaluation.notes] == ["Nothing to control at av_share=0"]
