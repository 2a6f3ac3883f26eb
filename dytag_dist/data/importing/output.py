"""The numbered tables, streamed from the workspace to the dataset's writer."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dytag_dist.data.importing.nodes import NodeSets
from dytag_dist.data.importing.npy import IndexedArray
from dytag_dist.data.importing.spool import in_number_order, numbered_rows
from dytag_dist.data.importing.staging import Staged
from dytag_dist.data.importing.workspace import Workspace
from dytag_dist.data.manifest import DESTINATION_SIDE, SOURCE_SIDE, Layout
from dytag_dist.data.writer import DatasetWriter


@dataclass(frozen=True)
class Output:
    space: Workspace
    writer: DatasetWriter
    layout: Layout
    sets: NodeSets
    event_array: IndexedArray | None
    node_array: IndexedArray | None
    array_column: str  # what the two arrays hold: "vector" or "features"

    def write(self, event_texts: Staged) -> None:
        self._event_vectors()
        self._events()
        self._nodes()
        self._idle_nodes()
        self._texts(event_texts)

    def _event_vectors(self) -> None:
        if not (self.event_array and self.layout.event_vector_width):
            return
        known = self.writer.rows("event_vectors")
        self.space.run(f"""CREATE TABLE vectors AS
            SELECT key, row_number() OVER (ORDER BY min(rowid)) + {known} AS number
            FROM ordered GROUP BY key""")
        for batch in self.space.batches("SELECT key FROM vectors ORDER BY number"):
            self.writer.add("event_vectors", {"vector": self.event_array.take(batch["key"])})

    def _events(self) -> None:
        rows, extra, joins = "ordered", "", ""
        array = self.event_array if self.array_column == "features" else None
        if array:
            extra = ", key"
        elif self.layout.event_feature_width:
            rows, extra = "(SELECT row, features FROM events) JOIN ordered USING (row)", ", features"
        if self.layout.event_vector_width:
            extra, joins = extra + ", vectors.number AS vector", "JOIN vectors USING (key)"

        def nodes(side: int) -> str:
            return f"(SELECT id, number FROM all_nodes WHERE scope = {self.sets.scope(side)})"

        for batch in self.space.batches(f"""
            SELECT sources.number AS src, destinations.number AS dst, time,
                coalesce(texts.number, 0) AS text, coalesce(classes.number, -1) AS label {extra}
            FROM {rows} JOIN {nodes(SOURCE_SIDE)} sources ON sources.id = ordered.src
            JOIN {nodes(DESTINATION_SIDE)} destinations ON destinations.id = ordered.dst
            LEFT JOIN texts USING (text_key) LEFT JOIN classes USING (label) {joins}
            ORDER BY ordered.rowid"""):
            self.writer.add("events", batch | ({"features": array.take(batch["key"])} if array else {}))

    def _nodes(self) -> None:
        for batch in self.space.batches(f"""
            SELECT new_nodes.id, {"turn % 3" if self.sets.bipartite else "0"} AS side,
                coalesce(texts.number, 0) AS text {self._node_features()}
            FROM new_nodes LEFT JOIN texts USING (text_key)
            LEFT JOIN (SELECT rowid AS described_row, features FROM described) USING (described_row)
            ORDER BY new_nodes.number"""):
            columns = batch | self._from_node_array(batch["id"])
            if "vector" in columns:
                vectors, first = columns["vector"], self.writer.rows("node_vectors") + 1
                self.writer.add("node_vectors", {"vector": vectors})
                columns["vector"] = first + np.arange(len(vectors))
            self.writer.add("nodes", columns)

    def _idle_nodes(self) -> None:
        for batch in self.space.batches(f"""
            SELECT id, {DESTINATION_SIDE if self.sets.inferred else "scope"} AS side,
                text {self._node_features()}
            FROM described ANTI JOIN all_nodes USING (scope, id) ORDER BY scope, id"""):
            self.writer.add("idle_nodes", batch | self._from_node_array(batch["id"]))

    def _texts(self, holder: Staged) -> None:
        first, count = self.writer.rows("texts") + 1, self.space.value("SELECT count(row) FROM texts")
        size = self.space.value("SELECT coalesce(sum(strlen(text)), 0) FROM described")
        size += (
            holder.spool.bytes
            if holder.spool
            else self.space.value(f"SELECT coalesce(sum(strlen(text)), 0) FROM {holder.name}")
        )
        numbers = range(first, first + count)
        for piece in in_number_order(self._new_texts(holder), numbers, size, self.space.scratch_file()):
            self.writer.add("texts", {"text": piece["text"]})

    def _new_texts(self, holder: Staged) -> Iterator[pa.Table]:
        yield from self.space.stream("""SELECT number, text FROM described
            JOIN (SELECT number, row FROM texts WHERE of_node) ON row = described.rowid""")
        wanted = "SELECT number, row FROM texts WHERE NOT of_node"
        if holder.spool:
            rows = self.space.table(f"{wanted} ORDER BY row")
            yield from numbered_rows(holder.spool, rows["row"].to_numpy(), rows["number"].to_numpy())
        else:
            yield from self.space.stream(
                f"SELECT number, text FROM {holder.name} JOIN ({wanted}) USING (row)"
            )

    def _node_features(self) -> str:
        width = self.layout.node_feature_width
        return f", coalesce(features, list_resize([]::FLOAT[], {width}, 0)) AS features" if width else ""

    def _from_node_array(self, ids: pa.ChunkedArray) -> dict[str, np.ndarray]:
        return {self.array_column: self.node_array.take(ids)} if self.node_array else {}
