"""How the stream is split, and how a model is judged."""

import datetime
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from dytag_dist.config.base import Section

ACTIVE_EVENTS = 10
# The subsets of a period's events on which results are reported.
SLICE_MEANINGS = {
    "transductive": "all events",
    "inductive": "an end is absent from training",
    "seen": "both ends occur in training",
    "unseen": "an end is absent from training and validation",
    **{
        f"{level}_{end}": f"the {end} has {count}"
        for end in ("source", "destination")
        for level, count in (
            ("new", "no earlier event"),
            ("quiet", f"1 to {ACTIVE_EVENTS - 1} earlier events"),
            ("active", f"{ACTIVE_EVENTS} or more earlier events"),
        )
    },
}
_USUAL_BATCH = 1000


class SplitConfig(Section):
    train: float = Field(0.70, gt=0, lt=1, description="The time quantile at which training ends.")
    validation: float = Field(0.85, gt=0, lt=1, description="The time quantile at which validation ends.")
    # Left out of a dump when unset, so that the keys of cached splits stay as they were.
    train_until: str | None = Field(
        None,
        exclude_if=lambda date: date is None,
        description="The last time of training; sets `split.train`.",
    )
    validation_until: str | None = Field(
        None,
        exclude_if=lambda date: date is None,
        description="The last time of validation; sets `split.validation`.",
    )
    withheld_nodes: float | None = Field(
        None, ge=0, lt=1, description="Share of nodes kept out of training: 0, or 0.1 under `published`."
    )
    seed: NonNegativeInt = Field(0, description="Seeds withheld nodes and the negatives of evaluation.")

    @field_validator("train_until", "validation_until", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        return value.isoformat() if isinstance(value, datetime.date) else value

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.train >= self.validation and self.train_until is self.validation_until is None:
            raise ValueError("split.train must be below split.validation")
        return self


class EvalConfig(Section):
    enabled: bool = Field(True, description="False skips validation and test.")
    test: bool = Field(True, description="False validates only, and leaves the test period unread.")
    metric: str | None = Field(None, description="Selects the best weights: `ap`, `inductive.auc`, ...")
    batch_size: PositiveInt = Field(
        _USUAL_BATCH,
        description="Events scored at once, over all workers; the default grows into free memory.",
    )
    every_steps: PositiveInt | None = Field(None, description="Validate this often, not once an epoch.")
    max_events: PositiveInt | None = Field(None, description="Validate on this many events while training.")
    negatives: Literal["random", "historical", "inductive"] = Field(
        "random", description="The false pairs behind AP, AUC and accuracy in link prediction."
    )
    candidates: PositiveInt | Literal["all"] | None = Field(
        None,
        description="Rank against this many false destinations, or `all`; 100 if another key ranks.",
    )
    ranked_events: PositiveInt | None = Field(None, description="Rank only this many events of each period.")
    exclude_linked: bool = Field(
        False, description="Rank only new links, against destinations that the source has not linked to."
    )

    @property
    def grows_batches(self) -> bool:
        return self.batch_size == _USUAL_BATCH

    @field_validator("candidates", mode="wrap")
    @classmethod
    def _count_or_all(cls, value: Any, parse: Any) -> Any:
        try:
            return parse(value)
        except ValueError:
            raise ValueError("should be `all`, or a whole number above 0") from None
