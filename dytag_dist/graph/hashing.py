"""Random numbers as a function of their keys, so that no draw depends on the batch or the worker."""

import torch
from torch import Tensor


def _signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value


_GOLDEN, _FIRST, _SECOND = map(_signed, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def _scramble(state: Tensor, shift: int) -> Tensor:
    # Torch shifts keep the sign, which the mask removes.
    return state ^ ((state >> shift) & ((1 << (64 - shift)) - 1))


def keyed_integers(*keys: int | Tensor) -> Tensor:
    """Uniform non-negative int64s, in the broadcast shape of the keys: SplitMix64, chained over them."""
    state = torch.zeros((), dtype=torch.int64, device="cpu")  # so that plain integers cost no GPU launch
    for key in keys:
        state = state + key + _GOLDEN
        state = _scramble(_scramble(_scramble(state, 30) * _FIRST, 27) * _SECOND, 31)
    return state & torch.iinfo(torch.int64).max
