import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dytag_dist.api.datasets import import_dataset
from dytag_dist.data.dataset import Dataset
from dytag_dist.data.writer import TABLES, DatasetWriter
from dytag_dist.errors import DataError
from tests.support.importing import Importer, events, files_under, node_texts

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
