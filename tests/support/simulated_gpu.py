"""A stand-in for a CUDA device, so that the product's own CUDA branches run without one.

Its tensors are CPU tensors with marked storage, which say that they are on "cuda:0". It refuses what CUDA
refuses, follows CUDA's autocast lists, notes each time the host would wait, and finds races between streams.
Of CUDA's kernels it knows only that their atomic additions round at every addend.
"""

import gc
import threading
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from tests.support import simulated_graphs as graphs
from tests.support import simulated_streams as streams

CUDA = torch.device("cuda", 0)
MEMORY = 16 << 30
_PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
_NO_DATA = {"__len__", "size", "dim", "numel", "untyped_storage", "__set__", "_parse_to", "__hash__"}
_NO_DATA |= {"_has_compatible_shallow_copy_type", "view_as", "expand_as", "stride", "storage_offset"}
_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "bmm", "mv", "addmm", "baddbmm", "einsum"}
_IN_BF16 = _PRODUCTS | {"scaled_dot_product_attention"}
_IN_FP32 = {
    "exp",
    "expm1",
    "log",
    "log1p",
    "pow",
    "__pow__",
    "square",
    "rsqrt",
    "reciprocal",
    "sum",
    "cumsum",
}
_IN_FP32 |= {"softmax", "log_softmax", "softplus", "layer_norm", "rms_norm", "cosine_similarity", "logsumexp"}
_IN_WIDEST = {"addcmul", "addcdiv", "index_put", "scatter_add", "dot"}
_ARITHMETIC = {"add", "sub", "mul", "div", "where", "eq", "ne", "lt", "le", "gt", "ge"}
_ATOMIC = ("aten::index_add", "aten::scatter_add")
_SUMMING = (*_ATOMIC, "aten::scatter_reduce", "aten::index_reduce", "aten::embedding_dense_backward")
_SUMMING += ("aten::_embedding_bag_backward", "aten::_embedding_bag_dense_backward")
_PUTTING = ("aten::index_put", "aten::_index_put", "aten::put")
_WAITING = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class SimulatedGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = []  # where the host waited for the main stream
        self.bf16_sums = set()  # the scatters that added in bf16
        self._kernels = _Kernels(self._wait, self.bf16_sums)

    @contextmanager
    def without_waits(self):
        before = len(self.waits)
        yield
        assert not self.waits[before:], f"the host waits for the device at {set(self.waits[before:])}"

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        if name == "__get__":
            return _attribute(func, args[0])
        if name in _NO_DATA:
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda"):
            return self._copy(name, args[0], args[1:], kwargs)
        if name == "pin_memory":
            assert not _memory(args[0]) and torch._debug_has_internal_overlap(args[0]) != 1
            return _pinned(args[0].clone())
        if kwargs.pop("pin_memory", False):
            return _pinned(func(*args, **kwargs))
        tensors, target = _tensors([args, list(kwargs.values())]), kwargs.get("device")
        if target is not None:  # a factory
            if torch.device(target).type != "cuda":
                return func(*args, **kwargs)
            return self._make(name, func(*args, **kwargs | {"device": "cpu"}), tensors)
        if not any(map(_memory, tensors)):
            return func(*args, **kwargs)
        return self._run(func, args, kwargs, tensors)

    def _make(self, name, made, tensors):
        if name in ("tensor", "as_tensor", "new_tensor") and not any(map(_memory, tensors)):
            self._wait()
            made = made.clone()
        return _on_device(made)

    def _copy(self, name, tensor, args, kwargs):
        copy = kwargs.pop("copy", False)
        if name != "to":
            args = (name,)
        elif args and isinstance(args[0], torch.Tensor):
            args = (CUDA if _memory(args[0]) else "cpu", args[0].dtype)
        target, dtype, queued, _ = torch._C._nn._parse_to(*args, **kwargs)
        source = _memory(tensor)
        if source:
            source.use()
        ends_on_device = bool(source) if target is None else target.type == "cuda"
        crosses = ends_on_device != bool(source)
        if crosses and not (queued and hasattr(tensor.untyped_storage(), "pinned")):
            assert not (queued and source), "a queued copy to the host can be read before it has arrived"
            self._wait()
        result = tensor.to(dtype or tensor.dtype, copy=copy or crosses)
        return _on_device(result) if ends_on_device else result

    def _run(self, func, args, kwargs, tensors):
        name = func.__name__
        self._check(name, args, tensors)
        mutates = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        for tensor in tensors:
            if (memory := _memory(tensor)) and tensor.numel():
                memory.use(writing=mutates and tensor is args[0])
        if torch.is_autocast_enabled("cuda"):
            args, kwargs = _autocast(name, args, kwargs, tensors)
        _push_mode(self._kernels)  # not `with`, which sets flags that all threads share
        try:
            result = func(*args, **kwargs)
        finally:
            _pop_mode()
        for tensor in () if mutates else _tensors([result]):
            _on_device(tensor)
        return result

    def _check(self, name, args, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in _PRODUCTS and not tensors[0].is_floating_point():
            raise RuntimeError(f"CUDA has no {name} for {tensors[0].dtype}")
        indexes = name in ("__getitem__", "__setitem__")
        index = (args[1] if isinstance(args[1], tuple) else (args[1],)) if indexes else ()
        # A scalar may stay on the host where it is the operand of arithmetic.
        scalars_pass = name.startswith("__") or name in _ARITHMETIC
        on_host = {id(each) for each in tensors if not _memory(each) and (each.dim() or not scalars_pass)}
        copies = name == "copy_" or (name == "__setitem__" and not _tensors(index))
        host_indexes = set(map(id, _tensors(index))) if indexes and _memory(args[0]) else set()
        if on_host - host_indexes and not copies:
            raise RuntimeError(f"{name} expected all tensors to be on the same device")
        if on_host or any(isinstance(part, list) for part in index) or name in ("tolist", "new_tensor"):
            self._wait()

    def _wait(self):
        if graphs.is_capturing():
            raise RuntimeError(f"operation not permitted when stream is capturing, at {streams.caller()}")
        if streams.current() is streams.MAIN:
            self.waits.append(streams.caller())


class _Kernels(TorchDispatchMode):
    """Sees what an operation on the device comes down to, backward passes included."""

    def __init__(self, wait, bf16_sums):
        super().__init__()
        self.wait, self.bf16_sums = wait, bf16_sums

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.name().startswith(("aten::index.", "aten::index_put", "aten::_index_put")):
            waits = any(part is not None and part.dtype == torch.bool for part in args[1])
        else:
            waits = _WAITING.intersection(func.tags) and not (kwargs or {}).get("output_size")
        if waits:
            self.wait()
        name = func.name()
        sums = name.startswith(_SUMMING) or (name.startswith(_PUTTING) and args[3:4] == (True,))
        if sums and args[0].dtype == torch.bfloat16:
            self.bf16_sums.add(name)
            if name.startswith(_ATOMIC):
                return _add_one_by_one(func, *args)
        return func(*args, **(kwargs or {}))


def _add_one_by_one(func, target, dim, index, addends):
    """`index_add` or `scatter_add`, with a rounding after each addend."""
    places = torch.arange(target.numel()).view(target.shape)
    places = places.index_select(dim, index) if "index_add" in func.name() else places.gather(dim, index)
    places, order = places.flatten().sort(stable=True)
    turns, by_turn = (torch.arange(len(places)) - torch.searchsorted(places, places)).sort(stable=True)
    addends, total = addends.flatten()[order], target.flatten().clone()
    for turn in by_turn.split(turns.bincount().tolist()):
        total[places[turn]] += addends[turn]
    return target.copy_(total.view_as(target)) if func._schema.is_mutable else total.view_as(target)


def _pinned(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def _memory(tensor):
    return getattr(tensor.untyped_storage(), "allocation", None)


def _record_stream(tensor, stream):
    _memory(tensor).recorded.add(stream)
    tensor.detach()  # it is a dispatched operation, and tests count those


def _on_device(tensor):
    if not _memory(tensor):
        tensor.untyped_storage().allocation = streams.Allocation()
    return tensor


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += _tensors(value)
    return found


def _attribute(getter, tensor):
    name, value = getter.__self__.__name__, getter(tensor)
    if name in _PROPERTIES:
        return _PROPERTIES[name] if _memory(tensor) else value
    return _on_device(value) if isinstance(value, torch.Tensor) and _memory(tensor) else value


def _autocast(name, args, kwargs, tensors):
    if name in _IN_BF16:
        dtype = torch.bfloat16
    elif name in _IN_FP32 or (name in _IN_WIDEST and any(each.dtype == torch.float32 for each in tensors)):
        dtype = torch.float32
    else:
        assert name in _IN_WIDEST or not _cuda_casts(name), f"add {name} to one of the autocast lists"
        return args, kwargs

    def cast(value):
        is_cast = isinstance(value, torch.Tensor) and value.dtype in (torch.float32, torch.bfloat16)
        return value.to(dtype) if is_cast else value

    return [cast(value) for value in args], {key: cast(value) for key, value in kwargs.items()}


@cache
def _cuda_casts(name):
    cast = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    return any(operation.removeprefix("aten::").partition(".")[0] == name for operation in cast)


class _Generator:
    """The CPU's stands for the device's."""

    manual_seed, clone_state = torch.default_generator.manual_seed, torch.default_generator.get_state
    graphsafe_set_state = torch.default_generator.set_state


_group_tensors = torch.optim.Optimizer._group_tensors_by_device_and_dtype


def _grouped_by_claimed_device(*given):
    groups = _group_tensors(*given)
    return {(lists[0][0][0].device, dtype): lists for (_, dtype), lists in groups.items()}


_DRIVER = {
    "is_available": True,
    "is_bf16_supported": True,
    "graph_pool_handle": None,
    "current_device": 0,
    "set_device": None,
    "synchronize": None,
    "get_device_properties": SimpleNamespace(total_memory=MEMORY),
    "mem_get_info": (MEMORY, MEMORY),
    "memory_reserved": 0,
    "max_memory_allocated": 0,
    "reset_peak_memory_stats": None,
    "get_per_process_memory_fraction": 1.0,
    "set_per_process_memory_fraction": None,
}


@contextmanager
def simulated_gpu():
    """For this thread, and those that start meanwhile. Raises at the end if two streams raced."""
    from dytag_dist.sizing.hardware import _gpu_share
    from dytag_dist.store.transfers import _side_stream

    gpu, run = SimulatedGpu(), threading.Thread.run

    def run_with_gpu(thread):
        with gpu:
            run(thread)

    others = {
        "Stream": streams.Stream,
        "stream": lambda stream: stream,
        "current_stream": lambda device=None: streams.current(),
        "default_generators": (_Generator(),),
        "get_rng_state": lambda device: torch.get_rng_state(),
        "set_rng_state": lambda state, device: torch.set_rng_state(state),
        "CUDAGraph": graphs.CUDAGraph,
        "graph": graphs.graph,
        "is_current_stream_capturing": graphs.is_capturing,
    }
    with ExitStack() as stack:
        for name, value in _DRIVER.items():  # with the real signatures
            stack.enter_context(patch.object(torch.cuda, name, autospec=True, return_value=value))
        stack.enter_context(patch.multiple(torch.cuda, **others))
        stack.enter_context(patch.object(threading.Thread, "run", run_with_gpu))
        stack.enter_context(patch.object(torch.Tensor, "record_stream", _record_stream))
        grouping = staticmethod(_grouped_by_claimed_device)
        stack.enter_context(
            patch.object(torch.optim.Optimizer, "_group_tensors_by_device_and_dtype", grouping)
        )
        stack.enter_context(
            patch.object(
                torch.nn.utils.clip_grad, "_group_tensors_by_device_and_dtype", _grouped_by_claimed_device
            )
        )
        for remembered in (_side_stream, _gpu_share):
            remembered.cache_clear()
            stack.callback(remembered.cache_clear)
        streams.faults.clear()
        with gpu:
            yield gpu
        gc.collect(1)
    assert not streams.faults, set(streams.faults)
