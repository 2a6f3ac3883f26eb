"""torch.distributed on a Ray Train worker.

Ray's own set-up opens an unauthenticated rendezvous store on every interface. Here workers on
loopback meet in a file, and others on the address that Ray itself uses.
"""

import ipaddress
import os
import socket
import uuid
from datetime import timedelta

import psutil
import ray
import torch
import torch.distributed as dist
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import get_device

from dytag_dist.cluster.resources import WorkerShape, gpu_problem, room_for_workers
from dytag_dist.config.cluster import MACHINE_WORKERS_VARIABLE
from dytag_dist.errors import ClusterError


def join_process_group(shape: WorkerShape, timeout: float) -> None:
    context = ray.train.get_context()
    rank, world = context.get_world_rank(), context.get_world_size()
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(world),
        LOCAL_RANK=str(context.get_local_rank()),
        LOCAL_WORLD_SIZE=str(context.get_local_world_size()),
        NODE_RANK=str(context.get_node_rank()),
    )
    require_gpu(shape)
    if shape.gpus:
        torch.cuda.set_device(get_device())
    hold_to_share(shape)
    address, patience = ray.util.get_node_ip_address(), timedelta(seconds=timeout)
    _choose_interface(address)
    if ipaddress.ip_address(address).is_loopback:
        file = f"{ray.get_runtime_context().get_temp_dir()}/rendezvous-{uuid.uuid4().hex}"
        store: dist.Store = dist.FileStore(broadcast_from_rank_zero(None if rank else file), world)
    else:
        store = _tcp_store(address, rank, world, patience)
    store.set_timeout(patience)
    # NCCL refuses two ranks on one GPU.
    backend = "cpu:gloo,cuda:nccl" if shape.gpus > 0.5 else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=patience)


def require_gpu(shape: WorkerShape) -> None:
    if shape.gpus and (problem := gpu_problem()):
        raise ClusterError(
            f"node {socket.gethostname()} cannot use its GPU, since {problem}; "
            "install a CUDA build of torch that suits its driver, or set cluster.device=cpu"
        )


def hold_to_share(shape: WorkerShape) -> None:
    """Ray only counts cores and fractions of a GPU, and knows nothing of a job's share of memory."""
    here = ray.get_runtime_context().get_node_id()
    node = [node["Resources"] for node in ray.nodes() if node["NodeID"] == here]
    room = room_for_workers(node, shape.resources, "pack")
    os.environ[MACHINE_WORKERS_VARIABLE] = str(min(shape.parallel_workers, room))
    torch.set_num_threads(shape.threads)
    if not shape.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif shape.gpus < 1:
        torch.cuda.set_per_process_memory_fraction(float(shape.gpus))


def _choose_interface(address: str) -> None:
    """gloo would go by the host name, which often resolves to loopback, and NCCL by its own guess."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # without `=`, it is a prefix


def _tcp_store(address: str, rank: int, world: int, timeout: timedelta) -> dist.Store:
    if rank != 0:
        host, port = broadcast_from_rank_zero(None)
        return dist.TCPStore(host, port, world, timeout=timeout)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    host, port = broadcast_from_rank_zero((address, listener.getsockname()[1]))
    return dist.TCPStore(
        host, port, world, is_master=True, timeout=timeout, master_listen_fd=listener.detach()
    )
