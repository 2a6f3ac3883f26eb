"""Simulated CUDA graphs. A replay repeats the captured kernels on the same memory, with the same scalars."""

import threading
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves, tree_map_only

_thread = threading.local()


def is_capturing():
    return getattr(_thread, "is_capturing", False)


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class CUDAGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self._made, self._overwritten = [], {}, {}

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.is_view or torch.Tag.inplace_view in func.tags or func.namespace != "aten":
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            for argument, value in zip(func._schema.arguments, args, strict=False):
                self._save(value if argument.is_write else ())
            self._save(kwargs.get("out"))
            result = func(*args, **kwargs)
            if not func._schema.is_mutable:
                self._made |= {id(each.untyped_storage()): each.detach() for each in _tensors(result)}
            self.kernels.append(
                (func, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result)))
            )
        return result

    def _save(self, tensors):
        for storage in (tensor.untyped_storage() for tensor in _tensors(tensors)):
            if id(storage) not in self._made:
                self._overwritten.setdefault(id(storage), (storage, storage.clone()))

    def end(self):
        """A real capture computes nothing."""
        with torch._C.DisableTorchFunction():
            for storage, before in self._overwritten.values():
                storage.copy_(before)
            for tensor in self._made.values():
                if tensor.is_floating_point():
                    tensor.untyped_storage().fill_(255)

    def replay(self):
        with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
            for func, args, kwargs, result in self.kernels:
                for tensor in _tensors((args, kwargs, result)):
                    if allocation := getattr(tensor.untyped_storage(), "allocation", None):
                        allocation.use()
                again = func(*args, **kwargs)
                if not func._schema.is_mutable:
                    for target, value in zip(_tensors(result), _tensors(again), strict=True):
                        target.copy_(value)


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    assert capture_error_mode != "global", "another thread's CUDA call would break this capture"
    _push_mode(cuda_graph)
    _thread.is_capturing = True
    try:
        yield
    finally:
        _thread.is_capturing = False
        _pop_mode()
        cuda_graph.end()
