"""Events' texts, kept in plain files outside the database.

They are most of a large input and are needed only once more, in another order. Left in DuckDB they are
spilled and reloaded by every step, which doubles an import's time.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa

BUCKET_BYTES = 128 << 20


class Spool:
    """Tables, appended to a file and read back once, in order."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.bytes = 0

    def append(self, table: pa.Table) -> None:
        self.bytes += table.nbytes
        with pa.OSFile(str(self._path), "ab") as file, pa.ipc.new_stream(file, table.schema) as stream:
            stream.write_table(table)

    def drain(self) -> Iterator[pa.Table]:
        if not self._path.exists():
            return
        with pa.OSFile(str(self._path)) as file:
            while file.tell() < file.size():
                yield pa.ipc.open_stream(file).read_all()
        self._path.unlink()


def numbered_rows(spool: Spool, rows: np.ndarray, numbers: np.ndarray) -> Iterator[pa.Table]:
    """The spool's texts at the ascending `rows`, each with its number."""
    start = 0
    for piece in spool.drain():
        low, high = np.searchsorted(rows, [start, start + len(piece)])
        chosen = piece if high - low == len(piece) else piece.take(rows[low:high] - start)
        yield pa.table({"number": numbers[low:high], "text": chosen["text"]})
        start += len(piece)


def in_number_order(pieces: Iterable[pa.Table], numbers: range, size: int, stem: Path) -> Iterator[pa.Table]:
    """Sorts about `size` bytes of rows that have each of the numbers once, a bucket of them at a time."""
    step = max(len(numbers) * BUCKET_BYTES // max(size, BUCKET_BYTES), 1)
    starts = numbers[::step]
    buckets = [Spool(stem.with_suffix(f".{index}")) for index in range(len(starts))]
    for unsorted in pieces:
        piece = _sorted(unsorted)
        cuts = np.searchsorted(piece["number"].to_numpy(), [*starts, numbers.stop])
        for index in np.flatnonzero(np.diff(cuts)):
            buckets[index].append(piece[cuts[index] : cuts[index + 1]])
    with ThreadPoolExecutor(1) as pool:  # the next bucket is sorted while this one is written
        ahead = None
        for bucket in buckets:
            current, ahead = ahead, pool.submit(lambda own: _sorted(pa.concat_tables(own.drain())), bucket)
            if current:
                yield current.result()
        if ahead:
            yield ahead.result()


def _sorted(table: pa.Table) -> pa.Table:
    return table.take(np.argsort(table["number"].to_numpy()))
