"""From what the user named to its parts."""

import re
from collections.abc import Collection
from pathlib import Path

from dytag_dist.data.importing import files
from dytag_dist.data.importing.arrow_part import FramePart, ParquetPart
from dytag_dist.data.importing.csv_part import CsvPart
from dytag_dist.data.importing.json_part import JsonPart
from dytag_dist.data.importing.options import MAX_COLUMNS, Source
from dytag_dist.data.importing.part import Part
from dytag_dist.data.importing.spellings import Hints
from dytag_dist.data.importing.workspace import Workspace
from dytag_dist.errors import DataError
from dytag_dist.storage import Location


def open_parts(space: Workspace, source: Source, hints: Hints, expected: Collection[str]) -> list[Part]:
    """`expected` are column names by which a header can be told from a title."""
    if not isinstance(source, str | Path):
        return [FramePart(space, source)]
    delimiter = hints.given.delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise DataError(f"the delimiter must be one character, not {delimiter!r}")
    found = (_open(space, file, hints, expected) for file in files.list_files(Location(source)))
    parts = [part for part in found if part and part.names]
    if not parts:
        raise DataError(f"{Location(source)} is empty")
    for part in parts:
        if len(part.names) > MAX_COLUMNS:
            raise DataError(f"{part.label} is over the limit of {MAX_COLUMNS:,} columns")
    return parts


def _open(space: Workspace, file: Location, hints: Hints, expected: Collection[str]) -> Part | None:
    label = file.url
    if files.suffix(file) in (".xlsx", ".xls", ".ods", ".numbers"):
        raise DataError(f"{label} is a workbook; save its sheet as CSV")
    if label.lower().endswith((".tar", ".tgz", ".tar.gz", ".7z")):
        raise DataError(f"{label} is an archive; unpack it and name the file or folder to read")
    if files.is_parquet(file):
        return ParquetPart(space, file)
    copy = space.scratch_file()
    files.copy_text(file, hints, copy)
    with copy.open(encoding="utf-8") as text:
        start = text.read(4096).lstrip()
    if not start:
        return None
    if re.match(r'\{\s*["}]|\[\s*[{\]]', start) or re.search(r"\.(json|jsonl|ndjson)(\.gz)?$", label):
        return JsonPart(space, label, copy, is_array=start[0] == "[")
    return CsvPart(space, label, copy, hints, expected)
