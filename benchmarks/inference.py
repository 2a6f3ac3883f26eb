"""Rows a second of predict, recommend and embed, through the Python API.

    python -m benchmarks.inference DATASET [--models moment mpfa] [--rows N] [--sources N] [KEY=VALUE]...

Times are CPU time on one thread, from a table of ids to a DataFrame of answers, with the dataset in the
machine's cache. The weights come from three training steps, which changes no timing.
"""

import argparse
import secrets
import tempfile
import time
from collections.abc import Callable, Sized
from functools import partial

import numpy as np
import pyarrow as pa
import torch

import dytag_dist as dytag
from dytag_dist.config import parse_overrides
from dytag_dist.data.dataset import Dataset


def workloads(dataset: Dataset, rows: int, sources: int) -> dict[str, pa.Table]:
    events, ids = dataset.read("events", ["src", "dst", "time"]), dataset.read("nodes", ["id"])["id"]
    src, dst, times = (column.to_numpy() for column in events.columns)
    random, rows, later = np.random.default_rng(0), min(rows, len(events)), times[-1:] + 1
    askers = random.permutation(np.unique(src))[:sources]

    def table(moments: np.ndarray, **ends: np.ndarray) -> pa.Table:
        spelled = [dataset.manifest.time.show(moment) for moment in moments.tolist()]
        return pa.table({name: ids.take(nodes) for name, nodes in ends.items()} | {"time": spelled})

    return {
        "future": table(later.repeat(rows), src=random.choice(src, rows), dst=random.choice(dst, rows)),
        "past": table(times[-rows:], src=src[-rows:], dst=dst[-rows:]),
        "sources": table(later.repeat(len(askers)), src=askers),
    }


def report(title: str, job: Callable[[], Sized], rows: int | None = None) -> None:
    started = time.process_time()
    answers = job()
    seconds, rows = time.process_time() - started, rows or len(answers)
    print(f"  {title:<38}{rows:>10,} rows {seconds:>7.2f} s {rows / seconds:>9,.0f} rows/s", flush=True)


def measure(run: dytag.Run, queries: dict[str, pa.Table], *, embed: bool) -> None:
    one, sources = queries["future"].slice(0, 1), queries["sources"]
    report("first query after the end", partial(run.predict, one))
    report("the same again, from snapshots", partial(run.predict, one))
    report("predict, random pairs after the end", partial(run.predict, queries["future"]))
    report("predict, the last events", partial(run.predict, queries["past"]))
    report(
        "recommend, top 10 not yet linked", partial(run.recommend, sources, exclude_linked=True), len(sources)
    )
    if embed:
        report("embed", run.embed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--models", nargs="+", default=["moment", "mpfa"])
    parser.add_argument("--rows", type=int, default=20_000, help="to predict")
    parser.add_argument("--sources", type=int, default=1000, help="to recommend for")
    parser.add_argument("--no-embed", dest="embed", action="store_false")
    parser.add_argument("changes", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_intermixed_args()
    torch.set_num_threads(1)
    queries = workloads(Dataset.open(args.dataset), args.rows, args.sources)
    # New weights each time, so that no earlier snapshot serves the first query.
    brief = {"train.max_steps": 3, "train.seed": secrets.randbits(31), "eval.enabled": False}
    for model in args.models:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{model} on {args.dataset}")
            settings = {"data.path": args.dataset, "model.name": model, "run.dir": folder, **brief}
            measure(dytag.train(settings, parse_overrides(args.changes)), queries, embed=args.embed)


if __name__ == "__main__":
    main()
