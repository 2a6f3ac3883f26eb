"""A generated stream, written as a dataset a chunk at a time."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from dytag_dist.data.dataset import Dataset
from dytag_dist.data.generator.phrases import SUBJECTS_PER_TOPIC, Phrases, WordVectors, spell
from dytag_dist.data.generator.profiles import Profile, scaled_profile
from dytag_dist.data.generator.stream import CHUNK_EVENTS, Events, SyntheticStream
from dytag_dist.data.manifest import Layout, Table
from dytag_dist.data.writer import DatasetWriter
from dytag_dist.errors import ConfigError

MAX_WIDTH = 8192


def generate(
    dataset: str | Path, like: str, scale: float = 1.0, vectors: int | None = None, seed: int = 0
) -> Dataset:
    """Write a dataset shaped like the DTGB graph `like`, with ready `vectors` of that width or with text."""
    profile = scaled_profile(like, scale)
    if vectors is not None and not 1 <= vectors <= MAX_WIDTH:
        raise ConfigError(f"vectors must be from 1 to {MAX_WIDTH} wide, not {vectors}")
    if seed < 0:
        raise ConfigError(f"the seed must be 0 or more, not {seed}")
    width = vectors or 0
    layout = Layout(bipartite=len(profile.sides) == 2, node_vector_width=width, event_vector_width=width)
    with DatasetWriter(str(dataset), layout) as writer:
        _Generator(writer, profile, width, seed).write()
        made_by = {"command": "generate", "like": like, "scale": scale, "vectors": vectors, "seed": seed}
        return writer.commit([str(label) for label in range(profile.classes)], made_by)


class _Generator:
    def __init__(self, writer: DatasetWriter, profile: Profile, width: int, seed: int) -> None:
        self._writer, self._profile = writer, profile
        # Separate draws, so that a seed gives the same events with text or with vectors.
        for_stream, for_phrases, for_vectors = np.random.default_rng(seed).spawn(3)
        self._stream = SyntheticStream(profile, for_stream)
        self._phrases = Phrases(profile.classes, for_phrases)
        self._embed = WordVectors(len(self._phrases.words), width, for_vectors) if width else None
        self._column = "vector" if width else "text"
        self._subjects = self._stream.topics * SUBJECTS_PER_TOPIC

    def write(self) -> None:
        rows = self._profile.nodes + self._profile.events
        with tqdm(total=rows, desc="generating", unit=" rows", unit_scale=True, disable=None) as progress:
            self._write_nodes(progress)
            shared = self._store_shared_phrases()
            for events in self._stream:
                columns = {name: getattr(events, name) for name in ("src", "dst", "time", "label")}
                self._writer.add("events", {**columns, self._column: self._describe(events, shared)})
                progress.update(len(events.src))

    def _write_nodes(self, progress: tqdm) -> None:
        for side, population in enumerate(self._stream.sides):
            for start in range(0, population.size, CHUNK_EVENTS):
                node = np.arange(start, min(start + CHUNK_EVENTS, population.size))
                numbers = self._store("node_vectors", self._phrases.of_nodes(population, node), serial=True)
                ids = pa.array(np.arange(len(node)) + self._writer.rows("nodes")).cast(pa.string())
                self._writer.add(
                    "nodes", {"id": ids, "side": np.full(len(node), side), self._column: numbers}
                )
                progress.update(len(node))

    def _store_shared_phrases(self) -> np.ndarray:
        """The numbers of the phrases that events share, as [classes, subjects]."""
        if self._profile.text_per == "event":
            return np.empty(0)
        label, subject = np.indices((self._profile.classes, self._subjects))
        if self._profile.text_per == "class":
            return self._store("event_vectors", self._phrases.of_events(label[:, 0]))[label]
        phrases = self._phrases.of_events(label.ravel(), subject.ravel())
        return self._store("event_vectors", phrases).reshape(label.shape)

    def _describe(self, events: Events, shared: np.ndarray) -> np.ndarray:
        subject = self._phrases.subject(events.topic)
        if self._profile.text_per != "event":
            return shared[events.label, subject]
        phrases = self._phrases.of_events(events.label, subject, self._phrases.subject(events.topic))
        return self._store("event_vectors", phrases, serial=True)

    def _store(self, vector_table: Table, phrases: np.ndarray, serial: bool = False) -> np.ndarray:
        """Adds the phrases, as vectors or as texts, and returns their numbers."""
        first = self._writer.rows(vector_table if self._embed else "texts") + 1
        if self._embed:
            self._writer.add(vector_table, {"vector": self._embed(phrases)})
        else:
            self._writer.add(
                "texts", {"text": spell(self._phrases.words, phrases, first if serial else None)}
            )
        return np.arange(len(phrases)) + first
