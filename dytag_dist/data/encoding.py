"""Encoding a dataset's text a shard at a time, always with the weights that began the job."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dytag_dist.data.manifest import Shard
from dytag_dist.data.vectors import Encoding, encoder_defaults
from dytag_dist.errors import ConfigError, DataError

if TYPE_CHECKING:
    from dytag_dist.data.encoder import TextEncoder


def check_unchanged(encoding: Encoding) -> None:
    """A hub model is held to its commit, but a folder can be saved over."""
    folder = Path(encoding.settings.name)
    record = encoding.encoder() if folder.is_dir() else None
    if record and record.revision != folder_digest(folder):
        raise DataError(
            f"the encoder {folder} has changed since it made the vectors in {encoding.location}; "
            "give the new encoder another folder, or delete those vectors"
        )


def open_encoder(encoding: Encoding, device: str = "auto") -> "TextEncoder":
    """The encoder that made, or will make, these vectors."""
    from dytag_dist.data.encoder import TextEncoder, hub_commit

    check_unchanged(encoding)
    name, record = encoding.settings.name, encoding.encoder()
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise DataError(f"there is no encoder folder at {name}")
    if record:
        return TextEncoder(encoding.settings, record.revision, device)
    revision = folder_digest(Path(name)) if Path(name).is_dir() else hub_commit(name)
    encoder = TextEncoder(encoding.settings, revision, device)
    if encoder.reads_first_token_only():
        raise ConfigError(
            f"data.pooling={encoding.settings.pooling} takes the first token, which in {name} sees none "
            "of the text after it; set data.pooling to last or mean"
        )
    try:
        defaults = encoder_defaults(encoding.dataset, name)
    except ConfigError:  # the settings were given in full, or pinning them would have failed
        defaults = None
    encoding.begin(revision, encoder.width, defaults)
    return encoder


def encode_shard(
    encoding: Encoding, encoder: "TextEncoder", shard: Shard, advance: Callable[[int], Any] = int
) -> None:
    texts = encoding.dataset.read_shard("texts", shard)
    vectors = encoder.encode(texts["text"].to_pylist(), advance)
    encoding.write_shard(shard, texts["number"].to_numpy(), vectors)


def folder_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.suffix in (".json", ".txt", ".model", ".safetensors", ".bin"):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]
