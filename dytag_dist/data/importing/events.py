"""The event source, read, checked and put in time order."""

from dataclasses import replace

from dytag_dist.data.importing import presets
from dytag_dist.data.importing.options import EventColumns, ImportRequest
from dytag_dist.data.importing.presets import Preset
from dytag_dist.data.importing.sources import open_parts
from dytag_dist.data.importing.spellings import SpellingHistory
from dytag_dist.data.importing.spool import Spool
from dytag_dist.data.importing.staging import Field, Staged, expected_names, stage
from dytag_dist.data.importing.workspace import Workspace
from dytag_dist.errors import DataError

_IS_COMPLETE = "src IS NOT NULL AND dst IS NOT NULL AND time IS NOT NULL"


def stage_events(space: Workspace, request: ImportRequest, history: SpellingHistory) -> tuple[Staged, Preset]:
    hints = history.hints("events", request.spelling)
    request = presets.events_source(request)
    expected = expected_names(_fields(request.columns, None))
    if not (request.columns.src and request.columns.dst and request.columns.time):
        expected.update(presets.HEADER_NAMES)
    parts = open_parts(space, request.source, hints, expected)
    preset = presets.recognise(request, parts[0])
    fields = _fields(presets.with_preset(request.columns, preset), preset.key)
    src, dst = (fields[key].columns(parts[0]) for key in ("src", "dst"))
    if src == dst:
        raise DataError(f"--src and --dst both name the column {src[0].name!r}")
    spool = Spool(space.scratch_file()) if request.columns.text else None
    events = stage(space, "events", parts, fields, hints, spool)
    history.note("events", events.spelling(request.spelling))
    return events, preset


def drop_incomplete(events: Staged, allowed: bool) -> int:
    """Returns how many rows were dropped."""
    incomplete = events.count(f"NOT ({_IS_COMPLETE})")
    if incomplete and not allowed:
        row, key = events.space.first(f"""
            SELECT row, CASE WHEN src IS NULL THEN 'src' WHEN dst IS NULL THEN 'dst' ELSE 'time' END
            FROM events WHERE NOT ({_IS_COMPLETE}) ORDER BY row LIMIT 1""")
        raise events.error(
            row,
            key,
            f"no value; fill it in, or pass --skip-incomplete to leave out such rows ({incomplete:,})",
        )
    events.keep(_IS_COMPLETE)
    if not events.count():
        raise DataError(f"{events.parts[0].label} holds no events")
    return incomplete


def stage_relations(
    space: Workspace, request: ImportRequest, preset: Preset, history: SpellingHistory
) -> Staged | None:
    """DTGB's event texts, which events refer to by key."""
    if not preset.relations or request.columns.text:
        return None
    fields = {"id": Field("id", ["i"]), "text": Field("text", ["text"])}
    hints = history.hints("relations", replace(request.spelling, columns=()))
    parts = open_parts(space, preset.relations.url, hints, expected_names(fields))
    relations = stage(space, "relations", parts, fields, hints)
    refuse_conflicts(relations, "text_key")
    return relations


def refuse_conflicts(staged: Staged, values: str) -> None:
    """An id may be listed again only with the same values. Later listings are dropped."""
    staged.space.run(f"""CREATE TABLE {staged.name}_versions AS SELECT id, min(row) AS row
        FROM {staged.name} WHERE id IS NOT NULL GROUP BY id, {values}""")
    clash = staged.space.first(f"""SELECT id, min(row), max(row) AS last FROM {staged.name}_versions
        GROUP BY id HAVING count(*) > 1 ORDER BY last LIMIT 1""")
    if clash:
        problem = f"{clash[0]!r} is described differently at {staged.place(clash[1])}; keep one of the rows"
        raise staged.error(clash[2], "id", problem)
    staged.keep(f"rowid IN (SELECT row FROM {staged.name}_versions)")


def sort_events(space: Workspace, has_relations: bool) -> None:
    """Makes `ordered`, whose rowid is the position in time. Ties keep the order of the input."""
    text = "relations.text_key, relations.row" if has_relations else "events.text_key, events.row"
    space.run(f"""CREATE TABLE ordered (row, src, dst, time, label, key, text_key, text_row) AS
        SELECT events.row, src, dst, times.time, label, key, {text}
        FROM events JOIN times USING (row) {"LEFT JOIN relations ON relations.id = key" * has_relations}
        ORDER BY times.time, events.row""")


def _fields(columns: EventColumns, key: str | None) -> dict[str, Field]:
    return {
        "src": Field.required("id", "src", columns.src),
        "dst": Field.required("id", "dst", columns.dst),
        "time": Field.required("time", "time", columns.time),
        "text": Field("text", columns.text),
        "label": Field("label", [columns.label] if columns.label else []),
        "features": Field("features", columns.features),
        "key": Field("id", [key] if key else []),
    }
