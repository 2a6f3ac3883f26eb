"""Time and peak memory of `dytag import` on a CSV file of reviews, at full size and at a tenth of it.

python -m benchmarks.importing [--events 7000000] [--sentences 8] [--folder DIR]
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from dytag_dist.data.dataset import Dataset

PIECE = 100_000
OPTIONS = "--src user --dst item --time date --text review --label stars --bipartite"


def sentence_pool(rng: np.random.Generator) -> pa.Array:
    letters = np.array(list("etaoinshrdlucmfwypvbgk"))
    words = np.array(["".join(rng.choice(letters, rng.integers(2, 9))) for _ in range(20_000)])
    picks = words[rng.zipf(1.2, (50_000, 12)) % len(words)]
    endings = rng.choice([".", ".", ",", ', "really".', ".\n"], len(picks))
    return pa.array([" ".join(row) + ending for row, ending in zip(picks, endings, strict=True)])


def write_reviews(path: Path, events: int, sentences: int) -> None:
    """Unsorted, with Yelp's ratio of users and items to events, and a distinct text in each row."""
    rng = np.random.default_rng(0)
    pool = sentence_pool(rng)

    def ids(count: int, rows: int) -> pa.Array:
        numbers = pa.array((count * rng.random(rows) ** 2).astype(np.int64)).cast(pa.string())
        return pc.utf8_lpad(numbers, 22, "x")

    with path.open("wb") as file:
        for start in range(0, events, PIECE):
            rows = min(PIECE, events - start)
            picks = [pool.take(rng.integers(len(pool), size=rows)) for _ in range(sentences)]
            piece = {
                "user": ids(events * 2 // 7, rows),
                "item": ids(events // 47, rows),
                "date": pa.array(rng.integers(1_100_000_000, 1_640_000_000, rows), pa.timestamp("s")),
                "stars": rng.integers(1, 6, rows),
                "review": pc.binary_join_element_wise(*picks, " "),
            }
            csv.write_csv(pa.table(piece), file, csv.WriteOptions(include_header=start == 0))


def busy_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def measure(folder: Path, events: int, sentences: int) -> None:
    source, target = folder / "reviews.csv", folder / "dataset"
    write_reviews(source, events, sentences)
    command = [sys.executable, "-m", "dytag_dist", "import", str(source), str(target), *OPTIONS.split()]
    started, busy_before = time.perf_counter(), busy_seconds()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    wall, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    others = max(busy_seconds() - busy_before - cpu, 0) / wall
    if status or Dataset.open(target).manifest.events != events:
        raise SystemExit("the import failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"| {events:,} | {source.stat().st_size / 1e9:.2f} GB | {wall:.1f} s | {cpu:.1f} s "
        f"| {peak / 2**30:.2f} GiB | {others:.2f} |",
        flush=True,
    )
    shutil.rmtree(target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=7_000_000)
    parser.add_argument("--sentences", type=int, default=8, help="in each text; about 70 bytes each")
    parser.add_argument("--folder", help="where the file and the dataset are written")
    args = parser.parse_args()
    print("| Events | CSV | Wall time | CPU time | Peak memory | Cores used by other processes |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        for events in (args.events // 10, args.events):
            measure(Path(folder), events, args.sentences)


if __name__ == "__main__":
    main()
