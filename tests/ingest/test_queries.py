import pandas as pd
import pytest

from dytag_dist.errors import DataError
from dytag_dist.ingest.queries import read_queries

DAY = 86_400 * 10**6


@pytest.fixture
def dataset(load):
    nodes = load.file("id,text\n007,known\n9,idle\n", "nodes.csv")
    content = "user,item,at\n7,007,13/01/1970\n8,7,14/01/1970\n"
    return load(content, src="user", dst="item", time="at", bipartite=True, nodes=nodes)


def test_a_file_in_the_users_own_terms(load, dataset):
    file = load.file(
        "Queries\nUser;Item;At;src_text\n8;7;02/01/1970;x\n\nnew;9;1970-01-01;Ann\n007;007;1/2/1970;\n"
    )
    queries = read_queries(file, dataset)
    assert queries.src.number.tolist() == [2, -1, -1]
    assert queries.dst.number.tolist() == [3, -1, 1]
    assert queries.time.tolist() == [DAY, 0, 31 * DAY]
    assert queries.src.text.to_pylist() == [None, "Ann", None]
    assert queries.dst.text.to_pylist() == [None, "idle", None]
    assert queries.dst.idle_row.tolist() == [-1, 0, -1]
    assert queries.given.to_pylist()[0] == {"src": "8", "dst": "7", "time": "02/01/1970"}


def test_a_data_frame_keeps_its_types_and_fine_times_round_up(dataset):
    frame = pd.DataFrame({"src": [8, 7], "time": pd.to_datetime([1001, 0], unit="ns")})
    queries = read_queries(frame, dataset, with_dst=False)
    assert (queries.src.number.tolist(), queries.dst, queries.time.tolist()) == ([2, 0], None, [2, 0])
    pd.testing.assert_frame_equal(queries.given.to_pandas(), frame)


def test_a_fraction_sees_the_same_whole_times_before_it(load):
    queries = read_queries(
        load.file("src,dst,time\na,b,5.5\na,b,5\n", "q.csv"), load("src,dst,time\na,b,5\n")
    )
    assert (queries.time.tolist(), queries.time.dtype) == ([6, 5], "int64")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("src,dst,time\n7,7,1700000000\n", "line 2.*is a number, where the dataset has dates"),
        ("src,dst,time\n7,,1970-01-01\n", "line 2, column 'dst': no value"),
        ("src,time\n7,1970-01-01\n", "--dst"),
    ],
)
def test_refused_queries(load, dataset, content, message):
    with pytest.raises(DataError, match=message):
        read_queries(load.file(content), dataset)


def test_extra_columns_are_named(load, dataset, caplog):
    assert len(read_queries(load.file("src,dst,time,src_text\n7,7,1970-01-01,x\n"), dataset)) == 1
    assert not caplog.text
    assert len(read_queries(load.file("src,dst,time,txt,score\n7,7,1970-01-01,x,1\n"), dataset)) == 1
    assert "no part in the answers: 'txt', 'score'" in caplog.text


def test_an_id_of_the_other_side_is_named_and_swapped_columns_are_refused(load, dataset, caplog):
    queries = read_queries(load.file("src,dst,time\n007,7,1970-01-01\n"), dataset)
    assert queries.src.number.tolist() == [-1]
    assert (
        "ids in src that the dataset has only as destinations count as new nodes (1 in all): '007'"
        in caplog.text
    )
    with pytest.raises(DataError, match=r"line 3, column 'src': '007'.*swapped"):
        read_queries(load.file("src,dst,time\n7,8,1970-01-01\n007,8,1970-01-01\n"), dataset)


def test_queries_are_written_as_the_events_were_or_as_answers_are(load):
    content = 'src:dst:time\n"é":b:1.250\n'.encode("cp1252")
    dataset = load(content, encoding="cp1252", delimiter=":", quotes=False, decimal=",")
    for file in (content, '"src","dst","time"\n"""é""","b",1250\n'):
        queries = read_queries(load.file(file), dataset)
        assert (queries.src.number.tolist(), queries.time.tolist()) == ([0], [1250])
