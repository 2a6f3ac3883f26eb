"""What happens between batches: telling the user, and agreeing when to checkpoint or stop."""

import math
import time
from collections.abc import Callable
from typing import Any

from dytag_dist.distributed.control import Control
from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.errors import Preempted

_SECONDS_BETWEEN_MESSAGES = 0.25


class Ticker:
    """Passes on progress, a few times a second."""

    def __init__(self, tell: Callable[[dict[str, Any]], None]) -> None:
        self._tell, self._last_message = tell, -math.inf

    def tick(self, stage: str, done: int, total: int, note: str = "", *, force: bool = False) -> None:
        now = time.monotonic()
        if force or now - self._last_message > _SECONDS_BETWEEN_MESSAGES:
            self._last_message = now
            self._tell({"kind": "progress", "stage": stage, "done": done, "total": total, "note": note})


class Coordinator:
    def __init__(self, control: Control, group: WorkerGroup) -> None:
        self.control, self.group = control, group
        self.checkpoint_at = math.inf  # on this worker's monotonic clock
        self.must_stop = self.checkpoint_is_due = False
        self._answer = group.vote(False, False)
        self._ticker = Ticker(control.emit)

    def advance(self, stage: str, done: int, total: int, note: str = "") -> None:
        """A collective. The vote is read one batch later, so that nobody waits for it."""
        self.must_stop, self.checkpoint_is_due = self._answer()
        due = time.monotonic() > self.checkpoint_at and not self.checkpoint_is_due
        self._answer = self.group.vote(self.control.should_stop(), due)
        if self.group.rank == 0:
            self._ticker.tick(stage, done, total, note, force=done == total)

    def tell(self, message: dict[str, Any]) -> None:
        if self.group.rank == 0:
            self.control.emit(message)

    def stop_if_asked(self) -> None:
        if self.must_stop:
            raise Preempted("stopped on request; the same command continues from the last checkpoint")
