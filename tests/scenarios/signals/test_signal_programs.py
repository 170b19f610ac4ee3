"""Programs as users write them: as a file's root, with placeholder times, with `linkIndex2`."""

import re

import pytest

from gyoji.sumo.build import write
from gyoji.sumo.engine import Setup
from gyoji.sumo.network import inspect_signals
from tests.support.cli import run_gyoji_json
from tests.support.server import start_server
from tests.support.signal_programs import (
    EAST_WEST,
    NETWORK,
    NORTH_SOUTH,
    build_logic,
    build_plan,
    get_runs,
    to_yellow,
)
from tests.support.signals import build_case_setup, get_feature, record_states
from tests.support.uploads import build_scenario_files as build_files
from tests.support.uploads import write_files

ALL_RED, WALK = "r" * 16, "r" * 12 + "GGGG"


def build_setup_without_demand(directory, phases):
    return Setup(network=NETWORK, additional=(write(directory / "a.xml", build_logic(phases)),))


def test_a_program_that_is_a_files_root_is_the_one_that_runs(upload, open_env, run_episode):
    scenario = upload("bare_program_longer")
    assert open_env(scenario).layout.action_sizes == (4,)
    assert run_episode(scenario, "uncontrolled", seed=1)["delay_s"] == pytest.approx(
        34.9, abs=0.001
    )


def test_agents_show_a_root_program_with_as_many_phases_as_the_networks(pool, tmp_path):
    greens = "GGGGGGrrrrrr", "rrrrrrGGGGGG"
    phases = [phase for green in greens for phase in ((green, 20), (to_yellow(green), 4))]
    setup = build_case_setup("plain", write(tmp_path / "root.add.xml", build_logic(phases)))
    states, _ = pool.run_function(record_states, setup, {}, [(20, [0, 1])])
    assert set(states["C"]) == {state for state, _ in phases}


def test_a_placeholder_yellow_is_replaced_and_reported(upload, run_episode):
    scenario = upload("placeholder_yellow")
    assert run_episode(scenario, "uncontrolled", seed=1)["delay_s"] == pytest.approx(
        142.3, abs=0.05
    )
    assert run_episode(scenario, "greedy", seed=1)["delay_s"] == pytest.approx(9.25, abs=0.01)
    assert run_episode(scenario, "actuated", seed=1)["delay_s"] < 15
    (report,) = inspect_signals(build_case_setup("placeholder_yellow"))
    (note,) = report.notes
    assert re.search("yellow of 90 s .* placeholder.* 3 s", note)


def test_placeholder_yellows_in_a_stored_plan_are_replaced(pool):
    greens = "GGgrrrGGgrrr", "rrrGGgrrrGGg"
    plan = build_plan(
        [phase for green in greens for phase in ((green, 20), (to_yellow(green), 90))]
    )
    states, _ = pool.run_function(
        record_states, build_case_setup("placeholder_yellow"), {}, [(20, plan)]
    )
    assert {steps for _, steps in get_runs(states["C"])} == {20, 3}


def test_taking_over_in_a_placeholder_yellow_does_not_wait_for_its_end(pool):
    states, _ = pool.run_function(
        record_states, build_case_setup("placeholder_yellow"), {}, [(19, None), (4, [1])]
    )
    assert get_runs(states["C"]) == [("yyyrrryyyrrr", 5 + 3)]


@pytest.mark.parametrize(
    ("durations_s", "expected_s"),
    [
        ((90, 90, 90, 90), [3, 2, 1]),
        ((8, 8, 8, 8), [3, 2, 1]),
        ((1, 1, 1, 1), [3, 1, 1]),
        ((30, 1000, 4, 2), [3, 4, 2]),
        ((30, 4, 30, 30), [4, 2, 1]),
        ((30, 4, 999, 1), [4, 2, 1]),
        ((25, 3, 25, 1), [3, 25, 1]),
        ((30, 9, 25, 2), [9, 25, 2]),
        ((5, 5, 5, 5), [5, 5, 5]),
    ],
)
def test_only_placeholder_clearances_are_replaced(pool, tmp_path, durations_s, expected_s):
    """The durations are those of green, yellow, all-red and red-amber."""
    phases = []
    for old, new in (NORTH_SOUTH, EAST_WEST), (EAST_WEST, NORTH_SOUTH):
        states = old, to_yellow(old), ALL_RED, re.sub("[Gg]", "u", new)
        phases += zip(states, durations_s, strict=True)
    setup = build_setup_without_demand(tmp_path, phases)
    recorded, _ = pool.run_function(record_states, setup, {}, [(1, [0]), (10, [1])])
    assert [steps for _, steps in get_runs(recorded["C"])] == expected_s
    (report,) = inspect_signals(setup)
    assert len(report.notes) == sum(map(int.__ne__, durations_s[1:], expected_s, strict=True))


@pytest.mark.parametrize(
    ("yellow_s", "clearance_s", "expected_s"), [(3, 30, 30), (90, 30, 30), (90, 90, 7)]
)
def test_pedestrians_keep_their_clearance(pool, tmp_path, yellow_s, clearance_s, expected_s):
    """A placeholder is replaced by the time to walk the crossing of 6.4 m."""
    phases = [(WALK, 30), (ALL_RED, clearance_s), (NORTH_SOUTH, 30)]
    setup = build_setup_without_demand(tmp_path, [*phases, (to_yellow(NORTH_SOUTH), yellow_s)])
    recorded, _ = pool.run_function(record_states, setup, {}, [(1, [0]), (10, [1])])
    assert get_runs(recorded["C"]) == [(ALL_RED, expected_s)]


def test_each_direction_of_a_crossing_can_have_its_own_link(upload, open_env, tmp_path):
    """Links 12 and 16 let pedestrians onto the north crossing, each from one side."""
    network = NETWORK.read_text().replace(
        'from=":C_c0" to=":C_w0"', 'from=":C_c0" to=":C_w0" tl="C" linkIndex="16"'
    )
    network = re.sub(r'(<phase [^>]*state="\w{16})', r"\1r", network).replace(
        "</tlLogic>",
        f'<phase duration="10" state="{ALL_RED}G"/>'
        f'<phase duration="9" state="{ALL_RED}r"/></tlLogic>',
    )
    walks = [("N_in", "N_out")] + [("N_out", "N_in")] * 2
    persons = (
        f'<person id="{n}" depart="0" departPos="{-5 if start == "N_in" else 5}">'
        f'<walk from="{start}" to="{end}" arrivalPos="{5 if start == "N_in" else -5}"/></person>'
        for n, (start, end) in enumerate(walks)
    )
    (tmp_path / "two.net.xml").write_text(network)
    (tmp_path / "two.rou.xml").write_text(f"<routes>{''.join(persons)}</routes>")
    env = open_env(upload("two_links", *sorted(tmp_path.glob("two.*"))), max_red_s=None)
    structure = env.layout.structure
    assert structure["movement_kind"][0, 12:].tolist() == [4] * 5
    assert structure["phase_change_s"][0, 2:, 0].tolist() == [8, 9]
    env.reset(1)
    env.step([0], 6)
    assert get_feature(env, "pedestrians")[[12, 16]].tolist() == [2, 1]
    assert get_feature(env, "wait")[[12, 16]].min() > 15
    env.step([3], 6)
    assert get_feature(env, "pedestrians")[[12, 16]].tolist() == [2, 0]


def test_the_import_report_and_results_state_the_effective_max_red(tmp_path, home):
    phases = [
        (NORTH_SOUTH, 150),
        (to_yellow(NORTH_SOUTH), 90),
        (EAST_WEST, 30),
        (to_yellow(EAST_WEST), 90),
    ]
    logic = "".join(
        f'<phase state="{state}" duration="{duration_s}"{' minDur="150"' * (duration_s == 150)}/>'
        for state, duration_s in phases
    )
    files = build_files(
        additional=f'<tlLogic id="C" programID="long" type="static">{logic}</tlLogic>'
    )
    added = run_gyoji_json(
        "scenarios", "add", write_files(tmp_path / "case", files), "--name", "long"
    )
    placeholder_note, limit_note = added["report"]["notes"]
    assert "placeholder" in placeholder_note
    limit_s = float(re.search(r"its limit is (\d+)", limit_note)[1])
    assert limit_s > 150
    arguments = "long", "--policy", "greedy", "--set", "horizon_s=10"
    assert run_gyoji_json("run", *arguments)["params"]["max_red_s"] == limit_s
    result = run_gyoji_json("evaluate", *arguments, "--episodes", 1)["results"]["greedy"]
    assert result["params"]["max_red_s"] == limit_s
    with start_server(home) as server:
        env = server.http.post("/v1/envs", json={"scenario": "long"}).json()
    assert env["params"]["max_red_s"] == env["structure"]["max_red_s"][0] == limit_s


def test_a_long_overlap_beside_plausible_yellows_is_no_placeholder(tmp_path):
    phases = [(NORTH_SOUTH, 30), ("GGyrrrGGgrrr" + "r" * (len(NORTH_SOUTH) - 12), 12)]
    phases += [(to_yellow(NORTH_SOUTH), 3), (EAST_WEST, 30), (to_yellow(EAST_WEST), 3)]
    (report,) = inspect_signals(build_setup_without_demand(tmp_path, phases))
    assert report.controllable
    assert report.notes == []
