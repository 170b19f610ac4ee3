"""A worker's failure affects only its own env, and no worker outlives its client."""

import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from gyoji.core.errors import InvalidInputError, SimulationError
from gyoji.core.policy import Policy
from gyoji.core.settings import Settings
from gyoji.policies.baselines import COMMON_BASELINES
from gyoji.workers.env import Batch, Env
from gyoji.workers.pool import Pool
from gyoji.workers.server import WorkerServer
from tests.support.toy import CRASH, HANG, RAISE, toy
from tests.support.waiting import has_exited, wait_until


@pytest.fixture(scope="module")
def short_timeout_pool():
    with Pool(Settings(worker_timeout_s=2)) as pool:
        yield pool


def get_toy_process(pool, **params):
    return pool.get_task_process(toy, toy.params.parse(params))


@pytest.mark.parametrize(
    ("fault", "message"), [(CRASH, "crashed"), (HANG, "hung.* 2 s"), (RAISE, "the road ended")]
)
def test_a_fault_affects_only_its_own_episode(short_timeout_pool, fault, message):
    failing_env, unaffected_env = (
        Env(get_toy_process(short_timeout_pool)),
        Env(get_toy_process(short_timeout_pool)),
    )
    failing_env.reset(1)
    unaffected_env.reset(2)
    process = psutil.Process(failing_env.worker.pid)
    for action in ([fault, 0], [0, 0]):
        with pytest.raises(SimulationError, match=message):
            failing_env.step(action)
    wait_until(lambda: has_exited(process))
    assert unaffected_env.step([0, 0]).observation[0].tolist() == [1, 2]
    assert failing_env.reset(3).seed == 3


def test_heartbeats_keep_a_long_call_alive(short_timeout_pool):
    env = Env(get_toy_process(short_timeout_pool, steps=30, pause_s=0.1))
    env.reset(1)
    assert env.step([0, 0], steps=30).ended


def test_a_batch_names_the_env_that_failed_and_fails_until_it_is_reset(short_timeout_pool):
    batch = Batch([get_toy_process(short_timeout_pool)] * 3)
    batch.reset(1)
    for action in ([[0, 0], [CRASH, 0], [0, 0]], [[0, 0]] * 3):
        with pytest.raises(SimulationError, match="env 1: the worker crashed"):
            batch.step(action)
    batch.reset(1)
    assert batch.step([[0, 0]] * 3).record["step"].tolist() == [1, 1, 1]


def test_a_killed_task_process_and_fork_server_are_replaced(short_timeout_pool):
    env = Env(get_toy_process(short_timeout_pool, steps=7))
    env.reset(1)
    for ancestor in psutil.Process(env.worker.pid).parents()[:2]:
        ancestor.kill()
        wait_until(lambda: has_exited(ancestor))  # noqa: B023
    assert env.step([0, 0]).step == 1
    assert env.reset(5).seed == 5


def test_nothing_outlives_a_killed_client_not_even_a_hung_worker(tmp_path):
    script = (
        "from gyoji.workers.env import Env; from gyoji.workers.pool import get_shared_pool;"
        "from tests.support.toy import HANG, toy;"
        "env = Env(get_shared_pool().get_task_process(toy, toy.params())); env.reset(1);"
        "env.step_async([HANG, 0]); print(flush=True); env.step_wait()"
    )
    variables = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, env=variables
    ) as client:
        client.stdout.readline()
        workers = psutil.Process(client.pid).children(recursive=True)
        assert len(workers) == 3
        assert any(tmp_path.iterdir())
        client.send_signal(signal.SIGKILL)
    wait_until(lambda: all(map(has_exited, workers)))
    assert not any(tmp_path.iterdir())


def test_a_result_that_cannot_be_pickled_is_an_error_and_not_a_crash(short_timeout_pool):
    with pytest.raises(SimulationError, match="cannot pickle"):
        short_timeout_pool.run_function(threading.Lock)


class RejectingPolicy(Policy):
    card = COMMON_BASELINES[0].card

    def driver(self, task):
        raise InvalidInputError("not this network")


def test_a_policy_that_rejects_the_task_leaves_the_episode_unchanged(short_timeout_pool):
    env, policy = Env(get_toy_process(short_timeout_pool)), RejectingPolicy()
    env.reset(1)
    for _ in range(2):
        with pytest.raises(InvalidInputError, match="not this network"):
            env.run_policy(policy)
    assert env.step([0, 0]).step == 1


def test_an_idle_task_process_is_evicted_unless_an_env_holds_it():
    with Pool() as pool:
        idle = psutil.Process(get_toy_process(pool, steps=3).ensure_worker().pid)
        env = Env(get_toy_process(pool, steps=4))
        held_pid = env.task_process.ensure_worker().pid
        pool.evict_idle_processes(3600)
        assert get_toy_process(pool, steps=3).ensure_worker().pid == idle.pid
        pool.evict_idle_processes(0)
        wait_until(lambda: has_exited(idle))
        assert get_toy_process(pool, steps=4).ensure_worker().pid == held_pid


def test_the_least_recently_used_task_process_is_evicted_from_a_full_cache(monkeypatch):
    monkeypatch.setattr("gyoji.workers.pool._MAX_CACHED_PROCESSES", 2)
    with Pool() as pool:
        pids = [get_toy_process(pool, steps=steps).ensure_worker().pid for steps in (1, 2, 1)]
        evicted = psutil.Process(pids[1])
        get_toy_process(pool, steps=3)
        wait_until(lambda: has_exited(evicted))
        assert get_toy_process(pool, steps=1).ensure_worker().pid == pids[0]


def consume_cpu_time(cpu_s):
    while time.process_time() < cpu_s:
        pass
    return True


@pytest.mark.skipif(sys.platform != "linux", reason="sets CPU affinity")
def test_workers_that_share_a_core_are_not_hung_but_a_busy_loop_is(short_timeout_pool):
    workers = [short_timeout_pool.spawn_worker(timeout_s=0.5) for _ in range(12)]
    for worker in workers:
        os.sched_setaffinity(worker.pid, [min(os.sched_getaffinity(0))])
    for worker in workers:
        worker.start_call(WorkerServer.run_function, consume_cpu_time, (0.2,))
    assert all(worker.receive_result() for worker in workers)
    with pytest.raises(SimulationError, match="hung"):
        workers[0].run_function(consume_cpu_time, 3600)


def test_a_batch_runs_a_bounded_number_of_envs_at_once(short_timeout_pool, monkeypatch):
    monkeypatch.setattr("gyoji.workers.env.count_usable_cores", lambda: 1)
    batch = Batch([get_toy_process(short_timeout_pool, pause_s=0.05)] * 12, workers=1)
    batch.reset(1)
    busy_counts, receive = [], Env.receive_reply

    def count_busy_workers(env):
        busy_counts.append(sum(member.worker._is_busy for member in batch.envs))
        return receive(env)

    monkeypatch.setattr(Env, "receive_reply", count_busy_workers)
    batch.step([[0, 0]] * 12)
    assert max(busy_counts) == 4
