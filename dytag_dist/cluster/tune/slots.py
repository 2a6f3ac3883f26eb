"""How many jobs run at once, and what each of their workers reserves."""

import math
from dataclasses import replace

import ray

from dytag_dist.cluster.embedded import is_embedded
from dytag_dist.cluster.resources import (
    WorkerShape,
    check_capacity,
    may_grow,
    node_resources,
    room_for_workers,
    worker_shape,
)
from dytag_dist.config.cluster import ClusterConfig
from dytag_dist.errors import ConfigError

SLOTS_TO_GROW_TO = 4  # on an autoscaling cluster, unless the user sets a limit


def plan_slots(
    config: ClusterConfig, jobs: int, parallel: int | None, gpus: float | None
) -> tuple[int, WorkerShape]:
    """`config` describes one job. `parallel` limits the jobs at once, and `gpus` the GPUs that they hold."""
    shape = worker_shape(config)
    check_capacity(config, shape)
    slots = min(jobs, parallel or jobs)
    if gpus and shape.gpus:
        each = shape.gpus * config.workers
        slots = min(slots, math.floor(gpus / each + 1e-9))
        if not slots:
            raise ConfigError(f"the limit of {gpus:g} GPUs in use is below the {each:g} that one job takes")
    if is_embedded() and not config.cpus_per_worker:
        slots, shape = _share_the_cores(config, shape, slots, asked=parallel is not None)
    room = _room(config, shape.resources)
    if may_grow(config):
        room = slots if parallel or (gpus and shape.gpus) else max(room, SLOTS_TO_GROW_TO)
    slots = max(1, min(slots, room))
    return slots, replace(shape, parallel_workers=slots * config.workers if slots > 1 else 0)


def _share_the_cores(
    config: ClusterConfig, shape: WorkerShape, slots: int, asked: bool
) -> tuple[int, WorkerShape]:
    """A lone job would take all of this machine's."""
    if others := {name: need for name, need in shape.resources.items() if name != "CPU"}:
        slots = min(slots, _room(config, others))
    if not shape.gpus and not asked:
        slots = min(slots, int(ray.cluster_resources()["CPU"]) // config.workers)
    slots = max(1, slots)
    shared = worker_shape(config.model_copy(update={"workers": config.workers * slots}))
    return slots, WorkerShape(shape.resources | {"CPU": shared.resources["CPU"]}, shared.threads)


def _room(config: ClusterConfig, needs: dict[str, float]) -> int:
    """Jobs that an idle cluster could hold."""
    nodes = node_resources()
    if config.placement == "strict_pack":
        return sum(room_for_workers([node], needs, "pack") // config.workers for node in nodes)
    return room_for_workers(nodes, needs, "pack") // config.workers
