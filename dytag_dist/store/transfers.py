"""Moving tensors to a device, and preparing them there, without making the host wait for the step."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from copy import copy
from dataclasses import is_dataclass
from functools import cache
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
_ALIGNMENT = 256  # bytes, as CUDA gives its own allocations


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy to a GPU is only queued. One to the host waits for the stream, and so is safe to read."""
    if tensor.is_cpu and device.type == "cuda":
        # Torch reuses pinned memory only once the transfer has ended.
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def gathered(table: Tensor, rows: Tensor, device: torch.device) -> Tensor:
    """Some rows on the device. On their way to a GPU, they are copied straight into pinned memory."""
    if table.is_cpu and device.type == "cuda":
        pinned = torch.empty((len(rows), *table.shape[1:]), dtype=table.dtype, pin_memory=True)
        return torch.index_select(table, 0, rows, out=pinned).to(device, non_blocking=True)
    return table.index_select(0, rows).to(device)


def to_device(value: T, device: torch.device) -> T:
    """All its tensors that are on the host, in one transfer. They then share one storage."""
    if device.type == "cpu":
        return value
    tensors = {id(tensor): tensor for tensor in tensors_in(value) if tensor.is_cpu}
    if not tensors:
        return value
    ends = list(
        accumulate((-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in tensors.values()), initial=0)
    )

    def views(buffer: Tensor) -> dict[int, Tensor]:
        return {
            key: buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for (key, tensor), start in zip(tensors.items(), ends, strict=False)
        }

    pinned = torch.empty(ends[-1], dtype=torch.uint8, pin_memory=True)
    for key, view in views(pinned).items():
        view.copy_(tensors[key])
    arrived = views(pinned.to(device, non_blocking=True))
    return map_tensors(lambda tensor: arrived.get(id(tensor), tensor), value)


def map_tensors(change: Callable[[Tensor], Tensor], value: Any, *, in_place: bool = True) -> Any:
    """Over any nesting of dataclasses, tuples, lists and dicts.

    By default, dataclasses that are not frozen are changed in place, since the view has yet to fill them in.
    """
    changed: dict[int, Any] = {}  # a part that occurs twice stays one

    def visit(part: Any) -> Any:
        if isinstance(part, Tensor):
            return change(part)
        if isinstance(part, tuple | list):
            return getattr(type(part), "_make", type(part))(map(visit, part))  # a named tuple has `_make`
        if isinstance(part, dict):
            return {key: visit(item) for key, item in part.items()}
        if is_dataclass(part) and id(part) not in changed:
            is_kept = in_place and not vars(type(part))["__dataclass_params__"].frozen
            changed[id(part)] = part if is_kept else copy(part)
            vars(changed[id(part)]).update(visit(vars(part)))
        return changed.get(id(part), part)

    return visit(value)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Those that `map_tensors` would change."""
    if isinstance(value, Tensor):
        yield value
    elif is_dataclass(value):
        yield from tensors_in(vars(value))
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def one_per_storage(value: Any) -> list[Tensor]:
    """Of its tensors on a GPU."""
    tensors = (tensor for tensor in tensors_in(value) if tensor.is_cuda and tensor.numel())
    return list({tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}.values())


class SideStream:
    """A second CUDA stream, for the threads that prepare batches. Waiting for it never waits for a step.

    Enter it in the thread that computes. The two streams may share only tables that no longer change.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._side, self._main = device, _side_stream(device), torch.cuda.current_stream(device)

    def __enter__(self) -> "SideStream":
        self._side.wait_stream(self._main)  # which may still be filling the tables
        return self

    def __exit__(self, *_: object) -> None:
        self._main.wait_stream(self._side)  # which may still be reading them, for a batch that nobody took

    def make(self, prepare: Callable[..., T], *arguments: Any) -> tuple[T, Any]:
        """In a preparing thread: a value, and the event at which its tensors will be ready."""
        torch.cuda.set_device(self._device)  # a new thread begins on GPU 0, which may be another worker's
        with torch.cuda.stream(self._side):
            return prepare(*arguments), self._side.record_event()

    def take(self, made: tuple[T, Any]) -> T:
        value, ready = made
        self._main.wait_event(ready)
        for tensor in one_per_storage(value):
            tensor.record_stream(self._main)  # or it could go to the next batch while the step still reads it
        return value


class NoStream(nullcontext["NoStream"]):
    """What stands for a `SideStream` on a CPU."""

    def __init__(self) -> None:
        super().__init__(self)

    def make(self, prepare: Callable[..., T], *arguments: Any) -> tuple[T, Any]:
        return prepare(*arguments), None

    def take(self, made: tuple[T, Any]) -> T:
        return made[0]


@cache
def _side_stream(device: torch.device) -> Any:
    """One for good, since torch keeps freed memory by stream. Its short kernels go before the step's."""
    return torch.cuda.Stream(device, priority=-1)
