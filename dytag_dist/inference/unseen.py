"""Nodes that have no event in the dataset. They are numbered above all others, and have no history."""

import logging
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dytag_dist.data.arrays import Features
from dytag_dist.data.dataset import Dataset, as_matrix
from dytag_dist.data.inputs import feature_scaler
from dytag_dist.data.loading import OpenData
from dytag_dist.data.vectors import unit_rms
from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.graph.lookups import unique
from dytag_dist.store.features import FeatureHome, FeatureTable
from dytag_dist.text.dataset_encoder import node_text_encoder

if TYPE_CHECKING:
    from dytag_dist.ingest.queries import QueryNodes

logger = logging.getLogger(__name__)

_FIRST_NUMBER = 1 << 32


class _Node(NamedTuple):
    side: int
    id: str
    text: str | None
    idle_row: int


@dataclass(frozen=True)
class UnseenInputs:
    numbers: np.ndarray  # sorted
    rows: np.ndarray  # for each of them, its row of `vectors`
    vectors: np.ndarray  # float16


class TableWithUnseen(FeatureTable):
    def __init__(
        self,
        features: Features,
        group: WorkerGroup,
        unseen: UnseenInputs,
        home: FeatureHome = "mapped",
        hot: Tensor | None = None,
    ) -> None:
        super().__init__(features, group, home, hot)
        self._unseen = FeatureTable(Features(unseen.rows, unseen.vectors), group)
        self._numbers = torch.tensor(unseen.numbers)

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        ids, index = unique(ids)
        seen = ids < len(self.rows)
        own = self.rows[ids * seen] * (ids >= 0)
        other = len(self.vectors) + self._unseen.rows[torch.searchsorted(self._numbers, ids)]
        rows, slots = torch.where(seen, own, other).unique(return_inverse=True)
        return rows, slots[index]

    def fetch(self, rows: Tensor) -> Tensor:
        """`rows` are sorted, as `locate` gives them."""
        own, other = rows.tensor_split([int(torch.searchsorted(rows, len(self.vectors)))])
        return torch.cat([super().fetch(own), self._unseen.fetch(other - len(self.vectors))])


def number_nodes(
    ends: Mapping[str, "QueryNodes"], data: OpenData, width: int, device: str
) -> tuple[list[np.ndarray], UnseenInputs | None]:
    """A number for every source, and for every destination. Each row's own text counts, and no other's."""
    numbered, sided = [], data.dataset.manifest.bipartite
    nodes: dict[int, _Node] = {}
    for name, end in ends.items():
        side = int(name == "dst")
        numbers, rows = end.number.copy(), np.flatnonzero(end.number < 0)
        ids, texts = (column.take(rows).to_pylist() for column in (end.id, end.text))
        described = zip(ids, texts, end.idle_row[rows].tolist(), strict=True)
        numbers[rows] = [_number(_Node(side * sided, *node), nodes) for node in described]
        numbered.append(numbers)
    if not nodes:
        return numbered, None
    kinds: dict[tuple[str | None, int], int] = {}
    order = sorted(nodes)
    rows = np.array([kinds.setdefault((nodes[n].text, nodes[n].idle_row), len(kinds)) for n in order])
    texts, idle_rows = zip(*kinds, strict=True)
    vectors = _vectors(texts, np.array(idle_rows), data, width, device)
    return numbered, UnseenInputs(np.array(order), rows, vectors)


def _number(node: _Node, taken: dict[int, _Node]) -> int:
    """From the id, not from its place among the queries: a model may draw by a node's number."""
    number = _FIRST_NUMBER + zlib.crc32(repr((node.side, node.id, node.text)).encode())
    while taken.setdefault(number, node) != node:
        number += 1
    return number


def _vectors(
    texts: Sequence[str | None], idle_rows: np.ndarray, data: OpenData, width: int, device: str
) -> np.ndarray:
    """What an append would give these nodes: a vector from text or from the node file, then its features."""
    dataset, manifest, described = data.dataset, data.dataset.manifest, idle_rows >= 0
    vectors, leading = np.zeros((len(texts), width), np.float16), width - manifest.node_feature_width
    has_ready = bool(manifest.node_vector_width and described.any())
    encoder = node_text_encoder(data.config, device) if any(texts) or has_ready else None
    if encoder:
        vectors[:, :leading] = encoder.inputs(texts)
    elif has_ready:
        vectors[described, :leading] = unit_rms(_idle_column(dataset, "vector", idle_rows[described]))
    if not encoder and any(text and row < 0 for text, row in zip(texts, idle_rows, strict=True)):
        logger.warning(
            "src_text and dst_text are not used: this run's nodes did not get their inputs from text"
        )
    if manifest.node_feature_width and described.any():
        features = _idle_column(dataset, "features", idle_rows[described])
        vectors[described, leading:] = feature_scaler(dataset, "nodes")(features)
    return vectors


def _idle_column(dataset: Dataset, name: str, rows: np.ndarray) -> np.ndarray:
    return as_matrix(dataset.read("idle_nodes", [name])[name].take(rows))
