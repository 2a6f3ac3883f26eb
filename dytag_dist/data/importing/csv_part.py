"""Delimited text. The header settles the dialect, and DuckDB then reads strictly, guessing nothing."""

import csv
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from dytag_dist.data.importing.options import MAX_ROW_BYTES, MAX_TITLE_LINES
from dytag_dist.data.importing.part import Column, Kind, Part, cut, plain
from dytag_dist.data.importing.spellings import Hints
from dytag_dist.data.importing.workspace import Workspace, literal
from dytag_dist.errors import DataError

DELIMITERS = (",", "\t", ";", "|", " ")
FEATURE_LIST = "comma_separated_list_of_features"  # JODIE's one name for all the remaining columns
_MAX_REJECTS = 100_000
_UNRECORDED = ", and the dataset does not record how its first files were read"
_QUOTE_ADVICE = 'a quote inside a quoted field is written ""; if the file never quotes, pass --no-quotes'


class _Row(NamedTuple):
    line: int  # counted from 0
    delimiter: str
    cells: list[str]


class CsvPart(Part):
    has_nested_fields = False

    def __init__(
        self, space: Workspace, label: str, path: Path, hints: Hints, expected: Collection[str]
    ) -> None:
        """The header is the row that holds most of the `expected` names."""
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_BYTES))
        self._path, self.label = path, label
        with path.open(encoding="utf-8", newline="\n") as file:
            self._head = list(itertools.islice(iter(lambda: file.readline(1 << 20), ""), MAX_TITLE_LINES + 2))
        given, earlier = hints.given, hints.earlier
        self._delimiters = [given.delimiter] if given.delimiter else [earlier.delimiter or ",", *DELIMITERS]
        top, names = self._top(hints, {plain(name) for name in expected})
        self._delimiter = top.delimiter
        has_header = [plain(cell) for cell in top.cells[: len(names)]] == [plain(name) for name in names]
        self._first_line = top.line + has_header * (1 + sum(cell.count("\n") for cell in top.cells))
        super().__init__(space, label, self._fitted(names))
        self.shown = {"delimiter": top.delimiter, "columns": [] if has_header else names}
        has_quoted_header = has_header and self._head[top.line].startswith('"')
        self._quotes_unsettled = given.quotes is None and earlier.quotes is None and not has_quoted_header
        if hints.unrecorded and self._quotes_unsettled:
            self._refuse_unclear_quotes()
        self._blank_top()

    def kind(self, column: Column) -> Kind:
        return "text"

    def advice(self) -> str:
        headerless = "if the file has no header, name its columns with --columns a,b,c"
        return super().advice() if self._is_recognised else headerless

    def read(self, columns: Sequence[Column], select: Callable[[str], str]) -> Iterator[pa.Table]:
        chosen = ", ".join(f"f{column.index} AS c{number}" for number, column in enumerate(columns))
        fields = ", ".join(f"f{index}" for index in range(len(self.names)))
        # Files that were joined end to end repeat their header.
        header = " AND ".join(f"ltrim(f{c.index}, chr(65279)) = {literal(c.name)}" for c in columns[:3])
        blank = f"""CASE WHEN trimmed(f{columns[0].index}) IS NULL THEN trimmed(concat({fields})) IS NULL
            ELSE {len(columns) > 1} AND coalesce({header}, false) END"""
        relation, rows = f"(SELECT {chosen}, {blank} AS blank FROM {self._scan()})", 0
        with self._checked():
            for piece in self.space.stream(select(relation)):
                rows += len(piece)
                yield piece
        if self._quotes_unsettled:
            self._refuse_swallowed_rows(rows)

    def place(self, row: int) -> str:
        read = (line for line, cells in self._records() if len(cells) >= len(self.names))
        return f"line {next(itertools.islice(read, row, None), '?')}"

    def decimal_mark(self, columns: Sequence[Column], hints: Hints) -> str | None:
        earlier = hints.earlier
        if not columns or (self._delimiter == "," and not earlier.decimal and not hints.unrecorded):
            return None
        values = ", ".join(f"f{column.index}" for column in columns)
        with self._checked():
            comma, point, unclear = self.space.first(rf"""
                SELECT bool_or(regexp_full_match(v, '[-+]?[\d.]*,\d+([eE].*)?') AND NOT grouped),
                    bool_or(regexp_full_match(v, '[-+]?[\d,]*\.\d+([eE].*)?') AND NOT grouped),
                    min(v) FILTER (grouped AND contains(v, '.'))
                FROM (SELECT v, regexp_full_match(v, '[-+]?[1-9]\d{{0,2}}[.,]\d{{3}}') AS grouped
                    FROM (SELECT trimmed(v) AS v FROM (SELECT unnest([{values}]) AS v FROM {self._scan()}))
                    WHERE regexp_matches(v, '[.,]'))""")
        if comma or point:
            if comma and point:
                return None
            self.shown["decimal"] = "," if comma else "."
            return str(self.shown["decimal"])
        if earlier.decimal and earlier.delimiter in (None, self._delimiter):
            return earlier.decimal
        if unclear and (self._delimiter == ";" or earlier.decimal == "," or hints.unrecorded):
            raise DataError(
                f"{self.label}: the point in {unclear!r} may mark decimals or thousands"
                f"{_UNRECORDED * hints.unrecorded}; pass --decimal . or --decimal ,"
            )
        return None

    def _top(self, hints: Hints, expected: set[str]) -> tuple[_Row, list[str]]:
        """The header, or the first row of a file that has none, and the columns' names."""
        given, earlier = hints.given, hints.earlier
        self._quotes, self._is_recognised = given.quotes is not False, True
        header = None if given.columns else self._header(expected)
        known = expected.intersection(map(plain, header.cells)) if header else set()
        if header and earlier.columns and (len(known) < 2 or any(map(_is_number, header.cells))):
            header = None
        # A file that quotes its header quotes its rows too, however the earlier ones were written.
        if given.quotes is None and earlier.quotes is False:
            self._quotes = bool(header and '"' in self._head[header.line])
        if header:
            self._is_recognised = bool(known)
            return header, [cell.strip() for cell in header.cells]
        names = list(given.columns or earlier.columns)
        return self._first_row(len(names)), names

    def _refuse_unclear_quotes(self) -> None:
        """Where a field starts with a quote, and every line is a whole row also without quoting."""
        first = None
        with self._path.open(encoding="utf-8", newline="\n") as file:
            for number, line in itertools.islice(enumerate(file, 1), self._first_line, None):
                cells = line.split(self._delimiter)
                if line.strip() and len(cells) != len(self.names):
                    return
                if not first and any(cell.startswith('"') for cell in cells):
                    first = number
        if first:
            raise DataError(
                f"{self.label}, line {first}: the quote may enclose a field or be part of it{_UNRECORDED}; "
                "pass --quotes or --no-quotes"
            )

    def _reader(self, lines: Iterable[str], delimiter: str, strict: bool = False) -> Any:
        quoting: Any = csv.QUOTE_MINIMAL if self._quotes else csv.QUOTE_NONE
        return csv.reader(
            lines, delimiter=delimiter, quoting=quoting, skipinitialspace=delimiter != " ", strict=strict
        )

    def _candidates(self) -> Iterator[_Row]:
        for line in range(min(len(self._head), MAX_TITLE_LINES + 1)):
            for delimiter in self._delimiters:
                yield _Row(line, delimiter, next(self._reader(self._head[line : line + 20], delimiter), []))

    def _header(self, expected: set[str]) -> _Row:
        def splits(row: _Row) -> bool:
            is_comment = self._head[row.line].startswith("#")
            return row.delimiter != " " and sum(map(bool, row.cells)) > 1 and not is_comment

        def fit(row: _Row) -> tuple[int, bool]:
            # A row of data may hold one of the names by chance, and its prose several.
            known = len(expected.intersection(map(plain, row.cells)))
            is_prose = row.delimiter == " " and row.line >= first_split
            return (0 if known < 2 or is_prose else known, splits(row))

        candidates = list(self._candidates())
        first_split = next((row.line for row in candidates if splits(row)), len(self._head))
        header = max(candidates, key=fit)
        above: list[str] = next(self._reader(self._head[: header.line][-1:], header.delimiter), [])
        is_full = len(above) == len(header.cells) > 2 and all(above) and not above[0].startswith(("#", "%"))
        if is_full and any(re.fullmatch(r"[\d\W]+", cell) for cell in above):
            raise DataError(
                f"{self.label}, line {header.line}: data above the header; move the header to the top or, "
                "if there is none, name the columns with --columns a,b,c"
            )
        return header

    def _first_row(self, width: int) -> _Row:
        """Of a file with no header. Only comments and one-cell titles may stand above it."""
        for line, same_line in itertools.groupby(self._candidates(), lambda row: row.line):
            rows = list(same_line)
            if re.match(r"[#%](\s|$)", self._head[line]):
                continue
            for row in rows:
                fits = len(row.cells) >= width and not any(row.cells[width:])
                if fits and sum(map(bool, row.cells)) > 1 and (row.delimiter != " " or _has_number(row)):
                    return row
            is_split = any(row.delimiter != " " and sum(map(bool, row.cells)) > 1 for row in rows)
            if is_split or (len(words := self._head[line].split()) > 1 and all(map(_is_number, words))):
                break
        raise DataError(
            f"{self.label}, line {line + 1}: --columns names {width} columns, which does not fit "
            f"{cut(self._head[line].strip())!r}"
        )

    def _fitted(self, names: list[str]) -> list[str]:
        """The names, to the width of the first row."""
        cells = next((cells for _, cells in self._records() if any(map(str.strip, cells))), names)
        is_jodie = len(names) == 5 and len(cells) > 6 and all(map(_is_number, cells[2:]))
        if names[-1:] == [FEATURE_LIST] or is_jodie:
            return names[:-1] + [f"{FEATURE_LIST} {n + 1}" for n in range(len(cells) - len(names) + 1)]
        while len(names) > len(cells) and not names[-1]:
            names.pop()
        return names

    def _records(self, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Each record with the line it starts on. Slow, so for the first row and for messages only."""
        with self._path.open(encoding="utf-8", newline="\n") as file:
            reader = self._reader(itertools.islice(file, self._first_line, None), self._delimiter, strict)
            line = self._first_line + 1
            try:
                for cells in reader:
                    yield line, cells
                    line = self._first_line + reader.line_num + 1
            except csv.Error:
                raise DataError(f"{self.label}, line {line}: unbalanced quotes; {_QUOTE_ADVICE}") from None

    def _scan(self) -> str:
        types = ", ".join(f"f{index}: 'VARCHAR'" for index in range(len(self.names)))
        quote = literal('"' if self._quotes else "")
        return rf"""read_csv({literal(self._path)}, auto_detect = false, header = false,
            columns = {{{types}}},
            delim = {literal(self._delimiter)}, quote = {quote}, escape = {quote}, new_line = '\n',
            skip = {self._first_line}, compression = 'none', strict_mode = true, hive_partitioning = false,
            max_line_size = {MAX_ROW_BYTES}, buffer_size = {2 * MAX_ROW_BYTES},
            store_rejects = true, rejects_limit = {_MAX_REJECTS})"""

    def _blank_top(self) -> None:
        """Overwrites the title and header in our copy, so that their quotes cannot upset `skip`."""
        top = "".join(self._head[: self._first_line]).encode()
        with self._path.open("r+b") as file:
            file.write(b"".join(b"x" * (len(line) - 1) + b"\n" for line in top.splitlines(keepends=True)))

    @contextmanager
    def _checked(self) -> Iterator[None]:
        """Around a scan. Rows that do not fit the header are an error, unless they are empty."""
        self.space.run("DROP TABLE IF EXISTS reject_errors; DROP TABLE IF EXISTS reject_scans")
        try:
            yield
            cause = self.space.value(rf"""SELECT coalesce(
                min(error_message) FILTER (NOT regexp_full_match(csv_line, '[\s,;|\x1a]*')),
                CASE WHEN count(*) >= {_MAX_REJECTS} THEN 'too many empty rows' END) FROM reject_errors""")
        except (duckdb.InvalidInputException, duckdb.NotImplementedException) as error:
            cause = str(error).splitlines()[0]
        if cause:
            raise self._misfit(cause)

    def _refuse_swallowed_rows(self, rows: int) -> None:
        """Many files never quote. One text's opening quote then runs on to another's last."""
        mark, marks, count = self._delimiter.encode(), len(self.names) - 1, 0
        with self._path.open("rb") as file:
            for text in itertools.islice(file, self._first_line, None):
                if text != b"\n" and text.count(mark) != marks:
                    return
                count += text != b"\n"
        if marks and count > rows:
            line = next(line for line, cells in self._records() if any("\n" in cell for cell in cells))
            raise DataError(
                f"{self.label}, line {line}: a quote runs on over lines that look like rows of their own; "
                "if the file never quotes, pass --no-quotes, and if it does, --quotes"
            )

    def _misfit(self, cause: str) -> DataError:
        width = len(self.names)
        for line, cells in self._records(strict=True):
            if sum(map(len, cells)) > MAX_ROW_BYTES:
                return DataError(
                    f"{self.label}, line {line}: over the limit of {MAX_ROW_BYTES >> 20} MiB a row"
                )
            if any(map(str.strip, cells)) and (len(cells) < width or any(cells[width:])):
                return DataError(
                    f"{self.label}, line {line}: {len(cells)} fields where the header has {width}, in "
                    f"{cut(self._delimiter.join(cells))!r}; complete the row, or put quotes around text "
                    f"that holds {self._delimiter!r} or a line break"
                )
        return DataError(f"{self.label} cannot be read as CSV: {cut(cause, 200)}")


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"\s*[-+]?[\d.]+([eE][-+]?\d+)?\s*", cell))


def _has_number(row: _Row) -> bool:
    return any(map(_is_number, row.cells)) or bool(re.search(r"\d-\d", " ".join(row.cells)))
