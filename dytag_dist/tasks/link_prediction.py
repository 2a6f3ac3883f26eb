"""Tell each event's destination from a false one."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dytag_dist.data.cache import MachineCache
from dytag_dist.graph.batches import as_tensor
from dytag_dist.graph.hashing import keyed_integers
from dytag_dist.graph.negatives import PastPairs, uniform_negatives
from dytag_dist.models.inputs import EVALUATION_EPOCH
from dytag_dist.tasks.base import ExtraPairs, Extras, Metrics, Task
from dytag_dist.tasks.metrics import BINARY_METRICS, RANKING_METRICS, binary_metrics, ranking_metrics
from dytag_dist.tasks.ranking import Ranking
from dytag_dist.tasks.slices import event_slices


class LinkPrediction(Task):
    measures = BINARY_METRICS + RANKING_METRICS

    def conditions(self) -> dict[str, Any]:
        ranking = {"candidates": self._ranking.count} if self._ranking.is_asked_for else {}
        return {"negatives": self.config.eval.negatives, **ranking}

    def training_candidates(self, events: Tensor, epoch: int) -> Tensor:
        draws = keyed_integers(self.config.train.seed, epoch, events)
        return self._with_negative(events, self.splits.train_destinations, draws)

    def evaluation_candidates(self, events: Tensor, period: str) -> Tensor:
        draws = self._evaluation_draws(events)
        candidates = self._with_negative(events, self.splits.destinations, draws)
        if not self.config.rules.inductive_negatives:
            return candidates
        # A third column serves the inductive slices. Elsewhere it repeats the second, which costs nothing.
        negatives = candidates[:, 1].clone()
        inductive = event_slices(events, self.stream, self.splits)["inductive"]
        negatives[inductive] = uniform_negatives(self._inductive_destinations[period], draws[inductive])
        return torch.cat([candidates, negatives[:, None]], dim=1)

    def extra_pairs(self, events: Tensor, period: str, *, selecting: bool) -> dict[str, ExtraPairs]:
        extras = {}
        if self.config.eval.negatives != "random":
            pairs = partial(self.past_negatives, period=period)
            extras["negatives"] = ExtraPairs(
                events,
                width=1,
                sources=lambda events: pairs(events)[:, 0],
                candidates=lambda events: pairs(events)[:, 1:],
                outcomes=lambda logits, _: logits[:, 0, 0],
            )
        if self._ranking.selects if selecting else self._ranking.is_asked_for:
            extras["ranks"] = self._ranking.pairs(events)
        return extras

    def past_negatives(self, events: Tensor, period: str) -> Tensor:
        """[events, 2] false pairs: historical or inductive ones, and a random one where there is none yet."""
        src, dst, draws = self.stream.src, self.stream.dst, self._evaluation_draws(events)
        since = self.splits.periods[period].start if self.config.eval.negatives == "inductive" else 0
        earlier = self._past_pairs.draw(events, draws, since)
        random = torch.stack(
            [src[events], uniform_negatives(self.splits.destinations, draws, dst[events])], 1
        )
        return torch.where(earlier[:, None] >= 0, torch.stack([src[earlier], dst[earlier]], 1), random)

    def losses(self, logits: Tensor, targets: Tensor | None) -> Tensor:
        return (F.softplus(-logits[:, 0, 0]) + F.softplus(logits[:, 1, 0])) / 2

    @staticmethod
    def probabilities(logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def outcomes(self, logits: Tensor) -> Tensor:
        return logits[..., 0]

    def metrics(self, events: Tensor, outcomes: Tensor, extras: Extras | None = None) -> Metrics:
        extras, metrics = extras or {}, {}
        if "negatives" in extras:
            outcomes = torch.stack([outcomes[:, 0], extras["negatives"][1]], dim=1)
        for name, mask in event_slices(events, self.stream, self.splits).items():
            scores = outcomes[mask].numpy()
            negatives = scores[:, 1 if name == "transductive" else -1]
            metrics[name] = {**self._measure(scores[:, 0], negatives), "events": len(scores)}
        if "ranks" in extras:
            ranked, standings = extras["ranks"]
            for name, mask in event_slices(ranked, self.stream, self.splits).items():
                figures = ranking_metrics(*standings[mask].numpy().T) if mask.any() else {}
                metrics[name] |= {**figures, "ranked_events": int(mask.sum())}
        return metrics

    def _measure(self, positive: np.ndarray, negative: np.ndarray) -> dict[str, float]:
        if not len(positive):
            return {}
        size = self.config.train.batch_size if self.config.rules.averages_batches else len(positive)
        parts = [
            binary_metrics(positive[start : start + size], negative[start : start + size])
            for start in range(0, len(positive), size)
        ]
        return {name: float(np.mean([part[name] for part in parts])) for name in BINARY_METRICS}

    def _with_negative(self, events: Tensor, pool: Tensor, draws: Tensor) -> Tensor:
        true = self.stream.dst[events]
        avoided = true if self.config.rules.avoids_true_destination else None
        return torch.stack([true, uniform_negatives(pool, draws, avoided)], dim=1)

    def _evaluation_draws(self, events: Tensor) -> Tensor:
        return keyed_integers(self.config.split.seed, EVALUATION_EPOCH, events)

    @cached_property
    def _past_pairs(self) -> PastPairs:
        return PastPairs(self.graph, MachineCache(self.config.cache))

    @cached_property
    def _ranking(self) -> Ranking:
        return Ranking(self.config, self.graph, self.splits)

    @cached_property
    def _inductive_destinations(self) -> dict[str, Tensor]:
        pools = {}
        for period in ("validation", "test"):
            events = as_tensor(self.splits.periods[period])
            inductive = event_slices(events, self.stream, self.splits)["inductive"]
            pools[period] = self.stream.dst[events[inductive]].unique()
        return pools
