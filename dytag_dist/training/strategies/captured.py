"""Data-parallel steps that a GPU replays from CUDA graphs: forward, backward and the update.

The collectives run between those three, outside any capture. So a worker that replays and one that has fallen
back to eager steps still call the same ones.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from dytag_dist.config import Config
from dytag_dist.models.base import Model
from dytag_dist.store.transfers import map_tensors, one_per_storage, tensors_in
from dytag_dist.store.writes import Writes
from dytag_dist.training.loader import StepTensors, WorkerBatch
from dytag_dist.training.objective import LossShare, Objective
from dytag_dist.training.strategies.base import Adam, Strategy, Tensors, host_copy

logger = logging.getLogger(__name__)

T = TypeVar("T")
_CHECKED_STEPS = 2  # of each shape; the second shows what the capture took from the first for a constant
_TOLERANCE = {"fp32": 1e-3, "bf16": 5e-2}  # of a result's norm, since CUDA adds in no fixed order


@dataclass(frozen=True)
class _Forward:
    share: LossShare
    statistics: Tensor | None  # which the workers then add up in place
    writes: Writes | None


class _Graph(Generic[T]):
    """A call that is captured once. Each replay overwrites the tensors of its result."""

    def __init__(self, call: Callable[[], T], pool: Any) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # The planning threads go on with their own CUDA calls meanwhile.
        stream = torch.cuda.current_stream()
        with torch.cuda.graph(self._graph, pool, stream, capture_error_mode="thread_local"):
            self.result = call()

    def __call__(self) -> T:
        self._graph.replay()
        return self.result


class _CapturedShape:
    def __init__(self, strategy: "Captured", inputs: StepTensors) -> None:
        self._buffers = [_whole(tensor).clone() for tensor in one_per_storage(inputs)]
        sources = (tensor.untyped_storage().data_ptr() for tensor in one_per_storage(inputs))
        buffers = dict(zip(sources, self._buffers, strict=True))

        def in_buffer(tensor: Tensor) -> Tensor:
            if not tensor.numel():
                return tensor.clone()
            buffer = buffers[tensor.untyped_storage().data_ptr()].flatten().view(tensor.dtype)
            return buffer.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

        own = map_tensors(in_buffer, inputs, in_place=False)
        self.forward = _Graph(lambda: strategy.run_forward(own), strategy.pool)
        self.backward = _Graph(lambda: strategy.run_backward(self.forward.result), strategy.pool)
        # Left alive, the autograd graph would tie the parameters' gradients to this capture.
        self.forward.result = map_tensors(Tensor.detach, self.forward.result)
        self.checks = 0

    def load(self, inputs: StepTensors) -> None:
        for buffer, tensor in zip(self._buffers, one_per_storage(inputs), strict=True):
            buffer.copy_(_whole(tensor))


class Captured(Strategy):
    """For inputs of a few fixed shapes."""

    def __init__(
        self, model: Model, objective: Objective, precision: str, state: Tensors, config: Config
    ) -> None:
        super().__init__(model, objective, precision)
        self._rate, self._batch_events = (torch.ones((), device=self.group.device) for _ in range(2))
        self._last_rate = 1.0
        self.adam = Adam(model, state, config.train, lr=self._rate, capturable=True)
        self._parameters = list(self.adam.parameters.values())
        sizes = [value.numel() for value in self._parameters]
        self._gradients = torch.zeros(sum(sizes), device=self.group.device)
        for value, gradient in zip(self._parameters, self._gradients.split(sizes), strict=True):
            value.grad = gradient.view_as(value)
        # One pool serves all shapes, since a step's results are read before the next step begins.
        self.pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.group.device)
        self.shapes: dict[tuple[Any, ...], _CapturedShape] | None = {}  # None once it has fallen back
        self._update: Callable[[], Tensor] = self.adam.step
        self._names: list[str] = []  # of the loss's terms

    def step(self, inputs: WorkerBatch, batch_events: int, lr: float) -> tuple[Tensors, Writes | None]:
        if lr != self._last_rate:
            self._rate.fill_(lr)
            self._last_rate = lr
        self._batch_events.fill_(batch_events)
        tensors = (inputs.queries, inputs.plan, inputs.loss_inputs)
        captured = self._loaded(tensors)
        forward = captured.forward() if captured else self.run_forward(tensors)
        if forward.statistics is not None:
            self.group.sum_in_place(forward.statistics)
        terms = captured.backward() if captured else self.run_backward(forward)
        self.group.sum_in_place(self._gradients)
        values, norm = terms.clone().unbind(), self._update()
        return dict(zip(self._names, values, strict=True)) | {
            "grad_norm": norm * (self.group.rank == 0)
        }, forward.writes

    def run_forward(self, inputs: StepTensors) -> _Forward:
        share, writes = self.loss_share(*inputs, batch_events=self._batch_events)
        return _Forward(share, share.to_sum(), writes)

    def run_backward(self, forward: _Forward) -> Tensor:
        """Leaves this worker's gradients in place, and returns the loss's terms."""
        loss, terms = self.objective.loss(forward.share, forward.statistics)
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        torch.cat([gradient.flatten() for gradient in gradients], out=self._gradients)
        self._names = list(terms)
        return torch.stack(list(terms.values()))

    def optimizer_state(self) -> Tensors:
        return host_copy(self.adam.moments)

    def close(self) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())  # to which the graphs' memory returns

    def _loaded(self, inputs: StepTensors) -> _CapturedShape | None:
        """The graphs of the inputs' shape, ready to replay them."""
        if self.shapes is None:
            return None
        layout = tuple((each.shape, each.stride(), each.storage_offset()) for each in tensors_in(inputs))
        key = (layout, *(each.untyped_storage().nbytes() for each in one_per_storage(inputs)))
        if key in self.shapes and self.shapes[key].checks == _CHECKED_STEPS:
            self.shapes[key].load(inputs)
            return self.shapes[key]
        try:
            return self._checked(self.shapes, key, inputs)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            logger.warning("training goes on without CUDA graphs, as with train.cuda_graphs=false: %s", cause)
            self.close()
            self.shapes, self._update = None, self.adam.step
            generator = torch.cuda.default_generators[self.group.device.index]
            generator.graphsafe_set_state(generator.clone_state())  # a broken capture leaves it capturing
            return None

    def _checked(self, shapes: dict[Any, _CapturedShape], key: Any, inputs: StepTensors) -> _CapturedShape:
        """Compares a replay with the eager step, on this worker alone and with no lasting effect."""
        for tensor in one_per_storage(inputs):
            tensor.record_stream(self._stream)
        with self._trial():
            expected = self._results(lambda: self.run_forward(inputs), self.run_backward, self.adam.step)
        if key not in shapes:
            with self._trial():
                if not shapes:
                    self._update = _Graph(self.adam.step, pool=None)
                shapes[key] = _CapturedShape(self, inputs)
        captured = shapes[key]
        captured.load(inputs)
        with self._trial():
            found = self._results(captured.forward, lambda _: captured.backward(), self._update)
            for name, value in expected.items():
                # A loss that is not finite is no fault of the capture's, and the log will name it.
                if (found[name] - value).norm().nan_to_num(torch.inf) > _TOLERANCE[
                    self.precision
                ] * value.norm():
                    raise RuntimeError(f"a captured step's {name} differed from the eager step's")
        captured.checks += 1
        return captured

    def _results(
        self,
        forward: Callable[[], _Forward],
        backward: Callable[[_Forward], Tensor],
        update: Callable[[], Tensor],
    ) -> Tensors:
        result = forward()
        results = {"losses": backward(result).clone(), "gradients": self._gradients.clone()}
        if result.writes:
            results["writes"] = torch.cat(
                [each.detach().float().flatten() for each in tensors_in(result.writes)]
            )
        # Adam would magnify the rounding of tiny gradients, so the update is tried on equal ones.
        self._gradients.fill_(1)
        before = torch.nn.utils.parameters_to_vector(self._parameters).detach()
        update()
        return results | {"update": torch.nn.utils.parameters_to_vector(self._parameters).detach() - before}

    @contextmanager
    def _trial(self) -> Iterator[None]:
        """On the stream of the captures, which that also warms up. Undoes every change to the model."""
        state = [*self.model.state_dict().values(), *self.adam.moments.values()]
        saved, main = [value.clone() for value in state], torch.cuda.current_stream()
        self._stream.wait_stream(main)
        try:
            with torch.random.fork_rng([self.group.device]), torch.cuda.stream(self._stream):
                yield
        finally:
            main.wait_stream(self._stream)
            for value, old in zip(state, saved, strict=True):
                value.copy_(old)


def _whole(tensor: Tensor) -> Tensor:
    """All of its storage."""
    size = tensor.untyped_storage().nbytes()
    return (
        tensor
        if tensor.nbytes == size and tensor.is_contiguous()
        else tensor.as_strided((size // tensor.itemsize,), (1,), 0)
    )
