"""gyoji's exceptions. Their messages are written for the user."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import ClassVar, Self

from pydantic import ValidationError

_MAX_LISTED_CAUSES = 10
_MAX_LISTED_NAMES = 30
_MAX_NAME_CHARACTERS = 200
_MAX_LISTED_ERRORS = 50_000
"""pydantic lists all errors or none, and allocates about 1 kB for each."""


class GyojiError(Exception):
    """The base class of gyoji's exceptions. `status` is the HTTP status code of the error."""

    status: ClassVar[int] = 500


class InvalidInputError(GyojiError, ValueError):
    """The input is invalid, and nothing was changed."""

    status = 422

    @classmethod
    def from_validation(cls, error: ValidationError, field_names: Iterable[str] = ()) -> Self:
        """Convert pydantic's `error` to a message that names each invalid field and its constraint.

        `field_names` lists the model's fields, which are suggested for an unknown top-level key.
        """
        if error.error_count() > _MAX_LISTED_ERRORS:
            return cls(f"{error.error_count():,} values are unknown or of the wrong type")
        causes = []
        for detail in error.errors()[:_MAX_LISTED_CAUSES]:
            field = ".".join(map(str, detail["loc"]))
            if detail["type"] == "extra_forbidden" and field_names and len(detail["loc"]) == 1:
                causes.append(describe_unknown_name("parameter", field, field_names))
            else:
                cause = detail["msg"].removeprefix("Value error, ")
                causes.append(f"{field}: {cause}" if field else cause)
        if omitted_count := error.error_count() - len(causes):
            causes.append(f"and {omitted_count:,} more")
        return cls("; ".join(causes))


class UnauthorizedError(GyojiError):
    """The token is missing or invalid."""

    status = 401


class ForbiddenError(GyojiError):
    """The caller is not permitted to make this request."""

    status = 403


class NotFoundError(GyojiError, LookupError):
    """No resource has the requested name or id."""

    status = 404


class ConflictError(GyojiError):
    """The request conflicts with the current state, such as a step after the episode's end."""

    status = 409


class EnvExpiredError(GyojiError):
    """The env has expired, or its worker process has ended."""

    status = 410


class SimulationError(EnvExpiredError):
    """The simulation raised an error, crashed or hung."""


class TooLargeError(InvalidInputError):
    """The input exceeds a documented size limit."""

    status = 413


class CapacityError(GyojiError):
    """The server is at capacity; the request may succeed later."""

    status = 429


class UnavailableError(GyojiError):
    """A dependency is not installed, or cannot be reached."""

    status = 503


class StorageError(GyojiError):
    """The data directory cannot be read or written."""

    status = 507


def get_error_class(status: int) -> type[GyojiError]:
    """Return the exception class for the HTTP code `status`, or `GyojiError` if none has it."""
    classes: list[type[GyojiError]] = [*GyojiError.__subclasses__(), TooLargeError]
    return next((cls for cls in classes if cls.status == status), GyojiError)


def describe_unknown_name(kind: str, name: str, valid_names: Iterable[str]) -> str:
    """Return an error message that suggests the closest match for an unknown name.

    Args:
        kind: What the name identifies, such as "parameter".
        name: The unknown name. A long one is truncated.
        valid_names: The alternatives, of which the first 30 are listed.
    """
    names, name = list(valid_names), name[:_MAX_NAME_CHARACTERS]
    hint = "".join(f" (did you mean {match!r}?)" for match in get_close_matches(name, names, 1))
    listed = ", ".join(names[:_MAX_LISTED_NAMES]) + (", …" if names[_MAX_LISTED_NAMES:] else "")
    alternatives = f"choose from {listed}" if names else "there are none"
    return f"unknown {kind} {name!r}{hint}; {alternatives}"
