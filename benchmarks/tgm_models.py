"""TGM's models. For TGAT and GraphMixer the package has only the layers, which are put together here."""

import torch
import torch.nn.functional as F
from tgm.nn import DyGFormer, RandomProjectionModule, TPNet
from tgm.nn.modules import EdgeBankPredictor, MLPMixer, TemporalAttention, Time2Vec
from torch import Tensor, nn

from benchmarks.peers import NodePeer, Peer, pair_decoder
from dytag_dist.training.workspace import Workspace


class TGMTGAT(NodePeer):
    title = "TGM's layers"

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        settings, shape = self.settings, self.shape
        widths = [shape.node_width] + [settings.dim] * (settings.layers - 1)
        self.time = Time2Vec(settings.time_dim)
        self.attentions = nn.ModuleList(
            TemporalAttention(settings.heads, width, shape.event_width, settings.time_dim, settings.dropout)
            for width in widths
        )
        self.merges = nn.ModuleList(
            nn.Sequential(
                nn.Linear(attention.out_dim + shape.node_width, settings.dim),
                nn.ReLU(),
                nn.Linear(settings.dim, settings.dim),
            )
            for attention in self.attentions
        )

    def embed(self, nodes: Tensor, times: Tensor, layer: int | None = None) -> Tensor:
        layer = len(self.merges) - 1 if layer is None else layer
        if layer < 0:
            return self.nodes[nodes]
        history = self.latest(nodes.clamp(min=0), times, self.settings.neighbors)
        around = self.embed(history.neighbors.flatten(), history.times.flatten(), layer - 1)
        attended = self.attentions[layer](
            self.embed(nodes, times, layer - 1),
            self.time(torch.zeros_like(times)),
            self.events[history.events],
            around.unflatten(0, history.mask.shape),
            self.time(history.gaps),
            history.mask,
        )
        return self.merges[layer](torch.cat([attended, self.nodes[nodes]], dim=1))


class TGMGraphMixer(NodePeer):
    title = "TGM's layers"

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        settings, dim = self.settings, self.settings.dim
        self.time = Time2Vec(settings.time_dim).requires_grad_(False)
        self.links = nn.Sequential(
            nn.Linear(self.shape.event_width + settings.time_dim, dim),
            *(MLPMixer(settings.neighbors, dim, dropout=settings.dropout) for _ in range(settings.layers)),
        )
        self.output = nn.Linear(dim + self.shape.node_width, dim)

    def embed(self, nodes: Tensor, times: Tensor) -> Tensor:
        history = self.latest(nodes, times, self.settings.neighbors)
        links = self.links(torch.cat([self.events[history.events], self.time(history.gaps)], dim=2))
        asked = (each.to(self.stream.src.device) for each in (nodes, times))
        others, starts = (
            each.to(self.device) for each in self.stream.neighbors(*asked, self.settings.feature_neighbors)
        )
        around = F.embedding_bag(self.nodes.rows[others], self.nodes.vectors, starts, mode="mean")
        return self.output(torch.cat([links.mean(1), self.nodes[nodes] + around], dim=1))


class PairPeer(Peer):
    """Its encoder embeds both ends of each pair."""

    title = "TGM"
    encoder: nn.Module

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.features = self.nodes.vectors[self.nodes.rows]
        self.widths = (self.shape.node_width, self.shape.event_width, self.settings.time_dim)
        self.decoder = pair_decoder(self.settings.dim)

    def forward(self, events: Tensor, candidates: Tensor) -> Tensor:
        src, _, times = (column.repeat_interleave(candidates.shape[1]) for column in self.columns(events))
        pairs = torch.stack([src, candidates.flatten()])
        history = self.latest(pairs.flatten(), times.repeat(2), self.settings.neighbors)
        around = (history.neighbors, history.times, self.events[history.events])
        ends = self.encoder(self.features, pairs, times, *around)
        return self.decoder(torch.cat(ends, dim=1)).view_as(candidates)


class TGMDyGFormer(PairPeer):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        settings = self.settings
        sizes = (settings.channel_dim, settings.dim, settings.patch, settings.layers, settings.heads)
        self.encoder = DyGFormer(
            *self.widths, *sizes, settings.dropout, 1 + settings.neighbors, device=self.device
        )


class TGMTPNet(PairPeer):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        settings, time = self.settings, self.shape.time
        self.walks = RandomProjectionModule(
            self.shape.nodes,
            settings.walk_length,
            settings.decay / time.span / time.unit,
            beginning_time=float(self.stream.time[0]),
            use_matrix=False,
            enforce_dim=settings.projection_dim,
            device=self.device,
        )
        sizes = (settings.dim, settings.neighbors, settings.layers, settings.dropout)
        self.encoder = TPNet(*self.widths, *sizes, self.walks, self.device)

    def forward(self, events: Tensor, candidates: Tensor) -> Tensor:
        logits = super().forward(events, candidates)
        self.walks.update(*self.columns(events))
        return logits


class TGMEdgeBank(Peer):
    title = "TGM"

    def skip_to(self, event: int) -> None:
        self.bank = EdgeBankPredictor(*self.columns(torch.arange(max(1, event))))

    def forward(self, events: Tensor, candidates: Tensor) -> Tensor:
        src, dst, times = self.columns(events)
        seen = self.bank(src.repeat_interleave(candidates.shape[1]), candidates.flatten())
        self.bank.update(src, dst, times)
        return seen.view_as(candidates).float()
