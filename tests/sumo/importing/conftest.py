from itertools import count

import pytest

from gyoji.sumo.importing.staging import stage_scenario
from gyoji.workers.scenario_import import import_scenario
from tests.support.uploads import write_files


@pytest.fixture
def import_files(pool, catalog, tmp_path):
    """A function that imports a directory, or a dict of file contents, and returns the report."""

    def import_files(files, config=None, name="city"):
        directory = write_files(tmp_path / name, files) if isinstance(files, dict) else files
        return import_scenario(pool, catalog, name, [directory], config)

    return import_files


@pytest.fixture
def stage_files(tmp_path):
    """A function that stages files without SUMO, and returns the result and the written texts."""
    indices = count()

    def stage_files(files, config=None, sources=None):
        root = tmp_path / f"staged{next(indices)}"
        upload, output = write_files(root / "upload", files), write_files(root / "output", {})
        staged = stage_scenario([upload / name for name in sources or [""]], config, output)
        return staged, {path.name: path.read_text() for path in output.iterdir()}

    return stage_files


@pytest.fixture
def run_episode(open_env, catalog):
    """A function that returns the metrics of an upload under its own programs, with seed 42."""

    def run_episode(name="city"):
        env = open_env(name)
        env.reset(42)
        return env.run_policy(catalog.get_policy("uncontrolled"), 100_000).metrics

    return run_episode
