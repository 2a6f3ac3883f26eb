"""Rank each event's destination among sampled false ones."""

from functools import cached_property

import torch
from torch import Tensor

from dytag_dist.config import Config
from dytag_dist.data.arrays import GraphArrays
from dytag_dist.data.cache import MachineCache
from dytag_dist.graph.hashing import keyed_integers
from dytag_dist.graph.negatives import Rivals
from dytag_dist.graph.splits import Splits
from dytag_dist.tasks.base import ExtraPairs
from dytag_dist.tasks.metrics import RANKING_METRICS

_DEFAULT_CANDIDATES = 100
_RIVALS, _SAMPLE = -2, -3  # keys that no epoch has


class Ranking:
    def __init__(self, config: Config, graph: GraphArrays, splits: Splits) -> None:
        self.config, self.graph, self.splits = config, graph, splits
        self.selects = str(config.eval.metric).rpartition(".")[2] in RANKING_METRICS
        self.is_asked_for = bool(self.selects or config.eval.candidates or config.eval.ranked_events)
        self.count = min(config.eval.candidates or _DEFAULT_CANDIDATES, max(1, len(splits.destinations) - 1))

    def pairs(self, events: Tensor) -> ExtraPairs:
        shuffled = events[keyed_integers(self.config.split.seed, _SAMPLE, events).argsort()]
        sample = shuffled[: self.config.eval.ranked_events].sort().values
        return ExtraPairs(sample, 1 + self.count, self.candidates, standings)

    def candidates(self, events: Tensor) -> Tensor:
        """The true destination first, and again in each slot that has no rival."""
        true = torch.from_numpy(self.graph.dst)[events, None]
        draws = keyed_integers(self.config.split.seed, _RIVALS, events)
        rivals = self._rivals.draw(events, draws, self.count)
        return torch.cat([true, torch.where(rivals < 0, true, rivals)], dim=1)

    @cached_property
    def _rivals(self) -> Rivals:
        cache = MachineCache(self.config.cache)
        return Rivals(self.graph, self.splits.destinations, self.config.split.seed, cache)


def standings(logits: Tensor, candidates: Tensor) -> Tensor:
    """[events, 2]: how many rivals beat the true destination, and how many tie with it. NaN never wins."""
    scores, is_rival = logits[..., 0], candidates != candidates[:, :1]
    above, tied = ~(scores <= scores[:, :1]), scores == scores[:, :1]
    return torch.stack([(above & is_rival).sum(1), (tied & is_rival).sum(1)], dim=1)
