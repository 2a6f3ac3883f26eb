"""GAT (Veličković et al., 2018) on the training period's graph."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dytag_dist.models.base import AttentionSettings
from dytag_dist.models.layers.attention import masked_softmax
from dytag_dist.models.static_gnn import StaticGNN, StaticSettings


class GATSettings(StaticSettings, AttentionSettings):
    pass


class GATLayer(nn.Module):
    """Additive attention over a node and its neighbours."""

    def __init__(self, settings: GATSettings) -> None:
        super().__init__()
        dim, heads = settings.dim, settings.heads
        self.map = nn.Linear(dim, dim, bias=False)
        self.probes = nn.Parameter(torch.randn(2, heads, dim // heads, 1) * (dim // heads) ** -0.5)

    def forward(self, own: Tensor, messages: Tensor, mask: Tensor) -> Tensor:
        mapped = self.map(torch.cat([own[:, None], messages], dim=1))
        values = mapped.unflatten(2, (self.probes.shape[1], -1)).transpose(1, 2)  # [nodes, heads, slots, ·]
        scores = F.leaky_relu(values[:, :, :1] @ self.probes[0] + values @ self.probes[1], 0.2)
        weights = masked_softmax(scores.mT, F.pad(mask, (1, 0), value=True)[:, None, None])
        return F.elu((weights @ values).flatten(1))


class GAT(StaticGNN):
    Settings = GATSettings
    Layer = GATLayer
