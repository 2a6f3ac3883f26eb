"""TGAT (Xu et al., 2020): layers of attention over earlier neighbours, with a time encoding."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from dytag_dist.models.base import AttentionSettings
from dytag_dist.models.hop_model import HopModel, HopSettings
from dytag_dist.models.layers.attention import QueryAttention
from dytag_dist.models.layers.basic import two_layers


class TGATSettings(HopSettings, AttentionSettings):
    neighbors: PositiveInt = 20


class TemporalAttention(nn.Module):
    def __init__(self, settings: TGATSettings, context_width: int) -> None:
        super().__init__()
        dim = settings.dim
        self.attention = QueryAttention(dim, context_width, dim, settings.heads, settings.dropout)
        self.norm = nn.LayerNorm(dim)
        self.merge = two_layers(2 * dim, dim, dim, settings.dropout)

    def forward(self, own: Tensor, context: list[Tensor], mask: Tensor) -> Tensor:
        attended, _ = self.attention(own, context, mask)  # the query's φ(0) is a constant: its bias
        return self.merge(torch.cat([self.norm(own + attended), own], dim=1))


class TGAT(HopModel):
    Settings = TGATSettings
    bf16_from_dim = 172
    Layer = TemporalAttention
