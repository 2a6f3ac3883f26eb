"""A throwaway DuckDB database that spills to a scratch folder."""

import json
import subprocess
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from dytag_dist.data.importing.options import MAX_NESTING
from dytag_dist.errors import DataError, StorageError

MEMORY_LIMIT = "2GB"
MAX_THREADS = 4  # each one needs its own buffers within the limit
BATCH_ROWS = 16_384

# Each macro first asks whether a text needs it: unguarded, `trim` alone takes a third of an import's time.
# \N is how databases export NULL, and files joined end to end keep their byte-order marks.
_TIDY = r"""
CREATE MACRO trimmed(s) AS CASE
    WHEN unicode(s) IN (9, 10, 32, 160, 65279) OR suffix(s, ' ') OR suffix(s, chr(10)) OR suffix(s, chr(9))
        OR suffix(s, chr(160))
    THEN nullif(regexp_replace(regexp_replace(s, '[ \t\n\xa0]+$', ''), '^[ \t\n\xa0\x{feff}]+', ''), '')
    WHEN s <> '' AND s <> '\N' THEN s END;
CREATE MACRO text_key(s) AS md5(s)::UUID;
CREATE MACRO with_line_feeds(s) AS CASE
    WHEN contains(s, chr(13)) THEN regexp_replace(s, '\r\n?', chr(10), 'g') ELSE s END;
CREATE MACRO composed(s) AS CASE
    WHEN strlen(s) > length(s) AND regexp_matches(s, '[\pM\x{1160}-\x{11ff}]')
    THEN nfc_normalize(s) ELSE s END;
"""


def literal(text: str | Path) -> str:
    """The only way in which a user's text enters SQL. Column names never do."""
    return "'" + str(text).replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


class Workspace:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.db = duckdb.connect(
            config={
                "memory_limit": MEMORY_LIMIT,
                "temp_directory": str(folder / "spill"),
                "autoinstall_known_extensions": False,
            }
        )
        self.run(f"SET threads = {min(self.value('SELECT current_setting($$threads$$)'), MAX_THREADS)}")
        # Joins run as written: the wide table streams on the left, and the narrow one on the right is held.
        # `in_clause` would turn a long IN list into a join, whose threads return rows in any order.
        self.run("SET disabled_optimizers = 'join_order,build_side_probe_side,in_clause'")
        self.run("SET TimeZone = 'UTC'; SET Calendar = 'gregorian'; SET enable_progress_bar = false")
        self.run("SET arrow_large_buffer_size = true; SET python_enable_replacements = false;" + _TIDY)
        self.run("SET streaming_buffer_size = '128MB'")  # lets the readers work ahead of the consumer
        self.db.create_function("nested_text", _nested_text, ["VARCHAR"], "VARCHAR")

    def scratch_file(self) -> Path:
        return self._folder / uuid.uuid4().hex

    def run(self, sql: str) -> None:
        self.db.execute(sql).fetchall()

    def first(self, sql: str) -> Any:
        """The first row, or None."""
        return next(iter(self.db.execute(sql).fetchall()), None)

    def value(self, sql: str) -> Any:
        return self.first(sql)[0]

    def table(self, sql: str) -> pa.Table:
        return self.db.sql(sql).to_arrow_table()

    def stream(self, sql: str) -> Iterator[pa.Table]:
        for batch in self.db.sql(sql).to_arrow_reader(BATCH_ROWS):
            yield pa.Table.from_batches([batch])

    def batches(self, sql: str) -> Iterator[dict[str, pa.ChunkedArray]]:
        for piece in self.stream(sql):
            yield dict(zip(piece.column_names, piece.columns, strict=True))

    def insert(self, table: str, select: str, pieces: Iterable[pa.Table]) -> None:
        """Runs `INSERT INTO table select` for each piece, which `select` sees as `piece`."""
        with self.db.cursor() as cursor:  # the pieces may be streaming from the main connection
            for piece in pieces:
                cursor.register("piece", piece)
                cursor.execute(f"INSERT INTO {table} {select}").fetchall()


@contextmanager
def workspace() -> Iterator[Workspace]:
    try:
        with _scratch_folder() as folder, closing((space := Workspace(folder)).db):
            yield space
    except (duckdb.IOException, duckdb.OutOfMemoryException, OSError) as error:
        place, cause = tempfile.gettempdir(), str(error).splitlines()[0]
        raise StorageError(f"no room to work in {place} (TMPDIR chooses the place): {cause}") from None
    except RuntimeError as error:
        if isinstance(error.__cause__, KeyboardInterrupt):  # how DuckDB passes on Ctrl-C
            raise KeyboardInterrupt from None
        raise


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Another process removes it, when told to or when this one dies, as no handler runs on SIGKILL."""
    folder = tempfile.mkdtemp(prefix="dytag-import-")
    command = ["/bin/sh", "-c", 'trap "" HUP INT TERM; read -r _; command -p rm -rf "$0"', folder]
    cleaner = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    try:
        yield Path(folder)
    finally:
        cleaner.communicate(b"\n")


# These stand in for a value, so that staging can name the row.
TOO_DEEP, SEVERAL = "\0too deep", "\0several"


def _nested_text(document: str) -> str:
    try:
        return _flatten(json.loads(document, parse_int=str, parse_float=str, parse_constant=str), MAX_NESTING)
    except (RecursionError, DataError):
        return TOO_DEEP


def _flatten(value: Any, levels_left: int) -> str:
    if not isinstance(value, dict | list):
        return json.dumps(value) if isinstance(value, bool) else (value or "").strip()
    if not levels_left:
        raise DataError("nested too deeply")
    pairs = value.items() if isinstance(value, dict) else (("", item) for item in value)
    texts = ((key.rstrip(": "), _flatten(item, levels_left - 1)) for key, item in pairs)
    return "; ".join(f"{key}: {text}" if key else text for key, text in texts if text)
