"""Attention from one query a node over that node's own context."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dytag_dist.models.layers.basic import Dropout, two_layers


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """Over the last axis; all zeros where the mask leaves nothing."""
    return scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(-1) * mask


class QueryAttention(nn.Module):
    """Multi-head attention that never maps the context.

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

    def forward(self, query: Tensor, context: Sequence[Tensor], mask: Tensor) -> tuple[Tensor, Tensor]:
        """`context` is [nodes, slots, ·] parts, side by side. Returns [nodes, dim] and the weights."""
        key, value = (layer.weight.unflatten(0, (self.heads, -1)) for layer in (self.key, self.value))
        heads = self.query(query).unflatten(1, (self.heads, -1)) * key.shape[1] ** -0.5
        probes = (heads.transpose(0, 1) @ key).transpose(0, 1)  # [nodes, heads, context_width]
        parts = probes.split([part.shape[2] for part in context], dim=2)
        scores = torch.stack([probe @ part.mT for probe, part in zip(parts, context, strict=True)]).sum(0)
        weights = masked_softmax(scores, mask[:, None])  # [nodes, heads, slots]
        dropped = self.dropout(weights)
        pooled = torch.cat([dropped @ part for part in context], dim=2)
        return self.output((pooled.transpose(0, 1) @ value.mT).transpose(0, 1).flatten(1)), weights

    def across(self, tokens: Tensor, bias: Tensor) -> Tensor:
        """Self-attention among [nodes, width] tokens, with [nodes, nodes] added to the scores."""
        query, key, value = (
            layer(tokens).unflatten(1, (self.heads, -1)).transpose(0, 1)
            for layer in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(query, key, value, bias, self.dropout.p * self.training)
        return self.output(mixed.transpose(0, 1).flatten(1))


class QueryBlock(nn.Module):
    """A post-norm transformer layer, computed at one position only."""

    def __init__(self, dim: int, hidden: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention = QueryAttention(dim, dim, dim, heads, dropout)
        self.feed_forward = two_layers(dim, hidden, dim, dropout)
        self.first_norm, self.second_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)

    def forward(self, token: Tensor, context: Tensor, mask: Tensor) -> Tensor:
        return self._finish(token + self.attention(token, [context], mask)[0])

    def across(self, tokens: Tensor, bias: Tensor) -> Tensor:
        return self._finish(tokens + self.attention.across(tokens, bias))

    def _finish(self, token: Tensor) -> Tensor:
        token = self.first_norm(token)
        return self.second_norm(token + self.feed_forward(token))
