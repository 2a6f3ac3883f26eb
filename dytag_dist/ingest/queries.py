"""Rows to predict for, in the user's own ids and time format, read as tolerantly as events are."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from dytag_dist.data.dataset import Dataset
from dytag_dist.data.manifest import DESTINATION_SIDE, SOURCE_SIDE, Manifest
from dytag_dist.errors import DataError
from dytag_dist.ingest.appending import SpellingHistory
from dytag_dist.ingest.database import scratch_database
from dytag_dist.ingest.nodes import load_known_nodes
from dytag_dist.ingest.options import USUAL_NAMES, Source, Spelling
from dytag_dist.ingest.part import listed
from dytag_dist.ingest.sources import open_parts
from dytag_dist.ingest.staging import Field, Staged, define_macros, expected_names
from dytag_dist.ingest.times import read_times
from dytag_dist.ingest.typed_parts import ArrowPart

log = logging.getLogger(__name__)

_NO_VALUE = "no value; fill it in or remove the row"


@dataclass(frozen=True)
class QueryNodes:
    """One end of each query."""

    number: np.ndarray  # int64; -1 for an id that has no event in the dataset
    id: pa.ChunkedArray  # as the dataset spells ids
    # For ids with no event only: the query's `src_text` or `dst_text`, else the node file's text, else null.
    text: pa.ChunkedArray
    idle_row: np.ndarray  # int64; their row of the `idle_nodes` table, which has features and vectors, or -1


@dataclass(frozen=True)
class QueryTable:
    """In input order."""

    src: QueryNodes | None
    dst: QueryNodes | None
    time: np.ndarray  # on the dataset's scale and of its dtype
    given: pa.Table  # `src`, `dst` and `time` as the user gave them: typed if the source is, else text

    def __len__(self) -> int:
        return len(self.time)

    @property
    def ends(self) -> dict[str, QueryNodes]:
        return {name: end for name, end in (("src", self.src), ("dst", self.dst)) if end}


def read_queries(
    source: Source,
    dataset: Dataset,
    *,
    with_src: bool = True,
    with_dst: bool = True,
    src: str | None = None,
    dst: str | None = None,
    time: str | None = None,
    spelling: Spelling | None = None,
) -> QueryTable:
    """Columns that are not named are found as `src`, `dst` and `time`, or by their names at import."""
    spelling, manifest = spelling or Spelling(), dataset.manifest
    wanted = {"src": with_src, "dst": with_dst, "time": True}
    named = {key: name for key, name in zip(wanted, (src, dst, time), strict=True) if wanted[key]}
    with _staged(source, dataset, _fields(named, dataset), spelling, "queries") as staged:
        db, times = staged.db, _times(staged, spelling, manifest)
        db.run("CREATE TABLE idle (id VARCHAR, side TINYINT, text VARCHAR)")
        db.feed(dataset.scan("idle_nodes", ["id", "side", "text"]), "INSERT INTO idle FROM piece")
        if unused := staged.unused_columns():
            log.warning(f"{staged.label}: columns that play no part in the answers: {listed(unused)}")
        sources = _end(staged, "src", SOURCE_SIDE, manifest) if with_src else None
        destinations = _end(staged, "dst", DESTINATION_SIDE, manifest) if with_dst else None
        if with_src and with_dst:
            _refuse_swapped_columns(staged)
        return QueryTable(sources, destinations, times, _given(staged, list(named)))


def read_negatives(source: Source, dataset: Dataset) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The node numbers of false pairs' sources and destinations, and their times if a column has them."""
    manifest, usual = dataset.manifest, _fields(dict.fromkeys(("src", "dst", "time")), dataset)
    fields = {key: usual[key]._replace(option=f"the {key} (name it {key})") for key in ("src", "dst")}
    fields["time"] = usual["time"]._replace(option=None)
    with _staged(source, dataset, fields, Spelling(), "negatives") as staged:
        numbers = []
        for key, side, role in (("src", SOURCE_SIDE, "source"), ("dst", DESTINATION_SIDE, "destination")):
            known = f"(SELECT id, number FROM known_nodes WHERE {_on_side(side, manifest)})"
            rows = f"queries LEFT JOIN {known} known ON known.id = {key}"
            problem = f"{{}} is no {role if manifest.bipartite else 'node'} of the dataset's events"
            staged.refuse(key, "number IS NULL", f"{problem}; correct or remove the row", rows=rows)
            numbers.append(np.array(staged.db.table(f"SELECT number FROM {rows} ORDER BY row")["number"]))
        has_times = any(columns["time"] for columns in staged.columns)
        if not has_times and (unused := staged.unused_columns()):
            log.warning(
                f"{staged.label}: no time column, so each row always applies; unused: {listed(unused)}"
            )
        return numbers[0], numbers[1], _times(staged, Spelling(), manifest) if has_times else None


@contextmanager
def _staged(
    source: Source, dataset: Dataset, fields: dict[str, Field], spelling: Spelling, content: str
) -> Iterator[Staged]:
    """With every id present, and spelled as the dataset's `known_nodes` are."""
    hints = replace(SpellingHistory(dataset.manifest).hints("queries", spelling), unrecorded=False)
    with scratch_database() as db:
        define_macros(db)
        staged = Staged("queries", open_parts(db, source, hints, expected_names(fields)), fields)
        if not staged.count():
            raise DataError(f"{staged.label} holds no {content}")
        ends = [key for key, field in fields.items() if field.role == "id"]
        for key in ends:
            staged.refuse(key, f"{key} IS NULL", _NO_VALUE)
        load_known_nodes(db, dataset)
        staged.restore_whole_ids(ends)
        yield staged


def _times(staged: Staged, spelling: Spelling, manifest: Manifest) -> np.ndarray:
    staged.refuse("time", "time IS NULL", _NO_VALUE)
    read_times(staged, spelling, manifest, round_up=True)
    return np.array(staged.db.table("SELECT time FROM times ORDER BY row")["time"])


def _on_side(side: int, manifest: Manifest) -> str:
    return f"side = {side}" if manifest.bipartite else "true"


def _fields(named: dict[str, str | None], dataset: Dataset) -> dict[str, Field]:
    at_import = dataset.manifest.history[-1].get("found", {})
    fields = {}
    for key, name in named.items():
        usual = [key, at_import.get(key, key), *USUAL_NAMES[key]]
        fields[key] = Field("time" if key == "time" else "id", [name or None], usual, f"--{key}")
        if key != "time":
            fields[f"{key}_text"] = Field("text", usual=[f"{key}_text"])
    return fields


def _end(staged: Staged, key: str, side: int, manifest: Manifest) -> QueryNodes:
    on_side = _on_side(side, manifest)
    # Where the sides were inferred, nothing says which side a node with no event is on.
    idle_on_side = "true" if manifest.sides_inferred else on_side
    # An id known only on the other side is a slip or, where the sides share ids, a new node.
    rows = staged.db.table(f"""CREATE TABLE {key}_end AS
        SELECT row, coalesce(number, -1) AS number, {key} AS id, coalesce(idle_row, -1) AS idle_row,
            CASE WHEN number IS NULL THEN coalesce({key}_text, idle.text) END AS text,
            coalesce(number, idle_row) IS NULL AND {key}_text IS NULL
                AND {key} IN (SELECT id FROM known_nodes) AS {key}_misplaced
        FROM queries LEFT JOIN (SELECT id, number FROM known_nodes WHERE {on_side}) known ON known.id = {key}
        LEFT JOIN (SELECT rowid AS idle_row, id, text FROM idle WHERE {idle_on_side}) idle ON idle.id = {key};
        FROM {key}_end ORDER BY row""")
    if len(ids := rows["id"].filter(rows[f"{key}_misplaced"]).unique()):
        other = "destinations" if side == SOURCE_SIDE else "sources"
        problem = f"ids in {key} that the dataset has only as {other} count as new nodes"
        log.warning(f"{staged.label}: {problem} ({len(ids):,} in all): {listed(ids[:10].to_pylist())}")
    return QueryNodes(np.array(rows["number"]), rows["id"], rows["text"], np.array(rows["idle_row"]))


def _refuse_swapped_columns(staged: Staged) -> None:
    ends = "src_end JOIN dst_end USING (row)"
    if staged.db.value(f"SELECT 2 * count_if(src_misplaced OR dst_misplaced) > count(*) FROM {ends}"):
        problem = "{} is a destination in the dataset, and the row's destination is a source"
        advice = "the columns seem swapped, so exchange them with --src and --dst"
        staged.refuse("src", "src_misplaced AND dst_misplaced", f"{problem}; {advice}", rows=ends)


def _given(staged: Staged, keys: list[str]) -> pa.Table:
    as_text = staged.db.table(f"SELECT row, {', '.join(keys)} FROM queries ORDER BY row")
    typed = []
    for part, chosen in zip(staged.parts, staged.columns, strict=True):
        columns = [chosen[key][0] for key in keys]
        if not isinstance(part, ArrowPart) or any(column.path for column in columns):
            return as_text.select(keys)
        typed += [pa.table(piece, keys) for piece in part.pieces(columns)]
    if any(piece.schema != typed[0].schema for piece in typed):
        return as_text.select(keys)
    return pa.concat_tables(typed).take(as_text["row"])
