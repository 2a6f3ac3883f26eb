"""TGN from PyTorch Geometric's own parts: its memory, its neighbour loader and its attention layer."""

import torch
from torch import Tensor
from torch_geometric.nn import TGNMemory, TransformerConv
from torch_geometric.nn.models.tgn import IdentityMessage, LastAggregator, LastNeighborLoader

from benchmarks.peers import Peer, pair_decoder
from dytag_dist.training.workspace import Workspace


class PyGTGN(Peer):
    title = "PyG"

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        settings, nodes, width = self.settings, self.shape.nodes, self.shape.event_width
        dim, time_dim, heads = settings.dim, settings.time_dim, settings.heads
        self.batch_size = workspace.config.train.batch_size
        self.times = self.stream.time.to(self.device)
        messages = IdentityMessage(width, dim, time_dim)
        self.memory = TGNMemory(nodes, width, dim, time_dim, messages, LastAggregator())
        self.neighbors = LastNeighborLoader(nodes, settings.neighbors, self.device)
        self.attention = TransformerConv(
            dim, dim // heads, heads, dropout=settings.dropout, edge_dim=width + time_dim
        )
        self.decoder = pair_decoder(dim)

    def skip_to(self, event: int) -> None:
        memory = self.memory
        memory.reset_state()  # its message stores do not move to a device with the module
        for events in torch.arange(event, device=self.device).split(self.batch_size):
            src, dst, times = self.columns(events)
            memory._update_msg_store(src, dst, times, self.events[events], memory.msg_s_store)
            memory._update_msg_store(dst, src, times, self.events[events], memory.msg_d_store)
            self.neighbors.insert(src, dst)

    def forward(self, events: Tensor, candidates: Tensor) -> Tensor:
        src, dst, times = self.columns(events)
        self.memory.detach()
        nodes, edges, earlier = self.neighbors(torch.cat([src, candidates.flatten()]).unique())
        state, updated = self.memory(nodes)
        gaps = self.memory.time_enc((updated[edges[0]] - self.times[earlier]).float())
        embeddings = self.attention(state, edges, torch.cat([gaps, self.events[earlier]], dim=1))
        pairs = (src[:, None].repeat(1, candidates.shape[1]), candidates)
        logits = self.decoder(torch.cat([embeddings[torch.searchsorted(nodes, end)] for end in pairs], dim=2))
        with torch.autocast(self.device.type, enabled=False):  # its table takes fp32 only
            self.memory.update_state(src, dst, times, self.events[events])
        self.neighbors.insert(src, dst)
        return logits[..., 0]
