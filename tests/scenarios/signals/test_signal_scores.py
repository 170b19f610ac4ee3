"""Scores are those of plain SUMO, over every vehicle that was due."""

import re
import shutil

import pytest

from gyoji.sumo.engine import Setup
from gyoji_scenarios.signals.demand import compute_turning_flows
from gyoji_scenarios.signals.resco import load_resco_setup
from tests.support.signals import CASES, FixedPlan, run_plain_sumo
from tests.support.uploads import build_scenario_files, measure_sumo_arrivals, write_files

_ROWS = re.findall(
    r"^\| `(\w+)` \|.*?\| (\d+) / (\d+) \| ([\d.]+) \|", (CASES / "README.md").read_text(), re.M
)
RESULTS = {name: (int(due), int(arrived), float(loss_s)) for name, due, arrived, loss_s in _ROWS}
RESULTS["unsorted_departures"] = RESULTS["plain"]  # Its import sorts them.
WITHOUT_AGENTS = {"blinking_signal", "no_signal", "one_green_phase"}


def assert_same_metrics(metrics, plain):
    assert {name: metrics[name] for name in plain} == pytest.approx(plain, abs=0.003)


def test_every_case_that_runs_has_a_result():
    directories = {directory.name for directory in CASES.glob("*/")}
    assert directories - set(RESULTS) == {"unknown_edge", "unknown_edge_late"}


@pytest.mark.parametrize("case", RESULTS)
def test_an_uncontrolled_case_matches_plain_sumo(upload, run_episode, case):
    metrics = run_episode(upload(case), "uncontrolled")
    vehicles, arrived, time_loss_s = RESULTS[case]
    assert (metrics["vehicles"], metrics["arrived"]) == (vehicles, arrived)
    assert metrics["arrived_time_loss_s"] == pytest.approx(time_loss_s, abs=0.011)
    assert metrics["never_inserted"] == {"oversaturated": 913, "placeholder_yellow": 5}.get(case, 0)
    assert metrics["walks"] == (20 if case == "ped_only_phase" else 0)
    assert metrics["collisions"] == metrics["teleports"] == 0
    reference_case = "plain" if case == "unsorted_departures" else case
    assert_same_metrics(metrics, run_plain_sumo("-c", CASES / reference_case / "scenario.sumocfg"))


@pytest.mark.parametrize("case", sorted(set(RESULTS) - {"oversaturated", "calibrator_flow"}))
def test_under_control_every_trip_of_a_case_ends_safely(upload, open_env, run_episode, case):
    assert len(open_env(upload(case)).layout.agents) == (case not in WITHOUT_AGENTS)
    for policy in "random", "greedy", "actuated":
        metrics = run_episode(upload(case), policy, horizon_s=1500)
        parked_count = 8 if case == "parked_cars" else 0
        assert metrics["arrived"] + parked_count == metrics["vehicles"] == RESULTS[case][0]
        assert metrics["walks"] == (20 if case == "ped_only_phase" else 0)
        assert metrics["collisions"] == metrics["teleports"] == 0


def list_resco_arguments(name, horizon_s):
    setup, _ = load_resco_setup(name)
    end_s = setup.begin_s + horizon_s
    return "-n", setup.network, "-r", setup.routes[0], "-b", setup.begin_s, "-e", end_s


@pytest.mark.parametrize(("name", "scale"), [("ingolstadt1", 2.5), ("cologne3", 0.6)])
def test_scaled_demand_gives_plain_sumos_delay(run_episode, name, scale):
    metrics = run_episode(f"resco-{name}", "uncontrolled", horizon_s=303, demand_scale=scale)
    assert_same_metrics(metrics, run_plain_sumo(*list_resco_arguments(name, 303), "--scale", scale))


def test_bicycles_and_parked_vehicles_count(upload, run_episode, tmp_path):
    routes = tmp_path / "mixed.rou.xml"
    routes.write_text("""<routes><vType id="bike" vClass="bicycle"/>
        <flow id="b" type="bike" from="N_in" to="S_out" end="300" period="1.5"/>
        <flow id="c" from="E_in" to="W_out" end="300" period="2.5"/>
        <trip id="p" from="W_in" to="E_out" depart="40">
            <stop edge="E_out" duration="900" parking="true"/></trip></routes>""")
    network = next((CASES / "plain").glob("*.net.xml"))
    metrics = run_episode(upload("mixed", network, routes), "uncontrolled", horizon_s=250)
    assert metrics["never_inserted"] > 0
    assert_same_metrics(metrics, run_plain_sumo("-n", network, "-r", routes, "-e", 250))


@pytest.mark.parametrize("limit_s", [0, 10])
def test_timed_out_departures_are_discarded_as_in_sumo_and_counted(
    upload, run_episode, tmp_path, limit_s
):
    flow = '<flow id="f" from="N_in" to="S_out" end="250" period="1.25"/>'
    options = f'<max-depart-delay value="{limit_s}"/><step-length value="0.5"/>'
    directory = write_files(
        tmp_path, build_scenario_files(flow, options=options, end='<end value="500"/>')
    )
    timeout_scenario = upload(f"timeout_scenario{limit_s}", directory)
    metrics = run_episode(timeout_scenario, "uncontrolled")
    arrived, time_loss_s = measure_sumo_arrivals(directory / "a.sumocfg")
    assert metrics["arrived_time_loss_s"] == pytest.approx(time_loss_s, abs=0.011)
    assert (metrics["vehicles"], metrics["arrived"]) == (200, arrived)
    assert metrics["never_inserted"] == 200 - arrived > 0
    later = run_episode(timeout_scenario, "uncontrolled", horizon_s=600)
    assert later["delay_s"] - metrics["delay_s"] == pytest.approx(100 * (200 - arrived) / 200)


def test_a_program_in_an_included_file_is_the_one_controlled(upload, open_env, tmp_path):
    states = "GGgrrrrrrrrr", "rrrGGgrrrGGg", "rrrrrrGGgrrr"
    phases = "".join(f'<phase duration="20" state="{state}"/>' for state in states)
    logic = f'<tlLogic id="C" programID="x" type="static">{phases}</tlLogic>'
    files = build_scenario_files(additional='<include href="t.xml"/>')
    write_files(tmp_path, files | {"t.xml": f'<tlLogics version="1.20">{logic}</tlLogics>'})
    assert open_env(upload("included", tmp_path)).layout.action_sizes == (3,)


def test_crossings_that_sumo_does_not_load_are_not_queried(upload, run_episode, tmp_path):
    network = next((CASES / "ped_only_phase").glob("*.net.xml")).read_text()
    files = build_scenario_files(options='<no-internal-links value="true"/>') | {
        "a.net.xml": network
    }
    flat = upload("flat", write_files(tmp_path, files))
    assert run_episode(flat, "random", observation="sumo-rl", horizon_s=200)["arrived"] > 0


def test_starving_an_approach_increases_delay_and_max_wait(upload, open_env):
    env = open_env(upload("plain"), max_red_s=None)
    env.reset(42)
    metrics = env.step([0], 1000).metrics
    assert metrics["arrived_time_loss_s"] < 10 < 200 < metrics["delay_s"]
    assert metrics["max_wait_s"] > 800


def test_a_fork_ends_with_the_same_metrics_and_scene(upload, open_env, catalog):
    env, greedy = open_env(upload("oversaturated"), horizon_s=300), catalog.get_policy("greedy")
    env.reset(1)
    env.run_policy(greedy, 25)
    clone = env.fork()
    metrics = clone.run_policy(greedy, 100).metrics
    assert metrics["arrived"] > 100
    assert env.run_policy(greedy, 100).metrics == metrics
    assert clone.get_scene() == env.get_scene()
    assert env.get_scene().vehicles
    clone.close()


def test_a_fixed_plan_matches_plain_sumo_with_its_file(run_episode, tmp_path):
    plan = tmp_path / "plan.add.xml"
    metrics = run_episode("resco-cologne3", FixedPlan(plan), horizon_s=600)
    assert_same_metrics(metrics, run_plain_sumo(*list_resco_arguments("cologne3", 600), "-a", plan))
    assert metrics != run_episode("resco-cologne3", "uncontrolled", horizon_s=600)


def test_demand_is_routed_in_a_directory_with_a_comma(tmp_path):
    directory = shutil.copytree(CASES / "plain", tmp_path / "Smith, J")
    setup = Setup(network=directory / "scenario.net.xml", routes=(directory / "scenario.rou.xml",))
    assert compute_turning_flows(setup, 900, directory)["N_in", "S_out"] > 0


def test_the_default_decision_suits_any_step_length(upload, open_env, tmp_path):
    config = shutil.copytree(CASES / "plain", tmp_path / "odd") / "scenario.sumocfg"
    config.write_text(config.read_text().replace("</time>", '<step-length value="0.3"/></time>'))
    env = open_env(upload("odd", config.parent))
    env.reset(1)
    assert env.step([1]).time == 5.1
    assert env.step([1], 1000).metrics["arrived"] > 50
