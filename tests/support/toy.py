"""A scenario without SUMO with easily computed results, whose actions can inject faults."""

import ctypes
import time

import numpy as np

from gyoji.core.layout import Layout
from gyoji.core.params import Params
from gyoji.core.scenario import Scenario
from gyoji.core.spaces import Box, Discrete
from gyoji.core.task import Outcome, Task

CRASH, HANG, RAISE = 2, 3, 4


class ToyParams(Params):
    REWARD_TERMS = ("one", "action")
    reward: str | dict[str, float] = "one"
    steps: int = 6
    pause_s: float = 0


class Toy(Task):
    """Slot 0 is always occupied. Slot 1's occupant leaves in step 2; another enters in step 4."""

    def __init__(self, _, params, workspace):
        self.params, self.count = params, 0
        self.layout = Layout(
            agents=("resident", "visitor"),
            observation_space=Box(shape=(2,)),
            observation_names=("count", "seed"),
            action_space=Discrete(n=5),
        )

    def reset(self, seed):
        self.seed = seed
        return Outcome(time=0, observation=[0, seed])

    def step(self, action):
        action = np.zeros(2, int) if action is None else action
        if action[0] == CRASH:
            ctypes.string_at(0)
        if action[0] == RAISE:
            raise RuntimeError("the road ended")
        time.sleep(3600 if action[0] == HANG else self.params.pause_s)
        self.count += 1
        active = np.array([True, self.count not in (2, 3)])
        return Outcome(
            time=self.count,
            observation=np.outer(active, [self.count, self.seed]),
            reward_terms={"one": 1, "action": action},
            applied_action=action,
            active=active,
            done=[False, self.count == 2],
            truncated=self.count == self.params.steps,
        )

    def metrics(self):
        return {"seed": self.seed}


toy = Scenario(
    id="toy", description="", family="toy", params=ToyParams, task=Toy, objective={"seed": 1}
)
