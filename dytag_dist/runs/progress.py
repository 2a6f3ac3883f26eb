"""How far a run has come. A checkpoint holds this beside the tensors."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    step: int = 0
    epoch: int = 0  # from 0
    epoch_step: int = 0  # steps done in that epoch
    events: int = 0
    seconds: float = 0.0  # spent training on those events
    validations: list[dict[str, Any]] = field(default_factory=list)  # step, epoch, value, metrics, counts
    precisions: list[str] = field(default_factory=list)  # in which its steps were taken

    @property
    def precision(self) -> str | None:
        return " and ".join(self.precisions) or None

    @property
    def best_step(self) -> int | None:
        """The first step with the highest validation figure."""
        return max(self.validations, key=lambda entry: entry["value"])["step"] if self.validations else None

    @property
    def validations_since_best(self) -> int:
        best = self.best_step
        return sum(entry["step"] > best and entry.get("counts", True) for entry in self.validations)
