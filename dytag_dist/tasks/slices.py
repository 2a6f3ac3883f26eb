"""The subsets of a period's events on which results are reported."""

import torch
from torch import Tensor

from dytag_dist.graph.splits import LATER, TRAINING, Splits
from dytag_dist.graph.stream import Stream

SLICES = ("transductive", "inductive", "seen", "unseen")


def event_slices(events: Tensor, stream: Stream, splits: Splits) -> dict[str, Tensor]:
    """A mask over `events` for each slice."""
    newest = torch.maximum(splits.first_seen[stream.src[events]], splits.first_seen[stream.dst[events]])
    masks = (newest >= TRAINING, newest > TRAINING, newest == TRAINING, newest == LATER)
    return dict(zip(SLICES, masks, strict=True))
