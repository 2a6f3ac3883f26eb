"""The tests that need a GPU, and then training speed on it. It needs no network, no Ray and no install.

    python -m benchmarks.gpu [--several] [--no-tests] [--models A,B] [KEY=VALUE]...

Times are by the wall clock, with sampling, on generated graphs at the papers' width.
"""

import argparse
import os
import pkgutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from copy import copy
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch

from benchmarks.harness import GRAPHS, HEADINGS, Bench, Row, Steps, print_cells, timed
from benchmarks.training import (
    DEFAULT_MODEL,
    PEERS,
    mid_stream,
    our_steps,
    paper_settings,
    peer_steps,
    rewound,
)
from dytag_dist.config import Config, parse_overrides, with_changes
from dytag_dist.runs.run_folder import RunFolder
from dytag_dist.training.trainer import Trainer
from tests.support.gloo import GlooWorkers

SCALES = {"few texts": 0.5, "text per event": 0.1}
BATCHES = (256, 2048)  # launches bound the first, and products should bound the second
WARM_UP_STEPS, TIMED_STEPS, PROFILED_STEPS = 5, 25, 5


def rate(steps: Steps) -> float:
    def run(count: int) -> int:
        events = sum(islice(steps, count))
        torch.cuda.synchronize()
        return events

    run(WARM_UP_STEPS)
    events, seconds = timed(lambda: run(TIMED_STEPS), time.perf_counter)
    return events / seconds


def busy_seconds_an_event(steps: Steps) -> float:
    """Apart from `rate`, since the profiler slows the host."""
    with torch.profiler.profile(acc_events=True) as profile:
        events = sum(islice(steps, PROFILED_STEPS))
        torch.cuda.synchronize()
    on_device = (each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA)
    spans = [
        (each.time_range.start, each.time_range.end) for each in on_device if not each.is_user_annotation
    ]
    return covered(spans) / 1e6 / events


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of their union, since two streams overlap."""
    total, reached = 0.0, -torch.inf
    for start, end in sorted(spans):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total


def closed_steps(trainer: Trainer) -> Steps:
    """Closing them also closes the strategy, which holds the captured graphs."""
    with closing(trainer.strategy):
        yield from our_steps(trainer)


def variant(trainer: Trainer, changes: dict[str, object]) -> Steps:
    """From the same start and on the same tables, which take seconds to place."""
    workspace = copy(trainer.workspace)
    workspace.config = config = with_changes(workspace.config, changes)
    return closed_steps(
        rewound(Trainer(workspace, RunFolder(str(config.run.dir)), trainer.coordinator, None))
    )


def one_gpu(title: str, config: Config) -> Iterator[Row]:
    trainer = mid_stream(config)

    def variant_rate(changes: dict[str, object]) -> float:
        with closing(variant(trainer, changes)) as steps:
            return rate(steps)

    with closing(closed_steps(trainer)) as steps:
        ours, busy = rate(steps), busy_seconds_an_event(steps)
    yield Row(f"{title}: device busy", 100 * ours * busy, "%")
    yield Row(title, ours, "events/s", "eager steps", variant_rate({"train.cuda_graphs": False}))
    if config.model.name in ("moment", "tgn"):
        with suppress(ImportError, torch.OutOfMemoryError):  # a peer may be missing, or not fit
            peer = pkgutil.resolve_name(PEERS[config.model.name])(trainer.workspace)
            theirs = (peer.title, rate(peer_steps(peer, trainer.workspace)))
            yield Row(title, ours, "events/s", *theirs)
            yield Row(f"{title}, fp32", variant_rate({"train.precision": "fp32"}), "events/s", *theirs)


def worker_rate(config: Config) -> float:
    """A collective."""
    with closing(closed_steps(mid_stream(config))) as steps:
        return rate(steps)


def several_gpus(title: str, config: Config, workers: GlooWorkers, count: int) -> Iterator[Row]:
    """With the same batch for each."""
    shared = with_changes(config, {"train.batch_size": count * config.train.batch_size})
    together = min(workers.run(count, worker_rate, shared))
    yield Row(f"{title}, on each of {count} GPUs", together, "events/s", "one GPU", worker_rate(config))


def table(
    bench: Bench, batches: Iterable[int], measure: Callable[[str, Config], Iterator[Row]]
) -> Iterator[Row]:
    for title, dataset, model in bench.cases("moment", DEFAULT_MODEL, "tgn", "mpfa"):
        for batch in batches:
            settings = paper_settings(model, batch) | {"train.start_fraction": 0.2, "cluster.device": "cuda"}
            yield from measure(f"{title}, batch {batch}", bench.config(dataset, model, settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("changes", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--several", action="store_true", help="all of this machine's GPUs, over NCCL")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--models", type=lambda names: names.split(","), default=[])
    args = parser.parse_intermixed_args()
    count = torch.cuda.device_count()
    if count < 1 + args.several:
        parser.error(f"this needs {'two GPUs or more' if args.several else 'a GPU'}, and torch sees {count}")
    print(f"{count} × {torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpus" if args.several else "gpu", "tests/gpu"]
    failed = 0 if args.no_tests else subprocess.run(tests, cwd=Path(__file__).parents[1]).returncode
    with tempfile.TemporaryDirectory() as folder, closing(GlooWorkers("cpu:gloo,cuda:nccl")) as workers:
        bench = Bench(Path(folder), Path(folder), models=args.models, changes=parse_overrides(args.changes))
        bench = replace(bench, datasets=[bench.generated(GRAPHS[name][0], SCALES[name]) for name in SCALES])
        if args.several:
            rows = table(bench, BATCHES[:1], lambda *case: several_gpus(*case, workers, count))
        else:
            rows = table(bench, BATCHES, one_gpu)
        print_cells(HEADINGS)
        print_cells(["---"] * len(HEADINGS))
        for row in rows:
            print_cells(row.cells())
    sys.exit(failed)


if __name__ == "__main__":
    main()
