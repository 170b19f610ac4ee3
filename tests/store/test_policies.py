"""Versions, aliases and atomic writes of stored policies."""

import errno
import itertools
import os
import resource
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from gyoji.core import plugins
from gyoji.core.card import Card
from gyoji.core.errors import (
    ConflictError,
    InvalidInputError,
    NotFoundError,
    SimulationError,
    StorageError,
)
from gyoji.store.catalog import Catalog
from gyoji.store.data_directory import DataDirectory
from gyoji.store.policies import PolicyStore


def add_policy(catalog, content=b"model", name="mine", weights=b"weights"):
    return catalog.stored_policies.add_model(Card(name=name, kind="trained"), content, weights)


def list_files(home):
    return sorted(str(path.relative_to(home)) for path in home.rglob("*") if path.is_file())


def test_reference_resolves_to_the_newest_a_number_or_an_alias(catalog):
    for content in (b"one", b"two", b"three"):
        add_policy(catalog, content)
    catalog.set_alias("mine@2", "live")
    refs = ("mine", "mine@latest", "mine@1", "mine@live")
    assert [catalog.get_policy(ref).onnx for ref in refs] == [b"three", b"three", b"one", b"two"]
    assert [card.ref for card in catalog.list_versions("mine")] == ["mine@1", "mine@2", "mine@3"]
    assert (
        catalog.read_weights("mine") == catalog.export_policy("mine", ".safetensors") == b"weights"
    )
    assert (
        add_policy(catalog).formats == catalog.get_card("mine").formats == ["onnx", "safetensors"]
    )


def test_version_number_is_never_reused(catalog):
    add_policy(catalog), add_policy(catalog)
    catalog.remove_policy("mine@2")
    assert catalog.get_card("mine").version == 1
    assert add_policy(catalog).version == 3
    catalog.remove_policy("mine")
    assert "mine" not in [card.name for card in catalog.list_cards()]
    assert add_policy(catalog).version == 4


def test_reader_sees_each_change_by_another_catalog_immediately(catalog):
    other = Catalog()
    add_policy(other, b"one"), add_policy(other, b"two")
    for version in (1, 2) * 10:
        other.set_alias(f"mine@{version}", "live")
        assert catalog.get_policy("mine@live") is catalog.get_policy(f"mine@{version}")
    other.remove_policy("mine")
    with pytest.raises(NotFoundError):
        catalog.get_policy("mine@1")
    add_policy(other, b"anew")
    assert catalog.get_policy("mine").onnx == b"anew"


def test_policy_cache_evicts_the_oldest_model(catalog):
    loaded = [weakref.ref(catalog.get_policy(add_policy(catalog).ref)) for _ in range(66)]
    assert loaded[0]() is None
    assert loaded[-1]() is catalog.get_policy("mine")


def test_aliased_version_cannot_be_removed(catalog, home):
    add_policy(catalog)
    catalog.set_alias("mine", "live")
    with pytest.raises(ConflictError, match="mine@live"):
        catalog.remove_policy("mine@1")
    catalog.remove_policy("mine@live")
    assert catalog.get_aliases("mine") == {}
    catalog.remove_policy("mine@1")
    assert list_files(home) == ["format", "policies/mine/index.json"]


@pytest.mark.parametrize("alias", ["7", "latest", "", "Live", "../x"])
def test_ambiguous_or_unsafe_alias_is_rejected(catalog, alias):
    add_policy(catalog)
    with pytest.raises(InvalidInputError, match="alias"):
        catalog.set_alias("mine", alias)


@pytest.mark.parametrize("name", ["random", "follower-stopper", "../out", "a@1", "", "x" * 65])
def test_built_in_and_unsafe_names_are_rejected(catalog, home, name):
    with pytest.raises(InvalidInputError, match="name"):
        add_policy(catalog, name=name)
    assert list_files(home) == ["format"]


@pytest.mark.parametrize(
    "ref", ["min", "mine@", "mine@2", "mine@01", "mine@../mine/1", "../policies/mine", "random@1"]
)
def test_unknown_reference_is_not_found(catalog, ref):
    add_policy(catalog)
    with pytest.raises(NotFoundError):
        catalog.get_policy(ref)


def test_built_in_policies_cannot_be_changed(catalog):
    with pytest.raises(ConflictError, match="built in"):
        catalog.remove_policy("random")
    with pytest.raises(InvalidInputError, match="baseline"):
        catalog.export_policy("random")


def test_baseline_lookup_imports_no_other_scenario(catalog, monkeypatch):
    loaded, load = [], plugins.load_scenario
    monkeypatch.setattr(plugins, "load_scenario", lambda name: loaded.append(name) or load(name))
    catalog.get_scenario("ring")
    assert catalog.get_policy("follower-stopper").card.name == "follower-stopper"
    assert loaded == ["ring"]


def test_damaged_policy_is_omitted_from_the_list(catalog, home):
    for name in ("bad-card", "good"):
        add_policy(catalog, name=name)
    (home / "policies/bad-card/1/card.json").write_text("{")
    assert [card.name for card in catalog.list_cards() if card.kind == "trained"] == ["good"]
    with pytest.raises(StorageError, match="bad-card"):
        catalog.get_policy("bad-card")


def _add_without_catalog(home, content=b"model"):
    """Store a version in a worker, without importing every scenario to check its name."""
    return PolicyStore(DataDirectory(home), str).add_model(Card(name="mine"), content, b"weights")


def _add_five_versions(home):
    return [_add_without_catalog(home).version for _ in range(5)]


def test_writers_in_several_processes_get_distinct_versions(catalog, home, pool):
    with ThreadPoolExecutor() as threads:
        versions = threads.map(lambda _: pool.run_function(_add_five_versions, home), range(3))
    assert sorted(itertools.chain(*versions)) == list(range(1, 16))


def _add_with_fsync_failure(home, failing_index, kill):
    """Store a version, but get SIGKILL or ENOSPC at the `fsync` with `failing_index`."""
    calls, fsync = itertools.count(), os.fsync

    def flush_or_fail(descriptor):
        if next(calls) != failing_index:
            return fsync(descriptor)
        if kill:
            os.kill(os.getpid(), signal.SIGKILL)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    os.fsync = flush_or_fail
    _add_without_catalog(home)


@pytest.mark.parametrize(("kill", "error"), [(True, SimulationError), (False, StorageError)])
def test_interrupted_save_leaves_only_complete_versions(catalog, home, pool, kill, error):
    add_policy(catalog)
    for failing_index in itertools.count():
        try:
            pool.run_function(_add_with_fsync_failure, home, failing_index, kill)
            break
        except error:
            for card in catalog.list_versions("mine"):
                assert (catalog.export_policy(card.ref), catalog.read_weights(card.ref)) == (
                    b"model",
                    b"weights",
                )
    assert failing_index >= 6
    assert len(list_files(home)) == 2 + 3 * len(catalog.list_versions("mine"))


def _add_with_file_size_limit(home):
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    _add_without_catalog(home, bytes(20_000))


def test_failed_write_changes_no_file(catalog, home, pool):
    add_policy(catalog)
    before = list_files(home)
    with pytest.raises(StorageError, match="cannot be used"):
        pool.run_function(_add_with_file_size_limit, home)
    assert list_files(home) == before


def test_disk_quota_rejects_writes_until_a_removal(home, monkeypatch):
    monkeypatch.setenv("GYOJI_MAX_DISK_MB", "1")
    catalog = Catalog()
    add_policy(catalog, bytes(600_000))
    with pytest.raises(StorageError, match="GYOJI_MAX_DISK_MB"):
        add_policy(catalog, bytes(600_000))
    catalog.remove_policy("mine")
    assert add_policy(catalog, bytes(600_000)).version == 2


def test_directory_of_another_format_is_rejected(catalog, home):
    (home / "format").write_text("2\n")
    with pytest.raises(StorageError, match="format '2'"):
        Catalog()
