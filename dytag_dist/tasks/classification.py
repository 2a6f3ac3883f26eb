"""Predict each event's label from what came before it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor, from_numpy

from dytag_dist.config import Config
from dytag_dist.data.arrays import GraphArrays
from dytag_dist.data.manifest import Manifest
from dytag_dist.errors import ConfigError, DataError
from dytag_dist.graph.splits import Splits
from dytag_dist.graph.stream import Stream
from dytag_dist.tasks.base import Findings, Metrics, Task
from dytag_dist.tasks.metrics import CLASS_METRICS, class_metrics

_UNLABELLED = -1


class EdgeClassification(Task):
    """An event without a label is history, and counts in no loss and no figure."""

    measures: ClassVar[tuple[str, ...]] = CLASS_METRICS

    def __init__(self, config: Config, graph: GraphArrays, stream: Stream, splits: Splits) -> None:
        super().__init__(config, graph, stream, splits)
        self.classes, self.outputs = graph.classes, len(graph.classes)
        self.labels = from_numpy(graph.label)

    @classmethod
    def check(cls, config: Config, dataset: Manifest) -> None:
        super().check(config, dataset)
        keys = {"negatives", "candidates", "ranked_events", "exclude_linked"}
        if given := config.eval.model_dump(include=keys, exclude_defaults=True):
            raise ConfigError(f"eval.{next(iter(given))} is for link prediction, not {config.task.name}")
        if config.task.rank != "destination":
            raise ConfigError(f"task.rank is for link prediction, not {config.task.name}")
        given = config.train.model_dump(include={"negatives", "negative_count", "loss"}, exclude_none=True)
        if given and not cls.has_frozen_encoder:
            raise ConfigError(f"train.{next(iter(given))} is for link prediction, not {config.task.name}")
        classes = dataset.classes
        if len(classes) < 2:
            found = f"only the label {classes[0]!r}" if classes else "no labels"
            raise DataError(
                f"{config.task.name} needs two classes or more, and {config.data.path} has {found}; "
                "import it with --label COLUMN"
            )

    def has_yet_to_learn(self, figures: Mapping[str, Any], best: Mapping[str, Any]) -> bool:
        """On skewed labels a model gives the commonest class for some epochs, and only an AUC moves."""
        if str(self.config.eval.metric).rpartition(".")[2] not in CLASS_METRICS:
            return False
        return figures["f1"] == figures["majority_f1"] or best["f1"] <= best["majority_f1"]

    def training_candidates(self, events: Tensor, epoch: int) -> Tensor:
        return self.stream.dst[events, None]

    def evaluation_candidates(self, events: Tensor, period: str) -> Tensor:
        return self.stream.dst[events, None]

    def targets(self, events: Tensor) -> Tensor:
        return self.labels[events].long()

    def losses(self, logits: Tensor, targets: Tensor | None) -> Tensor:
        assert targets is not None
        losses = F.cross_entropy(logits[:, 0], targets, reduction="none", ignore_index=_UNLABELLED)
        # So that sparse labels weigh as much against a model's penalties as dense ones.
        return losses * (len(self.splits.train_events) / int(self._training_counts.sum()))

    @staticmethod
    def probabilities(logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def outcomes(self, logits: Tensor) -> Tensor:
        return logits[:, 0].argmax(1)

    def metrics(self, found: Findings) -> Metrics:
        labels, outcomes, metrics = self.labels[found.events], found.outcomes, {}
        for name, mask in self.slices(found.events).items():
            chosen = mask & (labels != _UNLABELLED)
            figures = self._measure(labels[chosen].numpy(), outcomes[chosen].numpy()) if chosen.any() else {}
            metrics[name] = {**figures, "events": int(chosen.sum())}
        return metrics

    def _measure(self, labels: np.ndarray, outcomes: np.ndarray) -> dict[str, float]:
        majority = class_metrics(labels, np.full_like(labels, self._training_counts.argmax()))
        beside = {f"majority_{name}": majority[name] for name in ("f1", "precision", "accuracy")}
        return class_metrics(labels, outcomes) | beside

    @cached_property
    def _training_counts(self) -> np.ndarray:
        labels = self.labels[self.splits.train_events].numpy()
        counts = np.bincount(labels[labels != _UNLABELLED], minlength=self.outputs)
        if np.count_nonzero(counts) < 2:
            raise DataError(
                f"{self.config.task.name} needs two classes or more, and the training period has "
                f"{np.count_nonzero(counts)}; raise split.train, or label earlier events"
            )
        return counts
