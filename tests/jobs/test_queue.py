"""The state transitions of jobs, and their supervision."""

import os
import resource
import subprocess

import pytest

from gyoji.core.card import Card
from gyoji.core.errors import CapacityError, ConflictError, GyojiError, NotFoundError, StorageError
from gyoji.core.settings import Settings
from gyoji.jobs.job import TrainJob
from gyoji.jobs.queue import JobQueue
from gyoji.jobs.supervisor import MAX_CRASHES, Dispatcher, Supervisor, resume_in_foreground
from gyoji.store.catalog import Catalog
from tests.support.waiting import wait_until

REQUEST = TrainJob(kind="train", scenario="ring", name="mine")


@pytest.fixture
def queue(catalog):
    return JobQueue(catalog)


def supervise_job(queue, job_id):
    with queue.directories.try_lock(job_id) as lock:
        Supervisor(queue, Settings.load(), None, 0).run_job(lock, lambda: True)
    return queue.get_job(job_id)


def test_limit_counts_only_queued_and_running_jobs(catalog, monkeypatch):
    monkeypatch.setenv("GYOJI_MAX_QUEUED_JOBS", "2")
    queue = JobQueue(catalog)
    first, second = queue.submit_job(REQUEST), queue.submit_job(REQUEST)
    with pytest.raises(CapacityError, match="GYOJI_MAX_QUEUED_JOBS"):
        queue.submit_job(REQUEST)
    assert queue.cancel_job(first.id).status == "cancelled"
    third = queue.submit_job(REQUEST)
    with pytest.raises(CapacityError):
        queue.resume_job(first.id)
    assert queue.repository.list_open_ids() == [second.id, third.id]
    assert [job.id for job in JobQueue(Catalog()).list_jobs()] == [third.id, second.id, first.id]


def test_job_is_running_only_while_it_is_locked(queue):
    with queue.submit_and_lock(REQUEST) as lock:
        queue.repository.update_job(lock.job_id, status="running")
        assert queue.get_job(lock.job_id).status == "running"
        with queue.directories.try_lock(lock.job_id) as second:
            assert second is None
        with pytest.raises(ConflictError, match="running"):
            queue.resume_job(lock.job_id)
    assert queue.get_job(lock.job_id).status == "queued"


@pytest.mark.parametrize("end_job", [supervise_job, JobQueue.cancel_job])
def test_job_killed_after_storing_its_policy_stores_no_second_one(queue, catalog, end_job):
    job = queue.submit_job(REQUEST)
    queue.repository.update_job(job.id, status="running", attempts=1)
    Catalog(job_id=job.id).stored_policies.add_model(Card(name="mine"), b"of the job")
    catalog.stored_policies.add_model(Card(name="mine"), b"of another")
    job = end_job(queue, job.id)
    assert (job.status, job.policy, job.attempts) == ("succeeded", "mine@1", 1)
    assert len(catalog.list_versions("mine")) == 2


def test_job_fails_after_max_crashes(queue, monkeypatch):
    monkeypatch.setattr("sys.executable", "false")
    job = supervise_job(queue, queue.submit_job(REQUEST).id)
    assert (job.status, job.attempts) == ("failed", MAX_CRASHES)
    assert "crashed" in job.error
    job = queue.resume_job(job.id)
    assert (job.status, job.error, job.finished) == ("queued", None, None)


def test_server_job_runs_in_the_idle_scheduling_class(queue, monkeypatch):
    monkeypatch.setattr("sys.executable", "false")
    schedulers, poll = set(), subprocess.Popen.poll

    def record_scheduler_and_poll(process):
        if process.returncode is None:
            schedulers.add(os.sched_getscheduler(process.pid))
        return poll(process)

    monkeypatch.setattr(subprocess.Popen, "poll", record_scheduler_and_poll)
    job = queue.submit_job(REQUEST)
    with Dispatcher(queue, Settings.load()):
        wait_until(lambda: queue.get_job(job.id).attempts)
    assert schedulers == {os.SCHED_IDLE}


def test_job_whose_scenario_was_removed_fails_with_the_cause(queue):
    job = queue.submit_job(REQUEST.model_copy(update={"scenario": "removed"}))
    changes = []
    with pytest.raises(GyojiError, match="failed: unknown scenario 'removed'"):
        resume_in_foreground(queue, job.id, lambda job: changes.append((job.status, job.attempts)))
    assert changes == [("running", 1), ("failed", 1)]


def test_removed_job_has_no_record_or_directory(queue):
    job = queue.remove_job(queue.submit_job(REQUEST).id)
    assert not queue.directories.get_path(job.id).exists()
    with pytest.raises(NotFoundError):
        queue.get_job(job.id)


@pytest.mark.parametrize("job_id", ["..", "../policies", "' OR 1=1 --", "\ud800"])
def test_malformed_job_id_is_not_found(queue, home, job_id):
    job = queue.submit_job(REQUEST)
    for method in (queue.remove_job, queue.resume_job, queue.read_report, queue.read_log):
        with pytest.raises(NotFoundError):
            method(job_id)
    assert list((home / "jobs").iterdir()) == [queue.directories.get_path(job.id)]


def _submit_with_file_size_limit(home):
    queue = JobQueue(Catalog(Settings(home=home)))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    queue.submit_job(REQUEST)


def test_job_that_cannot_be_written_is_rejected(queue, home, pool):
    kept = queue.submit_job(REQUEST)
    with pytest.raises(StorageError):
        pool.run_function(_submit_with_file_size_limit, home)
    assert queue.repository.list_open_ids() == [kept.id]
