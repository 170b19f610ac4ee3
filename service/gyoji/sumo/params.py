"""The parameters that every scenario on SUMO has."""

from typing import Annotated

from pydantic import Field, field_validator

from gyoji.core.params import Params

MIN_HORIZON_S = 0.001
"""The resolution of SUMO's clock."""
_MIN_MAGNITUDE = 1e-9
"""SUMO converts rates and scales into periods, which overflow its clock for smaller values."""

Decision = Annotated[float, Field(gt=0, le=300, description="Seconds between decisions.")]
Horizon = Annotated[
    float, Field(ge=MIN_HORIZON_S, le=7 * 86_400, description="The episode duration in seconds.")
]


class SumoParams(Params):
    """The base of a SUMO scenario's parameters.

    A subclass sets the defaults of `decision_s` and `horizon_s`.
    """

    decision_s: Decision
    horizon_s: Horizon | None
    emissions: bool = Field(False, description="Add `fuel_g` and `co2_g` to the metrics.")

    @field_validator("*")
    @classmethod
    def _check_magnitude(cls, value: object) -> object:
        if isinstance(value, float) and 0 < abs(value) < _MIN_MAGNITUDE:
            raise ValueError(
                f"{value:g} is too close to 0; the minimum magnitude is {_MIN_MAGNITUDE:g}"
            )
        return value
