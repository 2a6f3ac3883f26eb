"""The workers that share a job, and the collectives between them. With one worker each is a no-op."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
_ENVELOPE_WORDS = 8192  # over all ranks: so few that sending them costs less than a second exchange


@dataclass
class Traffic:
    """Bytes that this worker has sent to others through table exchanges."""

    sent: int = 0


@dataclass(frozen=True)
class WorkerGroup:
    device: torch.device
    rank: int = 0
    size: int = 1
    device_group: dist.ProcessGroup | None = None  # NCCL on GPUs
    host_group: dist.ProcessGroup | None = None  # always gloo, so that small talk never waits on a GPU
    traffic: Traffic = field(default_factory=Traffic)
    timeout: timedelta | None = None  # of each collective; torch gives a new group its own default otherwise

    def __post_init__(self) -> None:
        if self.size > 1:
            _keep_gloo_from_preempting()

    @classmethod
    def join(cls, device: str = "auto", timeout: float | None = None) -> Self:
        """This process and, if torch.distributed is initialised, its peers."""
        on_gpu = device == "cuda" or (device == "auto" and torch.cuda.is_available())
        home = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        if not dist.is_initialized():
            return cls(home)
        device_group = dist.group.WORLD  # gloo on GPUs too, where workers share one
        limit = timedelta(seconds=timeout) if timeout else None
        host_group = (
            dist.new_group(backend="gloo", timeout=limit) if "nccl" in dist.get_backend() else device_group
        )
        return cls(home, dist.get_rank(), dist.get_world_size(), device_group, host_group, timeout=limit)

    def split(self, groups: int) -> Self:
        """This worker's group, of `groups` equal runs of ranks."""
        if groups == 1:
            return self
        size = self.size // groups
        device_group, host_group = (
            dist.new_subgroups(size, timeout=self.timeout, backend=name)[0] for name in (None, "gloo")
        )
        return replace(
            self, rank=self.rank % size, size=size, device_group=device_group, host_group=host_group
        )

    def side_channel(self) -> Self:
        """The same workers on a connection of its own, for another thread. All the job's workers call it."""
        if self.size == 1:
            return self
        return replace(
            self, host_group=dist.new_subgroups(self.size, timeout=self.timeout, backend="gloo")[0]
        )

    def share(self, count: int, rank: int | None = None) -> slice:
        """A worker's part of `count` items; by default this one's."""
        rank = self.rank if rank is None else rank
        return slice(count * rank // self.size, count * (rank + 1) // self.size)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            tensor = tensor.clone()
            self.sum_in_place(tensor)
        return tensor

    def sum_in_place(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(tensor, group=self._group(tensor))

    def once(self, tensor: Tensor) -> Tensor:
        """This worker's part of a value that all of them hold, so that `sum` gives it back exactly."""
        return torch.zeros_like(tensor) if self.rank else tensor

    def vote(self, *flags: bool) -> Callable[[], list[bool]]:
        """Starts asking whether any worker raises each flag; the result waits for the answer."""
        if self.size == 1:
            return lambda: list(flags)
        votes = np.array(flags, np.int32)
        work = dist.all_reduce(torch.from_numpy(votes), group=self.host_group, async_op=True)

        def answer() -> list[bool]:
            work.wait()
            return (votes > 0).tolist()

        return answer

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Sends `sent[r]` consecutive rows to each rank r, and returns what the ranks sent here."""
        arrived = rows.new_empty((sum(received), *rows.shape[1:]))
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=self._group(rows))
        self.traffic.sent += rows.nbytes * (len(rows) - sent[self.rank]) // max(1, len(rows))
        return arrived

    def announce(self, ids: np.ndarray, sent: list[int]) -> tuple[np.ndarray, list[int]]:
        """As `exchange`, for int64 ids whose numbers the others lack. Also returns those.

        Ids that fit in an envelope of fixed size travel with their number.
        """
        ones, room = [1] * self.size, _ENVELOPE_WORDS // self.size
        envelopes = np.zeros((self.size, 2 + room), np.int64)
        envelopes[:, 0], envelopes[:, 1] = sent, max(sent)
        if max(sent) <= room:
            envelopes[:, 2:][np.arange(room) < envelopes[:, :1]] = ids
        arrived = self.exchange(torch.from_numpy(envelopes), ones, ones).numpy()
        received = arrived[:, 0].tolist()
        if arrived[:, 1].max() > room:  # which every rank finds alike
            return self.exchange(torch.from_numpy(ids), sent, received).numpy(), received
        return arrived[:, 2:][np.arange(room) < arrived[:, :1]], received

    def _group(self, tensor: Tensor) -> dist.ProcessGroup | None:
        return self.device_group if tensor.is_cuda else self.host_group


def _keep_gloo_from_preempting() -> None:
    """Gloo's socket thread spins on a lock. If it may displace the holder, a busy core loses a time slice."""
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # the thread has ended, or a sandbox forbids it
            if name.read_text().strip() == "gloo_tcp_loop":
                os.sched_setscheduler(int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))
