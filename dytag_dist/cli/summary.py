"""A run's figures as a few lines of text."""

from typing import Any

from dytag_dist.experiments.reporting.run_figures import figure_rows, waiver_notes
from dytag_dist.experiments.reporting.tables import aligned


def summary(metrics: dict[str, Any]) -> str:
    lines = [f"{metrics['model']}, {metrics['protocol']} protocol, weights of step {metrics['best_step']:,}"]
    if metrics.get("steps"):
        lines.append(
            f"{metrics['steps']:,} steps at {metrics['train_events_per_second']:,.0f} events/s "
            f"on {metrics['workers']} × {metrics['device']}"
            + (f", in {metrics['precision']}" if metrics.get("precision") else "")
        )
    if metrics.get("negatives", "random") != "random":
        lines.append(f"ap, auc and accuracy are against {metrics['negatives']} negatives")
    if "candidates" in metrics:
        lines.append(f"ranks are against {metrics['candidates']:,} false destinations")
    lines += waiver_notes(metrics)
    names, rows = figure_rows(metrics)
    if rows:
        table = [["", *names], *([f"{period} {part}", *cells] for period, part, *cells in rows)]
        lines += ["", *aligned(table, 1)]
    return "\n".join([*lines, "", f"run: {metrics['run']}"])
