"""Random numbers as a function of their keys, so that no draw depends on the batch or the worker."""

from typing import Any

import torch
from torch import Tensor


def _signed(value: Any) -> Any:
    """A Python integer, wrapped around as a tensor's int64 is."""
    return (value + (1 << 63)) % (1 << 64) - (1 << 63) if isinstance(value, int) else value


_GOLDEN, _FIRST, _SECOND = map(_signed, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def _scramble(state: Any, shift: int) -> Any:
    state = _signed(state)
    return state ^ ((state >> shift) & ((1 << (64 - shift)) - 1))  # the mask removes the shifted sign


def keyed_integers(*keys: int | Tensor) -> Tensor:
    """Uniform non-negative int64s, in the broadcast shape of the keys: SplitMix64, chained over them."""
    state: Any = 0  # plain integers cost no tensor operation
    for key in keys:
        state = _signed(state + _GOLDEN) + (key.long() if isinstance(key, Tensor) else int(key))
        state = _scramble(_scramble(_scramble(state, 30) * _FIRST, 27) * _SECOND, 31)
    return torch.as_tensor(state & torch.iinfo(torch.int64).max)
