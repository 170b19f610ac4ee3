"""Reading the files that Stable-Baselines3 saves, without executing their pickles.

`torch.load(weights_only=True)` reads the weights. It rejects the other pickles (the algorithm's
attributes and `VecNormalize`), so those are read with a `Stub` in place of every global.
"""

import base64
import io
import json
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self
from zipfile import ZipFile

import numpy as np
import torch

from gyoji.core.arrays import Array
from gyoji.core.errors import InvalidInputError, TooLargeError
from gyoji.learn.learner import Tensors

_MAX_BYTES = 256 << 20
_VEC_NORMALIZE = "stable_baselines3.common.vec_env.vec_normalize.VecNormalize"


@dataclass(frozen=True)
class SavedModel:
    """The contents of the zip archive that `model.save` writes."""

    attributes: dict[str, Any]
    """The algorithm's attributes. A non-JSON value is a map of its pickle and its fields."""
    tensors: Tensors
    """The policy's float32 tensors."""

    def load_attribute(self, name: str) -> Any:
        """Return the attribute `name` with stubs for its objects, or None if it is absent."""
        value = self.attributes.get(name)
        return (
            None if value is None else _unpickle_as_stubs(base64.b64decode(value[":serialized:"]))
        )

    def load_array(self, name: str) -> Array | None:
        """Decode the attribute `name` as an array of its saved shape, or return None if unset."""
        value = self.load_attribute(name)
        return None if value is None else _decode_array(value)

    def load_bounds(self, name: str) -> tuple[Array, Array]:
        """Return `low` and `high` of the Box in the attribute `name`, each with the Box's shape."""
        state = self.load_attribute(name).state
        return _decode_array(state["low"]), _decode_array(state["high"])


@dataclass(frozen=True)
class ObservationStatistics:
    """The statistics of `VecNormalize`, which clips `(observation - mean) / std` to ±`clip_obs`.

    `mean` and `std` have the shape of the wrapped env's observation, normally (features,).
    """

    mean: Array
    std: Array
    clip_obs: float


def read_saved_model(path: Path) -> SavedModel:
    """Read the model archive that `model.save` wrote to `path`.

    Raises:
        TooLargeError: Its uncompressed size exceeds `_MAX_BYTES`.
        InvalidInputError: A tensor is not float32.
    """
    with _open_archive(path) as archive:
        attributes, state_dict = json.loads(archive.read("data")), archive.read("policy.pth")
    return SavedModel(attributes, _load_state_dict(state_dict))


def read_vec_normalize(path: Path) -> ObservationStatistics | None:
    """Read the file that `VecNormalize.save` wrote to `path`. Return None for `norm_obs=False`.

    Raises:
        TooLargeError: The file exceeds the limit.
        ValueError: It holds another object, or invalid statistics.
    """
    if path.stat().st_size > _MAX_BYTES:
        raise TooLargeError(f"--vec-normalize: the file is larger than {_MAX_BYTES >> 20} MB")
    wrapper = _unpickle_as_stubs(path.read_bytes())
    if wrapper.qualified_name != _VEC_NORMALIZE:
        raise ValueError(f"it holds a {wrapper.qualified_name}")
    if not _decode_array(wrapper.state["norm_obs"]):
        return None
    mean, variance = (_decode_array(wrapper.state["obs_rms"].state[key]) for key in ("mean", "var"))
    epsilon, clip_obs = (
        float(_decode_array(wrapper.state[key])) for key in ("epsilon", "clip_obs")
    )
    if mean.shape != variance.shape or not np.isfinite([mean, variance]).all():
        raise ValueError("obs_rms.mean and obs_rms.var must be finite, and have one shape")
    if not ((variance + epsilon > 0).all() and clip_obs > 0):
        raise ValueError("obs_rms.var + epsilon and clip_obs must be positive")
    return ObservationStatistics(mean, np.sqrt(variance + epsilon), clip_obs)


def _open_archive(file: Path | io.BytesIO) -> ZipFile:
    """Open the zip `file`. Raises `TooLargeError` if it unpacks to more than the limit."""
    archive = ZipFile(file)
    if sum(entry.file_size for entry in archive.infolist()) > _MAX_BYTES:
        raise TooLargeError(f"file: it unpacks to more than {_MAX_BYTES >> 20} MB")
    return archive


def _load_state_dict(content: bytes) -> Tensors:
    """Return the float32 tensors of `content`, a file that `torch.save` wrote."""
    # Repacking ensures that torch's own zip reader sees exactly the entries that were checked.
    repacked = io.BytesIO()
    with _open_archive(io.BytesIO(content)) as source, ZipFile(repacked, "w") as copy:
        for name in dict.fromkeys(source.namelist()):
            copy.writestr(name, source.read(name))
    content = repacked.getvalue()
    try:
        state_dict = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError, RuntimeError, AssertionError:
        # torch's message recommends `weights_only=False`, which would execute the file.
        raise ValueError("policy.pth is not a plain state dict") from None
    tensors = {}
    for name, tensor in state_dict.items():
        if tensor.dtype == torch.int64:  # Batch normalization's step count.
            continue
        if tensor.dtype != torch.float32:
            raise InvalidInputError(f"file: tensor {name} is {tensor.dtype}, not float32")
        if not tensor.nbytes <= tensor.untyped_storage().nbytes() <= len(content):
            raise ValueError(f"{name} is larger than its storage")
        tensors[name] = tensor.numpy(force=True)
    return tensors


class Stub:
    """Replaces a global in a pickle, and records the arguments and the state that it is given."""

    qualified_name: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        stub = super().__new__(cls)
        stub.arguments = arguments
        return stub

    def __call__(self, *arguments: Any) -> Self:
        return type(self)(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """Discard an item of a pickled mapping."""

    def extend(self, values: list[Any]) -> None:
        """Discard `values`, the elements of a pickled sequence."""


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Stub]:
        return type("Stub", (Stub,), {"qualified_name": f"{module}.{name}"})


def _unpickle_as_stubs(content: bytes) -> Any:
    """Unpickle `content`, with a new subclass of `Stub` for every class or function."""
    return _InertUnpickler(io.BytesIO(content)).load()


def _decode_array(value: Any) -> Array:
    """Convert `value`, a number or the `Stub` of a numeric numpy array or scalar, to an array.

    The result has the pickled shape, which is () for a number or a scalar.
    """
    if isinstance(value, int | float):
        return np.array(value)
    match value.qualified_name.rpartition(".")[2], value.arguments, value.state:
        case "_frombuffer", (content, dtype, shape, order, *_), _:  # Pickle protocol 5.
            pass
        case "_reconstruct", _, (_, shape, dtype, is_fortran, content):
            order = "F" if is_fortran else "C"
        case "scalar", (dtype, content), _:
            shape, order = (), "C"
        case _:
            raise ValueError(f"{value.qualified_name} is not a numpy array")
    element_type = np.dtype(dtype.state[1] + dtype.arguments[0])
    if element_type.kind not in "biuf":
        raise ValueError(f"an array has the non-numeric dtype {element_type}")
    array: Array = np.frombuffer(content, element_type).reshape(shape, order=order)
    return array
