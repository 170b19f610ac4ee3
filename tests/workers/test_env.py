import numpy as np
import psutil
import pytest

from gyoji.core.episode import Rollout
from gyoji.core.errors import ConflictError
from gyoji.policies.baselines import Random, Uncontrolled
from gyoji.workers.env import Batch
from gyoji.workers.executor import run_rollouts
from tests.support.toy import toy
from tests.support.waiting import has_exited, wait_until


def test_a_step_needs_a_running_episode(open_env):
    env = open_env(toy)
    with pytest.raises(ConflictError, match="not been reset"):
        env.step([0, 0])
    env.reset(1)
    last = env.step([0, 0], steps=100)
    assert (last.step, last.reward.tolist()) == (6, [6, 4])
    with pytest.raises(ConflictError, match="has ended"):
        env.step([0, 0])


def test_each_episodes_process_exits_with_it_and_listens_on_no_port(open_env):
    env = open_env("ring")
    env.reset(1)
    first = psutil.Process(env.worker.pid)
    assert first.net_connections("inet") == []
    env.reset(2)
    wait_until(lambda: has_exited(first))


def test_a_batch_restarts_its_envs_on_the_documented_seeds(open_env):
    batch = Batch([open_env(toy, steps=1).task_process] * 3)
    assert batch.reset(10).record["seed"].tolist() == [10, 11, 12]
    step = batch.step([[0, 0]] * 3)
    assert step.metrics == [{"seed": 10}, {"seed": 11}, {"seed": 12}]
    assert step.observation[:, 0].tolist() == [[0, 13], [0, 14], [0, 15]]
    assert step.final_observation[2][0].tolist() == [1, 12]
    assert step.truncated.all()


@pytest.mark.parametrize(("env_count", "workers"), [(2, 1), (5, 2)])
def test_an_episode_depends_on_neither_the_batch_nor_the_workers(
    open_env, pool, env_count, workers
):
    env, policy = open_env("resco-cologne1", horizon_s=150), Random()
    env.reset(8)
    batch = Batch([env.task_process] * env_count, workers)
    batch.reset(7)
    batch_step, env_step = batch.run_policy(policy, 1000), env.run_policy(policy, 1000)
    assert batch_step.metrics[1] == env_step.metrics
    np.testing.assert_array_equal(batch_step.final_observation[1], env_step.observation)
    (result,) = run_rollouts(
        pool, [Rollout(env.task_process.scenario, env.task_process.params, 8, policy)]
    )
    assert result.metrics == env_step.metrics


def test_repeated_resets_give_one_trajectory_with_other_scenarios_in_between(open_env):
    """In a reused process, this network takes a second trajectory from 510 s on."""
    env, policy = open_env("resco-cologne1", horizon_s=600), Uncontrolled()
    others = [open_env("ring"), open_env("grid", rows=1, cols=1)]
    final_scenes = set()
    for index in range(50):
        others[index % 2].reset(index)
        env.reset(42)
        env.run_policy(policy, 1000)
        final_scenes.add(env.get_scene().model_dump_json())
    assert len(final_scenes) == 1


def test_recording_returns_the_intermediate_scenes_and_changes_no_result(open_env):
    recorded, policy = open_env("grid", rows=1, cols=1, horizon_s=60), Random()
    recorded.reset(1)
    unrecorded = recorded.fork()
    step, scenes = recorded.record_scenes(policy)
    assert [scene.time for scene in scenes] == [1, 2, 3, 4, 5]
    assert step.record == unrecorded.run_policy(policy).record
    assert scenes[-1] == unrecorded.get_scene()
