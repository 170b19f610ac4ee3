"""A training run that is interrupted in every way stores the policy of an uninterrupted one."""

import signal
import subprocess

import psutil

from gyoji.jobs.queue import JobQueue
from gyoji.learn.progress import read_checkpoint
from gyoji.learn.request import TrainRequest
from gyoji.learn.training import train_policy
from gyoji.workers.executor import LocalExecutor
from tests.support.cli import GYOJI
from tests.support.server import start_server
from tests.support.waiting import has_exited, wait_until

REQUEST = {
    "scenario": "ring",
    "algo": "cmaes",
    "name": "mine",
    "params": {"horizon_s": 10},
    "hyper": {
        "population": 4,
        "episodes": 1,
        "validations": 50,
        "validation_episodes": 1,
        "scoring_episodes": 2,
    },
    "decisions": 480,
    "workers": 1,
}
COMMAND = [GYOJI, "train", "ring", "--set=horizon_s=10"]
COMMAND += [f"--{option}={REQUEST[option]}" for option in ("algo", "name", "decisions", "workers")]
COMMAND += [f"--hyper={name}={value}" for name, value in REQUEST["hyper"].items()]


def find_runner(parent):
    [runner] = [
        child
        for child in psutil.Process(parent.pid).children()
        if "gyoji.jobs.runner" in child.cmdline()
    ]
    return runner


def test_interrupted_job_stores_one_identical_policy(catalog, home, pool):
    queue = JobQueue(catalog)

    def suspend_after_checkpoint(parent):
        """Suspend the runner after its next checkpoint, so that it cannot finish the job."""
        checkpoint = queue.directories.get_path(job_id) / "checkpoint" / "checkpoint.safetensors"
        before = checkpoint.exists() and checkpoint.read_bytes()
        wait_until(lambda: checkpoint.exists() and checkpoint.read_bytes() != before)
        runner = find_runner(parent)
        runner.suspend()
        return runner, runner.children(recursive=True)

    def assert_processes_exit(runner, workers):
        assert workers
        wait_until(lambda: all(map(has_exited, [runner, *workers])))

    command = subprocess.Popen(COMMAND, stderr=subprocess.PIPE, text=True)
    job_id = wait_until(queue.list_jobs)[0].id
    processes = suspend_after_checkpoint(command)
    command.send_signal(signal.SIGINT)
    assert f"gyoji jobs resume {job_id}" in command.communicate()[1]
    assert_processes_exit(*processes)
    assert queue.get_job(job_id).status == "cancelled"

    with start_server(home, job_nice=1) as server:
        assert server.http.post(f"/v1/jobs/{job_id}/resume").status_code == 202
        runner, workers = suspend_after_checkpoint(server.process)
        assert runner.nice() == max(1, psutil.Process().nice())
        runner.kill()
        assert_processes_exit(runner, workers)

        processes = suspend_after_checkpoint(server.process)
        assert queue.cancel_job(job_id).status == "cancelled"
        assert_processes_exit(*processes)

        queue.resume_job(job_id)
        runner, workers = suspend_after_checkpoint(server.process)
        runner.resume()
        server.process.kill()
        assert_processes_exit(runner, workers)
    wait_until(lambda: queue.get_job(job_id).status == "queued")

    saved_curve = read_checkpoint(queue.directories.get_path(job_id) / "checkpoint").record.curve
    with start_server(home, job_nice=0):
        wait_until(lambda: queue.get_job(job_id).ended)
    job = queue.get_job(job_id)

    assert (job.status, job.policy, job.attempts) == ("succeeded", "mine@1", 5)
    # Each point holds its wall time, so a restarted run could not reproduce it.
    assert job.progress.curve[: len(saved_curve)] == saved_curve != []
    assert len(catalog.list_versions("mine")) == 1
    assert not (queue.directories.get_path(job_id) / "checkpoint").exists()
    uninterrupted = train_policy(TrainRequest(**REQUEST), catalog, LocalExecutor(pool, 1))
    assert catalog.export_policy(uninterrupted.ref) == catalog.export_policy("mine@1")
    assert job.result.scores == uninterrupted.scores
