"""Progress bars on the terminal, and SIGTERM as a request to checkpoint and stop."""

import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from dytag_dist.distributed.control import Control

logger = logging.getLogger(__name__)


class Console(Control):
    def __init__(self) -> None:
        self.terminated = False
        self._bar: tqdm[Any] | None = None

    def should_stop(self) -> bool:
        return self.terminated

    def emit(self, message: dict[str, Any]) -> None:
        if message["kind"] == "validation":
            self.close_bar()
            logger.info(
                "epoch %.3g, step %d: validation %s %.4f%s",
                message["epoch"],
                message["step"],
                message["metric"],
                message["value"],
                " (best)" if message["best"] else "",
            )
        elif message["kind"] == "progress":
            self._show(**{key: message[key] for key in ("stage", "done", "total", "note")})

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def _show(self, stage: str, done: int, total: int, note: str) -> None:
        if self._bar is None or self._bar.desc != stage:
            self.close_bar()
            # In a log file every refresh is a line, so there they are rare.
            interval = 0.1 if sys.stderr.isatty() else 30
            self._bar = tqdm(
                desc=stage,
                total=total,
                initial=done,
                unit="batch",
                leave=False,
                mininterval=interval,
                delay=interval,
            )
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(done - self._bar.n)


@contextmanager
def console() -> Iterator[Console]:
    control = Console()
    in_main_thread = threading.current_thread() is threading.main_thread()
    if in_main_thread:
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(control, "terminated", True))
    try:
        yield control
    finally:
        control.close_bar()
        if in_main_thread:
            signal.signal(signal.SIGTERM, previous)
