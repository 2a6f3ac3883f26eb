"""From the user's rows to a job's, and from its answers back to the user's ids and order."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa

from dytag_dist.data.dataset import Dataset, as_column
from dytag_dist.data.manifest import SOURCE_SIDE
from dytag_dist.inference.trained import Trained
from dytag_dist.inference.unseen import number_nodes
from dytag_dist.inference.worker import Answers, QueryRows

if TYPE_CHECKING:
    from dytag_dist.ingest.queries import QueryTable


@dataclass(frozen=True)
class DistinctQueries:
    queries: "QueryTable"
    rows: QueryRows  # the distinct queries, in time order
    slots: np.ndarray  # for each query, its row

    @classmethod
    def of(cls, queries: "QueryTable", trained: Trained) -> Self:
        width, device = trained.checkpoint.shape.node_width, trained.config.cluster.local_device
        numbers, unseen = number_nodes(queries.ends, trained.history, width, device)
        order = np.lexsort([*reversed(numbers), queries.time])
        src, dst, time = columns = [column[order] for column in (numbers[0], numbers[-1], queries.time)]
        is_new = np.r_[True, np.any([column[1:] != column[:-1] for column in columns], axis=0)]
        slots = np.empty_like(order)
        slots[order] = is_new.cumsum() - 1
        return cls(queries, QueryRows(src[is_new], dst[is_new], time[is_new], unseen), slots)

    def predictions(self, answers: Answers, classes: tuple[str, ...], *, every_class: bool) -> pa.Table:
        queries, columns = self.queries, self._given()
        if classes:
            columns["label"] = pa.array(classes).take(answers["choice"][self.slots])
        columns["score"] = answers["score"][self.slots]
        for number, name in enumerate(classes if every_class else ()):
            columns[f"score_{name}"] = answers["probabilities"][self.slots, number]
        columns |= {f"{name}_unseen": end.number < 0 for name, end in queries.ends.items()}
        return pa.table(columns)

    def recommendations(self, answers: Answers, dataset: Dataset) -> pa.Table:
        asker, rank = np.nonzero((answers["score"] >= 0)[self.slots])
        found, ((name, end),) = (self.slots[asker], rank), self.queries.ends.items()
        ids = dataset.read("nodes", ["id"])["id"]
        return pa.table(
            {
                **{name: column.take(asker) for name, column in self._given().items()},
                "rank": rank + 1,
                "dst" if name == "src" else "src": ids.take(answers["node"][found]),
                "score": answers["score"][found],
                f"{name}_unseen": end.number[asker] < 0,
            }
        )

    def _given(self) -> dict[str, pa.ChunkedArray]:
        return dict(zip(self.queries.given.column_names, self.queries.given.columns, strict=True))


def embeddings(answers: Answers, dataset: Dataset) -> pa.Table:
    nodes = dataset.read("nodes", ["id", "side"])
    columns = {"id": nodes["id"]}
    if dataset.manifest.bipartite:  # an id alone may name two nodes
        is_destination = nodes["side"].to_numpy() != SOURCE_SIDE
        columns["side"] = pa.array(["src", "dst"]).take(is_destination.astype(np.int8))
    return pa.table({**columns, "embedding": as_column(answers["embedding"])})
