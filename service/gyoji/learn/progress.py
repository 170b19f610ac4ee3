"""The progress of a training run, as reported to callers and as saved in a checkpoint.

A checkpoint is one safetensors file, with the run's record as JSON in its header.
"""

import logging
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field
from safetensors import SafetensorError, safe_open

from gyoji.core.arrays import Metrics
from gyoji.learn.context import TrainingCounters
from gyoji.learn.learner import Snapshot, Tensors, add_prefix, select_prefix, serialize_tensors
from gyoji.store.data_directory import quarantine_path, replace_file, translate_os_errors

CHECKPOINT_FILE = "checkpoint.safetensors"

_log = logging.getLogger(__name__)


class CurvePoint(BaseModel):
    """One checkpoint's result on the validation seeds."""

    decisions: int = Field(description="The number of training decisions up to this checkpoint.")
    wall_s: float
    score: float = Field(description="The scenario's objective: higher is better.")
    metrics: Metrics


class Progress(BaseModel):
    """The state of a training run. The counts exclude validation and scoring."""

    stage: Literal["training", "validating", "scoring"]
    fraction: float = Field(description="The fraction of the budget that is spent.")
    episodes: int
    decisions: int
    simulated_steps: int
    wall_s: float
    best: CurvePoint | None = Field(description="The best checkpoint so far.")
    curve: list[CurvePoint] = Field(description="The whole learning curve so far.")


class RunRecord(BaseModel):
    """The part of a run's state that is stored as JSON.

    `testing` holds the counters of the validation and scoring episodes.
    """

    started_from: str | None = None
    wall_s: float = 0.0
    training: TrainingCounters = Field(default_factory=TrainingCounters)
    testing: TrainingCounters = Field(default_factory=TrainingCounters)
    validated_at: float = 0.0
    """The spent fraction of the budget at the last validation."""
    curve: list[CurvePoint] = []


@dataclass(frozen=True)
class Checkpoint:
    """The state from which a run resumes: its record, the learner's arrays and the best policy."""

    record: RunRecord
    weights: Tensors
    state: Tensors
    best: Snapshot | None


def write_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    """Atomically replace the checkpoint file in `directory` by `checkpoint`."""
    best = {name: np.frombuffer(data, np.uint8) for name, data in (checkpoint.best or {}).items()}
    tensors = (
        add_prefix("weights", checkpoint.weights)
        | add_prefix("state", checkpoint.state)
        | add_prefix("best", best)
    )
    record = checkpoint.record.model_dump_json()
    metadata = {"record": record, "checksum": _compute_checksum(record, tensors)}
    with translate_os_errors():
        replace_file(directory / CHECKPOINT_FILE, serialize_tensors(tensors, metadata))


def read_checkpoint(directory: Path) -> Checkpoint | None:
    """Return the checkpoint in `directory`, or None. A damaged one is quarantined and ignored."""
    path = directory / CHECKPOINT_FILE
    if not path.exists():
        return None
    with translate_os_errors():
        try:
            return _parse_checkpoint(path)
        except (SafetensorError, KeyError, ValueError) as error:
            _log.warning(
                "the checkpoint is damaged (%s); moved to %s, and training starts again",
                error,
                quarantine_path(path).name,
            )
            return None


def _parse_checkpoint(path: Path) -> Checkpoint:
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    record = RunRecord.model_validate_json(metadata["record"])
    if metadata.get("checksum") not in (None, _compute_checksum(metadata["record"], tensors)):
        raise ValueError("its checksum does not match")
    weights, state = select_prefix("weights", tensors), select_prefix("state", tensors)
    best = {name: data.tobytes() for name, data in select_prefix("best", tensors).items()}
    return Checkpoint(record, weights, state, best or None)


def _compute_checksum(record: str, tensors: Tensors) -> str:
    checksum = zlib.crc32(record.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(name.encode() + np.asarray(tensors[name]).tobytes(), checksum)
    return f"{checksum:08x}"
