"""A frozen language model's vectors for the training events: made once, and kept in the machine's cache."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path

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
    if not workspace.data.dataset.manifest.texts:
        raise DataError(
            f"{workspace.config.data.path} has no text for the teacher to read; "
            "import it with --text or --node-text, or set model.distillation=0"
        )
    needed, events = as_tensor(schedule.events[: schedule.bounds[steps]]), workspace.splits.train_events
    parts = events.tensor_split(-(-len(events) // PART_EVENTS))
    reached = [part for part in parts if part[0] <= needed[-1] and part[-1] >= needed[0]]
    return TeacherVectors(reached, list(_cached(workspace, teacher, reached, coordinator))).of


class TeacherVectors:
    """Of some parts of the training period."""

    def __init__(self, parts: list[Tensor], vectors: list[Tensor]) -> None:
        self.parts, self.vectors = parts, vectors
        self.starts = torch.stack([part[0] for part in parts])

    def of(self, events: Tensor) -> Tensor:
        """[events, width]. A filler event that training lacks gets another's."""
        vectors = torch.empty(len(events), self.vectors[0].shape[1])
        numbers = (torch.searchsorted(self.starts, events, right=True) - 1).clamp(min=0)
        for number in numbers.unique().tolist():
            part, chosen = self.parts[number], numbers == number
            rows = torch.searchsorted(part, events[chosen]).clamp(max=len(part) - 1)
            vectors[chosen] = self.vectors[number][rows].float()
        return vectors


def _cached(
    workspace: Workspace, teacher: Teacher, parts: list[Tensor], coordinator: Coordinator
) -> Iterator[Tensor]:
    """Each part's vectors. The language model is loaded only if some worker lacks a part."""
    group, folder, done = workspace.group, Path(teacher.name), 0
    reader = cache(lambda: _reader(workspace, teacher))
    title = f"{workspace.data.dataset.location}: vectors by {teacher.name}"
    source = {
        "kind": "teacher vectors",
        "graph": workspace.graph.fingerprint,
        "split": workspace.config.split.model_dump(),
        "teacher": asdict(teacher),
        "revision": folder_digest(folder) if folder.is_dir() else None,
    }
    for part in parts:
        key = source | {"first": int(part[0]), "events": len(part)}
        stored = workspace.cache.find(key)
        if not all(group.gather(bool(stored))):
            blocks = []
            for block in part.split(_BLOCK_EVENTS * group.size):
                blocks += group.gather(reader()(block[group.share(len(block))]))
                coordinator.advance("teacher", done + sum(map(len, blocks)), sum(map(len, parts)))
                coordinator.stop_if_asked()
            stored = workspace.cache.arrays(key, partial(_save, np.concatenate(blocks)), title=title)
        done += len(part)
        yield torch.from_numpy(stored["vectors"])


def _save(vectors: np.ndarray, folder: Path) -> None:
    # A language model's states all point much the same way; only what is left tells events apart.
    np.save(folder / "vectors.npy", unit_rms(vectors - vectors.mean(0)))


def _reader(workspace: Workspace, teacher: Teacher) -> Callable[[Tensor], np.ndarray]:
    """From events to the language model's states for their prompts."""
    from dytag_dist.text.encoder import TextEncoder
    from dytag_dist.training.distillation.prompts import Prompts

    settings = EncoderSettings(name=teacher.name, pooling="mean", max_tokens=_PROMPT_TOKENS)
    encoder = TextEncoder(settings, device=workspace.group.device.type)
    prompts = Prompts(workspace.data.dataset, workspace.train_stream, teacher.neighbors)
    # A random projection keeps angles, and bounds the cache however wide the teacher is.
    projection = np.random.default_rng(0).standard_normal((encoder.width, teacher.width), np.float32)
    return lambda events: encoder.inputs(prompts.of(events)).astype(np.float32) @ projection
