import numpy as np
import pytest

from dytag_dist.data.dataset import as_matrix
from dytag_dist.errors import DataError
from tests.support.importing import column, events, node_texts

TOP = "src,dst,time\n"


def test_shared_numbers_are_never_merged_silently(load):
    content = TOP + "1,2,1\n2,1,2\n"
    with pytest.raises(DataError, match=r"--bipartite.*--one-node-set"):
        load(content)
    assert load(content, bipartite=True).manifest.nodes == 4
    assert load(content, bipartite=False).manifest.nodes == 2


def test_names_settle_one_set_only_if_many_are_shared(load):
    assert load(TOP + "ann,bo,1\nbo,ann,2\n").manifest.nodes == 2
    with pytest.raises(DataError, match="'python'"):
        load(TOP + "ann,python,1\nbo,rust,2\npython,go,3\n")


def test_a_column_of_ids_that_became_floats(load):
    nodes = load.file("id,text\n1.0,One\n", "nodes.csv")
    dataset = load(TOP + "1,2.0,1\n2,1.0,2\n", bipartite=False, nodes=nodes)
    assert node_texts(dataset) == {(0, "1"): "One", (0, "2"): None}
    releases = load(TOP + "1.5,2.0,1\n2,1.0,2\n", bipartite=False)
    assert column(releases, "nodes", "id") == ["1.5", "2.0", "2", "1.0"]


def test_odd_rows_are_kept_and_counted(load):
    result = load.result(TOP + "a,b,3\na,a,1\na,b,3\nb,,4\nb,a,NULL\n", skip_incomplete=True)
    summary = result.summary
    assert [row[:3] for row in events(result.dataset)] == [("a", "a", 1), ("a", "b", 3), ("a", "b", 3)]
    assert (summary.out_of_order, summary.repeats, summary.self_loops, summary.skipped) == (1, 1, 1, 2)


def test_each_side_has_its_own_node_file(load):
    dataset = load(
        TOP + "1,1,1\n2,1,2\n",
        nodes=load.file("Items\nItem ID;title;price\n1;Tea;2,5\n1;Tea;2,5\n2;Jam;4\n", "items.csv"),
        node_id="item_id",
        node_text="title",
        node_features="price",
        source_nodes=load.file('{"id": 1, "text": "Ann"}', "users.jsonl"),
    )
    assert node_texts(dataset) == {(0, "1"): "Ann", (1, "1"): "Tea", (0, "2"): None}
    assert column(dataset, "nodes", "features") == [[0], [2.5], [0]]
    assert dataset.read("idle_nodes").to_pylist() == [{"id": "2", "side": 1, "text": "Jam", "features": [4]}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,text\n7,x\n7,y\n", "line 3, column 'id': '7' is described differently at .*line 2"),
        ("id,text\n007,x\n", "no id in .*'007'.*'7'"),
        ("id,text\n7,x\n,y\n", "line 3, column 'id': no value"),
        ("id,title\n7,x\n", "--node-text"),
    ],
)
def test_refused_node_files(load, content, message):
    with pytest.raises(DataError, match=message):
        load(TOP + "a,7,1\n", nodes=load.file(content, "nodes.csv"))


@pytest.fixture
def dtgb(load):
    load.file(",u,r,i,ts,label\n0,2,2,1,5,1\n1,1,1,2,3,2\n2,1,2,2,9,1\n", "dtgb/edge_list.csv")
    load.file("i,text\n0,\n1,One\n2,Two\n3,Idle\n", "dtgb/entity_text.csv")
    folder = load.file("i,text\n1,meets\n2,calls\n", "dtgb/relation_text.csv").parent
    np.save(folder / "e_feat.npy", np.arange(8.0).reshape(4, 2))
    np.save(folder / "r_feat.npy", np.arange(9.0).reshape(3, 3))
    return folder


def vectors(dataset, owner):
    stored = as_matrix(dataset.read(f"{owner}_vectors")["vector"])
    return stored[np.array(column(dataset, f"{owner}s", "vector")) - 1].tolist()


def test_a_dtgb_folder_with_ready_vectors(load, dtgb):
    dataset = load(dtgb)
    assert events(dataset) == [
        ("1", "2", 3, "meets", "2"),
        ("2", "1", 5, "calls", "1"),
        ("1", "2", 9, "calls", "1"),
    ]
    assert node_texts(dataset) == {(0, "1"): "One", (0, "2"): "Two"}
    assert vectors(dataset, "node") == [[2, 3], [4, 5]]
    assert vectors(dataset, "event") == [[3, 4, 5], [6, 7, 8], [6, 7, 8]]
    assert dataset.read("idle_nodes").to_pylist() == [
        {"id": "3", "side": 0, "text": "Idle", "vector": [6, 7]}
    ]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones((2, 2)), "none for the id '2'"),
        (np.full((4, 2), np.nan), "row 1: a value is not finite"),
        (np.full((4, 2), 1e5), "beyond ±65504"),
        (np.ones(4), "a row of numbers for each id"),
        (np.array([[{}]]), "not a complete .npy array"),
    ],
)
def test_bad_vectors_are_caught_and_nothing_is_left(load, dtgb, array, message):
    np.save(dtgb / "e_feat.npy", array)
    with pytest.raises(DataError, match=f"e_feat.npy.*{message}"):
        load(dtgb)
    assert not list(load.folder.glob("dataset*/*/*"))


def test_a_dyglib_file_with_features(load):
    file = load.file(",u,i,ts,label,idx\n0,1,2,7.0,0,1\n1,2,1,4.0,1,2\n", "set/ml_set.csv")
    np.save(file.with_suffix(".npy"), np.arange(6.0).reshape(3, 2))
    np.save(file.with_name("ml_set_node.npy"), np.zeros((3, 172)))
    dataset = load(file.parent)
    assert events(dataset) == [("2", "1", 4, None, "1"), ("1", "2", 7, None, "0")]
    assert column(dataset, "events", "features") == [[4, 5], [2, 3]]
    assert (dataset.manifest.nodes, dataset.manifest.node_feature_width) == (2, 0)


def test_a_jodie_file(load):
    header = "user_id,item_id,timestamp,state_label,comma_separated_list_of_features\n"
    dataset = load(header + "0,0,0.0,0,0.5,-1,2\n1,0,36.0,1,1,2,3\n")
    assert dataset.manifest.nodes == 3
    assert column(dataset, "events", "features") == [[0.5, -1, 2], [1, 2, 3]]
