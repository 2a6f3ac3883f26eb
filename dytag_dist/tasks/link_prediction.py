"""Tell each event's destination from a false one."""

from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dytag_dist.graph.batches import as_tensor
from dytag_dist.graph.hashing import keyed_integers
from dytag_dist.graph.negatives import uniform_negatives
from dytag_dist.tasks.base import Metrics, Task
from dytag_dist.tasks.metrics import BINARY_METRICS, binary_metrics
from dytag_dist.tasks.slices import event_slices

_EVALUATION_EPOCH = -1


class LinkPrediction(Task):
    measures = BINARY_METRICS

    def training_candidates(self, events: Tensor, epoch: int) -> Tensor:
        draws = keyed_integers(self.config.train.seed, epoch, events)
        return self._with_negative(events, self.splits.train_destinations, draws)

    def evaluation_candidates(self, events: Tensor, period: str) -> Tensor:
        draws = keyed_integers(self.config.split.seed, _EVALUATION_EPOCH, events)
        candidates = self._with_negative(events, self.splits.destinations, draws)
        if not self._published:
            return candidates
        # A third column serves the inductive slices. Elsewhere it repeats the second, which costs nothing.
        negatives = candidates[:, 1].clone()
        inductive = event_slices(events, self.stream, self.splits)["inductive"]
        negatives[inductive] = uniform_negatives(self._inductive_destinations[period], draws[inductive])
        return torch.cat([candidates, negatives[:, None]], dim=1)

    def losses(self, logits: Tensor, targets: Tensor | None) -> Tensor:
        return (F.softplus(-logits[:, 0, 0]) + F.softplus(logits[:, 1, 0])) / 2

    def outcomes(self, logits: Tensor) -> Tensor:
        return logits[..., 0]

    def metrics(self, events: Tensor, outcomes: Tensor) -> Metrics:
        metrics = {}
        for name, mask in event_slices(events, self.stream, self.splits).items():
            scores = outcomes[mask].numpy()
            negatives = scores[:, 1 if name == "transductive" else -1]
            metrics[name] = {**self._measure(scores[:, 0], negatives), "events": len(scores)}
        return metrics

    def _measure(self, positive: np.ndarray, negative: np.ndarray) -> dict[str, float]:
        if not len(positive):
            return {}
        size = self.config.train.batch_size if self._published else len(positive)
        parts = [
            binary_metrics(positive[start : start + size], negative[start : start + size])
            for start in range(0, len(positive), size)
        ]
        return {name: float(np.mean([part[name] for part in parts])) for name in BINARY_METRICS}

    def _with_negative(self, events: Tensor, pool: Tensor, draws: Tensor) -> Tensor:
        true = self.stream.dst[events]
        return torch.stack([true, uniform_negatives(pool, draws, None if self._published else true)], dim=1)

    @property
    def _published(self) -> bool:
        return self.config.protocol == "published"

    @cached_property
    def _inductive_destinations(self) -> dict[str, Tensor]:
        pools = {}
        for period in ("validation", "test"):
            events = as_tensor(self.splits.periods[period])
            inductive = event_slices(events, self.stream, self.splits)["inductive"]
            pools[period] = self.stream.dst[events[inductive]].unique()
        return pools
