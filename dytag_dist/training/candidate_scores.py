"""A model's scores of some events against their candidates, in passes of bounded size."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from dytag_dist.graph.batches import EventBatch
from dytag_dist.graph.queries import Queries, Questions
from dytag_dist.models.base import Model, NodeModel, Output
from dytag_dist.models.layers.basic import take
from dytag_dist.models.layers.decoder import PairDecoder, tile_rows
from dytag_dist.store.memory import NodeMemory
from dytag_dist.tasks.ranking import Ranking
from dytag_dist.training.passes import pairs_at_once
from dytag_dist.training.workspace import Workspace

_MOST_SCORES = 1 << 22
_MOST_COLUMNS = 1 << 14  # of a pass, whose rows then share the reading of those candidates

# Consecutive ones of the events, a block of the ranking's columns, and [events, 1 + block] scores on the
# device, the true node's first.
Scored = tuple[Tensor, slice, Tensor]
Advance = Callable[[int, int], None]  # with the passes done, and their total; a collective


class CandidateScorer(Protocol):
    def __call__(self, batch: EventBatch, memory: NodeMemory | None, advance: Advance) -> Iterator[Scored]:
        """This worker's part of the scores. Writes nothing to `memory`. A collective."""


def candidate_scorer(workspace: Workspace, ranking: Ranking) -> CandidateScorer:
    """The cheapest that the model allows. A collective."""
    passes = Passes(workspace, ranking, pairs_at_once(workspace, ranking.catalogue))
    if ranking.is_whole and workspace.model.independent and (decoder := separate_decoder(workspace.model)):
        return partial(_from_embeddings, passes, decoder)
    return partial(_from_pairs, passes)


@dataclass(frozen=True)
class Passes:
    """Runs the model on rows of candidates. Workers divide the rows or, if long or few, each row."""

    workspace: Workspace
    ranking: Ranking
    pairs: int  # that fit in one pass of one worker

    def over(
        self,
        rows: EventBatch,
        nodes: Callable[
            [slice, Tensor], Questions | Tensor
        ],  # for a block of columns and some rows, and `extra` more
        extra: int,
        memory: NodeMemory | None,
        advance: Advance,
    ) -> Iterator[tuple[Tensor, slice, Queries, Output]]:
        workspace, group, width = self.workspace, self.workspace.group, self.ranking.width
        count = math.ceil(width / _MOST_COLUMNS)
        fitting = self.pairs // (math.ceil(width / count) + extra)
        divides_rows = fitting and (len(rows.events) >= group.size or not self.ranking.is_whole)
        if divides_rows:
            parts, own = rows.events.split(fitting * group.size), range(count)
        else:  # a batch of one event is computed by every worker, as its share or as its filler
            columns = min(self.pairs - 1, _MOST_COLUMNS)
            parts, count = rows.events.split(1), math.ceil(width / columns / group.size) * group.size
            own = range(group.rank, count, group.size)
        blocks = [slice(width * block // count, width * (block + 1) // count) for block in own]
        for number, block in enumerate(blocks):
            batches = (EventBatch(part, rows.window) for part in parts)
            loaded = workspace.loader(partial(nodes, block)).over(batches, memory)
            for done, inputs in enumerate(loaded, 1 + number * len(parts)):
                output = inputs.score(workspace.model)
                if len(events := inputs.events if divides_rows else inputs.batch.events):
                    yield events, block, inputs.queries, output
                advance(done, len(blocks) * len(parts))


def _from_pairs(
    passes: Passes, batch: EventBatch, memory: NodeMemory | None, advance: Advance
) -> Iterator[Scored]:
    ranking = passes.ranking

    def nodes(block: slice, events: Tensor) -> Questions:
        return Questions.of(ranking.asking[events], ranking.nodes(events, block), ranking.end == "source")

    for events, block, _, output in passes.over(batch, nodes, 1, memory, advance):
        assert output.logits is not None
        yield events, block, output.logits[..., 0]


def _from_embeddings(
    passes: Passes, decoder: PairDecoder, batch: EventBatch, memory: NodeMemory | None, advance: Advance
) -> Iterator[Scored]:
    """Embeds each candidate once for all the events of a time, and runs only the decoder on every pair."""
    ranking, events = passes.ranking, batch.events
    _, lengths = ranking.stream.time[events].unique_consecutive(return_counts=True)
    runs = {
        int(run[0]): run for tied in events.split(lengths.tolist()) for run in tied.split(passes.pairs // 2)
    }
    longest = max(map(len, runs.values()))
    maps = (decoder.source, decoder.destination)
    asking, ranked = maps if ranking.end == "destination" else maps[::-1]

    def nodes(block: slice, firsts: Tensor) -> Tensor:
        """The askers and true nodes go along, so that they round as their rivals do and ties stay ties."""
        slots = torch.searchsorted(events, firsts)[:, None] + torch.arange(longest)
        own = events[slots.clamp(max=len(events) - 1)]
        others = ranking.catalogue[block].expand(len(firsts), -1)
        return torch.cat([ranking.asking[own], ranking.ranked[own], others], dim=1)

    rows = EventBatch(torch.tensor(list(runs)), batch.window)
    for firsts, block, queries, output in passes.over(rows, nodes, 2 * longest, memory, advance):
        assert output.embeddings is not None
        embeddings = take(output.embeddings, queries.dst.queries)
        mapped = zip(asking(embeddings[:, :longest]), ranked(embeddings[:, longest:]), strict=True)
        for first, (askers, candidates) in zip(firsts.tolist(), mapped, strict=True):
            run, size = runs[first], max(1, _MOST_SCORES // len(candidates))
            parts = (each[: len(run)].split(size) for each in (run, askers, candidates))
            for part, its_askers, true in zip(*parts, strict=True):
                yield part, block, _all_pairs(decoder, its_askers, true, candidates[longest:])


def _all_pairs(decoder: PairDecoder, askers: Tensor, true: Tensor, others: Tensor) -> Tensor:
    rows = tile_rows(askers, 1 + others.numel())
    tiles = (
        decoder.join(part[:, None], torch.cat([own[:, None], others.expand(len(own), -1, -1)], dim=1))
        for part, own in zip(askers.split(rows), true.split(rows), strict=True)
    )
    return torch.cat(list(tiles))[..., 0]


def separate_decoder(model: Model) -> PairDecoder | None:
    """If a pair's score follows from two embeddings, each of which serves all pairs."""
    if isinstance(model, NodeModel) and type(model).forward is NodeModel.forward:
        return model.decoder if type(model.decoder) is PairDecoder else None
    return None
