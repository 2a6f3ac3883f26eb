"""Which events each step of an epoch trains on."""

import math
from collections.abc import Iterator
from itertools import count, pairwise

import numpy as np
import torch

from dytag_dist.config.training import TrainConfig
from dytag_dist.errors import ConfigError
from dytag_dist.graph.batches import EventBatch, Schedule, as_tensor
from dytag_dist.graph.hashing import keyed_integers

_GOLDEN_SECTION = (5**0.5 - 1) / 2


class EpochSchedule:
    """The training period in as many stretches as there are groups of workers: normally one.

    In the throughput mode each group moves on by one stretch every epoch, and takes its memory along.
    """

    def __init__(self, schedule: Schedule, train: TrainConfig, subgroup: int) -> None:
        self.schedule, self.subgroup = schedule, subgroup
        self.shuffled, self._seed = bool(train.shuffle), train.seed
        openings = self.schedule.openings
        if len(openings) < train.groups:
            raise ConfigError(f"train.groups={train.groups}, but training has only {len(openings)} windows")
        even = np.arange(train.groups) * len(self.schedule) / train.groups
        firsts = np.minimum(openings.searchsorted(even), len(openings) - 1)
        self.stretches = [range(*ends) for ends in pairwise([*openings[firsts], len(self.schedule)])]
        self.steps = max(map(len, self.stretches))
        self.events = np.zeros(self.steps, np.int64)  # at each step, over all groups
        for stretch in self.stretches:
            self.events[: len(stretch)] += np.diff(self.schedule.bounds[stretch.start : stretch.stop + 1])

    def starts_over(self, epoch: int) -> bool:
        """Whether this group returns to the start of the stream, and so forgets."""
        return (self.subgroup + epoch) % len(self.stretches) == 0

    def first_event(self, epoch: int) -> int:
        """From which this group has gone through the stream, since it last started over."""
        has_returned = self.subgroup + epoch >= len(self.stretches)
        start = self.schedule.bounds[self.stretches[0 if has_returned else self.subgroup].start]
        return int(self.schedule.events[int(start)])

    def batches(self, epoch: int, first_step: int) -> Iterator[EventBatch]:
        stretch = self.stretches[(self.subgroup + epoch) % len(self.stretches)]
        for step in range(first_step, self.steps):
            if step < len(stretch):
                yield self.batch(epoch, stretch[step])
            else:  # a shorter stretch idles in its last window
                yield EventBatch(torch.empty(0, dtype=torch.int64), self.schedule[stretch.stop - 1].window)

    def batch(self, epoch: int, number: int) -> EventBatch:
        if not self.shuffled:
            return self.schedule[number]
        # Strides of the golden section visit each event once and spread any batch evenly, and need no table.
        events = as_tensor(self.schedule.events)
        total = len(events)
        stride = next(step for step in count(int(total * _GOLDEN_SECTION)) if math.gcd(step, total) == 1)
        start = int(keyed_integers(self._seed, epoch, total)) % total
        places = start + stride * torch.arange(*self.schedule.bounds[number : number + 2].tolist())
        chosen = events[places % total].sort().values
        return EventBatch(chosen, int(chosen[0]))
