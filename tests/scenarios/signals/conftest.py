from functools import cache

import pytest

from gyoji.core.settings import Settings
from gyoji.store.catalog import Catalog
from gyoji.workers.scenario_import import import_scenario
from tests.support.signals import CASES


@pytest.fixture(scope="session")
def upload(pool, tmp_path_factory):
    """`upload("plain")` imports a case, once; `upload(name, files…)` imports those files."""
    catalog = Catalog(Settings(home=tmp_path_factory.mktemp("uploads")))

    @cache
    def upload_files(name, *files):
        import_scenario(pool, catalog, name.replace("_", "-"), files or [CASES / name])
        return catalog.get_scenario(name.replace("_", "-"))

    return upload_files


@pytest.fixture
def run_episode(open_env, catalog):
    """`run_episode(scenario, policy, **params)` returns the metrics of one episode.

    Episodes with equal scenario and parameters share one env.
    """
    envs = {}

    def run_episode(scenario, policy, seed=42, **params):
        key = scenario, repr(params)
        env = envs[key] = envs.get(key) or open_env(scenario, **params)
        env.reset(seed)
        policy = catalog.get_policy(policy) if isinstance(policy, str) else policy
        return env.run_policy(policy, 100_000).metrics

    return run_episode
