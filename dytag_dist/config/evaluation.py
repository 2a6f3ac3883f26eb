"""How the stream is split, and how a model is judged."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from dytag_dist.config.base import Section


class SplitConfig(Section):
    train: float = Field(0.70, gt=0, lt=1, description="The time quantile at which training ends.")
    validation: float = Field(0.85, gt=0, lt=1, description="The time quantile at which validation ends.")
    withheld_nodes: float | None = Field(
        None, ge=0, lt=1, description="Share of nodes kept out of training: 0, or 0.1 under `published`."
    )
    seed: NonNegativeInt = Field(0, description="Seeds withheld nodes and the negatives of evaluation.")

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.train >= self.validation:
            raise ValueError("split.train must be below split.validation")
        return self


class EvalConfig(Section):
    enabled: bool = Field(True, description="False skips validation and test.")
    test: bool = Field(True, description="False validates only, and leaves the test period unread.")
    metric: str | None = Field(None, description="Selects the best weights: `ap`, `inductive.auc`, ...")
    batch_size: PositiveInt = Field(1000, description="Events scored at once, over all workers.")
    every_steps: PositiveInt | None = Field(None, description="Validate this often, not once an epoch.")
    max_events: PositiveInt | None = Field(None, description="Validate on this many events while training.")
    negatives: Literal["random", "historical", "inductive"] = Field(
        "random", description="The false pairs behind AP, AUC and accuracy in link prediction."
    )
    candidates: PositiveInt | None = Field(
        None, description="Rank against this many false destinations; 100 if another key asks for ranking."
    )
    ranked_events: PositiveInt | None = Field(None, description="Rank only this many events of each period.")
