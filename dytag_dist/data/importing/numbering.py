"""Numbers for nodes, texts and classes, by first appearance in time.

That order makes an import in two parts equal to an import at once.
"""

import re

import pyarrow as pa

from dytag_dist.data.dataset import Dataset
from dytag_dist.data.importing.cells import NO_VALUE
from dytag_dist.data.importing.nodes import NodeSets
from dytag_dist.data.importing.options import MAX_CLASSES
from dytag_dist.data.importing.staging import NUMBER, Staged
from dytag_dist.data.importing.workspace import Workspace
from dytag_dist.data.manifest import DESTINATION_SIDE, SOURCE_SIDE


def number_nodes(space: Workspace, sets: NodeSets, base: Dataset | None) -> None:
    """Makes `new_nodes`, and the view `all_nodes`. Event e has turns 3e and 3e + 1 for its ends."""
    space.run(f"""
        CREATE VIEW old_nodes AS SELECT {sets.scope("side")} AS scope, * FROM known_nodes;
        CREATE TABLE new_nodes AS
        SELECT row_number() OVER (ORDER BY turn) - 1 + {base.manifest.nodes if base else 0} AS number,
            scope, id, turn, text_key, described.row AS described_row
        FROM (SELECT scope, id, min(turn) AS turn FROM (
                SELECT {sets.scope(SOURCE_SIDE)} AS scope, src AS id, 3 * rowid AS turn FROM ordered
                UNION ALL SELECT {sets.scope(DESTINATION_SIDE)}, dst, 3 * rowid + 1 FROM ordered)
            GROUP BY scope, id)
        ANTI JOIN old_nodes USING (scope, id)
        LEFT JOIN (SELECT rowid AS row, scope, id, text_key FROM described) described USING (scope, id);
        CREATE VIEW all_nodes AS
        SELECT number, scope, id FROM old_nodes UNION ALL SELECT number, scope, id FROM new_nodes""")


def number_texts(space: Workspace, base: Dataset | None) -> None:
    """Makes `texts`. A new text has the row that holds it, in `described` or among the events' texts."""
    space.run("CREATE TABLE texts (number BIGINT, text_key UUID, of_node BOOLEAN, row BIGINT)")
    if base:
        space.insert("texts", "SELECT number, text_key(text), NULL, NULL FROM piece", base.scan("texts"))
    space.run(f"""INSERT INTO texts
        SELECT row_number() OVER (ORDER BY turn) + {base.manifest.texts if base else 0},
            text_key, turn % 3 < 2, row
        FROM (SELECT text_key, min(turn) AS turn, arg_min(row, turn) AS row FROM (
                SELECT text_key, turn, described_row AS row FROM new_nodes
                UNION ALL SELECT text_key, 3 * rowid + 2, text_row FROM ordered)
            WHERE text_key IS NOT NULL GROUP BY text_key)
        ANTI JOIN texts USING (text_key)""")


def number_classes(events: Staged, base: Dataset | None) -> list[str]:
    """Makes `classes`, and returns the names by number."""
    found = events.space.table(f"""SELECT label FROM ordered WHERE label IS NOT NULL
        GROUP BY label ORDER BY min(rowid) LIMIT {MAX_CLASSES + 1}""")["label"].to_pylist()
    known = base.manifest.classes if base else ()
    others = [name for name in (*known, *found) if name not in NO_VALUE]
    if others and all(re.fullmatch(f"{NUMBER}|true|false", name) for name in others):
        found = others  # among words, NA may be a class like any other
    names = list(dict.fromkeys([*known, *found]))
    if len(names) > MAX_CLASSES:
        problem = f"over the limit of {MAX_CLASSES:,} classes; a measurement belongs in --features"
        events.refuse("label", "label IS NOT NULL", problem)
    events.space.run("CREATE TABLE classes (label VARCHAR, number INTEGER)")
    numbered = pa.table(
        {"label": pa.array(names, pa.string()), "number": pa.array(range(len(names)), "int32")}
    )
    events.space.insert("classes", "FROM piece", [numbered])
    return names
