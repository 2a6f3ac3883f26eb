"""Sequences without repeats, packed side by side into rows of one length."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dytag_dist.graph.compiled import compiled


@dataclass(frozen=True)
class PackedSequences:
    """Each field is [rows, slots, ...]. Rows are nearly full however short the sequences, in a single shape.

    Attention has no notion of position here, so equal tokens of one sequence get equal outputs, and one can
    stand for all: it is attended to, and pooled, in proportion to its share.
    """

    tokens: Tensor  # its two parts
    shares: Tensor  # of its sequence; 0 in an empty slot
    sequences: Tensor  # which one it belongs to
    starts: Tensor  # the slot at which that one begins

    @classmethod
    def of(cls, first: Tensor, second: Tensor, mask: Tensor) -> Self:
        """From [sequences, slots] parts. Real slots come first, and those with one `second` are adjacent."""
        arrays = (part.contiguous().numpy() for part in (first, second, mask))
        return cls(*map(torch.from_numpy, _pack(*arrays)))


@compiled
def _pack(first: np.ndarray, second: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, ...]:
    count, slots = mask.shape
    repeats, lengths = _repeats(first, second, mask)
    rows, starts = _first_fit(lengths, slots)
    shape = (max(1, rows.max() + 1), slots)  # an empty row keeps every weight in the gradient's graph
    tokens, shares = np.zeros((*shape, 2), np.int64), np.zeros(shape, np.float32)
    sequences, token_starts = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    for sequence in range(count):
        row, place, total = rows[sequence], starts[sequence], repeats[sequence].sum()
        for slot in range(slots):
            if repeats[sequence, slot]:
                tokens[row, place, 0], tokens[row, place, 1] = first[sequence, slot], second[sequence, slot]
                shares[row, place] = repeats[sequence, slot] / total
                sequences[row, place], token_starts[row, place] = sequence, starts[sequence]
                place += 1
    return tokens, shares, sequences, token_starts


@compiled
def _repeats(first: np.ndarray, second: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """At each token's first slot, how often it occurs; and each sequence's distinct tokens."""
    repeats, lengths = np.zeros(mask.shape, np.int32), np.zeros(len(mask), np.int64)
    for sequence in range(len(mask)):
        alike = 0  # the first slot with the same second part
        for slot in range(mask.shape[1]):
            if not mask[sequence, slot]:
                break
            if second[sequence, slot] != second[sequence, alike]:
                alike = slot
            same = alike
            while first[sequence, same] != first[sequence, slot]:
                same += 1
            repeats[sequence, same] += 1
            lengths[sequence] += same == slot
    return repeats, lengths


@compiled
def _first_fit(lengths: np.ndarray, slots: int) -> tuple[np.ndarray, np.ndarray]:
    """Each sequence's row and first slot. A row takes the longest that still fits, until none does."""
    rows, starts = np.full(len(lengths), -1), np.zeros(len(lengths), np.int64)
    waiting, following = np.full(slots + 1, -1), np.empty(len(lengths), np.int64)  # a list for each length
    for sequence, length in enumerate(lengths):
        following[sequence], waiting[length] = waiting[length], sequence
    row = 0
    while waiting[1:].max() >= 0:
        used = 0
        for length in range(slots, 0, -1):
            while waiting[length] >= 0 and used + length <= slots:
                sequence = waiting[length]
                rows[sequence], starts[sequence], waiting[length] = row, used, following[sequence]
                used += length
        row += 1
    return rows, starts
