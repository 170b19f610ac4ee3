"""An upload's life cycle in the data directory, and the envs that run it."""

import numpy as np
import pytest

from gyoji.core.errors import ConflictError, GyojiError, InvalidInputError, NotFoundError
from tests.support.uploads import CASES, TRIP, build_scenario_files


def test_a_name_must_be_unused_and_valid(import_files, catalog):
    report = import_files(CASES / "plain")
    for name, error in {
        "city": ConflictError,
        "ring": ConflictError,
        "../up": InvalidInputError,
    }.items():
        with pytest.raises(error, match="name: "):
            import_files(CASES / "all_red", name=name)
    with pytest.raises(ConflictError, match="built in"):
        catalog.uploads.remove_scenario("ring")
    with pytest.raises(NotFoundError):
        catalog.uploads.remove_scenario("..")
    assert catalog.uploads.list_ids() == ["city"]
    assert catalog.uploads.read_report("city") == report


def test_a_removed_scenario_finishes_its_episode_and_frees_its_name(
    import_files, catalog, open_env, run_episode
):
    import_files(CASES / "plain")
    env = open_env("city")
    env.reset(42)
    catalog.uploads.remove_scenario("city")
    import_files(build_scenario_files(TRIP))
    assert env.run_policy(catalog.get_policy("uncontrolled"), 1000).metrics["arrived"] == 60
    with pytest.raises(GyojiError, match="removed"):
        env.reset(42)
    assert run_episode()["arrived"] == 1


def test_forks_of_a_large_route_file_stay_identical_and_independent(
    import_files, catalog, open_env
):
    note = f'<param key="note" value="{"x" * 10_000}"/>'
    endpoints = ['from="N_in" to="S_out"', 'from="E_in" to="W_out"']
    trips = [
        f'<trip id="{n}" depart="{4 * n}" {endpoints[n % 2]}>{note}</trip>' for n in range(400)
    ]
    import_files(build_scenario_files("".join(trips), end='<end value="1700"/>'))
    assert (catalog.get_scenario("city").files / "1.rou.xml").stat().st_size > 4e6
    actions = np.random.default_rng(0).integers(2, size=(85, 1))

    def run_actions(env, actions):
        return [env.step(action, 4).record.tobytes() for action in actions], env.last.metrics

    original = open_env("city")
    original.reset(7)
    expected, metrics = run_actions(original, actions)
    assert metrics["vehicles"] == 400

    original.reset(7)
    run_actions(original, actions[:10])
    clone, reset_fork, closed_fork = original.fork(), original.fork(), original.fork()
    run_actions(closed_fork, 1 - actions[10:40])
    closed_fork.close()
    reset_fork.reset(8)
    reset_fork.close()
    assert run_actions(clone, actions[10:30])[0] == expected[10:30]
    assert run_actions(original, actions[10:]) == (expected[10:], metrics)
    original.reset(9)
    original.close()
    assert run_actions(clone, actions[30:]) == (expected[30:], metrics)
    clone.close()
