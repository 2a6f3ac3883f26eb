"""Attention from one query a node over that node's own context."""

from collections.abc import Sequence
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dytag_dist.models.layers.basic import take, two_layers
from dytag_dist.models.layers.dropout import Dropout
from dytag_dist.models.layers.products import dots, for_products, mixture
from dytag_dist.store.features import Rows


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """Over the last axis; all zeros where the mask leaves nothing."""
    return scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(-1) * mask


class QueryAttention(nn.Module):
    """Multi-head attention that never maps the slots of the context.

    The key map moves onto the query and the value map follows the pooling, so each costs one product a node
    instead of one a neighbour. Their biases are left out: softmax cancels one and `output` absorbs the other.
    """

    def __init__(self, query_width: int, context_width: int, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(query_width, dim)
        self.key = nn.Linear(context_width, dim, bias=False)
        self.value = nn.Linear(context_width, dim, bias=False)
        self.output = nn.Linear(dim, dim)
        self.dropout = Dropout(dropout)

    def forward(
        self, query: Tensor, context: Sequence[Tensor | Rows], mask: Tensor, row_keys: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`context` is [nodes, slots, ·] parts, side by side. Returns [nodes, dim] and the weights."""
        widths = [(part.values if isinstance(part, Rows) else part).shape[-1] for part in context]
        keys, values = (
            layer.weight.unflatten(0, (self.heads, -1)).split(widths, dim=2)
            for layer in (self.key, self.value)
        )
        heads = self.query(query).unflatten(1, (self.heads, -1)).transpose(0, 1) * keys[0].shape[1] ** -0.5
        parts = list(map(_unless_few, context))
        scores = reduce(torch.add, (_scores(heads, *pair) for pair in zip(keys, parts, strict=True)))
        weights = masked_softmax(scores, mask[:, None])  # [nodes, heads, slots]
        dropped = self.dropout(weights, row_keys)
        mixed = reduce(torch.add, (_mixed(dropped, *pair) for pair in zip(values, parts, strict=True)))
        return self.output(mixed.transpose(0, 1).flatten(1)), weights

    def among(self, tokens: Tensor, bias: Tensor) -> Tensor:
        """Self-attention in [sequences, length, dim]. `bias` adds to the [sequences, reader, read] scores."""
        weight = torch.cat([self.query.weight, self.key.weight, self.value.weight])
        mapped = F.linear(tokens, weight, F.pad(self.query.bias, (0, 2 * len(self.query.bias))))
        query, key, value = mapped.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = torch.add(bias[:, None], query @ key.mT, alpha=key.shape[3] ** -0.5)
        return self.output((self.dropout(scores.softmax(-1)) @ value).transpose(1, 2).flatten(2))


def _unless_few(part: Tensor | Rows) -> Tensor | Rows:
    """Spread over the slots, unless the distinct rows are so few that mapping them costs less."""
    if isinstance(part, Tensor):
        return for_products(part)
    (rows, width), nodes = part.values.shape, len(part.index)
    return part if rows * (nodes + width) < nodes * width else take(for_products(part.values), part.index)


def _scores(heads: Tensor, key: Tensor, part: Tensor | Rows) -> Tensor:
    """[heads, nodes, ·] queries to [nodes, heads, slots]."""
    if isinstance(part, Tensor):
        return dots((heads @ key).transpose(0, 1), part)
    by_row = (heads @ (key @ part.values.T)).transpose(0, 1)
    return by_row.float().gather(2, part.index[:, None].expand(-1, len(heads), -1))  # as `take` sums


def _mixed(weights: Tensor, value: Tensor, part: Tensor | Rows) -> Tensor:
    """[nodes, heads, slots] weights to [heads, nodes, ·]."""
    if isinstance(part, Tensor):
        return mixture(weights, part).transpose(0, 1) @ value.mT
    by_row = weights.new_zeros(*weights.shape[:2], len(part.values), dtype=torch.float32)
    by_row = by_row.scatter_add(2, part.index[:, None].expand_as(weights), weights.float())
    return by_row.transpose(0, 1) @ (value @ part.values.T).mT


class QueryBlock(nn.Module):
    """A post-norm transformer layer, computed at one position only."""

    def __init__(self, dim: int, hidden: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention = QueryAttention(dim, dim, dim, heads, dropout)
        self.feed_forward = two_layers(dim, hidden, dim, dropout)
        self.first_norm, self.second_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)

    def forward(self, token: Tensor, context: Tensor, mask: Tensor, row_keys: Tensor | None = None) -> Tensor:
        return self._finish(token + self.attention(token, [context], mask, row_keys)[0], row_keys)

    def across(self, tokens: Tensor, bias: Tensor) -> Tensor:
        return self._finish(tokens + self.attention.among(tokens[None], bias[None])[0])

    def _finish(self, token: Tensor, row_keys: Tensor | None = None) -> Tensor:
        token = self.first_norm(token)
        return self.second_norm(token + self.feed_forward(token, row_keys))
