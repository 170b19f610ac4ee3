"""Array types, and the validated conversion of user input to arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gyoji.core.errors import InvalidInputError

type Array = NDArray[Any]
type Structure = Mapping[str, Array]
type Metrics = dict[str, float]

_MAX_FLOAT32 = np.finfo(np.float32).max
"""A numpy scalar, because a comparison with float16 would round a Python float to infinity."""


def to_numeric_array(field: str, value: object) -> Array:
    """Convert `value` to an array of booleans, integers, or floats that are finite as float32.

    `value` is a number, nested sequences or an array of any shape, which the result preserves.

    Raises:
        InvalidInputError: `value` is ragged, or has an entry that is not a finite number. The
            message names `field`.
    """
    try:
        # Given one long string, numpy would allocate that length for every entry.
        has_text = isinstance(value, list) and str in map(type, np.array(value, object).ravel())
        array = np.asarray("" if has_text else value)
    except ValueError:
        raise InvalidInputError(f"{field}: the rows differ in length") from None
    if array.dtype.kind not in "biuf":
        raise InvalidInputError(f"{field}: every entry must be a number")
    if array.dtype.kind == "f":
        # NaN fails every comparison, so this test covers it too.
        is_valid = np.abs(array) <= _MAX_FLOAT32
        if np.count_nonzero(is_valid) < array.size:
            index = find_first_index(~is_valid)
            raise InvalidInputError(
                f"{field}: every entry must be finite as a float32, not NaN or infinite, "
                f"but {format_entry(field, index)} is {array[index]:g}"
            )
    return array


def find_first_index(condition: Array) -> tuple[int, ...]:
    """Return the index of the first true entry of the boolean array `condition`.

    `condition` may have any shape. The index has one integer per axis.
    """
    return tuple(map(int, np.unravel_index(condition.argmax(), condition.shape)))


def format_entry(field: str, index: tuple[int, ...]) -> str:
    """Return the name of the entry at `index` of the array `field`, such as `action[0][2]`."""
    return field + "".join(f"[{position}]" for position in index)
