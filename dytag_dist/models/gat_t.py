"""GAT-t: graph attention (Veličković et al., 2018) whose messages also carry the event and its age."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dytag_dist.models.base import AttentionSettings
from dytag_dist.models.hop_model import HopModel, HopSettings
from dytag_dist.models.layers.attention import masked_softmax
from dytag_dist.models.layers.dropout import Dropout


class GATtSettings(HopSettings, AttentionSettings):
    pass


class GraphAttention(nn.Module):
    """Messages are never formed: their map folds into the score's vector, and follows the pooling."""

    def __init__(self, settings: GATtSettings, context_width: int) -> None:
        super().__init__()
        self.own = nn.Linear(settings.dim, settings.dim)
        self.message = nn.Linear(context_width, settings.dim, bias=False)
        self.receiver, self.sender = (
            nn.Parameter(nn.init.xavier_uniform_(torch.empty(settings.heads, settings.dim // settings.heads)))
            for _ in range(2)
        )
        self.dropout = Dropout(settings.dropout)

    def forward(self, own: Tensor, context: list[Tensor], mask: Tensor) -> Tensor:
        itself = self.own(own).unflatten(1, self.sender.shape)  # [nodes, heads, width], its self-loop
        message = self.message.weight.unflatten(0, self.sender.shape)
        probes = (self.sender[:, None] @ message)[:, 0].split([part.shape[2] for part in context], dim=1)
        sent = torch.stack([part @ probe.T for part, probe in zip(context, probes, strict=True)]).sum(0).mT
        sent = torch.cat([(itself * self.sender).sum(2, keepdim=True), sent], dim=2)
        scores = F.leaky_relu((itself * self.receiver).sum(2, keepdim=True) + sent, 0.2)
        weights = self.dropout(masked_softmax(scores, F.pad(mask, (1, 0), value=True)[:, None]))
        pooled = torch.cat([weights[..., 1:] @ part for part in context], dim=2)
        received = (pooled.transpose(0, 1) @ message.mT).transpose(0, 1)
        return F.elu(weights[..., :1] * itself + received).flatten(1)


class GATt(HopModel):
    Settings = GATtSettings
    Layer = GraphAttention
