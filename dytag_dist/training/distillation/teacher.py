"""A frozen language model's vectors for the training events: made once, and kept in the machine's cache."""

from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from dytag_dist.data.vectors import EncoderSettings, unit_rms
from dytag_dist.distributed.coordinator import Coordinator
from dytag_dist.errors import DataError
from dytag_dist.graph.batches import as_tensor
from dytag_dist.graph.epochs import EpochSchedule
from dytag_dist.models.base import Teacher
from dytag_dist.text.dataset_encoder import folder_digest
from dytag_dist.training.workspace import Workspace

if TYPE_CHECKING:
    from dytag_dist.text.encoder import TextEncoder
    from dytag_dist.training.distillation.prompts import Prompts

PART_EVENTS = 16_384  # in one cache entry, which is the most that a stopped run loses
_BLOCK_EVENTS = 64  # that each worker reads between two looks at the others
_PROMPT_TOKENS = 512


def teacher_vectors(
    workspace: Workspace, epochs: EpochSchedule, coordinator: Coordinator
) -> Callable[[Tensor], Tensor] | None:
    """From events to their vectors, if the model has a teacher. A collective."""
    teacher, train, schedule = workspace.model.teacher, workspace.config.train, epochs.schedule
    if teacher is None:
        return None
    in_order = train.groups == 1 and not epochs.shuffled
    steps = min(len(schedule), train.max_steps if train.max_steps and in_order else len(schedule))
    return TeacherVectors(
        workspace, teacher, as_tensor(schedule.events[: schedule.bounds[steps]]), coordinator
    ).of


class TeacherVectors:
    """Of the parts of the training period that hold `needed`. Making it is a collective."""

    def __init__(
        self, workspace: Workspace, teacher: Teacher, needed: Tensor, coordinator: Coordinator
    ) -> None:
        self.workspace, self.teacher, self.coordinator = workspace, teacher, coordinator
        data, events = workspace.config.data, workspace.splits.train_events
        self.dataset = workspace.dataset
        if not self.dataset.manifest.texts:
            raise DataError(
                f"{data.path} has no text for the teacher to read; import it with --text or --node-text, "
                "or set model.distillation=0"
            )
        parts = events.tensor_split(-(-len(events) // PART_EVENTS))
        self.parts = [part for part in parts if part[0] <= needed[-1] and part[-1] >= needed[0]]
        self.starts = torch.stack([part[0] for part in self.parts])
        self.done = 0
        self.vectors = [self._cached(part) for part in self.parts]
        for name in ("_encoder", "_prompts"):  # training needs their memory
            vars(self).pop(name, None)

    def of(self, events: Tensor) -> Tensor:
        """[events, width]. A filler event that training lacks gets another's."""
        vectors = torch.empty(len(events), self.teacher.width)
        numbers = (torch.searchsorted(self.starts, events, right=True) - 1).clamp(min=0)
        for number in numbers.unique().tolist():
            part, chosen = self.parts[number], numbers == number
            rows = torch.searchsorted(part, events[chosen]).clamp(max=len(part) - 1)
            vectors[chosen] = self.vectors[number][rows].float()
        return vectors

    def _cached(self, part: Tensor) -> Tensor:
        cache, key = self.workspace.cache, self._key | {"first": int(part[0]), "events": len(part)}
        title = f"{self.dataset.location}: vectors by {self.teacher.name}"

        def gone(folder: Path) -> None:
            raise LookupError

        try:
            stored = cache.arrays(key, gone)["vectors"]
        except LookupError:
            stored = None
        if any(self.workspace.group.gather(stored is None)):
            vectors = self._read(part)
            stored = cache.arrays(key, lambda at: np.save(at / "vectors.npy", vectors), title=title)[
                "vectors"
            ]
        self.done += len(part)
        return torch.from_numpy(stored)

    def _read(self, part: Tensor) -> np.ndarray:
        group, blocks, done = self.workspace.group, [], self.done
        for block in part.split(_BLOCK_EVENTS * group.size):
            states = self._encoder.encode(self._prompts.of(block[group.share(len(block))]))
            blocks += group.gather(unit_rms(states).astype(np.float32) @ self._projection)
            done += len(block)
            self.coordinator.advance("teacher", done, sum(map(len, self.parts)))
            self.coordinator.stop_if_asked()
        vectors = np.concatenate(blocks)
        # A language model's states all point much the same way; only what is left tells events apart.
        return unit_rms(vectors - vectors.mean(0))

    @cached_property
    def _key(self) -> dict[str, Any]:
        folder = Path(self.teacher.name)
        return {
            "kind": "teacher vectors",
            "graph": self.workspace.graph.fingerprint,
            "split": self.workspace.config.split.model_dump(),
            "teacher": asdict(self.teacher),
            "revision": folder_digest(folder) if folder.is_dir() else None,
        }

    @cached_property
    def _projection(self) -> np.ndarray:
        """A random one keeps angles, and bounds the cache however wide the teacher is."""
        return np.random.default_rng(0).standard_normal((self._encoder.width, self.teacher.width), np.float32)

    @cached_property
    def _encoder(self) -> "TextEncoder":
        from dytag_dist.text.encoder import TextEncoder

        settings = EncoderSettings(name=self.teacher.name, pooling="mean", max_tokens=_PROMPT_TOKENS)
        return TextEncoder(settings, device=self.workspace.group.device.type)

    @cached_property
    def _prompts(self) -> "Prompts":
        from dytag_dist.training.distillation.prompts import Prompts

        return Prompts(self.dataset, self.workspace.train_stream, self.teacher.neighbors)
