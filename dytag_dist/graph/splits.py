"""Training, validation and test periods, and which nodes training has seen."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dytag_dist.config.evaluation import SplitConfig
from dytag_dist.data.arrays import GraphArrays
from dytag_dist.data.cache import MachineCache
from dytag_dist.errors import DataError
from dytag_dist.graph.hashing import keyed_integers
from dytag_dist.graph.index import TemporalIndex, node_keys
from dytag_dist.graph.stream import Stream

TRAINING, VALIDATION, LATER = range(3)
_LEAST_SHARE = 0.25  # of the events that its quantiles promise a period
_ENOUGH_EVENTS = 1000  # to measure on, whatever was promised


@dataclass(frozen=True)
class Splits:
    periods: dict[str, range]  # event numbers of "train", "validation" and "test"
    train_events: Tensor  # the training period's, less those of withheld nodes
    first_seen: Tensor  # [nodes] TRAINING, VALIDATION or LATER
    train_destinations: Tensor  # sorted, distinct
    destinations: Tensor
    train_index: TemporalIndex | None  # None when nothing is withheld: the whole index then serves

    @classmethod
    def of(cls, graph: GraphArrays, config: SplitConfig, cache: MachineCache) -> Self:
        periods = cut_periods(graph.time, config)
        key = {"kind": "splits", "graph": graph.fingerprint, **config.model_dump()}
        stored = cache.arrays(key, lambda folder: _build(folder, graph, config, periods))
        arrays = {name: torch.from_numpy(array) for name, array in stored.items()}
        keys = arrays.pop("train_keys", None)
        return cls(
            periods,
            **arrays,
            train_index=None if keys is None else TemporalIndex(keys, graph.events, repr(key)),
        )

    def for_training(self, stream: Stream) -> Stream:
        """Without the events of withheld nodes."""
        return replace(stream, index=self.train_index or stream.index)


def cut_periods(time: np.ndarray, config: SplitConfig) -> dict[str, range]:
    periods = _cut(time, config.train, config.validation)
    for name, period in periods.items():
        if not period:
            raise DataError(
                f"the {name} split is empty: cutting {len(time):,} events with {len(np.unique(time)):,} "
                f"distinct times at the {config.train} and {config.validation} quantiles leaves it none; "
                "set split.train and split.validation, or split.train_until and split.validation_until, "
                "or import finer times"
            )
    return periods


def require_fair_periods(time: np.ndarray, config: SplitConfig, show: Callable[[int | float], str]) -> None:
    """Refuses a split in which one busy timestamp has taken most of validation's events, or of the test's."""
    if (name := _starved_period(time, config.train, config.validation)) is None:
        return
    period = _cut(time, config.train, config.validation)[name]
    busy = time[period.start - 1]
    start, end = time.searchsorted(busy) / len(time), period.start / len(time)
    after, before = np.round([(end - 0.001, (0.999 + end) / 2), (0.8 * start, start - 0.001)], 3).tolist()
    train, validation = max(after, before, key=lambda cuts: min(map(len, _cut(time, *cuts).values())))
    advice = f"split.train={train} split.validation={validation}"
    if not 0 < train < validation < 1 or _starved_period(time, train, validation):
        advice = "other quantiles as split.train and split.validation"
    raise DataError(
        f"the {name} split has only {len(period):,} of {len(time):,} events, since the timestamp "
        f"{show(busy.item())} alone has {round((end - start) * len(time)):,} and is never divided; "
        f"set {advice}, or import finer times"
    )


def _cut(time: np.ndarray, *quantiles: float) -> dict[str, range]:
    """At time quantiles, so that no timestamp straddles two periods."""
    first, second = (int(time.searchsorted(time[int(at * (len(time) - 1))], "right")) for at in quantiles)
    return {"train": range(first), "validation": range(first, second), "test": range(second, len(time))}


def _starved_period(time: np.ndarray, train: float, validation: float) -> str | None:
    periods = _cut(time, train, validation)
    for name, share in (("validation", validation - train), ("test", 1 - validation)):
        if len(periods[name]) < min(_ENOUGH_EVENTS, _LEAST_SHARE * share * len(time)):
            return name
    return None


def _build(folder: Path, graph: GraphArrays, config: SplitConfig, periods: dict[str, range]) -> None:
    train, validation = periods["train"], periods["validation"]
    events = np.arange(train.stop)
    if config.withheld_nodes:
        withheld = _withheld_nodes(graph, config, train.stop)
        events = events[~(withheld[graph.src[events]] | withheld[graph.dst[events]])]
        if not len(events):
            raise DataError("the train split is empty once nodes are withheld; lower split.withheld_nodes")
        np.save(folder / "train_keys.npy", node_keys(graph.src, graph.dst, events))
    first_seen = np.full(graph.nodes, LATER, np.int8)
    for period, chosen in ((VALIDATION, slice(validation.start, validation.stop)), (TRAINING, events)):
        first_seen[graph.src[chosen]] = first_seen[graph.dst[chosen]] = period
    np.save(folder / "train_events.npy", events)
    np.save(folder / "first_seen.npy", first_seen)
    np.save(folder / "train_destinations.npy", distinct_nodes(graph.dst[events]))
    np.save(folder / "destinations.npy", distinct_nodes(graph.dst))


def distinct_nodes(nodes: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.bincount(nodes))


def _withheld_nodes(graph: GraphArrays, config: SplitConfig, train_end: int) -> np.ndarray:
    active = torch.from_numpy(distinct_nodes(np.concatenate([graph.src[train_end:], graph.dst[train_end:]])))
    shuffled = active[keyed_integers(config.seed, active).argsort()]
    withheld = np.zeros(graph.nodes, bool)
    withheld[shuffled[: int((config.withheld_nodes or 0) * graph.nodes)].numpy()] = True
    return withheld
