"""What the loop expects of a task."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor

from dytag_dist.config import Config
from dytag_dist.data.arrays import GraphArrays
from dytag_dist.graph.splits import Splits
from dytag_dist.graph.stream import Stream

# By slice of the events, then by measure; "events" is the slice's size.
Metrics = dict[str, dict[str, Any]]


class Task(ABC):
    measures: ClassVar[tuple[str, ...]]  # higher is better; the first selects the best weights by default
    outputs = 1  # logits for each pair

    def __init__(self, config: Config, graph: GraphArrays, stream: Stream, splits: Splits) -> None:
        self.config, self.graph, self.stream, self.splits = config, graph, stream, splits

    @abstractmethod
    def training_candidates(self, events: Tensor, epoch: int) -> Tensor:
        """[events, candidates] destinations to score, the true one first."""

    @abstractmethod
    def evaluation_candidates(self, events: Tensor, period: str) -> Tensor:
        """The same for the "validation" or "test" period."""

    def targets(self, events: Tensor) -> Tensor | None:
        """What `losses` needs beside the logits."""
        return None

    @abstractmethod
    def losses(self, logits: Tensor, targets: Tensor | None) -> Tensor:
        """One loss for each event, from [events, candidates, outputs] logits."""

    @abstractmethod
    def outcomes(self, logits: Tensor) -> Tensor:
        """The few numbers for each event that `metrics` needs."""

    @abstractmethod
    def metrics(self, events: Tensor, outcomes: Tensor) -> Metrics:
        """From the outcomes of consecutive events."""
