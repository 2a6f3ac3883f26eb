"""What a comparison runs, and what its tables show."""

from typing import Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from dytag_dist.config.base import Section, dotted

MAX_CELLS = 5000
MAX_NAME = 200


class Named(Section):
    """A name, and beside it the settings that differ from the rest of the config."""

    model_config = ConfigDict(extra="allow")

    name: str = Field(min_length=1, max_length=MAX_NAME)

    @property
    def changes(self) -> dict[str, Any]:
        return dict(dotted(self.model_extra or {}))

    @field_validator("name")
    @classmethod
    def _fits_a_line(cls, name: str) -> str:
        if not (name := " ".join(name.split())):
            raise ValueError("is blank")
        return name


class CompareConfig(Section):
    models: list[str] = Field([], description="A row for each of these models.")
    variants: list[Named] = Field([], description="A row for each `{name: NAME, KEY: VALUE, ...}`.")
    sweep: dict[str, Any] | None = Field(
        None, description="`{KEY: [a, b, ...]}`: each row at each value, one key at a time."
    )
    datasets: list[str | Named] = Field(
        [], description="Paths, or `{name: NAME, data.path: PATH, ...}`; else `data.path`."
    )
    seeds: PositiveInt | list[NonNegativeInt] | None = Field(
        None, description="A count or a list; else five, or as many more as the tests need."
    )
    metrics: list[str] = Field([], description="The tables' columns: `ap`, `inductive.auc`, ...")
    period: Literal["test", "validation"] = Field("test", description="Whose figures the tables show.")
    reference: str | None = Field(None, description="The row that others are tested against; else the first.")
    parallel: PositiveInt | None = Field(None, description="The most runs at once; else as many as fit.")
    gpus: PositiveFloat | None = Field(None, description="The most GPUs in use at once.")

    @property
    def swept(self) -> dict[str, list[Any]]:
        """By dotted key, however it was nested. Null takes a key out of a file's sweep."""
        return {key: values for key, values in dotted(self.sweep or {}) if values is not None}

    @property
    def paths(self) -> list[str]:
        """Of the datasets."""
        return [
            each if isinstance(each, str) else str(each.changes.get("data.path")) for each in self.datasets
        ]

    @field_validator("models", "datasets", "metrics", mode="before")
    @classmethod
    def _one_needs_no_brackets(cls, value: Any) -> Any:
        return [] if value is None else [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        lists = {f"sweep.{key}": values for key, values in self.swept.items()}
        if isinstance(self.seeds, list):
            lists["seeds"] = self.seeds
        for key, values in lists.items():
            if not (isinstance(values, list) and values) or any(isinstance(v, list | dict) for v in values):
                raise ValueError(f"compare.{key} takes a list of plain values, as [1, 2]")
            if len(set(values)) < len(values):
                raise ValueError(f"compare.{key} holds a value twice")
        return self
