"""The subsets of a period's events on which results are reported."""

import torch
from torch import Tensor

from dytag_dist.config.evaluation import ACTIVE_EVENTS, SLICE_MEANINGS
from dytag_dist.graph.splits import LATER, TRAINING, Splits
from dytag_dist.graph.stream import Stream

SLICES = tuple(SLICE_MEANINGS)


def event_slices(events: Tensor, stream: Stream, splits: Splits) -> dict[str, Tensor]:
    """A mask over `events` for each slice."""
    newest, cuts = _newest_end(events, stream, splits), torch.searchsorted(stream.time, stream.time[events])
    masks = [newest >= TRAINING, newest > TRAINING, newest == TRAINING, newest == LATER]
    for nodes in (stream.src[events], stream.dst[events]):
        first, end = stream.index.span(nodes, cuts)
        earlier = end - first
        masks += [earlier == 0, (earlier > 0) & (earlier < ACTIVE_EVENTS), earlier >= ACTIVE_EVENTS]
    return dict(zip(SLICES, masks, strict=True))


def is_inductive(events: Tensor, stream: Stream, splits: Splits) -> Tensor:
    return _newest_end(events, stream, splits) > TRAINING


def _newest_end(events: Tensor, stream: Stream, splits: Splits) -> Tensor:
    return torch.maximum(splits.first_seen[stream.src[events]], splits.first_seen[stream.dst[events]])
