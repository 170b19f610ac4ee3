"""Damaged, missing or outdated job records and files."""

import contextlib
import gc
import shutil
import sqlite3

import pytest

from gyoji.core.card import Card
from gyoji.core.errors import ConflictError, GyojiError, StorageError
from gyoji.evaluation.schemas import Evaluation
from gyoji.jobs.job import EvaluateJob, TrainJob
from gyoji.jobs.queue import JobQueue
from gyoji.jobs.supervisor import resume_in_foreground
from tests.support.server import start_server

REQUEST = TrainJob(kind="train", scenario="ring", name="mine")


def submit_jobs(catalog):
    """Create and return a job of each status except `running`. No connection stays open."""
    queue = JobQueue(catalog)
    succeeded, failed, cancelled, _ = (queue.submit_job(REQUEST).id for _ in range(4))
    queue.record_success(succeeded, Card(name="mine", version=1))
    queue.record_failure(failed, "the cause")
    queue.cancel_job(cancelled)
    jobs = read_jobs(queue)
    del queue
    gc.collect()
    return jobs


def read_jobs(queue):
    return [queue.get_job(job.id) for job in queue.list_jobs()]


def execute_sql(home, statement):
    with contextlib.closing(sqlite3.connect(home / "jobs.sqlite")) as connection, connection:
        connection.execute(statement)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"garbage" * 1000,
        lambda content: content[:5000],
        lambda content: content[:4096] + b"\xff" * (len(content) - 4096),
    ],
    ids=["garbage", "truncated", "pages"],
)
def test_corrupt_database_is_quarantined_and_rebuilt(catalog, home, damage):
    expected, path = submit_jobs(catalog), home / "jobs.sqlite"
    path.write_bytes(content := damage(path.read_bytes()))
    assert read_jobs(JobQueue(catalog)) == expected
    assert [copy.read_bytes() for copy in home.glob("jobs.sqlite.damaged-*[0-9]")] == [content]


@pytest.mark.parametrize(
    "statement",
    ["DROP TABLE jobs", "UPDATE jobs SET status = 'queued', finished = NULL, result = NULL"],
    ids=["missing", "older"],
)
def test_records_are_restored_from_the_directories(catalog, home, statement):
    expected = submit_jobs(catalog)
    execute_sql(home, statement)
    assert read_jobs(JobQueue(catalog)) == expected


def test_directories_are_restored_from_the_records(catalog, home):
    expected = submit_jobs(catalog)
    shutil.rmtree(home / "jobs")
    assert read_jobs(JobQueue(catalog)) == expected
    gc.collect()
    (home / "jobs.sqlite").write_bytes(b"")
    assert read_jobs(JobQueue(catalog)) == expected


def test_open_queue_detects_a_deleted_database_and_a_copied_directory(catalog, home, tmp_path):
    expected, queue = submit_jobs(catalog), JobQueue(catalog)
    backup = shutil.copytree(queue.directories.get_path(expected[0].id), tmp_path / "backup")
    queue.remove_job(expected[0].id)
    shutil.copytree(backup, queue.directories.get_path(expected[0].id))
    assert read_jobs(queue) == expected
    for path in home.glob("jobs.sqlite*"):
        path.unlink()
    newest = queue.submit_job(REQUEST)
    assert read_jobs(JobQueue(catalog)) == [newest, *expected]


@pytest.mark.parametrize("file_name", ["log", "record.json"])
def test_directory_without_a_record_is_a_failed_job(catalog, home, file_name):
    directory = home / "jobs" / ("a" * 16)
    directory.mkdir(parents=True)
    (directory / file_name).write_bytes(b"\xff\0")
    (home / "jobs/.DS_Store").touch()
    queue = JobQueue(catalog)
    [job] = queue.list_jobs()
    assert (job.id, job.status) == (directory.name, "failed")
    with pytest.raises(ConflictError, match=r"missing or invalid in jobs\.sqlite"):
        queue.resume_job(job.id)
    queue.remove_job(job.id)
    assert (queue.list_jobs(), directory.exists()) == ([], False)


@pytest.mark.parametrize("column", ["request", "progress", "result", "status", "created"])
@pytest.mark.parametrize("value", ["''", "'{\"a\": 1}'", "CAST(x'ff00' AS TEXT)"])
def test_job_with_an_invalid_column_can_be_read_and_removed(catalog, home, column, value):
    queue = JobQueue(catalog)
    job_id = queue.submit_job(REQUEST).id
    execute_sql(home, f"UPDATE jobs SET {column} = {value}")
    assert [job.id for job in read_jobs(queue)] == [job_id]
    queue.remove_job(job_id)
    assert queue.list_jobs() == []


def test_queued_job_with_an_invalid_request_fails_with_the_cause(catalog, home):
    queue = JobQueue(catalog)
    job_id = queue.submit_job(REQUEST).id
    execute_sql(home, "UPDATE jobs SET request = '{'")
    with pytest.raises(GyojiError, match="request is missing or invalid"):
        resume_in_foreground(queue, job_id, lambda job: None)


@pytest.mark.parametrize(
    "content", [b"", b"<!doctype html><html>", b"\xff" * 9, b"<!doctype html>\0\0</html>"]
)
def test_damaged_report_is_not_served(catalog, content):
    queue = JobQueue(catalog)
    job_id = queue.submit_job(EvaluateJob(kind="evaluate", scenario="ring")).id
    queue.record_success(job_id, Evaluation(scenario="ring", seeds=[], objective={}, results={}))
    queue.directories.get_path(job_id).mkdir(parents=True, exist_ok=True)
    (queue.directories.get_path(job_id) / "report.html").write_bytes(content)
    with pytest.raises(StorageError, match=r"report\.html is missing or damaged"):
        queue.read_report(job_id)


def test_server_keeps_serving_without_its_job_records(catalog, home):
    expected, path = submit_jobs(catalog), home / "jobs.sqlite"
    path.unlink()
    path.mkdir()
    with start_server(home, job_slots=0) as server:
        http = server.http
        assert "jobs.sqlite cannot be used" in http.get("/v1/jobs").json()["detail"]
        assert 'gyoji_jobs{status="queued"} NaN' in http.get("/metrics").text
        assert http.post("/v1/envs", json={"scenario": "ring"}).status_code == 201
        path.rmdir()
        path.write_text("garbage" * 1000)
        assert [job["id"] for job in http.get("/v1/jobs").json()] == [job.id for job in expected]
