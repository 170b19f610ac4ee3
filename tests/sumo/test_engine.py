from pathlib import Path

import pytest

from gyoji.core.errors import InvalidInputError, UnavailableError
from gyoji.policies.baselines import Uncontrolled
from gyoji.sumo import engine
from tests.support.cli import run_gyoji, run_gyoji_json


def test_a_missing_system_library_names_its_package(monkeypatch):
    def raise_import_error(_):
        raise ImportError("libXrender.so.1: cannot open shared object file")

    monkeypatch.setattr(engine, "import_module", raise_import_error)
    with pytest.raises(UnavailableError, match="requires the system package libxrender1"):
        engine.load_libsumo()


def test_a_decision_must_be_whole_steps(open_env):
    with pytest.raises(InvalidInputError, match=r"decision_s: must be a multiple .* 0\.1 s"):
        open_env("ring", decision_s=0.25)


def test_emissions_are_metered_on_request_and_change_nothing_else(open_env):
    def run_episode(**params):
        env = open_env("grid", rows=1, cols=1, horizon_s=100, **params)
        env.reset(1)
        return env.run_policy(Uncontrolled(), 1000).metrics

    metered = run_episode(emissions=True)
    # Burning a gram of petrol gives a little over three grams of CO2.
    assert metered.pop("co2_g") / metered.pop("fuel_g") == pytest.approx(3.1, abs=0.1)
    assert metered == run_episode()


def test_a_data_directory_may_have_any_name(tmp_path, monkeypatch):
    monkeypatch.setenv("GYOJI_HOME", str(tmp_path / "Smith, Jo" / "100%20 ${HOME}"))
    run_gyoji("scenarios", "add", Path(__file__).parents[1] / "cases" / "plain", "--name", "plain")
    assert run_gyoji_json("run", "plain")["metrics"]["arrived"] == 60
