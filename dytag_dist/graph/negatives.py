"""False destinations for true events."""

import torch
from torch import Tensor

from dytag_dist.errors import DataError


def uniform_negatives(pool: Tensor, draws: Tensor, avoid: Tensor | None = None) -> Tensor:
    """A member of the sorted `pool` for each random integer, never the one to `avoid`, which it holds."""
    if avoid is None:
        return pool[draws % len(pool)]
    if len(pool) < 2:
        raise DataError("every event has the same destination, so there is no false one to tell it from")
    slots = draws % (len(pool) - 1)
    return pool[slots + (slots >= torch.searchsorted(pool, avoid))]
