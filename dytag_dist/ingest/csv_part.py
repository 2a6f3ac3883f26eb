"""Delimited text. The header settles the dialect, and DuckDB then reads strictly.

DuckDB's own sniffer would take the rows above a malformed one for a title, and drop them unseen.
"""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from dytag_dist.errors import DataError
from dytag_dist.ingest.database import ScratchDatabase, literal
from dytag_dist.ingest.options import MAX_ROW_BYTES, MAX_TITLE_LINES, NUMBER, ROW_LIMIT, Hints
from dytag_dist.ingest.part import Column, Kind, Part, cut, plain

DELIMITERS = (",", "\t", ";", "|", " ")
FEATURE_LIST = "comma_separated_list_of_features"  # JODIE's one name for all the remaining columns
_MAX_REJECTS = 100_000
_UNRECORDED = ", and the dataset does not record how its first files were read"
_is_number = re.compile(rf"\s*{NUMBER}\s*").fullmatch


class _Row(NamedTuple):
    line: int  # counted from 0
    delimiter: str
    cells: list[str]

    @property
    def is_split(self) -> bool:
        """Into several cells, and not merely at spaces as any title is."""
        return self.delimiter != " " and sum(map(bool, self.cells)) > 1


class CsvPart(Part):
    has_nested_fields = False

    def __init__(
        self, db: ScratchDatabase, label: str, hints: Hints, path: Path, expected: Collection[str]
    ) -> None:
        super().__init__(db, label, hints)
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_BYTES))
        given, earlier, self._unrecorded = hints.given, hints.earlier, _UNRECORDED * hints.unrecorded
        self._path, self._first_line, self._quotes = path, 0, given.quotes is not False
        self._head = list(itertools.islice(self._lines(), MAX_TITLE_LINES + 2))
        header = None if given.columns else self._header({plain(name) for name in expected})
        has_quoted_header = bool(header and '"' in self._head[header.line])
        if given.quotes is None and earlier.quotes is False:
            self._quotes = has_quoted_header
        self._may_not_quote = given.quotes is None and earlier.quotes is None and not has_quoted_header

        names = [cell.strip() for cell in header.cells] if header else list(given.columns or earlier.columns)
        top = header or self._first_row(len(names))
        has_header = [plain(cell) for cell in top.cells[: len(names)]] == [plain(name) for name in names]
        self._delimiter = top.delimiter
        self._first_line = top.line + has_header * (1 + sum(cell.count("\n") for cell in top.cells))
        self.names = self._fitted(names)
        hints.record.update(delimiter=top.delimiter, columns=[] if has_header else names)
        with path.open("r+b") as copy:  # so that quotes in a title cannot upset DuckDB's `skip`
            copy.write(re.sub(rb"[^\n]", b"x", "".join(self._head[: self._first_line]).encode()))

    def kind(self, position: int) -> Kind:
        return "text"

    def feed(self, columns: Sequence[Column], sql: str) -> None:
        chosen = ", ".join(f"f{column.position} AS c{number}" for number, column in enumerate(columns))
        fields = ", ".join(f"f{index}" for index in range(len(self.names)))
        # Files that were joined end to end repeat their header.
        header = " AND ".join(f"ltrim(f{c.position}, chr(65279)) = {literal(c.name)}" for c in columns[:3])
        blank = f"""CASE WHEN trimmed(f{columns[0].position}) IS NULL THEN trimmed(concat({fields})) IS NULL
            ELSE {len(columns) > 1} AND coalesce({header}, false) END"""
        [rows] = self._scan(f"{chosen}, {blank} AS blank", sql)
        if self._may_not_quote:
            self._refuse_unclear_quotes(rows)

    def place(self, row: int) -> str:
        read = (line for line, cells in self._records() if len(cells) >= len(self.names))
        return f"line {next(itertools.islice(read, row, None), '?')}"

    def decimal_mark(self, columns: Sequence[Column]) -> str | None:
        earlier, unrecorded = self.hints.earlier, self.hints.unrecorded
        if not columns or (self._delimiter == "," and not earlier.decimal and not unrecorded):
            return None
        marks, unclear = self._scan(
            f"unnest([{', '.join(f'f{column.position}' for column in columns)}]) AS v",
            r"""SELECT list(DISTINCT regexp_extract(v, '([.,])[^.,]*$', 1)) FILTER (NOT grouped),
                min(v) FILTER (grouped AND contains(v, '.'))
            FROM (SELECT v, regexp_full_match(v, '[-+]?[1-9]\d{0,2}[.,]\d{3}') AS grouped
                FROM (SELECT trimmed(v) AS v FROM cells)
                WHERE regexp_full_match(v, '[-+]?([\d.]*,|[\d,]*\.)\d+([eE][-+]?\d+)?'))""",
        )
        if marks and len(marks) == 1:
            self.hints.record["decimal"] = marks[0]
            return str(marks[0])
        if not marks and earlier.decimal and earlier.delimiter in (None, self._delimiter):
            return earlier.decimal
        if not marks and unclear and (self._delimiter == ";" or earlier.decimal == "," or unrecorded):
            problem = f"the point in {unclear!r} may mark decimals or thousands{self._unrecorded}"
            raise DataError(f"{self.label}: {problem}; pass --decimal . or --decimal ,")
        return None

    def _error(self, line: int, problem: str) -> DataError:
        return DataError(f"{self.label}, line {line}: {problem}")

    def _lines(self) -> Iterator[str]:
        with self._path.open(encoding="utf-8", newline="\n") as file:
            yield from itertools.islice(file, self._first_line, None)

    def _reader(self, lines: Iterable[str], delimiter: str, strict: bool = False) -> Any:
        quoting: Any = csv.QUOTE_MINIMAL if self._quotes else csv.QUOTE_NONE
        return csv.reader(
            lines, delimiter=delimiter, quoting=quoting, skipinitialspace=delimiter != " ", strict=strict
        )

    def _candidates(self) -> list[_Row]:
        """Each of the first lines, split at each delimiter."""
        given, earlier = self.hints.given.delimiter, self.hints.earlier.delimiter
        if given is not None and (len(given) != 1 or given in '"\r\n'):
            raise DataError(f"the delimiter must be one character, not {given!r}")
        return [
            _Row(line, delimiter, next(self._reader(self._head[line : line + 20], delimiter), []))
            for line in range(min(len(self._head), MAX_TITLE_LINES + 1))
            for delimiter in ([given] if given else [earlier or ",", *DELIMITERS])
        ]

    def _header(self, expected: set[str]) -> _Row | None:
        """The row that holds most of the expected names. None where the remembered names serve."""
        rows = self._candidates()
        first = next((row for row in rows if row.is_split and self._head[row.line][0] != "#"), None)
        # A row of data may hold one of the names by chance, and its prose several.
        rows = [row for row in rows if row.delimiter != " " or not first or row.line < first.line]
        header = max(rows, key=lambda row: len(expected & set(map(plain, row.cells))))
        is_recognised = len(expected & set(map(plain, header.cells))) > 1
        if self.hints.earlier.columns and (not is_recognised or any(map(_is_number, header.cells))):
            return None
        if not is_recognised:
            self.advice = "name one of those or, if the file has no header, its columns with --columns a,b,c"
            return first or rows[0]
        above: list[str] = next(self._reader(self._head[: header.line][-1:], header.delimiter), [])
        is_full = len(above) == len(header.cells) > 2 and all(above) and not above[0].startswith(("#", "%"))
        if is_full and any(re.fullmatch(r"[\d\W]+", cell) for cell in above):
            advice = "move the header to the top or, if there is none, name the columns with --columns a,b,c"
            raise self._error(header.line, f"data above the header; {advice}")
        return header

    def _first_row(self, width: int) -> _Row:
        """Of a file with no header. Only comments and one-cell titles may stand above it."""
        last = len(self._head) - 1  # the first line that must be data
        for row in self._candidates():
            text, words = self._head[row.line], self._head[row.line].split()
            if row.line > last or re.match(r"[#%](\s|$)", text):
                continue
            is_data = row.is_split or any(map(_is_number, row.cells)) or re.search(r"\d-\d", text)
            if is_data and len(row.cells) >= width and not any(row.cells[width:]):
                return row
            if row.is_split or (len(words) > 1 and all(map(_is_number, words))):
                last = row.line
        raise self._error(
            last + 1, f"--columns names {width} columns, which does not fit {cut(self._head[last].strip())!r}"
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
        reader, line = self._reader(self._lines(), self._delimiter, strict), self._first_line + 1
        try:
            for cells in reader:
                yield line, cells
                line = self._first_line + reader.line_num + 1
        except csv.Error:
            advice = 'a quote inside a quoted field is written ""; if the file never quotes, pass --no-quotes'
            raise self._error(line, f"unbalanced quotes; {advice}") from None

    def _scan(self, select: str, sql: str) -> Any:
        """Runs the statement over the view `cells`. Rows that do not fit the header must be empty."""
        width, quote = len(self.names), literal('"' * self._quotes)
        types = ", ".join(f"f{index}: 'VARCHAR'" for index in range(width))
        try:
            result = self.db.run(rf"""DROP TABLE IF EXISTS reject_errors; DROP TABLE IF EXISTS reject_scans;
                CREATE OR REPLACE VIEW cells AS SELECT {select} FROM read_csv({literal(self._path)},
                    auto_detect = false, header = false, columns = {{{types}}}, skip = {self._first_line},
                    delim = {literal(self._delimiter)}, quote = {quote}, escape = {quote}, new_line = '\n',
                    compression = 'none', strict_mode = true, hive_partitioning = false,
                    max_line_size = {MAX_ROW_BYTES}, buffer_size = {2 * MAX_ROW_BYTES},
                    store_rejects = true, rejects_limit = {_MAX_REJECTS}); {sql}""")
            cause = self.db.value(rf"""SELECT coalesce(
                min(error_message) FILTER (NOT regexp_full_match(csv_line, '[\s,;|\x1a]*')),
                CASE WHEN count(*) >= {_MAX_REJECTS} THEN 'too many empty rows' END) FROM reject_errors""")
        except (duckdb.InvalidInputException, duckdb.NotImplementedException) as error:
            cause = str(error).splitlines()[0]
        if not cause:
            return result
        for line, cells in self._records(strict=True):  # DuckDB counts records, where users count lines
            if sum(map(len, cells)) > MAX_ROW_BYTES:
                raise self._error(line, f"a row {ROW_LIMIT}")
            if any(map(str.strip, cells)) and (len(cells) < width or any(cells[width:])):
                row = cut(self._delimiter.join(cells))
                problem = f"{len(cells)} fields where the header has {width}, in {row!r}"
                advice = f"complete the row, or quote text that holds {self._delimiter!r} or a line break"
                raise self._error(line, f"{problem}; {advice}")
        raise DataError(f"{self.label} cannot be read as CSV: {cut(cause, 200)}")

    def _refuse_unclear_quotes(self, rows: int) -> None:
        """Where every line is a whole row, the file may never quote, and a text merely start with a quote."""
        lines, quoted, opening = 0, 0, self._delimiter + '"'
        for number, line in enumerate(self._lines(), self._first_line + 1):
            if line != "\n" and line.count(self._delimiter) != len(self.names) - 1:
                return
            lines += line != "\n"
            quoted = quoted or number * (opening in line or line[0] == '"')
        if quoted and lines > rows:
            quoted = next((start for start, cells in self._records() if "\n" in "".join(cells)), quoted)
            problem = "a quote runs on over lines that look like rows of their own"
        elif quoted and self.hints.unrecorded:
            problem = "the quote may enclose a field or be part of it"
        else:
            return
        raise self._error(quoted, f"{problem}{self._unrecorded}; pass --quotes or --no-quotes")
