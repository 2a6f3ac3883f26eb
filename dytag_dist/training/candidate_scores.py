"""A model's scores of some events against some candidates, by the cheapest way that it offers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dytag_dist.graph.queries import Queries
from dytag_dist.models.base import Model, NodeModel, Output
from dytag_dist.models.inputs import EVALUATION_EPOCH, prepare_inputs
from dytag_dist.models.layers.basic import take
from dytag_dist.models.layers.decoder import PairDecoder
from dytag_dist.store.memory import NodeMemory
from dytag_dist.store.transfers import moved
from dytag_dist.tasks.ranking import Candidates, Ranking
from dytag_dist.training.passes import pairs_at_once
from dytag_dist.training.workspace import Workspace

_CPU_TILE, _DEVICE_TILE = 1 << 17, 1 << 25  # floats of the decoder's hidden layer; a CPU's stay in its cache
_MOST_SCORES = 1 << 22


def candidate_scorer(workspace: Workspace, ranking: Ranking) -> "PairScorer":
    """A collective."""
    pairs = pairs_at_once(workspace, ranking.catalogue)
    if ranking.is_whole and workspace.model.independent and separate_decoder(workspace.model):
        return EmbeddingScorer(workspace, ranking, pairs)
    return PairScorer(workspace, ranking, pairs)


@dataclass(frozen=True)
class PairScorer:
    """Runs the model on every pair."""

    workspace: Workspace
    ranking: Ranking
    pairs: int  # that fit in one pass of the model

    @property
    def columns(self) -> int:
        """The most candidates of an event in one pass, beside its true one."""
        return min(self.ranking.width, self.pairs - 1)

    def parts(self, events: Tensor, columns: int) -> list[Tensor]:
        """Runs of events that fit in one pass with so many candidates each."""
        return list(events.split(max(1, self.pairs // (1 + columns))))

    def scores(self, candidates: Candidates, memory: NodeMemory | None) -> Tensor:
        """[events, 1 + width] on the device, the true node's first. Writes nothing. A collective."""
        nodes, times = candidates.nodes, self.workspace.stream.time[candidates.events]
        if self.ranking.end == "destination":
            asked = (candidates.askers, nodes, times)
        else:
            askers, times = (each.repeat_interleave(nodes.shape[1]) for each in (candidates.askers, times))
            asked = (nodes.flatten(), askers[:, None], times)
        logits = self._run(Queries.of(*asked, share_columns=self.workspace.model.independent), memory).logits
        assert logits is not None
        return logits[..., 0].reshape(nodes.shape)

    def _run(self, queries: Queries, memory: NodeMemory | None) -> Output:
        workspace, seed = self.workspace, self.workspace.config.train.seed
        model, stream, tables = workspace.model, workspace.stream, workspace.tables
        return prepare_inputs(model, queries, stream, tables, seed, EVALUATION_EPOCH).score(model, memory)


class EmbeddingScorer(PairScorer):
    """Embeds each candidate once for all the events of a time, and runs only the decoder on every pair."""

    def parts(self, events: Tensor, columns: int) -> list[Tensor]:
        _, lengths = self.workspace.stream.time[events].unique_consecutive(return_counts=True)
        most_times, most_events = self.pairs // (1 + columns), min(_MOST_SCORES // columns, self.pairs)
        sizes, times = [0], 0
        for length in lengths.tolist():
            if times >= most_times or (times and sizes[-1] + length > most_events):
                sizes, times = [*sizes, 0], 0
            sizes[-1], times = sizes[-1] + length, times + 1
        return [part for run in events.split(sizes) for part in run.split(max(1, most_events))]

    def scores(self, candidates: Candidates, memory: NodeMemory | None) -> Tensor:
        times, count = self.workspace.stream.time[candidates.events], len(candidates.events)
        distinct, moments = times.unique_consecutive(return_inverse=True)
        others, width = candidates.others[0], candidates.others.shape[1]
        nodes = torch.cat([candidates.askers, candidates.true, others.repeat(len(distinct))])
        when = torch.cat([times, times, distinct.repeat_interleave(width)])
        queries = Queries.of(nodes, nodes[:, None], when)
        embeddings = self._run(queries, memory).embeddings
        decoder = separate_decoder(self.workspace.model)
        assert embeddings is not None and decoder is not None
        slots, moments = (moved(each, embeddings.device) for each in (queries.src.queries[:, 0], moments))
        maps = (decoder.source, decoder.destination)
        asking, ranked = maps if self.ranking.end == "destination" else maps[::-1]
        askers, mapped = asking(take(embeddings, slots[:count])), ranked(take(embeddings, slots[count:]))
        true, by_time = mapped[:count, None], mapped[count:].view(len(distinct), width, -1)
        rows = max(1, (_CPU_TILE if embeddings.is_cpu else _DEVICE_TILE) // by_time[0].numel())
        scores = []
        for start in range(0, count, rows):
            part = slice(start, start + rows)
            theirs = by_time.expand(len(true[part]), -1, -1) if len(by_time) == 1 else by_time[moments[part]]
            # In one product with its rivals, the true node rounds as they do, and so ties stay ties.
            scores.append(decoder.join(askers[part, None], torch.cat([true[part], theirs], dim=1))[..., 0])
        return torch.cat(scores)


def separate_decoder(model: Model) -> PairDecoder | None:
    """If a pair's score follows from two embeddings, each of which serves all pairs."""
    if isinstance(model, NodeModel) and type(model).forward is NodeModel.forward:
        return model.decoder if type(model.decoder) is PairDecoder else None
    return None
