"""Files on a local disk or at any fsspec URL, behind one small class."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from fsspec import AbstractFileSystem
from fsspec.core import split_protocol, url_to_fs

from dytag_dist.errors import StorageError


class Location:
    """A file or folder. Local paths become absolute, since workers have another working directory."""

    def __init__(self, url: str | Path) -> None:
        protocol, path = split_protocol(str(url))
        self.is_local = protocol in (None, "file")
        self.url = str(Path(path).expanduser().absolute()) if self.is_local else str(url).rstrip("/")

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.url}/{name}")

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @contextmanager
    def access(self) -> Iterator[tuple[AbstractFileSystem, str]]:
        """The file system and the path on it; its failures become a `StorageError`."""
        try:
            yield url_to_fs(self.url, use_listings_cache=False)
        except OSError as error:
            raise StorageError(f"cannot use {self}: {error}") from error

    def exists(self) -> bool:
        with self.access() as (fs, path):
            return bool(fs.exists(path))

    def names(self) -> list[str]:
        """What this folder holds, sorted; nothing if it does not exist."""
        with self.access() as (fs, path):
            entries = fs.ls(path, detail=False) if fs.exists(path) else []
            return sorted(entry.rstrip("/").rpartition("/")[2] for entry in entries)

    def read_bytes(self) -> bytes:
        with self.access() as (fs, path):
            return bytes(fs.cat_file(path))

    def read_json(self) -> Any:
        return json.loads(self.read_bytes())

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self.access() as (fs, path), fs.open(path, "rb") as file:
            yield file

    def write_bytes(self, content: bytes) -> None:
        """Readers see the old content or the new, never a part."""
        with self.access() as (fs, path):
            if not self.is_local:
                fs.pipe_file(path, content)
                return
            target = Path(path)
            target.parent.mkdir(parents=True, exist_ok=True)
            partial = target.with_name(f".{uuid.uuid4().hex}.partial")
            try:
                partial.write_bytes(content)
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)

    def write_json(self, value: Any) -> None:
        self.write_bytes(json.dumps(value, indent=2).encode() + b"\n")

    def remove(self) -> None:
        with self.access() as (fs, path):
            if fs.exists(path):
                fs.rm(path, recursive=True)
