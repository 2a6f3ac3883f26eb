"""From what the user named to its parts: finding the files, unpacking and decoding them."""

import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import pyarrow as pa
from fsspec.compression import compr
from fsspec.utils import infer_compression

from dytag_dist.errors import DataError
from dytag_dist.ingest.csv_part import CsvPart
from dytag_dist.ingest.database import ScratchDatabase
from dytag_dist.ingest.options import MAX_COLUMNS, MAX_ROW_BYTES, ROW_LIMIT, Hints, Source
from dytag_dist.ingest.part import Part
from dytag_dist.ingest.typed_parts import ArrowPart, JsonPart, as_table
from dytag_dist.storage import Location

_NOT_DATA = re.compile(
    r"(?i)(^|/)([._~]|(readme|licen[cs]e)(\.txt|\.rst|\.html)?$|thumbs\.db|desktop\.ini)|\.(md|npy|pdf)$"
)
_CHUNK = 1 << 20
_MARKED = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")  # UTF-32's mark starts as UTF-16's


def open_parts(db: ScratchDatabase, source: Source, hints: Hints, expected: Collection[str]) -> list[Part]:
    """`expected` are column names by which a header can be told from a title."""
    if not isinstance(source, str | Path):
        return [ArrowPart(db, "the data frame", hints, as_table(source))]
    found = (_open(db, file, hints, expected) for file in _list_files(Location(source)))
    parts = [part for part in found if part and part.names]
    if not parts:
        raise DataError(f"{Location(source)} is empty")
    for part in parts:
        if len(part.names) > MAX_COLUMNS:
            raise DataError(f"{part.label} is over the limit of {MAX_COLUMNS:,} columns")
    return parts


def _list_files(source: Location) -> list[Location]:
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
    urls.sort(key=lambda url: re.sub(r"\d+", lambda digits: digits[0].zfill(40), url))
    return [Location(url) for url in urls]


def _open(db: ScratchDatabase, file: Location, hints: Hints, expected: Collection[str]) -> Part | None:
    name = file.name.lower()
    if name.endswith((".xlsx", ".xls", ".ods", ".numbers")):
        raise DataError(f"{file} is a workbook; save its sheet as CSV")
    if name.endswith((".tar", ".tgz", ".tar.gz", ".7z")):
        raise DataError(f"{file} is an archive; unpack it and name the file or folder to read")
    with _unpacked(file) as raw:
        start = raw.read(_CHUNK)
    if start.startswith(b"PAR1\x15") or name.endswith(".parquet"):
        return ArrowPart(db, file.url, hints, local_copy(file, db.scratch_file()))
    copy = _copy_text(file, start, hints, db.scratch_file())
    with copy.open(encoding="utf-8") as text:
        top = text.read(4096).lstrip()
    if top and (re.match(r'\{\s*["}]|\[\s*[{\]]', top) or re.search(r"\.(json|jsonl|ndjson)(\.gz)?$", name)):
        return JsonPart(db, file.url, hints, copy, is_array=top[0] == "[")
    return CsvPart(db, file.url, hints, copy, expected) if top else None


@contextmanager
def _unpacked(file: Location) -> Iterator[IO[bytes]]:
    codec = infer_compression(file.name)
    with file.open() as raw:
        try:
            if codec == "zip":  # fsspec would read the first member, and drop the rest unseen
                archive = zipfile.ZipFile(raw)
                names = [
                    name for name in archive.namelist() if name[-1] != "/" and not _NOT_DATA.search(name)
                ]
                if len(names) != 1:
                    raise DataError(
                        f"{file} holds {len(names)} data files; unpack it and name the one to read"
                    )
                yield archive.open(names[0])
            elif file.name.lower().endswith(".zst"):  # fsspec would need another package
                yield pa.input_stream(raw, "zstd")
            else:
                yield compr[codec](raw, mode="rb")
        except (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            raise DataError(f"cannot unpack {file}: {error}") from None


def _copy_text(file: Location, start: bytes, hints: Hints, target: Path) -> Path:
    """Leaves plain UTF-8 with LF line ends, the one form that the readers then deal with."""
    named = next((name for name in _MARKED if start.startswith("\ufeff".encode(name))), hints.given.encoding)
    # Text in another encoding is hardly ever valid UTF-8, unless it has NULs or escapes as UTF-16 and JIS do.
    if hints.earlier.encoding and not named and not re.search(rb"[\0\x1b]", start):
        with suppress(DataError):
            return _write(_as_utf8(file, "utf-8"), target)
    return _write(_as_utf8(file, named or hints.earlier.encoding or "utf-8"), target)


def _as_utf8(file: Location, encoding: str) -> Iterator[bytes]:
    try:
        with _unpacked(file) as raw:
            text, open_line = io.TextIOWrapper(raw, encoding=encoding), 0
            chunk = text.read(_CHUNK).removeprefix("\ufeff")
            is_json_array = re.match(r"\s*\[\s*\{", chunk)  # often one line, however many rows
            while chunk:
                open_line = len(chunk) - chunk.rfind("\n") + (0 if "\n" in chunk else open_line)
                if open_line > MAX_ROW_BYTES and not is_json_array:
                    raise DataError(f"{file} has a row {ROW_LIMIT}")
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

    return Path(file.url) if file.is_local else _write(chunks(), target)


def _write(chunks: Iterator[bytes], target: Path) -> Path:
    """Apart from the reading, so that a full scratch disk is not blamed on the input."""
    with target.open("wb") as copy:
        copy.writelines(chunks)
    return target
