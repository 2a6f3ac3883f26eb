"""What a peer looks like to the benchmark, and the one that needs no other package."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.plain_moment import PlainMoMent, vectors_of
from dytag_dist.graph.stream import History
from dytag_dist.store.features import FeatureTable
from dytag_dist.training.workspace import Workspace


@dataclass(frozen=True)
class Table:
    """All of a table's vectors in fp32 on the device, as the peers keep them."""

    vectors: Tensor
    rows: Tensor

    @classmethod
    def of(cls, table: FeatureTable) -> Self:
        return cls(table.vectors.to(table.group.device, torch.float32), table.rows.to(table.group.device))

    def __getitem__(self, ids: Tensor) -> Tensor:
        return vectors_of(self, ids)


class Peer(nn.Module):
    """It has the sizes of `workspace.model`. Unless it keeps its own histories, it gets our sampler's."""

    title: ClassVar[str]

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.settings, self.shape = workspace.model.settings, workspace.shape
        self.stream, self.device = workspace.stream, workspace.group.device
        self.nodes, self.events = Table.of(workspace.tables.nodes), Table.of(workspace.tables.events)

    def skip_to(self, event: int) -> None:
        """Makes any state as costly to read as it would be after the earlier events."""

    def forward(self, events: Tensor, candidates: Tensor) -> Tensor:
        """[events, candidates] logits. Any state then takes in the events."""
        raise NotImplementedError

    def loss(self, events: Tensor, candidates: Tensor) -> Tensor:
        logits = self(events, candidates).float()
        return (F.softplus(-logits[:, 0]) + F.softplus(logits[:, 1])).mean() / 2

    def columns(self, events: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Sources, destinations and times."""
        stream, events = self.stream, events.to(self.stream.src.device)
        src, dst, times = (column[events].to(self.device) for column in (stream.src, stream.dst, stream.time))
        return src, dst, times

    def latest(self, nodes: Tensor, times: Tensor, count: int) -> History:
        home = self.stream.src.device
        history = self.stream.latest(nodes.to(home), times.to(home), count)
        return replace(history, **{name: value.to(self.device) for name, value in vars(history).items()})


class NodePeer(Peer):
    """Embeds each event's source once, and each of its candidates."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.decoder = pair_decoder(self.settings.dim)

    def embed(self, nodes: Tensor, times: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, events: Tensor, candidates: Tensor) -> Tensor:
        src, _, times = self.columns(events)
        nodes = torch.cat([src[:, None], candidates], dim=1)
        ends = self.embed(nodes.flatten(), times.repeat_interleave(nodes.shape[1])).unflatten(0, nodes.shape)
        return self.decoder(torch.cat([ends[:, :1].expand_as(ends[:, 1:]), ends[:, 1:]], dim=2))[..., 0]


class PaddedMoMent(NodePeer):
    """Trains as the authors' code does, with four embeddings an event."""

    title = "plain padded form"

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.plain = PlainMoMent(workspace.new_model().to(self.device), self.stream, self.nodes, self.events)
        self.plain.latest = self.latest

    def embed(self, nodes: Tensor, times: Tensor) -> Tensor:
        return self.plain.tokens(nodes, times)["embedding"]

    def loss(self, events: Tensor, candidates: Tensor) -> Tensor:
        src, _, times = self.columns(events)
        return self.plain(src, *candidates.T, times)[1]


def pair_decoder(dim: int) -> nn.Module:
    return nn.Sequential(nn.Linear(2 * dim, dim), nn.ReLU(), nn.Linear(dim, 1))
