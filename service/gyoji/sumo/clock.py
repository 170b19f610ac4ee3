"""Parsing numbers and times from SUMO's files and options.

`sumolib.miscutils.parseTime` is unsuitable for untrusted input: it passes on `nan` and `inf`,
accepts five fields, and reads `-1:0:0` as positive.
"""

import math

_SECONDS_PER_FIELD = (1, 60, 3600, 86_400)


def parse_number(text: str | None) -> float | None:
    """Return `text` as a float, or None if it is missing or not a finite number."""
    try:
        value = float(text or "")
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def parse_time(text: str | None) -> float | None:
    """Convert `text` from seconds, `H:M:S` or `D:H:M:S` to seconds.

    Returns None for any other value, such as the keyword `triggered`.
    """
    if text is None or ":" not in text:
        return parse_number(text)
    fields = [parse_number(field) for field in reversed(text.split(":"))]
    if len(fields) not in (3, 4) or None in fields:
        return None
    return sum(unit * (field or 0) for unit, field in zip(_SECONDS_PER_FIELD, fields, strict=False))
