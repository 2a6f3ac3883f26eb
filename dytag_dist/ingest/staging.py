"""The chosen columns of a source's parts, cleaned, in one table that remembers where each row came from."""

import bisect
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from dytag_dist.errors import DataError
from dytag_dist.ingest.database import ScratchDatabase, literal
from dytag_dist.ingest.options import MAX_NESTING, MAX_ROW_BYTES, NO_VALUE, ROW_LIMIT
from dytag_dist.ingest.part import Column, Kind, Part, cut, listed

Role = Literal["id", "time", "label", "text", "features"]

# These stand in for a value, so that its row can be named.
_TOO_DEEP, _SEVERAL = "\0too deep", "\0several"

# The first three ask whether a text needs them: unguarded, `trim` alone takes a third of an import's time.
# \N is how databases export NULL, and files joined end to end keep their byte-order marks.
# The JSON number 7.0 is node 7, though the text "7.0" is not. A longer one was rounded, and is spelled so.
# 4, 4.0 and 4,0 are one class, as are TRUE and true.
_MACROS = rf"""
CREATE MACRO trimmed(s) AS CASE
    WHEN unicode(s) IN (9, 10, 32, 160, 65279) OR suffix(s, ' ') OR suffix(s, chr(10)) OR suffix(s, chr(9))
        OR suffix(s, chr(160))
    THEN nullif(regexp_replace(regexp_replace(s, '[ \t\n\xa0]+$', ''), '^[ \t\n\xa0\x{{feff}}]+', ''), '')
    WHEN s <> '' AND s <> '\N' THEN s END;
CREATE MACRO with_line_feeds(s) AS CASE
    WHEN contains(s, chr(13)) THEN regexp_replace(s, '\r\n?', chr(10), 'g') ELSE s END;
CREATE MACRO composed(s) AS CASE
    WHEN strlen(s) > length(s) AND regexp_matches(s, '[\pM\x{{1160}}-\x{{11ff}}]')
    THEN nfc_normalize(s) ELSE s END;
CREATE MACRO text_key(s) AS md5(s)::UUID;
CREATE MACRO json_text(j) AS CASE WHEN j[1] IN ('[', '{{') THEN nested_text(j)
    WHEN j <> 'NaN' THEN json_extract_string(j, '$') END;
CREATE MACRO json_id(j, s) AS CASE WHEN regexp_full_match(j, '-?\d{{1,15}}\.0') THEN s[:-3]
    WHEN regexp_full_match(j, '-?(\d{{16,}}\.0|\d\.\d+[eE]\+?[1-9]\d)')
    THEN printf('%e', TRY_CAST(s AS DOUBLE))
    WHEN prefix(j, '[') AND json_array_length(j) > 1 OR prefix(j, '{{') AND len(json_keys(j)) > 1
    THEN {literal(_SEVERAL)} ELSE s END;
CREATE MACRO class_name(s) AS CASE
    WHEN regexp_full_match(s, '-?\d+[.,]\d\d?') THEN regexp_replace(replace(s, ',', '.'), '\.0+$', '')
    WHEN lower(s) IN ('true', 'false') THEN lower(s) ELSE s END;
CREATE MACRO numbers(s) AS CASE WHEN prefix(s, '[') THEN coalesce(TRY_CAST(s AS FLOAT[]), [NULL])
    ELSE [coalesce(TRY_CAST(s AS FLOAT), CASE lower(s) WHEN 'true' THEN 1 WHEN 'false' THEN 0 END)] END"""


def define_macros(db: ScratchDatabase) -> None:
    db.connection.create_function("nested_text", _nested_text, ["VARCHAR"], "VARCHAR")
    db.run(_MACROS)


class Field(NamedTuple):
    """A staged column. Text and features may join several of the user's; with none it is all NULL."""

    role: Role
    names: Sequence[str | None] = ()
    usual: Sequence[str] = ()  # tried when nothing is named
    option: str | None = None  # how the user names it; a field that has one is required

    def columns(self, part: Part) -> list[Column]:
        if named := [part.require(name) for name in self.names if name is not None]:
            return named
        found = list(dict.fromkeys(filter(None, map(part.find, self.usual))))
        if len(found) == 1 or (found and found[0] == part.find(self.usual[0]) and self.role != "time"):
            return found[:1]
        if self.option:
            problem = f"say which column is {self.option}. It has {listed(part.names)}"
            raise DataError(f"{part.label}: {problem}; {part.advice}")
        return []


def expected_names(fields: Mapping[str, Field]) -> set[str]:
    return {name for field in fields.values() for name in [*filter(None, field.names)] or field.usual}


class Staged:
    """The view `name` has `row`, each field, and `FIELD_key`, a 128-bit digest, for each text."""

    def __init__(self, name: str, parts: Sequence[Part], fields: Mapping[str, Field]) -> None:
        self.db, self.name, self.parts, self.label = parts[0].db, name, parts, parts[0].label
        self.columns = [{key: field.columns(part) for key, field in fields.items()} for part in parts]
        types = [
            f"{key} {'FLOAT[]' if field.role == 'features' else 'VARCHAR'}" for key, field in fields.items()
        ]
        types += [f"{key}_key UUID" for key, field in fields.items() if field.role == "text"]
        self.db.run(f"CREATE TABLE {name}_read (blank BOOLEAN, {', '.join(types)})")
        self._starts = []  # each part's first row
        for part, columns in zip(parts, self.columns, strict=True):
            self._starts.append(self.db.value(f"SELECT count(*) FROM {name}_read"))
            _insert(f"{name}_read", part, fields, columns)
        self.keep("true")
        for key, field in fields.items():
            if field.role != "features" and self.columns[0][key]:
                self._check(key, field.role)

    def place(self, row: int) -> str:
        index = bisect.bisect_right(self._starts, row) - 1
        return f"{self.parts[index].label}, {self.parts[index].place(row - self._starts[index])}"

    def error(self, row: int, key: str, problem: str, position: int | None = None) -> DataError:
        columns = self.columns[bisect.bisect_right(self._starts, row) - 1][key]
        names = " + ".join(repr(c.name) for c in (columns if position is None else [columns[position]]))
        return DataError(f"{self.place(row)}, column {cut(names, 100)}: {problem}")

    def refuse(self, key: str, condition: str, problem: str, rows: str | None = None) -> None:
        """Raises at the first row that meets the condition. `{}` in `problem` stands for its value."""
        row = self.db.value(f"SELECT min(row) FROM {rows or self.name} WHERE {condition}")
        if row is not None:
            given = self.db.value(f"SELECT {key}::VARCHAR FROM {self.name} WHERE row = {row}")
            raise self.error(row, key, problem.replace("{}", repr(cut(given or ""))))

    def keep(self, condition: str) -> None:
        self.db.run(f"""CREATE OR REPLACE VIEW {self.name} AS
            SELECT rowid AS row, * FROM {self.name}_read WHERE NOT blank AND {condition}""")

    def count(self, condition: str = "true") -> int:
        return int(self.db.value(f"SELECT count(*) FROM {self.name} WHERE {condition}"))

    def unused_columns(self) -> list[str]:
        unused = []
        for part, chosen in zip(self.parts, self.columns, strict=True):
            used = {column.position for columns in chosen.values() for column in columns}
            unused += [name for position, name in enumerate(part.names) if name and position not in used]
        return list(dict.fromkeys(unused))

    def restore_whole_ids(self, keys: Sequence[str], others: str = "SELECT id FROM known_nodes") -> None:
        """Undoes 7.0 for 7 in a whole column, as pandas writes it, unless `others` has ids like 7.5."""
        floats = [key for key in keys if not self.count(rf"NOT regexp_full_match({key}, '-?\d{{1,15}}\.0')")]
        ids = " UNION ALL ".join(
            [others, *(f"SELECT {key} FROM {self.name}" for key in keys if key not in floats)]
        )
        if floats and not self.db.value(rf"SELECT bool_or(regexp_full_match(id, '-?\d+\.\d+')) FROM ({ids})"):
            self.db.run(f"UPDATE {self.name}_read SET " + ", ".join(f"{key} = {key}[:-3]" for key in floats))

    def drop_repeats(self, values: str) -> None:
        """An id may be listed again, but only with the same values."""
        self.db.run(f"""CREATE TABLE {self.name}_versions AS SELECT id, min(row) AS row
            FROM {self.name} WHERE id IS NOT NULL GROUP BY id, {values}""")
        if clash := self.db.run(f"""SELECT id, min(row), max(row) AS last FROM {self.name}_versions
            GROUP BY id HAVING count(*) > 1 ORDER BY last LIMIT 1"""):
            problem = f"{clash[0]!r} is described differently at {self.place(clash[1])}; keep one of the rows"
            raise self.error(clash[2], "id", problem)
        self.keep(f"rowid IN (SELECT row FROM {self.name}_versions)")

    def feature_width(self) -> int:
        """Checks that every row has as many finite numbers as the first."""
        width = self.db.value(f"SELECT coalesce(arg_min(len(features), row), 0) FROM {self.name}")
        bad = self.db.run(f"""SELECT row, len(features), position FROM (
                SELECT row, features, list_position(
                    list_transform(features, lambda x: coalesce(isfinite(x), false)), false) AS position
                FROM {self.name}) WHERE len(features) <> {width} OR position > 0 OR len(features) = 0
            ORDER BY row LIMIT 1""")
        if bad is None:
            return int(width)
        row, length, position = bad
        if not position:
            raise self.error(row, "features", f"{length} numbers, where the first row has {width}")
        problem = "a value is missing, or is not a finite number within float32; fill it in or mend it"
        column = position - 1 if length == len(self.columns[0]["features"]) else None
        raise self.error(
            row, "features", f"{problem} (for 1,234 or 1,5 pass --decimal . or --decimal ,)", column
        )

    def _check(self, key: str, role: Role) -> None:
        self.refuse(key, f"strlen({key}) > {MAX_ROW_BYTES}", ROW_LIMIT)
        columns = [column for chosen in self.columns for column in chosen[key]]
        if any(column.kind == "json" for column in columns):
            self.refuse(
                key,
                f"contains({key}, {literal(_TOO_DEEP)})",
                f"nested past the limit of {MAX_NESTING} levels",
            )
        if role == "id":
            advice = "give each a row of its own, or name a nested field, as in user.id"
            self.refuse(key, f"{key} = {literal(_SEVERAL)}", f"several values in place of one id; {advice}")
            # What a spreadsheet or a float column makes of a long number; distinct ids may have become one.
            rounded = rf"contains({key}, '+') AND regexp_full_match({key}, '\d[.,]\d+[eE]\+[1-9]\d')"
            self.refuse(
                key, rounded, "the id {} is a long number that has been rounded; export it again, as text"
            )
        nested = next((column for column in columns if column.path), None)
        if nested and self.count() and not self.count(f"{key} IS NOT NULL"):
            raise DataError(f"no row of {self.label} has the field {nested.name!r}")


def _insert(table: str, part: Part, fields: Mapping[str, Field], chosen: Mapping[str, list[Column]]) -> None:
    """Column number n is `cN` as read, and `tN` as tidy text, which is NULL if empty."""
    numeric = [column for key in chosen if fields[key].role in ("time", "features") for column in chosen[key]]
    mark = part.hints.given.decimal or part.decimal_mark(numeric)
    numbers = {column: n for n, column in enumerate(dict.fromkeys(itertools.chain(*chosen.values())))}
    words = {numbers[c]: c.kind for key in chosen if fields[key].role != "features" for c in chosen[key]}
    texts = (f"{'json_text' * (kind == 'json')}(c{n}::VARCHAR) AS t{n}" for n, kind in words.items())
    rows = f"SELECT *, {', '.join(texts)} FROM cells"
    # A step for each macro, since a macro evaluates its argument again at every mention.
    for macro in ("with_line_feeds", "trimmed", "composed"):
        rows = f"SELECT * REPLACE ({', '.join(f'{macro}(t{n}) AS t{n}' for n in words)}) FROM ({rows})"
    values = (
        f"{_value(fields[key].role, [(numbers[c], c.kind) for c in columns], mark)} AS {key}"
        for key, columns in chosen.items()
    )
    keys = "".join(f", text_key({key})" for key, field in fields.items() if field.role == "text")
    part.feed(
        list(numbers),
        f"INSERT INTO {table} SELECT * {keys} FROM (SELECT blank, {', '.join(values)} FROM ({rows}))",
    )


def _value(role: Role, cells: Sequence[tuple[int, Kind]], mark: str | None) -> str:
    if not cells:
        return "NULL::FLOAT[]" if role == "features" else "NULL::VARCHAR"
    if role == "features":
        return _features(cells, mark)
    if len(cells) > 1:
        return f"nullif(concat_ws(chr(10), {', '.join(f't{n}' for n, _ in cells)}), '')"
    [(n, kind)] = cells
    if role == "time":
        return f"CASE WHEN t{n} NOT IN {NO_VALUE} THEN {_with_point(f't{n}', f'c{n}', kind, mark)} END"
    if role == "id" and kind == "numbers":
        return f"CASE WHEN len(c{n}) > 0 THEN {literal(_SEVERAL)} END"
    if role == "id" and kind == "json":
        return f"json_id(c{n}::VARCHAR, t{n})"
    return f"class_name(t{n})" if role == "label" else f"t{n}"


def _features(cells: Sequence[tuple[int, Kind]], mark: str | None) -> str:
    """One list from cells that hold a number or a list each, with NULL for what is unreadable.

    Cells share one lambda: an expression for each of 768 columns takes half a minute to plan.
    """
    runs = []
    for kind, run in itertools.groupby(cells, lambda cell: cell[1]):
        values = f"[{', '.join(f'c{n}' for n, _ in run)}]"
        text = _with_point("(v ->> '$')" if kind == "json" else "v", "v", kind, mark)
        parsed = f"list_transform(list_transform({values}, lambda v: {text}), lambda s: numbers(s))"
        runs.append(
            f"list_transform({values}, lambda v: coalesce(v, [NULL]))" if kind == "numbers" else parsed
        )
    return f"flatten({' || '.join(runs)})"


def _with_point(text: str, raw: str, kind: Kind, mark: str | None) -> str:
    """Numbers in text get a decimal point and no grouping. Anything else stays as it is."""
    if mark is None or kind == "number":
        return text
    group = "," if mark == "." else "."
    pattern = rf" *[-+]?(\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{mark}]\d+)?([eE][-+]?\d+)? *"
    is_text = f"prefix({raw}::VARCHAR, chr(34))" if kind == "json" else "true"
    return f"""CASE WHEN {is_text} AND regexp_full_match({text}, '{pattern}')
        THEN replace(replace({text}, '{group}', ''), ',', '.') ELSE {text} END"""


def _nested_text(document: str) -> str:
    try:
        return _flatten(json.loads(document, parse_int=str, parse_float=str, parse_constant=str), MAX_NESTING)
    except RecursionError:
        return _TOO_DEEP


def _flatten(value: Any, levels_left: int) -> str:
    if not isinstance(value, dict | list):
        return json.dumps(value) if isinstance(value, bool) else (value or "").strip()
    if not levels_left:
        return _TOO_DEEP
    pairs = value.items() if isinstance(value, dict) else (("", item) for item in value)
    texts = ((key.rstrip(": "), _flatten(item, levels_left - 1)) for key, item in pairs)
    return "; ".join(f"{key}: {text}" if key else text for key, text in texts if text)
