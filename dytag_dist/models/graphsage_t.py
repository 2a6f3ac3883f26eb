"""GraphSAGE-t: mean aggregation (Hamilton et al., 2017) whose messages also carry the event and its age."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dytag_dist.models.hop_model import HopModel, HopSettings
from dytag_dist.models.layers.dropout import Dropout


class MeanAggregation(nn.Module):
    def __init__(self, settings: HopSettings, context_width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(settings.dim + context_width, settings.dim)
        self.dropout = Dropout(settings.dropout)

    def forward(self, own: Tensor, context: list[Tensor], mask: Tensor) -> Tensor:
        weights = (mask / mask.sum(1, keepdim=True).clamp(min=1))[:, None]
        joined = torch.cat([own, *((weights @ part)[:, 0] for part in context)], dim=1)
        vectors = self.linear(self.dropout(joined)).relu()
        # At length 1, the next layer would hear little of these beside the time encoding.
        return F.normalize(vectors) * vectors.shape[1] ** 0.5


class GraphSAGEt(HopModel):
    Layer = MeanAggregation
