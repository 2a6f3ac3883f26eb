"""The catalogue in clusters of like texts, so that a query finds near texts without reading them all."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dytag_dist.inference.catalogue import Catalogue
from dytag_dist.inference.trained import LoadedModel

_MOST_CELLS, _SAMPLED_A_CELL, _ROUNDS = 1024, 16, 3  # of k-means
_NODES_AT_ONCE = 4096
_PARTNERS, _DECAY = 12, 0.75  # the asker's last, whose texts stand for its taste
_PROBED = 128  # cells


class Cells(NamedTuple):
    starts: np.ndarray  # [cells + 1] into `arrivals`
    arrivals: np.ndarray  # the events that brought each cell's nodes into the catalogue, in order


class TextCells:
    """The centres come from the events that the run trained on, so an append moves no node."""

    def __init__(self, loaded: LoadedModel, catalogue: Catalogue) -> None:
        self.loaded, features, manifest = (
            loaded,
            loaded.graph.node_features,
            loaded.trained.checkpoint.manifest,
        )

        def texts(arrivals: Tensor) -> Tensor:
            vectors = features.vectors[features.rows[catalogue.ranked[arrivals].numpy()]]
            return F.normalize(torch.from_numpy(vectors).float())

        def build(folder: Path) -> None:
            described = features.rows[catalogue.ranked[catalogue.arrivals].numpy()] > 0
            arrivals = catalogue.arrivals[torch.from_numpy(described)]
            known = arrivals[arrivals < manifest["counts"]["events"]]
            centres = _centres(texts(known[:: 1 + len(known) // (_MOST_CELLS * _SAMPLED_A_CELL)]))
            parts = arrivals.split(_NODES_AT_ONCE) if len(centres) else ()
            cells, order = torch.cat([known[:0], *(_nearest(texts(part), centres) for part in parts)]).sort(
                stable=True
            )
            starts = torch.searchsorted(cells, torch.arange(len(centres) + 1))
            for name, values in (("centres", centres), ("starts", starts), ("arrivals", arrivals[order])):
                np.save(folder / f"{name}.npy", values.numpy())

        key = {"kind": "text cells", "graph": loaded.graph.fingerprint, "reverse": catalogue.reverse}
        key |= loaded.trained.config.data.model_dump(exclude={"path"})
        arrays = loaded.cache.arrays(key, build)
        self._centres, self.cells = torch.from_numpy(arrays.pop("centres")), Cells(**arrays)

    def nearest(self, askers: Tensor, times: Tensor) -> Tensor:
        """[askers, ·] cells by likeness to the asker's text or its last partners'; -1 if none has a text."""
        if not len(self._centres):
            return askers.new_empty(len(askers), 0)
        around = torch.cat(
            [askers[:, None], self.loaded.stream.latest(askers, times, _PARTNERS).neighbors], 1
        )
        rows = self.loaded.tables.nodes.read(around)
        texts = F.normalize(rows.values)[rows.index].cpu()
        taste = F.normalize(_DECAY ** torch.arange(_PARTNERS) @ texts[:, 1:])
        likeness = taste @ self._centres.T + (texts[:, :4] @ self._centres.T).amax(1)
        found = likeness.topk(min(_PROBED, len(self._centres))).indices
        return found.masked_fill_(~texts.flatten(1).any(1, keepdim=True), -1)


def _centres(texts: Tensor) -> Tensor:
    centres = texts[::_SAMPLED_A_CELL]
    for _ in range(_ROUNDS if len(texts) else 0):
        centres = F.normalize(centres.index_add(0, _nearest(texts, centres), texts))
    return centres


def _nearest(texts: Tensor, centres: Tensor) -> Tensor:
    return (texts @ centres.T).argmax(1)
