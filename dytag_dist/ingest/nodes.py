"""Which ids are one node, and what the node files say about each."""

from dataclasses import replace

from dytag_dist.data.dataset import Dataset
from dytag_dist.data.manifest import DESTINATION_SIDE, SOURCE_SIDE, Layout, Manifest
from dytag_dist.errors import DataError
from dytag_dist.ingest.appending import SpellingHistory
from dytag_dist.ingest.database import ScratchDatabase
from dytag_dist.ingest.options import USUAL_NAMES, ImportRequest, NodeFile
from dytag_dist.ingest.presets import Preset
from dytag_dist.ingest.sources import open_parts
from dytag_dist.ingest.staging import Field, Staged, expected_names


def load_known_nodes(db: ScratchDatabase, base: Dataset | None) -> None:
    db.run("CREATE TABLE known_nodes (number BIGINT, id VARCHAR, side TINYINT, text BIGINT)")
    if base:
        db.feed(base.scan("nodes", ["number", "id", "side", "text"]), "INSERT INTO known_nodes FROM piece")


def choose_node_sets(
    events: Staged, request: ImportRequest, preset: Preset, base: Manifest | None
) -> tuple[bool, bool]:
    """Whether the graph is bipartite, and whether that is only because no id is in both columns."""
    if request.source_nodes and request.bipartite is False:
        raise DataError("--source-nodes is for bipartite graphs; with one node set, --nodes describes all")
    chosen = True if request.source_nodes else request.bipartite
    if base and not base.sides_inferred:
        if chosen not in (None, base.bipartite):
            kind = "bipartite" if base.bipartite else "one node set"
            raise DataError(f"the dataset was imported as {kind}, which an append cannot change")
        return base.bipartite, False
    if (chosen := preset.bipartite if chosen is None else chosen) is not None:
        return chosen, False
    sources, destinations, shared, numeric, example = events.db.run(r"""
        SELECT count(*) FILTER (sides & 1 > 0), count(*) FILTER (sides & 2 > 0), count(*) FILTER (sides = 3),
            count(*) FILTER (sides = 3 AND regexp_full_match(id, '[-\d.]+')), min(id) FILTER (sides = 3)
        FROM (SELECT id, bit_or(side) AS sides FROM (SELECT src AS id, 1 AS side FROM ordered
            UNION ALL SELECT dst, 2 FROM ordered UNION ALL SELECT id, side + 1 FROM known_nodes)
            GROUP BY id)""")
    if not shared:
        return True, True
    # Two series of numbers overlap by chance. Names do so only here and there.
    if 2 * numeric < shared and 2 * shared >= min(sources, destinations):
        return False, False
    src, dst = (events.columns[0][key][0].name for key in ("src", "dst"))
    raise DataError(
        f"{events.label}: ids such as {example!r} ({shared:,} in all) occur in both {src!r} and "
        f"{dst!r}. Pass --bipartite if they are different things, like users and items, or --one-node-set "
        "if an id is the same node in both columns"
    )


def describe_nodes(
    db: ScratchDatabase,
    request: ImportRequest,
    preset: Preset,
    layout: Layout,
    base: Dataset | None,
    history: SpellingHistory,
) -> int:
    """Makes `described`, a row for each node that a file lists, and returns the features' width.

    The macro `scope(side)` gives the set within which an id on that side is unique.
    """
    has_two_scopes = layout.bipartite and not layout.sides_inferred
    db.run(f"""CREATE MACRO scope(side) AS ({"side" if has_two_scopes else 0})::TINYINT;
        CREATE TABLE described (scope TINYINT, id VARCHAR, text VARCHAR, text_key UUID, features FLOAT[])""")
    sides = {DESTINATION_SIDE: request.nodes or preset.entities, SOURCE_SIDE: request.source_nodes}
    if preset.entities and layout.bipartite and not request.nodes:
        sides[SOURCE_SIDE] = request.source_nodes or preset.entities
    widths = set()
    for side, file in sides.items():
        if file:
            staged = _stage_node_file(db, file, "source" if side == SOURCE_SIDE else "node", request, history)
            widths.add(staged.feature_width())
            if not base:
                _require_a_match(staged, [("src", "dst")[side]] if has_two_scopes else ["dst", "src"])
            db.run(f"""INSERT INTO described SELECT scope({side}), id, text, text_key, features
                FROM {staged.name} WHERE text IS NOT NULL OR features IS NOT NULL ORDER BY row;
                DROP TABLE {staged.name}_read""")
    if base:
        features = "features" if base.manifest.node_feature_width else "NULL"
        names = [name for name in base.manifest.columns("idle_nodes").names if name != "vector"]
        insert = f"""INSERT INTO described SELECT scope(side), id, text, text_key(text), {features} FROM piece
            WHERE (scope(side), id) NOT IN (SELECT (scope, id) FROM described)"""
        db.feed(base.scan("idle_nodes", names), insert)
    if len(widths - {0}) > 1:
        raise DataError(f"the two node files must have the same number of features, not {sorted(widths)}")
    return max(widths, default=0)


def _stage_node_file(
    db: ScratchDatabase, file: NodeFile, prefix: str, request: ImportRequest, history: SpellingHistory
) -> Staged:
    fields = {
        "id": Field("id", [file.id], USUAL_NAMES["id"], f"--{prefix}-id"),
        "text": Field("text", file.text, ["text"], None if file.features else f"--{prefix}-text"),
        "features": Field("features", file.features),
    }
    kind = "source_nodes" if prefix == "source" else "nodes"
    hints = history.hints(kind, replace(request.spelling, columns=file.columns, delimiter=None))
    staged = Staged(kind, open_parts(db, file.source, hints, expected_names(fields)), fields)
    if not request.skip_incomplete:
        staged.refuse("id", "id IS NULL", "no value; fill it in, or pass --skip-incomplete")
    others = "SELECT id FROM known_nodes UNION ALL SELECT unnest([src, dst]) FROM ordered"
    staged.restore_whole_ids(["id"], others)
    staged.drop_repeats("text_key, features")
    return staged


def _require_a_match(staged: Staged, columns: list[str]) -> None:
    """A file that describes none of the nodes has the wrong column, or its ids are spelled another way."""
    if any(staged.count(f"id IN (SELECT {column} FROM ordered)") for column in columns):
        return
    listed = staged.db.value(f"SELECT min(id) FROM {staged.name}")
    if listed is None:
        raise DataError(f"{staged.label} lists no nodes")
    used = staged.db.value(f"SELECT min({columns[0]}) FROM ordered")
    advice = "; with --bipartite, --nodes is for destinations and --source-nodes for sources"
    raise DataError(
        f"no id in {staged.label} (such as {listed!r}) is one of the events' (such as {used!r}); "
        f"check the id column and its spelling{advice if len(columns) == 1 else ''}"
    )
