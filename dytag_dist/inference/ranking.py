"""The best destinations for some sources at one time."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from dytag_dist.inference.best import Best
from dytag_dist.inference.scorer import Scorer
from dytag_dist.inference.shortlist import prior_scores
from dytag_dist.models.layers.decoder import PairDecoder

SOURCES_AT_ONCE = 4096
_SCORES_AT_ONCE = 1 << 22
_CPU_TILE, _DEVICE_TILE = 1 << 17, 1 << 25  # floats of the decoder's hidden layer; a CPU's stay in its cache


class Ranker:
    """Destinations are known by their place in the sorted `pool`. Every `time` is a tensor of one."""

    def __init__(self, scorer: Scorer, pool: Tensor, top: int, *, exclude_linked: bool) -> None:
        self.scorer, self.pool, self.top, self.exclude_linked = scorer, pool, top, exclude_linked

    def exact(self, sources: Tensor, time: Tensor) -> Best:
        """Scores every destination, a block at a time."""
        scorer, (rows, excluded) = self.scorer, self._excluded(sources, time)
        score = self._from_embeddings(sources, time) if scorer.decoder else None
        best = Best(torch.empty(len(sources), 0), torch.empty(len(sources), 0, dtype=torch.int64))
        size = max(1, min(scorer.batch_size, _SCORES_AT_ONCE // len(sources)))
        blocks = torch.arange(len(self.pool)).split(size)
        for done, places in enumerate(blocks, 1):
            nodes = self.pool[places]
            scores = score(nodes) if score else self._pairs(sources, nodes.expand(len(sources), -1), time)
            inside = slice(*torch.searchsorted(excluded, places[[0, -1]] + torch.arange(2)).tolist())
            scores[rows[inside], excluded[inside] - places[0]] = -torch.inf
            best = best.merged(Best.of(scores, places, self.top), self.top)
            scorer.advance("destinations", done, len(blocks))
        return best

    def shortlisted(self, sources: Tensor, time: Tensor, size: int) -> Best:
        """Scores only the `size` destinations that the graph alone makes most likely."""
        found = []
        for part in sources.split(max(1, _SCORES_AT_ONCE // len(self.pool))):
            priors = prior_scores(self.scorer.stream, part, time, self.pool)
            priors[self._excluded(part, time)] = -torch.inf
            listed = Best.of(priors, torch.arange(len(self.pool)), size)
            scores = self._pairs(part, self.pool[listed.places], time)
            found.append(
                Best.of(scores.masked_fill(listed.scores.isinf(), -torch.inf), listed.places, self.top)
            )
        return Best(torch.cat([best.scores for best in found]), torch.cat([best.places for best in found]))

    def _pairs(self, sources: Tensor, candidates: Tensor, time: Tensor) -> Tensor:
        scorer, ends = self.scorer, (sources.repeat_interleave(candidates.shape[1]), candidates.flatten())
        batches = list(zip(*(end.split(scorer.batch_size) for end in ends), strict=True))
        scores = []
        for done, (src, dst) in enumerate(batches, 1):
            scores.append(scorer.logits(src, dst[:, None], time.expand(len(src)))[:, 0, 0])
            scorer.advance("pairs", done, len(batches))
        return torch.cat(scores).view(candidates.shape).float()

    def _from_embeddings(self, sources: Tensor, time: Tensor) -> Callable[[Tensor], Tensor]:
        scorer, decoder = self.scorer, self.scorer.decoder
        assert decoder is not None

        def embed(nodes: Tensor) -> Tensor:
            return scorer.embeddings(nodes, time.expand(len(nodes)))

        score = partial(_all_pairs, decoder, decoder.source(embed(sources)))
        return lambda nodes: score(decoder.destination(embed(nodes)))

    def _excluded(self, sources: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        """Rows of `sources` and places to leave out, ordered by place."""
        stream = self.scorer.stream
        events, counts = stream.index.listed(
            sources, stream.cuts(time), len(stream.src) * self.exclude_linked
        )
        rows = torch.repeat_interleave(counts)
        outgoing = stream.src[events] == sources[rows]
        # A source is offered to itself only once it has made a self-loop.
        own = torch.isin(sources, self.pool).nonzero()[:, 0]
        if len(own):
            own = own[stream.first_meetings(sources[own], sources[own], time) < 0]
        places, order = torch.searchsorted(
            self.pool, torch.cat([stream.dst[events[outgoing]], sources[own]])
        ).sort()
        return torch.cat([rows[outgoing], own])[order], places


def _all_pairs(decoder: PairDecoder, src: Tensor, dst: Tensor) -> Tensor:
    rows = max(1, (_CPU_TILE if src.is_cpu else _DEVICE_TILE) // dst.numel())
    return torch.cat([decoder.join(part[:, None], dst)[..., 0] for part in src.split(rows)]).cpu()


def recalled(found: Best, exact: Best) -> tuple[int, int]:
    """How many of the exact best were found, and how many there are. One that ties with them counts too."""
    real = exact.scores.isfinite()
    least = exact.scores.masked_fill(~real, torch.inf).amin(1, keepdim=True)
    same = (found.places[:, :, None] == exact.places[:, None]).any(2)
    return int(((same | (found.scores >= least)) & found.scores.isfinite()).sum()), int(real.sum())
