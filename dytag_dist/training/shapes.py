"""The few shapes to which an epoch's steps are padded, so that a device can reuse what it builds for each.

A shape lists the length of every tensor of a step. Lengths that are always equal get equal padding, so a
model need not say which of its tensors belong together.
"""

from collections.abc import Sequence
from itertools import combinations, count, pairwise

import numpy as np
import torch

from dytag_dist.graph.batches import EventBatch
from dytag_dist.graph.epochs import EpochSchedule
from dytag_dist.graph.hashing import keyed_integers

_SAMPLES, _SHAPES, _CUTS = 64, 6, 16
_HEADROOM, _GROWTH, _MULTIPLE = 1.02, 1.3, 8


class StepShapes:
    def __init__(self, samples: Sequence[Sequence[int]]) -> None:
        """From the lengths of some steps. They alone decide, so a resumed run pads as before."""
        lengths = np.array(samples)
        self._varies = np.ptp(lengths, axis=0) > 0
        scale = lengths.mean(0).clip(1)
        lengths = lengths[(lengths / scale).max(1).argsort(kind="stable")]
        holding = self._rounded(
            np.maximum.accumulate(lengths), _HEADROOM
        )  # each holds all steps up to its own
        cost = (holding / scale).sum(1)
        places = np.unique(np.linspace(0, len(lengths) - 1, _CUTS).astype(int)).tolist()
        choices = ([*cuts, places[-1]] for cuts in combinations(places[:-1], min(_SHAPES, len(places)) - 1))
        best = min(
            choices, key=lambda ends: sum((end - start) * cost[end] for start, end in pairwise([-1, *ends]))
        )
        self._shapes = holding[best]

    def holding(self, lengths: Sequence[int]) -> list[int]:
        """The smallest shape with room for these. Past the sample's largest, shapes grow ever faster."""
        fits = (self._shapes >= lengths).all(1)
        if fits.any():
            return self._shapes[fits.argmax()].tolist()
        largest = np.maximum(self._shapes[-1], np.where(lengths > self._shapes[-1], _MULTIPLE, 0))
        grown = (self._rounded(largest, _GROWTH**power**2, lengths > self._shapes[-1]) for power in count(1))
        return next(shape for shape in grown if (shape >= lengths).all()).tolist()

    def _rounded(self, lengths: np.ndarray, factor: float, outgrown: np.ndarray | bool = False) -> np.ndarray:
        roomier = np.ceil(lengths * factor / _MULTIPLE).astype(np.int64) * _MULTIPLE
        return np.where(self._varies | outgrown, roomier, lengths)


def sample_batches(epochs: EpochSchedule) -> list[EventBatch]:
    """Spread over the first epoch, and with the late large ones, which are likely to need the most room."""
    sizes = np.diff(epochs.schedule.bounds)
    spread = keyed_integers(torch.arange(len(sizes))).argsort()[:_SAMPLES].numpy()
    largest = [start + sizes[start:].argmax() for start in (0, len(sizes) // 2, len(sizes) * 7 // 8)]
    return [epochs.batch(0, number) for number in np.union1d(spread, largest).tolist()]
