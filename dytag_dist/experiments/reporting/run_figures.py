"""A run's figures as text, for the terminal and for its page alike."""

from typing import Any


def figure_rows(metrics: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The measures' names, and for each slice that has events: its period, its name and its figures."""
    parts = {
        (period, part): figures
        for period in ("validation", "test")
        for part, figures in metrics.get(period, {}).items()
        if figures["events"]
    }
    names = list(dict.fromkeys(name for figures in parts.values() for name in figures))
    return names, [[*where, *(_number(each.get(name)) for name in names)] for where, each in parts.items()]


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4f}"


def waiver_notes(metrics: dict[str, Any]) -> list[str]:
    causes = metrics.get("waived_by", {})
    return [
        f"These results are not {name}"
        + (f", owing to {' and '.join(causes[name])}." if name in causes else ".")
        for name in metrics["waived_guarantees"]
    ]
