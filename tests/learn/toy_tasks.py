"""Tasks so small that an algorithm learns them in a second, on real workers."""

from typing import Literal

import numpy as np

from gyoji.core.layout import Layout
from gyoji.core.params import Params
from gyoji.core.scenario import Scenario
from gyoji.core.spaces import Box, Discrete, Mixed
from gyoji.core.task import Outcome, Task

SLOTS = 8
CHOICES = Discrete(n=3)
VALUES = Box(shape=(1,), low=2, high=6)
SPACES = {"discrete": CHOICES, "box": VALUES, "mixed": Mixed(choice=CHOICES, values=VALUES)}


class CueParams(Params):
    REWARD_TERMS = ("hit",)

    reward: str | dict[str, float] = "hit"
    actions: Literal["discrete", "box", "mixed"] = "discrete"
    steps: int = 40
    slots: int = SLOTS
    transient_cue: bool = False
    """The cue is observed only in an agent's first step."""
    invert_odd_slots: bool = False
    """Odd slots must act on the opposite cue, which a shared policy cannot learn."""


class CueTask(Task):
    """Agents stay for three steps, and must act on a cue of ±1 that is observed as 1000 ± 50.

    The choice is 0 for −1 and 1 for +1; the value is 3 or 5. Choice 2 has a higher reward, but is
    nearly always masked. A random policy earns about 0.5 a step.
    """

    def __init__(self, _, params, __):
        self.params = params
        self.layout = Layout(
            agents=tuple(f"slot{n}" for n in range(params.slots)),
            observation_space=Box(shape=(2,)),
            observation_names=("cue", "constant"),
            action_space=SPACES[params.actions],
        )

    def reset(self, seed):
        self.rng = np.random.default_rng(seed)
        self.time, self.hits, self.forbidden = 0, [], 0
        self.age = np.arange(self.params.slots) % 2 * -1
        self.cue = self.rng.choice([-1, 1], self.params.slots)
        return self._build_outcome()

    def step(self, action):
        slots, acted = np.arange(self.params.slots), self.age >= 0
        target = self.cue * np.where(self.params.invert_odd_slots & (slots % 2 == 1), -1, 1)
        rows, parts = np.reshape(action, (len(slots), -1)), []
        if self.params.actions != "box":
            choice = rows[:, 0].astype(int)
            self.forbidden += (~self.mask[slots, choice] & acted).sum()
            parts.append(np.where(choice == 2, 1.1, choice == (target > 0)))
        if self.params.actions != "discrete":
            parts.append(1 - np.abs(rows[:, -1] - (4 + target)) / 2)
        hit = np.mean(parts, axis=0)
        self.hits += list(hit[acted])
        self.time += 1
        self.age = np.where(self.age == 2, -1, self.age + 1)
        self.cue = np.where(self.age == 0, self.rng.choice([-1, 1], len(slots)), self.cue)
        return self._build_outcome(
            reward_terms={"hit": hit},
            done=acted & (self.age < 0),
            truncated=self.time == self.params.steps,
        )

    def metrics(self):
        return {"hit": np.mean(self.hits), "forbidden": self.forbidden}

    def _build_outcome(self, **fields):
        active = self.age >= 0
        visible_cue = self.cue * ((self.age == 0) | (not self.params.transient_cue))
        observation = np.column_stack([1000 + 50 * visible_cue, np.full(len(visible_cue), 7)])
        self.mask = np.ones((len(visible_cue), 3), bool)
        self.mask[:, 2] = self.rng.random(len(visible_cue)) < 0.1
        return Outcome(
            time=self.time,
            observation=observation * active[:, None],
            action_mask=True if self.params.actions == "box" else self.mask & active[:, None],
            active=active,
            **fields,
        )


class TruncationTask(Task):
    """Staying has a reward of 1, and leaving of 3. The episode is truncated after one step.

    Staying is optimal only for a learner that bootstraps at the truncation.
    """

    layout = Layout(
        agents=tuple(f"slot{n}" for n in range(64)),
        observation_space=Box(shape=(1,)),
        observation_names=("constant",),
        action_space=Discrete(n=2),
    )

    def __init__(self, *_):
        pass

    def reset(self, seed):
        return Outcome(time=0, observation=1)

    def step(self, action):
        self.stayed = stayed = action == 0
        return Outcome(
            time=1,
            observation=stayed[:, None],
            reward_terms={"hit": np.where(stayed, 1, 3)},
            active=stayed,
            done=~stayed,
            truncated=True,
        )

    def metrics(self):
        return {"stayed": self.stayed.mean()}


TOY_SCENARIOS = {
    name: Scenario(
        id=name, description="", family=name, params=CueParams, task=task, objective={metric: 1}
    )
    for name, task, metric in (("cue", CueTask, "hit"), ("truncation", TruncationTask, "stayed"))
}
