"""Searching and de-duplicating ids, which is most of what planning does."""

import numpy as np
import torch
from torch import Tensor

from dytag_dist.graph.compiled import compiled

_SEARCHES_AT_ONCE = 32
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


def flat(values: Tensor) -> np.ndarray:
    """Always in one layout, so that a loop is compiled once."""
    return np.ascontiguousarray(values.numpy()).reshape(-1)


def places_in(keys: Tensor, wanted: Tensor) -> Tensor:
    """As `torch.searchsorted`, and several times as fast once the keys outgrow the processor's cache."""
    return torch.from_numpy(lower_bounds(keys.numpy(), flat(wanted)).reshape(wanted.shape))


def unique(values: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct int64 or float32 values, in the order that they first occur, and an index into them."""
    listed = flat(values)
    firsts, index = _first_occurrences(listed.view(f"i{listed.itemsize}").astype(np.int64, copy=False))
    return torch.from_numpy(listed[firsts]), torch.from_numpy(index.reshape(values.shape))


@compiled
def lower_bounds(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    # Several searches descend in step and without branches, so that their waits for memory overlap.
    found = np.zeros(len(wanted), np.int64)
    for first in range(0, len(wanted) if len(keys) else 0, _SEARCHES_AT_ONCE):
        targets, lows = wanted[first : first + _SEARCHES_AT_ONCE], found[first : first + _SEARCHES_AT_ONCE]
        size = len(keys)
        while size > 1:
            half = size // 2
            for search in range(len(lows)):
                lows[search] += half * (keys[lows[search] + half - 1] < targets[search])
            size -= half
        for search in range(len(lows)):
            lows[search] += keys[lows[search]] < targets[search]
    return found


@compiled
def _first_occurrences(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    bits = 1
    while 1 << bits < 2 * len(values):
        bits += 1
    table = np.full(1 << bits, -1, np.int32)  # open addressing
    firsts, index, seen, count = np.empty_like(values), np.empty_like(values), np.empty_like(values), 0
    for place, value in enumerate(values):
        slot = np.int64(np.uint64(value) * _SPREAD >> np.uint64(64 - bits))
        while table[slot] >= 0 and seen[table[slot]] != value:
            slot = (slot + 1) & (len(table) - 1)
        if table[slot] < 0:
            table[slot], firsts[count], seen[count] = count, place, value
            count += 1
        index[place] = table[slot]
    return firsts[:count], index
