"""What the summary, a run's page and a comparison say of the simple rules."""

from dataclasses import replace
from pathlib import Path

import pytest

from dytag_dist.api.reporting import report
from dytag_dist.cli.summary import summary
from dytag_dist.experiments.comparing.results import Cell, Results, Row
from dytag_dist.experiments.reporting.comparison_tables import result_tables, table_files
from dytag_dist.experiments.reporting.run_figures import rule_verdict
from tests.support.runs import tiny_config, train


@pytest.mark.parametrize(
    ("gaps", "words"),
    [
        ((0.3, 0.021), 'beats every simple rule; the nearest is "co-visitation" (+0.0210 ± 0.0100).'),
        ((0.3, 0.019), 'does not beat every simple rule: it ties with "co-visitation" (+0.0190 ± 0.0100).'),
        ((-0.1, 0), 'it loses to "popular lately" (-0.1000 ± 0.0100), and ties with "co-visitation"'),
    ],
)
def test_a_win_takes_two_standard_errors(gaps, words):
    margins = {
        rule: {"test": {"mrr": {"difference": gap, "standard_error": 0.01}}}
        for rule, gap in zip(("popular", "covisitation"), gaps, strict=True)
    }
    wins, sentence = rule_verdict({"test": {}, "margins": margins})
    assert words in sentence and wins == words.startswith("beats")


def test_a_run_shows_the_rules_if_it_has_them(small_dataset, tmp_path):
    metrics = {"run": "here"} | train(tiny_config(small_dataset, tmp_path, changes={"train.max_steps": 1}))
    figure = metrics["baselines"]["popular"]["test"]["transductive"]["ap"]
    for text in (summary(metrics), Path(report(tmp_path, inspect=False)).read_text()):
        assert f"{figure:.4f}" in text and "By test AUC, the model does not beat" in text
        assert "10 or more earlier events" in text and metrics["periods"]["train"]["last"] in text
    earlier = {key: value for key, value in metrics.items() if key not in ("baselines", "margins", "periods")}
    assert "test transductive" in summary(earlier) and "popular" not in summary(earlier)


def test_a_comparison_names_the_rows_that_a_rule_matches():
    ap, mrr = "transductive.ap", "transductive.mrr"
    old = Cell(Row("old"), "data", 0, "a", {"protocol": "strict", "eval.negatives": "random"}, {ap: 0.7})
    ranked = old.conditions | {"eval.candidates": "all"}
    new = Cell(Row("new"), "data", 0, "b", ranked, {ap: 0.9}, baselines={"repeat": {ap: 0.8}})
    results = Results("link_prediction", "test", [ap], "old", [old, new])
    (table,) = result_tables(results)
    assert table.rows == [["old", "70.00"], ["new", "90.00"], ["Rule: repeat the last partners", "80.00"]]
    assert table.notes[-1] == 'No better than "repeat the last partners" on data, by transductive AP: old.'
    assert f"repeat,data,{ap},0.8" in table_files(results)["rules.csv"]
    assert [row[0] for row in result_tables(replace(results, metrics=[mrr]))[0].rows] == ["old", "new †"]
