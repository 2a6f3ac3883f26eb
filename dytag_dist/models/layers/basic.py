"""Small pieces: the time encoding, a two-layer network and row lookup."""

import math

import torch
from torch import Tensor, nn

from dytag_dist.graph.timescale import TimeScale
from dytag_dist.models.layers.dropout import Dropout
from dytag_dist.models.layers.products import SumOfRows

_PIECE_FLOATS = 1 << 22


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


class _TwoLayers(nn.Sequential):
    def forward(self, input: Tensor, keys: Tensor | None = None) -> Tensor:
        first, activation, dropout, last = self
        return last(dropout(activation(first(input)), keys))


def two_layers(inputs: int, hidden: int, outputs: int, dropout: float = 0) -> nn.Sequential:
    """Linear, GELU, dropout, linear. It takes the dropout's keys as a second argument."""
    return _TwoLayers(nn.Linear(inputs, hidden), nn.GELU(), Dropout(dropout), nn.Linear(hidden, outputs))


def take(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`, with a much faster gradient. That is summed in fp32: bf16 stalls near 256 addends."""
    if rows.requires_grad and rows.dtype == torch.bfloat16:
        taken = SumOfRows.apply(rows.reshape(len(rows), rows.shape[1:].numel()), index.reshape(-1, 1))
    else:
        taken = rows.index_select(0, index.flatten())
    return taken.view(*index.shape, *rows.shape[1:])


def piece_rows(rows: Tensor, floats_a_row: int) -> int:
    """How many rows to compute at once: what stays in a CPU's cache. A GPU would rather save launches."""
    return max(1, _PIECE_FLOATS // floats_a_row if rows.is_cpu else len(rows))


def with_zero_row(rows: Tensor) -> Tensor:
    return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])
