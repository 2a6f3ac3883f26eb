"""Rows to predict for, in the user's own ids and time format, read as tolerantly as events are."""

import logging
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dytag_dist.data.dataset import Dataset
from dytag_dist.data.importing.arrow_part import ArrowPart
from dytag_dist.data.importing.nodes import KNOWN_IDS, NodeSets, load_known_nodes
from dytag_dist.data.importing.options import USUAL_NAMES, Source, Spelling
from dytag_dist.data.importing.part import listed
from dytag_dist.data.importing.sources import open_parts
from dytag_dist.data.importing.spellings import Hints, SpellingHistory
from dytag_dist.data.importing.staging import Field, Staged, expected_names, stage
from dytag_dist.data.importing.times import read_times, refuse_other_unit
from dytag_dist.data.importing.workspace import workspace
from dytag_dist.data.manifest import DESTINATION_SIDE, SOURCE_SIDE
from dytag_dist.errors import DataError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class QueryNodes:
    """One end of each query."""

    number: np.ndarray  # int64; -1 for an id that has no event in the dataset
    id: pa.ChunkedArray  # as the dataset spells ids
    # For ids with no event only: the query's `src_text` or `dst_text`, else the node file's text, else null.
    text: pa.ChunkedArray
    idle_row: np.ndarray  # int64; their row of the `idle_nodes` table, which has features and vectors, or -1


@dataclass(frozen=True)
class Queries:
    """In input order."""

    src: QueryNodes
    dst: QueryNodes | None
    time: np.ndarray  # on the dataset's scale and of its dtype
    given: pa.Table  # `src`, `dst` and `time` as the user gave them: typed if the source is, else text

    def __len__(self) -> int:
        return len(self.time)


def read_queries(
    source: Source,
    dataset: Dataset,
    *,
    with_dst: bool = True,
    src: str | None = None,
    dst: str | None = None,
    time: str | None = None,
    spelling: Spelling | None = None,
) -> Queries:
    """Columns that are not named are found as `src`, `dst` and `time`, or by their names at import."""
    spelling = spelling or Spelling()
    named = {"src": src, "dst": dst, "time": time} if with_dst else {"src": src, "time": time}
    fields = _fields(named, dataset)
    manifest = dataset.manifest
    # Queries have their own columns, and change nothing that a wrong guess could spoil for good.
    hints = Hints(spelling, SpellingHistory(manifest).hints("queries", spelling).earlier)
    with workspace() as space:
        parts = open_parts(space, source, hints, expected_names(fields))
        staged = stage(space, "queries", parts, fields, hints)
        if not staged.count():
            raise DataError(f"{parts[0].label} holds no queries")
        for key in named:
            staged.refuse(key, f"{key} IS NULL", "no value; fill it in or remove the row")
        read_times(staged, spelling, manifest.time, round_up=True)
        refuse_other_unit(staged, manifest)
        load_known_nodes(space, dataset)
        staged.restore_whole_ids([key for key in named if key != "time"], KNOWN_IDS)
        space.run("CREATE TABLE idle (id VARCHAR, side TINYINT, text VARCHAR)")
        space.insert("idle", "FROM piece", dataset.scan("idle_nodes", ["id", "side", "text"]))
        sets = NodeSets(manifest.bipartite, manifest.sides_inferred)
        if unused := staged.unused_columns():
            log.warning(f"{parts[0].label}: columns that play no part in the answers: {listed(unused)}")
        if sets.bipartite:
            _check_sides(staged, with_dst)
        return Queries(
            src=_end(staged, "src", SOURCE_SIDE, sets),
            dst=_end(staged, "dst", DESTINATION_SIDE, sets) if with_dst else None,
            time=np.array(space.table("SELECT time FROM times ORDER BY row")["time"]),
            given=_given(staged, list(named)),
        )


def _fields(named: dict[str, str | None], dataset: Dataset) -> dict[str, Field]:
    at_import = dataset.manifest.history[-1].get("found", {})
    fields = {}
    for key, name in named.items():
        usual = [key, at_import.get(key, key), *USUAL_NAMES[key]]
        fields[key] = Field("time" if key == "time" else "id", [name] if name else [], usual, f"--{key}")
        if key != "time":
            fields[f"{key}_text"] = Field("text", usual=[f"{key}_text"])
    return fields


def _check_sides(staged: Staged, with_dst: bool) -> None:
    """An id known only on the other side is a slip or, where the sides share ids, a new node."""

    def is_misplaced(key: str, side: int) -> str:
        return f"""({key}_text IS NULL AND {key} IN (SELECT id FROM known_nodes WHERE side <> {side})
            AND {key} NOT IN (SELECT id FROM known_nodes WHERE side = {side}
                UNION ALL SELECT id FROM idle WHERE side = {side}))"""

    src, dst = is_misplaced("src", SOURCE_SIDE), is_misplaced("dst", DESTINATION_SIDE)
    if with_dst and 2 * staged.count(f"{src} OR {dst}") > staged.count():
        problem = (
            "{} is a destination in the dataset, and the row's destination is a source; the columns seem "
            "swapped, so exchange them with --src and --dst"
        )
        staged.refuse("src", f"{src} AND {dst}", problem)
    for key, misplaced, other in [("src", src, "destinations"), ("dst", dst, "sources")][: 1 + with_dst]:
        ids = staged.space.table(f"SELECT DISTINCT {key} FROM queries WHERE {misplaced} ORDER BY {key}")[key]
        if len(ids):
            log.warning(
                f"{staged.parts[0].label}: ids in {key} that the dataset has only as {other} count as new "
                f"nodes ({len(ids):,} in all): {listed(ids[:10].to_pylist())}"
            )


def _end(staged: Staged, key: str, side: int, sets: NodeSets) -> QueryNodes:
    on_side = f"side = {side}" if sets.bipartite else "true"
    # Where the sides were inferred, nothing says which side a node with no event is on.
    idle_on_side = "true" if sets.inferred else on_side
    rows = staged.space.table(f"""
        SELECT coalesce(number, -1) AS number, {key} AS id, coalesce(idle_row, -1) AS idle_row,
            CASE WHEN number IS NULL THEN coalesce({key}_text, idle.text) END AS text
        FROM queries LEFT JOIN (SELECT id, number FROM known_nodes WHERE {on_side}) known ON known.id = {key}
        LEFT JOIN (SELECT rowid AS idle_row, id, text FROM idle WHERE {idle_on_side}) idle ON idle.id = {key}
        ORDER BY row""")
    return QueryNodes(np.array(rows["number"]), rows["id"], rows["text"], np.array(rows["idle_row"]))


def _given(staged: Staged, keys: list[str]) -> pa.Table:
    as_text = staged.space.table(f"SELECT row, {', '.join(keys)} FROM queries ORDER BY row")
    typed = []
    for part in staged.parts:
        columns = [staged.fields[key].columns(part)[0] for key in keys]
        if not isinstance(part, ArrowPart) or any(column.path for column in columns):
            return as_text.select(keys)
        typed += [pa.table(piece, keys) for piece in part.pieces(columns)]
    if any(piece.schema != typed[0].schema for piece in typed):
        return as_text.select(keys)
    return pa.concat_tables(typed).take(as_text["row"])
