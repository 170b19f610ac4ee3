"""The registry of algorithms: built-in entries, entry points and import cost."""

import subprocess
import sys

import pytest

from gyoji.core.errors import InvalidInputError, UnavailableError
from gyoji.learn import algorithms
from gyoji.learn.algorithms import ALGORITHMS, get_algorithm, list_algorithm_names

PLUGIN_MODULE = """
from gyoji.learn.algorithms import ALGORITHMS, Algorithm
from gyoji.learn.hyper import CmaHyper

SEARCH = Algorithm(ALGORITHMS["cmaes"].load_learner, CmaHyper, default_decisions=1)
TEXT = "not an algorithm"
"""
ENTRY_POINTS = """
[gyoji.algorithms]
a-text = sample_plugin:TEXT
my-search = sample_plugin:SEARCH
missing = sample_plugin_missing:SEARCH
ppo = sample_plugin:SEARCH
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """An installed package with one valid algorithm, two broken ones and a built-in name."""
    (metadata_directory := tmp_path / "sample_plugin-1.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text("Name: sample-plugin\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(ENTRY_POINTS)
    (tmp_path / "sample_plugin.py").write_text(PLUGIN_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    algorithms._find_entry_points.cache_clear()
    yield
    algorithms._find_entry_points.cache_clear()
    sys.modules.pop("sample_plugin", None)


def test_registered_algorithms_are_listed_last_without_an_import(plugin):
    names = list_algorithm_names()
    assert names[: len(ALGORITHMS)] == list(ALGORITHMS)
    assert names[-3:] == ["my-search", "a-text", "missing"]
    assert "sample_plugin" not in sys.modules


def test_a_registered_algorithm_trains_but_replaces_no_built_in_one(plugin, train):
    card = train(algo="my-search", hyper={"population": 4, "episodes": 1})
    assert card.training.algo == "my-search"
    assert get_algorithm("ppo") is ALGORITHMS["ppo"]


@pytest.mark.parametrize("name", ["a-text", "missing"])
def test_a_broken_entry_point_fails_only_its_own_algorithm(plugin, train, name):
    with pytest.raises(UnavailableError, match=f"algorithm '{name}' cannot be loaded"):
        get_algorithm(name)
    with pytest.raises(InvalidInputError, match=r"choose from cmaes, .*, my-search$"):
        train(algo="sac")


def test_checking_a_request_and_loading_cmaes_import_no_torch():
    script = (
        "import sys, gyoji.learn.training;"
        "from gyoji.learn.algorithms import get_algorithm, list_algorithm_names;"
        "hypers = [get_algorithm(name).hyper_class() for name in list_algorithm_names()];"
        "get_algorithm('cmaes').load_learner();"
        "print(len(hypers), 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == [str(len(list_algorithm_names())), "False"]
