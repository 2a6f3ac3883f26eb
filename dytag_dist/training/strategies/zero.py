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

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dytag_dist.config import Config
from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.errors import ConfigError
from dytag_dist.graph.queries import Queries
from dytag_dist.models.base import Model, Output
from dytag_dist.training.objective import Objective
from dytag_dist.training.strategies.base import (
    MOMENTS,
    Strategy,
    Tensors,
    host_copy,
    new_optimizer,
    trainable,
)

_ALIGNMENT = 64  # floats; fast kernels want aligned weights, and ZeRO pads shards that are not


class Packing:
    """Where each parameter lies in a vector that divides evenly among the workers."""

    def __init__(self, parameters: Tensors, workers: int) -> None:
        self.shapes = {name: value.shape for name, value in parameters.items()}
        counts = [value.numel() for value in parameters.values()]
        self.sizes = [size for count in counts for size in (count, -count % _ALIGNMENT)]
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


class ZeRO(Strategy):
    def __init__(
        self, model: Model, objective: Objective, precision: str, state: Tensors, config: Config
    ) -> None:
        super().__init__(model, objective, precision)
        group, parameters = self.group, trainable(model)
        self.packing = Packing(parameters, group.size)
        self.unit = Weights(self.packing.pack(parameters))
        home = torch.device("cpu") if config.cluster.offload_optimizer else group.device
        self.moments = {key: value.to(home, copy=True) for key, value in self._own_moments(state).items()}
        self.optimizer = new_optimizer([self.unit.vector], config.train)
        self.optimizer.register_step_pre_hook(self._attach_moments)
        settings = _settings(config, len(self.unit.vector))
        for value in parameters.values():  # only their names and shapes are still needed
            value.data = value.new_zeros(()).expand(value.shape)
        with ExitStack() as stack:
            self.deepspeed = stack.enter_context(_deepspeed(group))
            self.engine, *_ = self.deepspeed.initialize(
                Namespace(), self.unit, self.optimizer, config=settings, dist_init_required=False
            )
            stack.callback(self.engine.destroy)
            self._opened = stack.pop_all()

    def forward(self, queries: Queries, plan: Any) -> Output:
        with torch.autocast(self.group.device.type, enabled=False):
            vector = self.engine()
        return torch.func.functional_call(self.model, self.packing.unpack(vector), (queries, plan))

    def update(self, loss: Tensor, lr: float) -> Tensor:
        self.optimizer.param_groups[0]["lr"] = lr
        self.engine.backward(loss * self.group.size)  # ZeRO averages
        self.engine.step()
        return torch.as_tensor(self.engine.get_global_grad_norm()).to(loss)

    def weights(self) -> Tensors:
        current = self.packing.unpack(self.deepspeed.utils.safe_get_full_fp32_param(self.unit.vector))
        # By identity, since a tied weight has several names.
        by_parameter = {id(value): current[name] for name, value in trainable(self.model).items()}
        state = self.model.state_dict(keep_vars=True)
        return host_copy({name: by_parameter.get(id(value), value) for name, value in state.items()})

    def optimizer_state(self) -> Tensors:
        state = {f"{name}/step": self.moments["step"] for name in self.packing.shapes}
        for moment in MOMENTS[:2]:
            shard = self.moments[moment]
            vector = torch.cat([torch.from_numpy(part) for part in self.group.gather(shard.cpu().numpy())])
            state |= {f"{name}/{moment}": part for name, part in self.packing.unpack(vector).items()}
        return host_copy(state)

    def close(self) -> None:
        self._opened.close()

    def _own_moments(self, state: Tensors) -> Tensors:
        moments = {key: {name: state[f"{name}/{key}"] for name in self.packing.shapes} for key in MOMENTS}
        step, share = max(moments.pop("step").values(), key=float), self.group.share(len(self.unit.vector))
        return {key: self.packing.pack(parts)[share] for key, parts in moments.items()} | {"step": step}

    def _attach_moments(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """While it steps, ZeRO shows the optimizer this rank's slice in place of the vector."""
        (shard,) = optimizer.param_groups[0]["params"]
        assert shard.shape == self.moments["exp_avg"].shape, (
            "ZeRO no longer cuts the vector into equal slices"
        )
        optimizer.state[shard] = self.moments


def _settings(config: Config, size: int) -> dict[str, Any]:
    # The default buckets would take 2 GB each, whatever the model's size.
    zero: dict[str, Any] = {
        "stage": config.cluster.zero_stage,
        "reduce_bucket_size": size,
        "allgather_bucket_size": size,
        "memory_efficient_linear": False,  # or stage 3 replaces torch's `linear` for the rest of the process
    }
    if config.cluster.zero_stage == 3:  # by default it keeps small parameters whole
        zero["stage3_param_persistence_threshold"] = 0
    if config.cluster.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": False}
    return {
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": 1,  # required, but used only for DeepSpeed's own figures
        "gradient_clipping": config.train.clip_norm or 0.0,
        "timers": {"throughput": {"enabled": False}},  # it would wait for the device twice a step
        "zero_force_ds_cpu_optimizer": False,
    }


@contextmanager
def _deepspeed(group: WorkerGroup) -> Iterator[ModuleType]:
    """The library, joined to the workers. It leaves the process ready for another run."""
    # DeepSpeed takes LOCAL_RANK for the number of the GPU, which under Ray it need not be.
    place = {"RANK": group.rank, "WORLD_SIZE": group.size, "LOCAL_RANK": group.device.index or 0}
    with ExitStack() as stack:
        stack.callback(os.environ.update, dict(os.environ))
        stack.callback(os.environ.clear)
        os.environ.update({key: str(value) for key, value in place.items()}, DS_ACCELERATOR=group.device.type)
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
            backend = "nccl" if group.device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        # Its globals would tie this run to the workers of an earlier one, and to torch's default timeout.
        deepspeed.zero.Init.param_id, deepspeed.comm.comm.cdb = 0, None
        deepspeed.utils.groups._WORLD_GROUP = dist.new_group(timeout=group.timeout)
        stack.callback(setattr, deepspeed.utils.groups, "_WORLD_GROUP", None)
        yield deepspeed
