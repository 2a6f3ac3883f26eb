"""What each worker runs. It answers a stretch of the rows in time order, and sends its answers to rank 0."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dytag_dist.distributed.control import Control
from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.graph.hashing import keyed_integers
from dytag_dist.inference.best import Best
from dytag_dist.inference.ranking import SOURCES_AT_ONCE, Ranker, recalled
from dytag_dist.inference.scorer import Scorer
from dytag_dist.inference.trained import LoadedModel, Trained
from dytag_dist.inference.unseen import UnseenInputs

Answers = dict[str, np.ndarray]
_RECALL_ROWS, _RECALL_PAIRS = 20, 100_000  # by default recall is measured on what the tighter allows


@dataclass(frozen=True)
class QueryRows:
    """Node numbers and times, in time order."""

    src: np.ndarray
    dst: np.ndarray
    time: np.ndarray
    unseen: UnseenInputs | None = None


@dataclass(frozen=True)
class RecommendOptions:
    top: int
    exclude_linked: bool
    shortlist: int | None  # None scores every destination
    recall_rows: int | None


@torch.no_grad()
def predict_job(trained: Trained, rows: QueryRows, every_class: bool, control: Control) -> Answers:
    """`score` and `choice` of the likeliest output; with `every_class`, also all `probabilities`."""
    group, scorer, (src, dst, time) = _start(trained, rows, control, nodes_a_row=2)
    kept = trained.checkpoint.shape.outputs if every_class else 1
    score, choice = torch.empty(len(src), dtype=torch.float64), torch.empty_like(src)
    probabilities = score.new_empty(len(src), kept)
    for part in scorer.batches(time, "predict"):
        # In float32, every logit above 17 would give a score of exactly 1.
        logits = scorer.logits(src[part], dst[part, None], time[part])[:, 0].double()
        found = scorer.probabilities(logits)
        (score[part], choice[part]), probabilities[part] = found.max(1), found[:, :kept]
    return _collect(group, score=score, choice=choice, probabilities=probabilities)


@torch.no_grad()
def embed_job(trained: Trained, time: np.ndarray, control: Control) -> Answers:
    """`embedding` of every node, at the one time."""
    nodes = np.arange(trained.history.dataset.manifest.nodes)
    group, scorer, (mine, _, times) = _start(
        trained, QueryRows(nodes, nodes, time.repeat(len(nodes))), control, nodes_a_row=1
    )
    width = scorer.embeddings(torch.zeros(1, dtype=torch.int64), torch.tensor(time)).shape[1]
    embeddings = torch.empty(len(mine), width)
    for part in scorer.batches(times, "embed"):
        embeddings[part] = scorer.embeddings(mine[part], times[part])
    return _collect(group, embedding=embeddings)


@torch.no_grad()
def recommend_job(trained: Trained, rows: QueryRows, options: RecommendOptions, control: Control) -> Answers:
    """[rows, top] `dst` and `score`, which is -1 in an empty slot; and the shortlist's `recall` counts."""
    every_node = trained.history.dataset.manifest.nodes
    candidates = min(every_node, options.shortlist or every_node)
    group, scorer, (src, _, time) = _start(trained, rows, control, nodes_a_row=candidates)
    destinations, first_events = _destinations(scorer.loaded)
    top = min(options.top, len(destinations))
    checked = _recall_sample(len(rows.src), len(destinations), options)[group.share(len(rows.src))]
    logits, nodes, recall = torch.full((len(src), top), -torch.inf), src.new_zeros(len(src), top), []
    for part in _groups(time, scorer.advance):
        sources, moment = src[part], time[part][:1]
        if not len(pool := destinations[first_events < scorer.stream.cuts(moment)]):
            continue
        ranker = Ranker(scorer, pool, top, exclude_linked=options.exclude_linked)
        size = len(pool) if scorer.decoder else max(top, options.shortlist or len(pool))
        best = (
            ranker.shortlisted(sources, moment, size) if size < len(pool) else ranker.exact(sources, moment)
        )
        logits[part, : len(pool)], nodes[part, : len(pool)] = best.scores, pool[best.places]
        if size < len(pool) and (sample := checked[part]).any():
            found = Best(best.scores[sample], best.places[sample])
            recall.append((*recalled(found, ranker.exact(sources[sample], moment)), int(sample.sum())))
    counts = torch.tensor(recall, dtype=torch.int64).view(-1, 3)
    scores = scorer.probabilities(logits.double()).masked_fill_(logits == -torch.inf, -1)
    return _collect(group, dst=nodes, score=scores, recall=counts)


def _start(
    trained: Trained, rows: QueryRows, control: Control, nodes_a_row: int
) -> tuple[WorkerGroup, Scorer, list[Tensor]]:
    group = WorkerGroup.join(trained.config.cluster.device, trained.config.cluster.timeout)
    loaded = LoadedModel.open(trained, group.device, rows.unseen, nodes_a_row * len(rows.time) // group.size)
    scorer = Scorer(loaded, control, speaks=not group.rank)
    # On every worker, or those with early rows would wait out the last one's replay in a collective.
    scorer.prepare(torch.tensor(rows.time[-1:]))
    share = group.share(len(rows.time))
    return group, scorer, [torch.tensor(column[share]) for column in (rows.src, rows.dst, rows.time)]


def _collect(group: WorkerGroup, **answers: Tensor) -> Answers:
    """All workers' rows on rank 0, and none elsewhere."""
    for name, rows in answers.items() if group.size > 1 else ():
        counts, nothing = group.gather(len(rows)), [0] * group.size
        answers[name] = group.exchange(rows, [len(rows), *nothing[1:]], nothing if group.rank else counts)
    return {name: rows.numpy() for name, rows in answers.items()}


def _groups(time: Tensor, advance: Callable[[str, int, int], None]) -> Iterator[slice]:
    """Of rows with one time."""
    changes = 1 + np.flatnonzero(np.diff(time.numpy()))
    edges = np.union1d(np.arange(0, len(time), SOURCES_AT_ONCE), changes).tolist()
    for done, (start, stop) in enumerate(pairwise([*edges, len(time)]), 1):
        yield slice(start, stop)
        advance("recommend", done, len(edges))


def _destinations(loaded: LoadedModel) -> tuple[Tensor, Tensor]:
    """Sorted, and the event that first made each one a destination."""

    def build(folder: Path) -> None:
        np.save(folder / "firsts.npy", np.stack(np.unique(loaded.graph.dst, return_index=True)))

    key = {"kind": "first arrivals", "graph": loaded.graph.fingerprint}
    nodes, events = torch.from_numpy(loaded.cache.arrays(key, build)["firsts"])
    return nodes, events


def _recall_sample(rows: int, destinations: int, options: RecommendOptions) -> Tensor:
    count = options.recall_rows
    if count is None:
        count = max(1, min(_RECALL_ROWS, _RECALL_PAIRS // destinations))
    return keyed_integers(torch.arange(rows)).argsort().argsort() < count
