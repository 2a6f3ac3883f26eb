"""The threads that prepare batches ahead of the step."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import torch

from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.store.transfers import NoStream, SideStream

Batch = TypeVar("Batch")
Planned = TypeVar("Planned")
Ready = TypeVar("Ready")


class Planners:
    """Several threads plan side by side. One more agrees on routes with the other workers, in order.

    All of a worker's loaders share that one, so that every worker asks in the same order when they nest.
    """

    def __init__(self, threads: int) -> None:
        """With no threads, a batch is prepared at its turn."""
        self.threads = threads
        self._pool = ThreadPoolExecutor(max(1, threads), "planner", _compute_alone)
        self._router = ThreadPoolExecutor(1, "router", _compute_alone)
        self._channels: dict[int, WorkerGroup] = {}  # by the size of the group

    def map(
        self,
        plan: Callable[[Batch], Planned],
        route: Callable[[Planned, WorkerGroup], Ready],
        batches: Iterable[Batch],
        group: WorkerGroup,
    ) -> Generator[Ready, None, None]:
        """`route` may call collectives, on the group that it is given."""
        if not self.threads:
            yield from (route(plan(batch), group) for batch in batches)
            return
        if group.size not in self._channels:
            self._channels[group.size] = group.side_channel()
        waiting: deque[Future[Any]] = deque()
        with ExitStack() as stack:
            side = SideStream(group.device) if group.device.type == "cuda" else NoStream()
            stack.enter_context(side)
            stack.callback(torch.set_num_threads, torch.get_num_threads())  # for threads that start later
            stack.callback(wait, waiting)  # none is cancelled, since the other workers have asked for it too

            def routed(planned: Future[tuple[Planned, Any]], channel: WorkerGroup) -> tuple[Ready, Any]:
                return side.make(route, planned.result()[0], channel)

            for planned in map(partial(self._pool.submit, side.make, plan), batches):
                waiting.append(self._router.submit(routed, planned, self._channels[group.size]))
                if len(waiting) > self.threads + 1:
                    yield side.take(waiting.popleft().result())
            while waiting:
                yield side.take(waiting.popleft().result())


def _compute_alone() -> None:
    """Or each planner would start a team of torch's threads."""
    if torch.get_num_threads() > 1:
        torch.set_num_threads(1)
