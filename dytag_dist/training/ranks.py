"""Ranking a period's events, in passes of bounded size that the workers take in turn."""

from collections.abc import Iterator
from itertools import islice, product

import torch
from torch import Tensor

from dytag_dist.store.memory import NodeMemory
from dytag_dist.store.transfers import moved
from dytag_dist.tasks.ranking import standings
from dytag_dist.training.candidate_scores import PairScorer


class Ranks:
    """A pass is some events against a block of their candidates. Every method is a collective."""

    def __init__(self, scorer: PairScorer, events: Tensor) -> None:
        self.scorer, self.ranking, self.group = scorer, scorer.ranking, scorer.workspace.group
        self.events, self._done = events, 0
        self._standings = moved(torch.zeros(len(events), 2, dtype=torch.int64), self.group.device)

    def rank_until(self, stop: int, memory: NodeMemory | None) -> Iterator[tuple[int, int]]:
        """Those left before event `stop`, for which `memory` is right. Yields steps done, and their total."""
        first, self._done = self._done, max(self._done, int(torch.searchsorted(self.events, stop)))
        if first == self._done:
            return
        width, events, workers = self.ranking.width, self.events[first : self._done], self.group.size
        count = -(-width // self.scorer.columns)
        parts = self.scorer.parts(events, -(-width // count))
        count = min(width, max(count, workers // len(parts)))  # so that a few events still occupy all
        blocks = [slice(width * block // count, width * (block + 1) // count) for block in range(count)]
        own, steps = (
            islice(product(parts, blocks), self.group.rank, None, workers),
            -(-len(parts) * count // workers),
        )
        for step in range(1, steps + 1):
            self._rank(next(own, None), events[:1], memory)
            yield step, steps

    def found(self) -> tuple[Tensor, Tensor]:
        """The events, and their `standings`."""
        return self.events, self.group.sum(self._standings.cpu())

    @torch.no_grad()
    def _rank(self, work: tuple[Tensor, slice] | None, filler: Tensor, memory: NodeMemory | None) -> None:
        """A worker without work still joins the others' exchanges."""
        candidates = self.ranking.candidates(*work or (filler, slice(1)))
        scores = self.scorer.scores(candidates, memory)
        if work:
            row = int(torch.searchsorted(self.events, candidates.events[0]))
            found = standings(scores, moved(candidates.is_rival, scores.device))
            self._standings[row : row + len(found)] += found
