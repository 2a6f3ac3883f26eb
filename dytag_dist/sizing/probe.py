"""How much memory a step takes, found by running the model on a few of the stream's events.

Histories are the real ones, so short histories and shared neighbours count as they will in the run. Vectors
and state are stand-ins, so nothing large is read or allocated.
"""

import weakref
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from dytag_dist.data.arrays import Features
from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.graph.batches import EventBatch
from dytag_dist.graph.stream import Stream
from dytag_dist.sizing.hardware import autocast
from dytag_dist.store.features import FeatureTable
from dytag_dist.store.memory import NodeMemory, StateHomes
from dytag_dist.store.table import Route, ShardedTable
from dytag_dist.training.loader import BatchLoader
from dytag_dist.training.workspace import Workspace

_NEGLIGIBLE_BYTES = 16 << 20
_MOST_BYTES = 128 << 20  # that a probe aims to take; larger batches are extrapolated
_ALONE = WorkerGroup(torch.device("cpu"))


class TensorMeter(TorchDispatchMode):
    """Counts the bytes of the tensors that are made inside it."""

    def __init__(self) -> None:
        super().__init__()
        self.made = self.alive = self.peak = 0
        self._storages: dict[int, weakref.ref[Any]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not any(returned.alias_info for returned in func._schema.returns):
            for value in result if isinstance(result, tuple | list) else (result,):
                if isinstance(value, Tensor) and value.layout == torch.strided:
                    self._count(value.untyped_storage())
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()

        def freed(_: object) -> None:
            self.alive -= size
            del self._storages[key]

        if key not in self._storages:
            self._storages[key] = weakref.ref(storage, freed)
            self.made, self.alive = self.made + size, self.alive + size
            self.peak = max(self.peak, self.alive)


@dataclass(frozen=True)
class StepMemory:
    """Bytes, measured at a few numbers of events, of which the first is 0."""

    events: tuple[int, ...] = (0, 1)
    peaks: tuple[int, ...] = (0, 0)
    input_share: float = 0.0  # of the peak: what a batch holds once it is prepared

    def at(self, events: int) -> int:
        slope = max(0, self.peaks[-1] - self.peaks[-2]) / (self.events[-1] - self.events[-2])
        return int(np.interp(events, self.events, self.peaks) + slope * max(0, events - self.events[-1]))


class Probe:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = stand_in = copy(workspace)
        stand_in.group, stand_in.device_streams = _ALONE, {}
        stand_in.model = stand_in.new_model()
        stand_in.node_table = _BlankFeatures(*workspace.graph.node_features.vectors.shape)
        stand_in.event_table = _BlankFeatures(*workspace.graph.event_features.vectors.shape)
        for weight in stand_in.model.parameters():  # so that gradients are not taken for activations
            weight.grad = torch.zeros_like(weight)

    def step_memory(
        self, events: Tensor, candidates: Callable[[Tensor], Tensor], *, training: bool
    ) -> StepMemory:
        """For batches of up to `len(events)`, from the last of them."""
        counts, peaks, count = [0], [0], min(4, len(events))
        while True:
            inputs, peak = self._measure(events[-count:], candidates, training)
            counts, peaks = [*counts, count], [*peaks, peak]
            found = StepMemory(tuple(counts), tuple(peaks), inputs / peak)
            larger = min(len(events), 8 * count)
            while larger >= 4 * count and found.at(larger) > _MOST_BYTES:
                larger //= 2
            too_large = len(counts) > 2 and found.at(larger) > _MOST_BYTES
            if count == len(events) or too_large or found.at(len(events)) < _NEGLIGIBLE_BYTES:
                return found
            count = larger

    def _measure(
        self, events: Tensor, candidates: Callable[[Tensor], Tensor], training: bool
    ) -> tuple[int, int]:
        workspace, first = self.workspace, int(events[0])
        model, memory = workspace.model.train(training), self._memory(first)
        chosen = candidates(events)  # outside the meter, since the first call may build what it draws from
        loader = BatchLoader(workspace, workspace.stream, _ALONE, lambda _: chosen, 0)
        precision = workspace.config.train.precision if training else "fp32"
        with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(training), TensorMeter() as meter:
            inputs = loader.prepare(EventBatch(events, first))
            prepared = meter.alive
            with autocast(precision, _ALONE.device):
                inputs.view.complete(memory)
                output = model(inputs.queries, inputs.plan)
            if output.logits.requires_grad:
                output.logits.sum().backward()
        return prepared, meter.peak

    def _memory(self, event: int) -> NodeMemory | None:
        """As if every event before this one had been written."""
        layout, stream, features = (
            self.workspace.model.state,
            self.workspace.stream,
            self.workspace.event_table,
        )
        if layout is None:
            return None
        no_events, homes = replace(stream, src=stream.src[:0]), StateHomes("host", "host", Path())
        memory = NodeMemory(layout, 0, no_events, features, _ALONE, homes)
        memory.stream, memory.window, memory.clock = stream, event, _Clock(stream, event)
        for table, rows in ((memory.rows, self.workspace.graph.nodes), (memory.records, len(stream.src))):
            table.shard = torch.zeros(1, table.shard.shape[1]).expand(rows, -1)
        return memory


class _BlankFeatures(FeatureTable):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__(Features(np.zeros(1, np.int64), np.zeros((1, width), np.float16)), _ALONE)
        self._distinct = max(1, rows - 1)

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        return ((1 + ids % self._distinct) * (ids >= 0)).unique(return_inverse=True)

    def fetch(self, rows: Tensor) -> Tensor:
        return super().fetch(torch.zeros_like(rows))


class _Clock(ShardedTable):
    def __init__(self, stream: Stream, event: int) -> None:
        super().__init__(torch.empty(0, 1), _ALONE)
        self._index, self._event = stream.index, event

    def read(self, route: Route, device: torch.device) -> Tensor:
        return self._index.latest(route.ids, torch.full_like(route.ids, self._event), 1) + 1
