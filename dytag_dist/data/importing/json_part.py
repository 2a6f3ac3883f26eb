"""JSON Lines, or one JSON array of objects."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa

from dytag_dist.data.importing.options import MAX_ROW_BYTES
from dytag_dist.data.importing.part import Column, Kind, Part, cut
from dytag_dist.data.importing.workspace import Workspace, literal
from dytag_dist.errors import DataError


def pointer(keys: Sequence[str]) -> str:
    """A JSON Pointer, as SQL."""
    return literal("".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys))


class JsonPart(Part):
    def __init__(self, space: Workspace, label: str, path: Path, is_array: bool) -> None:
        super().__init__(space, label, [])
        self._path, self._is_array = path, is_array
        self._scan = f"""read_json_objects({literal(path)}, compression = 'uncompressed',
            format = '{"array" if is_array else "unstructured"}', maximum_object_size = {MAX_ROW_BYTES})"""
        with self._errors():
            # Every row is looked at, since a field may first appear in the last one.
            shapes = space.table(f"""SELECT json_keys(json) AS keys, min(row) AS row
                FROM (SELECT json, row_number() OVER () - 1 AS row FROM {self._scan})
                GROUP BY keys ORDER BY row""").to_pylist()
        for shape in shapes:
            if len(set(shape["keys"])) < len(shape["keys"]):
                raise DataError(f"{label}, {self.place(shape['row'])}: a field is given twice; keep one")
        self.names = list(dict.fromkeys(key for shape in shapes for key in shape["keys"]))

    def kind(self, column: Column) -> Kind:
        return "json"

    def read(self, columns: Sequence[Column], select: Callable[[str], str]) -> Iterator[pa.Table]:
        pointers = ", ".join(pointer([self.names[column.index], *column.path]) for column in columns)
        chosen = ", ".join(f"fields[{number + 1}] AS c{number}" for number in range(len(columns)))
        rows = f"SELECT json_extract(json, [{pointers}]) AS fields, json::VARCHAR = '{{}}' AS blank"
        with self._errors():
            relation = f"(SELECT {chosen}, blank FROM ({rows} FROM {self._scan}))"
            yield from self.space.stream(select(relation))

    def place(self, row: int) -> str:
        if not self._is_array:
            starts = (number for number, line in self._lines() if line.lstrip()[:1] == "{")
            if line := next(itertools.islice(starts, row, None), None):
                return f"line {line}"
        return super().place(row)

    def _lines(self) -> Iterator[tuple[int, str]]:
        with self._path.open(encoding="utf-8", newline="\n") as file:
            yield from ((number, line) for number, line in enumerate(file, 1) if line.strip())

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except duckdb.InvalidInputException as error:
            if "maximum_object_size" in str(error):
                raise DataError(
                    f"{self.label} has a row over the limit of {MAX_ROW_BYTES >> 20} MiB"
                ) from None
            for number, line in () if self._is_array else self._lines():
                try:
                    json.dumps(json.loads(line), ensure_ascii=False).encode()
                except (ValueError, RecursionError):
                    raise DataError(
                        f"{self.label}, line {number}: {cut(line.strip())!r} is not one valid JSON object; "
                        "mend or remove the line"
                    ) from None
            cause = re.sub(r' in file ".*?"', "", str(error).splitlines()[0])
            raise DataError(f"{self.label} is not valid JSON: {cut(cause, 200)}") from None
