"""Densities of a model's tokens, and maps of its attention."""

from functools import partial

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter1d

from dytag_dist.experiments.reporting.charts import (
    COLORS,
    GREY,
    Chart,
    file_name,
    legend,
    look,
    panels,
    whole_ticks,
)
from dytag_dist.experiments.reporting.inspection import Inspection

_BINS, _BANDWIDTH_IN_BINS = 300, 4
_MAP_ROWS = 30


def model_charts(found: Inspection) -> list[Chart]:
    events = f"the ends of the first {len(found.inductive) // 2:,} validation events"
    charts = []
    if found.tokens:
        caption = f"Kernel density of the coordinates of each kind of token, at {events}."
        charts.append(Chart("token-densities", caption, partial(_draw_densities, found)))
    for name, weights in found.attention.items():
        caption = (
            f"{name.capitalize()} attention over a node's earlier events, the newest first, at {events}. "
            f"The maps show up to {_MAP_ROWS} of those with the longest histories; grey slots are empty."
        )
        draw = partial(_draw_attention, name, weights, found.inductive)
        charts.append(Chart(file_name("attention", name), caption, draw))
    return charts


def density(values: np.ndarray, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    """A Gaussian kernel estimate on a grid, in time linear in the values."""
    counts, edges = np.histogram(values, _BINS, (low, high))
    heights = counts / values.size / (edges[1] - edges[0])
    return (edges[1:] + edges[:-1]) / 2, gaussian_filter1d(heights, _BANDWIDTH_IN_BINS)


def _draw_densities(found: Inspection, figure: Figure) -> None:
    stages = {"Before training": found.tokens_before, "After training": found.tokens}
    lines: dict[str, Artist] = {}
    for axes, tokens in zip(panels(figure, list(stages)), stages.values(), strict=True):
        tails = [np.quantile(values, [0.001, 0.999]) for values in tokens.values()]
        for number, (name, values) in enumerate(tokens.items()):
            x, y = density(values, float(np.min(tails)), float(np.max(tails)))
            (lines[name],) = axes.plot(x, y, **look(number, marker=""))
            axes.fill_between(x, y, color=look(number)["color"], alpha=0.12, linewidth=0)
        axes.set(xlabel="value", ylabel="density", ylim=(0, None))
    legend(figure, lines)


def _draw_attention(name: str, weights: np.ndarray, inductive: np.ndarray, figure: Figure) -> None:
    slices = {"transductive": weights, "inductive": weights[inductive]}
    shown = {part: _longest_histories(each) for part, each in slices.items()}
    *maps, means = panels(
        figure, [*(f"{name}, {part}" for part in slices), "Mean over the longest histories"], 3.4
    )
    top = max((np.quantile(each[each > 0], 0.99) for each in shown.values() if each.size), default=1)
    for axes, rows, color, part in zip(maps, shown.values(), COLORS, slices, strict=False):
        _draw_map(axes, rows[np.linspace(0, len(rows) - 1, min(len(rows), _MAP_ROWS)).astype(int)], top)
        if len(rows):
            slots = np.arange(1, rows.shape[1] + 1)
            means.plot(slots, rows.mean(0), marker="o", color=color, label=f"{part} ({len(rows):,})")
    if images := [image for axes in maps for image in axes.images]:
        figure.colorbar(images[0], ax=maps[-1], extend="max")
        means.legend()
    means.set(ylabel="weight", ylim=(0, 1.35 * means.get_ylim()[1]))
    for axes in (*maps, means):
        axes.set_xlabel("earlier event")
        whole_ticks(axes.xaxis)


def _longest_histories(weights: np.ndarray) -> np.ndarray:
    """A short history gives its few events large weights, which would pass for attention to the newest."""
    lengths = ((weights > 0) * np.arange(1, weights.shape[1] + 1)).max(1)
    return weights[(lengths == lengths.max(initial=0)) & (lengths > 0)]


def _draw_map(axes: Axes, rows: np.ndarray, top: float) -> None:
    axes.set(yticks=[], ylabel="node", facecolor=GREY if len(rows) else "white")
    axes.grid(visible=False)
    if len(rows):
        extent = (0.5, rows.shape[1] + 0.5, len(rows), 0)
        axes.imshow(
            np.ma.masked_equal(rows, 0), aspect="auto", interpolation="none", extent=extent, vmin=0, vmax=top
        )
    else:
        axes.text(0.5, 0.5, "no such node has a history", ha="center", transform=axes.transAxes)
