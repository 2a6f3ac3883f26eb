"""A dataset's encoder, always with the weights that began its vectors. Transformers is imported on use."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dytag_dist.config.data import DataConfig
from dytag_dist.data.loading import OpenData, input_tables, open_data
from dytag_dist.data.manifest import Shard
from dytag_dist.data.vectors import Kind, TextVectors, encoder_defaults
from dytag_dist.errors import ConfigError, DataError

if TYPE_CHECKING:
    from dytag_dist.text.encoder import TextEncoder


def check_unchanged(stored: TextVectors) -> None:
    """A hub model is held to its commit, but a folder can be saved over."""
    folder = Path(stored.settings.name)
    record = stored.encoder() if folder.is_dir() else None
    if record and record.revision != folder_digest(folder):
        raise DataError(
            f"the encoder {folder} has changed since it made the vectors in {stored.location}; "
            "give the new encoder another folder, or delete those vectors"
        )


def open_encoder(stored: TextVectors, device: str = "auto") -> "TextEncoder":
    """The encoder that made, or will make, these vectors."""
    from dytag_dist.text.encoder import TextEncoder, hub_commit

    check_unchanged(stored)
    name, record = stored.settings.name, stored.encoder()
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise DataError(f"there is no encoder folder at {name}")
    if record:
        return TextEncoder(stored.settings, record.revision, device)
    revision = folder_digest(Path(name)) if Path(name).is_dir() else hub_commit(name)
    encoder = TextEncoder(stored.settings, revision, device)
    if encoder.reads_first_token_only():
        raise ConfigError(
            f"data.pooling={stored.settings.pooling} takes the first token, which in {name} sees none "
            "of the text after it; set data.pooling to last or mean"
        )
    try:
        defaults = encoder_defaults(stored.dataset, name)
    except ConfigError:  # the settings were given in full, or pinning them would have failed
        defaults = None
    stored.begin(revision, encoder.width, defaults)
    return encoder


def node_text_encoder(config: DataConfig, device: str = "auto") -> "TextEncoder | None":
    """Its `inputs` fill the leading columns of node vectors. None if those do not come from text."""
    stored = input_tables(open_data(config))["nodes"].text_vectors
    return open_encoder(stored, device) if stored else None


def feature_shapes(data: OpenData) -> dict[Kind, tuple[int, int]]:
    """The (rows, width) of the nodes' and the events' float16 tables, also before the text is encoded."""

    def width(name: str) -> int:
        from dytag_dist.text.encoder import encoder_width

        return encoder_width(name)

    return {kind: table.shape for kind, table in input_tables(data, width).items()}


def encode_shard(
    stored: TextVectors, encoder: "TextEncoder", shard: Shard, advance: Callable[[int], Any] = int
) -> None:
    texts = stored.dataset.read_shard("texts", shard)
    vectors = encoder.encode(texts["text"].to_pylist(), advance)
    stored.write_shard(shard, texts["number"].to_numpy(), vectors)


def folder_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.suffix in (".json", ".txt", ".model", ".safetensors", ".bin"):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]
