"""Which ids are one node, and what the node files say about each."""

from dataclasses import dataclass, replace

from dytag_dist.data.dataset import Dataset
from dytag_dist.data.importing.events import refuse_conflicts
from dytag_dist.data.importing.options import ImportRequest, NodeFile
from dytag_dist.data.importing.presets import Preset
from dytag_dist.data.importing.sources import open_parts
from dytag_dist.data.importing.spellings import SpellingHistory
from dytag_dist.data.importing.staging import Field, Staged, expected_names, stage
from dytag_dist.data.importing.workspace import Workspace
from dytag_dist.data.manifest import DESTINATION_SIDE, SOURCE_SIDE
from dytag_dist.errors import DataError

KNOWN_IDS = "SELECT id FROM known_nodes"


@dataclass(frozen=True)
class NodeSets:
    bipartite: bool
    inferred: bool = False  # bipartite only because no id has been in both columns so far

    def scope(self, side: int | str) -> str:
        """SQL for the set within which an id on that side is unique."""
        return f"({side})::TINYINT" if self.bipartite and not self.inferred else "0::TINYINT"


def load_known_nodes(space: Workspace, base: Dataset | None) -> None:
    space.run("CREATE TABLE known_nodes (number BIGINT, id VARCHAR, side TINYINT, text BIGINT)")
    if base:
        space.insert("known_nodes", "FROM piece", base.scan("nodes", ["number", "id", "side", "text"]))


def choose_node_sets(
    events: Staged, request: ImportRequest, preset: Preset, base: Dataset | None
) -> NodeSets:
    if request.source_nodes and request.bipartite is False:
        raise DataError(
            "--source-nodes is for bipartite graphs; with one node set, --nodes describes them all"
        )
    chosen = True if request.source_nodes else request.bipartite
    if base and not base.manifest.sides_inferred:
        if chosen not in (None, base.manifest.bipartite):
            kind = "bipartite" if base.manifest.bipartite else "one node set"
            raise DataError(f"{base.location} was imported as {kind}, which an append cannot change")
        return NodeSets(base.manifest.bipartite)
    chosen = preset.bipartite if chosen is None else chosen
    return _infer(events) if chosen is None else NodeSets(chosen)


def _infer(events: Staged) -> NodeSets:
    sources, destinations, shared, numeric, example = events.space.first(r"""
        SELECT count(*) FILTER (sides & 1 > 0), count(*) FILTER (sides & 2 > 0), count(*) FILTER (sides = 3),
            count(*) FILTER (sides = 3 AND regexp_full_match(id, '[-\d.]+')), min(id) FILTER (sides = 3)
        FROM (SELECT id, bit_or(side) AS sides FROM (SELECT src AS id, 1 AS side FROM ordered
            UNION ALL SELECT dst, 2 FROM ordered UNION ALL SELECT id, side + 1 FROM known_nodes)
            GROUP BY id)""")
    if not shared:
        return NodeSets(bipartite=True, inferred=True)
    # Two series of numbers overlap by chance. Names do so only here and there.
    if 2 * numeric < shared and 2 * shared >= min(sources, destinations):
        return NodeSets(bipartite=False)
    src, dst = (events.fields[key].columns(events.parts[0])[0].name for key in ("src", "dst"))
    raise DataError(
        f"{events.parts[0].label}: ids such as {example!r} ({shared:,} in all) occur in both {src!r} and "
        f"{dst!r}. Pass --bipartite if they are different things, like users and items, or --one-node-set "
        "if an id is the same node in both columns"
    )


def describe_nodes(
    space: Workspace,
    request: ImportRequest,
    preset: Preset,
    sets: NodeSets,
    base: Dataset | None,
    history: SpellingHistory,
) -> int:
    """Makes `described`, a row for each node that a file lists, and returns the features' width."""
    space.run("""CREATE TABLE described
        (scope TINYINT, id VARCHAR, text VARCHAR, text_key UUID, features FLOAT[])""")
    sides = {DESTINATION_SIDE: request.nodes or preset.entities, SOURCE_SIDE: request.source_nodes}
    if preset.entities and sets.bipartite and not request.nodes:
        sides[SOURCE_SIDE] = request.source_nodes or preset.entities
    widths = set()
    for side, file in sides.items():
        if file:
            staged = _stage_node_file(space, file, side, request, history)
            widths.add(staged.feature_width())
            _require_a_match(staged, side, sets, is_append=base is not None)
            space.run(f"""INSERT INTO described SELECT {sets.scope(side)}, id, text, text_key, features
                FROM {staged.name} WHERE text IS NOT NULL OR features IS NOT NULL ORDER BY row""")
            space.run(f"DROP TABLE {staged.name}_read")
    if base:
        features = "features" if base.manifest.node_feature_width else "NULL"
        select = f"""SELECT {sets.scope("side")}, id, text, text_key(text), {features} FROM piece
            WHERE ({sets.scope("side")}, id) NOT IN (SELECT (scope, id) FROM described)"""
        names = [name for name in base.manifest.columns("idle_nodes").names if name != "vector"]
        space.insert("described", select, base.scan("idle_nodes", names))
    if len(widths - {0}) > 1:
        raise DataError(f"the two node files must have the same number of features, not {sorted(widths)}")
    return max(widths, default=0)


def _stage_node_file(
    space: Workspace, file: NodeFile, side: int, request: ImportRequest, history: SpellingHistory
) -> Staged:
    option = "--source" if side == SOURCE_SIDE else "--node"
    fields = {
        "id": Field.required("id", "id", file.id, f"{option}-id"),
        "text": Field("text", file.text, ["text"], None if file.features else f"{option}-text"),
        "features": Field("features", file.features),
    }
    kind = "source_nodes" if side == SOURCE_SIDE else "nodes"
    hints = history.hints(kind, replace(request.spelling, columns=file.columns, delimiter=None))
    parts = open_parts(space, file.source, hints, expected_names(fields))
    staged = stage(space, f"listed_{side}", parts, fields, hints)
    history.note(kind, staged.spelling(hints.given))
    if not request.skip_incomplete:
        staged.refuse("id", "id IS NULL", "no value; fill it in, or pass --skip-incomplete")
    staged.restore_whole_ids(["id"], f"{KNOWN_IDS} UNION ALL SELECT unnest([src, dst]) FROM ordered")
    refuse_conflicts(staged, "text_key, features")
    return staged


def _require_a_match(staged: Staged, side: int, sets: NodeSets, is_append: bool) -> None:
    """A file that describes none of the nodes has the wrong column, or its ids are spelled another way."""
    own = "src" if side == SOURCE_SIDE else "dst"
    columns = [own] if sets.bipartite and not sets.inferred else ["src", "dst"]
    if is_append or any(staged.count(f"id IN (SELECT {column} FROM ordered)") for column in columns):
        return
    listed = staged.space.value(f"SELECT min(id) FROM {staged.name}")
    if listed is None:
        raise DataError(f"{staged.parts[0].label} lists no nodes")
    used = staged.space.value(f"SELECT min({own}) FROM ordered")
    advice = "; with --bipartite, --nodes is for destinations and --source-nodes for sources"
    raise DataError(
        f"no id in {staged.parts[0].label} (such as {listed!r}) is one of the events' (such as {used!r}); "
        f"check the id column and its spelling{advice if len(columns) == 1 else ''}"
    )
