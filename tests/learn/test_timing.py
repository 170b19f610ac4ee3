import csv
import io
from xml.etree.ElementTree import fromstring, parse

import pytest

from gyoji.core.errors import InvalidInputError
from gyoji.evaluation.compare import evaluate_policies
from gyoji.evaluation.schemas import EvaluateRequest
from gyoji.learn.timing import TimingSearch
from gyoji.signals.plans import CYCLE, SPLITS
from gyoji.workers.executor import LocalExecutor
from gyoji.workers.scenario_import import import_scenario
from tests.support.signals import run_plain_sumo
from tests.support.uploads import CASES, NETWORK, build_scenario_files, write_files

SHORT = {"horizon_s": 150}
GRID = {"rows": 1, "cols": 2, "horizon_s": 100}


@pytest.fixture
def search_plan(train, catalog, pool):
    """Imports a directory as `junction`, and searches a plan for it."""

    def search_plan(directory, params=SHORT, decisions=1, **options):
        import_scenario(pool, catalog, "junction", [directory])
        return train(
            scenario="junction", algo="timing-plan", params=params, decisions=decisions, **options
        )

    return search_plan


@pytest.fixture
def compare_policies(catalog, pool):
    def compare_policies(name, policies, params):
        request = EvaluateRequest(
            scenario=name, policies=policies, params=params, episodes=1, seed=7, detail=False
        )
        return evaluate_policies(request, catalog, LocalExecutor(pool)).results

    return compare_policies


def list_phases(logic):
    return [(phase.get("state"), float(phase.get("duration"))) for phase in logic.iter("phase")]


def test_plain_sumo_replays_a_plan_that_outperforms_the_original_program(
    search_plan, compare_policies, catalog, tmp_path
):
    case = CASES / "begin_25200"
    card = search_plan(case, decisions=700)
    own, planned = compare_policies("junction", ["uncontrolled", card.ref], SHORT).values()
    write_files(tmp_path, {"plan.xml": catalog.export_policy(card.ref, ".xml")})
    replayed = run_plain_sumo(
        "-c", case / "scenario.sumocfg", "-a", tmp_path / "plan.xml", "-e", 25350, seed=7
    )
    assert replayed["delay_s"] == pytest.approx(planned.mean["delay_s"], abs=0.005)
    assert planned.mean["delay_s"] < 0.8 * own.mean["delay_s"]


def test_a_plan_keeps_the_order_the_clearances_and_the_minimum_green(search_plan, catalog):
    case = CASES / "all_red"
    card = search_plan(case, params=SHORT | {"min_green_s": 14})
    own = list_phases(parse(case / "scenario.net.xml").find("tlLogic"))
    planned = list_phases(fromstring(catalog.export_policy(card.ref, ".xml")))
    assert planned != own
    for (state, seconds), (own_state, own_seconds) in zip(planned, own, strict=True):
        assert state == own_state
        assert seconds >= 14 if "G" in state else seconds == own_seconds


def test_a_plan_keeps_min_dur_and_link_min_dur(search_plan, catalog, tmp_path):
    network = NETWORK.replace('state="GGgrrrGGgrrr"', 'state="GGgrrrGGgrrr" minDur="60"').replace(
        "</tlLogic>", '<param key="linkMinDur:4" value="47.0"/></tlLogic>'
    )
    card = search_plan(
        write_files(tmp_path / "case", build_scenario_files() | {"a.net.xml": network})
    )
    north_south_s, _, east_west_s, _ = (
        seconds for _, seconds in list_phases(fromstring(catalog.export_policy(card.ref, ".xml")))
    )
    assert north_south_s >= 60
    assert east_west_s >= 47


def test_a_plan_has_no_placeholder_yellow(search_plan, catalog):
    card = search_plan(CASES / "placeholder_yellow")
    planned = list_phases(fromstring(catalog.export_policy(card.ref, ".xml")))
    assert [seconds for state, seconds in planned if "y" in state] == [3, 3]


@pytest.mark.parametrize("kind", ["static", "actuated"])
def test_the_own_program_is_kept_if_the_search_does_worse(
    kind, search_plan, compare_policies, catalog, tmp_path, monkeypatch
):
    def starve_one_approach(self, progress):
        self._plan = self._space.encode_plan()
        self._plan[:, SPLITS], self._plan[:, CYCLE] = (1, 0), 600
        self.context.counters.decisions += 1

    monkeypatch.setattr(TimingSearch, "train_round", starve_one_approach)
    network = NETWORK.replace('type="static"', f'type="{kind}"').replace(
        'offset="0"', 'offset="17"'
    )
    params = SHORT | {"max_red_s": None}
    card = search_plan(
        write_files(tmp_path / "case", build_scenario_files() | {"a.net.xml": network}), params
    )
    own, kept = compare_policies("junction", ["uncontrolled", card.ref], SHORT).values()
    assert kept.episodes == own.episodes
    assert card.improved is False
    if kind == "static":
        assert b'offset="17.0"' in catalog.export_policy(card.ref, ".xml")
    else:
        assert card.formats == ["safetensors"]


def test_the_sheet_matches_the_plan_and_escapes_ids(search_plan, catalog, tmp_path):
    network = NETWORK.replace('tl="C"', 'tl="=1+1"').replace('Logic id="C"', 'Logic id="=1+1"')
    card = search_plan(
        write_files(tmp_path / "case", build_scenario_files() | {"a.net.xml": network}),
        {"horizon_s": 20},
    )
    rows = list(csv.DictReader(io.StringIO(catalog.export_policy(card.ref, ".csv").decode())))
    assert {"csv", "xml"} < set(card.formats)
    assert {row["signal"] for row in rows} == {"'=1+1"}
    assert [row["kind"] for row in rows] == ["green", "clearance"] * 2
    assert set(rows[0]["green_for"].split()) == {"N_in", "S_in"}
    sheet_phases = [(row["state"], float(row["duration_s"])) for row in rows]
    assert sheet_phases == list_phases(fromstring(catalog.export_policy(card.ref, ".xml")))
    assert sum(seconds for _, seconds in sheet_phases) == float(rows[0]["cycle_s"])


def test_a_plan_is_rejected_on_another_network_with_the_same_ids(
    search_plan, compare_policies, catalog, pool
):
    card = search_plan(CASES / "plain", {"horizon_s": 10})
    import_scenario(pool, catalog, "other", [CASES / "right_on_red"])
    with pytest.raises(InvalidInputError, match="made for another network"):
        compare_policies("other", [card.ref], {})


def test_a_common_cycle_is_kept_through_search_and_fine_tuning(train, catalog, learners):
    options = {"scenario": "grid", "params": GRID, "hyper": {"cycles": "common", "pairs": 1}}
    card = train(algo="timing-plan", decisions=400, **options)
    tuned = train(**{"from": card.ref}, decisions=80, **options)
    assert tuned.training.started_from == card.ref
    for learner in learners:
        logics = fromstring(learner.export_model())
        first, second = (sum(seconds for _, seconds in list_phases(logic)) for logic in logics)
        assert first == second <= 120


def test_a_resumed_search_matches_an_uninterrupted_one(train, catalog, tmp_path):
    options = {"scenario": "grid", "params": GRID, "algo": "timing-plan", "decisions": 560}
    options["hyper"] = {"pairs": 1, "validations": 2}
    uninterrupted = train(**options)

    def interrupt_training(progress):
        if len(progress.curve) > 1 and progress.stage == "training":
            raise InterruptedError

    with pytest.raises(InterruptedError):
        train(interrupt_training, tmp_path, **options)
    resumed = train(checkpoint_directory=tmp_path, **options)
    assert resumed.training.cost.decisions == uninterrupted.training.cost.decisions
    assert catalog.export_policy(resumed.ref, ".xml") == catalog.export_policy(
        uninterrupted.ref, ".xml"
    )
