"""Recording the vehicles and signals of an episode, for plots and Parquet records."""

from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from gyoji.core.arrays import Array
from gyoji.core.episode import RolloutCallback
from gyoji.core.scene import Map
from gyoji.core.step import Step
from gyoji.core.task import Task
from gyoji.evaluation.schemas import Timeline

HALTING_SPEED = 0.1
"""A road user below this speed, in m/s, is halted."""

_NON_VEHICLE_KINDS = ("pedestrian", "arrived")
_STRING_FIELDS = ("id", "kind", "lane")
_FLOAT_FIELDS = ("x", "y", "angle", "speed", "lane_position")
_VEHICLE_DTYPE = [(n, "O") for n in _STRING_FIELDS] + [(n, "f4") for n in _FLOAT_FIELDS]
_get_vehicle_fields = attrgetter(*_STRING_FIELDS, *_FLOAT_FIELDS)


@dataclass(frozen=True)
class Frame:
    """A step result, and the scene at that time."""

    step: Step
    vehicles: Array
    """A structured array with shape (vehicle_count,)."""
    signals: dict[str, str]
    """Each signal's state string."""


@dataclass(frozen=True)
class Trace:
    """The map and the recorded frames of one episode."""

    map: Map
    frames: list[Frame]

    def compute_timeline(self) -> Timeline:
        """Return the vehicle count, the halted count and the mean speed in m/s of each frame."""
        frame_speeds = [
            frame.vehicles["speed"][~np.isin(frame.vehicles["kind"], _NON_VEHICLE_KINDS)]
            for frame in self.frames
        ]
        return Timeline(
            time_s=[frame.step.time for frame in self.frames],
            vehicles=[len(speeds) for speeds in frame_speeds],
            halting=[int((speeds < HALTING_SPEED).sum()) for speeds in frame_speeds],
            mean_speed=[round(float(s.mean()), 3) if len(s) else None for s in frame_speeds],
        )


class TraceRecorder(RolloutCallback):
    """Records a frame for every step, or at most `max_frames` frames at even intervals."""

    def __init__(self, max_frames: int | None = None) -> None:
        self._max_frames = max_frames
        self._stride = 1
        self._frames: list[Frame] = []
        self._strings: dict[str, str] = {}

    def on_step(self, task: Task, step: Step) -> None:
        """Record a frame with `step` and the current scene of `task`.

        When `max_frames` is exceeded, every second frame is dropped and the sampling interval
        doubles.
        """
        if step.step % self._stride:
            return
        scene = task.scene()
        vehicles = np.array([*map(_get_vehicle_fields, scene.vehicles)], _VEHICLE_DTYPE)
        for name in _STRING_FIELDS:  # Equal strings share one object, which is pickled only once.
            vehicles[name] = [self._strings.setdefault(text, text) for text in vehicles[name]]
        self._frames.append(Frame(Step(step.record.copy(), step.metrics), vehicles, scene.signals))
        if self._max_frames and len(self._frames) > self._max_frames:
            self._stride *= 2
            del self._frames[1::2]

    def get_result(self, task: Task) -> Trace:
        """Return the recorded frames with the map of `task`."""
        return Trace(task.map(), self._frames)
