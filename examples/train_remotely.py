"""Train Stable-Baselines3's PPO locally on a remote env: `train_remotely.py URL`."""

import sys

from stable_baselines3 import PPO

import gyoji

with gyoji.make("resco-cologne1", url=sys.argv[1], horizon_s=600) as env:
    model = PPO("MlpPolicy", env, n_steps=256, seed=0).learn(total_timesteps=256)

    observation, info = env.reset(seed=1)
    while "metrics" not in info:
        action, _ = model.predict(observation, deterministic=True)
        observation, reward, terminated, truncated, info = env.step(action)
    print(f"delay: {info['metrics']['delay_s']:.1f} s")
