"""Running episodes of the roads with AVs."""

from gyoji.policies.baselines import Uncontrolled

WHOLE_EPISODE = 100_000


def run_episode(env, policy=None, seed=0):
    """Return the metrics of one episode of `env` under `policy`, or with human drivers only."""
    env.reset(seed)
    return env.run_policy(policy or Uncontrolled(), WHOLE_EPISODE).metrics


def run_constant_action(env, action, seed=0):
    """Return the metrics of one episode of `env` in which every agent always takes `action`."""
    env.reset(seed)
    return env.step([action] * len(env.layout.agents), WHOLE_EPISODE).metrics


def get_features(env, step, agent_index=0):
    """Return the observation of `agent_index` in `step`, keyed by the feature names of `env`."""
    values = step.observation[agent_index].tolist()
    return dict(zip(env.layout.observation_names, values, strict=True))


def list_vehicles(env, kind):
    """Return the vehicles of one `kind` in the current scene of `env`."""
    return [vehicle for vehicle in env.get_scene().vehicles if vehicle.kind == kind]
