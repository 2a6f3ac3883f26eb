"""Predict, recommend and embed through the Python API, from a table of ids to a DataFrame of answers.

Models have their default sizes. Their weights come from three training steps, which changes no timing.
"""

import secrets
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

import dytag_dist as dytag
from benchmarks.harness import Bench, Row, timed
from benchmarks.training import DEFAULT_MODEL
from dytag_dist.data.dataset import Dataset
from dytag_dist.models.base import NodeModel
from dytag_dist.models.registry import model_class

ROWS = 5000


def workloads(dataset: Dataset, sources: int) -> dict[str, pa.Table]:
    events, ids = dataset.read("events", ["src", "dst", "time"]), dataset.read("nodes", ["id"])["id"]
    src, dst, times = (column.to_numpy() for column in events.columns)
    random, rows, later = np.random.default_rng(0), min(ROWS, len(events)), times[-1:] + 1
    askers = random.permutation(np.unique(src))[:sources]

    def table(moments: np.ndarray, **ends: np.ndarray) -> pa.Table:
        spelled = [dataset.manifest.time.show(moment) for moment in moments.tolist()]
        return pa.table({name: ids.take(nodes) for name, nodes in ends.items()} | {"time": spelled})

    return {
        "future": table(later.repeat(rows), src=random.choice(src, rows), dst=random.choice(dst, rows)),
        "past": table(times[-rows:], src=src[-rows:], dst=dst[-rows:]),
        "sources": table(later.repeat(len(askers)), src=askers),
    }


def _runs(bench: Bench, *models: str) -> Iterator[tuple[str, dytag.Run, dict[str, pa.Table]]]:
    for title, dataset, model in bench.cases(*models):
        # New weights each time, so that no earlier snapshot serves the first query.
        brief = {"train.max_steps": 3, "train.seed": secrets.randbits(31), "eval.enabled": False}
        queries = workloads(Dataset.open(dataset), 1000 if bench.large else 200)
        yield title, dytag.train(bench.config(dataset, model, brief)), queries


def predict(bench: Bench) -> Iterator[Row]:
    for title, run, queries in _runs(bench, DEFAULT_MODEL, "mpfa"):
        for measure in ("first query after the end", "the same again"):
            yield Row(
                f"{measure}: {title}", timed(partial(run.predict, queries["future"].slice(0, 1)))[1], "s"
            )
        jobs = {
            "predict, after the end": partial(run.predict, queries["future"]),
            "predict, the last events": partial(run.predict, queries["past"]),
        }
        if issubclass(model_class(run.config.model.name), NodeModel):
            jobs["embed"] = run.embed
        for measure, job in jobs.items():
            answers, seconds = timed(job)
            yield Row(f"{measure}: {title}", len(answers) / seconds, "rows/s")


def recommend(bench: Bench) -> Iterator[Row]:
    """The top 10 not yet linked."""
    for title, run, queries in _runs(bench, DEFAULT_MODEL, "moment"):
        sources = queries["sources"]
        run.predict(queries["future"].slice(0, 1))  # makes any snapshots
        _, seconds = timed(partial(run.recommend, sources, exclude_linked=True))
        yield Row(f"recommend for {len(sources)} sources: {title}", seconds, "s")
