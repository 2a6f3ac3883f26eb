"""An import, from the request to the committed version."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from dytag_dist.data.dataset import Dataset
from dytag_dist.data.manifest import Layout
from dytag_dist.data.writer import DatasetWriter, check_vacant
from dytag_dist.errors import DataError
from dytag_dist.ingest import appending, nodes, output, presets, times
from dytag_dist.ingest.appending import SpellingHistory
from dytag_dist.ingest.database import ScratchDatabase, scratch_database
from dytag_dist.ingest.options import USUAL_NAMES, EventColumns, ImportRequest
from dytag_dist.ingest.presets import Preset
from dytag_dist.ingest.sources import open_parts
from dytag_dist.ingest.staging import Field, Staged, define_macros, expected_names
from dytag_dist.storage import Location

_REQUIRED = ("src", "dst", "time")


@dataclass(frozen=True)
class ImportSummary:
    """Counts over the rows of one import or append."""

    events: int
    nodes: int  # new ones
    out_of_order: int  # rows with an earlier time than the row above
    repeats: int  # events with the ends and the time of an earlier one
    self_loops: int
    skipped: int  # rows that lack an end or a time
    events_with_text: int
    nodes_with_text: int
    unused_columns: list[str]


@dataclass(frozen=True)
class ImportResult:
    dataset: Dataset
    summary: ImportSummary


def run_import(request: ImportRequest, url: str | Path) -> ImportResult:
    location = Location(url)
    base = Dataset.open(location) if request.append else None
    if not base:
        check_vacant(location)
    elif not any(vars(request.columns).values()):  # an append that names no column reads the same as before
        request = replace(request, columns=EventColumns(**base.manifest.history[-1].get("columns", {})))
    with scratch_database() as db:
        define_macros(db)
        nodes.load_known_nodes(db, base)
        return _import(db, presets.events_source(request), location, base)


def _import(
    db: ScratchDatabase, request: ImportRequest, location: Location, base: Dataset | None
) -> ImportResult:
    old = base.manifest if base else None
    history = SpellingHistory(old)
    events, preset = _stage_events(db, request, history)
    skipped = _drop_incomplete(events, request.skip_incomplete)
    events.restore_whole_ids(["src", "dst", "key"] if preset.key else ["src", "dst"])
    time = times.read_times(events, request.spelling, old)
    _sort_events(db, request, preset, history)
    digest = appending.events_digest(db)
    if old:
        appending.check_continues(events, digest, old)
    if not request.keep_stray_times:
        times.refuse_stray_times(events, time, old, is_counter=request.spelling.time_format == "number")

    bipartite, inferred = nodes.choose_node_sets(events, request, preset, old)
    layout = Layout(time=time, bipartite=bipartite, sides_inferred=inferred)
    widths = {
        "event_feature_width": events.feature_width(),
        "node_feature_width": nodes.describe_nodes(db, request, preset, layout, base, history),
    }
    arrays = presets.open_arrays(db, preset, widths, old)
    widths["node_feature_width"] = widths["node_feature_width"] or (old.node_feature_width if old else 0)
    layout = layout.model_copy(update=widths | {array.width_key: array.width for array in arrays.values()})
    if old:
        appending.check_layout(layout, old)

    output.number_nodes_and_texts(db, base)
    classes = output.number_classes(events, old.classes if old else ())
    summary = _summarise(events, bipartite, skipped)
    if base:
        appending.warn_of_surprises(db, base)
    made_by = {
        "command": "import",
        "layout": preset.name,
        "files": [part.label.rpartition("/")[2] for part in events.parts[:100]],
        "columns": asdict(request.columns),
        "spellings": history.records,
        "found": {key: events.columns[0][key][0].name for key in _REQUIRED},
        "digest": digest,
        "summary": asdict(summary),
    }
    with DatasetWriter(location, layout, old) as writer:
        output.write_events(db, writer, layout, arrays.get("event"))
        output.write_nodes(db, writer, layout, arrays.get("node"))
        output.write_texts(db, writer)
        return ImportResult(writer.commit(classes, made_by), summary)


def _fields(columns: EventColumns, key: str | None) -> dict[str, Field]:
    return {
        "src": Field("id", [columns.src], USUAL_NAMES["src"], "--src"),
        "dst": Field("id", [columns.dst], USUAL_NAMES["dst"], "--dst"),
        "time": Field("time", [columns.time], USUAL_NAMES["time"], "--time"),
        "text": Field("text", columns.text),
        "label": Field("label", [columns.label or None]),
        "features": Field("features", columns.features),
        "key": Field("id", [key]),
    }


def _stage_events(
    db: ScratchDatabase, request: ImportRequest, history: SpellingHistory
) -> tuple[Staged, Preset]:
    named = {key: value for key, value in vars(request.columns).items() if value}
    expected = expected_names(_fields(request.columns, None))
    if not named.keys() >= set(_REQUIRED):
        expected.update(presets.HEADER_NAMES)
    parts = open_parts(db, request.source, history.hints("events", request.spelling), expected)
    preset = presets.recognise(request, parts[0])
    fields = _fields(replace(preset.columns, **named), preset.key)
    if (src := fields["src"].columns(parts[0])) == fields["dst"].columns(parts[0]):
        raise DataError(f"--src and --dst both name the column {src[0].name!r}")
    return Staged("events", parts, fields), preset


def _drop_incomplete(events: Staged, allowed: bool) -> int:
    """Returns how many rows were dropped."""
    is_complete = " AND ".join(f"{key} IS NOT NULL" for key in _REQUIRED)
    incomplete = events.count(f"NOT ({is_complete})")
    if incomplete and not allowed:
        problem = f"no value; fill it in, or pass --skip-incomplete to leave out such rows ({incomplete:,})"
        first = events.db.value(f"SELECT min(row) FROM events WHERE NOT ({is_complete})")
        for key in _REQUIRED:
            events.refuse(key, f"row = {first} AND {key} IS NULL", problem)
    events.keep(is_complete)
    if not events.count():
        raise DataError(f"{events.label} holds no events")
    return incomplete


def _sort_events(
    db: ScratchDatabase, request: ImportRequest, preset: Preset, history: SpellingHistory
) -> None:
    """Makes `ordered`, whose rowid is the position in time. Ties keep the order of the input."""
    holder, join = "events", ""
    if preset.relations and not request.columns.text:  # DTGB's events refer to their texts by key
        fields = {"id": Field("id", ["i"]), "text": Field("text", ["text"])}
        hints = history.hints("relations", replace(request.spelling, columns=()))
        parts = open_parts(db, preset.relations.url, hints, expected_names(fields))
        Staged("relations", parts, fields).drop_repeats("text_key")
        holder, join = "relations", "LEFT JOIN relations ON relations.id = key"
    db.run(f"""CREATE VIEW event_texts AS SELECT row, text FROM {holder};
        CREATE TABLE ordered (row, src, dst, time, label, key, text_key, text_row) AS
        SELECT events.row, src, dst, times.time, label, key, {holder}.text_key, {holder}.row
        FROM events JOIN times USING (row) {join} ORDER BY times.time, events.row""")


def _summarise(events: Staged, bipartite: bool, skipped: int) -> ImportSummary:
    db = events.db
    count, loops, with_text = db.run("SELECT count(*), count_if(src = dst), count(text_key) FROM ordered")
    new_nodes, nodes_with_text = db.run("SELECT count(*), count(text_key) FROM new_nodes")
    return ImportSummary(
        events=count,
        nodes=new_nodes,
        out_of_order=db.value("""SELECT count(*) FILTER (is_earlier)
            FROM (SELECT time < lag(time) OVER (ORDER BY row) AS is_earlier FROM times)"""),
        repeats=count - db.value("SELECT count(*) FROM (SELECT DISTINCT src, dst, time FROM ordered)"),
        self_loops=0 if bipartite else loops,
        skipped=skipped,
        events_with_text=with_text,
        nodes_with_text=nodes_with_text,
        unused_columns=events.unused_columns(),
    )
