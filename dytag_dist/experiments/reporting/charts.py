"""What all charts share: their look, their grid of panels and their files."""

import io
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

# Okabe and Ito's, which colour-blind readers can tell apart.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333")
GREY = "#a8b0b8"
_DASHES, _MARKERS = ("-", "--", ":", "-."), "os^D"
_WIDTH, _MOST_ACROSS, _LONGEST_LABEL = 10.6, 3, 60
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a name may hold $
    "text.usetex": False,
    "svg.fonttype": "none",  # the browser then has a glyph for every script
    "svg.hashsalt": "dytag",
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.use_mathtext": False,
    "grid.color": "#e8ebee",
    "legend.frameon": False,
    "lines.markersize": 4,
}


@dataclass(frozen=True)
class Chart:
    name: str  # of its files
    caption: str
    draw: Callable[[Figure], None]

    def render(self, formats: Iterable[str]) -> dict[str, bytes]:
        contents = {}
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            self.draw(figure := Figure(layout="constrained"))
            for kind in formats:
                figure.savefig(content := io.BytesIO(), format=kind, dpi=200)
                contents[kind] = content.getvalue()
        return contents


def panels(figure: Figure, titles: Sequence[str], height: float = 3.0, **shared: Any) -> list[Axes]:
    across = 2 if len(titles) == 4 else min(len(titles), _MOST_ACROSS)
    down = -(-len(titles) // across)
    figure.set_size_inches(_WIDTH if across > 1 else 0.7 * _WIDTH, height * down)
    grid = list(figure.subplots(down, across, squeeze=False, **shared).flat)
    for axes, title in zip(grid, titles, strict=False):
        axes.set_title(short(title))
    for unused in grid[len(titles) :]:
        unused.remove()
    return grid[: len(titles)]


def look(number: int, **changes: Any) -> dict[str, Any]:
    """Of a series: colours first, then dashes and markers."""
    lap = number // len(COLORS) % len(_DASHES)
    return {
        "color": COLORS[number % len(COLORS)],
        "linestyle": _DASHES[lap],
        "marker": _MARKERS[lap],
        **changes,
    }


def legend(figure: Figure, entries: dict[str, Artist]) -> None:
    """Below the panels, which keep their height."""
    labels, (width, height) = list(map(short, entries)), figure.get_size_inches()
    if not labels:
        return
    across = max(1, min(len(labels), int(width / (0.7 + 0.075 * max(map(len, labels))))))
    figure.set_size_inches(width, height + 0.2 * -(-len(labels) // across))
    figure.legend(list(entries.values()), labels, loc="outside lower center", ncols=across)


def whole_ticks(axis: Axis) -> None:
    """Where the axis spans at least two whole numbers."""
    axis.set_major_locator(MaxNLocator("auto", integer=True))


def positions(axes: Axes, values: Iterable[Any]) -> dict[Any, float]:
    """Puts a setting's values along the x axis: evenly spaced, unless they are numbers of a similar size."""
    distinct = list(dict.fromkeys(values))
    places = {value: float(place) for place, value in enumerate(distinct)}
    if all(isinstance(value, int | float) and not isinstance(value, bool) for value in distinct):
        distinct.sort()
        gaps = [b - a for a, b in pairwise(distinct)]
        to_scale = not gaps or min(gaps) > sum(gaps) / 15
        places = {value: value if to_scale else place for place, value in enumerate(distinct)}
    labels = [short(plain(value)) for value in places]
    crowded: dict[str, Any] = {"rotation": 30, "ha": "right"} if sum(map(len, labels)) > 36 else {}
    axes.set_xticks(list(places.values()), labels, **crowded)
    return places


def plain(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def short(label: str) -> str:
    """Its middle goes, since names tend to differ at their ends."""
    label = "".join(filter(str.isprintable, label))
    half = _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[:half]}…{label[1 - half :]}"


def file_name(*parts: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", "-".join(parts).lower())
