"""Small pieces: the time encoding, dropout, a two-layer network and row lookup."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dytag_dist.graph.timescale import TimeScale

_PIECE_FLOATS = 1 << 22
_SILENT = -100.0  # GELU and its slope are exactly 0 here


class TimeEncoder(nn.Module):
    """φ(Δt) = cos(ωΔt), with fixed frequencies from one step of the stream to beyond its training period."""

    frequencies: Tensor

    def __init__(self, width: int, scale: TimeScale) -> None:
        super().__init__()
        self.oldest = scale.span
        self.register_buffer("frequencies", torch.logspace(0, -math.log10(2 * scale.span), width))

    def forward(self, gaps: Tensor) -> Tensor:
        # Training meets no gap longer than its period. Past that the cosines turn back, and old looks recent.
        return (gaps.clamp(max=self.oldest)[..., None] * self.frequencies).cos_()


def _drop(values: Tensor, rate: float, filler: float) -> Tensor:
    """Sets each of the contiguous `values` to `filler`, with chance `rate`."""
    if not values.is_cpu or torch.compiler.is_compiling():
        return values.masked_fill_(torch.empty_like(values, dtype=torch.bool).bernoulli_(rate), filler)
    # On a CPU, a draw for each value costs as much as the products. So this draws the geometric gaps between
    # the dropped ones, in a number that all but surely reaches the end.
    expected = rate * values.numel()
    uniform = torch.rand(int(expected + 8 * expected**0.5 + 16))
    places = (
        uniform.neg_().log1p_().div_(math.log1p(-rate)).clamp_(max=values.numel()).long().add_(1).cumsum_(0)
    )
    places = places[: int(torch.searchsorted(places, values.numel(), right=True))].sub_(1)
    return values.view(-1).index_fill_(0, places, filler).view(values.shape)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.is_cpu):
            return super().forward(input)
        return input * _drop(input.new_full(input.shape, 1 / (1 - self.p)), self.p, 0)


class _Silence(nn.Dropout):
    """Dropout for the GELU that follows, which then needs no mask in either direction."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training and self.p:
            input = input.contiguous()
            _drop(input.detach(), self.p, _SILENT)
        return input


class _AfterDropout(nn.Linear):
    """Makes up for what was dropped by scaling its weights, which are fewer than its inputs."""

    def __init__(self, inputs: int, outputs: int, dropout: float) -> None:
        super().__init__(inputs, outputs)
        self.kept = 1 - dropout

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(
            input, self.weight / self.kept if self.training and self.kept < 1 else self.weight, self.bias
        )


def two_layers(inputs: int, hidden: int, outputs: int, dropout: float = 0) -> nn.Sequential:
    """Linear, GELU, dropout, linear."""
    first, last = nn.Linear(inputs, hidden), _AfterDropout(hidden, outputs, dropout)
    return nn.Sequential(first, _Silence(dropout), nn.GELU(), last)


def take(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`, with a much faster gradient."""
    return rows.index_select(0, index.flatten()).view(*index.shape, *rows.shape[1:])


def piece_rows(rows: Tensor, floats_a_row: int) -> int:
    """How many rows to compute at once: what stays in a CPU's cache. A GPU would rather save launches."""
    return max(1, _PIECE_FLOATS // floats_a_row if rows.is_cpu else len(rows))


def with_zero_row(rows: Tensor) -> Tensor:
    return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])
