"""Highway rollouts that record the true state inside their workers."""

from gyoji.core.episode import Rollout, RolloutCallback
from gyoji.workers.executor import run_rollouts
from gyoji_scenarios.highway import highway

PLANNERS = {policy.card.name: policy for policy in highway.baselines}


class StateRecorder(RolloutCallback):
    """Records the applied action and the true state, after the reset and after every step."""

    def __init__(self):
        self.steps = []

    def on_step(self, task, step):
        self.steps.append((int(step.applied_action[0]), task.episode.road.copy()))

    def get_result(self, task):
        return self.steps


def run_episodes(pool, policy, seeds, **params):
    params = highway.params.parse(params)
    rollouts = [Rollout(highway, params, seed, policy, StateRecorder()) for seed in seeds]
    return list(run_rollouts(pool, rollouts, 1))
