"""The line between a running job and whoever started it."""

from typing import Any


class Control:
    """This one hears nothing and never interrupts."""

    def emit(self, message: dict[str, Any]) -> None:
        """`kind` is "progress" (stage, done, total, note) on rank 0, or "validation" on every rank."""

    def should_stop(self) -> bool:
        """Asked at every step. If true on any worker, the job checkpoints and raises `Preempted`."""
        return False
