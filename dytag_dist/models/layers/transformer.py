"""Transformer layers over sequences without padding."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dytag_dist.models.layers.attention import QueryAttention, QueryBlock
from dytag_dist.models.layers.basic import piece_rows, take, two_layers
from dytag_dist.models.layers.ragged import Ragged

_LENGTH_GROUPS = 8


def pack(mask: Tensor, device: torch.device, stand_ins: Tensor | None = None) -> Ragged:
    """The real slots of [sequences, slots], as tokens that are flat positions in it.

    Where slots repeat, `stand_ins` names for each the one slot of its sequence that shall stand for it.
    """
    sequences, slots = mask.shape
    tokens = torch.arange(sequences)[:, None] * slots + (
        torch.arange(slots) if stand_ins is None else stand_ins
    )
    # A group of lengths costs some launches, and padding costs products: a GPU has products to spare.
    return Ragged.of(tokens, mask, -(-slots // _LENGTH_GROUPS) if device.type == "cpu" else slots)


def places(sequences: Ragged, shape: torch.Size) -> Tensor:
    """For each slot of what was packed, its token; any token for an empty slot."""
    real = sequences.counts.nonzero()[:, 0]
    return real.new_zeros(shape.numel()).index_copy_(0, sequences.tokens[real], real).view(shape)


def pool(tokens: Tensor, weights: Tensor, sequences: Ragged) -> Tensor:
    """[sequences, parts, width] means of [tokens, width], one for each column of [tokens, parts] weights."""
    groups = zip(sequences.groups(tokens), sequences.groups(weights), strict=True)
    return take(torch.cat([_means(*group) for group in groups]), sequences.slots)


def _means(tokens: Tensor, weights: Tensor) -> Tensor:
    return (weights / weights.sum(1, keepdim=True)).mT @ tokens


def self_attention(
    attention: QueryAttention, tokens: Tensor, sequences: Ragged, allowed: list[Tensor] | None = None
) -> Tensor:
    """`allowed` says, for each group, which [sequences, reader, read] tokens may meet; else all may."""
    biases = [log_counts[:, None] for log_counts in sequences.groups(sequences.counts.log())]
    if allowed is not None:
        biases = [torch.where(*pair, -torch.inf) for pair in zip(allowed, biases, strict=True)]
    groups = zip(sequences.groups(F.linear(tokens, *_joined_maps(attention))), biases, strict=True)
    return attention.output(torch.cat([_attend(attention, *group).flatten(0, 1) for group in groups]))


def _joined_maps(attention: QueryAttention) -> tuple[Tensor, Tensor]:
    """The weight and bias that give queries, keys and values side by side."""
    weight = torch.cat([attention.query.weight, attention.key.weight, attention.value.weight])
    return weight, F.pad(attention.query.bias, (0, 2 * len(attention.query.bias)))


def _attend(attention: QueryAttention, mapped: Tensor, bias: Tensor) -> Tensor:
    """From [sequences, length, 3 * dim], with `bias` added to the [sequences, reader, read] scores."""
    query, key, value = mapped.unflatten(2, (3, attention.heads, -1)).permute(2, 0, 3, 1, 4)
    scores = torch.add(bias[:, None], query @ key.mT, alpha=key.shape[3] ** -0.5)
    return (attention.dropout(scores.softmax(-1)) @ value).transpose(1, 2).flatten(2)


class PostNormLayer(QueryBlock):
    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__(dim, 4 * dim, heads, dropout)

    def within(self, tokens: Tensor, sequences: Ragged, allowed: list[Tensor] | None = None) -> Tensor:
        return self._finish(tokens + self_attention(self.attention, tokens, sequences, allowed))


class FeedForward(nn.Module):
    """The second half of a pre-norm layer. Its last map commutes with a mean, and so can follow one."""

    def __init__(self, dim: int, dropout: float) -> None:
        super().__init__()
        *first, last = two_layers(dim, 4 * dim, dim, dropout)
        self.hidden, self.output = nn.Sequential(nn.LayerNorm(dim), *first), last

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens + self.output(self.hidden(tokens))


class PreNormEncoder(nn.Module):
    def __init__(self, dim: int, layers: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(layers))
        self.attentions = nn.ModuleList(QueryAttention(dim, dim, dim, heads, dropout) for _ in range(layers))
        self.between = nn.ModuleList(FeedForward(dim, dropout) for _ in range(layers - 1))
        self.last = FeedForward(dim, dropout)

    def forward(self, tokens: Tensor, sequences: Ragged, weights: Tensor) -> Tensor:
        """The outputs' means, as `pool` takes them."""
        pieces: list[tuple[Tensor, Tensor]] = []
        for group in zip(*map(sequences.groups, (tokens, sequences.counts.log(), weights)), strict=True):
            rows = piece_rows(tokens, 4 * group[0].shape[1] * tokens.shape[1])
            pieces += map(self._encode, *(each.split(rows) for each in group))
        mixed, hidden = (torch.cat(means) for means in zip(*pieces, strict=True))
        return take(mixed + self.last.output(hidden), sequences.slots)

    def _encode(self, tokens: Tensor, log_counts: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """[sequences, length, ·] to the means of the last layer's tokens and of its hidden values."""
        attention: Any
        for number, (norm, attention) in enumerate(zip(self.norms, self.attentions, strict=True)):
            if number:
                tokens = self.between[number - 1](tokens)
            mapped = F.linear(norm(tokens), *_joined_maps(attention))
            tokens = tokens + attention.output(_attend(attention, mapped, log_counts[:, None]))
        return _means(tokens, weights), _means(self.last.hidden(tokens), weights)
