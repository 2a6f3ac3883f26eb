"""Small pieces: the time encoding, dropout, a two-layer network and row lookup."""

import math

import torch
from torch import Tensor, nn

from dytag_dist.graph.timescale import TimeScale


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


class Dropout(nn.Dropout):
    """On a CPU, torch's masks cost as much as the products; this cuts four draws from each random word."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.is_cpu):
            return super().forward(input)
        words = torch.empty((input.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        draws = words.view(torch.int16)[: input.numel()].view(input.shape)
        kept = torch.ge(draws, round(self.p * 2**16) - 2**15, out=torch.empty_like(input))
        return input * kept.mul_(1 / (1 - self.p))


def two_layers(inputs: int, hidden: int, outputs: int, dropout: float = 0) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), Dropout(dropout), nn.Linear(hidden, outputs))


def take(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`, with a much faster gradient."""
    return rows.index_select(0, index.flatten()).view(*index.shape, *rows.shape[1:])


def with_zero_row(rows: Tensor) -> Tensor:
    return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])
