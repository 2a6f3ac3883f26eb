"""Where a model puts each event's true node among its rivals."""

import torch
from torch import Tensor

from dytag_dist.graph.batches import EventBatch
from dytag_dist.store.memory import NodeMemory
from dytag_dist.store.transfers import moved
from dytag_dist.tasks.ranking import Ranking, standings
from dytag_dist.training.candidate_scores import Advance, candidate_scorer
from dytag_dist.training.workspace import Workspace


class Ranks:
    """Every method is a collective."""

    def __init__(self, workspace: Workspace, ranking: Ranking, events: Tensor) -> None:
        self.ranking, self.events, self.group = ranking, events, workspace.group
        self._scorer, self._done = candidate_scorer(workspace, ranking), 0
        self._standings = moved(torch.zeros(len(events), 2, dtype=torch.int64), self.group.device)

    @torch.no_grad()
    def rank_until(self, stop: int, window: int, memory: NodeMemory | None, advance: Advance) -> None:
        """Those that are left before event `stop`. `memory` has their window open."""
        first, self._done = self._done, max(self._done, int(torch.searchsorted(self.events, stop)))
        if first == self._done:
            return
        batch = EventBatch(self.events[first : self._done], window)
        for events, block, scores in self._scorer(batch, memory, advance):
            is_rival = moved(self.ranking.is_rival(events, block), scores.device)
            row = int(torch.searchsorted(self.events, events[0]))
            self._standings[row : row + len(events)] += standings(scores, is_rival)

    def found(self) -> tuple[Tensor, Tensor]:
        """The events, and their `standings`."""
        return self.events, self.group.sum(self._standings.cpu())
