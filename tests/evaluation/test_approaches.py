import csv
import io
from xml.etree.ElementTree import parse

import numpy as np
import pytest

from gyoji.core.settings import Settings
from gyoji.evaluation.approaches import get_level_of_service
from gyoji.evaluation.compare import evaluate_policies
from gyoji.evaluation.reports import render_approaches_csv, render_html
from gyoji.evaluation.schemas import EvaluateRequest
from gyoji.store.catalog import Catalog
from gyoji.workers.executor import LocalExecutor
from gyoji.workers.scenario_import import import_scenario
from tests.support.uploads import CASES, build_configuration, run_sumo, write_files

APPROACH_EDGES = ("N_in", "E_in", "S_in", "W_in")
DURATION_S = 600
DEMAND = """<routes><vType id="bus" vClass="bus" length="5"/><vType id="car"/>
<flow id="n" type="car" from="N_in" to="S_out" begin="0" end="400" period="9"/>
<flow id="e" type="car" from="E_in" to="W_out" begin="0" end="400" period="14"/>
<flow id="w" type="car" from="W_in" to="S_out" begin="0" end="400" period="25"/>
<flow id="b" type="bus" from="S_in" to="N_out" begin="0" end="400" period="50"/>
<personFlow id="p" begin="0" end="300" period="20" departPos="110">
<walk from="N_in" to="S_out" arrivalPos="30"/></personFlow></routes>"""


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    files = {
        "a.net.xml": (CASES / "ped_only_phase/scenario.net.xml").read_text(),
        "a.rou.xml": DEMAND,
        "a.sumocfg": build_configuration(end=f'<end value="{DURATION_S}"/>'),
    }
    return write_files(tmp_path_factory.mktemp("case"), files)


@pytest.fixture(scope="module")
def evaluate_case(case, pool, tmp_path_factory):
    catalog = Catalog(Settings(home=tmp_path_factory.mktemp("home")))
    import_scenario(pool, catalog, "by-approach", [case])

    def evaluate_case(**options):
        request = {"scenario": "by-approach", "episodes": 1, "seed": 42, **options}
        return evaluate_policies(EvaluateRequest.parse(request), catalog, LocalExecutor(pool))

    return evaluate_case


@pytest.fixture(scope="module")
def evaluation(evaluate_case):
    return evaluate_case(policies=["uncontrolled", "greedy"])


@pytest.fixture(scope="module")
def rows(evaluation):
    return {(row.approach, row.mode): row for row in evaluation.results["uncontrolled"].approaches}


@pytest.fixture(scope="module")
def read_sumo_output(case, tmp_path_factory):
    """A function that returns the elements `tag` that plain SUMO wrote for the same run."""
    directory = tmp_path_factory.mktemp("measured")
    detectors = "".join(
        f'<laneAreaDetector id="{edge_id}" lane="{edge_id}_1" pos="0" endPos="-0.01" period="1" '
        'speedThreshold="0.1" timeThreshold="0" jamThreshold="500" file="interval.xml"/>'
        for edge_id in APPROACH_EDGES
    )
    write_files(
        directory,
        {"a.xml": f'<additional><edgeData id="e" file="edge.xml"/>{detectors}</additional>'},
    )
    options = [
        "-a",
        directory / "a.xml",
        "--tripinfo-output",
        directory / "tripinfo.xml",
        "--seed=42",
    ]
    process = run_sumo(case / "a.sumocfg", *options, "--time-to-teleport=-1")
    assert process.returncode == 0, process.stderr

    def read_sumo_output(tag, file=None):
        return [node.attrib for node in parse(directory / f"{file or tag}.xml").iter(tag)]

    return read_sumo_output


@pytest.mark.parametrize("edge_id", APPROACH_EDGES)
def test_an_approach_agrees_with_sumos_edge_data_detectors_and_trips(
    rows, read_sumo_output, edge_id
):
    row = rows[edge_id, "bus" if edge_id == "S_in" else "vehicle"]
    (edge,) = (record for record in read_sumo_output("edge") if record["id"] == edge_id)
    trips = [
        record
        for record in read_sumo_output("tripinfo")
        if record["departLane"].startswith(edge_id)
    ]
    queue_lengths = [
        int(record["maxJamLengthInVehicles"])
        for record in read_sumo_output("interval")
        if record["id"] == edge_id
    ]
    waiting_time_s, time_loss_s = (
        np.mean([float(t[key]) for t in trips]) for key in ("waitingTime", "timeLoss")
    )
    assert row.volume_per_h == int(edge["left"]) * 3600 / DURATION_S
    assert waiting_time_s < row.delay_s < time_loss_s
    assert row.stops == pytest.approx(np.mean([int(t["waitingCount"]) for t in trips]), abs=0.05)
    assert row.queue_p95 == np.quantile(queue_lengths, 0.95, method="inverted_cdf") > 0


def test_buses_and_pedestrians_are_counted_separately(rows, read_sumo_output):
    assert (rows["S_in", "vehicle"].volume_per_h, rows["S_in", "vehicle"].delay_s) == (0, None)
    assert rows[None, "vehicle"].volume_per_h == sum(
        rows[r, "vehicle"].volume_per_h for r in APPROACH_EDGES
    )
    walks, pedestrians = read_sumo_output("walk", "tripinfo"), rows[None, "pedestrian"]
    assert pedestrians.volume_per_h == len(walks) * 3600 / DURATION_S
    waiting_time_s = np.mean([float(walk["waitingTime"]) for walk in walks])
    assert pedestrians.delay_s == pytest.approx(waiting_time_s, rel=0.05)


def test_measuring_is_optional_and_does_not_change_the_episodes(evaluate_case, evaluation):
    unmeasured = evaluate_case(policies=["greedy"], detail=False).results["greedy"]
    assert unmeasured.episodes == evaluation.results["greedy"].episodes
    assert unmeasured.approaches == []


def test_the_report_and_the_table_show_the_change_from_the_first_policy(evaluation, rows):
    table = csv.DictReader(io.StringIO(render_approaches_csv(evaluation)))
    reference, greedy = (
        row for row in table if (row["approach"], row["mode"]) == ("N_in", "vehicle")
    )
    assert float(reference["delay_s"]) == rows["N_in", "vehicle"].delay_s
    change_s = float(greedy["delay_s"]) - float(reference["delay_s"])
    assert float(greedy["delay_change_s"]) == change_s
    page = render_html(evaluation)
    for text in (f"<td>{change_s:+.1f}</td>", "delay under greedy", "Buses", "Pedestrians", "to S"):
        assert text in page


def test_a_level_of_service_includes_its_upper_limit():
    delays_s = (0, 10, 10.1, 35, 55, 80, 80.1)
    assert "".join(get_level_of_service(delay_s, "vehicle") for delay_s in delays_s) == "AABCDEF"
    assert get_level_of_service(61, "pedestrian") == "F"
