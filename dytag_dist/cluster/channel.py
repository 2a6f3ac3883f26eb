"""The mailbox between a driver and its workers. It imports little, so its actor starts quickly."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Outcome:
    """How the job ended on one worker. `pickled` is its value or its exception."""

    rank: int
    kind: Literal["returned", "refused", "crashed", "preempted", "lost"]
    pickled: bytes


@dataclass(frozen=True)
class Started:
    node_id: str
    placement_group: Any


@dataclass(frozen=True)
class Progress:
    message: dict[str, Any]


@dataclass(frozen=True)
class Logged:
    logger: str
    level: int
    text: str


@dataclass(frozen=True)
class Printed:
    text: str


Letter = Outcome | Started | Progress | Logged | Printed


class Channel:
    def __init__(self) -> None:
        self._letters: list[Letter] = []
        self._has_letters = asyncio.Event()
        self._stopped = asyncio.Event()

    async def post(self, letter: Letter) -> None:
        self._letters.append(letter)
        self._has_letters.set()

    async def collect(self, timeout: float) -> list[Letter]:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_letters.wait(), timeout)
        self._has_letters.clear()
        letters, self._letters = self._letters, []
        return letters

    async def stop(self) -> None:
        self._stopped.set()

    async def stopped(self) -> None:
        await self._stopped.wait()
