"""ZeRO stages 1 to 3.

DeepSpeed needs every rank to call the same modules and produce gradients in the same order. Models do
neither: their graphs follow their batch. So DeepSpeed manages a single vector of all the weights, and the
model runs outside it, on slices of that vector.
"""

import logging
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dytag_dist.config.cluster import ClusterConfig
from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.errors import ConfigError
from dytag_dist.graph.queries import Queries
from dytag_dist.models.base import Model, Output
from dytag_dist.training.strategies import MOMENTS, Strategy, Tensors, adam_step, host_copy, trainable

_ALIGNMENT = 64  # floats; fast kernels want aligned weights, and ZeRO pads shards that are not


class Packing:
    """Where each parameter lies in a vector that divides evenly among the workers."""

    def __init__(self, parameters: Tensors, workers: int) -> None:
        self.shapes = {name: value.shape for name, value in parameters.items()}
        self.sizes = [size for value in parameters.values() for size in _with_padding(value.numel())]
        self.sizes[-1] += -sum(self.sizes) % (_ALIGNMENT * workers)

    def pack(self, tensors: Tensors) -> Tensor:
        vector = next(iter(tensors.values())).new_zeros(sum(self.sizes))
        for name, part in self.unpack(vector).items():
            part.copy_(tensors[name].detach())
        return vector

    def unpack(self, vector: Tensor) -> Tensors:
        parts = zip(self.shapes.items(), vector.split(self.sizes)[::2], strict=True)
        return {name: part.view(shape) for (name, shape), part in parts}


class Weights(nn.Module):
    """All that DeepSpeed sees of a model."""

    def __init__(self, vector: Tensor) -> None:
        super().__init__()
        self.vector = nn.Parameter(vector)

    def forward(self) -> Tensor:
        return self.vector.clone()  # stage 3 frees the gathered vector on return


class ShardAdam(torch.optim.Optimizer):
    """ZeRO swaps the vector for this rank's slice of it. `moments` are those of that slice."""

    def __init__(self, vector: Tensor, moments: list[Tensor]) -> None:
        super().__init__([vector], {"lr": 0.0})
        self.moments, self.lr = moments, 0.0

    def step(self, closure: Any = None) -> Any:
        (shard,) = self.param_groups[0]["params"]
        assert shard.shape == self.moments[0].shape, "ZeRO no longer cuts the vector into equal slices"
        adam_step([shard], [[moment] for moment in self.moments], self.lr)


class ZeRO(Strategy):
    def __init__(
        self, model: Model, world: WorkerGroup, optimizer_state: Tensors, config: ClusterConfig
    ) -> None:
        self.model, self.world = model, world
        parameters = trainable(model)
        self.packing = Packing(parameters, world.size)
        self.unit = Weights(self.packing.pack(parameters))
        home = torch.device("cpu") if config.offload_optimizer else world.device
        moments = [moment.to(home, copy=True) for moment in self._own_moments(optimizer_state)]
        self.adam, settings = ShardAdam(self.unit.vector, moments), _settings(config, len(self.unit.vector))
        for value in parameters.values():  # only their names and shapes are still needed
            value.data = value.new_zeros(()).expand(value.shape)
        with ExitStack() as stack:
            self.deepspeed = stack.enter_context(_deepspeed(world))
            self.engine, *_ = self.deepspeed.initialize(
                Namespace(), self.unit, self.adam, config=settings, dist_init_required=False
            )
            stack.callback(self.engine.destroy)
            self._opened = stack.pop_all()

    def forward(self, queries: Queries, plan: Any) -> Output:
        with torch.autocast(self.world.device.type, enabled=False):
            vector = self.engine()
        return torch.func.functional_call(self.model, self.packing.unpack(vector), (queries, plan))

    def step(self, loss: Tensor, lr: float) -> Tensor:
        self.adam.lr = lr
        self.engine.backward(loss * self.world.size)  # ZeRO averages
        self.engine.step()
        return torch.as_tensor(self.engine.get_global_grad_norm()).to(loss)

    def weights(self) -> Tensors:
        current = self.packing.unpack(self.deepspeed.utils.safe_get_full_fp32_param(self.unit.vector))
        # By identity, since a tied weight has several names.
        by_parameter = {id(value): current[name] for name, value in trainable(self.model).items()}
        state = self.model.state_dict(keep_vars=True)
        return host_copy({name: by_parameter.get(id(value), value) for name, value in state.items()})

    def optimizer_state(self) -> Tensors:
        *shards, steps = self.adam.moments
        state = {f"{name}/step": steps for name in self.packing.shapes}
        for moment, shard in zip(MOMENTS, shards, strict=False):
            vector = torch.cat([torch.from_numpy(part) for part in self.world.gather(shard.cpu().numpy())])
            state |= {f"{name}/{moment}": part for name, part in self.packing.unpack(vector).items()}
        return host_copy(state)

    def close(self) -> None:
        self._opened.close()

    def _own_moments(self, state: Tensors) -> list[Tensor]:
        size = len(self.unit.vector)
        if not state:
            return [*torch.zeros(2, size // self.world.size), torch.zeros(())]
        *moments, steps = ({name: state[f"{name}/{key}"] for name in self.packing.shapes} for key in MOMENTS)
        shards = [self.packing.pack(moment)[self.world.share(size)] for moment in moments]
        return [*shards, torch.stack(list(steps.values())).max()]


def _with_padding(size: int) -> tuple[int, int]:
    return size, -size % _ALIGNMENT


def _settings(config: ClusterConfig, size: int) -> dict[str, Any]:
    # The default buckets would take 2 GB each, whatever the model's size.
    zero: dict[str, Any] = {
        "stage": config.zero_stage,
        "reduce_bucket_size": size,
        "allgather_bucket_size": size,
    }
    if config.zero_stage == 3:  # by default it keeps small parameters whole
        zero["stage3_param_persistence_threshold"] = 0
    if config.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": False}
    return {
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": 1,  # required, but used only for DeepSpeed's own figures
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


@contextmanager
def _deepspeed(world: WorkerGroup) -> Iterator[ModuleType]:
    """The library, joined to the workers. It leaves the process ready for another run."""
    # DeepSpeed takes LOCAL_RANK for the number of the GPU, which under Ray it need not be.
    place = {"RANK": world.rank, "WORLD_SIZE": world.size, "LOCAL_RANK": world.device.index or 0}
    environment = {"DS_ACCELERATOR": world.device.type} | {key: str(value) for key, value in place.items()}
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, environment))
        try:
            import deepspeed
        except ImportError as error:
            raise ConfigError(
                f"cluster.strategy=deepspeed needs DeepSpeed on every node ({error}); "
                "run `pip install 'dytag-dist[deepspeed]'`, or set cluster.strategy=ddp"
            ) from None
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")
        deepspeed.utils.logger.setLevel(logging.ERROR)
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would compile for a minute
        if not dist.is_initialized():
            os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
            backend = "nccl" if world.device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        # Its globals would tie this run to the workers of an earlier one.
        stack.enter_context(patch.object(deepspeed.zero.Init, "param_id", 0))
        stack.enter_context(patch.object(deepspeed.comm.comm, "cdb", None))
        stack.enter_context(patch.object(deepspeed.utils.groups, "_WORLD_GROUP", None))
        yield deepspeed
