"""The input vectors of a dataset's nodes, or of its events: where they come from, and their cached table."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dytag_dist.data.columns import ArrayFile, copy_columns, for_each_shard
from dytag_dist.data.dataset import Dataset, as_matrix
from dytag_dist.data.manifest import Shard, Table
from dytag_dist.data.vectors import Kind, TextVectors, unit_rms, used_texts

BLOCK_VALUES = 1 << 19  # converted at a time, to stay in the processor's cache
# The features' centre and spread are taken from this share of the rows, and from at most so many values.
SCALER_SHARE, SCALER_VALUES = 0.5, 1 << 22
READY_TABLES: dict[Kind, Table] = {"nodes": "node_vectors", "events": "event_vectors"}


@dataclass(frozen=True)
class InputTable:
    dataset: Dataset
    kind: Kind
    text_rows: int = 0  # distinct vectors, without the zero row
    text_width: int = 0
    text_vectors: TextVectors | None = None  # None where vectors came with the dataset, or there are none

    @classmethod
    def ready(cls, dataset: Dataset, kind: Kind) -> "InputTable":
        manifest = dataset.manifest
        width = manifest.node_vector_width if kind == "nodes" else manifest.event_vector_width
        return cls(dataset, kind, manifest.rows(READY_TABLES[kind]), width)

    @property
    def count(self) -> int:
        return self.dataset.manifest.rows(self.kind)

    @property
    def numeric_width(self) -> int:
        manifest = self.dataset.manifest
        return manifest.node_feature_width if self.kind == "nodes" else manifest.event_feature_width

    @property
    def shape(self) -> tuple[int, int]:
        """Of the table of vectors. Numeric features give each node or event a row of its own."""
        rows = self.count if self.numeric_width else self.text_rows
        return 1 + rows, self.text_width + self.numeric_width

    @property
    def bytes_to_build(self) -> int:
        text_table = self.text_rows * self.text_width if self.numeric_width else 0
        return 8 * self.count + 2 * (math.prod(self.shape) + text_table)

    def build(self, folder: Path) -> None:
        """Writes `rows.npy` and `vectors.npy`."""
        if self.text_vectors:
            self._copy_encoded(self.text_vectors, folder)
        else:
            self._copy_ready(folder)
        if self.numeric_width:
            self._join_numeric(folder)

    def _copy_ready(self, folder: Path) -> None:
        if self.text_width:
            copy_columns(self.dataset, self.kind, {"vector": self._rows_file(folder)})
        else:
            self._rows_file(folder)
        table = READY_TABLES[self.kind]

        def read(shard: Shard) -> np.ndarray:
            return as_matrix(self.dataset.read_shard(table, shard, ["vector"])["vector"])

        used = np.arange(self.text_rows + 1) > 0
        self._copy_vectors(folder, self.dataset.manifest.shards[table], read, used)

    def _copy_encoded(self, stored: TextVectors, folder: Path) -> None:
        used = used_texts(self.dataset, self.kind)
        copy_columns(self.dataset, self.kind, {"text": self._rows_file(folder)}, renumber=used.cumsum())
        self._copy_vectors(folder, self.dataset.manifest.shards["texts"], stored.read_shard, used)

    def _copy_vectors(
        self, folder: Path, shards: Sequence[Shard], read: Callable[[Shard], np.ndarray], used: np.ndarray
    ) -> None:
        """Keeps the vectors whose number is `used`, in order, after the zero row."""
        file = ArrayFile(folder / "vectors.npy", np.float16, (self.text_rows + 1, self.text_width))
        row_of = used.cumsum()

        def copy(shard: Shard, start: int) -> None:
            wanted = np.flatnonzero(used[start + 1 : start + 1 + shard.rows])
            if len(wanted):
                vectors = read(shard)
                for block in _blocks(len(wanted), self.text_width):
                    file.write(row_of[start] + 1 + block.start, unit_rms(vectors[wanted[block]]))

        for_each_shard(shards, copy, f"{self.kind[:-1]} vectors")

    def _join_numeric(self, folder: Path) -> None:
        scaled = feature_scaler(self.dataset, self.kind)
        text = {name: np.load(folder / f"{name}.npy", mmap_mode="r") for name in ("rows", "vectors")}
        for name in text:
            (folder / f"{name}.npy").unlink()  # the maps outlive the names
        rows, width = self._rows_file(folder), self.shape[1]
        vectors = ArrayFile(folder / "vectors.npy", np.float16, self.shape)

        def join(shard: Shard, start: int) -> None:
            numeric = as_matrix(self.dataset.read_shard(self.kind, shard, ["features"])["features"])
            text_rows = text["rows"][start : start + shard.rows]
            rows.write(start, np.arange(shard.rows) + start + 1)
            for block in _blocks(shard.rows, width):
                parts = text["vectors"][text_rows[block]], scaled(numeric[block])
                vectors.write(start + 1 + block.start, np.hstack(parts, dtype=np.float16))

        for_each_shard(self.dataset.manifest.shards[self.kind], join, f"{self.kind[:-1]} features")

    def _rows_file(self, folder: Path) -> ArrayFile:
        return ArrayFile(folder / "rows.npy", np.int64, (self.count,))


def feature_scaler(dataset: Dataset, kind: Kind) -> Callable[[np.ndarray], np.ndarray]:
    """Standardises numeric features, then tames outliers with asinh.

    The statistics are of the first version's start, so neither the test period nor an append moves them.
    """
    first = Dataset.open(dataset.location, 1)
    rows = scaler_rows(first, kind)
    parts: list[np.ndarray] = []
    shards = first.scan(kind, ["features"])
    while sum(map(len, parts)) < rows:
        parts.append(as_matrix(next(shards)["features"]))
    sample = np.concatenate(parts)[:rows].astype(np.float64)
    centre, spread = sample.mean(0), np.where(np.ptp(sample, axis=0) > 0, sample.std(0), 1)
    return lambda features: np.arcsinh((features - centre) / spread)


def scaler_rows(first: Dataset, kind: Kind) -> int:
    """Given a dataset's first version."""
    inputs = InputTable(first, kind)
    return min(math.ceil(SCALER_SHARE * inputs.count), SCALER_VALUES // inputs.numeric_width)


def _blocks(rows: int, width: int) -> list[slice]:
    step = max(1, BLOCK_VALUES // width)
    return [slice(start, start + step) for start in range(0, rows, step)]
