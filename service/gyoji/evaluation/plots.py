"""Plots of episodes and evaluations.

Importing matplotlib takes half a second, so import this module only where a plot is needed.
"""

import base64
import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import CenteredNorm, LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke

from gyoji.core.arrays import Array
from gyoji.core.card import Estimate
from gyoji.core.scene import Map
from gyoji.envs.render import KIND_COLORS, SPEED_COLORS
from gyoji.evaluation.schemas import ApproachFigures, Evaluation, Timeline
from gyoji.evaluation.trace import Trace

_MAX_CORRIDORS = 4
_MAX_MAP_LABELS = 40
_SPEED_COLORMAP = LinearSegmentedColormap.from_list("speed", SPEED_COLORS)
_MISSING_ESTIMATE = Estimate(mean=np.nan)


def encode_figure(figure: Figure, image_format: str) -> str:
    """Return `figure` as a base64 image file in `image_format`, such as `png` or `svg`."""
    image = io.BytesIO()
    figure.savefig(image, format=image_format)
    return base64.b64encode(image.getvalue()).decode()


def plot_episode(trace: Trace, title: str) -> Figure:
    """Plot `trace` as a space-time diagram if it has corridors, or else as a timeline.

    `title` is the title of the figure.
    """
    if trace.map.corridors:
        figure = plot_space_time(trace)
    else:
        figure = plot_timelines({title: trace.compute_timeline()})
    figure.suptitle(_escape_label(title))
    return figure


def plot_timelines(timelines: Mapping[str, Timeline]) -> Figure:
    """Plot the vehicle count, the halted count and the mean speed in m/s over time.

    Each entry of `timelines` is drawn as one line, labelled with its key.
    """
    labels = {"vehicles": "Vehicles", "halting": "Halting", "mean_speed": "Mean speed, m/s"}
    figure, panels = _create_figure(len(labels), 1.7)
    for axes, (series, label) in zip(panels, labels.items(), strict=True):
        for name, timeline in timelines.items():
            values = np.array(getattr(timeline, series), float)
            axes.plot(timeline.time_s, values, linewidth=1, label=_escape_label(name))
        axes.set(ylabel=label, ylim=(0, None))
    panels[-1].set_xlabel("Time, s")
    if len(timelines) > 1:
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
    return figure


def plot_space_time(trace: Trace) -> Figure:
    """Plot each vehicle's trajectory along the first corridors of `trace`, coloured by speed."""
    corridors = list(trace.map.corridors.items())[:_MAX_CORRIDORS]
    figure, panels = _create_figure(len(corridors), 3.6 if len(corridors) == 1 else 2.4)
    vehicles = np.concatenate([frame.vehicles for frame in trace.frames])
    frame_times_s = [frame.step.time for frame in trace.frames]
    times_s = np.repeat(frame_times_s, [len(frame.vehicles) for frame in trace.frames])
    order = np.argsort(vehicles["id"].astype(str), kind="stable")
    vehicles, times_s = vehicles[order], times_s[order]
    norm = Normalize(0, max(1.0, vehicles["speed"].max(initial=0)))
    for axes, (name, lane_offsets) in zip(panels, corridors, strict=True):
        lines = _draw_trajectories(axes, vehicles, times_s, lane_offsets, norm)
        limits_s = frame_times_s[0], times_s.max(initial=1)
        axes.set(ylabel=f"{_escape_label(name)}, m", xlim=limits_s)
    figure.colorbar(lines, ax=panels, label="Speed, m/s", aspect=35)
    panels[-1].set_xlabel("Time, s")
    return figure


def _draw_trajectories(
    axes: Axes, vehicles: Array, times_s: Array, lane_offsets: Mapping[str, float], norm: Normalize
) -> LineCollection:
    """Draw one corridor's trajectories, and return the lines that are coloured by speed.

    Args:
        axes: The panel to draw on.
        vehicles: The vehicle records of all frames, with shape (record_count,), sorted by id and
            then by time.
        times_s: The time of each record, with shape (record_count,).
        lane_offsets: The distance in m from the corridor's start to each of its lanes.
        norm: Maps speeds in m/s to colours.
    """
    offsets_m = [lane_offsets.get(lane, np.nan) for lane in vehicles["lane"]]
    positions_m = vehicles["lane_position"] + offsets_m
    points = np.column_stack([times_s, positions_m])
    # A trajectory breaks where it leaves the corridor or wraps around; NaN fails the comparison.
    is_joined = (vehicles["id"][1:] == vehicles["id"][:-1]) & (np.diff(positions_m) > -1)
    segments, ends = np.stack([points[:-1], points[1:]], axis=1)[is_joined], vehicles[1:][is_joined]
    lines = LineCollection(list(segments), array=ends["speed"], cmap=_SPEED_COLORMAP, norm=norm)
    lines.set_linewidth(0.9)
    axes.add_collection(lines)
    for kind, color in KIND_COLORS.items():
        if len(marked := segments[ends["kind"] == kind]):
            line = LineCollection(list(marked), color=color, linewidth=1.8, label=kind.upper())
            axes.add_collection(line)
            axes.legend(loc="upper right")
    axes.autoscale_view()
    return lines


def plot_paired_differences(evaluation: Evaluation, metric: str) -> Figure:
    """Plot `metric` for each policy of `evaluation`, and its difference from the first policy."""
    results = evaluation.results
    figure, (left, right) = _create_figure(1, 0.5 + 0.36 * len(results), column_count=2)
    for row, result in enumerate(results.values()):
        values = [episode[metric] for episode in result.episodes if metric in episode]
        left.plot(values, [row] * len(values), "|", color="grey", alpha=0.5)
        for axes, estimates in ((left, result.intervals), (right, result.difference)):
            estimate = estimates.get(metric, _MISSING_ESTIMATE)
            axes.errorbar(
                estimate.mean, row, xerr=estimate.margin, fmt="o", color=f"C{row}", capsize=3
            )
    right.axvline(0, color="black", linewidth=0.8)
    names = [*map(_escape_label, results)]
    rows, limits = range(len(results)), (len(results) - 0.5, -0.5)
    left.set(xlabel=_escape_label(metric), yticks=rows, yticklabels=names, ylim=limits)
    right.set(xlabel=f"Difference from {names[0]}", yticks=rows, yticklabels=[], ylim=limits)
    return figure


def plot_sweep(evaluation: Evaluation, metric: str) -> Figure:
    """Plot `metric` against the swept parameter of `evaluation`, with a line for each policy."""
    figure, (axes,) = _create_figure(1, 3.2)
    values = [point.value for point in evaluation.sweep]
    if not all(type(value) in (int, float) for value in values):
        values = [_escape_label(point.label) for point in evaluation.sweep]
    for policy in evaluation.policies:
        means, margins = _get_sweep_series(evaluation, policy, metric)
        axes.errorbar(values, means, margins, marker="o", capsize=3, label=_escape_label(policy))
    axes.set(xlabel=_escape_label(str(evaluation.swept)), ylabel=_escape_label(metric))
    figure.legend(loc="outside right upper")
    return figure


def plot_trade_off(evaluation: Evaluation, x_metric: str, y_metric: str) -> Figure:
    """Plot `y_metric` against `x_metric` over the sweep of `evaluation`, for each policy."""
    figure, (axes,) = _create_figure(1, 4.2)
    for policy in evaluation.policies:
        x, x_margins = _get_sweep_series(evaluation, policy, x_metric)
        y, y_margins = _get_sweep_series(evaluation, policy, y_metric)
        label = _escape_label(policy)
        axes.errorbar(x, y, y_margins, x_margins, marker="o", elinewidth=0.5, label=label)
        for point, position in zip(evaluation.sweep, zip(x, y, strict=True), strict=True):
            label = _escape_label(point.label)
            axes.annotate(label, position, xytext=(4, 4), textcoords="offset points", fontsize=7)
    axes.set(xlabel=_escape_label(x_metric), ylabel=_escape_label(y_metric))
    figure.legend(loc="outside right upper")
    return figure


def plot_delay_map(network: Map, rows: Sequence[ApproachFigures], reference_name: str) -> Figure:
    """Plot a bar upstream of each approach's stop line, coloured by its change in delay.

    Args:
        network: The lanes to draw in the background.
        rows: The approaches, each with a position, a heading and a `delay_change_s`.
        reference_name: The policy from which the changes are measured.
    """
    lanes = [np.array(lane.shape) for lane in network.lanes if lane.kind in ("road", "junction")]
    stop_lines = np.array([(row.x, row.y) for row in rows])
    changes_s = np.array([row.delay_change_s for row in rows])
    headings = np.radians(np.array([row.heading for row in rows]))
    upstream = -np.column_stack([np.sin(headings), np.cos(headings)])
    extent_m = max(np.ptp(stop_lines, axis=0).max(), 100.0)
    bar_m, margin_m = 20 + extent_m / 40, 60 + extent_m / 12
    low, high = stop_lines.min(axis=0) - margin_m, stop_lines.max(axis=0) + margin_m
    width_m, height_m = high - low
    figure, (axes,) = _create_figure(1, np.clip(7.5 * height_m / width_m, 2.5, 5 + extent_m / 500))
    axes.add_collection(LineCollection(lanes, color="#c9ced6", linewidth=1))
    bars = LineCollection(
        list(np.stack([stop_lines, stop_lines + bar_m * upstream], axis=1)),
        array=changes_s,
        cmap="RdBu_r",
        norm=CenteredNorm(halfrange=max(np.abs(changes_s).max(), 1)),
        linewidth=5,
        capstyle="projecting",
        path_effects=[withStroke(linewidth=6.5, foreground="#566074")],
    )
    axes.add_collection(bars)
    if len(rows) <= _MAX_MAP_LABELS:
        for change_s, (x, y) in zip(changes_s, stop_lines + 1.6 * bar_m * upstream, strict=True):
            axes.text(x, y, f"{round(change_s):+d}", ha="center", va="center", fontsize=8)
    axes.set(aspect="equal", xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    axes.set_axis_off()
    label = f"Change in delay from {_escape_label(reference_name)}, s"
    figure.colorbar(bars, label=label, aspect=35)
    return figure


def _create_figure(
    row_count: int, row_height: float, column_count: int = 1
) -> tuple[Figure, list[Axes]]:
    """Return a figure in the shared style and its panels. `row_height` is in inches."""
    figure = Figure(figsize=(9, 0.6 + row_count * row_height), dpi=100, layout="constrained")
    panels = list(figure.subplots(row_count, column_count, squeeze=False).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    return figure, panels


def _escape_label(text: str) -> str:
    """Escape the dollar signs in a user's `text`, which matplotlib would parse as a formula."""
    return text.replace("$", r"\$")


def _get_sweep_series(
    evaluation: Evaluation, policy: str, metric: str
) -> tuple[list[float], list[float]]:
    """Return the means and margins of `metric` for `policy` at each point; NaN where it failed."""
    results = [point.results.get(policy) for point in evaluation.sweep]
    intervals = [result.intervals if result else {} for result in results]
    estimates = [by_name.get(metric, _MISSING_ESTIMATE) for by_name in intervals]
    return [estimate.mean for estimate in estimates], [estimate.margin for estimate in estimates]
