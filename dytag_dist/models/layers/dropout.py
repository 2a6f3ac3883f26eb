"""Dropout that is quick on a CPU, and whose masks can follow what a row stands for."""

import math

import torch
from torch import Tensor, nn

_DRAWS = 1 << 14  # that keyed rows choose their masks from


class Dropout(nn.Dropout):
    """With `keys`, a row's mask follows from its key and the step's seed, whatever rows are beside it."""

    def forward(self, input: Tensor, keys: Tensor | None = None) -> Tensor:
        if not (self.training and self.p):
            return input
        if keys is not None:
            return input * self.masks(keys, math.prod(input.shape[1:]), input.dtype).view(input.shape)
        if not input.is_cpu or torch.compiler.is_compiling():
            return super().forward(input)
        mask = input.new_full(input.shape, 1 / (1 - self.p))
        mask.view(-1).index_fill_(0, _dropped_places(input.numel(), self.p), 0)
        return input * mask

    def masks(self, keys: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        """[rows, width] factors: for each row, the stretch of one ring of draws that starts at its key.

        Every call draws equally often, so workers that were seeded alike have the same ring.
        """
        ring = (torch.rand(_DRAWS, device=keys.device) >= self.p).to(dtype) / (1 - self.p)
        return ring.repeat(2 + width // _DRAWS).unfold(0, width, 1)[keys % _DRAWS]


def _dropped_places(count: int, rate: float) -> Tensor:
    # On a CPU, a draw for each value costs as much as the products. So this draws the geometric gaps between
    # the dropped ones, in a number that all but surely reaches the end.
    expected = rate * count
    uniform = torch.rand(int(expected + 8 * expected**0.5 + 16))
    places = uniform.neg_().log1p_().div_(math.log1p(-rate)).clamp_(max=count).long().add_(1).cumsum_(0)
    return places[: int(torch.searchsorted(places, count, right=True))].sub_(1)
