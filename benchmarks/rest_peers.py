"""References for the REST benchmarks: steps inside a worker, and a plain FastAPI server.

`python -m benchmarks.rest_peers DESCRIPTOR ZIP` saves a PPO policy for the ring, and serves it.
"""

import socket
import sys
from pathlib import Path

import numpy as np

from benchmarks.measurement import time_call
from gyoji.core.episode import Episode
from gyoji.core.params import Params
from gyoji.core.scenario import Scenario
from gyoji.core.task import Workspace


def time_in_worker_steps(
    scenario: Scenario, params: Params, directory: Path, seed: int, actions: list[np.ndarray]
) -> list[float]:
    """Return the seconds of each step, without any communication. Run it in a worker.

    Args:
        scenario: The scenario to build.
        params: Its parameters.
        directory: A scratch directory for the task's files.
        seed: The episode's seed.
        actions: One action per step.
    """
    episode = Episode(scenario.task(scenario, params, Workspace(directory)), params)
    episode.reset(seed)
    return [time_call(episode.step, action) for action in actions]


def serve_ppo(descriptor: int, model_path: str) -> None:
    """Save an untrained PPO model to `model_path`, and serve it on the socket `descriptor`.

    Both routes are `async` and access logging is off, which is FastAPI's fastest configuration.
    """
    import fastapi
    import pydantic
    import stable_baselines3
    import torch
    import uvicorn

    import gyoji

    torch.set_num_threads(1)
    with gyoji.make("ring") as env:
        model = stable_baselines3.PPO("MlpPolicy", env, seed=0, device="cpu")
    model.save(model_path)
    app = fastapi.FastAPI()

    class PredictRequest(pydantic.BaseModel):
        observation: list[list[float]]

    # The routes have no return annotation, because FastAPI would validate responses against it.
    @app.post("/empty")
    async def return_empty_object():
        return {}

    @app.post("/predict")
    async def predict_action(request: PredictRequest):
        action, _ = model.predict(np.array(request.observation, np.float32), deterministic=True)
        return {"action": action.tolist()}

    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    serve_ppo(int(sys.argv[1]), sys.argv[2])
