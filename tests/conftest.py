"""Fixtures for every test: real workers, a real server, and never the user's own data directory."""

import os
import signal

import pytest

from gyoji.store.catalog import Catalog
from gyoji.workers.env import Env
from gyoji.workers.pool import get_shared_pool
from tests.support.server import start_server

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # For tests that import the runtime themselves.
# A shell starts background jobs with SIGINT ignored, which commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _isolated_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("GYOJI_")]:
            patch.delenv(name)
        patch.setenv("GYOJI_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty data directory, set as `GYOJI_HOME`."""
    monkeypatch.setenv("GYOJI_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def catalog(home):
    return Catalog()


@pytest.fixture(scope="session")
def pool(_isolated_settings):
    return get_shared_pool()


@pytest.fixture
def open_env(pool, catalog):
    """`open_env("ring", length_m=230)` returns a local env. It also accepts a `Scenario`."""
    envs = []

    def open_env(scenario, **params):
        if isinstance(scenario, str):
            scenario = catalog.get_scenario(scenario)
        envs.append(Env(pool.get_task_process(scenario, scenario.params.parse(params))))
        return envs[-1]

    yield open_env
    for env in envs:
        env.close()


@pytest.fixture(scope="session")
def server(tmp_path_factory, _isolated_settings):
    """One `gyoji serve` for all tests that need no settings of their own."""
    with start_server(tmp_path_factory.mktemp("served")) as server:
        yield server
