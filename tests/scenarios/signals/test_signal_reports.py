"""Controllability is read from the files, for the program that SUMO runs."""

import pytest

from gyoji.signals.stages import find_stages
from gyoji.sumo.network import inspect_signals, read_network
from tests.support.signals import build_case_setup


@pytest.mark.parametrize(
    ("case", "phases"),
    [
        ("all_red", (0, 3)),
        ("ped_only_phase", (0, 2, 5)),
        ("right_on_red", (0, 2)),
        ("several_programs", (0, 2, 4, 6)),
        ("t_protected_permissive", (0, 2, 4)),
    ],
)
def test_the_stages_are_the_greens_of_the_running_program(case, phases):
    assert find_stages(read_network(build_case_setup(case)), "C").phase_indices == phases


@pytest.mark.parametrize(
    ("case", "signal", "reason"),
    [
        ("blinking_signal", "C", "no green"),
        ("one_green_phase", "C", "only one green"),
        ("rail_crossing", "RS", "rail signal"),
        ("rail_crossing", "X", "level crossing"),
    ],
)
def test_an_uncontrollable_signal_reports_the_reason(case, signal, reason):
    (report,) = (
        report for report in inspect_signals(build_case_setup(case)) if report.id == signal
    )
    assert not report.controllable
    assert reason in report.reason


@pytest.mark.parametrize(
    ("addition", "reason"),
    [
        ('<tlLogic id="C" programID="0" offset="7"/>', None),
        ('<tlLogic id="C" type="static" programID="off"/>', "it is switched off"),
        ('<wautJunction wautID="day" junctionID="C"/>', "a timetable (WAUT) switches its programs"),
    ],
)
def test_an_additional_file_overrides_the_network(tmp_path, addition, reason):
    path = tmp_path / "more.add.xml"
    path.write_text(f"<additional>{addition}</additional>")
    assert [report.reason for report in inspect_signals(build_case_setup("plain", path))] == [
        reason
    ]
