"""Sources whose columns have types: Parquet files, data frames and Arrow tables."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dytag_dist.data.importing.json_part import pointer
from dytag_dist.data.importing.part import Column, Kind, Part, cut
from dytag_dist.data.importing.workspace import Workspace
from dytag_dist.errors import DataError
from dytag_dist.storage import Location

_PIECE_ROWS = 1 << 16


class ArrowPart(Part):
    """Scalars become text without loss, so that they take the same path as the fields of a CSV file."""

    def field_type(self, index: int) -> pa.DataType:
        raise NotImplementedError

    def pieces(self, columns: Sequence[Column]) -> Iterator[list[pa.Array]]:
        """The columns as they are, a run of rows at a time."""
        raise NotImplementedError

    def kind(self, column: Column) -> Kind:
        kind = self.field_type(column.index)
        if not pa.types.is_nested(kind):
            return "json" if column.path else "number" if _has_point(kind) else "text"
        is_numbers = hasattr(kind, "value_type") and pa.types.is_floating(kind.value_type)
        return "numbers" if is_numbers and not column.path else "json"

    def read(self, columns: Sequence[Column], select: Callable[[str], str]) -> Iterator[pa.Table]:
        names = [f"c{number}" for number in range(len(columns))]
        chosen = ", ".join(
            f"json_extract(to_json({name}), {pointer(column.path)}) AS {name}"
            if self.kind(column) == "json"
            else name
            for name, column in zip(names, columns, strict=True)
        )
        blank = " AND ".join(f"piece.{name} IS NULL" for name in names)
        with self._errors():
            for piece in self.pieces(columns):
                self.space.db.register("piece", pa.table([_readable(array) for array in piece], names))
                yield self.space.table(select(f"(SELECT {chosen}, {blank} AS blank FROM piece)"))

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, duckdb.NotImplementedException, duckdb.InvalidInputException) as error:
            raise DataError(f"{self.label} cannot be read: {cut(str(error), 200)}") from None


class ParquetPart(ArrowPart):
    def __init__(self, space: Workspace, file: Location) -> None:
        super().__init__(space, file.url, [])
        self._file = file
        with file.open() as raw, self._errors():
            self._schema = pq.read_schema(raw)
        self.names = self._schema.names

    def field_type(self, index: int) -> pa.DataType:
        return self._schema.types[index]

    def pieces(self, columns: Sequence[Column]) -> Iterator[list[pa.Array]]:
        names = [self.names[column.index] for column in columns]
        with self._file.open() as raw:
            file = pq.ParquetFile(raw, pre_buffer=False, buffer_size=8 << 20)
            for batch in file.iter_batches(_PIECE_ROWS, columns=list(set(names)), use_threads=False):
                yield [batch[name] for name in names]


class FramePart(ArrowPart):
    def __init__(self, space: Workspace, frame: Any) -> None:
        if not isinstance(frame, pa.Table):
            if not hasattr(frame, "iloc"):
                raise DataError(f"expected a path, a DataFrame or an Arrow table, got {type(frame).__name__}")
            if any(name is not None and name not in frame.columns for name in frame.index.names):
                frame = frame.reset_index(allow_duplicates=True)
        names = frame.column_names if isinstance(frame, pa.Table) else frame.columns
        super().__init__(space, "the data frame", [str(name) for name in names])
        self._frame = frame
        self._arrays: dict[int, pa.Array] = {}

    def field_type(self, index: int) -> pa.DataType:
        return self._array(index).type

    def pieces(self, columns: Sequence[Column]) -> Iterator[list[pa.Array]]:
        for start in range(0, len(self._frame), _PIECE_ROWS):
            yield [self._array(column.index)[start : start + _PIECE_ROWS] for column in columns]

    def _array(self, index: int) -> pa.Array:
        if isinstance(self._frame, pa.Table):
            return self._frame.column(index)
        if index not in self._arrays:
            series = self._frame.iloc[:, index]
            try:
                self._arrays[index] = pa.array(series, from_pandas=True)
            except (pa.ArrowException, OverflowError):  # mixed types, or whole numbers beyond 64 bits
                self._arrays[index] = pa.array(series.map(str, na_action="ignore"), from_pandas=True)
        return self._arrays[index]


def _has_point(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _readable(array: pa.Array) -> pa.Array:
    kind = array.type
    if pa.types.is_dictionary(kind):
        return _readable(array.cast(kind.value_type))
    if pa.types.is_nested(kind):
        is_numbers = hasattr(kind, "value_type") and pa.types.is_floating(kind.value_type)
        return array.cast(pa.large_list(pa.float32())) if is_numbers else array
    if isinstance(kind, pa.UuidType):
        return pa.array([value and str(value) for value in array.to_pylist()], pa.large_string())
    if pa.types.is_timestamp(kind):
        array = array.cast(pa.timestamp(kind.unit))  # the instant in UTC
    if pa.types.is_decimal(kind):  # a database's NUMBER, such as 7.0000000000
        return pc.replace_substring_regex(array.cast(pa.large_string()), r"\.0+$", "")
    if pa.types.is_floating(kind):
        # A column of whole numbers turns to floats when one is missing; 7.0 is still node 7.
        exact = array.cast(pa.float64())
        is_whole = pc.and_(pc.equal(pc.floor(exact), exact), pc.less(pc.abs(exact), 2.0**53))
        whole = pc.if_else(is_whole, exact, None).cast(pa.int64()).cast(pa.large_string())
        rest = pc.if_else(pc.is_nan(exact), None, exact if kind == pa.float16() else array)
        return pc.coalesce(whole, rest.cast(pa.large_string()))
    return array.cast(pa.large_string())
