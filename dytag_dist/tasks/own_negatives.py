"""`train.negatives=FILE`. A resolved config names it as `URL#sha256=DIGEST`, so a changed file is noticed."""

import hashlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dytag_dist.config import Config
from dytag_dist.data.arrays import GraphArrays
from dytag_dist.data.cache import MachineCache
from dytag_dist.data.dataset import Dataset
from dytag_dist.errors import DataError
from dytag_dist.graph.index import TemporalIndex
from dytag_dist.storage import Location

PIN = "#sha256="


def read_pinned(name: str, dataset: Dataset) -> tuple[str, np.ndarray, np.ndarray, np.ndarray | None]:
    """The name with its digest; and the rows' sources, destinations and times, whatever their order."""
    from dytag_dist.ingest.queries import read_negatives

    path, _, expected = name.partition(PIN)
    url = Location(path).url
    src, dst, time = read_negatives(url, dataset)
    columns = [src, dst] if time is None else [src, dst, time]
    order = np.lexsort(columns)
    digest = hashlib.sha256(b"".join(column[order].tobytes() for column in columns)).hexdigest()[:16]
    if expected and expected != digest:
        raise DataError(
            f"{url} has changed since it was chosen as train.negatives; "
            f"restore it, or set train.negatives={url} with another run.dir"
        )
    return url + PIN + digest, src[order], dst[order], None if time is None else time[order]


class OwnNegatives:
    """The file's rows by asker. Each is listed under the first event that is not earlier than itself."""

    def __init__(self, config: Config, graph: GraphArrays, reverse: bool) -> None:
        name = str(config.train.negatives)

        def build(folder: Path) -> None:
            _, src, dst, time = read_pinned(name, Dataset.open(config.data.path, config.data.version))
            askers, nodes = (dst, src) if reverse else (src, dst)
            keys = askers * (graph.events + 1) + (0 if time is None else graph.time.searchsorted(time))
            order = keys.argsort(kind="stable")
            np.save(folder / "keys.npy", keys[order])
            np.save(folder / "nodes.npy", nodes[order])

        if PIN not in name:  # or the cache would outlive a change of the file
            name = read_pinned(name, Dataset.open(config.data.path, config.data.version))[0]
        key = {"kind": "own negatives", "graph": graph.fingerprint, "file": name, "reverse": reverse}
        arrays = MachineCache(config.cache).arrays(key, build)
        self._index = TemporalIndex(torch.from_numpy(arrays["keys"]), graph.events)
        self._nodes = torch.from_numpy(arrays["nodes"])

    def draw(self, askers: Tensor, events: Tensor, draws: Tensor) -> Tensor:
        """A node for each of [events, count] random integers; -1 where the asker has no row by then."""
        first, end = (bound[:, None] for bound in self._index.span(askers, events + 1))
        slots = first + draws % (end - first).clamp(min=1)
        return torch.where(slots < end, self._nodes[slots * (slots < end)], -1)
