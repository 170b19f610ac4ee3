"""The parameters that every scenario has."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from gyoji.core.errors import InvalidInputError, describe_unknown_name

_MAX_REWARD_WEIGHT = 1_000_000
"""A larger weight could make a reward overflow."""


class StrictModel(BaseModel):
    """An immutable model of user input that rejects unknown keys, NaN and infinity."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any] | None = None) -> Self:
        """Validate `values`, and fill in the defaults of the fields that it omits.

        Raises:
            InvalidInputError: A value is invalid. The message names the field and its constraint.
        """
        try:
            return cls.model_validate(dict(values or {}))
        except ValidationError as error:
            raise InvalidInputError.from_validation(error, cls.model_fields) from None


class Params(StrictModel):
    """A scenario's parameters. A subclass defines `REWARD_TERMS` and a default for `reward`."""

    REWARD_TERMS: ClassVar[Collection[str]] = ()
    PERCEPTION: ClassVar[tuple[str, ...]] = ("observation", "history")
    """Parameters that change what an observation means: a policy cannot work with other values."""
    CONTROL: ClassVar[tuple[str, ...]] = ("decision_s",)
    """Parameters that a policy was trained with, but that may be overridden."""
    SCENARIO_REFS: ClassVar[tuple[str, ...]] = ()
    """Parameters that hold another scenario's id, or None. See `Workspace.scenarios`."""

    reward: str | dict[str, float] = Field(
        description="The name of a reward term, or a weight for each of several terms."
    )
    history: int = Field(
        1, ge=1, le=32, description="The number of stacked observations, the newest first."
    )

    @field_validator("reward")
    @classmethod
    def _check_reward_terms(cls, reward: str | dict[str, float]) -> str | dict[str, float]:
        for term in [reward] if isinstance(reward, str) else reward or [""]:
            if term not in cls.REWARD_TERMS:
                raise ValueError(describe_unknown_name("term", term, cls.REWARD_TERMS))
        if isinstance(reward, dict) and max(map(abs, reward.values())) > _MAX_REWARD_WEIGHT:
            raise ValueError(f"a weight must lie within ±{_MAX_REWARD_WEIGHT:,}")
        return reward

    @property
    def reward_weights(self) -> dict[str, float]:
        """The weight of each selected reward term, by name."""
        return {self.reward: 1.0} if isinstance(self.reward, str) else self.reward

    @property
    def referenced_ids(self) -> list[str]:
        """The ids of the other scenarios that these parameters refer to."""
        return [value for name in self.SCENARIO_REFS if (value := getattr(self, name))]

    @property
    def policy_needs(self) -> dict[str, Any]:
        """The `PERCEPTION` and `CONTROL` values as JSON, which a new policy's card records."""
        return self.model_dump(mode="json", include={*self.PERCEPTION, *self.CONTROL})
