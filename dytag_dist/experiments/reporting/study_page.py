"""The report of a study, finished or not."""

from collections import Counter
from functools import partial
from itertools import accumulate
from typing import Any

import optuna
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from dytag_dist.config import to_yaml
from dytag_dist.config.tune import Dimension, Range, TuneConfig
from dytag_dist.experiments.reporting.charts import (
    COLORS,
    GREY,
    Chart,
    legend,
    panels,
    plain,
    positions,
    short,
    whole_ticks,
)
from dytag_dist.experiments.reporting.page import Page, PageSection
from dytag_dist.experiments.reporting.run_figures import metric_title, waiver_notes
from dytag_dist.experiments.reporting.run_page import figure_tables, setting_facts, training_sections
from dytag_dist.experiments.reporting.tables import Strong, Table
from dytag_dist.experiments.tuning.folder import StudyFolder, Trial, leader
from dytag_dist.experiments.tuning.space import Space, scratch_study
from dytag_dist.runs.run_folder import RunFolder

FEWEST_TRIALS_FOR_IMPORTANCE = 8
_TOP_SHARE = 0.25
_COLORS = {"complete": COLORS[0], "pruned": GREY, "unfinished": COLORS[4], "failed": COLORS[3]}


def study_page(study: StudyFolder) -> Page:
    config, trials, result = study.config(), study.trials(), study.result()
    metric, best = f"validation {metric_title(str(config.eval.metric))}", leader(trials)
    states = Counter(trial.state for trial in trials)
    facts = setting_facts(config) | {
        "Trials": ", ".join(f"{n} {state}" for state, n in states.items()) or "none"
    }
    if "model.name" in config.tune.dimensions:
        facts["Model"] = "searched"
    sections = []
    if best:
        note = f"Trial {best.number} {'won' if result else 'leads'}, with a {metric} of {best.value:.4f}: "
        tables = figure_tables(result["metrics"]) if result else []
        sections.append(PageSection("Results", tables, note=f"{note}{best.settings}."))
    if measured := [trial for trial in trials if trial.curve]:
        sections += _search_sections(config.tune, measured, best, metric)
    if result:
        charts = [chart for each in training_sections(RunFolder(study.best_run)) for chart in each.charts]
        sections.append(PageSection("The winner's full training", charts=charts))
    sections.append(PageSection("Trials", [_trial_table(trials, list(config.tune.dimensions), best)]))
    warnings = waiver_notes(result["metrics"]) if result else ["This study has not finished."]
    return Page("Study", study.location.name, facts, warnings, sections, to_yaml(config))


def importances(settings: TuneConfig, trials: list[Trial]) -> dict[str, float]:
    """Optuna's PED-ANOVA. It reads only the trials' order, so pruned ones can take part."""
    distributions = Space(settings).distributions
    study = scratch_study()
    study.add_trials(
        optuna.create_trial(params=trial.params, distributions=distributions, value=trial.value)
        for trial in trials
    )
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=_TOP_SHARE)
    return optuna.importance.get_param_importances(study, evaluator=evaluator)


def _search_sections(
    settings: TuneConfig, trials: list[Trial], best: Trial | None, metric: str
) -> list[PageSection]:
    caption = "Each trial's best validation, and its epochs. A pruned trial had fewer steps to improve in."
    history = Chart("history", caption, partial(_draw_history, trials, best, metric))
    caption, note = "Each trial's best validation against each searched setting.", ""
    charts = [Chart("settings", caption, partial(_draw_settings, settings.dimensions, trials, metric))]
    ended = [trial for trial in trials if trial.state in ("complete", "pruned")]
    if len({trial.value for trial in ended}) < FEWEST_TRIALS_FOR_IMPORTANCE:
        note = f"Importance needs {FEWEST_TRIALS_FOR_IMPORTANCE} trials with distinct figures."
    else:
        caption = (
            f"How much each setting's values in the best quarter of {len(ended)} trials differ from "
            "its values in all of them (PED-ANOVA). With few trials this is a rough guide."
        )
        charts.insert(
            0, Chart("importance", caption, partial(_draw_importances, importances(settings, ended)))
        )
    return [
        PageSection("History", charts=[history]),
        PageSection("Searched settings", charts=charts, note=note),
    ]


def _draw_history(trials: list[Trial], best: Trial | None, metric: str, figure: Figure) -> None:
    history, curves = panels(figure, ["By trial", "Within each trial"])
    numbers = [trial.number for trial in trials]
    entries = _scatter(history, trials, numbers)
    so_far = list(accumulate((max(trial.curve) for trial in trials), max))
    (entries["best so far"],) = history.step(numbers, so_far, where="post", color="black", lw=1)
    for trial in sorted(trials, key=lambda trial: (trial is best, trial.state != "pruned")):
        color = COLORS[1] if trial is best else _COLORS[trial.state]
        (line,) = curves.plot(range(1, len(trial.curve) + 1), trial.curve, color=color, marker=".", lw=1.2)
        if trial is best:
            entries[f"trial {trial.number}"] = line
    for axes, name in ((history, "trial"), (curves, "validation")):
        axes.set(xlabel=name, ylabel=metric)
        whole_ticks(axes.xaxis)
    legend(figure, entries)


def _draw_settings(
    dimensions: dict[str, Dimension], trials: list[Trial], metric: str, figure: Figure
) -> None:
    grid = panels(figure, list(dimensions), 2.6, sharey=True)
    for axes, (key, dimension) in zip(grid, dimensions.items(), strict=True):
        values = [trial.params[key] for trial in trials]
        if not isinstance(dimension, Range):
            values = list(map(positions(axes, dimension).__getitem__, values))
        elif dimension.log:
            axes.set_xscale("log")
            ticks = [dimension.low * (dimension.high / dimension.low) ** (n / 3) for n in range(4)]
            axes.set_xticks(ticks, [f"{float(f'{tick:.2g}'):g}" for tick in ticks])
            axes.xaxis.set_minor_formatter(NullFormatter())
        entries = _scatter(axes, trials, values)
    grid[0].set_ylabel(metric)
    legend(figure, entries)


def _draw_importances(shares: dict[str, float], figure: Figure) -> None:
    (axes,) = panels(figure, ["Importance"], 1.0 + 0.3 * len(shares))
    axes.bar_label(
        axes.barh(range(len(shares)), list(shares.values()), color=COLORS[0]), fmt="%.2f", padding=3
    )
    axes.set_yticks(range(len(shares)), map(short, shares))
    axes.invert_yaxis()
    axes.set_xlabel("share")


def _scatter(axes: Axes, trials: list[Trial], places: list[Any]) -> dict[str, Artist]:
    entries: dict[str, Artist] = {}
    for state, color in _COLORS.items():
        points = [(x, trial.value) for x, trial in zip(places, trials, strict=True) if trial.state == state]
        if points:
            x, y = zip(*points, strict=True)
            entries[state] = axes.scatter(x, y, color=color, s=22, zorder=2 + (state != "pruned"))
    return entries


def _trial_table(trials: list[Trial], keys: list[str], best: Trial | None) -> Table:
    rows = []
    for trial in sorted(trials, key=lambda trial: (trial is not best, -(trial.value or 0))):
        figure = f"{trial.value:.4f}" if trial.curve else "–"
        cells = [str(trial.number), ": ".join(filter(None, [trial.state, trial.note])), figure]
        cells += [
            *(plain(trial.params.get(key)) for key in keys),
            f"{trial.steps:,}",
            f"{trial.seconds:,.0f}",
        ]
        rows.append([Strong(cell) if trial is best else cell for cell in cells])
    return Table("Trials", ["Trial", "State", "Best", *keys, "Steps", "Seconds"], rows, text_columns=2)
