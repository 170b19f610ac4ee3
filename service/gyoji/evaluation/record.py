"""Writing an episode as a Parquet table, with a row for the reset and for each step."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from gyoji.core.arrays import Array
from gyoji.core.layout import Layout
from gyoji.evaluation.trace import Trace


def write_record(path: Path, trace: Trace, layout: Layout, metadata: dict[str, object]) -> None:
    """Write an episode to a Parquet file.

    Args:
        path: The output file.
        trace: The episode's frames, each of which becomes a row.
        layout: The task's layout, which names the columns and the reward terms.
        metadata: JSON values to store under the key `gyoji`, with the agent and feature names.
    """
    steps = np.stack([frame.step.record for frame in trace.frames])
    columns = {name: _build_list_column(steps[name]) for name in layout.record.names or ()}
    terms = [_build_list_column(term) for term in steps["reward_terms"].swapaxes(0, 1)]
    columns["reward_terms"] = pa.StructArray.from_arrays(terms, layout.reward_terms)
    columns["vehicles"] = _build_vehicle_column(trace)
    states = [list(frame.signals.items()) for frame in trace.frames]
    columns["signals"] = pa.array(states, pa.map_(pa.string(), pa.string()))
    names = {"agents": layout.agents, "observation_names": layout.observation_names}
    parquet.write_table(pa.table(columns, metadata={"gyoji": json.dumps(metadata | names)}), path)


def _build_list_column(array: Array) -> pa.Array:
    """Convert `array`, with shape (row_count, ...), to a column of correspondingly nested lists."""
    column = pa.array(array.ravel())
    for axis in range(array.ndim - 1, 0, -1):
        offsets = np.arange(np.prod(array.shape[:axis]) + 1) * array.shape[axis]
        column = pa.LargeListArray.from_arrays(offsets, column)
    return column


def _build_vehicle_column(trace: Trace) -> pa.Array:
    """Return a column with a list of vehicle structs for each frame of `trace`."""
    vehicles = np.concatenate([frame.vehicles for frame in trace.frames])
    names = vehicles.dtype.names or ()
    fields = [
        pa.array(vehicles[name], pa.string() if vehicles[name].dtype == object else None)
        for name in names
    ]
    offsets = np.cumsum([0, *(len(frame.vehicles) for frame in trace.frames)])
    return pa.LargeListArray.from_arrays(offsets, pa.StructArray.from_arrays(fields, names))
