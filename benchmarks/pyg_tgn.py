"""TGN from PyTorch Geometric's own parts: its memory, its neighbour loader and its attention layer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import TGNMemory, TransformerConv
from torch_geometric.nn.models.tgn import IdentityMessage, LastAggregator, LastNeighborLoader

from dytag_dist.training.workspace import Workspace


class PyGTGN(nn.Module):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        settings, nodes, width = workspace.model.settings, workspace.graph.nodes, workspace.shape.event_width
        dim, time_dim, heads = settings.dim, settings.time_dim, settings.heads
        self.stream, table = workspace.stream, workspace.event_table
        self.features = table.vectors[table.rows].float()
        messages = IdentityMessage(width, dim, time_dim)
        self.memory = TGNMemory(nodes, width, dim, time_dim, messages, LastAggregator())
        self.neighbors = LastNeighborLoader(nodes, settings.neighbors)
        self.attention = TransformerConv(
            dim, dim // heads, heads, dropout=settings.dropout, edge_dim=width + time_dim
        )
        self.decoder = nn.Sequential(nn.Linear(2 * dim, dim), nn.ReLU(), nn.Linear(dim, 1))

    @torch.no_grad()
    def skip_to(self, event: int) -> None:
        """Fills the neighbour lists and the message stores, as training up to `event` would."""
        for events in torch.arange(event).split(2000):
            self.observe(events)

    def observe(self, events: Tensor) -> None:
        src, dst = self.stream.src[events], self.stream.dst[events]
        self.memory.update_state(src, dst, self.stream.time[events], self.features[events])
        self.neighbors.insert(src, dst)

    def forward(self, events: Tensor, candidates: Tensor) -> Tensor:
        src = self.stream.src[events]
        nodes, edges, earlier = self.neighbors(torch.cat([src, candidates.flatten()]).unique())
        state, updated = self.memory(nodes)
        gaps = self.memory.time_enc((updated[edges[0]] - self.stream.time[earlier]).float())
        embeddings = self.attention(state, edges, torch.cat([gaps, self.features[earlier]], dim=1))
        ends = (torch.searchsorted(nodes, ids) for ids in (src[:, None].repeat(1, 2), candidates))
        logits = self.decoder(torch.cat([embeddings[end] for end in ends], dim=2))[..., 0]
        self.observe(events)
        return F.binary_cross_entropy_with_logits(logits, logits.new_tensor([1, 0]).expand_as(logits))
