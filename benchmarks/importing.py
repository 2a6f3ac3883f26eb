"""`dytag import` on a CSV file of reviews, beside the pandas script that a user would write."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from benchmarks.harness import DYTAG, Bench, Row, run_python

PIECE, SENTENCES = 100_000, 8  # a sentence has about 70 bytes
OPTIONS = "--src user --dst item --time date --text review --label stars --bipartite"
PLAIN = """
import sys
import pandas as pd

frame = pd.read_csv(sys.argv[1], parse_dates=["date"]).sort_values("date", kind="stable")
for column in ("user", "item", "review"):
    frame[column], values = pd.factorize(frame[column])
    values.to_frame(name=column).to_parquet(f"{sys.argv[2]}/{column}.parquet", index=False)
frame.to_parquet(f"{sys.argv[2]}/events.parquet", index=False)
"""


def sentence_pool(rng: np.random.Generator) -> pa.Array:
    letters = np.array(list("etaoinshrdlucmfwypvbgk"))
    words = np.array(["".join(rng.choice(letters, rng.integers(2, 9))) for _ in range(20_000)])
    picks = words[rng.zipf(1.2, (50_000, 12)) % len(words)]
    endings = rng.choice([".", ".", ",", ', "really".', ".\n"], len(picks))
    return pa.array([" ".join(row) + ending for row, ending in zip(picks, endings, strict=True)])


def write_reviews(path: Path, events: int) -> None:
    """Unsorted, with Yelp's ratio of users and items to events, and a distinct text in each row."""
    rng = np.random.default_rng(0)
    pool = sentence_pool(rng)

    def ids(count: int, rows: int) -> pa.Array:
        numbers = pa.array((count * rng.random(rows) ** 2).astype(np.int64)).cast(pa.string())
        return pc.utf8_lpad(numbers, 22, "x")

    with path.open("wb") as file:
        for start in range(0, events, PIECE):
            rows = min(PIECE, events - start)
            picks = [pool.take(rng.integers(len(pool), size=rows)) for _ in range(SENTENCES)]
            piece = {
                "user": ids(events * 2 // 7, rows),
                "item": ids(events // 47, rows),
                "date": pa.array(rng.integers(1_100_000_000, 1_640_000_000, rows), pa.timestamp("s")),
                "stars": rng.integers(1, 6, rows),
                "review": pc.binary_join_element_wise(*picks, " "),
            }
            csv.write_csv(pa.table(piece), file, csv.WriteOptions(include_header=start == 0))


def importing(bench: Bench) -> Iterator[Row]:
    folder, events = bench.new_folder(), 7_000_000 if bench.large else 700_000
    write_reviews(source := folder / "reviews.csv", events)
    title = f"{events:,} events, {source.stat().st_size / 1e9:.2f} GB"
    ours = run_python(*DYTAG, "import", source, folder / "dataset", *OPTIONS.split())
    plain = (
        None if bench.large else run_python("-c", PLAIN, source, folder)
    )  # it holds the file many times over
    for place, (measure, unit) in enumerate((("import", "s"), ("import's peak memory", "GiB"))):
        yield Row(f"{measure}: {title}", ours[place], unit, *(("pandas", plain[place]) if plain else ()))
    shutil.rmtree(folder)
