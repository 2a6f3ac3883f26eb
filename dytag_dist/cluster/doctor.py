"""Checks of a cluster, made on its nodes."""

import platform
import shutil
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module, metadata
from typing import Any

import ray

from dytag_dist.cluster.nodes import on_every_node, path_problems
from dytag_dist.cluster.resources import describe, live_nodes, room_for_workers, worker_shape
from dytag_dist.cluster.workers import run_on_workers
from dytag_dist.config import Config
from dytag_dist.config.cluster import ClusterConfig
from dytag_dist.distributed.control import Control
from dytag_dist.errors import ClusterError, DytagError
from dytag_dist.storage import Location

PATIENCE_S = 60
EXCHANGE_BYTES = 2**22


@dataclass(frozen=True)
class Finding:
    subject: str
    ok: bool
    detail: str
    node: str = ""


def examine(config: Config) -> Iterator[Finding]:
    totals = ray.cluster_resources()
    resources = describe({name: totals.get(name, 0) for name in ("CPU", "GPU", "memory")})
    yield Finding("ray", True, f"Ray {ray.__version__}, {len(live_nodes())} node(s), {resources}")
    yield from _nodes(config)
    yield from _storage(config)
    yield from _collectives(config.cluster)


def _nodes(config: Config) -> Iterator[Finding]:
    software = set()
    for node, answer in on_every_node(_examine_node, config).items():
        findings = [Finding("node", False, str(answer))] if isinstance(answer, ClusterError) else answer
        software |= {finding.detail for finding in findings if finding.subject == "software"}
        yield from (Finding(found.subject, found.ok, found.detail, node) for found in findings)
    if len(software) > 1:
        yield Finding("software", False, "the nodes have different versions")


def _examine_node(config: Config) -> list[Finding]:
    versions = {name: _version(name) for name in ("torch", "ray", "pyarrow", "transformers")}
    listed = ", ".join(f"{name} {version or 'MISSING'}" for name, version in versions.items())
    software = Finding("software", all(versions.values()), f"Python {platform.python_version()}, {listed}")
    return [software, _deepspeed(config.cluster), _cache(config)]


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _deepspeed(config: ClusterConfig) -> Finding:
    version, needed = _version("deepspeed"), config.strategy == "deepspeed"
    if not version:
        return Finding("deepspeed", not needed, "not installed; only cluster.strategy=deepspeed needs it")
    if not needed:
        return Finding("deepspeed", True, f"{version} is installed; cluster.strategy=deepspeed also loads it")
    try:
        import_module("deepspeed")
    except Exception as error:
        return Finding("deepspeed", False, f"{version} does not load: {error}")
    return Finding("deepspeed", True, f"{version} loads")


def _cache(config: Config) -> Finding:
    from dytag_dist.data.cache import MachineCache

    try:
        cache = MachineCache(config.cache)
        (Location(cache.scratch()) / "doctor").write_bytes(b"dytag")
    except DytagError as error:
        return Finding("cache", False, str(error))
    return Finding("cache", True, f"{cache.root}, {shutil.disk_usage(cache.root).free / 2**30:.0f} GiB free")


def _storage(config: Config) -> Iterator[Finding]:
    for subject, path in (("data.path", config.data.path), ("run.dir", config.run.dir)):
        if not path:
            yield Finding(subject, True, "not set, so not checked")
            continue
        try:
            url = Location(path).url
            problems = path_problems([url], []) if subject == "data.path" else path_problems([], [url])
        except DytagError as error:
            yield Finding(subject, False, str(error))
            continue
        passed = f"{url} is {'there' if subject == 'data.path' else 'shared and writable'}"
        yield from (
            Finding(subject, not problem, problem or passed, node) for node, problem in problems.items()
        )


def _collectives(config: ClusterConfig) -> Iterator[Finding]:
    changes: dict[str, Any] = {
        "max_restarts": 0,
        "max_wait": min(config.max_wait, PATIENCE_S),
        "timeout": PATIENCE_S,
    }
    if "workers" not in config.model_fields_set:
        changes |= _one_worker_a_node(config)
    try:
        devices, speed = run_on_workers(_exchange, config.model_copy(update=changes), Control())
    except Exception as error:
        yield Finding("collectives", False, str(error).strip().partition("\n")[0])
        return
    for rank, (host, device) in enumerate(devices):
        yield Finding("device", True, f"worker {rank} computes on {device}", host)
    yield Finding("collectives", True, speed)


def _one_worker_a_node(config: ClusterConfig) -> dict[str, Any]:
    """Or two on a lone node, if it has the room."""
    needs = worker_shape(config.model_copy(update={"workers": 2})).resources
    nodes = [node["Resources"] for node in live_nodes()]
    if (usable := room_for_workers(nodes, needs, "strict_spread")) > 1:
        return {"workers": usable, "placement": "strict_spread"}
    return {"workers": 2 if room_for_workers(nodes, needs, config.placement) > 1 else 1}


def _exchange(_: object) -> tuple[list[tuple[str, str]], str]:
    """The two collectives that training uses, with checked results."""
    import torch
    import torch.distributed as dist

    rank, world = dist.get_rank(), dist.get_world_size()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    total = torch.ones(1, 8, device=device) @ torch.ones(8, 1, device=device)
    dist.all_reduce(total)
    sent = torch.full((world, EXCHANGE_BYTES // 4 // world), float(rank), device=device)
    received = torch.empty_like(sent)
    for _ in range(2):  # The first exchange opens the connections.
        started = time.perf_counter()
        dist.all_to_all_single(received, sent)
        senders = received[:, -1].tolist()
        seconds = time.perf_counter() - started
    if total.item() != 8 * world or senders != list(range(world)):
        raise ClusterError(f"a collective gave worker {rank} a wrong result")
    name = (
        f"{torch.cuda.get_device_name()}"
        if device.type == "cuda"
        else f"{torch.get_num_threads()} CPU thread(s)"
    )
    devices: list[Any] = [None] * world
    dist.all_gather_object(devices, (socket.gethostname(), name))
    speed = f"all-to-all at {EXCHANGE_BYTES / seconds / 1e6:,.0f} MB/s a worker"
    return devices, f"{world} worker(s) agree over {dist.get_backend()}; {speed}"
