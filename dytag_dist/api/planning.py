"""What a run will hold in memory, and where, before anything is built."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from functools import cache
from typing import Any

import torch

from dytag_dist.config import Config
from dytag_dist.errors import ConfigError
from dytag_dist.runs.resolving import resolve
from dytag_dist.sizing.dry_run import requirements_of
from dytag_dist.sizing.estimate import Estimate, estimate
from dytag_dist.sizing.hardware import Machine
from dytag_dist.sizing.workload import too_little_work

MOST_WORKERS = 1024


def plan(config: Config, workers_per_machine: int | None = None) -> dict[str, Any]:
    """Sizes in bytes, for machines like this one unless `memory.*` says otherwise.

    Without `workers_per_machine`, an embedded cluster is one machine; any other has one for each worker.
    """
    config = resolve(config).config
    if workers_per_machine is not None and workers_per_machine < 1:
        raise ConfigError("a machine needs at least one worker")
    most_on_one = workers_per_machine or (1 if config.cluster.address else MOST_WORKERS)
    machine_for = _machines(config)
    required = requirements_of(config)

    @cache
    def on(workers: int) -> Estimate:
        return estimate(required, config, machine_for(min(workers, most_on_one)), workers)

    def fewest(suits: Callable[[Estimate], bool]) -> int | None:
        counts: Iterable[int] = range(config.train.groups, MOST_WORKERS + 1, config.train.groups)
        return next((count for count in counts if not on(count).shortfall and suits(on(count))), None)

    found = on(config.cluster.workers)
    machine = found.machine
    return {
        "model": config.model.name,
        "events": required.events,
        "nodes": required.nodes,
        "batch_size": config.train.batch_size,
        "workers": config.cluster.workers,
        "workers_per_machine": machine.workers,
        "device": "cuda" if machine.gpu else "cpu",
        "items": [asdict(item) for item in found.items],
        "placement": asdict(found.placement),
        "per_worker": {"device": found.device, "host": found.host},
        "per_machine": {"host": found.machine_host, "disk": found.machine_disk, "mapped": found.mapped},
        "budgets": {"device": machine.device, "host": machine.host, "disk": machine.disk},
        "peak_memory_bytes": found.peak,
        "fits": found.shortfall is None,
        "shortfall": found.shortfall,
        "advice": too_little_work(config, machine.gpu),
        "fewest_workers": fewest(lambda _: True),
        "fewest_workers_without_disk": fewest(lambda each: not each.machine_disk),
        "fewest_workers_all_on_device": fewest(_all_on_device) if machine.device else None,
    }


def _machines(config: Config) -> Callable[[int], Machine]:
    """For a number of workers on it, the machine."""
    cluster, cpu = config.cluster, torch.device("cpu")
    on_gpus = cluster.asks_for_gpus or (cluster.device == "auto" and torch.cuda.is_available())
    if not on_gpus:
        return lambda workers: Machine.here(config, cpu, workers)
    if not (config.memory.device or torch.cuda.is_available()):
        raise ConfigError("there is no GPU here to measure; give the size of one with memory.device=16GiB")
    device = config.memory.device or int(
        torch.cuda.get_device_properties(0).total_memory * (cluster.gpus_per_worker or 1)
    )
    return lambda workers: replace(Machine.here(config, cpu, workers), gpu=True, device=device)


def _all_on_device(found: Estimate) -> bool:
    tables = ("node features", "event features", "node state", "event records")
    return all(item.home.startswith("device") for item in found.items if item.name in tables)
