"""What a study searches, and how much it may spend."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from dytag_dist.config.base import Section
from dytag_dist.errors import ConfigError

MAX_TRIALS = 2000
LONGEST_GRACE = 3


class Range(Section):
    """Of whole numbers if `low`, `high` and `step` are written as such."""

    low: int | float
    high: int | float
    log: bool = False
    step: PositiveInt | PositiveFloat | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be below high")
        if self.log and (self.low <= 0 or self.step):
            raise ValueError("a log range starts above 0, and has no step")
        return self


Dimension = Range | list[Any]


class TuneConfig(Section):
    space: dict[str, Any] | None = Field(
        None, description="For each key, `[a, b, ...]` or `{low, high, log, step}`; else the model's space."
    )
    sampler: Literal["tpe", "random", "grid"] = Field("tpe", description="How the next point is chosen.")
    seed: NonNegativeInt = Field(0, description="Seeds the sampler. Every trial has the same `train.seed`.")
    trials: int | None = Field(None, ge=1, le=MAX_TRIALS, description="The most trials: 24, or a whole grid.")
    minutes: PositiveFloat | None = Field(None, description="The longest search, over all its resumptions.")
    gpus: PositiveFloat | None = Field(None, description="The most GPUs in use at once.")
    parallel: PositiveInt | None = Field(None, description="The most trials at once; else as many as fit.")
    max_steps: PositiveInt = Field(10_000, description="The longest trial. The winner is not held to it.")
    every_steps: PositiveInt | None = Field(None, description="A trial validates this often.")
    max_events: PositiveInt = Field(20_000, description="A trial validates on this many events.")
    prune: bool = Field(True, description="Stop weak trials early.")
    grace: PositiveInt | None = Field(
        None, description="Validations before a trial is first judged; up to 3, by how far apart they are."
    )
    reduction: int = Field(3, ge=2, description="One trial in so many passes each judgement.")

    @property
    def dimensions(self) -> dict[str, Dimension]:
        """The space by dotted key, however it was nested."""
        return dict(_dimensions(self.space or {}, ""))

    @model_validator(mode="after")
    def _space_is_readable(self) -> Self:
        _ = self.dimensions
        return self


def _dimensions(space: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Dimension]]:
    for name, value in space.items():
        key = prefix + name
        if isinstance(value, Mapping) and not value.keys() & Range.model_fields:
            yield from _dimensions(value, f"{key}.")
        elif isinstance(value, Mapping):
            yield key, Range.parse(value, f"tune.space.{key}.")
        elif isinstance(value, list) and value and not any(isinstance(each, list | dict) for each in value):
            yield key, list(dict.fromkeys(value))
        elif value is not None:  # null takes a key out of a file's space
            raise ConfigError(
                f"tune.space.{key}: give a list of values, as [1, 2], or a range, as {{low: 1, high: 9}}"
            )
