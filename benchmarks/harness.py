"""What every section shares: its inputs, its timing and its table."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import dytag_dist as dytag
from dytag_dist.api.encoding import warm_cache
from dytag_dist.config import Config, to_yaml, with_changes
from dytag_dist.runs.resolving import resolve

# The DTGB graph that each resembles, and its scale at the small and at the large size.
GRAPHS = {"few texts": ("icews1819", 0.05, 1.0), "text per event": ("amazon_movies", 0.01, 0.2)}
VECTOR_WIDTH = 768
DYTAG = ("-m", "dytag_dist")
HEADINGS = ("Measure", "Ours", "Unit", "Peer", "Its figure", "Ratio")

Steps = Iterator[int]  # each `next` does some work, and says how much


@dataclass(frozen=True)
class Row:
    measure: str
    ours: float
    unit: str
    peer: str = ""
    theirs: float | None = None

    def cells(self) -> tuple[str, ...]:
        """Of a rate, ours over theirs; of a cost, theirs over ours. So above 1, ours is better."""
        compared = ("", "")
        if self.theirs is not None:
            ratio = self.ours / self.theirs if "/" in self.unit else self.theirs / self.ours
            compared = (_figure(self.theirs), f"{ratio:.2f}×")
        return (self.measure, _figure(self.ours), self.unit, self.peer, *compared)


def print_cells(cells: Sequence[str]) -> None:
    shapes = ("<64", ">9", "<9", "<26", ">10", ">8")
    print("|", " | ".join(map(format, cells, shapes)), "|", flush=True)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


@dataclass(frozen=True)
class Bench:
    """What the command line asked for."""

    folder: Path  # generated graphs and the cache
    scratch: Path  # removed at the end
    large: bool = False
    datasets: Sequence[str] = ()
    models: Sequence[str] = ()
    changes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def rounds(self) -> int:
        return 7 if self.large else 3

    @cached_property
    def graphs(self) -> dict[str, str]:
        """Paths, by title."""
        return {path.rstrip("/").rpartition("/")[2]: path for path in self.datasets} or {
            title: self.generated(like, scales[self.large]) for title, (like, *scales) in GRAPHS.items()
        }

    def cases(self, *usual_models: str) -> Iterator[tuple[str, str, str]]:
        """A title, a dataset and a model."""
        for graph, path in self.graphs.items():
            for model in self.models or dict.fromkeys(usual_models):
                yield f"{model}, {graph}", path, model

    def generated(self, like: str, scale: float) -> str:
        path = self.folder / f"{like}-{scale:g}"
        if not (path / "manifests").exists():
            dytag.generate(path, like, scale, VECTOR_WIDTH)
        return str(path)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def config(self, dataset: str, model: str, settings: Mapping[str, Any] | None = None) -> Config:
        """Resolved, with a run folder of its own and the dataset in the cache. The command line wins."""
        place = {"data.path": dataset, "run.dir": str(self.new_folder()), "model.name": model}
        config = dytag.make_config(place | {"cache.dir": str(self.folder / "cache"), "cluster.device": "cpu"})
        config = resolve(with_changes(with_changes(config, settings or {}), self.changes)).config
        warm_cache(config)
        return config

    def config_file(self, config: Config) -> str:
        file = self.new_folder() / "config.yaml"
        file.write_text(to_yaml(config))
        return str(file)


def median_rates(
    contenders: Mapping[str, Steps], rounds: int, clock: Callable[[], float] = time.process_time
) -> dict[str, float]:
    """Work a second. The contenders take turns, so that a change in the machine's load meets them all."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, steps in contenders.items():
            done, seconds = timed(steps.__next__, clock)
            rates[name].append(done / seconds)
    return {name: statistics.median(values) for name, values in rates.items()}


def timed(job: Callable[[], Any], clock: Callable[[], float] = time.process_time) -> tuple[Any, float]:
    started = clock()
    return job(), clock() - started


def run_python(*words: str | Path) -> tuple[float, float]:
    """The wall time and the peak GiB of a new interpreter."""
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([sys.executable, *words], stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            output.seek(0)
            raise SystemExit(output.read())
    return time.perf_counter() - started, usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
