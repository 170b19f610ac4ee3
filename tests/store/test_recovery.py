"""A data directory that was copied in part, restored, damaged or interrupted loses nothing."""

import itertools
import os
import shutil
import signal

import pytest

from gyoji.core.card import Card
from gyoji.core.errors import ConflictError, NotFoundError, SimulationError, StorageError
from gyoji.core.settings import Settings
from gyoji.store.catalog import Catalog
from gyoji.store.data_directory import DataDirectory
from gyoji.store.policies import PolicyStore
from gyoji.workers.scenario_import import import_scenario
from tests.support.models import build_constant_model
from tests.support.uploads import CASES

MODELS = [build_constant_model(3, action) for action in range(5)]


def add_version(catalog, model_index=0):
    return catalog.stored_policies.add_model(Card(name="mine"), MODELS[model_index]).version


def list_models(catalog):
    return {
        c.version: MODELS.index(catalog.get_policy(c.ref).onnx)
        for c in catalog.list_versions("mine")
    }


def copy_policies(source, target):
    paths = [catalog.data_directory.path / "policies" for catalog in (source, target)]
    shutil.copytree(*paths, dirs_exist_ok=True)


@pytest.fixture
def other_catalog(tmp_path):
    return Catalog(Settings(home=tmp_path / "other"))


@pytest.fixture
def index_path(catalog, home):
    """The `index.json` of a policy whose versions 1 to 3 hold `MODELS[1]` to `MODELS[3]`."""
    for version in (1, 2, 3):
        add_version(catalog, version)
    return home / "policies/mine/index.json"


@pytest.mark.parametrize(
    "content",
    [
        None,
        b"",
        b"{}",
        b"[]",
        b"\xff\x00",
        b'{"last_version":3,"versi',
        b'{"last_version":1,"versions":[1]}',
        b'{"last_version":3,"versions":[]}',
        b'{"last_version":-4,"versions":"123","aliases":[],"jobs":7}',
    ],
)
def test_versions_survive_any_index_content(catalog, index_path, content):
    index_path.unlink()
    if content is not None:
        index_path.write_bytes(content)
    assert list_models(catalog) == {1: 1, 2: 2, 3: 3}
    assert catalog.set_alias("mine@2", "live").version == 2
    assert add_version(catalog, 4) == 4
    assert list_models(Catalog()) == {1: 1, 2: 2, 3: 3, 4: 4}


def test_damaged_index_is_quarantined_and_keeps_its_valid_aliases(catalog, index_path):
    index_path.write_text(content := '{"versions": null, "aliases": {"live": 2}}')
    add_version(catalog)
    assert catalog.get_aliases("mine") == {"live": 2}
    assert [path.read_text() for path in index_path.parent.glob("*.damaged-*")] == [content]


def test_version_copied_in_after_its_index_becomes_visible(catalog, index_path, tmp_path):
    catalog.set_alias("mine@3", "live")
    catalog.set_alias("mine@3", "obsolete")
    moved = (index_path.parent / "3").rename(tmp_path / "3")
    assert catalog.get_card("mine").version == 2
    with pytest.raises(NotFoundError, match="version 3, but policies/mine/3 is missing"):
        catalog.get_policy("mine@live")
    catalog.remove_policy("mine@obsolete")
    assert add_version(catalog, 4) == 4
    moved.rename(index_path.parent / "3")
    assert list_models(catalog) == {1: 1, 2: 2, 3: 3, 4: 4}
    assert catalog.get_aliases("mine") == {"live": 3}


@pytest.mark.parametrize(("ref", "expected"), [("mine@3", {1: 1, 2: 2, 4: 0}), ("mine", {4: 0})])
@pytest.mark.parametrize("restores_index", [False, True])
def test_removed_version_number_stays_reserved(catalog, index_path, ref, expected, restores_index):
    content = index_path.read_bytes()
    catalog.remove_policy(ref)
    index_path.unlink()
    if restores_index:
        index_path.write_bytes(content)
    add_version(catalog)
    assert list_models(catalog) == expected


@pytest.mark.parametrize("resolution_ns", [-1, 10**18], ids=["cached", "uncached"])
def test_copied_directory_takes_effect_immediately(
    catalog, other_catalog, monkeypatch, resolution_ns
):
    monkeypatch.setattr("gyoji.store.policies._TIMESTAMP_RESOLUTION_NS", resolution_ns)
    add_version(catalog, 1), add_version(catalog, 2)
    assert list_models(catalog) == {1: 1, 2: 2}
    add_version(other_catalog, 3)
    copy_policies(other_catalog, catalog)
    assert list_models(catalog) == {1: 3, 2: 2}

    add_version(other_catalog, 4)
    other_catalog.remove_policy("mine@1")
    copy_policies(other_catalog, catalog)
    assert list_models(catalog) == {2: 4}


def test_backup_restores_a_removed_version(catalog, other_catalog, index_path):
    copy_policies(catalog, other_catalog)
    catalog.remove_policy("mine")
    copy_policies(other_catalog, catalog)
    assert list_models(catalog) == {1: 1, 2: 2, 3: 3}
    catalog.remove_policy("mine@3")
    assert list_models(catalog) == {1: 1, 2: 2}


def test_copy_under_another_name_has_that_name(catalog, index_path):
    shutil.copytree(index_path.parent, index_path.parent.with_name("copy"))
    assert catalog.get_card("copy").ref == "copy@3"


def test_unrelated_files_are_neither_versions_nor_deleted(catalog, home, index_path):
    names = [".DS_Store", "notes", "mine/.DS_Store", "mine/007/a", "mine/²/a", "mine/5", "mine/6/a"]
    paths = [home / "policies" / name for name in names]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    assert catalog.get_card("mine").version == 3
    assert add_version(catalog) == 7
    assert [card.ref for card in catalog.list_cards() if card.name in ("mine", "notes")] == [
        "mine@7"
    ]
    assert all(path.exists() for path in paths)


def _remove_until_killed(home, kill_index):
    calls = itertools.count()

    def wrap_with_kill(function):
        def call_or_kill(*arguments, **options):
            if next(calls) == kill_index:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return call_or_kill

    store = PolicyStore(DataDirectory(home), str)
    os.fsync, os.unlink = wrap_with_kill(os.fsync), wrap_with_kill(os.unlink)
    store.remove_reference("mine")


def test_interrupted_removal_leaves_only_complete_versions(catalog, home, pool):
    for attempt, kill_index in enumerate(itertools.count(step=3), 1):
        newest = max(add_version(catalog), add_version(catalog))
        assert newest == 2 * attempt
        try:
            pool.run_function(_remove_until_killed, home, kill_index)
            break
        except SimulationError:
            if catalog.stored_policies.get_index("mine").versions:
                assert set(list_models(catalog).values()) == {0}
                catalog.remove_policy("mine")
    assert kill_index > 6
    assert not list(home.rglob("*.onnx"))


@pytest.mark.parametrize("content", [b"", b"\0\0", b"\xff\xfe"])
def test_damaged_format_file_is_replaced(catalog, home, content):
    add_version(catalog)
    (home / "format").write_bytes(content)
    assert list_models(Catalog()) == {1: 0}
    assert (home / "format").read_text() == "1\n"


@pytest.fixture(scope="module")
def imported_directory(tmp_path_factory, pool):
    catalog = Catalog(Settings(home=tmp_path_factory.mktemp("imported")))
    import_scenario(pool, catalog, "city", [CASES / "plain"])
    return catalog.data_directory.path / "scenarios/city"


@pytest.fixture
def upload_directory(catalog, home, imported_directory):
    return shutil.copytree(imported_directory, home / "scenarios/city")


def damage_file(path, content):
    path.unlink()
    if content is not None:
        path.write_bytes(content)


@pytest.mark.parametrize("content", [None, b"", b"[]"])
def test_upload_runs_without_its_report(catalog, upload_directory, open_env, content):
    damage_file(upload_directory / "report.json", content)
    assert catalog.uploads.read_report("city") is None
    assert open_env("city").reset(1).step == 0
    with pytest.raises(ConflictError, match="already in use"):
        catalog.uploads.add_scenario("city", None)
    catalog.uploads.remove_scenario("city")
    assert not list(upload_directory.parent.iterdir())


@pytest.mark.parametrize("content", [None, b"", b'{"network": 1}'])
def test_damaged_manifest_is_named_and_omitted_from_the_list(catalog, upload_directory, content):
    shutil.copytree(upload_directory, upload_directory.with_name("intact"))
    damage_file(next(upload_directory.glob("*/manifest.json")), content)
    with pytest.raises(StorageError, match=r"scenarios/city is damaged: \w+/manifest.json"):
        catalog.get_scenario("city")
    assert [scenario.id for scenario in catalog.list_scenarios() if scenario.files] == ["intact"]
    catalog.uploads.remove_scenario("city")
    assert catalog.uploads.list_ids() == ["intact"]


def test_report_token_selects_among_several_imports(catalog, upload_directory):
    [expected] = upload_directory.glob("*/")
    for name in ("0" * 16, "f" * 16, "__MACOSX"):
        shutil.copytree(expected, upload_directory / name)
    (upload_directory.parent / ".DS_Store").touch()
    assert catalog.get_scenario("city").files == expected
    (upload_directory / "report.json").unlink()
    with pytest.raises(StorageError, match="holds 3 imports"):
        catalog.get_scenario("city")
