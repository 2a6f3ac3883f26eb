from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

from dytag_dist.errors import DataError
from tests.support.importing import events


def table(times):
    return pa.table({"src": [f"u{n}" for n in range(len(times))], "dst": ["b"] * len(times), "time": times})


def read(load, times, **options):
    """The stored times, in input order."""
    by_source = {row[0]: row[2] for row in events(load(table(times), **options))}
    return [by_source[f"u{n}"] for n in range(len(times))]


def micros(*fields):
    return (datetime(*fields, tzinfo=UTC) - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1)


def test_spellings_of_one_moment_in_another_time_zone(load, monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    spellings = [
        "2024-03-25T14:05:00",
        "2024-03-25 14:05:00Z",
        "2024-03-25 14:05:00+00:00",
        "2024-03-25T19:35:00.000+05:30",
        "2024-03-25 09:05:00-05",
        "2024-03-25 14:05:00 UTC",
        "2024/3/25 14:05",
        "20240325T140500Z",
        "25.03.2024 14:05",
        "25/03/24 2:05 PM",
        "25-Mar-24 14:05",
        "March 25th, 2024 at 2:05\u202fpm",
        "Mon, 25 Mar 2024 07:05:00 -0700 (PDT)",
        "Mon Mar 25 14:05:00 +0000 2024",
        "Mon Mar 25 2024 15:05:00 GMT+0100 (Central European Standard Time)",
        "25/Mar/2024:15:05:00 +0100",
    ]
    assert read(load, spellings) == [micros(2024, 3, 25, 14, 5)] * len(spellings)


@pytest.mark.parametrize(
    ("times", "options", "expected"),
    [
        (["01/02/2024", "13/02/2024"], {}, micros(2024, 2, 1)),
        (["01/02/2024", "02/13/2024"], {}, micros(2024, 1, 2)),
        (["02 3, 2014", "02 28, 2014"], {}, micros(2014, 2, 3)),
        (["01/02/2024"], {"day_first": True}, micros(2024, 2, 1)),
        (["1/2/2024 12:30 AM"], {"day_first": False}, micros(2024, 1, 2, 0, 30)),
        (["24-02-01"], {"time_format": "%y-%m-%d"}, micros(2024, 2, 1)),
        (["24/01/05", "24/01/06"], {"day_first": True}, micros(2005, 1, 24)),
        (["24/01/05", "25/01/05"], {}, micros(2005, 1, 24)),
        (["1700000005", "1700000001000"], {"time_format": "number"}, 1700000005),
        (["900000000", "50000000000", "1700000001000"], {}, 900000000),
        (["20240201"], {}, micros(2024, 2, 1)),
        (["20240201"], {"time_format": "number"}, 20240201),
        (["45323.5868055556"], {"time_format": "excel"}, micros(2024, 2, 1, 14, 5)),
        (["45323"], {"time_format": "number"}, 45323),
        (["0999/01/01"], {}, micros(999, 1, 1)),
        (["05SEP24"], {}, micros(2024, 9, 5)),
        (["1500-01-01"], {}, micros(1500, 1, 1)),
        (["2024-02-01T00:00:00.123456789"], {}, micros(2024, 2, 1) * 1000 + 123456789),
        (pa.array([1700000000123456789], pa.timestamp("ns", "Asia/Tokyo")), {}, 1700000000123456789),
        (["1700000000123456789", "5.0"], {}, 1700000000123456789),
        (["1700000000.123456789", "1700000000.123456790"], {}, 1700000000123456789),
        (["1.5", "-2"], {}, 1.5),
        (["1.7e+09"], {}, 1700000000),
        (["1,234"], {"decimal": "."}, 1234),
    ],
)
def test_first_time(load, times, options, expected):
    first = read(load, times, **options)[0]
    assert (first, type(first)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["01/01/2024", "01/02/2024"], "row 2.*2024-02-01 or 2024-01-02.*--day-first"),
        (["13/01/2024", "01/13/2024"], "row 2.*no date if the day comes first"),
        (["2024-01-01", "2024-02-30"], "row 2, column 'time': cannot read '2024-02-30'"),
        (["2024-01-01 25:00"], "cannot read"),
        (["2024-01-01 10:00 CST"], "cannot read"),
        (["epoch"], "cannot read"),
        (["Mar 25"], "cannot read"),
        (["13/02/202"], "cannot read"),
        (["10:00:00"], "cannot read"),
        (["24-02-01"], "--time-format"),
        (["2024-01-01", "2024-01-02", "17"], "row 3.*is a number"),
        (["1", "2", "soon"], "row 3.*'soon' is not a plain number"),
        (["24/01/05", "24/01/06 10:00", "24/02/28"], "row 1.*may start with its year"),
        (["1700000005", "1700000006", "1700000001000"], "row 3.*another unit"),
        (["45323.5", "45324"], "row 1.*--time-format excel"),
        (["1", "inf"], "row 2"),
        (["1,234"], "--decimal"),
        (["1.39355E+09"], "rounded by a spreadsheet"),
        ([str(2**63)], "64 bits"),
        (["1500-01-01", "2024-02-01T00:00:00.123456789"], "1678"),
    ],
)
def test_refused_times(load, times, message):
    with pytest.raises(DataError, match=message):
        load(table(times))


DAYS = [f"{year}-06-{day}" for year in range(1996, 2019) for day in (10, 20)]
SECONDS = [str(1_700_000_000 + 3600 * n) for n in range(30)]


@pytest.mark.parametrize(
    ("times", "strays"),
    [
        (DAYS[:2], ["9999-12-31"]),
        (DAYS, ["2099-12-31"] * 50),
        (DAYS, ["1970-01-01"]),
        (DAYS, ["0001-01-01", "9999-12-31"]),
        ([day.replace("-", "") for day in DAYS], ["99991231"]),
        (SECONDS, ["0"]),
        (SECONDS, [str(2**31 - 1)]),
        ([str(n) for n in range(30)], ["9999"]),
        ([str(n) for n in range(30)], [str(-(2**63))]),
    ],
)
def test_a_stray_time_is_named(load, times, strays):
    with pytest.raises(DataError, match=f"row 2, column 'time': '{strays[0]}' is far from the other times"):
        load(table([times[0], *strays, *times[1:]]))


def test_far_times_that_are_real(load):
    for times in ([*SECONDS, "1800000000"], [*DAYS, *(f"19{n}-01-01" for n in range(10, 30))]):
        assert load(table(times)).manifest.timestamps == len(times)
    assert load(table([*DAYS, "1066-10-14"]), keep_stray_times=True).manifest.events == len(DAYS) + 1


def test_an_append_of_nothing_but_a_stray_time(load):
    with pytest.raises(DataError, match=r"line 2.*'9999-12-31' is far"):
        load.append(load(table(DAYS)), "src,dst,time\na,b,9999-12-31\n")


def test_excel_dates_are_remembered(load):
    dataset = load("src;dst;time\na;b;45323,5\n", time_format="excel")
    for later in ("45324", "2024-02-03"):
        dataset = load.append(dataset, f"src,dst,time\na,b,{later}\n")
    assert [row[2] for row in events(dataset)] == [
        micros(2024, 2, 1, 12),
        micros(2024, 2, 2),
        micros(2024, 2, 3),
    ]


def test_a_pattern_holds_for_every_row_of_a_file_but_not_for_every_later_file(load):
    with pytest.raises(DataError, match=r"row 2.*'01/13/2024' does not fit"):
        load(table(["01/02/2024", "01/13/2024"]), time_format="%d/%m/%Y")
    with pytest.raises(DataError, match="not a strptime pattern"):
        load(table(["01/02/2024"]), time_format="%Q")
    dataset = load(table(["24-02-01"]), time_format="%y-%m-%d")
    for later in ("24-02-02", "2024-02-03"):
        dataset = load.append(dataset, f"src,dst,time\na,b,{later}\n")
    assert [row[2] for row in events(dataset)] == [micros(2024, 2, day) for day in (1, 2, 3)]
