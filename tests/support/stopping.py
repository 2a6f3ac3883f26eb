"""Runs that are asked to stop, as by SIGTERM."""

import pytest

from dytag_dist.errors import Preempted
from dytag_dist.training.control import Control
from tests.support.runs import train


class StopAfter(Control):
    def __init__(self, batches):
        self.batches = batches

    def should_stop(self):
        self.batches -= 1
        return self.batches < 0


def train_until_stopped(config, batches):
    with pytest.raises(Preempted):
        train(config, StopAfter(batches))
