"""EdgeBank (Poursafaei et al., 2022): a pair is predicted if it has occurred before. It has no weights."""

from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from dytag_dist.config import Config
from dytag_dist.errors import ConfigError
from dytag_dist.graph.queries import Queries
from dytag_dist.models.base import Model, ModelSettings, ModelShape, Output
from dytag_dist.store.view import GraphView

_LOGIT = 4.0  # near certainty, with a finite loss


class EdgeBankSettings(ModelSettings):
    remembered: float = Field(
        1.0, gt=0, le=1, description="The latest share of all earlier events that counts; 1 is unlimited."
    )

    def unread(self) -> list[str]:
        return ModelSettings.dotted_keys("model.")

    def check(self, config: Config) -> None:
        if config.task.name != "link_prediction":
            raise ConfigError(
                f"edgebank only recalls which pairs have met, so it cannot learn {config.task.name}"
            )


class EdgeBank(Model):
    Settings = EdgeBankSettings
    search_space: ClassVar[dict[str, Any]] = {"model.remembered": {"low": 0.01, "high": 1.0, "log": True}}

    def __init__(self, settings: EdgeBankSettings, shape: ModelShape) -> None:
        super().__init__(settings, shape)
        self.outputs = shape.outputs

    def plan(self, graph: GraphView, queries: Queries) -> Tensor:
        src, dst, stream = queries.src.queries.flatten(), queries.dst.queries.flatten(), graph.stream
        times = queries.times[src]
        last = graph.pair_history(queries.nodes[src], queries.nodes[dst], times, 1)
        oldest = ((1 - self.settings.remembered) * (stream.cuts(times) - 1).double()).ceil().long()
        # By time, so that the order of equal timestamps in the file decides nothing.
        seen = last.mask[:, 0] & (stream.time[last.events[:, 0]] >= stream.time[oldest])
        return seen.view_as(queries.dst.slots)

    def forward(self, queries: Queries, plan: Tensor) -> Output:
        return Output(torch.where(plan, _LOGIT, -_LOGIT)[..., None].expand(-1, -1, self.outputs))
