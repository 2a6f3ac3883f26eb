"""Placeholders such as 9999-12-31 or 0, which stand for "no time" and lie far from the real ones."""

import re

import numpy as np

from dytag_dist.data.importing.staging import Staged
from dytag_dist.data.importing.times import EPOCH_RANGES
from dytag_dist.data.manifest import Manifest, TimeFormat

_YEAR = 365.25 * 86_400
_ENOUGH_TIMES = 20  # to tell what is usual


def refuse_stray_times(events: Staged, scale: TimeFormat, base: Manifest | None, is_counter: bool) -> None:
    """A stray time is among the few at either end, and a wide gap parts it from the rest."""
    end = f"UNION SELECT {base.last_time!r}::DOUBLE" if base else ""
    distinct = events.space.table(f"SELECT DISTINCT time::DOUBLE AS time FROM times {end} ORDER BY time")
    times = distinct["time"].to_numpy()
    outer = max(3, len(times) // 100)
    middle = (len(times) - 1) // 2
    low, high = min(outer, middle), max(len(times) - 1 - outer, middle)
    second = None if is_counter else _steps_in_a_second(scale, times[middle])
    wide = np.flatnonzero(np.diff(times) > _widest_usual_gap(times, low, high, second, base))
    first, last = max(wide[wide < low] + 1, default=0), min(wide[wide >= high], default=-1)
    events.refuse(
        "time",
        f"time::DOUBLE NOT BETWEEN '{times[first]}'::DOUBLE AND '{times[last]}'::DOUBLE",
        "{} is far from the other times, like a placeholder; mend or remove such rows or, "
        "if the time is real, pass --keep-stray-times",
        rows="times",
    )


def _steps_in_a_second(scale: TimeFormat, time: float) -> int | None:
    if scale.unit:
        return 10**6 if scale.unit == "us" else 10**9
    return next((steps for steps, (start, end) in EPOCH_RANGES.items() if start <= time <= end), None)


def _widest_usual_gap(
    times: np.ndarray, low: int, high: int, second: int | None, base: Manifest | None
) -> float:
    has_enough = len(times) + (base.timestamps if base else 0) >= _ENOUGH_TIMES
    if second:
        years = 10 if has_enough else 50
        return max(years * _YEAR * second, 20 * np.diff(times[low : high + 1]).max(initial=0))
    # A counter has no unit, so only the span of its other times says what is far.
    start = base.first_time if base else times[low]
    if re.fullmatch(r"9{4,}", f"{times[-1]:.0f}") and len(times) > 1 and times[-2] > start:
        return 10 * (times[-2] - start)
    return 1000 * (times[high] - start) if has_enough and times[high] > start else np.inf
