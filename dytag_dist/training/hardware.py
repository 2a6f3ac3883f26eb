"""What this machine offers: precision, memory and its allocator."""

import ctypes
import os
import platform
from contextlib import AbstractContextManager
from typing import Any

import psutil
import torch

from dytag_dist.config.training import MemoryConfig
from dytag_dist.store.placement import Room
from dytag_dist.store.world import World

_TABLE_SHARE = 0.5  # the rest is for weights, activations, checkpoints in flight and mapped features


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """Products in bf16, if asked for or if the hardware has it. Weights, state and losses stay fp32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=uses_bf16(precision, device))


def uses_bf16(precision: str, device: torch.device) -> bool:
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def seed_dropout(seed: int, device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    (torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator).manual_seed(seed)


def keep_freed_memory() -> None:
    """By default glibc unmaps each large tensor, so every step would fault its activations in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 60 << 20)
        libc.mallopt(trim_threshold, 1 << 30)


def room_for_tables(config: MemoryConfig, world: World) -> Room:
    """The least that any worker has, so that all of them place the tables alike."""
    on_gpu = world.device.type == "cuda"
    device = config.device or (torch.cuda.mem_get_info(world.device)[1] if on_gpu else 0)
    host = (config.host or psutil.virtual_memory().total) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    devices, hosts = zip(*world.gather((device, host)), strict=True)
    return Room(int(min(devices) * _TABLE_SHARE), int(min(hosts) * _TABLE_SHARE))
