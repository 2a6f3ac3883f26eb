"""What each worker runs. It answers a stretch of the rows in time order, and sends its answers to rank 0."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from dytag_dist.distributed.control import Control
from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.graph.hashing import keyed_integers
from dytag_dist.inference.best import Best
from dytag_dist.inference.catalogue import Catalogue
from dytag_dist.inference.ranking import ASKERS_AT_ONCE, Ranker, recalled
from dytag_dist.inference.scorer import Scorer
from dytag_dist.inference.trained import LoadedModel, Trained
from dytag_dist.inference.unseen import UnseenInputs

Answers = dict[str, np.ndarray]
_RECALL_ROWS, _RECALL_PAIRS = 20, 100_000  # by default recall is measured on what the tighter allows
_RECALL_SHARE = 0.25  # or, for a model that spreads, on so many pairs for each that the shortlists hold
_SPREAD_ASKERS = 256  # at once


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
    sources: bool = False  # whether destinations ask, and sources are ranked


@torch.no_grad()
def predict_job(trained: Trained, rows: QueryRows, every_class: bool, control: Control) -> Answers:
    """`score` and `choice` of the likeliest output; with `every_class`, also all `probabilities`."""
    group, scorer, (src, dst, time) = _start(trained, rows, control, nodes_a_row=2)
    kept = trained.checkpoint.shape.outputs if every_class else 1
    score, choice = torch.empty(len(src), dtype=torch.float64), torch.empty_like(src)
    probabilities = score.new_empty(len(src), kept)
    askers, others = (dst, src) if scorer.reverse else (src, dst)
    for part in scorer.batches(time, "predict"):
        # In float32, every logit above 17 would give a score of exactly 1.
        logits = scorer.logits(askers[part], others[part, None], time[part], reverse=scorer.reverse)[
            :, 0
        ].double()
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
    """[rows, top] `node` and `score`, which is -1 in an empty slot; and the shortlist's `recall` counts."""
    every_node = trained.history.dataset.manifest.nodes
    candidates = min(every_node, options.shortlist or every_node)
    group, scorer, (src, dst, time) = _start(trained, rows, control, nodes_a_row=candidates)
    askers = dst if options.sources else src
    catalogue = Catalogue(scorer.loaded, reverse=options.sources, exclude_linked=options.exclude_linked)
    whole, sizes = len(catalogue.nodes), catalogue.sizes(time)
    top = min(options.top, whole)
    size = whole if scorer.decoder else max(top, options.shortlist or whole)
    ranker, is_short = Ranker(scorer, catalogue, top, size), sizes > size
    checked = _recall_sample(len(rows.src), whole, size, scorer, options)[group.share(len(rows.src))]
    logits, nodes = torch.full((len(askers), top), -torch.inf), askers.new_zeros(len(askers), top)
    for part in _groups(scorer, is_short if scorer.spreads else time, "recommend"):
        if width := int(sizes[part][-1]):
            best = (ranker.shortlisted if is_short[part.start] else ranker.exact)(askers[part], time[part])
            logits[part, :width], nodes[part, :width] = best.scores, best.nodes
    sample, recall = (checked & is_short).nonzero()[:, 0], []
    for part in _groups(scorer, (is_short if scorer.spreads else time)[sample], "measuring recall"):
        own = sample[part]
        found, exact = Best(logits[own], nodes[own]), ranker.exact(askers[own], time[own])
        recall.append((*recalled(found, exact), len(own)))
    counts = torch.tensor(recall, dtype=torch.int64).view(-1, 3)
    scores = scorer.probabilities(logits.double()).masked_fill_(logits == -torch.inf, -1)
    return _collect(group, node=nodes, score=scores, recall=counts)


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


def _groups(scorer: Scorer, keys: Tensor, stage: str) -> Iterator[slice]:
    """Of consecutive rows with one key."""
    changes, most = (
        1 + np.flatnonzero(np.diff(keys.numpy())),
        _SPREAD_ASKERS if scorer.spreads else ASKERS_AT_ONCE,
    )
    edges = np.union1d(np.arange(0, len(keys), most), changes).tolist()
    for done, (start, stop) in enumerate(pairwise([*edges, len(keys)]), 1):
        yield slice(start, stop)
        scorer.advance(stage, done, len(edges))


def _recall_sample(rows: int, whole: int, listed: int, scorer: Scorer, options: RecommendOptions) -> Tensor:
    count = options.recall_rows
    if count is None:
        affordable = (
            _RECALL_SHARE * rows * listed // whole if scorer.spreads else max(1, _RECALL_PAIRS // whole)
        )
        count = min(_RECALL_ROWS, int(affordable))
    return keyed_integers(torch.arange(rows)).argsort().argsort() < count
