"""The scenarios in tests/cases, and those that come with sumo-rl."""

import pytest

from gyoji.core.errors import InvalidInputError
from tests.support.uploads import CASES, SUMO_RL_NETS

# Vehicles, arrivals, their mean time loss in plain `sumo --seed 42`, and controllable signals.
EXPECTED_RESULTS = {
    "plain": (60, 60, 21.77, ["C"]),
    "ped_only_phase": (60, 60, 54.30, ["C"]),
    "all_red": (60, 60, 27.56, ["C"]),
    "t_protected_permissive": (60, 60, 17.97, ["C"]),
    "one_green_phase": (60, 60, 2.74, None),
    "several_programs": (60, 60, 29.69, ["C"]),
    "right_on_red": (60, 60, 15.43, ["C"]),
    "blinking_signal": (60, 60, 3.69, []),
    "actuated_half_second": (60, 60, 8.19, ["C"]),
    "rail_crossing": (62, 62, 18.18, ["C"]),
    "begin_25200": (60, 60, 21.77, ["C"]),
    "trips_and_flows": (94, 94, 17.23, ["C"]),
    "unsorted_departures": (60, 60, 21.77, ["C"]),  # Plain SUMO drops 29; sorted, it is `plain`.
    "non_ascii_ids": (60, 60, 21.77, ["Plaça_交差点"]),
    "no_signal": (60, 60, 5.31, []),
    "oversaturated": (1800, 820, 45.77, ["C"]),
}


@pytest.mark.parametrize("case", EXPECTED_RESULTS)
def test_an_imported_case_runs_as_in_plain_sumo(import_files, run_episode, case):
    vehicles, arrived, time_loss_s, signals = EXPECTED_RESULTS[case]
    report = import_files(CASES / case)
    metrics = run_episode()
    assert report.vehicles == metrics["vehicles"] == vehicles
    assert report.persons == (20 if case == "ped_only_phase" else 0)
    assert metrics["arrived"] == arrived
    assert metrics["arrived_time_loss_s"] == pytest.approx(time_loss_s, abs=0.015)
    assert metrics["teleports"] == metrics["collisions"] == 0
    assert all(signal.controllable != bool(signal.reason) for signal in report.signals)
    if signals is not None:
        assert [signal.id for signal in report.signals if signal.controllable] == signals
        assert any("no agents" in note for note in report.notes) == (not signals)


@pytest.mark.parametrize("case", ["unknown_edge", "unknown_edge_late"])
def test_a_broken_case_is_refused_and_leaves_no_files(import_files, catalog, home, case):
    with pytest.raises(InvalidInputError, match=r"scenario\.rou\.xml: .*'nowhere'.*'lost'"):
        import_files(CASES / case)
    assert catalog.uploads.list_ids() == []
    assert not list(home.rglob("*.xml"))


@pytest.mark.parametrize(
    ("directory", "vehicles", "signals"), [("RESCO/cologne1", 2015, 1), ("4x4loop", 200, 16)]
)
def test_sumo_rl_directories_import_unmodified(import_files, directory, vehicles, signals):
    report = import_files(SUMO_RL_NETS / directory)
    assert report.vehicles == vehicles
    assert sum(signal.controllable for signal in report.signals) == signals
