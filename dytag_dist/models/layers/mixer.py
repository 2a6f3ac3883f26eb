"""The MLP-Mixer: networks along the slots of a history and along the channels, in turn."""

import torch
from torch import Tensor, nn

from dytag_dist.models.layers.basic import piece_rows, two_layers
from dytag_dist.models.layers.transformer import FeedForward


class Mixer(nn.Module):
    """It mixes every slot into every other, so empty ones are computed too."""

    def __init__(self, slots: int, dim: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.along_slots = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(slots), two_layers(slots, (slots + 1) // 2, slots, dropout))
            for _ in range(layers)
        )
        self.between = nn.ModuleList(FeedForward(dim, dropout) for _ in range(layers - 1))
        self.last = FeedForward(dim, dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        """[histories, slots, dim] to the mean of the outputs, [histories, dim]."""
        pieces = tokens.split(piece_rows(tokens, 4 * tokens.shape[1] * tokens.shape[2]))
        mixed, hidden = (torch.cat(means) for means in zip(*map(self._means, pieces), strict=True))
        return mixed + self.last.output(hidden)

    def _means(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        for number, mix in enumerate(self.along_slots):
            if number:
                tokens = self.between[number - 1](tokens)
            tokens = tokens + mix(tokens.mT).mT
        return tokens.mean(1), self.last.hidden(tokens).mean(1)
