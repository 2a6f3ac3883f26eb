"""Predict, recommend and embed through the Python API, from a table of ids to a DataFrame of answers.

Models have their default sizes. Their weights come from three training steps, which changes no timing. The
lists of a model that ranks are judged too, so it trains for 300 steps, or for `train.epochs` if given.
"""

import secrets
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np
import pyarrow as pa

import dytag_dist as dytag
from benchmarks.harness import Bench, Row, timed
from benchmarks.training import DEFAULT_MODEL
from dytag_dist.config.base import dotted
from dytag_dist.data.dataset import Dataset
from dytag_dist.graph.splits import cut_periods
from dytag_dist.models.base import NodeModel
from dytag_dist.models.registry import model_class
from dytag_dist.tasks.ranking import ranks_by_default

ROWS, TOP = 5000, 10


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


def _brief_run(bench: Bench, dataset: str, model: str) -> dytag.Run:
    # New weights each time, so that no earlier snapshot serves the first query.
    brief = {"train.max_steps": 3, "train.seed": secrets.randbits(31), "eval.enabled": False}
    return dytag.train(bench.config(dataset, model, brief))


def predict(bench: Bench) -> Iterator[Row]:
    for title, dataset, model in bench.cases(DEFAULT_MODEL, "mpfa"):
        run, queries = _brief_run(bench, dataset, model), workloads(Dataset.open(dataset), 0)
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
    for title, dataset, model in bench.cases(DEFAULT_MODEL, "moment"):
        steps = None if "train.epochs" in dict(dotted(bench.changes)) else 300
        config = bench.config(dataset, model, {"train.max_steps": steps, "eval.enabled": False})
        ranks = ranks_by_default(config)
        run = dytag.train(config) if ranks else _brief_run(bench, dataset, model)
        sources = workloads(Dataset.open(dataset), 1000 if bench.large else 200)["sources"]
        job = partial(run.recommend, top=TOP, exclude_linked=True)
        job(sources.slice(0, 1))  # makes any snapshots
        alone, seconds = (timed(partial(job, each))[1] for each in (sources.slice(0, 1), sources))
        yield Row(f"recommend for one source: {title}", alone, "s")
        yield Row(f"recommend for {len(sources)} sources: {title}", seconds, "s")
        if ranks:
            yield Row(f"each further source: {title}", 1000 * (seconds - alone) / (len(sources) - 1), "ms")
            yield from _on_test_events(title, run, alone, 2000 if bench.large else 200)


def _on_test_events(title: str, run: dytag.Run, alone: float, count: int) -> Iterator[Row]:
    """Each at its own time. Only new links are asked about, since no list holds another."""
    dataset = Dataset.open(run.config.data.path)
    ids = dataset.read("nodes", ["id"])["id"]
    src, dst, times = (column.to_numpy() for column in dataset.read("events", ["src", "dst", "time"]).columns)
    start = cut_periods(times, run.config.split)["test"].start
    firsts = np.unique(src * len(ids) + dst, return_index=True)[1]
    events = np.random.default_rng(0).permutation(firsts[firsts >= start])[:count]
    spelled = [dataset.manifest.time.show(moment) for moment in times[events].tolist()]
    asked = pa.table(
        {"src": ids.take(src[events]), "time": spelled, "dst": ids.take(dst[events])}
    ).to_pandas()
    queries = asked[["src", "time"]].drop_duplicates()
    job = partial(run.recommend, top=TOP, exclude_linked=True)
    lists, seconds = timed(partial(job, queries))
    exact = job(queries[: count // 4], shortlist=None)
    ours = 1000 * (seconds - alone) / (len(queries) - 1), 100 * len(asked.merge(lists)) / len(events)
    peer, theirs = "", (None, None)
    if find_spec("implicit"):
        from benchmarks.implicit_als import ImplicitALS

        als = ImplicitALS(src, dst, start)
        histories = [als.history(src[event], times.searchsorted(times[event])) for event in events]
        its_lists, seconds = timed(partial(als.top, histories, TOP))
        hits = [true in listed for true, listed in zip(dst[events], its_lists, strict=True)]
        peer, theirs = als.title, (1000 * seconds / len(events), 100 * np.mean(hits))
    yield Row(f"each further test event: {title}", ours[0], "ms", peer, theirs[0])
    yield Row(f"Hits@{TOP} on {len(events):,} test events: {title}", ours[1], "hits/100", peer, theirs[1])
    agreement = 100 * len(exact.merge(lists, on=["src", "time", "dst"])) / len(exact)
    yield Row(f"entries shared with brute force: {title}", agreement, "%")
