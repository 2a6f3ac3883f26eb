"""The chosen columns of a source's parts, cleaned, in one table that remembers where each row came from."""

import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from dytag_dist.data.importing.cells import Cell, Role, tidied, value
from dytag_dist.data.importing.options import MAX_NESTING, MAX_ROW_BYTES, USUAL_NAMES, Spelling
from dytag_dist.data.importing.part import Column, Part, cut
from dytag_dist.data.importing.spellings import Hints
from dytag_dist.data.importing.spool import Spool
from dytag_dist.data.importing.workspace import SEVERAL, TOO_DEEP, Workspace, literal
from dytag_dist.errors import DataError

NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"


@dataclass(frozen=True)
class Field:
    """A staged column. Text and features may join several of the user's; with none it is all NULL."""

    role: Role
    names: Sequence[str] = ()
    usual: Sequence[str] = ()  # tried when `names` is empty
    option: str | None = None  # how the user names it; a field that has one is required

    @classmethod
    def required(cls, role: Role, key: str, name: str | None, option: str | None = None) -> "Field":
        return cls(role, [] if name is None else [name], USUAL_NAMES[key], option or f"--{key}")

    def columns(self, part: Part) -> list[Column]:
        if self.names:
            return [part.require(name) for name in self.names]
        found = list(dict.fromkeys(filter(None, map(part.find, self.usual))))
        if len(found) == 1 or (found and found[0] == part.find(self.usual[0]) and self.role != "time"):
            return found[:1]
        if self.option:
            raise DataError(
                f"{part.label}: say which column is {self.option}. It has {part.listing()}; {part.advice()}"
            )
        return []


def expected_names(fields: Mapping[str, Field]) -> set[str]:
    return {name for one in fields.values() for name in one.names or one.usual}


@dataclass
class Staged:
    """The view `name` has `row`, each field, and `FIELD_key`, a 128-bit digest, for each text."""

    space: Workspace
    name: str
    fields: Mapping[str, Field]
    parts: Sequence[Part]
    starts: list[int] = field(default_factory=list)  # each part's first row
    spool: Spool | None = None  # holds the field `text` of every row, in place of the table

    def place(self, row: int) -> str:
        index = bisect.bisect_right(self.starts, row) - 1
        return f"{self.parts[index].label}, {self.parts[index].place(row - self.starts[index])}"

    def error(self, row: int, key: str, problem: str, position: int | None = None) -> DataError:
        columns = self.fields[key].columns(self.parts[bisect.bisect_right(self.starts, row) - 1])
        names = " + ".join(repr(c.name) for c in (columns if position is None else [columns[position]]))
        return DataError(f"{self.place(row)}, column {cut(names, 100)}: {problem}")

    def refuse(self, key: str, condition: str, problem: str, rows: str | None = None) -> None:
        """Raises at the first row that meets the condition. `{}` in `problem` stands for its value."""
        row = self.space.value(f"SELECT min(row) FROM {rows or self.name} WHERE {condition}")
        if row is not None:
            given = self.space.value(f"SELECT {key}::VARCHAR FROM {self.name} WHERE row = {row}")
            raise self.error(row, key, problem.replace("{}", repr(cut(given or ""))))

    def unused_columns(self) -> list[str]:
        unused = []
        for part in self.parts:
            used = {column.index for one in self.fields.values() for column in one.columns(part)}
            unused += [name for index, name in enumerate(part.names) if name and index not in used]
        return list(dict.fromkeys(unused))

    def spelling(self, given: Spelling) -> dict[str, Any]:
        """What to remember for later files. The manifest's `time` holds how times were written."""
        shown = {name: value for part in self.parts for name, value in part.shown.items()}
        return {"encoding": given.encoding, "quotes": given.quotes, "decimal": given.decimal} | shown

    def keep(self, condition: str) -> None:
        self.space.run(f"""CREATE OR REPLACE VIEW {self.name} AS
            SELECT rowid AS row, * FROM {self.name}_read WHERE NOT blank AND {condition}""")

    def count(self, condition: str = "true") -> int:
        return int(self.space.value(f"SELECT count(*) FROM {self.name} WHERE {condition}"))

    def restore_whole_ids(self, keys: Sequence[str], others: str) -> None:
        """Undoes 7.0 for 7 in a whole column, as pandas writes it, unless `others` has ids like 7.5."""
        floats = [key for key in keys if not self.count(rf"NOT regexp_full_match({key}, '-?\d{{1,15}}\.0')")]
        ids = [others, *(f"SELECT {key} FROM {self.name}" for key in keys if key not in floats)]
        if not floats or self.space.value(rf"""SELECT bool_or(regexp_full_match(id, '-?\d+\.\d+'))
            FROM ({" UNION ALL ".join(ids)})"""):
            return
        self.space.run(f"UPDATE {self.name}_read SET " + ", ".join(f"{key} = {key}[:-3]" for key in floats))

    def feature_width(self) -> int:
        """Checks that every row has as many finite numbers as the first."""
        names = self.fields["features"].names
        if not names or not self.count():
            return 0
        width = self.space.value(f"SELECT len(features) FROM {self.name} ORDER BY row LIMIT 1")
        bad = self.space.first(f"""SELECT row, len(features), position FROM (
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
        raise self.error(
            row,
            "features",
            f"{problem} (for 1,234 or 1,5 pass --decimal . or --decimal ,)",
            position - 1 if length == len(names) else None,
        )


def stage(
    space: Workspace,
    name: str,
    parts: Sequence[Part],
    fields: Mapping[str, Field],
    hints: Hints,
    spool: Spool | None = None,
) -> Staged:
    types = [f"{key} {'FLOAT[]' if one.role == 'features' else 'VARCHAR'}" for key, one in fields.items()]
    texts = [key for key, one in fields.items() if one.role == "text"]
    definitions = ["blank BOOLEAN", *types, *(f"{key}_key UUID" for key in texts)]
    space.run(f"CREATE TABLE {name}_read ({', '.join(definitions)})")
    staged = Staged(space, name, fields, parts, spool=spool)
    chosen = [{key: one.columns(part) for key, one in fields.items()} for part in parts]
    for part, columns in zip(parts, chosen, strict=True):
        staged.starts.append(space.value(f"SELECT count(*) FROM {name}_read"))
        _insert(staged, part, columns, hints)
    staged.keep("true")
    for key, one in fields.items():
        _check(staged, key, one, [column for columns in chosen for column in columns[key]])
    return staged


def _insert(staged: Staged, part: Part, chosen: Mapping[str, list[Column]], hints: Hints) -> None:
    roles = {key: one.role for key, one in staged.fields.items()}
    numeric = [column for key in chosen if roles[key] in ("time", "features") for column in chosen[key]]
    mark = hints.given.decimal or part.decimal_mark(numeric, hints)
    columns = list(dict.fromkeys(column for group in chosen.values() for column in group))
    cells = {column: Cell(number, part.kind(column)) for number, column in enumerate(columns)}
    words = dict.fromkeys(
        cells[c] for key, group in chosen.items() if roles[key] != "features" for c in group
    )
    values = [
        f"{value(roles[key], [cells[c] for c in group], mark)} AS {key}" for key, group in chosen.items()
    ]
    outputs = ["*", *(f"text_key({key}) AS {key}_key" for key, role in roles.items() if role == "text")]
    if staged.spool:  # the table then keeps a text only if it is to be refused
        outputs[0] = f"* REPLACE (CASE WHEN {_is_past_limits('text')} THEN text END AS text)"
        outputs.append("text AS spooled")

    def select(relation: str) -> str:
        fields = f"SELECT blank, {', '.join(values)} FROM {tidied(relation, words)}"
        return f"SELECT {', '.join(outputs)} FROM ({fields})"

    pieces = part.read(columns, select)
    staged.space.insert(f"{staged.name}_read", "FROM piece", _spooled(pieces, staged.spool))


def _spooled(pieces: Iterable[pa.Table], spool: Spool | None) -> Iterator[pa.Table]:
    for piece in pieces:
        if spool:
            spool.append(pa.table({"text": piece["spooled"]}))
        yield piece.drop_columns("spooled") if spool else piece


def _is_past_limits(key: str) -> str:
    return f"strlen({key}) > {MAX_ROW_BYTES} OR contains({key}, {literal(TOO_DEEP)})"


def _check(staged: Staged, key: str, one: Field, columns: Sequence[Column]) -> None:
    if not columns or one.role == "features":
        return
    if staged.count(_is_past_limits(key)):
        staged.refuse(key, f"strlen({key}) > {MAX_ROW_BYTES}", f"over the limit of {MAX_ROW_BYTES >> 20} MiB")
        staged.refuse(key, _is_past_limits(key), f"nested past the limit of {MAX_NESTING} levels")
    if one.role == "id":
        advice = "give each a row of its own, or name a nested field, as in user.id"
        staged.refuse(key, f"{key} = {literal(SEVERAL)}", f"several values in place of one id; {advice}")
        # What a spreadsheet or a float column makes of a long number; distinct ids may have become one.
        staged.refuse(
            key,
            rf"contains({key}, '+') AND regexp_full_match({key}, '\d[.,]\d+[eE]\+[1-9]\d')",
            "the id {} is a long number that has been rounded; export the column again, as text",
        )
    nested = next((column for column in columns if column.path), None)
    found = f"{key}_key" if one.role == "text" else key
    if nested and staged.count() and not staged.count(f"{found} IS NOT NULL"):
        raise DataError(f"no row of {staged.parts[0].label} has the field {nested.name!r}")
