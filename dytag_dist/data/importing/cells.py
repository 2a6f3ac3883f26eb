"""SQL that turns a part's cells into ids, times, labels, texts and features."""

import itertools
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from dytag_dist.data.importing.part import Kind
from dytag_dist.data.importing.workspace import SEVERAL, literal

Role = Literal["id", "time", "label", "text", "features"]

NO_VALUE = ("NA", "N/A", "#N/A", "NaN", "nan", "NaT", "NULL", "null", "None")  # among times or numbers
_NUMBERS = """CASE WHEN prefix(s, '[') THEN coalesce(TRY_CAST(s AS FLOAT[]), [NULL])
    ELSE [coalesce(TRY_CAST(s AS FLOAT), CASE lower(s) WHEN 'true' THEN 1 WHEN 'false' THEN 0 END)] END"""


class Cell(NamedTuple):
    number: int
    kind: Kind

    @property
    def raw(self) -> str:
        return f"c{self.number}"

    @property
    def tidy(self) -> str:
        """Its text, in a `tidied` relation; NULL if that is empty."""
        return f"composed{self.number}"


def tidied(relation: str, cells: Collection[Cell]) -> str:
    """A step for each macro, since a macro evaluates its argument again at every mention."""
    inputs = [_as_text(cell) for cell in cells]
    for macro in ("", "with_line_feeds", "trimmed", "composed"):
        names = [f"{macro or 'text'}{cell.number}" for cell in cells]
        added = ", ".join(f"{macro}({text}) AS {name}" for text, name in zip(inputs, names, strict=True))
        relation, inputs = f"(SELECT *, {added} FROM {relation})", names
    return relation


def value(role: Role, cells: Sequence[Cell], decimal_mark: str | None) -> str:
    if role == "features":
        return _features(cells, decimal_mark) if cells else "NULL::FLOAT[]"
    if not cells:
        return "NULL::VARCHAR"
    if len(cells) > 1:
        return f"nullif(concat_ws(chr(10), {', '.join(cell.tidy for cell in cells)}), '')"
    text = cells[0].tidy
    if role == "time":
        number = _with_point(text, decimal_mark, cells[0].kind, cells[0].raw)
        return f"CASE WHEN {text} NOT IN {NO_VALUE} THEN {number} END"
    if role == "label":  # 4, 4.0 and 4,0 are one class, as are TRUE and true
        return rf"""CASE WHEN regexp_full_match({text}, '-?\d+[.,]\d\d?')
            THEN regexp_replace(replace({text}, ',', '.'), '\.0+$', '')
            WHEN lower({text}) IN ('true', 'false') THEN lower({text}) ELSE {text} END"""
    return _id(cells[0]) if role == "id" else text


def _id(cell: Cell) -> str:
    raw, text = cell.raw, cell.tidy
    if cell.kind == "numbers":
        return f"CASE WHEN len({raw}) > 0 THEN {literal(SEVERAL)} END"
    if cell.kind != "json":
        return text
    # The number 7.0 is node 7, though the text "7.0" is not. A longer one was rounded, and is spelled so.
    return rf"""CASE WHEN regexp_full_match({raw}::VARCHAR, '-?\d{{1,15}}\.0') THEN {text}[:-3]
        WHEN regexp_full_match({raw}::VARCHAR, '-?(\d{{16,}}\.0|\d\.\d+[eE]\+?[1-9]\d)')
        THEN printf('%e', TRY_CAST({text} AS DOUBLE))
        WHEN prefix({raw}::VARCHAR, '[') AND json_array_length({raw}) > 1
            OR prefix({raw}::VARCHAR, '{{') AND len(json_keys({raw})) > 1 THEN {literal(SEVERAL)}
        ELSE {text} END"""


def _as_text(cell: Cell) -> str:
    text = f"{cell.raw}::VARCHAR"
    if cell.kind != "json":
        return text
    return f"""CASE WHEN prefix({text}, '[') OR prefix({text}, '{{') THEN nested_text({cell.raw})
        WHEN {text} <> 'NaN' THEN json_extract_string({cell.raw}, '$') END"""


def _features(cells: Sequence[Cell], decimal_mark: str | None) -> str:
    """One list from cells that hold a number or a list each, with NULL for what is unreadable.

    Cells share one lambda: an expression for each of 768 columns takes half a minute to plan.
    """
    runs = []
    for kind, run in itertools.groupby(cells, lambda cell: cell.kind):
        values = f"[{', '.join(cell.raw for cell in run)}]"
        if kind == "numbers":
            runs.append(f"list_transform({values}, lambda given: coalesce(given, [NULL]))")
            continue
        text = _with_point("(v ->> '$')" if kind == "json" else "v", decimal_mark, kind, "v")
        runs.append(f"list_transform(list_transform({values}, lambda v: {text}), lambda s: {_NUMBERS})")
    return f"flatten({' || '.join(runs)})"


def _with_point(text: str, mark: str | None, kind: Kind, raw: str) -> str:
    """Numbers in text get a decimal point and no grouping. Anything else stays as it is."""
    if mark is None or kind == "number":
        return text
    group = "," if mark == "." else "."
    pattern = rf" *[-+]?(\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{mark}]\d+)?([eE][-+]?\d+)? *"
    is_text = f"prefix({raw}::VARCHAR, chr(34))" if kind == "json" else "true"
    return f"""CASE WHEN {is_text} AND regexp_full_match({text}, '{pattern}')
        THEN replace(replace({text}, '{group}', ''), ',', '.') ELSE {text} END"""
