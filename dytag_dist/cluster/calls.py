"""Calls into Ray that may block for good, or fail with pages of text."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(call: Callable[[], T]) -> Future[T]:
    """On a thread that, unlike an executor's, never keeps the program from ending."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def last_line(text: object) -> str:
    """Ray's messages are tracebacks, which end in their cause."""
    return str(text).strip(".\n ").rpartition("\n")[2][:300]
