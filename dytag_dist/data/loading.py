"""From a dataset at any URL to arrays mapped from the machine's cache."""

import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dytag_dist.config.data import DataConfig
from dytag_dist.data.arrays import Features, GraphArrays
from dytag_dist.data.cache import MachineCache
from dytag_dist.data.columns import ArrayFile, copy_columns
from dytag_dist.data.dataset import Dataset
from dytag_dist.data.encoding import open_encoder
from dytag_dist.data.inputs import Inputs
from dytag_dist.data.manifest import Manifest
from dytag_dist.data.vectors import (
    DEFAULT_ENCODER,
    KINDS,
    READY_VECTORS,
    Encoding,
    Kind,
    Marker,
    count_distinct_texts,
)
from dytag_dist.errors import ConfigError, DataError

if TYPE_CHECKING:
    from dytag_dist.data.encoder import TextEncoder

logger = logging.getLogger(__name__)


class FeatureShapes(NamedTuple):
    """The (rows, width) of each float16 table, its zero row included."""

    nodes: tuple[int, int]
    events: tuple[int, int]


def pin_data(config: DataConfig) -> DataConfig:
    """The same data, named so that no append, other working directory or new default changes it."""
    return open_data(config)[0]


def open_data(config: DataConfig) -> tuple[DataConfig, Dataset, Encoding | None]:
    """The pinned config, its dataset, and the text vectors that it needs."""
    if not config.path:
        raise ConfigError("data.path is not set; name a dataset with data.path=FOLDER")
    dataset = Dataset.open(config.path, config.version)
    encoder = _choose_encoder(config.encoder, dataset.manifest)
    changes = {"path": dataset.location.url, "version": dataset.manifest.version, "encoder": encoder}
    pinned = config.model_copy(update=changes)
    encoding = Encoding.of(dataset, pinned)
    pooling = encoding.settings.pooling if encoding else config.pooling or "mean"
    prefix = encoding.settings.prefix if encoding else config.prefix or ""
    return pinned.model_copy(update={"pooling": pooling, "prefix": prefix}), dataset, encoding


def load_graph(config: DataConfig, cache: MachineCache) -> GraphArrays:
    """Builds the cache's entries where they are missing. The text must be encoded already."""
    config, dataset, encoding = open_data(config)
    manifest, marker = dataset.manifest, _required_marker(encoding)
    key, name = {"fingerprint": manifest.fingerprint}, f"{dataset.location} version {manifest.version}"
    build, size = partial(_copy_events, dataset), 28 * manifest.events
    events = cache.arrays(key | {"table": "events"}, build, size, f"{name}: events")
    features = {}
    for kind in KINDS:
        inputs = _inputs(config, dataset, encoding, marker, kind)
        encoder = marker.encoder if marker and inputs.encoding else None
        source = {"inputs": kind, "encoder": encoder.model_dump() if encoder else None}
        title = f"{name}: inputs of {kind}" + (f", by {encoder.settings.name}" if encoder else "")
        features[kind] = Features(
            **cache.arrays({**key, **source}, inputs.build, inputs.bytes_to_build, title)
        )
    return GraphArrays(
        fingerprint=manifest.fingerprint,
        classes=manifest.classes,
        node_features=features["nodes"],
        event_features=features["events"],
        **events,
    )


def feature_shapes(config: DataConfig) -> FeatureShapes:
    """Reads only manifests; before the text is encoded, also the text numbers and the encoder's config."""
    config, dataset, encoding = open_data(config)
    marker = encoding.marker() if encoding else None
    return FeatureShapes(*(_inputs(config, dataset, encoding, marker, kind).shape for kind in KINDS))


def node_text_encoder(config: DataConfig, device: str = "auto") -> "TextEncoder | None":
    """Its `inputs` fill the leading columns of node vectors. None if those do not come from text."""
    config, dataset, encoding = open_data(config)
    encoding = _inputs(config, dataset, encoding, _required_marker(encoding), "nodes").encoding
    return open_encoder(encoding, device) if encoding else None


def _choose_encoder(asked: str | None, manifest: Manifest) -> str | None:
    has_ready = bool(manifest.node_vector_width or manifest.event_vector_width)
    if not manifest.texts:
        if asked not in (None, READY_VECTORS):
            logger.info("The dataset has no text, so %s is not used.", asked)
        return READY_VECTORS if has_ready else None
    if not asked:
        return READY_VECTORS if has_ready else DEFAULT_ENCODER
    if asked == READY_VECTORS:
        if not has_ready:
            raise ConfigError(f"data.encoder={READY_VECTORS}, but no vectors came with this dataset")
        return asked
    folder = Path(asked).expanduser()
    return str(folder.resolve()) if folder.is_dir() or asked.startswith((".", "~")) else asked


def _required_marker(encoding: Encoding | None) -> Marker | None:
    marker = encoding.marker() if encoding else None
    if encoding and not marker:
        dataset, name = encoding.dataset.location, encoding.settings.name
        raise DataError(f"the text of {dataset} is not yet encoded by {name}; run `dytag encode`")
    return marker


def _inputs(
    config: DataConfig, dataset: Dataset, encoding: Encoding | None, marker: Marker | None, kind: Kind
) -> Inputs:
    """What the config asks for where this kind has it, else what it has."""
    ready = Inputs.ready(dataset, kind)
    if encoding is None or (ready.text_width and config.encoder == READY_VECTORS):
        return ready
    texts = marker.distinct_texts[kind] if marker else count_distinct_texts(dataset, kind)
    if not texts:
        return ready
    if marker:
        return Inputs(dataset, kind, texts, marker.encoder.width, encoding)
    from dytag_dist.data.encoder import encoder_width

    return Inputs(dataset, kind, texts, encoder_width(encoding.settings.name), encoding)


def _copy_events(dataset: Dataset, folder: Path) -> None:
    manifest = dataset.manifest
    dtypes = {"src": "int64", "dst": "int64", "time": manifest.time.dtype, "label": "int32"}
    files = {
        name: ArrayFile(folder / f"{name}.npy", kind, (manifest.events,)) for name, kind in dtypes.items()
    }
    copy_columns(dataset, "events", files)
