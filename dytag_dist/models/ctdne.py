"""CTDNE (Nguyen et al., 2018): skip-gram on walks of the training period that respect time."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from dytag_dist.graph.hashing import keyed_integers
from dytag_dist.graph.queries import Queries
from dytag_dist.models.base import ModelSettings, ModelShape, NodeModel, Output
from dytag_dist.models.layers.basic import take
from dytag_dist.store.view import GraphView


class CTDNESettings(ModelSettings):
    dim: PositiveInt = 128
    walk_length: PositiveInt = Field(10, description="The most events in a walk.")
    context: PositiveInt = Field(5, description="Nodes this many steps apart, or fewer, attract each other.")
    noise: PositiveInt = Field(5, description="Negative samples for each such pair.")

    def unread(self) -> list[str]:
        return ["model.neighbors", "model.dropout", "model.time_dim"]


@dataclass(frozen=True)
class Walks:
    nodes: Tensor  # [queries, 1 + walk_length], back in time from the query's node; then -1
    noise: Tensor  # [queries, noise], drawn in proportion to their degree


class CTDNE(NodeModel):
    """Only the walks shape the vectors. The decoder learns on top of them, and tells when to stop."""

    Settings = CTDNESettings
    bf16_from_dim = torch.inf  # it has no products
    settings: CTDNESettings
    static = True
    bounded = False
    learning_rate = 1e-2
    search_space: ClassVar[dict[str, Any]] = {
        "model.dim": [64, 128, 256],
        "model.context": [2, 5, 10],
        "train.lr": {"low": 1e-3, "high": 3e-2, "log": True},
    }

    def __init__(self, settings: CTDNESettings, shape: ModelShape) -> None:
        super().__init__(settings, shape)
        # As in word2vec. A node that no walk meets stays near zero.
        self.vectors = nn.Parameter((torch.rand(shape.nodes, settings.dim) - 0.5) / settings.dim)
        self.contexts = nn.Parameter(torch.zeros(shape.nodes, settings.dim))

    def plan(self, graph: GraphView, queries: Queries) -> Walks:
        stream, steps = graph.stream, []
        nodes, end = queries.nodes, torch.full_like(queries.times, stream.scale.end)
        times, salt = end, keyed_integers(nodes, stream.cuts(queries.times))
        for _ in range(self.settings.walk_length):
            steps.append(graph.uniform(nodes, times, 1, salt))
            nodes, times = steps[-1].neighbors[:, 0], steps[-1].times[:, 0]
        draws = keyed_integers(salt[:, None], steps[0].events, torch.arange(self.settings.noise))
        events = draws // 2 % stream.cuts(end[:1])
        noise = torch.where(draws % 2 == 0, stream.src[events], stream.dst[events])
        return Walks(torch.cat([queries.nodes[:, None], *(step.neighbors for step in steps)], dim=1), noise)

    def embed(self, queries: Queries, plan: Walks) -> Output:
        output = Output(embeddings=_rows(self.vectors.detach(), queries.nodes))
        if self.training:
            output.statistics["skip_gram"] = self._skip_gram(plan)
        return output

    def penalties(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        return means

    def _skip_gram(self, walks: Walks) -> Tensor:
        """Each walk's mean loss over its pairs of near nodes."""
        real, place = walks.nodes >= 0, torch.arange(walks.nodes.shape[1], device=walks.nodes.device)
        apart = (place[:, None] - place).abs()
        near = (apart > 0) & (apart <= self.settings.context) & real[:, :, None] & real[:, None]
        contexts = _rows(self.contexts, torch.cat([walks.nodes, walks.noise], dim=1))
        true, false = (_rows(self.vectors, walks.nodes) @ contexts.mT).tensor_split([len(place)], dim=2)
        losses = F.softplus(-true) + F.softplus(false).sum(2, keepdim=True)
        return (losses * near).sum((1, 2)) / near.sum((1, 2)).clamp(min=1)


def _rows(table: Tensor, nodes: Tensor) -> Tensor:
    """Zeros for an empty slot, and for a node that came after the table was made."""
    known = (nodes >= 0) & (nodes < len(table))
    return take(table, nodes * known) * known[..., None]
