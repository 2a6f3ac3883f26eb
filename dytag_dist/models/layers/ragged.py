"""Sequences without padding or repeats, grouped by length."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Ragged:
    """The distinct tokens of each sequence, shortest sequences first.

    Attention has no notion of position here, so equal tokens of one sequence get equal outputs, and one can
    stand for all: it is attended to, and pooled, in proportion to its count.
    """

    tokens: Tensor  # [tokens]
    counts: Tensor  # [tokens]; 0 where a sequence is padded to its group's length
    shapes: list[tuple[int, int]]  # (sequences, length) of each group
    slots: Tensor  # for each sequence, its place in that order; past the end for an empty one

    @classmethod
    def of(cls, tokens: Tensor, mask: Tensor, length_step: int) -> Self:
        """From [sequences, slots] non-negative tokens. Lengths are rounded up to `length_step`."""
        ordered = torch.where(mask, tokens, -1).sort(dim=1, descending=True).values
        real = ordered >= 0
        place = (ordered.diff(dim=1, prepend=ordered[:, :1]) != 0).cumsum(1)
        counts = torch.zeros(tokens.shape).scatter_add_(1, place, real.float())
        distinct = torch.zeros_like(tokens).scatter_(1, place, ordered * real)
        lengths = ((counts > 0).sum(1) + length_step - 1) // length_step * length_step
        lengths, order = lengths.clamp(max=tokens.shape[1]).sort(stable=True)
        kept = torch.arange(tokens.shape[1]) < lengths[:, None]
        sizes, repeats = (values.tolist() for values in lengths[lengths > 0].unique_consecutive(False, True))
        place_in_order = order.argsort() - (len(order) - sum(repeats))
        slots = torch.where(place_in_order < 0, sum(repeats), place_in_order)
        # An empty group keeps every weight in the gradient's graph, which distributed training needs.
        shapes = list(zip(repeats, sizes, strict=True)) or [(0, 1)]
        return cls(distinct[order][kept], counts[order][kept], shapes, slots)

    def groups(self, values: Tensor) -> list[Tensor]:
        """[tokens, ...] as one [sequences, length, ...] view for each group."""
        parts = values.split([sequences * length for sequences, length in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def means(self, tokens: Tensor) -> Tensor:
        """[tokens, width] to the mean of each sequence that has any, which `slots` then puts in order."""
        groups = map(weighted_means, self.groups(tokens), self.groups(self.counts[:, None]))
        return torch.cat(list(groups))[:, 0]


def weighted_means(tokens: Tensor, weights: Tensor) -> Tensor:
    """[sequences, parts, width], from [sequences, length, width] and [sequences, length, parts]."""
    return (weights / weights.sum(1, keepdim=True)).mT @ tokens
