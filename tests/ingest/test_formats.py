import bz2
import csv
import gzip
import io
import json
import lzma
import unicodedata
import zipfile
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dytag_dist.errors import DataError
from dytag_dist.ingest import output
from dytag_dist.ingest.options import MAX_ROW_BYTES
from tests.support.importing import Importer, column, events

NAMES = ["src", "dst", "time", "text", "label"]
OPTIONS = {"text": "text", "label": "label", "bipartite": True}
ROWS = [
    ("007", "7", 2, 'é, "so";\n\nyes', "good"),
    ("NA", "1e5", 1, None, "4"),
    ("7", "9" * 20, 2, "#x", None),
]
EXPECTED = sorted(ROWS, key=lambda row: row[2])


def as_csv(rows=ROWS, names=NAMES, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([names, *rows] if names else rows)
    return text.getvalue()


def as_jsonl(rows=ROWS):
    return "".join(json.dumps(dict(zip(NAMES, row, strict=True))) + "\n" for row in rows)


def as_table(rows):
    return pa.table(dict(zip(NAMES, zip(*rows, strict=True), strict=True)))


def zipped(*texts):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for number, text in enumerate(texts):
            archive.writestr(f"{number}.csv", text)
    return content.getvalue()


SPELLINGS = {
    "semicolons.csv": as_csv(delimiter=";"),
    "tabs.tsv": as_csv(delimiter="\t", quoting=csv.QUOTE_ALL),
    "windows.csv": "\ufeff" + as_csv().replace("\n", "\r\n"),
    "unicode text.txt": as_csv(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "big-endian.csv": ("\ufeff" + as_csv()).encode("utf-16-be"),
    "title.csv": 'Export of "events, 2024\n\n,,,,\n' + as_csv(),
    "empty rows.csv": as_csv(ROWS[:1]) + "\n,,,,\n  \n" + as_csv(ROWS[1:], None) + "\n\n",
    "names.csv": as_csv(names=[" Src", "DST ", "Time", "T_ext", "La bel"]),
    "numpy.csv": "# " + as_csv(),
    "database.tsv": as_csv([[cell or "\\N" for cell in row] for row in ROWS], delimiter="\t"),
    "decomposed.csv": unicodedata.normalize("NFD", as_csv()),
    "joined.csv": as_csv(ROWS[:1]) + as_csv(ROWS[1:]),
    "it's [odd]*?.csv": as_csv().rstrip(),
    "a.csv.gz": gzip.compress(as_csv().encode()),
    "a.csv.bz2": bz2.compress(as_csv().encode()),
    "a.jsonl.xz": lzma.compress(as_jsonl().encode()),
    "a.csv.zst": pa.compress(as_csv().encode(), "zstd", asbytes=True),
    "a.zip": zipped(as_csv()),
    "windows.jsonl": "\ufeff" + as_jsonl().replace("\n", "\r\n\r\n"),
    "array.json": json.dumps([dict(zip(NAMES, row, strict=True)) for row in ROWS], indent=1),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_events(load, name):
    assert events(load(SPELLINGS[name], name, **OPTIONS)) == EXPECTED


def test_options_for_what_a_file_cannot_show(load):
    assert events(load(as_csv().encode("utf-16-le"), encoding="utf-16-le", **OPTIONS)) == EXPECTED
    assert events(load("# a comment\n" + as_csv(names=None), columns=NAMES, **OPTIONS)) == EXPECTED
    unquoted = load('src\tdst\ttime\ttext\na\tb\t1\t"So" good\n', quotes=False, text="text")
    assert events(unquoted)[0][3] == '"So" good'
    assert column(load("\ufeffa,b,1\n\ufeffa,b,2\n", columns=NAMES[:3]), "nodes", "id") == ["a", "b"]
    assert events(load("My edges\nsrc dst time\na b 5\n")) == [("a", "b", 5, None, None)]
    assert events(load("% sym\na b 5\n", columns=NAMES[:3])) == [("a", "b", 5, None, None)]


def test_parts_are_read_in_natural_order_whatever_their_format(load):
    load.file(as_csv([row[::-1] for row in ROWS[:2]], NAMES[::-1]), "parts/part-2.csv")
    load.file(as_jsonl(ROWS[2:]), "parts/part-10.jsonl")
    for name, content in {"part-3.csv": "", "_SUCCESS": "", "README.txt": "words", ".part.crc": "x"}.items():
        load.file(content, f"parts/{name}")
    assert events(load(load.folder / "parts", **OPTIONS)) == EXPECTED
    assert events(load(load.folder / "parts/part-*", **OPTIONS)) == EXPECTED


def test_a_folder_gives_all_its_events_and_no_others(load):
    load.file(as_csv(ROWS[:1]), "parts/license_renewals.csv")
    load.file(as_csv(ROWS[1:]), "parts/purchases.csv")
    load.file("words", "parts/LICENSE")
    assert events(load(load.folder / "parts", **OPTIONS)) == EXPECTED
    load.file("{}", "parts/_delta_log/0.json")
    with pytest.raises(DataError, match="Delta table"):
        load(load.folder / "parts", **OPTIONS)


def test_na_is_no_label_among_numbers_but_a_class_among_words(load):
    for other, expected in [("4", None), ("true", None), ("EU", "NA")]:
        dataset = load(f"src,dst,time,label\na,b,1,NA\na,b,2,{other}\n", label="label")
        assert [row[4] for row in events(dataset)] == [expected, other]


def test_a_databases_decimal_ids_are_whole_numbers(load):
    ids = pa.array([Decimal(7), Decimal(70)], pa.decimal128(38, 10))
    assert column(load(pa.table({"src": ids, "dst": ["b", "b"], "time": [1, 2]})), "nodes", "id") == [
        "7",
        "b",
        "70",
    ]


def test_column_names_stay_out_of_sql(load):
    names = ['a"; DROP TABLE events; --', "b'/~0", "{c}.*", "$.text", "label"]
    options = dict(zip(NAMES, names, strict=True), bipartite=True)
    lines = "\n".join(json.dumps(dict(zip(names, row, strict=True))) for row in ROWS)
    for source in (as_csv(names=names), lines, as_table(ROWS).rename_columns(names)):
        assert events(load(source, **options)) == EXPECTED


def test_nested_fields_and_lists_serve_as_text(load):
    row = {"user": {"id": 7}, "dst": "b", "time": 1, "tags": ["x", "y"], "style": {"Size:": " L", "fit": 2}}
    for source in (json.dumps(row), pa.Table.from_pylist([row])):
        dataset = load(source, src="user.id", text=["tags", "style"])
        assert events(dataset) == [("7", "b", 1, "x; y\nSize: L; fit: 2", None)]


def test_json_numbers_are_ids_without_loss(load):
    lines = [f'{{"src": {src}, "dst": "b", "time": 1}}' for src in (10**22, 10**22 + 1, "7.0", 7, '"7.0"')]
    assert column(load("\n".join(lines)), "nodes", "id") == [str(10**22), "b", str(10**22 + 1), "7", "7.0"]


def test_a_data_frame_with_pandas_own_types(load):
    frame = pd.DataFrame(
        {
            "src": [7.0, None, 8.0],
            "dst": [10**20, "x", "y"],
            "label": pd.Categorical([True, True, False]),
            "unused": [1j, "\ud800", object()],
            "text": [float("nan"), "a", "b"],
        },
        index=pd.DatetimeIndex(["1970-01-01 01:00:01"] * 3, tz="Europe/Paris", name="time"),
    )
    assert events(load(frame, skip_incomplete=True, **OPTIONS)) == [
        ("7", str(10**20), 10**6, None, "true"),
        ("8", "y", 10**6, "b", "false"),
    ]


def test_features_from_columns_lists_and_decimal_commas(load):
    for source, names in [
        ("src;dst;time;x;y\na;b;1;1,5;1.000\n", ["x", "y"]),
        ('src,dst,time,x\na,b,1,"[1.5, 1e3]"\n', ["x"]),
        ('{"src": "a", "dst": "b", "time": 1, "x": 1.5, "y": [1000]}', ["x", "y"]),
        (pa.table({"src": ["a"], "dst": ["b"], "time": [1], "x": [[1.5, 1000.0]]}), ["x"]),
    ]:
        assert column(load(source, features=names), "events", "features") == [[1.5, 1000]]


def test_a_decimal_mark_leaves_typed_numbers_alone(load):
    row = {"src": "a", "dst": "b", "time": 1.125, "x": 2.125, "y": "2.125"}
    for source in (json.dumps(row), pa.Table.from_pylist([row])):
        [event] = load(source, features=["x", "y"], decimal=",").read("events").to_pylist()
        assert (event["time"], event["features"]) == (1.125, [2.125, 2125])


TOP = "src,dst,time,text\n"
ROW = '{"src": "a", "dst": "b", "time": 1, "text": %s}\n'
REFUSED = {
    "no column 'txt'.*did you mean 'text'": (TOP + "a,b,1,x", {"text": "txt"}),
    "say which column is --src.*--columns": ("1,2,3\n4,5,6\n", {}),
    "It has 'who', 'what', 'when', 'note'": (
        'who,what,when,note\na,source,1,"I like it,\nand I ask each time"\n',
        {"text": []},
    ),
    "columns 4 and 5 are all called 'text'": ("src,dst,time,text,text\na,b,1,x,y", {}),
    r"events.csv, line 6, column 'dst': no value.*--skip-incomplete": (
        TOP + 'a,b,1,"x\ny"\n\n,,,\na,,2,z',
        {},
    ),
    "line 3, column 'src': no value": (TOP + "a,b,1,x\n,,,note", {"text": []}),
    "line 3: 5 fields where the header has 4": (TOP + "a,b,1,x\na,b,2,x,y\n", {}),
    "line 3: 3 fields": (TOP + "a,b,1,x\na,b,2", {}),
    "line 3: unbalanced quotes": (TOP + 'a,b,1,x\na,b,2,"open\na,b,3,z\n', {}),
    "line 2: unbalanced quotes": (TOP + 'a,b,1,"one\na,b,2,"two\na,b,3,z\n', {}),
    "line 1: data above the header": ("a,b,1,x\n" + TOP + "a,b,2,x", {}),
    "--columns names 4 columns": ("a,b,1\n", {"columns": NAMES[:4]}),
    "not utf-8 text.*--encoding": ((TOP + "a,b,1,é").encode("cp1252"), {}),
    "unknown encoding": (TOP, {"encoding": "klingon"}),
    "holds no events": (TOP, {}),
    "is empty": ("\n", {}),
    "rounded": (TOP + "1.23457E+18,b,1,x", {}),
    "cannot unpack": (gzip.compress(as_csv().encode())[:-12], {"name": "cut.csv.gz"}),
    "holds 2 data files": (zipped(TOP, TOP), {"name": "two.zip"}),
    "bad.parquet cannot be read": (b"PAR1 and no more", {"name": "bad.parquet"}),
    "line 3: .* is not one valid JSON object": (ROW % 1 + "\n" + ROW[:20] + "\n" + ROW % 1, {}),
    "line 2: a field is given twice": (ROW % 1 + ROW % '1, "time": 2', {}),
    "line 1, column 'text': nested past the limit": (ROW % ("[" * 50_000 + "]" * 50_000), {}),
    "has the field 'text.typo'": (ROW % '{"a": 1}', {"text": "text.typo"}),
    "line 3, column 'text': a value is missing": (TOP + "a,b,1,2\na,b,1,1e39", {"features": "text"}),
    "line 2, column 'text': 1 numbers, where the first": (ROW % [1, 2] + ROW % [1], {"features": "text"}),
    "line 3: a quote runs on.*--no-quotes": (
        TOP.replace(",", "\t") + 'a\tb\t1\tx\na\tb\t2\t"Best of\na\tb\t3\ty\na\tb\t4\ta 12"\n',
        {},
    ),
    "line 2: a quote runs on": (TOP + 'a,b,2,"Best of\na,b,4,a 12"\n', {}),
    "line 1: --columns names 3": ("1  2  5\n3 4 6\n", {"columns": NAMES[:3], "text": []}),
    "line 2, column 'src': no value": (TOP + "\\N,b,1,x", {}),
    "line 1, column 'dst': several values": (ROW.replace('"b"', '["b", "c"]') % 1, {}),
    "column 'src': several values.*user.id": (ROW.replace('"a"', '{"id": 7, "followers": 9}') % 1, {}),
    "row 1, column 'dst': several values": (
        pa.table({"src": [1], "dst": [[2.0, 3.0]], "time": [1]}),
        {"text": []},
    ),
    r"'1.234568e\+18' is a long number": (ROW.replace('"a"', "1.234567890123456789e+18") % 1, {}),
    r"'1.500000e\+25' is a long number": (ROW.replace('"a"', "1.5e+25") % 1, {}),
    "decimals or thousands": ("src;dst;time;text\na;b;1;1.234", {"features": "text"}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_place_and_leave_nothing(load, message):
    content, options = REFUSED[message]
    with pytest.raises(DataError, match=message):
        load(content, **{"text": "text", **options})
    assert not list(load.folder.glob("dataset*"))


def test_a_row_may_be_long_but_not_past_the_limit(load):
    assert len(events(load(TOP + "a,b,1," + "x" * 3_000_000, text="text"))[0][3]) == 3_000_000
    with pytest.raises(DataError, match="limit of 16 MiB"):
        load(TOP + "a,b,1," + "x" * (MAX_ROW_BYTES + 1), text="text")


WORDS = st.text(st.sampled_from(list("a07.,;\t\"'\\#é日{\n ")), min_size=1, max_size=6).map(
    lambda s: f"{s}x".strip()
)
STREAMS = st.lists(
    st.tuples(WORDS, WORDS, st.integers(-3, 3) | st.integers(-(2**63), 2**63 - 1), st.none() | WORDS, WORDS),
    min_size=1,
    max_size=12,
)


@settings(max_examples=6)
@given(STREAMS, st.sampled_from(",;\t"))
def test_random_streams_round_trip_through_every_format(tmp_path_factory, rows, delimiter):
    load = Importer(tmp_path_factory.mktemp("stream"))
    parquet = load.folder / "events.parquet"
    pq.write_table(as_table(rows), parquet)
    sources = [as_csv(rows, delimiter=delimiter), as_jsonl(rows), parquet, pd.DataFrame(rows, columns=NAMES)]
    datasets = [load(source, keep_stray_times=True, **OPTIONS) for source in sources]
    assert events(datasets[0]) == sorted(rows, key=lambda row: row[2])
    assert len({dataset.manifest.fingerprint for dataset in datasets}) == 1


def test_texts_keep_their_events_across_batches_and_buckets(load, monkeypatch):
    monkeypatch.setattr(output, "BUCKET_BYTES", 100_000)
    rows = [(f"u{n % 97}", f"i{n % 89}", n * 7919 % 5003, f"t{n % 35_000}", "a") for n in range(40_000)]
    assert events(load(as_csv(rows), **OPTIONS)) == sorted(rows, key=lambda row: row[2])
