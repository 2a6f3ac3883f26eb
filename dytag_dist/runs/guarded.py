"""A folder as a long job uses it: written only under its lease, and patient with a store's outages."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from dytag_dist.errors import StorageError
from dytag_dist.runs.lease import Lease
from dytag_dist.storage import Location

logger = logging.getLogger(__name__)
T = TypeVar("T")

_SECONDS_BETWEEN_TRIES = 1.0


@dataclass
class Guard:
    lease: Lease | None
    max_outage: float  # seconds


class GuardedLocation(Location):
    """Everything below it shares its guard."""

    def __init__(self, url: str, guard: Guard) -> None:
        super().__init__(url)
        self.guard = guard

    def __truediv__(self, name: str) -> "GuardedLocation":
        return GuardedLocation(f"{self.url}/{name}", self.guard)

    def exists(self) -> bool:
        return self._patiently(super().exists)

    def names(self) -> list[str]:
        return self._patiently(super().names)

    def read_bytes(self) -> bytes:
        return self._patiently(super().read_bytes)

    def write_bytes(self, content: bytes) -> None:
        self._patiently(partial(self._if_held, partial(super().write_bytes, content)))

    def remove(self) -> None:
        self._patiently(partial(self._if_held, super().remove))

    def _if_held(self, change: Callable[[], None]) -> None:
        if self.guard.lease:
            self.guard.lease.require()
        change()

    def _patiently(self, operation: Callable[[], T]) -> T:
        began, warned = time.monotonic(), False
        while True:
            try:
                return operation()
            except StorageError as error:
                lasting = self.is_local or isinstance(error.__cause__, FileNotFoundError | PermissionError)
                if lasting or time.monotonic() - began >= self.guard.max_outage:
                    raise
                if not warned:
                    logger.warning("%s; trying for up to %g s", error, self.guard.max_outage)
                warned = True
            time.sleep(_SECONDS_BETWEEN_TRIES)
