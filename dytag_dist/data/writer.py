"""Writing a dataset, or its next version, as a stream. Nothing is visible until `commit`."""

import contextlib
import hashlib
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dytag_dist.data.dataset import MANIFESTS, Dataset, as_column, manifest_file, versions
from dytag_dist.data.manifest import FIRST_NUMBER, Layout, Manifest, Shard, Table
from dytag_dist.errors import DataError, StorageError
from dytag_dist.storage import Location

TABLES: tuple[Table, ...] = get_args(Table)
SHARD_ROWS = 1 << 20
TEXT_SHARD_ROWS = 1 << 15  # small, since encoding is spread and resumed by shard
SHARD_BYTES = 64 << 20  # bounds the fixed-width part of a shard

_SHARD_NAME = re.compile(r"\d{6}-[0-9a-f]{12}-\d{5,}\.parquet")
_DEFAULTS = {"text": 0, "label": -1, "side": 0, "vector": 0}


def check_vacant(location: Location) -> None:
    """A new dataset needs a folder that is empty, but for what an interrupted import left."""
    if versions(location):
        raise DataError(
            f"{location} already holds a dataset; choose another path, or add to it with --append"
        )
    with location.access() as (fs, path):
        is_file = fs.isfile(path)
    if is_file or not all(_is_leftover(location / name) for name in _visible(location)):
        raise DataError(f"{location} exists and is not an empty folder; choose another path for the dataset")


def _is_leftover(folder: Location) -> bool:
    """A user's own `events` folder must not be mixed with ours."""
    return folder.name in (*TABLES, MANIFESTS) and all(map(_SHARD_NAME.fullmatch, _visible(folder)))


def _visible(folder: Location) -> list[str]:
    return [name for name in folder.names() if not name.startswith(".")]


class DatasetWriter:
    """Takes each table's rows in order, in pieces of any size.

    with DatasetWriter(url, Layout(bipartite=True)) as writer:
        writer.add("events", {"src": ..., "dst": ..., "time": ...})
        writer.add("nodes", {"id": ..., "side": ...})
        dataset = writer.commit(classes=(), made_by={"command": "generate"})

    With `base`, rows follow that version's, except that `idle_nodes` is written afresh.
    """

    def __init__(
        self,
        url: str | Path | Location,
        layout: Layout,
        base: Manifest | None = None,
        shard_rows: int = SHARD_ROWS,
    ) -> None:
        self.location = Location(str(url))
        if base is None:
            check_vacant(self.location)
        self._layout, self._base, self._shard_rows = layout, base, shard_rows
        self._version = base.version + 1 if base else 1
        # Writers that race for a version never share a file name.
        self._prefix = f"{self._version:06d}-{uuid.uuid4().hex[:12]}"
        self._shards = {table: list(base.shards[table]) if base else [] for table in TABLES}
        self._shards["idle_nodes"] = []
        self._pending = {table: layout.columns(table).empty_table() for table in TABLES}
        self._written: list[Location] = []
        self._timestamps = base.timestamps if base else 0
        self._first_time = base.first_time if base else None
        self._last_time = base.last_time if base else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(StorageError):  # no manifest lists them, so leftovers do no harm
            for file in self._written:
                file.remove()

    def rows(self, table: Table) -> int:
        return sum(shard.rows for shard in self._shards[table]) + len(self._pending[table])

    def add(self, table: Table, columns: Mapping[str, Any]) -> None:
        """Columns are lists or NumPy or Arrow arrays; features and vectors may be [rows, width] matrices.

        `number` is filled in. The `text`, `vector`, `label` and `side` numbers may be left out.
        """
        rows = self._conform(table, columns)
        if table == "events" and len(rows):
            self._count_times(rows["time"].to_numpy())
        self._pending[table] = pa.concat_tables([self._pending[table], rows])
        size = self._rows_per_shard(table)
        while len(self._pending[table]) >= size:
            self._flush(table, size)

    def commit(self, classes: Sequence[str], made_by: Mapping[str, Any]) -> Dataset:
        """`made_by` is any JSON that says where this version's rows came from."""
        if self._first_time is None or self._last_time is None:
            raise DataError("a dataset needs at least one event")
        for table in TABLES:
            if len(self._pending[table]):
                self._flush(table, len(self._pending[table]))
        layout = {name: getattr(self._layout, name) for name in Layout.model_fields}
        manifest = Manifest(
            **layout,
            version=self._version,
            fingerprint=self._fingerprint(classes),
            events=self.rows("events"),
            nodes=self.rows("nodes"),
            texts=self.rows("texts"),
            timestamps=self._timestamps,
            first_time=self._first_time,
            last_time=self._last_time,
            classes=tuple(classes),
            shards={table: tuple(shards) for table, shards in self._shards.items()},
            history=(*(self._base.history if self._base else ()), dict(made_by)),
        )
        # From here an error may hide a manifest that did land, so the shards stay unless it surely did not.
        written, self._written = self._written, []
        if not _create(manifest_file(self.location, self._version), manifest.model_dump_json(indent=1)):
            self._written = written
            raise DataError(f"another import wrote to {self.location} meanwhile; this one changed nothing")
        self._remove_rivals_shards()
        return Dataset(self.location, manifest)

    def _conform(self, table: Table, columns: Mapping[str, Any]) -> pa.Table:
        schema = self._layout.columns(table)
        count = len(next(iter(columns.values())))
        arrays = {name: as_column(c) if getattr(c, "ndim", 1) == 2 else c for name, c in columns.items()}
        for field in schema:
            if field.name == "number":
                arrays["number"] = np.arange(count) + FIRST_NUMBER[table] + self.rows(table)
            elif field.name not in arrays and field.name in _DEFAULTS and pa.types.is_integer(field.type):
                arrays[field.name] = np.full(count, _DEFAULTS[field.name])
        return pa.table(arrays).select(schema.names).cast(schema)

    def _count_times(self, times: np.ndarray) -> None:
        first = times[0].item()
        if np.any(times[1:] < times[:-1]) or (self._last_time is not None and first < self._last_time):
            raise ValueError("events must be added in time order")
        self._timestamps += int(np.count_nonzero(times[1:] != times[:-1])) + (first != self._last_time)
        self._first_time = first if self._first_time is None else self._first_time
        self._last_time = times[-1].item()

    def _rows_per_shard(self, table: Table) -> int:
        if table in ("texts", "idle_nodes"):
            return min(self._shard_rows, TEXT_SHARD_ROWS)
        wide = [kind for kind in self._pending[table].schema.types if pa.types.is_fixed_size_list(kind)]
        row_bytes = sum(kind.list_size * kind.value_type.byte_width for kind in wide)
        return min(self._shard_rows, SHARD_BYTES // max(row_bytes, 1))

    def _flush(self, table: Table, count: int) -> None:
        rows, self._pending[table] = self._pending[table][:count], self._pending[table][count:]
        sink = pa.BufferOutputStream()
        pq.write_table(
            rows.combine_chunks(),  # the bytes, and so the fingerprint, must not depend on the pieces
            sink,
            compression="none" if table.endswith("vectors") else "zstd",
            use_dictionary=False,
            write_statistics=["time", "number"],
        )
        content = sink.getvalue().to_pybytes()
        path = f"{table}/{self._prefix}-{len(self._shards[table]):05d}.parquet"
        self._written.append(self.location / path)
        self._written[-1].write_bytes(content)
        self._shards[table].append(Shard(path=path, rows=count, sha256=hashlib.sha256(content).hexdigest()))

    def _fingerprint(self, classes: Sequence[str]) -> str:
        digests = {table: [shard.sha256 for shard in shards] for table, shards in self._shards.items()}
        content = [digests, list(classes), self._layout.bipartite, self._layout.time.unit]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]

    def _remove_rivals_shards(self) -> None:
        """Other attempts at this version were killed, or can no longer commit."""
        with contextlib.suppress(StorageError):
            for table in TABLES:
                for name in (self.location / table).names():
                    is_of_this_version = _SHARD_NAME.fullmatch(name) and int(name[:6]) == self._version
                    if is_of_this_version and not name.startswith(self._prefix):
                        (self.location / table / name).remove()


def _create(file: Location, text: str) -> bool:
    """Writes the file unless it exists. Of two writers that race, exactly one is told True."""
    content = text.encode()
    file.create_exclusively(content)
    # Read back, since a store may answer "exists" to a repeat of our own request.
    return file.read_bytes() == content
