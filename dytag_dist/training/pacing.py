"""What happens between batches: telling the user, and agreeing when to checkpoint or stop."""

import math
import time
from typing import Any

from dytag_dist.errors import Preempted
from dytag_dist.store.world import World
from dytag_dist.training.control import Control

_SECONDS_BETWEEN_MESSAGES = 0.25


class Pacer:
    def __init__(self, control: Control, world: World) -> None:
        self.control, self.world = control, world
        self.checkpoint_at = math.inf  # on this worker's monotonic clock
        self.must_stop = self.checkpoint_is_due = False
        self._answer = world.vote(False, False)
        self._last_message = -math.inf

    def advance(self, stage: str, done: int, total: int, note: str = "") -> None:
        """A collective. The vote is read one batch later, so that nobody waits for it."""
        now = time.monotonic()
        self.must_stop, self.checkpoint_is_due = self._answer()
        due = now > self.checkpoint_at and not self.checkpoint_is_due
        self._answer = self.world.vote(self.control.should_stop(), due)
        if done == total or now - self._last_message > _SECONDS_BETWEEN_MESSAGES:
            self._last_message = now
            self.tell({"kind": "progress", "stage": stage, "done": done, "total": total, "note": note})

    def tell(self, message: dict[str, Any]) -> None:
        if self.world.rank == 0:
            self.control.emit(message)

    def stop_if_asked(self) -> None:
        if self.must_stop:
            raise Preempted("stopped on request; the same command continues from the last checkpoint")
