"""Dates in their common spellings, as microseconds and nanoseconds from 1970 UTC."""

import re
from datetime import date

import duckdb
import pyarrow as pa

from dytag_dist.data.importing.part import cut
from dytag_dist.data.importing.staging import Staged
from dytag_dist.data.importing.workspace import BATCH_ROWS, literal
from dytag_dist.errors import DataError

UNREADABLE = "cannot read {} as a time; mend it, or give its pattern, as in --time-format '%d.%m.%Y %H:%M'"

_MONTHS = "january february march april may june july august september october november december"
_WEEKDAY = r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*"
_PLAIN_ISO = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d:\d\d(\.\d{1,6})?(Z|\+00:00)?)?"
_SHORT_DATE = r"\s*(\d\d)[/.](\d\d?)[/.](\d\d?)[\s,]*"
_COMPACT = r"^(\d{4})(\d\d)(\d\d)t?(\d\d)(\d\d)(\d\d)"
_CLOCK = (
    r"^(.*?)(?:^|[\st:_])(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d{1,9})0*)?)?\s*(?:([ap])\.?m\.?)?"
    r"\s*(?:z|utc|gmt)?\s*(?:([-+])(\d\d?):?(\d\d)?(?:\s*(?:\([\w ]+\)|\[[\w/]+\]|utc))?)?(\s.*)?$"
)
_CLOCK_GROUPS = [
    "before",
    "hour",
    "minute",
    "second",
    "fraction",
    "half",
    "sign",
    "zone_h",
    "zone_m",
    "after",
]

TeacherVectors = tuple[date | None, date | None]  # day first, month first


def read_dates(
    staged: Staged, pattern: str | None, day_first: bool | None, usual: bool | None
) -> bool | None:
    """Makes the table `instants(row, micros, nanos)`, and returns the order of day and month that it used.

    `day_first` is the user's word. `usual` decides only where the column itself does not.
    """
    space = staged.space
    quick = f"CASE WHEN regexp_full_match(time, '{_PLAIN_ISO}') THEN TRY_CAST(time AS TIMESTAMP) END"
    space.run(f"""CREATE TABLE instants AS
        SELECT row, CASE WHEN isfinite(t) THEN epoch_us(t) END AS micros, 0 AS nanos
        FROM (SELECT row, {_parsed(pattern) if pattern else quick} AS t FROM {staged.name})""")
    if pattern:  # a guess at the other rows could swap their day and month
        problem = f"{{}} does not fit the time format {pattern!r}; write every row so"
        staged.refuse("time", "micros IS NULL", problem, rows="instants")
    if not space.value("SELECT count(*) FROM instants WHERE micros IS NULL"):
        return day_first if day_first is not None else usual
    _split_clock(staged)
    readings = _read_days(staged)
    order = day_first if day_first is not None else _settle_order(staged, readings, usual)
    days = {text: pair[order is False] for text, (_, pair) in readings.items()}
    for text, (row, _) in readings.items():
        if days[text] is None:
            reading = "day" if order else "month"
            staged.refuse(
                "time", f"row = {row}", f"{{}} is no date if the {reading} comes first, as elsewhere"
            )
    if day_first is None and usual is None:
        _refuse_a_leading_year(staged, readings, days)
    space.run("CREATE TABLE days (day VARCHAR, date DATE); DELETE FROM instants WHERE micros IS NULL")
    space.insert("days", "FROM piece", [pa.table({"day": list(days), "date": list(days.values())})])
    space.run("""INSERT INTO instants
        SELECT row, epoch_us(date::TIMESTAMP) + seconds * 1000000 + nanos // 1000, nanos % 1000
        FROM clocks JOIN days USING (day); DROP TABLE clocks""")
    return order


def fits_some_row(staged: Staged, pattern: str) -> bool:
    try:
        return staged.count(f"{_parsed(pattern)} IS NOT NULL") > 0
    except (duckdb.InvalidInputException, duckdb.BinderException) as error:
        raise DataError(
            f"--time-format {pattern!r} is not a strptime pattern: {cut(str(error), 200)}"
        ) from None


def _parsed(pattern: str) -> str:
    if pattern == "excel":  # days, which Excel keeps to the millisecond and miscounts before March 1900
        return """CASE WHEN TRY_CAST(time AS DOUBLE) BETWEEN 61 AND 2958466
            THEN TIMESTAMP '1899-12-30' + to_milliseconds(round(time::DOUBLE * 86400000)) END"""
    return f"try_strptime(time, {literal(pattern)})::TIMESTAMP"


def _split_clock(staged: Staged) -> None:
    """Makes `clocks(row, day, seconds, nanos)`. There are few distinct days, so Python can read those."""
    staged.space.run(rf"""
        CREATE MACRO whole(s) AS coalesce(TRY_CAST(s AS BIGINT), 0);
        CREATE TABLE clocks AS SELECT row,
            CASE WHEN c.hour = '' THEN text ELSE c.before || ' ' || c.after END AS day,
            CASE WHEN whole(c.hour) <= if(c.half = '', 24, 12) AND whole(c.minute) < 60
                AND whole(c.second) <= 60 AND whole(c.zone_h) < 24 AND whole(c.zone_m) < 60
            THEN if(c.half = '', whole(c.hour), whole(c.hour) % 12 + if(c.half = 'p', 12, 0)) * 3600
                + whole(c.minute) * 60 + whole(c.second)
                - if(c.sign = '-', -60, 60) * (whole(c.zone_h) * 60 + whole(c.zone_m)) END AS seconds,
            whole(rpad(c.fraction, 9, '0')) AS nanos
        FROM (SELECT row, text, regexp_extract(text, '{_CLOCK}', {_CLOCK_GROUPS}) AS c
            FROM (SELECT row, regexp_replace(translate(lower(time[:100]), chr(160) || chr(8239), '  '),
                    '{_COMPACT}', '\1-\2-\3 \4:\5:\6') AS text
                FROM {staged.name} SEMI JOIN (FROM instants WHERE micros IS NULL) USING (row)))""")
    staged.refuse("time", "seconds IS NULL", UNREADABLE, rows="clocks")


def _read_days(staged: Staged) -> dict[str, tuple[int, TeacherVectors]]:
    """Each distinct day, in order, with its first row."""
    readings = {}
    days = staged.space.table("SELECT day, min(row) AS row FROM clocks GROUP BY day ORDER BY row")
    for batch in days.to_batches(BATCH_ROWS):
        for text, row in zip(batch["day"].to_pylist(), batch["row"].to_pylist(), strict=True):
            readings[text] = (row, _readings(text))
            if not any(readings[text][1]):
                staged.refuse("time", f"row = {row}", UNREADABLE)
    return readings


def _settle_order(
    staged: Staged, readings: dict[str, tuple[int, TeacherVectors]], usual: bool | None
) -> bool | None:
    for _, (day_first, month_first) in readings.values():
        if not (day_first and month_first):
            return bool(day_first)
    for row, (day_first, month_first) in readings.values():
        if day_first != month_first and usual is None:
            problem = f"{{}} may be {day_first} or {month_first}, and no row settles it"
            staged.refuse("time", f"row = {row}", f"{problem}; pass --day-first or --month-first")
    return usual


def _refuse_a_leading_year(
    staged: Staged, readings: dict[str, tuple[int, TeacherVectors]], days: dict[str, date | None]
) -> None:
    """Read with its year last, a month of 24/01/05, 24/01/06, ... would scatter over thirty years."""
    short = {text: found for text in days if (found := re.fullmatch(_SHORT_DATE, text))}
    as_read, year_first = [days[text] for text in short], [_date(*found.groups()) for found in short.values()]
    if short and all(year_first) and _span(year_first) < _span(as_read):
        problem = (
            "{} may start with its year; pass --day-first, --month-first or, say, --time-format %y/%m/%d"
        )
        staged.refuse("time", f"row = {readings[next(iter(short))][0]}", problem)


def _span(days: list[date | None]) -> int:
    numbers = [day.toordinal() for day in days if day]
    return max(numbers) - min(numbers)


def _readings(text: str) -> TeacherVectors:
    bare = re.sub(rf"{_WEEKDAY}|(?<=\d)(st|nd|rd|th)\b|\b(at|of)\b", " ", text)
    if not re.fullmatch(r"[a-z0-9\s,./-]+", bare):
        return None, None
    words = re.findall(r"[a-z]+|\d+", bare)
    shape = " ".join("name" if word.isalpha() else "n" if len(word) < 3 else str(len(word)) for word in words)
    # 24-01-05 may start with its year, so a short year is taken only between slashes, dots or month names.
    if shape == "n n 4" or (shape == "n n n" and "-" not in bare):
        return _date(words[2], words[1], words[0]), _date(words[2], words[0], words[1])
    if shape == "8":
        words, shape = [words[0][:4], words[0][4:6], words[0][6:]], "4 n n"
    if shape in ("4 n", "name 4"):
        words, shape = [*words, "1"], shape + " n"
    year_month_day = {
        "4 n n": (0, 1, 2),
        "4 name n": (0, 1, 2),
        "n name 4": (2, 1, 0),
        "n name n": (2, 1, 0),
        "name n 4": (2, 0, 1),
        "name n n": (2, 0, 1),
        "name 4 n": (1, 0, 2),
    }.get(shape)
    only = _date(*(words[index] for index in year_month_day)) if year_month_day else None
    return only, only


def _date(year: str, month: str, day: str) -> date | None:
    named = [n for n, name in enumerate(_MONTHS.split(), 1) if len(month) > 2 and name.startswith(month)]
    century = 0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000  # as POSIX has it
    try:
        return date(century + int(year), named[0] if named else int(month), int(day))
    except ValueError:
        return None
