import csv
import html
import io
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from dytag_dist.experiments.comparing.results import Row
from dytag_dist.experiments.reporting.comparison_tables import result_tables, table_files
from dytag_dist.experiments.reporting.tables import Strong, Table, as_latex, as_markdown
from tests.support.comparisons import made_up

PIECES = [*"\\`*_{}[]()<>#+-!|&~$%^:=@\"' aé1", "&amp;", "<b>", "www.a.b", "http://a.b"]
NAMES = st.lists(st.sampled_from(PIECES), min_size=1, max_size=12).map(
    lambda parts: " ".join("".join(parts).split())
)


@given(NAMES)
@example("a|b\\|c")
@example("_a_ gat_t __b__ ![x](y) ~~z~~ `c`")
def test_a_markdown_reader_sees_each_name_as_typed(name):
    reader = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    page = reader.render(as_markdown(Table("t", ["a", "b"], [[name, "1"]])))
    first, second = re.findall("<td[^>]*>(.*?)</td>", page)
    assert "<" not in first and (html.unescape(first), second) == (name, "1")


def test_latex_gets_no_command_from_a_name():
    text = as_latex(Table("t", ["a", "b"], [[r"[1] \input{x} 5% a_b & $c^2$ #~ <--", Strong("1 ± 2")]]))
    assert (
        r"{[}1{]} \textbackslash{}input\{x\} 5\% a\_b \& \$c\textasciicircum{}2\$ \#\textasciitilde{} "
        r"\textless{}-{}- & \textbf{1 $\pm$ 2} \\"
    ) in text.splitlines()


@pytest.mark.parametrize("name", ["=1+1", "+x", "-x", "@SUM(A1)"])
def test_a_spreadsheet_gets_no_formula_and_numbers_stay_numbers(name):
    files = table_files(made_up({"a": {name: [0.75]}, name: {name: [0.5]}}))
    for file in ("results.csv", "runs.csv", "tests.csv"):
        cells = [cell for row in csv.reader(io.StringIO(files[file])) for cell in row]
        assert f"'{name}" in cells and name not in cells
    assert next(csv.DictReader(io.StringIO(files["tests.csv"])))["difference"] == "-0.25"


def test_gaps_show_and_a_leak_is_marked_and_never_the_best():
    rows = {
        "a": [0.5, 0.7],
        "b": [0.8, None],
        "leak": [1.0, 1.0],
        "failed": [None] * 2,
        "waiting": [None] * 2,
    }
    results = made_up({name: {"x": values} for name, values in rows.items()})
    for cell in results.runs[Row("leak"), "x"]:
        cell.conditions["protocol"], cell.waived = "published", ["causal", "batch-independent"]
    results.runs[Row("failed"), "x"][0].error = "out of memory"
    (table,) = result_tables(results)
    assert table.rows == [
        ["a", "60.00 ± 14.14"],
        ["b", "80.00 (1 of 2)"],
        ["leak † ‡", "100.00 ± 0.00"],
        ["failed", "failed"],
        ["waiting", "–"],
    ]
    assert [name for name, cell in table.rows if isinstance(cell, Strong)] == ["b"]
    assert "protocol=published" in table.notes[1]
