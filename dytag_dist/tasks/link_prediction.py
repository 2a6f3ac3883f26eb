"""Tell each event's destination, or its source, from false ones."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dytag_dist.data.cache import MachineCache
from dytag_dist.graph.batches import as_tensor
from dytag_dist.graph.hashing import keyed_integers
from dytag_dist.graph.negatives import PastPairs, uniform_negatives
from dytag_dist.graph.queries import Questions
from dytag_dist.graph.splits import distinct_nodes
from dytag_dist.models.inputs import EVALUATION_EPOCH
from dytag_dist.tasks.base import ExtraPairs, Findings, Metrics, Task
from dytag_dist.tasks.metrics import (
    BINARY_METRICS,
    RANKING_METRICS,
    auc_terms,
    binary_metrics,
    ranking_metrics,
    ranking_terms,
)
from dytag_dist.tasks.ranking import Ranking, asks_for_ranks, ranked_ends, selects_by_rank
from dytag_dist.tasks.slices import is_inductive
from dytag_dist.tasks.training_negatives import TrainingNegatives


class LinkPrediction(Task):
    measures = BINARY_METRICS + RANKING_METRICS
    has_rules = True

    def conditions(self) -> dict[str, Any]:
        found: dict[str, Any] = {"negatives": self.config.eval.negatives, "rank": self.config.task.rank}
        rankings = self.rankings(selecting=False)
        for ranking in rankings[:1]:
            whole = {"candidates": "all", "catalogue": ranking.width}
            found |= whole if ranking.is_whole else {"candidates": ranking.width}
            found["exclude_linked"] = self.config.eval.exclude_linked
        if len(rankings) > 1:
            found["source_candidates"] = rankings[1].width
        return found

    def training_candidates(self, events: Tensor, epoch: int) -> Questions:
        return self._negatives.questions(events, epoch)

    def evaluation_candidates(self, events: Tensor, period: str) -> Questions | Tensor:
        draws, true = self._evaluation_draws(events), self._ranked[events]
        avoided = true if self.config.rules.avoids_true_destination else None
        columns = [true, uniform_negatives(self._pool, draws, avoided)]
        if self.config.rules.inductive_negatives:
            # A third column serves the inductive slices. Elsewhere it repeats the second, at no cost.
            columns.append(columns[1].clone())
            inductive = is_inductive(events, self.stream, self.splits)
            columns[2][inductive] = uniform_negatives(self._inductive_pools[period], draws[inductive])
        candidates = torch.stack(columns, dim=1)
        return Questions.of(self.stream.dst[events], candidates, True) if self._reverse else candidates

    def extra_pairs(self, period: str) -> dict[str, ExtraPairs]:
        if self.config.eval.negatives == "random":
            return {}
        pairs = partial(self.past_negatives, period=period)
        return {"negatives": ExtraPairs(lambda each: pairs(each)[:, 0], lambda each: pairs(each)[:, 1:])}

    def rankings(self, *, selecting: bool) -> list[Ranking]:
        return self._rankings if (selects_by_rank if selecting else asks_for_ranks)(self.config) else []

    def past_negatives(self, events: Tensor, period: str) -> Tensor:
        """[events, 2] false pairs: historical or inductive ones, and a random one where there is none yet."""
        src, dst, draws = self.stream.src, self.stream.dst, self._evaluation_draws(events)
        since = self.splits.periods[period].start if self.config.eval.negatives == "inductive" else 0
        earlier = self._past_pairs.draw(events, draws, since)
        false = uniform_negatives(self._pool, draws, self._ranked[events])
        random = torch.stack([false, dst[events]] if self._reverse else [src[events], false], 1)
        return torch.where(earlier[:, None] >= 0, torch.stack([src[earlier], dst[earlier]], 1), random)

    def losses(self, logits: Tensor, targets: Tensor | None) -> Tensor:
        return self._negatives.objective.losses(logits[..., 0], targets)

    @staticmethod
    def probabilities(logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def outcomes(self, logits: Tensor) -> Tensor:
        return logits[..., 0]

    def metrics(self, found: Findings) -> Metrics:
        metrics: Metrics = {}
        for name, mask in self.slices(found.events).items():
            positive, negative = (scores[mask.numpy()] for scores in _scores(found, name))
            metrics[name] = {**self._measure(positive, negative), "events": len(positive)}
            if found.ranks:
                ranks = torch.cat([values[mask[events - found.events[0]]] for events, values in found.ranks])
                figures = ranking_metrics(*ranks.numpy().T) if len(ranks) else {}
                metrics[name] |= {**figures, "ranked_events": len(ranks)}
        return metrics

    def terms(self, found: Findings) -> dict[str, np.ndarray]:
        terms = {"auc": auc_terms(*_scores(found, "transductive"))}
        if any(len(events) for events, _ in found.ranks):
            terms |= ranking_terms(*torch.cat([values for _, values in found.ranks]).numpy().T)
        return terms

    def _measure(self, positive: np.ndarray, negative: np.ndarray) -> dict[str, float]:
        if not len(positive):
            return {}
        size = self.config.train.batch_size if self.config.rules.averages_batches else len(positive)
        parts = [
            binary_metrics(positive[start : start + size], negative[start : start + size])
            for start in range(0, len(positive), size)
        ]
        return {name: float(np.mean([part[name] for part in parts])) for name in BINARY_METRICS}

    @property
    def _reverse(self) -> bool:
        """Whether the false pair behind AP has another source, and not another destination."""
        return self.config.task.rank == "source"

    @property
    def _ranked(self) -> Tensor:
        return self.stream.src if self._reverse else self.stream.dst

    @cached_property
    def _pool(self) -> Tensor:
        return torch.from_numpy(distinct_nodes(self.graph.src)) if self._reverse else self.splits.destinations

    def _evaluation_draws(self, events: Tensor) -> Tensor:
        return keyed_integers(self.config.split.seed, EVALUATION_EPOCH, events)

    @cached_property
    def _negatives(self) -> TrainingNegatives:
        stream = self.splits.for_training(self.stream)
        return TrainingNegatives(self.config, self.graph, stream, self.splits)

    @cached_property
    def _past_pairs(self) -> PastPairs:
        return PastPairs(self.graph, MachineCache(self.config.cache))

    @cached_property
    def _rankings(self) -> list[Ranking]:
        return [Ranking(self.config, self.graph, self.stream, end) for end in ranked_ends(self.config)]

    @cached_property
    def _inductive_pools(self) -> dict[str, Tensor]:
        pools = {}
        for period in ("validation", "test"):
            events = as_tensor(self.splits.periods[period])
            inductive = is_inductive(events, self.stream, self.splits)
            pools[period] = self._ranked[events[inductive]].unique()
        return pools


def _scores(found: Findings, part: str) -> tuple[np.ndarray, np.ndarray]:
    """Of each event's true pair, and of the false one that this slice sets against it."""
    own_column = part in ("inductive", "unseen")
    negatives = found.extras.get("negatives", found.outcomes[:, 1:])[:, -1 if own_column else 0]
    return found.outcomes[:, 0].numpy(), negatives.numpy()
