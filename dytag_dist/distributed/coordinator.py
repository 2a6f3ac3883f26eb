"""What happens between batches: telling the user, and agreeing when to checkpoint or stop."""

import math
import time

from dytag_dist.distributed.control import Control
from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.errors import Preempted

_SECONDS_BETWEEN_MESSAGES = 0.25


class ProgressReporter:
    """Passes on progress, a few times a second."""

    def __init__(self, control: Control) -> None:
        self._control, self._last_message = control, -math.inf

    def report(self, stage: str, done: int, total: int, note: str = "", *, force: bool = False) -> None:
        now = time.monotonic()
        if force or now - self._last_message > _SECONDS_BETWEEN_MESSAGES:
            self._last_message = now
            self._control.emit(
                {"kind": "progress", "stage": stage, "done": done, "total": total, "note": note}
            )


class Coordinator:
    def __init__(self, control: Control, group: WorkerGroup) -> None:
        self.control, self.group = control, group
        self.checkpoint_at = math.inf  # on this worker's monotonic clock
        self.must_stop = self.checkpoint_is_due = False
        self._answer = group.vote(False, False)
        self._reporter = ProgressReporter(control)

    def advance(self, stage: str, done: int, total: int, note: str = "") -> None:
        """A collective. The vote is read one batch later, so that nobody waits for it."""
        self.must_stop, self.checkpoint_is_due = self._answer()
        due = time.monotonic() > self.checkpoint_at and not self.checkpoint_is_due
        self._answer = self.group.vote(self.control.should_stop(), due)
        if self.group.rank == 0:
            self._reporter.report(stage, done, total, note, force=done == total)

    def stop_if_asked(self) -> None:
        if self.must_stop:
            raise Preempted("stopped on request; the same command continues from the last checkpoint")
