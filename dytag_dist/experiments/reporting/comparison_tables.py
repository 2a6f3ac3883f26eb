"""The tables of a comparison."""

from collections.abc import Iterator
from dataclasses import asdict
from statistics import fmean, stdev
from typing import Any

from dytag_dist.experiments.comparing.results import TABLES, Cell, Results, Row
from dytag_dist.experiments.comparing.significance import LEVEL, Verdict, verdicts
from dytag_dist.experiments.reporting.run_figures import metric_title, rule_title
from dytag_dist.experiments.reporting.tables import Strong, Table, as_latex, as_markdown
from dytag_dist.spreadsheets import as_csv

MAX_COLUMNS = 6  # beyond which each metric gets a table of its own
_COSTS = ("seconds_per_epoch", "memory_bytes")
_PAIRS = {
    "runs": "A pair is one seed on one dataset, so a finding holds for these datasets only.",
    "datasets": "A pair is one dataset's mean, so a finding extends to datasets like these.",
}


def values(cells: list[Cell], measure: str) -> list[float]:
    """Of a metric or a cost, from the runs that have it."""
    found = (getattr(cell, measure) if measure in _COSTS else cell.figure(measure) for cell in cells)
    return [value for value in found if value is not None]


def marks(results: Results, row: Row) -> str:
    return " †" * bool(results.other_conditions(row)) + " ‡" * results.leaks(row)


def marked(results: Results, row: Row) -> str:
    return row.label + marks(results, row)


def result_tables(results: Results) -> list[Table]:
    if len(results.datasets) * len(results.metrics) <= MAX_COLUMNS:
        return [_result_table(results, results.metrics)]
    return [_result_table(results, [metric]) for metric in results.metrics]


def failure_tables(results: Results) -> list[Table]:
    rows = [[cell.label, str(cell.error)] for cell in results.failed]
    return [Table("Failed runs", ["Run", "Cause"], rows, text_columns=2)] if rows else []


def all_tables(results: Results, tests: list[Verdict]) -> list[Table]:
    return [
        *result_tables(results),
        cost_table(results),
        *significance_tables(results, tests),
        *failure_tables(results),
    ]


def table_files(results: Results) -> dict[str, str]:
    tests = verdicts(results)
    tables = all_tables(results, tests)
    contents = (
        "\n".join(map(as_markdown, tables)),
        "\n".join([r"% Needs \usepackage{booktabs}.", *map(as_latex, tables)]),
        _csv(list(_summary_records(results))),
        _csv(list(_run_records(results))),
        as_csv(_test_rows(results, tests)),
        as_csv(_rule_rows(results)),
    )
    return dict(zip(TABLES, contents, strict=True))


def _result_table(results: Results, metrics: list[str]) -> Table:
    columns = [(dataset, metric) for dataset in results.datasets for metric in metrics]
    cells = [_column(results, dataset, metric) for dataset, metric in columns]
    rows = [[marked(results, row), *line] for row, *line in zip(results.rows, *cells, strict=True)]
    for rule in results.rules:
        found = (results.rule_figure(rule, *column) for column in columns)
        rows.append(
            [
                f"Rule: {_rule_title(results, rule)}",
                *("–" if each is None else f"{100 * each:.2f}" for each in found),
            ]
        )
    notes = [*_notes(results), *_rule_notes(results, columns)]
    title = f"{results.task.replace('_', ' ').capitalize()}, {results.period} period"
    if len(metrics) == 1:
        return Table(f"{title}: {metric_title(metrics[0])}", ["", *results.datasets], rows, notes=notes)
    header = ["", *(metric_title(metric) for _, metric in columns)]
    return Table(title, header, rows, ["", *(dataset for dataset, _ in columns)], notes)


def _rule_title(results: Results, rule: str) -> str:
    usual = results.runs[results.reference_of(results.rows[0]), results.datasets[0]][0]
    return rule_title(rule, usual.conditions.get("task.rank"))


def _rule_notes(results: Results, columns: list[tuple[str, str]]) -> Iterator[str]:
    rows = [row for row in results.rows if results.is_comparable(row)]
    for dataset, metric in columns:
        rules = {rule: results.rule_figure(rule, dataset, metric) for rule in results.rules}
        if not (known := [(figure, rule) for rule, figure in rules.items() if figure is not None]):
            continue
        best, rule = max(known)
        found = {row.label: values(results.runs[row, dataset], metric) for row in rows}
        if behind := [label for label, each in found.items() if each and fmean(each) <= best]:
            who = "every row" if len(behind) == len(rows) > 1 else "; ".join(behind)
            title = _rule_title(results, rule)
            yield f'No better than "{title}" on {dataset}, by {metric_title(metric)}: {who}.'


def _column(results: Results, dataset: str, metric: str) -> list[str]:
    """The best mean is bold, among comparable rows and within each sweep."""
    found = {row: values(results.runs[row, dataset], metric) for row in results.rows}
    means = {row: fmean(each) for row, each in found.items() if each and results.is_comparable(row)}
    best = {row.key: mean for row, mean in sorted(means.items(), key=lambda item: item[1])}
    texts = {row: _spread(results.runs[row, dataset], found[row]) for row in results.rows}
    return [
        Strong(text) if len(means) > 1 and row in means and means[row] == best[row.key] else text
        for row, text in texts.items()
    ]


def _spread(cells: list[Cell], found: list[float]) -> str:
    if not found:
        return "failed" if any(cell.error for cell in cells) else "–"
    text = f"{100 * fmean(found):.2f}" + (f" ± {100 * stdev(found):.2f}" if len(found) > 1 else "")
    return text if len(found) == len(cells) else f"{text} ({len(found)} of {len(cells)})"


def _notes(results: Results) -> list[str]:
    usual = [results.runs[results.reference_of(results.rows[0]), each][0] for each in results.datasets]
    protocols = " or ".join(dict.fromkeys(cell.conditions["protocol"] for cell in usual))
    negatives = sorted({cell.conditions["eval.negatives"] for cell in usual} - {"random"})
    seeds = len(results.seeds)
    notes = [
        (f"Mean ± sample standard deviation over {seeds} seeds" if seeds > 1 else "One seed")
        + f", × 100, under the {protocols} protocol"
        + (f", against {' or '.join(negatives)} negatives." if negatives else ".")
    ]
    other = (results.other_conditions(row).items() for row in results.rows)
    if settings := dict.fromkeys(f"{key}={value}" for items in other for key, value in items):
        notes.append(
            f"† Measured under other conditions ({', '.join(settings)}), so neither ranked nor tested."
        )
    if any(map(results.leaks, results.rows)):
        notes.append("‡ A score depends on the other pairs of its batch, which leaks the label.")
    if any("worker-invariant" in cell.waived for cell in results.cells):
        notes.append("Some results depend on the number of workers, through dropout, bf16 or train.groups.")
    return notes


def cost_table(results: Results) -> Table:
    rows = []
    for row in results.rows:
        line = [marked(results, row)]
        for dataset in results.datasets:
            seconds, memory = (values(results.runs[row, dataset], name) for name in _COSTS)
            line.append(f"{fmean(seconds):,.2f}" if seconds else "–")
            line.append(f"{max(memory) / 2**20:,.0f}" if memory else "–")
        rows.append(line)
    header = ["", *["s/epoch", "peak MiB"] * len(results.datasets)]
    notes = ["Mean wall time of an epoch's training steps. Runs that shared a machine slowed each other."]
    if any(cell.device == "cuda" for cell in results.cells):
        notes.append("On a GPU, memory is the most that one worker's tensors took.")
    if any(cell.device == "cpu" for cell in results.cells):
        notes.append("On a CPU, memory is the most that the run added to one worker's process.")
    return Table("Cost", header, rows, ["", *(each for each in results.datasets for _ in _COSTS)], notes)


def significance_tables(results: Results, tests: list[Verdict]) -> Iterator[Table]:
    header = ["", "Metric", "Conclusion", "Difference × 100", "Wins", "Ties", "Losses", "p", "Holm p"]
    for unit, pairs in _PAIRS.items():
        rows = [_verdict_row(test) for test in tests if test.unit == unit]
        notes = [f"{pairs} Two-sided, at {LEVEL}, after Holm's correction over each metric's rows."]
        if any("too few pairs" in row for row in rows):
            notes.append(
                "Too few pairs: even winning them all might not be significant. Add seeds or datasets."
            )
        if rows:
            title = f"Wilcoxon signed-rank tests against {results.reference}, over {unit}"
            yield Table(title, header, rows, notes=notes, text_columns=3)


def _verdict_row(test: Verdict) -> list[str]:
    about = [test.row.label, metric_title(test.metric), test.conclusion, f"{100 * test.difference:+.2f}"]
    return [*about, *map(str, (test.wins, test.ties, test.losses)), f"{test.p:.3g}", f"{test.adjusted_p:.3g}"]


def _csv(records: list[dict[str, Any]]) -> str:
    return as_csv([records[0].keys(), *(record.values() for record in records)])


def _summary_records(results: Results) -> Iterator[dict[str, Any]]:
    for (row, dataset), cells in results.runs.items():
        waived = " ".join(sorted({name for cell in cells for name in cell.waived}))
        about = asdict(row) | {
            "dataset": dataset,
            "protocol": cells[0].conditions["protocol"],
            "waived": waived,
        }
        for name in dict.fromkeys((*results.metrics, *_COSTS)):
            found = values(cells, name)
            mean, deviation = fmean(found) if found else None, stdev(found) if found[1:] else None
            yield about | {"measure": name, "mean": mean, "deviation": deviation, "runs": len(found)}


def _run_records(results: Results) -> Iterator[dict[str, Any]]:
    names = dict.fromkeys(name for cell in results.cells for name in cell.figures or {})
    for cell in results.cells:
        yield {
            **asdict(cell.row),
            "dataset": cell.dataset,
            "seed": cell.seed,
            "protocol": cell.conditions["protocol"],
            "waived": " ".join(cell.waived),
            **{name: cell.figure(name) for name in names},
            **{name: getattr(cell, name) for name in (*_COSTS, "folder", "error")},
        }


def _rule_rows(results: Results) -> Iterator[list[Any]]:
    yield ["rule", "dataset", "measure", "value"]
    for dataset in results.datasets:
        for rule, figures in results.baselines(dataset).items():
            yield from ([rule, dataset, *item] for item in figures.items())


def _test_rows(results: Results, tests: list[Verdict]) -> Iterator[list[Any]]:
    names = ("metric", "unit", "wins", "ties", "losses", "difference", "p", "adjusted_p", "conclusion")
    yield ["variant", "key", "value", "reference", *names]
    for test in tests:
        yield [*asdict(test.row).values(), results.reference, *(getattr(test, name) for name in names)]
