"""Two workers: their speed beside one's; and at Yelp's size their traffic, peak memory and checkpoints.

`scale --size large` needs 14 GiB of memory and 50 GB of disk. The small size is a hundredth of that.
"""

from collections.abc import Iterator
from functools import partial

from benchmarks import scale_workers
from benchmarks.harness import Bench, Row
from benchmarks.scale_workers import Case, Figures
from benchmarks.training import BATCH
from dytag_dist.api.planning import plan
from dytag_dist.cluster.session import ray_session
from dytag_dist.cluster.train import run_on_workers
from dytag_dist.config import Config
from dytag_dist.distributed.control import Control

SETTINGS = {"cluster.workers": 2, "train.batch_size": 2 * BATCH, "eval.enabled": False}
MODELS = ("moment", "mpfa", "tgn", "jodie")

# Assumed, for the calculated efficiency: one GPU's step, and the links of machines with eight GPUs.
GPU_EVENTS, GPU_STEP_SECONDS = 1024, 0.020
INSIDE_BYTES_A_SECOND, INSIDE_LATENCY = 100e9, 30e-6  # for each GPU
BETWEEN_BYTES_A_SECOND, BETWEEN_LATENCY = 12.5e9, 150e-6  # for each machine: 100 Gbit/s


def _on_workers(cases: list[Case]) -> list[Figures]:
    return run_on_workers(partial(scale_workers.measure, cases), cases[0][1].cluster, Control())


def _rate(figures: Figures) -> float:
    return figures["events"] / figures["seconds"]


def workers(bench: Bench) -> Iterator[Row]:
    """One core each, the same batch for each worker, and the default model sizes."""
    cases = list(bench.cases("moment", "mpfa"))

    def speeds(count: int) -> list[Case]:
        same_events = {
            "start_fraction": 0.3,
            "batch_size": count * BATCH,
            "max_steps": 20 * bench.rounds // count,
        }
        settings = {"train": same_events, "cluster": {"workers": count, "cpus_per_worker": 1}}
        return [(scale_workers.speed, bench.config(dataset, model, settings)) for _, dataset, model in cases]

    alone = scale_workers.measure(speeds(1), Control())
    for (title, *_), one, two in zip(cases, alone, _on_workers(speeds(2)), strict=True):
        yield Row(f"two workers: {title}", _rate(two), "events/s", "one worker", _rate(one))


def scale(bench: Bench) -> Iterator[Row]:
    size = 1 if bench.large else 0.01
    graphs = (
        bench.graphs
        if bench.datasets
        else {like: bench.generated(like, size) for like in ("yelp", "stack_ubuntu")}
    )

    def configs(
        paths: dict[str, str], models: tuple[str, ...] = MODELS, start: float = 0.7
    ) -> dict[str, Config]:
        settings = SETTINGS | {"memory.host": "14GiB", "train.start_fraction": start, "train.max_steps": 20}
        return {
            f"{model}, {graph}": bench.config(path, model, settings)
            for graph, path in paths.items()
            for model in models
        }

    models = tuple(bench.models) or MODELS
    peaks = configs(graphs, models)
    stepped = configs({"1% of yelp": bench.generated("yelp", 0.01)} | graphs, models)
    (title, stopped), *_ = configs(dict([next(iter(graphs.items()))]), ("mpfa",), 0.9).items()
    with ray_session(stopped.cluster):
        for name, config in peaks.items():  # new workers each: a heap that was stretched stays larger
            (figures,) = _on_workers([(scale_workers.peak, config)])
            planned = plan(config)["peak_memory_bytes"] / 2**20
            yield Row(
                f"peak memory of a worker: {name}", figures["measured"] / 2**20, "MiB", "planned", planned
            )
        cases: list[Case] = [(scale_workers.steps, config) for config in stepped.values()]
        *found, stop = _on_workers([*cases, (scale_workers.sigterm, stopped)])
    for (name, config), figures in zip(stepped.items(), found, strict=True):
        yield from _step_rows(name, figures, config.cluster.workers)
    yield Row(f"from SIGTERM to a whole checkpoint: {title}", stop["seconds"], "s")
    yield Row("  its size", stop["bytes"] / 2**20, "MiB")
    yield Row("  its written nodes", stop["written_nodes"], "")
    yield Row("  its unsaved records", stop["records"], "")


def _step_rows(title: str, figures: Figures, count: int) -> Iterator[Row]:
    warm, cold, gradients = (figures[key] for key in ("warm", "cold", "gradient_bytes"))
    state, exchanges = warm["sent_bytes"] / warm["events"], warm["exchanges"] / warm["steps"]
    yield Row(f"steps: {title}", _rate(warm), "events/s")
    yield Row("  with the vectors on disk only", _rate(cold), "events/s")
    yield Row("  then read from disk a step", cold["disk_bytes"] / cold["steps"] / 2**20, "MiB")
    yield Row("  features read an event", warm["feature_bytes"] / warm["events"] / 2**10, "KiB")
    yield Row("  state sent an event", state / 2**10, "KiB")
    yield Row("  exchanges a step", exchanges, "")
    yield Row("  gradients a step", gradients / 2**20, "MiB")
    if_all_remote = state * count / max(1, count - 1)
    for gpus, groups in ((8, False), (64, False), (64, True)):
        share = efficiency(gpus // 8, if_all_remote, exchanges, gradients, groups=groups)
        yield Row(f"  calculated efficiency on {gpus} GPUs{' in 8 groups' * groups}", 100 * share, "%")


def efficiency(machines: int, state_bytes: float, exchanges: float, gradients: int, *, groups: bool) -> float:
    """No transfer hides behind computation. With `groups`, node state never leaves a machine."""
    state, far = GPU_EVENTS * state_bytes, machines > 1 and not groups
    inside = (state + 2 * gradients) * 7 / 8 / INSIDE_BYTES_A_SECOND
    between = (8 * state * far + 2 * gradients) * (machines - 1) / machines / BETWEEN_BYTES_A_SECOND
    waits = exchanges * (BETWEEN_LATENCY if far else INSIDE_LATENCY)
    waits += 2 * (BETWEEN_LATENCY if machines > 1 else INSIDE_LATENCY)  # the loss, and the gradients
    return GPU_STEP_SECONDS / (GPU_STEP_SECONDS + inside + between + waits)
