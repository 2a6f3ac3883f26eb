"""A staged time column to numbers on one scale, without loss."""

from dytag_dist.data.importing.dates import fits_some_row, read_dates
from dytag_dist.data.importing.options import Spelling
from dytag_dist.data.importing.staging import NUMBER, Staged
from dytag_dist.data.manifest import Manifest, TimeFormat

_EARLIEST_EPOCH = 10**8  # 1973, in seconds; smaller times are taken for counters
# The years 1985 to 2096, by the steps in a second.
EPOCH_RANGES = {steps: (5e8 * steps, 4e9 * steps) for steps in (1, 10**3, 10**6, 10**9)}
_EXCEL_DAYS = "BETWEEN 18264 AND 55153"  # 1950 to 2050

_COMPACT_DATE = r"(19\d\d|20\d\d|9999)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])[0-5]\d[0-5]\d)?"
_IS_NUMBER = f"regexp_full_match(time, '{NUMBER}')"
_IS_WHOLE = r"regexp_full_match(time, '[-+]?\d+(\.0*)?')"


def read_times(
    staged: Staged, spelling: Spelling, known: TimeFormat | None = None, round_up: bool = False
) -> TimeFormat:
    """Makes the table `times(row, time)`, on the `known` scale if there is one.

    A time finer than that scale is an error, or with `round_up` becomes the next step of the scale, which
    has the same events before it.
    """
    pattern = spelling.time_format or (known.pattern if known else None)
    if not _holds_dates(staged, spelling, known):
        numbers = _from_numbers(staged, known, round_up)
        if not known and not spelling.time_format:
            _refuse_mixed_units(staged)
            _refuse_excel_days(staged)
        return numbers
    # The dataset's pattern is only a first guess for a later file.
    used = pattern if pattern and (fits_some_row(staged, pattern) or spelling.time_format) else None
    if not used:
        staged.refuse(
            "time",
            f"{_IS_NUMBER} AND NOT regexp_full_match(time, '{_COMPACT_DATE}')",
            f"{{}} is a number, where the {'dataset has' if known else 'other rows have'} dates; "
            "write it as a date or, if it counts days as Excel does, pass --time-format excel",
        )
    day_first = read_dates(staged, used, spelling.day_first, known.day_first if known else None)
    is_fine = staged.space.value("SELECT bool_or(nanos > 0) FROM instants")
    unit = known.unit if known else "ns" if is_fine else "us"
    if unit == "ns":
        problem = "{} is outside the years 1678 to 2261, which is all that nanoseconds can count"
        staged.refuse("time", "abs(micros) > 9.22e15", problem, rows="instants")
    elif not round_up:
        problem = "{} is finer than the dataset's microseconds; round it, or import everything at once"
        staged.refuse("time", "nanos > 0", problem, rows="instants")
    value = "micros * 1000 + nanos" if unit == "ns" else "micros + sign(nanos)"
    staged.space.run(f"CREATE TABLE times AS SELECT row, {value} AS time FROM instants; DROP TABLE instants")
    return TimeFormat(unit=unit, day_first=day_first, pattern=pattern)


def refuse_other_unit(staged: Staged, manifest: Manifest) -> None:
    """Epoch milliseconds beside a dataset in epoch seconds would pass for the far future."""
    if manifest.time.unit or manifest.first_time < _EARLIEST_EPOCH:
        return
    near = f"BETWEEN {manifest.first_time / 2} AND {manifest.last_time * 2}"
    scaled = " OR ".join(f"time * 1e{power} {near}" for power in (-9, -6, -3, 3, 6, 9))
    problem = (
        f"{{}} is in another unit than the dataset's {manifest.time.show(manifest.last_time)}; convert it"
    )
    staged.refuse("time", f"NOT time {near} AND ({scaled})", problem, rows="times")


def _refuse_mixed_units(staged: Staged) -> None:
    """Rows in epoch milliseconds would sort after all those in seconds."""
    units = " ".join(
        f"WHEN time BETWEEN {low} AND {high} THEN {steps}" for steps, (low, high) in EPOCH_RANGES.items()
    )
    unit = f"CASE {units} END"
    others, low, high, first = staged.space.first(f"""SELECT count(*) - count(unit), min(unit), max(unit),
        arg_min(unit, row) FROM (SELECT row, {unit} AS unit FROM times)""")
    if not others and low != high:
        problem = (
            "{} is an epoch time in another unit than the first row's; convert it or, "
            "if the column is a counter, pass --time-format number"
        )
        staged.refuse("time", f"{unit} <> {first}", problem, rows="times")


def _refuse_excel_days(staged: Staged) -> None:
    if staged.space.value(f"SELECT bool_and(time {_EXCEL_DAYS}) FROM times"):
        problem = "{} may be a date as Excel counts them; pass --time-format excel or --time-format number"
        staged.refuse("time", "true", problem)


def _holds_dates(staged: Staged, spelling: Spelling, known: TimeFormat | None) -> bool:
    if known:
        return known.unit is not None
    if spelling.time_format:
        return spelling.time_format != "number"
    rows = staged.count()
    # The majority decides, so that the message points at the odd row.
    if 2 * staged.count(rf"{_IS_NUMBER} OR regexp_full_match(time, '-?[\d.]*(,\d+)+(\.\d+)?')") < rows:
        return True
    return staged.count(f"regexp_full_match(time, '{_COMPACT_DATE}')") == rows


def _from_numbers(staged: Staged, known: TimeFormat | None, round_up: bool) -> TimeFormat:
    known_or_plain = known or TimeFormat()
    if known_or_plain == TimeFormat() and not staged.count(f"NOT {_IS_WHOLE}"):
        return _as_integers(staged, 0, round_up, "split_part(time, '.', 1)")
    staged.refuse(
        "time",
        f"NOT {_IS_NUMBER} OR NOT coalesce(isfinite(TRY_CAST(time AS DOUBLE)), false)",
        f"{{}} is not a plain number, as the {'dataset' if known else 'column'}'s other times are; mend it "
        "(for 1,234 or 1,5 pass --decimal . or --decimal ,)",
    )
    staged.refuse(
        "time",
        r"regexp_full_match(time, '\d(\.\d{1,5})?E\+(09|1\d)')",
        "{} has been rounded by a spreadsheet; export the column again, with all its digits",
    )
    has_fractions = staged.count("time::DOUBLE <> floor(time::DOUBLE)")
    if known_or_plain.dtype == "int64" and (known_or_plain.decimals or round_up or not has_fractions):
        return _as_integers(staged, known_or_plain.decimals, round_up)
    # Floats in their shortest or 17-digit form are what they say; only longer decimals can merge.
    merged = None
    if staged.count("strlen(time) > 16"):
        merged = staged.space.value(f"""SELECT min(row) FROM (SELECT max(row) AS row FROM {staged.name}
            GROUP BY time::DOUBLE HAVING count(DISTINCT TRY_CAST(time AS DECIMAL(38, 9))) > 1)""")
    if merged is not None and not known:
        return _as_integers(staged, 9, round_up)
    if merged is not None and not round_up:
        staged.refuse("time", f"row = {merged}", "{} is finer than the dataset's times; round it")
    staged.space.run(f"CREATE TABLE times AS SELECT row, time::DOUBLE AS time FROM {staged.name}")
    return TimeFormat(dtype="float64")


def _as_integers(staged: Staged, decimals: int, round_up: bool, digits: str | None = None) -> TimeFormat:
    scaled = f"(TRY_CAST(time AS DECIMAL(38, 12)) * {10**decimals})"
    if not digits:
        staged.refuse("time", "abs(time::DOUBLE) > 9.3e18 / " + str(10**decimals), "{} does not fit 64 bits")
        if not round_up:
            staged.refuse("time", f"{scaled} <> ceil({scaled})", "{} has more decimals than can be kept")
    value = digits or f"ceil({scaled})"
    staged.space.run(
        f"CREATE TABLE times AS SELECT row, TRY_CAST({value} AS BIGINT) AS time FROM {staged.name}"
    )
    staged.refuse("time", "time IS NULL", "{} does not fit 64 bits", rows="times")
    return TimeFormat(decimals=decimals)
