"""Memory updates whose input is several parts side by side, some of them shared between rows."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dytag_dist.models.layers.basic import take
from dytag_dist.store.features import Rows


class JoinedLinear(nn.Module):
    """A linear map of [dense ‖ features], which maps each distinct feature row once."""

    def __init__(self, dense_width: int, feature_width: int, outputs: int) -> None:
        super().__init__()
        self.dense = nn.Linear(dense_width, outputs)
        self.features = nn.Linear(feature_width, outputs, bias=False) if feature_width else None

    def forward(self, dense: Tensor, features: Rows) -> Tensor:
        mapped = self.dense(dense)
        if self.features is None:
            return mapped
        return mapped.add_(take(self.features(features.values), features.index))


class GatedUpdate(nn.Module):
    """A GRU step, for an input that the caller has already mapped to the three gates.

    Where the input would include the memory itself, its maps into the reset and update gates fold into the
    recurrent ones. Only its map into the candidate stays apart, as `reads_memory` adds.
    """

    def __init__(self, dim: int, *, reads_memory: bool) -> None:
        super().__init__()
        self.recurrent = nn.Linear(dim, 3 * dim)
        self.candidate = nn.Linear(dim, dim, bias=False) if reads_memory else None

    def forward(self, gates: Tensor, memory: Tensor) -> Tensor:
        sizes: Sequence[int] = (2 * memory.shape[1], memory.shape[1])
        (opening, candidate), (recurrent, recalled) = (
            part.split(sizes, dim=1) for part in (gates, self.recurrent(memory))
        )
        reset, keep = F.sigmoid(opening + recurrent).chunk(2, dim=1)
        if self.candidate is not None:
            candidate = candidate + self.candidate(memory)
        return torch.addcmul(candidate, reset, recalled).float().tanh_().lerp(memory, keep.float())


class PlainUpdate(nn.Module):
    """An RNN step on [memory ‖ message ‖ features]; the memory's two maps fold into one."""

    def __init__(self, dim: int, message_width: int, feature_width: int) -> None:
        super().__init__()
        self.input = JoinedLinear(dim + message_width, feature_width, dim)

    def forward(self, memory: Tensor, message: Tensor, features: Rows) -> Tensor:
        return self.input(torch.cat([memory, message], dim=1), features).float().tanh()
