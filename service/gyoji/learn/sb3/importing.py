"""Converting a model that Stable-Baselines3 saved elsewhere, such as in sumo-rl, to ONNX.

A zip holds neither `VecNormalize` nor `VecFrameStack`, so the user declares them. A model that
shows signs of an undeclared wrapper is rejected.
"""

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from zipfile import BadZipFile

import numpy as np

from gyoji.core.arrays import Array
from gyoji.core.errors import InvalidInputError
from gyoji.core.layout import Layout
from gyoji.core.spaces import Box, Discrete
from gyoji.envs.adapters import UNWRAPPED_MARKER
from gyoji.learn.graph import Graph
from gyoji.learn.sb3.export import PolicyConverter
from gyoji.learn.sb3.policy_options import read_policy_options
from gyoji.learn.sb3.saved import (
    ObservationStatistics,
    SavedModel,
    read_saved_model,
    read_vec_normalize,
)

_DEFAULT_CLIP_OBS = 10.0
_MAX_RELATIVE_STEP_CHANGE = 0.25
_FORMAT_ERRORS = (
    *(BadZipFile, zlib.error, UnpicklingError, EOFError, MemoryError, OverflowError),
    *(LookupError, TypeError, ValueError, AttributeError, RuntimeError),
)


def convert_sb3_model(
    path: Path,
    layout: Layout,
    *,
    vec_normalize: Path | None = None,
    raw_observations: bool = False,
    frame_stack: int | None = None,
) -> bytes:
    """Return a saved model as an ONNX policy that all agents share.

    Args:
        path: The zip that `model.save` wrote.
        layout: The task to run it on. Each agent's own features and choices must fit into the
            model's; the rest is padding.
        vec_normalize: The file that `VecNormalize.save` wrote.
        raw_observations: States that observations were not normalized.
        frame_stack: `n_stack` of `VecFrameStack`; 1 states that there was none.

    Raises:
        InvalidInputError: A file is unreadable, or the conversion would not be exact.
    """
    statistics = None
    if vec_normalize:
        if raw_observations:
            raise InvalidInputError("--raw-observations: it contradicts --vec-normalize")
        with _translate_errors(
            "--vec-normalize", vec_normalize, "file that VecNormalize.save wrote"
        ):
            statistics = read_vec_normalize(vec_normalize)
        raw_observations = statistics is None
    wrappers = Wrappers(
        statistics=statistics, raw_observations=raw_observations, frame_stack=frame_stack
    )
    with _translate_errors("file", path, "model that Stable-Baselines3 saved"):
        return _convert_model(read_saved_model(path), layout, wrappers)


@contextlib.contextmanager
def _translate_errors(field: str, path: Path, expected: str) -> Iterator[None]:
    """Convert the block's read and format errors for `path` to `InvalidInputError`.

    The message starts with `field`, and `expected` describes the required kind of file.
    """
    try:
        yield
    except InvalidInputError:
        raise
    except OSError as error:
        raise InvalidInputError(
            f"{field}: {path} cannot be read: {error.strerror or error}"
        ) from None
    except _FORMAT_ERRORS as error:
        raise InvalidInputError(
            f"{field}: {path.name} is not a valid {expected} ({error})"
        ) from None


def _convert_model(model: SavedModel, layout: Layout, wrappers: Wrappers) -> bytes:
    options = read_policy_options(model)
    space, choice_count = _match_actions(model, layout)
    wrappers.check_stacking(model, layout)
    frame_size = _match_features(model, layout, wrappers.frame_count)
    _check_observation_bounds(model, layout, frame_size, wrappers.frame_count)
    wrappers.check_normalization(model)
    graph, width = Graph(), layout.observation_space.shape[0]
    observation = graph.add_input("observation", "agents", width)
    frame = graph.add_node("Pad", observation, [0, 0, 0, frame_size - width])
    PolicyConverter(
        graph=graph,
        tensors=model.tensors,
        activation=options.activation,
        action_space=space,
        choice_count=choice_count,
        squash_output=options.squash_output,
        batch_norm_eps=options.batch_norm_eps,
    ).add_policy(wrappers.add_to_graph(graph, frame, frame_size))
    return graph.serialize_model()


def _match_features(model: SavedModel, layout: Layout, frame_count: int) -> int:
    """Return the number of features in each of the model's `frame_count` frames."""
    saved = model.attributes["observation_space"]
    if len(saved.get("_shape") or ()) != 1 or "low" not in saved:
        raise InvalidInputError("file: the model must observe a flat Box")
    feature_count, width = int(saved["_shape"][0]), layout.observation_space.shape[0]
    sizes = [len(layout.get_feature_columns(agent)) for agent in range(len(layout.agents))]
    # Stacked observations have padding in between, which cannot be cut off the end.
    frame_sizes = [width] if layout.history > 1 else [width, max(sizes, default=width)]
    if feature_count not in [size * frame_count for size in frame_sizes]:
        frames = f" in {frame_count} frames" if frame_count > 1 else ""
        raise InvalidInputError(
            f"file: the model observes {feature_count} features{frames}, but "
            f"{_describe_sizes(layout, sizes)}; set the parameters that give the observation and "
            "the agents that it was trained with, and --frame-stack if it was trained under "
            "VecFrameStack"
        )
    return feature_count // frame_count


def _check_observation_bounds(
    model: SavedModel, layout: Layout, frame_size: int, frame_count: int
) -> None:
    """Raise `InvalidInputError` if the observation bounds of `model` and `layout` differ.

    A difference implies a wrapper that rescales or clips. The model observes `frame_count` frames
    of `frame_size` features.
    """
    if not model.attributes["num_timesteps"]:
        return  # The model was never run in the env that defined its spaces.
    actual = np.array(model.load_bounds("observation_space"))
    frame = np.array(layout.observation_space.bounds)[:, :frame_size]
    # `VecFrameStack` repeats each bound, although it concatenates whole frames.
    expected = np.repeat(frame, frame_count, axis=1)
    if len(differing := np.flatnonzero(~np.isclose(actual, expected).all(axis=0))):
        index = differing[0]
        raise InvalidInputError(
            f"file: the model's observation_space has the bounds {actual[:, index].tolist()} for "
            f"feature {index}, but the scenario's has {expected[:, index].tolist()}, so it was "
            "trained on other or rescaled observations; export it to ONNX with its preprocessing"
        )


def _match_actions(model: SavedModel, layout: Layout) -> tuple[Box | Discrete, int]:
    """Return the action space of `layout` and the choice count of `model`, if they match."""
    saved, space = model.attributes["action_space"], layout.action_space
    if isinstance(space, Discrete) and saved[":type:"].endswith(".Discrete'>"):
        choices, sizes = int(saved["n"]), layout.action_sizes or [space.n] * len(layout.agents)
        if choices not in (space.n, max(sizes, default=0)):
            raise InvalidInputError(
                f"file: the model has {choices} choices, but {_describe_sizes(layout, sizes)}"
            )
        if not int(saved.get("start", 0)):
            return space, choices
    if (
        isinstance(space, Box)
        and "low" in saved
        and tuple(saved["_shape"]) == space.shape
        and np.allclose(model.load_bounds("action_space"), space.bounds)
    ):
        return space, 0
    described = {key: saved[key] for key in ("n", "start", "nvec", "low", "high") if key in saved}
    raise InvalidInputError(
        f"file: the model's actions are not the scenario's ({space}): "
        f"its action_space has {str(described)[:200]}"
    )


def _describe_sizes(layout: Layout, sizes: Sequence[int], max_count: int = 8) -> str:
    agents = [f"{name} has {size}" for name, size in zip(layout.agents, sizes, strict=True)]
    return ", ".join(agents[:max_count]) + (", …" if len(agents) > max_count else "")


@dataclass(frozen=True, kw_only=True)
class Wrappers:
    """The `VecNormalize` and `VecFrameStack` that the user declares between env and model."""

    statistics: ObservationStatistics | None = None
    raw_observations: bool = False
    """States that observations were not normalized."""
    frame_stack: int | None = None
    """`n_stack` of `VecFrameStack`; 1 states that there was none."""

    @property
    def frame_count(self) -> int:
        """The number of observations in one input of the model."""
        return self.frame_stack or 1

    def check_stacking(self, model: SavedModel, layout: Layout) -> None:
        """Check that the order in which `model` expects stacked frames on `layout` is known.

        Raises:
            InvalidInputError: The order is ambiguous, or `frame_stack` contradicts `model`.
        """
        is_unwrapped = UNWRAPPED_MARKER in model.attributes["observation_space"]
        if is_unwrapped and self.frame_count > 1:
            raise InvalidInputError(
                "--frame-stack: the model was not trained under VecFrameStack; if the env stacked "
                f"its observations, pass --set history={self.frame_count} instead"
            )
        if layout.history > 1 and self.frame_stack is None and not is_unwrapped:
            raise InvalidInputError(
                f"file: history={layout.history} stacks the newest observation first and "
                "VecFrameStack the oldest, and the zip does not show which the model was trained "
                f"with. For VecFrameStack pass --frame-stack {layout.history} instead of --set "
                "history; for the env's history add --frame-stack 1"
            )

    def check_normalization(self, model: SavedModel) -> None:
        """Check that `statistics` is consistent with how `model` was trained.

        Raises:
            InvalidInputError: `statistics` is set although `model` was trained without
                `VecNormalize`, or is missing although `model` may require it.
        """
        last, original = model.load_array("_last_obs"), model.load_array("_last_original_obs")
        if self.statistics:
            if last is not None and original is None:
                raise InvalidInputError(
                    "--vec-normalize: the model was not trained under VecNormalize"
                )
            return
        if original is None or self.raw_observations:
            return
        # Without VecNormalize, only off-policy algorithms set `_last_original_obs`.
        is_off_policy = "buffer_size" in model.attributes
        if is_off_policy and last is not None and _is_unnormalized(model, original, last):
            return
        raise InvalidInputError(
            f"file: the model {'may have been' if is_off_policy else 'was'} trained under "
            "VecNormalize, whose statistics are not in the zip. Pass --vec-normalize with the "
            "file that VecNormalize.save wrote, or --raw-observations if observations were not "
            "normalised (as with norm_obs=False)"
        )

    def add_to_graph(self, graph: Graph, frame: str, frame_size: int) -> str:
        """Add the wrappers to `graph`, and return the model's input tensor.

        `frame` is the latest observation, with shape (agents, `frame_size`). The result has shape
        (agents, `frame_count` × `frame_size`).

        Raises:
            InvalidInputError: The statistics match neither one frame nor the whole stack.
        """
        statistics, input_size = self.statistics, frame_size * self.frame_count
        if statistics is None:
            return self._stack_frames(graph, frame, frame_size)
        # The statistics' size shows which wrapper is the inner one.
        if statistics.mean.shape == (frame_size,):
            return self._stack_frames(
                graph, _add_normalization(graph, frame, statistics), frame_size
            )
        if statistics.mean.shape == (input_size,):
            return _add_normalization(
                graph, self._stack_frames(graph, frame, frame_size), statistics
            )
        raise InvalidInputError(
            f"--vec-normalize: the statistics have the shape {list(statistics.mean.shape)}, but "
            f"the model observes {self.frame_count} × {frame_size} features"
        )

    def _stack_frames(self, graph: Graph, frame: str, frame_size: int) -> str:
        """Add nodes to `graph` that append `frame` to the previous frames, which start as zeros.

        `frame` has shape (agents, `frame_size`). The result has shape
        (agents, `frame_count` × `frame_size`), with the oldest frame first.
        """
        if self.frame_count == 1:
            return frame
        past_size = frame_size * (self.frame_count - 1)
        stack = graph.add_node("Concat", graph.read_state(past_size), frame, axis=1)
        graph.write_state(graph.slice_columns(stack, frame_size, frame_size + past_size))
        return stack


def _is_unnormalized(model: SavedModel, original: Array, last: Array) -> bool:
    """Return whether the last observation saved in an off-policy `model` is evidently raw.

    `last` is its `_last_obs` and `original` its `_last_original_obs`, each with shape
    (envs, features). Under `VecNormalize`, `last` is `original` normalized. Otherwise it is the
    next observation.
    """
    if original.shape != last.shape:
        return False
    if np.array_equal(original, last):
        return True
    low, high = model.load_bounds("observation_space")
    if ((last < low) | (last > high)).any():
        return False
    # Normalizing gives exactly 0 only for a feature that has always been 0.
    has_new_zero = ((last == 0) & (original != 0)).any()
    shares_a_value = np.isin(last[last != 0], original).any()
    exceeds_clip = (np.minimum(abs(last), abs(original)) > _DEFAULT_CLIP_OBS).any()
    change = np.linalg.norm(last - original) / max(np.linalg.norm(original), 1e-9)
    return bool(
        has_new_zero or shares_a_value or exceeds_clip or change <= _MAX_RELATIVE_STEP_CHANGE
    )


def _add_normalization(graph: Graph, x: str, statistics: ObservationStatistics) -> str:
    # `mean` is float64, and a small `std` would magnify its rounding, so subtract it in two parts.
    rounded_mean = statistics.mean.astype(np.float32)
    centered = graph.add_node("Sub", x, rounded_mean)
    remainder = statistics.mean - rounded_mean
    return graph.add_standardization(centered, remainder, statistics.std, statistics.clip_obs)
