"""Transformer layers over sequences without padding."""

from typing import Any

import torch
from torch import Tensor, nn

from dytag_dist.models.layers.attention import QueryAttention, QueryBlock
from dytag_dist.models.layers.basic import piece_rows, take, two_layers
from dytag_dist.models.layers.ragged import Ragged, weighted_means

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


class PostNormLayer(QueryBlock):
    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__(dim, 4 * dim, heads, dropout)

    def within(self, tokens: Tensor, sequences: Ragged, allowed: list[Tensor] | None = None) -> Tensor:
        """`allowed` says, for each group, which [sequences, reader, read] tokens may meet; else all may."""
        biases = [log_counts[:, None] for log_counts in sequences.groups(sequences.counts.log())]
        if allowed is not None:
            biases = [torch.where(*pair, -torch.inf) for pair in zip(allowed, biases, strict=True)]
        groups = map(self.attention.among, sequences.groups(tokens), biases)
        return self._finish(tokens + torch.cat([group.flatten(0, 1) for group in groups]))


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
        """The outputs' means, one for each column of [tokens, parts] weights."""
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
            tokens = tokens + attention.among(norm(tokens), log_counts[:, None])
        return weighted_means(tokens, weights), weighted_means(self.last.hidden(tokens), weights)
