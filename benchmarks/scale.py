"""Graphs of Yelp's and Stack ubuntu's size on two workers: speed, traffic, peak memory and checkpoints.

    dytag generate DATASETS/yelp --like yelp --vectors 768
    dytag generate DATASETS/yelp_1pct --like yelp --scale 0.01 --vectors 768
    dytag generate DATASETS/stack_ubuntu --like stack_ubuntu --vectors 768
    python -m benchmarks.scale DATASETS [--quick | --parts PART...] [KEY=VALUE]...
    python -m benchmarks.scale s3://BUCKET --parts cold-start cache.dir=EMPTY_FOLDER

It needs 14 GiB of memory, and 16 GB of disk beside the cache's 17.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import scale_workers
from benchmarks.scale_workers import Figures
from dytag_dist.api.encoding import warm_cache
from dytag_dist.api.planning import plan
from dytag_dist.cluster.session import ray_session
from dytag_dist.cluster.workers import run_on_workers
from dytag_dist.config import Config, load_config
from dytag_dist.data.cache import MachineCache, readable
from dytag_dist.training.control import Control
from dytag_dist.training.resolving import resolve

SETTINGS = ("cluster.workers=2", "memory.host=14GiB", "train.batch_size=512", "eval.enabled=false")
PARTS = ("steps", "peak", "sigterm", "cold-start")

# Assumed, for the calculated efficiency: one GPU's step, and the links of machines with eight GPUs.
GPU_EVENTS, GPU_STEP_SECONDS = 1024, 0.020
INSIDE_BYTES_A_SECOND, INSIDE_LATENCY = 100e9, 30e-6  # for each GPU
BETWEEN_BYTES_A_SECOND, BETWEEN_LATENCY = 12.5e9, 150e-6  # for each machine: 100 Gbit/s

Case = tuple[Callable[[Config, Any], Figures], str, Config]


class Report(Control):
    def __init__(self) -> None:
        self.one_percent: dict[str, Figures] = {}

    def emit(self, message: dict[str, Any]) -> None:
        part, dataset, config, figures = (message[key] for key in ("part", "dataset", "config", "figures"))
        print(f"{dataset} {config.model.name}: {getattr(self, part)(dataset, config, figures)}", flush=True)

    def peak(self, _: str, config: Config, figures: Figures) -> str:
        planned, measured = plan(config)["peak_memory_bytes"], figures["measured"]
        return (
            f"peak {readable(measured)} a worker, planned {readable(planned)} ({planned / measured - 1:+.0%})"
        )

    def steps(self, dataset: str, config: Config, figures: Figures) -> str:
        lines = [f"{figures['warm']['steps']} steps, {figures['warm']['events']:,} events"]
        if dataset == "yelp_1pct":
            self.one_percent[config.model.name] = figures
        small = self.one_percent.get(config.model.name) if dataset == "yelp" else None
        for pages in ("warm", "cold"):
            found = figures[pages]
            wall, cpu = _rates(found)
            line = f"{pages}: {wall:,.0f} events/s, {cpu:,.0f} a CPU-second"
            line += f", {readable(found['disk_bytes'] // found['steps'])} from disk a step"
            if small:
                small_wall, small_cpu = _rates(small[pages])
                line += (
                    f"; against 1%: {small_wall / wall:.2f}× the time, {small_cpu / cpu:.2f}× the CPU time"
                )
            lines.append(line)
        if small:
            ours, theirs = (
                each["warm"]["feature_bytes"] / each["warm"]["events"] for each in (figures, small)
            )
            lines.append(f"distinct vectors an event, against 1%: {ours / theirs:.2f}×")
        return "\n    ".join([*lines, _traffic(figures, config.cluster.workers)])

    def sigterm(self, _: str, __: Config, figures: Figures) -> str:
        return (
            f"checkpoint of {readable(figures['bytes'])} whole {figures['seconds']:.1f} s after SIGTERM "
            f"({figures['cpu_seconds']:.1f} CPU-seconds); {figures['written_nodes']:,} of "
            f"{figures['nodes']:,} nodes written, {figures['records']:,} unsaved records"
        )


def _rates(found: Figures) -> tuple[float, float]:
    return found["events"] / found["seconds"], found["events"] / found["cpu_seconds"]


def _traffic(figures: Figures, workers: int) -> str:
    warm, gradients = figures["warm"], figures["gradient_bytes"]
    state, exchanges = warm["sent_bytes"] / warm["events"], warm["exchanges"] / warm["steps"]
    if_all_remote = state * workers / max(1, workers - 1)
    at_8, at_64, grouped = (
        efficiency(machines, if_all_remote, exchanges, gradients, groups=groups)
        for machines, groups in ((1, False), (8, False), (8, True))
    )
    return (
        f"an event: {readable(int(state))} of state sent, "
        f"{readable(warm['feature_bytes'] // warm['events'])} of features read; a step: {exchanges:.0f} "
        f"exchanges, {readable(gradients)} of gradients; calculated efficiency {at_8:.0%} on 8 GPUs, "
        f"{at_64:.0%} on 64, {grouped:.0%} on 64 in 8 groups"
    )


def efficiency(machines: int, state_bytes: float, exchanges: float, gradients: int, *, groups: bool) -> float:
    """No transfer hides behind computation. With `groups`, node state never leaves a machine."""
    state, far = GPU_EVENTS * state_bytes, machines > 1 and not groups
    inside = (state + 2 * gradients) * 7 / 8 / INSIDE_BYTES_A_SECOND
    between = (8 * state * far + 2 * gradients) * (machines - 1) / machines / BETWEEN_BYTES_A_SECOND
    waits = exchanges * (BETWEEN_LATENCY if far else INSIDE_LATENCY)
    waits += 2 * (BETWEEN_LATENCY if machines > 1 else INSIDE_LATENCY)  # the loss, and the gradients
    return GPU_STEP_SECONDS / (GPU_STEP_SECONDS + inside + between + waits)


def measure(cases: list[Case], control: Any) -> None:
    import torch.distributed as dist

    for function, dataset, config in cases:
        figures = function(config, control)
        if dist.get_rank() == 0:
            control.emit(
                {"part": function.__name__, "dataset": dataset, "config": config, "figures": figures}
            )


def run(cases: list[Case]) -> None:
    """Each peak gets new workers, since a heap that a larger model has stretched stays larger."""
    cluster, report = cases[0][2].cluster, Report()
    alone = [case for case in cases if case[0] is scale_workers.peak]
    with ray_session(cluster):
        for group in filter(None, [*([case] for case in alone), cases[len(alone) :]]):
            run_on_workers(partial(measure, group), cluster, report)


def cold_start(dataset: str, words: list[str], config: Config) -> None:
    """The whole command, from an empty cache to the checkpoint after one step."""
    cache = MachineCache(config.cache)
    before, started = sum(entry.size for entry in cache.entries()), time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "dytag_dist", "train", *words], check=True, stdout=subprocess.DEVNULL
    )
    seconds, usage = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    built = sum(entry.size for entry in cache.entries()) - before
    metrics = json.loads(Path(str(config.run.dir), "metrics.json").read_text())
    print(
        f"{dataset}: {readable(built)} cached and {metrics['steps']} step done in {seconds:.0f} s "
        f"({usage.ru_utime + usage.ru_stime:.0f} CPU-seconds)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("root", metavar="DATASETS")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--quick", action="store_true", help="only what depends on the wall clock")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:3])
    parser.add_argument("--datasets", nargs="+", default=["yelp_1pct", "yelp", "stack_ubuntu"])
    parser.add_argument("--models", nargs="+", default=["moment", "mpfa", "tgn", "jodie"])
    args = parser.parse_intermixed_args()
    parts, steps = (("steps", "sigterm"), 12) if args.quick else (args.parts, 20)
    large = [dataset for dataset in args.datasets if dataset != "yelp_1pct"] or args.datasets

    with tempfile.TemporaryDirectory() as runs:

        def words(dataset: str, model: str, *more: str) -> list[str]:
            place = (f"data.path={args.root}/{dataset}", f"run.dir={runs}/{dataset}-{model}")
            return [*SETTINGS, *place, f"model.name={model}", *more, *args.settings]

        def case(part: str, dataset: str, *settings: str) -> Case:
            return (
                getattr(scale_workers, part),
                dataset,
                resolve(load_config(None, words(dataset, *settings))),
            )

        if "cold-start" in parts:
            command = words(large[0], "moment", "train.max_steps=1")
            cold_start(large[0], command, load_config(None, command))
        cases = [
            case(part, dataset, model, "train.start_fraction=0.7", f"train.max_steps={steps}")
            for part, datasets in (("peak", large), ("steps", args.datasets))
            if part in parts
            for dataset in datasets
            for model in args.models
        ]
        if "sigterm" in parts:
            cases.append(case("sigterm", large[0], "mpfa", "train.start_fraction=0.9"))
        for config in {config.data.path: config for *_, config in cases}.values():
            warm_cache(config)
        if cases:
            run(cases)


if __name__ == "__main__":
    main()
