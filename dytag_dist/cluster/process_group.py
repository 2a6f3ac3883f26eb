"""torch.distributed on a Ray Train worker.

Ray's own set-up opens an unauthenticated rendezvous store on every interface. Here workers of one
machine meet in a file, and those of several on the address that Ray itself uses.
"""

import ipaddress
import os
import socket
import uuid
from datetime import timedelta
from pathlib import Path

import psutil
import ray
import torch
import torch.distributed as dist
from ray.train.collective import broadcast_from_rank_zero

RENDEZVOUS_TIMEOUT = timedelta(minutes=5)


def join_process_group(threads: int, gpus: float, timeout: float) -> None:
    context = ray.train.get_context()
    rank, world = context.get_world_rank(), context.get_world_size()
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(world),
        LOCAL_RANK=str(context.get_local_rank()),
        LOCAL_WORLD_SIZE=str(context.get_local_world_size()),
        NODE_RANK=str(context.get_node_rank()),
    )
    torch.set_num_threads(threads)
    if gpus:
        from ray.train.torch import get_device

        torch.cuda.set_device(get_device())
        hold_to_gpu_share(gpus)
    address = ray.util.get_node_ip_address()
    _choose_interface(address)
    one_machine = context.get_local_world_size() == world or ipaddress.ip_address(address).is_loopback
    store = _file_store(world) if one_machine else _tcp_store(address, rank, world)
    # NCCL refuses two ranks on one GPU.
    backend = "cpu:gloo,cuda:nccl" if gpus > 0.5 else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world, timeout=timedelta(seconds=timeout)
    )


def hold_to_gpu_share(gpus: float) -> None:
    """Ray only counts fractions of a GPU; this makes torch's allocator keep to one."""
    if 0 < gpus < 1:
        torch.cuda.set_per_process_memory_fraction(float(gpus))


def _choose_interface(address: str) -> None:
    """gloo would go by the host name, which often resolves to loopback."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            if ipaddress.ip_address(address).is_loopback:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


def _file_store(world: int) -> dist.Store:
    folder = Path(ray._private.worker.global_worker.node.get_session_dir_path())
    store = dist.FileStore(broadcast_from_rank_zero(str(folder / f"rendezvous-{uuid.uuid4().hex}")), world)
    store.set_timeout(RENDEZVOUS_TIMEOUT)
    return store


def _tcp_store(address: str, rank: int, world: int) -> dist.Store:
    if rank != 0:
        host, port = broadcast_from_rank_zero(None)
        return dist.TCPStore(host, port, world, timeout=RENDEZVOUS_TIMEOUT)
    listener = socket.create_server(
        (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET
    )
    host, port = broadcast_from_rank_zero((address, listener.getsockname()[1]))
    return dist.TCPStore(
        host, port, world, is_master=True, timeout=RENDEZVOUS_TIMEOUT, master_listen_fd=listener.detach()
    )
