"""A parameter at the low end of its range is rejected by name, or gives a finite episode."""

import numpy as np
import pytest

import gyoji
from gyoji.core import plugins
from gyoji.core.errors import InvalidInputError, TooLargeError
from gyoji.sumo.params import MIN_HORIZON_S

SCENARIO_IDS = [name for name in plugins.list_scenario_ids() if not name.startswith("resco-")]


@pytest.mark.parametrize("scenario_id", SCENARIO_IDS)
def test_values_that_sumo_cannot_represent_are_rejected_by_name(catalog, scenario_id):
    params = catalog.get_scenario(scenario_id).params
    names = [name for name, value in params.parse() if isinstance(value, float)]
    for name, value in [("horizon_s", 1e-9), *((name, 1e-300) for name in names)]:
        with pytest.raises(InvalidInputError, match=name):
            params.parse({name: value})


@pytest.mark.parametrize("scenario_id", SCENARIO_IDS)
def test_the_shortest_horizon_gives_one_decision(open_env, catalog, scenario_id):
    env = open_env(scenario_id, horizon_s=MIN_HORIZON_S)
    assert not env.reset(1).ended
    metrics = env.run_policy(catalog.get_policy("random")).metrics
    assert np.isfinite(list(metrics.values())).all()
    assert metrics.get("outflow_vph", 0) < 100_000


def test_a_local_vector_env_that_exceeds_the_memory_is_rejected(monkeypatch):
    monkeypatch.setattr("gyoji.core.settings.get_usable_memory_mb", lambda: 1000)
    with pytest.raises(TooLargeError, match=r"num_envs: 602 .* 1,000 MB"):
        gyoji.make_vec("grid", 602)
    gyoji.make_vec("grid", 4).close()
