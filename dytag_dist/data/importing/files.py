"""Finding a source's files, and getting at their content."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from dytag_dist.data.importing.options import MAX_ROW_BYTES
from dytag_dist.data.importing.spellings import Hints
from dytag_dist.errors import DataError
from dytag_dist.storage import Location

_NOT_DATA = re.compile(
    r"(^|/)([._~]|(readme|licen[cs]e)(\.txt|\.rst|\.html)?$|thumbs\.db|desktop\.ini)|\.(md|npy|pdf)$",
    re.IGNORECASE,
)
_CHUNK = 1 << 20
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def is_folder(location: Location) -> bool:
    with location.access() as (fs, path):
        return not fs.isfile(path) and bool(fs.isdir(path))


def list_files(source: Location) -> list[Location]:
    """The file, or the parts in a folder or matched by a glob, with part-2 before part-10."""
    with source.access() as (fs, path):
        if fs.isfile(path):
            return [source]
        if fs.isdir(path):
            if "_delta_log" in source.names():
                raise DataError(f"{source} is a Delta table, whose files also hold deleted rows; export it")
            found = [name for name in fs.find(path) if not _NOT_DATA.search(name.removeprefix(path))]
        else:
            found = [name for name in fs.glob(path) if fs.isfile(name) and "/_SUCCESS" not in name]
        if not found:
            raise DataError(f"there is no data file at {source}")
        # Keeps the host, which some file systems drop from their paths.
        prefix = source.url.removesuffix(path) if source.url.endswith(path) else None
        urls = [fs.unstrip_protocol(name) if prefix is None else prefix + name for name in found]
    return [Location(url) for url in sorted(urls, key=_natural_order)]


def _natural_order(name: str) -> list[str | int]:
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"(\d+)", name))]


def _only_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not name.endswith("/") and not _NOT_DATA.search(name)]
    if len(names) != 1:
        raise zipfile.BadZipFile(f"it holds {len(names)} data files; unpack it and name the one to read")
    return archive.open(names[0])


_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: pa.CompressedInputStream(file, "zstd"),
    ".zip": _only_member,
}


def suffix(file: Location) -> str:
    return Path(file.url).suffix.lower()


@contextmanager
def _decompressed(file: Location) -> Iterator[IO[bytes]]:
    with file.open() as raw:
        try:
            yield _DECOMPRESSORS.get(suffix(file), lambda plain: plain)(raw)
        except (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, gzip.BadGzipFile) as error:
            raise DataError(f"cannot unpack {file}: {error}") from None


def is_parquet(file: Location) -> bool:
    with file.open() as raw:
        return raw.read(5) == b"PAR1\x15" or suffix(file) == ".parquet"


def copy_text(file: Location, hints: Hints, target: Path) -> None:
    """Leaves plain UTF-8 with LF line ends, the one form that the readers then deal with."""
    with _decompressed(file) as raw:
        start = raw.read(_CHUNK)
    marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), None)
    named, earlier = marked or hints.given.encoding, hints.earlier.encoding
    # Text in another encoding is hardly ever valid UTF-8, unless it has NULs or escapes as UTF-16 and JIS do.
    if earlier and not named and not re.search(rb"[\0\x1b]", start):
        with suppress(DataError):
            return _write(_as_utf8(file, "utf-8"), target)
    return _write(_as_utf8(file, named or earlier or "utf-8"), target)


def _as_utf8(file: Location, encoding: str) -> Iterator[bytes]:
    try:
        with _decompressed(file) as raw:
            text, open_line = io.TextIOWrapper(raw, encoding=encoding), 0
            chunk = text.read(_CHUNK).removeprefix("\ufeff")
            is_json_array = re.match(r"\s*\[\s*\{", chunk)  # often one line, however many rows
            while chunk:
                open_line = len(chunk) - chunk.rfind("\n") + (0 if "\n" in chunk else open_line)
                if open_line > MAX_ROW_BYTES and not is_json_array:
                    raise DataError(f"{file} has a row over the limit of {MAX_ROW_BYTES >> 20} MiB")
                yield chunk.encode()
                chunk = text.read(_CHUNK)
    except LookupError:
        raise DataError(f"unknown encoding {encoding!r}; examples are cp1252, latin-1 and utf-16") from None
    except UnicodeError:
        raise DataError(
            f"{file} is not {encoding} text; name its encoding, as in --encoding cp1252"
        ) from None


def local_copy(file: Location, target: Path) -> Path:
    def chunks() -> Iterator[bytes]:
        with file.open() as remote:
            yield from iter(lambda: remote.read(_CHUNK), b"")

    if file.is_local:
        return Path(file.url)
    _write(chunks(), target)
    return target


def _write(chunks: Iterator[bytes], target: Path) -> None:
    """Apart from the reading, so that a full scratch disk is not blamed on the input."""
    with target.open("wb") as copy:
        copy.writelines(chunks)
