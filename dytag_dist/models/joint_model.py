"""What the models share that embed a pair's two ends together."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from dytag_dist.graph.queries import Queries
from dytag_dist.models.base import Model, ModelShape, Output
from dytag_dist.models.layers.basic import take
from dytag_dist.models.layers.decoder import PairDecoder
from dytag_dist.models.layers.distinct import distinct


@dataclass(frozen=True)
class Pairs:
    """The distinct (source, destination, time) of a batch."""

    ends: Tensor  # [pairs, 2] queries
    index: Tensor  # [events, candidates] into `ends`

    @classmethod
    def of(cls, queries: Queries) -> Self:
        src, dst = queries.src.queries, queries.dst.queries
        positions, index = distinct(src * len(queries.nodes) + dst)
        return cls(torch.stack([src.take(positions), dst.take(positions)], dim=1), index)

    def slots(self, count: int) -> Tensor:
        """[pairs, 2, count] flat positions of both ends' rows in a [queries, count] tensor."""
        return self.ends[..., None] * count + torch.arange(count)


class JointModel(Model):
    """A pair's score does not follow from two embeddings, and most such models have none of a node alone."""

    learning_rate = 1e-3

    def __init__(self, settings: Any, shape: ModelShape) -> None:
        super().__init__(settings, shape)
        self.decoder = PairDecoder(settings.dim, shape.outputs)

    def decode(self, embeddings: Tensor, pairs: Pairs, extra: Tensor | None = None) -> Output:
        """From [pairs, 2, dim]. `extra` is added to the decoder's hidden layer."""
        src, dst = embeddings.unbind(1)
        src, dst = self.decoder.source(src), self.decoder.destination(dst)
        return Output(take(self.decoder.join(src, dst if extra is None else dst + extra), pairs.index))
