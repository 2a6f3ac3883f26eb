"""GraphSAGE (Hamilton et al., 2017) with the mean aggregator, on the training period's graph."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dytag_dist.models.static_gnn import StaticGNN, StaticSettings


class MeanLayer(nn.Module):
    def __init__(self, settings: StaticSettings) -> None:
        super().__init__()
        self.map = nn.Linear(2 * settings.dim, settings.dim)

    def forward(self, own: Tensor, messages: Tensor, mask: Tensor) -> Tensor:
        mean = (messages * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
        vectors = self.map(torch.cat([own, mean], dim=1)).relu()
        return F.rms_norm(vectors, vectors.shape[1:])  # the paper's unit length, at a scale that trains


class GraphSAGE(StaticGNN):
    Settings = StaticSettings
    Layer = MeanLayer
