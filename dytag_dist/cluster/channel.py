"""The actor between a driver and its workers. It imports little, so that it starts quickly."""

from collections import Counter

POLL_S = 0.2
POLLS_TO_PROVE_LIFE = 5  # one could have been on its way when the worker died


class Channel:
    """Carries pickled messages to the driver, and a request to stop to the workers."""

    def __init__(self) -> None:
        self._messages: list[bytes] = []
        self._stopping = False
        self._polls: Counter[int] = Counter()

    def post(self, message: bytes) -> None:
        self._messages.append(message)

    def collect(self) -> list[bytes]:
        messages, self._messages = self._messages, []
        return messages

    def set_stopping(self, stopping: bool) -> None:
        self._stopping = stopping

    def poll(self, rank: int) -> bool:
        """Whether to stop."""
        self._polls[rank] += 1
        return self._stopping

    def call_roll(self) -> None:
        self._polls.clear()

    def present(self) -> int:
        return sum(polls >= POLLS_TO_PROVE_LIFE for polls in self._polls.values())
