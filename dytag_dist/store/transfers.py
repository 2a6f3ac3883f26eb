"""Moving tensors to a device, and preparing them there, without making the host wait for the step."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import is_dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy to a GPU is only queued. One to the host waits for the stream, and so is safe to read."""
    if tensor.is_cpu and device.type == "cuda":
        # The pinned copy is private, and torch reuses its memory only once the transfer has ended.
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_device(value: Any, device: torch.device) -> Any:
    """Frozen dataclasses are copied. Others are changed in place, since the view has yet to fill them in."""
    if isinstance(value, Tensor):
        return moved(value, device)
    if isinstance(value, tuple | list):
        items = [to_device(item, device) for item in value]
        return getattr(type(value), "_make", type(value))(items)  # a named tuple has `_make`
    if isinstance(value, dict):
        return {key: to_device(item, device) for key, item in value.items()}
    if not is_dataclass(value):
        return value
    result = copy(value) if vars(type(value))["__dataclass_params__"].frozen else value
    vars(result).update(to_device(vars(value), device))
    return result


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Those that `to_device` would move."""
    if isinstance(value, Tensor):
        yield value
    elif is_dataclass(value):
        yield from tensors_in(vars(value))
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


class SideStream:
    """A second CUDA stream, for the thread that prepares batches. Waiting for it never waits for a step.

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
        """In the preparing thread: a value, and the event at which its tensors will be ready."""
        torch.cuda.set_device(self._device)  # a new thread begins on GPU 0, which may be another worker's
        with torch.cuda.stream(self._side):
            return prepare(*arguments), self._side.record_event()

    def take(self, made: tuple[T, Any]) -> T:
        value, ready = made
        self._main.wait_event(ready)
        for tensor in tensors_in(value):
            if tensor.is_cuda:  # or its memory could go to the next batch while the step still reads it
                tensor.record_stream(self._main)
        return value


@cache
def _side_stream(device: torch.device) -> Any:
    """One for good, since torch keeps freed memory by stream. Its short kernels go before the step's."""
    return torch.cuda.Stream(device, priority=-1)
