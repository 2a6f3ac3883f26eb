"""The report of a comparison, finished or not."""

from collections import defaultdict
from functools import partial
from statistics import fmean, stdev

from matplotlib.artist import Artist
from matplotlib.figure import Figure

from dytag_dist.experiments.comparing.results import Cell, ComparisonFolder, Results, Row
from dytag_dist.experiments.comparing.significance import verdicts
from dytag_dist.experiments.reporting import comparison_tables as tables
from dytag_dist.experiments.reporting.charts import (
    COLORS,
    GREY,
    Chart,
    file_name,
    legend,
    look,
    panels,
    positions,
    short,
    whole_ticks,
)
from dytag_dist.experiments.reporting.comparison_tables import marked, values
from dytag_dist.experiments.reporting.page import Page, PageSection
from dytag_dist.experiments.reporting.run_figures import metric_title

_MOST_CURVES = 28  # that colours and dashes can tell apart


def comparison_page(folder: ComparisonFolder) -> Page:
    results = folder.read()
    finished = sum(cell.figures is not None for cell in results.cells)
    facts = {
        "Task": results.task.replace("_", " "),
        "Rows": str(len(results.rows)),
        "Datasets": str(len(results.datasets)),
        "Seeds": str(len(results.seeds)),
        "Reference": results.reference,
    }
    missing = f"{finished} of {len(results.cells)} runs have finished."
    metrics = [metric for metric in results.metrics if values(results.cells, metric)]
    cost, learning = [], []
    if metrics and len(results.rows) <= _MOST_CURVES:
        caption = "Mean figure against the mean time of an epoch."
        cost = [Chart("cost", caption, partial(_draw_cost, results, metrics[0]))]
    if any(cell.curve for cell in results.cells) and len(results.rows) <= _MOST_CURVES:
        caption = "Validation while training: the mean over the seeds, for as long as all of them trained."
        learning = [Chart("learning-curves", caption, partial(_draw_learning, results))]
    sections = [
        PageSection("Failed runs", tables.failure_tables(results)),
        PageSection("Results", tables.result_tables(results), _figure_charts(results, metrics)),
        PageSection("Significance", list(tables.significance_tables(results, verdicts(results)))),
        PageSection("Cost", [tables.cost_table(results)], cost),
        PageSection("Learning", charts=learning),
    ]
    warnings = [missing] if finished < len(results.cells) else []
    config = folder.config_file.read_bytes().decode() if folder.config_file.exists() else ""
    return Page("Comparison", folder.location.name, facts, warnings, sections, config)


def _figure_charts(results: Results, metrics: list[str]) -> list[Chart]:
    keys = list(dict.fromkeys(row.key for row in results.rows if row.key))
    if not keys:
        caption = "Each seed (dots) and the mean (bar). Red is the reference; grey is not comparable."
        return [Chart(file_name(each), caption, partial(_draw_seeds, results, each)) for each in metrics]
    return [
        Chart(
            file_name("sweep", key, metric),
            f"Mean and standard deviation over the seeds, as {key} varies.",
            partial(_draw_sweep, results, key, metric),
        )
        for key in keys
        for metric in metrics
    ]


def _axis_title(results: Results, metric: str) -> str:
    return f"{results.period} {metric_title(metric)}"


def _draw_seeds(results: Results, metric: str, figure: Figure) -> None:
    rows = results.rows
    grid = panels(figure, results.datasets, 0.9 + 0.22 * len(rows), sharey=True)
    for axes, dataset in zip(grid, results.datasets, strict=True):
        for place, row in enumerate(rows):
            if found := values(results.runs[row, dataset], metric):
                color = COLORS[row.variant == results.reference] if results.is_comparable(row) else GREY
                axes.plot(found, [place] * len(found), "o", color=color, alpha=0.5, markeredgewidth=0, ms=5)
                axes.plot(fmean(found), place, "|", color=color, markersize=11, markeredgewidth=2)
        axes.set_xlabel(_axis_title(results, metric))
    grid[0].set_yticks(range(len(rows)), [short(marked(results, row)) for row in rows])
    grid[0].set_ylim(len(rows) - 0.5, -0.5)


def _draw_sweep(results: Results, key: str, metric: str, figure: Figure) -> None:
    curves: dict[str, list[Row]] = defaultdict(list)
    for row in results.rows:
        if row.key == key:
            curves[row.variant + tables.marks(results, row)].append(row)
    entries: dict[str, Artist] = {}
    for axes, dataset in zip(panels(figure, results.datasets, 2.8), results.datasets, strict=True):
        places = positions(axes, (row.value for rows in curves.values() for row in rows))
        for number, (name, rows) in enumerate(curves.items()):
            found = {places[row.value]: values(results.runs[row, dataset], metric) for row in rows}
            points = [(x, fmean(y), stdev(y) if y[1:] else 0) for x, y in sorted(found.items()) if y]
            if points:
                x, y, spread = zip(*points, strict=True)
                entries[name] = axes.errorbar(x, y, spread, capsize=2, elinewidth=0.8, **look(number))[0]
        axes.set(xlabel=key, ylabel=_axis_title(results, metric))
    legend(figure, entries)


def _draw_cost(results: Results, metric: str, figure: Figure) -> None:
    entries: dict[str, Artist] = {}
    for axes, dataset in zip(panels(figure, results.datasets), results.datasets, strict=True):
        for number, row in enumerate(results.rows):
            cells = results.runs[row, dataset]
            seconds, found = values(cells, "seconds_per_epoch"), values(cells, metric)
            if seconds and found:
                style = look(number, linestyle="", markersize=6)
                (entries[marked(results, row)],) = axes.plot(fmean(seconds), fmean(found), **style)
        axes.set(xlabel="seconds an epoch", ylabel=_axis_title(results, metric), xlim=(0, None))
    legend(figure, entries)


def _draw_learning(results: Results, figure: Figure) -> None:
    entries: dict[str, Artist] = {}
    selected_by = next(cell.selected_by for cell in results.cells if cell.curve)
    for axes, dataset in zip(panels(figure, results.datasets), results.datasets, strict=True):
        for number, row in enumerate(results.rows):
            cells = [cell for cell in results.runs[row, dataset] if cell.selected_by == selected_by]
            if points := _mean_curve(cells):
                x, y = zip(*points, strict=True)
                (entries[marked(results, row)],) = axes.plot(x, y, lw=1.2, **look(number))
        axes.set(xlabel="epoch", ylabel=f"validation {metric_title(str(selected_by))}")
        whole_ticks(axes.xaxis)
    legend(figure, entries)


def _mean_curve(cells: list[Cell]) -> list[tuple[float, float]]:
    together = zip(*(cell.curve for cell in cells if cell.curve), strict=False)
    return [(fmean(epoch for epoch, _ in points), fmean(value for _, value in points)) for points in together]
