"""The text vectors that one encoder made for a dataset, kept inside it.

encodings/NAME-HASH/
    encoder.json             which weights made them, so that appended text gets the same
    SHA256.parquet           `number` and `vector` for the text shard with that digest
    complete-FINGERPRINT.json  written last, once for each version of the dataset
"""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self, TypeVar

import numpy as np
from pydantic import BaseModel

from dytag_dist.config.data import DataConfig
from dytag_dist.data.dataset import Dataset, as_column, as_matrix
from dytag_dist.data.manifest import Shard
from dytag_dist.data.model_defaults import ModelDefaults, read_defaults
from dytag_dist.errors import ConfigError, DataError
from dytag_dist.markers import read_marker
from dytag_dist.storage import Location

FORMAT_VERSION = 1
DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
READY_VECTORS = "dataset"  # as `data.encoder`: the vectors that came with the data
# The default and the papers' encoder: mean pooling and no prompt, which needs no look at the hub.
PLAIN_ENCODERS = (DEFAULT_ENCODER, "google-bert/bert-base-uncased")

Kind = Literal["nodes", "events"]
KINDS: tuple[Kind, ...] = ("nodes", "events")


class EncoderSettings(BaseModel, frozen=True):
    name: str
    pooling: str
    max_tokens: int
    prefix: str = ""


class _Record(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION


class EncoderRecord(_Record, frozen=True):
    settings: EncoderSettings
    revision: str  # a hub commit, or the digest of a folder
    width: int
    defaults: ModelDefaults | None = None  # kept so that finding these vectors again needs no network


class VectorsMarker(_Record, frozen=True):
    dataset_fingerprint: str
    encoder: EncoderRecord
    distinct_texts: dict[Kind, int]


Record = TypeVar("Record", bound=_Record)


@dataclass(frozen=True)
class TextVectors:
    dataset: Dataset
    settings: EncoderSettings

    @classmethod
    def of(cls, dataset: Dataset, config: DataConfig) -> Self | None:
        """The vectors that a config reads, made or not; None if it needs none. Its encoder is chosen."""
        manifest, name = dataset.manifest, config.encoder
        if name is None or not manifest.texts:
            return None
        if name == READY_VECTORS:
            if manifest.node_vector_width and manifest.event_vector_width:
                return None
            name = DEFAULT_ENCODER  # for the kind that came without vectors
        own = encoder_defaults(dataset, name) if None in (config.pooling, config.prefix) else ModelDefaults()
        if own.unsupported and config.pooling is None:
            raise ConfigError(
                f"the encoder {name} declares {' and '.join(own.unsupported)}, which cannot be applied here; "
                f"choose another, import its vectors with the data, or set data.pooling={own.pooling} "
                "to pool its tokens without that"
            )
        pooling = config.pooling or own.pooling
        prefix = own.prefix if config.prefix is None else config.prefix
        return cls(
            dataset, EncoderSettings(name=name, pooling=pooling, max_tokens=config.max_tokens, prefix=prefix)
        )

    @property
    def location(self) -> Location:
        settings = self.settings
        parts = [settings.name, settings.pooling, str(settings.max_tokens), settings.prefix]
        digest = hashlib.sha256("\n".join(filter(None, parts)).encode()).hexdigest()[:12]
        return self.dataset.location / "encodings" / f"{_label(settings.name)}-{digest}"

    def encoder(self) -> EncoderRecord | None:
        return _read(self.location / "encoder.json", EncoderRecord)

    def begin(self, revision: str, width: int, defaults: ModelDefaults | None = None) -> None:
        record = EncoderRecord(settings=self.settings, revision=revision, width=width, defaults=defaults)
        (self.location / "encoder.json").write_json(record.model_dump())

    def marker(self) -> VectorsMarker | None:
        return _read(self._marker_file, VectorsMarker)

    def missing_shards(self) -> list[Shard]:
        present = set(self.location.names())
        shards = self.dataset.manifest.shards["texts"]
        return [shard for shard in shards if self._shard_file(shard).name not in present]

    def count_texts(self) -> dict[Kind, int]:
        return {kind: int(used_texts(self.dataset, kind).sum()) for kind in KINDS}

    def finish(self) -> None:
        encoder = self.encoder()
        if encoder is None or self.missing_shards():
            raise DataError(f"{self.location} is incomplete; every worker must see the same dataset folder")
        fingerprint = self.dataset.manifest.fingerprint
        marker = VectorsMarker(
            dataset_fingerprint=fingerprint, encoder=encoder, distinct_texts=self.count_texts()
        )
        self._marker_file.write_json(marker.model_dump())

    def write_shard(self, shard: Shard, numbers: np.ndarray, vectors: np.ndarray) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        table, sink = pa.table({"number": numbers, "vector": as_column(vectors)}), pa.BufferOutputStream()
        options = {"use_dictionary": False, "write_statistics": ["number"], "write_page_checksum": True}
        pq.write_table(table, sink, compression="none", **options)
        self._shard_file(shard).write_bytes(sink.getvalue().to_pybytes())

    def read_shard(self, shard: Shard) -> np.ndarray:
        """The float16 vectors of a text shard, row for row."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        file = self._shard_file(shard)
        content = pa.BufferReader(file.read_bytes())
        try:
            table = pq.ParquetFile(content, page_checksum_verification=True).read(["vector"])
        except (OSError, pa.ArrowException):
            raise DataError(f"{file} is damaged; delete it and run `dytag encode` again") from None
        return as_matrix(table["vector"])

    def _shard_file(self, shard: Shard) -> Location:
        return self.location / f"{shard.sha256[:32]}.parquet"

    @property
    def _marker_file(self) -> Location:
        return self.location / f"complete-{self.dataset.manifest.fingerprint}.json"


def encoder_defaults(dataset: Dataset, name: str) -> ModelDefaults:
    """What the model declares. The hub is asked only if no vectors of this dataset have recorded it."""
    if name in PLAIN_ENCODERS:
        return ModelDefaults()
    if Path(name).is_dir():
        return read_defaults(name)
    folder, revision = dataset.location / "encodings", None
    for each in sorted(each for each in folder.names() if each.rpartition("-")[0] == _label(name)):
        record = _read(folder / each / "encoder.json", EncoderRecord)
        if record and record.settings.name == name:
            if record.defaults:
                return record.defaults
            revision = record.revision
    return read_defaults(name, revision)


def _label(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]", "_", name.rpartition("/")[2])[:60]


def used_texts(dataset: Dataset, kind: Kind) -> np.ndarray:
    """For each text number, whether a node, or an event, has it. Number 0, no text, counts as unused."""
    used = np.zeros(dataset.manifest.texts + 1, bool)
    for table in dataset.scan(kind, ["text"]):
        used[table["text"].to_numpy()] = True
    used[0] = False
    return used


def unit_rms(vectors: np.ndarray) -> np.ndarray:
    """Float16 rows scaled to a root mean square of 1, whatever the encoder's scale. Zero rows stay zero."""
    import torch  # its float16 conversions are several times as fast as NumPy's

    rows = torch.from_numpy(np.require(vectors, requirements="W")).to(torch.float32, copy=True)
    norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return rows.mul_(rows.shape[1] ** 0.5 / norms.clamp(min=1e-20)).half().numpy()


def _read(file: Location, kind: type[Record]) -> Record | None:
    if not file.exists():
        return None
    try:
        return kind.model_validate(read_marker(file, FORMAT_VERSION, DataError))
    except ValueError:
        raise DataError(f"{file} is damaged; delete its folder and run `dytag encode` again") from None
