"""A run's figures as a few lines of text."""

from typing import Any


def summary(metrics: dict[str, Any]) -> str:
    lines = [f"{metrics['model']}, {metrics['protocol']} protocol, weights of step {metrics['best_step']:,}"]
    if metrics.get("steps"):
        lines.append(
            f"{metrics['steps']:,} steps at {metrics['train_events_per_second']:,.0f} events/s "
            f"on {metrics['workers']} × {metrics['device']}"
        )
    if metrics.get("negatives", "random") != "random":
        lines.append(f"ap, auc and accuracy are against {metrics['negatives']} negatives")
    if "candidates" in metrics:
        lines.append(f"ranks are against {metrics['candidates']:,} false destinations")
    if metrics["waived_guarantees"]:
        lines.append(f"these results are not {', nor '.join(metrics['waived_guarantees'])}")
    rows = {
        f"{period} {part}": figures
        for period in ("validation", "test")
        for part, figures in metrics.get(period, {}).items()
        if figures["events"]
    }
    if rows:
        names = list(dict.fromkeys(name for figures in rows.values() for name in figures))
        table = [["", *names], *([row, *(_cell(rows[row].get(name)) for name in names)] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines.append("")
        for first, *cells in table:
            lines.append("  ".join([first.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))
    return "\n".join([*lines, "", f"run: {metrics['run']}"])


def _cell(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4f}"
