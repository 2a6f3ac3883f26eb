"""A time encoding that stays within what training has seen."""

from torch import Tensor

from dytag_dist.graph.timescale import TimeScale
from dytag_dist.models.layers.basic import TimeEncoder


class AgeEncoder(TimeEncoder):
    """No gap in training is longer than its period. Past that the cosines turn back, and old looks recent."""

    def __init__(self, width: int, scale: TimeScale) -> None:
        super().__init__(width, scale)
        self.oldest = scale.span

    def forward(self, gaps: Tensor) -> Tensor:
        return super().forward(gaps.clamp(max=self.oldest))
