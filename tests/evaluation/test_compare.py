import csv
import io
import re

import pytest

from gyoji.core.card import Card
from gyoji.core.errors import InvalidInputError
from gyoji.evaluation.compare import evaluate_policies
from gyoji.evaluation.intervals import estimate_mean
from gyoji.evaluation.reports import render_csv, render_html, to_csv
from gyoji.evaluation.schemas import EvaluateRequest
from gyoji.workers.executor import LocalExecutor
from tests.support.models import build_constant_model

SMALL_GRID = {"rows": 1, "cols": 1, "horizon_s": 10}


@pytest.fixture
def run_comparison(catalog, pool):
    def run_comparison(scenario="ring", **options):
        request = {"scenario": scenario, "params": {"horizon_s": 10}, "episodes": 2, **options}
        return evaluate_policies(EvaluateRequest.parse(request), catalog, LocalExecutor(pool))

    return run_comparison


def test_the_interval_uses_students_t():
    interval = estimate_mean([1, 2, 3, 4, 5])
    assert (interval.mean, interval.margin) == (3, pytest.approx(2.776 * 2.5**0.5 / 5**0.5, 1e-3))
    assert estimate_mean([4]).high is None


def test_policies_run_on_the_same_seeds_and_differences_are_paired(
    run_comparison, open_env, catalog
):
    evaluation = run_comparison(policies=["uncontrolled", "random"], seed=40, detail=False)
    uncontrolled, random = evaluation.results.values()
    env = open_env("ring", horizon_s=10)
    env.reset(41)
    assert random.episodes[1] == env.run_policy(catalog.get_policy("random"), 100).metrics
    pairs = zip(random.episodes, uncontrolled.episodes, strict=True)
    assert random.difference["mean_speed"] == estimate_mean(
        [a["mean_speed"] - b["mean_speed"] for a, b in pairs]
    )


def test_an_incompatible_policy_is_refused_if_named_and_otherwise_skipped(run_comparison):
    options = {"scenario": "grid", "episodes": 1, "detail": False}
    params = SMALL_GRID | {"observation": "sumo-rl"}
    evaluation = run_comparison(params=params, **options)
    assert "uncontrolled" in evaluation.results
    assert "requires observation='movements'" in evaluation.skipped["greedy"]
    with pytest.raises(InvalidInputError, match="requires observation='movements'"):
        run_comparison(params=params, policies=["greedy"], **options)


def test_a_card_made_for_another_network_blocks_no_other_policy(run_comparison, catalog):
    params_by_name = {"two-lanes": {"lanes": 2}, "other-signal": {"signals": ["elsewhere"]}}
    for name, params in params_by_name.items():
        card = Card(name=name, kind="uploaded", family="signals", params=params)
        catalog.stored_policies.add_model(card, b"model")
    options = {"scenario": "grid", "params": SMALL_GRID, "episodes": 1, "detail": False}
    skipped = run_comparison(**options).skipped
    for name, params in params_by_name.items():
        reason = f"'{name}@1' requires parameters that 'grid' rejects"
        assert reason in skipped[name]
        with pytest.raises(InvalidInputError, match=reason):
            run_comparison(policies=[name], **options)
        with pytest.raises(InvalidInputError, match=r"^(unknown parameter|signals)"):
            run_comparison(**options | {"params": SMALL_GRID | params})


def test_a_policy_with_other_parameters_gets_a_caveat(run_comparison, catalog):
    card = Card(name="mine", kind="uploaded", params={"length_m": 230})
    catalog.stored_policies.add_model(card, build_constant_model(3))
    evaluation = run_comparison(
        policies=["uncontrolled", "random", "mine"], episodes=1, detail=False
    )
    assert evaluation.points[0].caveats == ["mine ran with length_m=230.0, unlike uncontrolled."]


def test_a_sweep_keeps_the_metrics_that_only_later_points_have(run_comparison):
    sweep = {"parameter": "emissions", "values": [False, True]}
    evaluation = run_comparison(policies=["uncontrolled"], sweep=sweep, episodes=1, detail=False)
    rows = csv.DictReader(io.StringIO(render_csv(evaluation)))
    assert {row["emissions"]: bool(row["fuel_g"]) for row in rows} == {"false": False, "true": True}
    assert "fuel_g" in render_html(evaluation)


def test_a_sweeps_report_is_self_contained_and_escapes_user_text(run_comparison):
    sweep = {"parameter": "length_m", "values": [230, 260]}
    evaluation = run_comparison(policies=["uncontrolled", "random"], sweep=sweep)
    rows = list(csv.DictReader(io.StringIO(render_csv(evaluation))))
    assert [(row["length_m"], row["seed"]) for row in rows[3:5]] == [("230", "1"), ("260", "0")]
    assert (
        float(rows[4]["mean_speed"])
        == evaluation.sweep[1].results["uncontrolled"].episodes[0]["mean_speed"]
    )
    page = render_html(evaluation.model_copy(update={"scenario": "<script>", "swept": "$<i>^$"}))
    assert "Space-time diagram of random" in page
    assert "<script>" not in page
    assert "<i>" not in page
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}


def test_no_cell_becomes_a_formula():
    assert to_csv(["name", "value"], [["=1+1", -2.5]]).split() == ["name,value", "'=1+1,-2.5"]
