"""The unit in which models see time, so that seconds and nanoseconds train alike."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

_SAMPLED_EVENTS = 1_000_000


@dataclass(frozen=True)
class TimeScale:
    unit: float  # the usual step between timestamps, in the dataset's own unit
    span: float  # the training period, in such steps
    end: int | float = 0  # the first moment after that period, in the dataset's unit

    @classmethod
    def of(cls, times: np.ndarray) -> Self:
        steps = np.diff(times[-_SAMPLED_EVENTS:])
        period = float(times[-1]) - float(times[0])
        unit = float(np.median(steps[steps > 0])) if steps.any() else period or 1.0
        end = np.nextafter(times[-1], np.inf) if times.dtype.kind == "f" else times[-1] + 1
        return cls(unit, max(period / unit, 2.0), end.item())

    def gaps(self, later: Tensor, earlier: Tensor) -> Tensor:
        # Only the difference may lose precision: float32 moves a Unix time in steps of 128 s.
        return ((later - earlier).double() / self.unit).float()
