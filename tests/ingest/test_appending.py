import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dytag_dist.api.datasets import import_dataset
from dytag_dist.data.dataset import Dataset
from dytag_dist.data.writer import TABLES, DatasetWriter
from dytag_dist.errors import DataError
from tests.support.importing import Importer, column, events, files_under, node_texts

TOP = "src,dst,time\n"
FEW = st.integers(0, 5)


@settings(max_examples=6)
@given(st.lists(st.tuples(FEW, FEW, FEW, FEW), min_size=6, max_size=20), st.integers(1, 5), st.booleans())
def test_two_parts_equal_one(tmp_path_factory, rows, cut, bipartite):
    load = Importer(tmp_path_factory.mktemp("parts"))
    lines = [f"{src},{dst},{n // 3},t{text},c{label},{n}\n" for n, (src, dst, text, label) in enumerate(rows)]
    top = "a,b,c,words,class,x\n"
    options = {
        **{"src": "a", "dst": "b", "time": "c", "text": "words", "label": "class", "features": "x"},
        "nodes": load.file("id,text\n" + "".join(f"{n},t{n + 3}\n" for n in range(7)), "nodes.csv"),
        "bipartite": bipartite,
    }
    cut += cut == 1  # two files of one equal event would count as the same file
    whole = load(top + "".join(lines), **options)
    first = load(top + "".join(lines[:cut]), **options)
    both = load.append(first, top + "".join(lines[cut:]))
    for table in TABLES:
        assert both.read(table).equals(whole.read(table)), table
    assert (both.manifest.classes, both.manifest.timestamps) == (
        whole.manifest.classes,
        whole.manifest.timestamps,
    )
    assert events(Dataset.open(first.location, version=1)) == events(whole)[:cut]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (TOP + "1,2,5\n", {}, "in the dataset since version 1"),
        (TOP + "1,2,6\n1,2,4\n", {}, "line 3, column 'time': '4' is before the dataset's end, 5"),
        (TOP + "1,2,2024-01-01\n", {}, "not a plain number, as the dataset's"),
        (TOP + "1,2,6\n", {"bipartite": False}, "imported as bipartite"),
        (TOP + "1,2,6\n", {"features": "time"}, "features have 0 numbers each"),
    ],
)
def test_a_refused_append_changes_nothing(load, content, options, message):
    dataset = load(TOP + "1,2,5\n", bipartite=True)
    before = files_under(load.folder / "dataset0")
    with pytest.raises(DataError, match=message):
        load.append(dataset, content, **options)
    assert files_under(load.folder / "dataset0") == before


def test_an_interrupted_append_changes_nothing(load, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    dataset = load(TOP + "a,b,5\n")
    before = files_under(load.folder / "dataset0")
    monkeypatch.setattr(DatasetWriter, "_fingerprint", interrupt)  # every shard is written by then
    with pytest.raises(KeyboardInterrupt):
        load.append(dataset, TOP + "c,d,6\n")
    assert files_under(load.folder / "dataset0") == before


def test_milliseconds_do_not_follow_seconds(load):
    dataset = load(TOP + "a,b,1700000000\n")
    with pytest.raises(DataError, match=r"line 2.*another unit"):
        load.append(dataset, TOP + "a,b,1700000001000\n")
    assert load.append(dataset, TOP + "a,b,1700000001\n").manifest.events == 2


def test_fractions_widen_whole_times(load):
    dataset = load.append(load(TOP + "a,b,5\n"), TOP + "a,b,5.5\n")
    assert [row[2] for row in events(dataset)] == [5, 5.5]
    assert Dataset.open(dataset.location, 1).manifest.time.dtype == "int64"


def test_the_order_of_day_and_month_is_remembered(load):
    dataset = load.append(load(TOP + "a,b,31/01/2024\n"), TOP + "a,b,02/03/2024\n")
    assert dataset.manifest.time.show(dataset.manifest.last_time) == "2024-03-02T00:00:00Z"


NOTES = "src,dst,time,x\n"
QUOTED = NOTES + 'a,b,2,"open\na,b,3,a 15"\n'


@pytest.mark.parametrize(
    ("first", "options", "later", "override", "expected"),
    [
        (NOTES + "a,b,1,x", {"quotes": False}, QUOTED, {}, ['"open', 'a 15"']),
        (NOTES + "a,b,1,x", {"quotes": False}, QUOTED, {"quotes": True}, ["open\na,b,3,a 15"]),
        (NOTES + "a,b,1,x", {"quotes": False}, '"src","dst","time","x"\n"a","b",2,"y"', {}, ["y"]),
        (NOTES + "a,b,1,x", {"encoding": "cp1252"}, (NOTES + "a,b,2,é€").encode("cp1252"), {}, ["é€"]),
        (NOTES + "a,b,1,x", {"encoding": "cp1252"}, NOTES + "a,b,2,é€", {}, ["é€"]),
        ("src:dst:time:x\na:b:1:x", {"delimiter": ":"}, "src:dst:time:x\na:b:2:y,z", {}, ["y,z"]),
        ("src:dst:time:x\na:b:1:x", {"delimiter": ":"}, NOTES + "a,b,2,y:z", {}, ["y:z"]),
        ("a,b,1,x", {"columns": ["src", "dst", "time", "x"]}, "a,b,2,y", {"text": "x"}, ["y"]),
        ("a,b,1,x", {"columns": ["src", "dst", "time", "x"]}, "x,time,src,dst\ny,2,a,b", {}, ["y"]),
    ],
)
def test_how_text_is_written_is_remembered(load, first, options, later, override, expected):
    dataset = load.append(load(first, text="x", **options), later, **override)
    assert [row[3] for row in events(dataset)[1:]] == expected


def last_feature(dataset):
    return column(dataset, "events", "features")[-1][0]


def test_the_decimal_mark_is_remembered_until_a_file_or_the_user_says_otherwise(load):
    dataset = load(NOTES + "a,b,1,1.250", features="x", decimal=",")
    assert last_feature(load.append(dataset, '{"src": "a", "dst": "b", "time": 2, "x": 1.125}')) == 1.125
    assert last_feature(load.append(dataset, NOTES + "a,b,3,1.250")) == 1250
    assert last_feature(load.append(dataset, NOTES + "a,b,4,1.250", decimal=".")) == 1.25
    dataset = load("src\tdst\ttime\tx\na\tb\t1\t1,5", features="x")
    assert last_feature(load.append(dataset, "src\tdst\ttime\tx\na\tb\t2\t1.250")) == 1250
    with pytest.raises(DataError, match="decimals or thousands"):
        load.append(dataset, NOTES + "a,b,3,1.250")
    assert last_feature(load.append(dataset, NOTES + "a,b,3,0.5\na,b,3,1.250")) == 1.25


def test_how_a_node_file_is_written_is_remembered(load):
    nodes = load.file("b,é".encode("cp1252"), "nodes.csv")
    dataset = load(TOP + "a,b,1", nodes=nodes, node_columns=["id", "text"], encoding="cp1252")
    dataset = load.append(dataset, TOP + "a,c,2", nodes=load.file("c,è".encode("cp1252"), "nodes.csv"))
    assert node_texts(dataset)[1, "c"] == "è"


def as_first_release(dataset, headerless=()):
    file = dataset.location / "manifests/000001.json"
    manifest = file.read_json()
    del manifest["history"][0]["spellings"]
    manifest["history"][0]["headerless"] = headerless
    file.write_bytes(json.dumps(manifest).encode())
    return dataset


def test_a_dataset_that_records_no_options_asks_once_where_a_file_is_ambiguous(load):
    names = ["src", "dst", "time", "x"]
    dataset = as_first_release(load("a,b,0,x", text="x", columns=names), names)
    assert events(load.append(dataset, 'a,b,1,"y, z"'))[-1][3] == "y, z"
    with pytest.raises(DataError, match=r"line 2.*does not record.*--quotes or --no-quotes"):
        load.append(dataset, QUOTED)
    load.append(dataset, QUOTED, quotes=False)
    assert events(load.append(dataset, NOTES + 'a,b,4,"y"'))[-1][3] == '"y"'

    dataset = as_first_release(load(NOTES + "a,b,1,1.250", features="x", decimal=","))
    with pytest.raises(DataError, match=r"'1\.250'.*does not record.*--decimal"):
        load.append(dataset, NOTES + "a,b,2,1.250")


def test_ids_that_first_collide_in_an_append_need_the_choice(load):
    for bipartite, nodes in [(True, 4), (False, 3)]:
        dataset = load(TOP + "1,2,5\n")
        with pytest.raises(DataError, match="--one-node-set"):
            load.append(dataset, TOP + "2,3,6\n")
        assert load.append(dataset, TOP + "2,3,6\n", bipartite=bipartite).manifest.nodes == nodes


def test_old_nodes_keep_their_text_and_overlaps_are_reported(load, caplog):
    dataset = load(TOP + "a,b,5\n", nodes=load.file("id,text\nb,old\nc,idle\n", "nodes.csv"))
    nodes = load.file("id,text\nb,new\nd,fresh\n", "nodes.csv")
    texts = node_texts(load.append(dataset, TOP + "a,b,5\nc,d,6\n", nodes=nodes))
    assert texts == {(0, "a"): None, (1, "b"): "old", (0, "c"): "idle", (1, "d"): "fresh"}
    assert "keep their old text" in caplog.text
    assert "1 events repeat" in caplog.text


def test_nothing_is_overwritten(load):
    dataset = load(TOP + "a,b,5\n")
    source = load.file(TOP + "a,b,6\n")
    with pytest.raises(DataError, match="already holds a dataset"):
        import_dataset(source, dataset.location.url)
    with pytest.raises(DataError, match="not an empty folder"):
        import_dataset(source, load.folder)
    own = load.file(TOP + "a,b,6\n", "mine/events/000001-export.csv")
    with pytest.raises(DataError, match="not an empty folder"):
        import_dataset(own, load.folder / "mine")
    with pytest.raises(DataError, match="no dataset at"):
        import_dataset(source, load.folder / "absent", append=True)


def test_an_append_that_forgets_the_labels_is_reported(load, caplog):
    load.append(load("src,dst,time,kind\na,b,5,x\n", label="kind"), TOP + "a,b,6\n", src="src")
    assert "have labels, and the appended ones have none" in caplog.text
