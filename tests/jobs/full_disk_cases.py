"""Tests of a data directory on a full tmpfs, which `test_full_disk.py` runs."""

import contextlib
import gc
import itertools
import shutil
import subprocess

import pytest

from gyoji.core.card import Card
from gyoji.core.errors import NotFoundError, StorageError
from gyoji.core.settings import Settings
from gyoji.jobs.job import TrainJob
from gyoji.jobs.queue import JobQueue
from gyoji.store.catalog import Catalog
from gyoji.workers.scenario_import import import_scenario
from tests.support.models import build_constant_model
from tests.support.server import start_server
from tests.support.uploads import CASES
from tests.support.waiting import wait_until

REQUEST = TrainJob(
    kind="train",
    scenario="ring",
    params={"horizon_s": 10},
    hyper={"population": 4, "episodes": 1, "validation_episodes": 1},
    minutes=60,
    workers=1,
)


@pytest.fixture
def home(home):
    home.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m,nr_inodes=200", "x", home], check=True)
    yield home
    subprocess.run(["umount", "--lazy", home], check=True)


@pytest.fixture(scope="module")
def uploads_directory(tmp_path_factory, pool):
    """A `scenarios/` directory that holds the upload `city`."""
    catalog = Catalog(Settings(home=tmp_path_factory.mktemp("uploads")))
    import_scenario(pool, catalog, "city", [CASES / "plain"])
    return catalog.data_directory.path / "scenarios"


def fill_disk(home, *, inodes=False):
    with (home / "filler").open("ab", buffering=0) as file, contextlib.suppress(OSError):
        while True:
            file.write(bytes(4096))
    assert shutil.disk_usage(home).free == 0
    with contextlib.suppress(OSError):
        for number in itertools.count() if inodes else ():
            (home / f"filler-{number}").touch()


@pytest.mark.parametrize("inodes", [False, True])
def test_policies_and_uploads_can_be_removed(catalog, home, uploads_directory, inodes):
    shutil.copytree(uploads_directory, home / "scenarios")
    for _ in range(3):
        catalog.stored_policies.add_model(Card(name="mine"), build_constant_model(3))
    catalog.set_alias("mine@1", "live")
    catalog.set_alias("mine@2", "kept")

    for ref in ("mine@live", "mine@3"):
        fill_disk(home, inodes=inodes)
        Catalog().remove_policy(ref)
    assert [card.version for card in catalog.list_versions("mine")] == [1, 2]
    assert catalog.get_aliases("mine") == {"kept": 2}
    fill_disk(home, inodes=inodes)
    Catalog().remove_policy("mine")
    fill_disk(home, inodes=inodes)
    Catalog().uploads.remove_scenario("city")

    assert catalog.uploads.list_ids() == []
    assert (
        catalog.stored_policies.add_model(Card(name="mine"), build_constant_model(3)).version == 4
    )
    assert catalog.get_aliases("mine") == {}


def test_new_queue_cancels_and_removes_jobs(catalog, home):
    cancelled, removed = (JobQueue(catalog).submit_job(REQUEST).id for _ in range(2))
    gc.collect()
    assert not (home / "jobs.sqlite-shm").exists()
    fill_disk(home)
    queue = JobQueue(Catalog())
    with pytest.raises(StorageError):
        queue.submit_job(REQUEST)
    assert queue.cancel_job(cancelled).status == "cancelled"
    fill_disk(home)
    queue.remove_job(removed)
    fill_disk(home)
    with pytest.raises(NotFoundError):
        queue.get_job(removed)
    assert [(job.id, job.status) for job in queue.list_jobs()] == [(cancelled, "cancelled")]

    (home / "filler").unlink()
    assert [job.id for job in JobQueue(catalog).list_jobs()] == [cancelled]
    assert queue.resume_job(cancelled).status == "queued"


def test_server_starts_and_its_jobs_fail_with_the_cause(catalog, home):
    catalog.stored_policies.add_model(Card(name="mine"), build_constant_model(3))
    url = f"/v1/jobs/{JobQueue(catalog).submit_job(REQUEST).id}"
    gc.collect()
    (home / "format").unlink()
    fill_disk(home)
    with start_server(home, job_nice=0) as server:
        http = server.http

        def assert_job_fails():
            job = wait_until(lambda: (job := http.get(url).json())["status"] == "failed" and job)
            assert "No space left" in job["error"] or "disk is full" in job["error"]

        assert_job_fails()
        assert 'gyoji_jobs{status="failed"} 1.0' in http.get("/metrics").text
        assert http.post("/v1/envs", json={"scenario": "ring"}).status_code == 201

        (home / "filler").unlink()
        assert http.post(f"{url}/resume").status_code == 202
        wait_until(lambda: http.get(url).json()["progress"])
        fill_disk(home)
        assert_job_fails()

        for path in (f"{url}?purge=true", "/v1/policies/mine"):
            fill_disk(home)
            assert http.delete(path).is_success
        assert http.get("/v1/jobs").json() == []
