"""An import, from the request to the committed version."""

import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dytag_dist.data.dataset import Dataset
from dytag_dist.data.importing import appending, numbering
from dytag_dist.data.importing.events import drop_incomplete, sort_events, stage_events, stage_relations
from dytag_dist.data.importing.nodes import (
    KNOWN_IDS,
    NodeSets,
    choose_node_sets,
    describe_nodes,
    load_known_nodes,
)
from dytag_dist.data.importing.npy import IndexedArray
from dytag_dist.data.importing.options import ImportRequest
from dytag_dist.data.importing.output import Output
from dytag_dist.data.importing.presets import Preset
from dytag_dist.data.importing.spellings import SpellingHistory
from dytag_dist.data.importing.staging import Staged
from dytag_dist.data.importing.strays import refuse_stray_times
from dytag_dist.data.importing.times import read_times, refuse_other_unit
from dytag_dist.data.importing.workspace import Workspace, workspace
from dytag_dist.data.manifest import Layout, Manifest, TimeFormat
from dytag_dist.data.writer import DatasetWriter, check_vacant
from dytag_dist.errors import DataError
from dytag_dist.storage import Location

log = logging.getLogger(__name__)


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
    if base:
        request = appending.with_earlier_columns(request, base.manifest)
    else:
        check_vacant(location)
    with workspace() as space:
        return _import(space, request, location, base)


def _import(
    space: Workspace, request: ImportRequest, location: Location, base: Dataset | None
) -> ImportResult:
    old = base.manifest if base else None
    history = SpellingHistory(old)
    events, preset = stage_events(space, request, history)
    skipped = drop_incomplete(events, request.skip_incomplete)
    load_known_nodes(space, base)
    events.restore_whole_ids(["src", "dst", "key"] if preset.key else ["src", "dst"], KNOWN_IDS)
    time = read_times(events, request.spelling, old.time if old else None)
    relations = stage_relations(space, request, preset, history)
    sort_events(space, has_relations=relations is not None)
    digest = appending.events_digest(space)
    if old:
        refuse_other_unit(events, old)
        appending.check_continues(events, digest, old)
    if not request.keep_stray_times:
        refuse_stray_times(events, time, old, is_counter=request.spelling.time_format == "number")

    sets = choose_node_sets(events, request, preset, base)
    widths = {
        "event": events.feature_width(),
        "node": describe_nodes(space, request, preset, sets, base, history),
    }
    arrays = _open_arrays(space, preset, widths, old)
    layout = _layout(time, sets, widths, arrays, preset, old)
    if old:
        appending.check_layout(layout, old)

    numbering.number_nodes(space, sets, base)
    numbering.number_texts(space, base)
    classes = numbering.number_classes(events, base)
    summary = _summarise(events, sets, skipped)
    if base:
        _warn_of_surprises(space, summary, base)
    with DatasetWriter(location, layout, old) as writer:
        output = Output(
            space, writer, layout, sets, arrays.get("event"), arrays.get("node"), preset.array_column
        )
        output.write(event_texts=relations or events)
        return ImportResult(
            writer.commit(classes, _record(request, events, preset, digest, summary, history)), summary
        )


def _open_arrays(
    space: Workspace, preset: Preset, widths: dict[str, int], old: Manifest | None
) -> dict[str, IndexedArray]:
    arrays = {}
    for owner, file in {"event": preset.event_array, "node": preset.node_array}.items():
        if file and preset.array_column == "vector":
            arrays[owner] = IndexedArray(space, file, np.float16)
        elif file:
            array = IndexedArray(space, file, np.float32)
            # DyGLib writes zeros where a dataset has no features.
            if array.is_all_zero() and not (old and getattr(old, f"{owner}_feature_width") == array.width):
                continue
            if widths[owner]:
                raise DataError(
                    f"{file.name} already gives the {owner}s features; move it away, or name none"
                )
            arrays[owner] = array
    return arrays


def _layout(
    time: TimeFormat,
    sets: NodeSets,
    widths: dict[str, int],
    arrays: dict[str, IndexedArray],
    preset: Preset,
    old: Manifest | None,
) -> Layout:
    values: dict[str, Any] = {
        "event_feature_width": widths["event"],
        "node_feature_width": widths["node"] or (old.node_feature_width if old else 0),
    }
    for owner, array in arrays.items():
        values[f"{owner}_{preset.array_column.removesuffix('s')}_width"] = array.width
    return Layout(time=time, bipartite=sets.bipartite, sides_inferred=sets.inferred, **values)


def _summarise(events: Staged, sets: NodeSets, skipped: int) -> ImportSummary:
    space = events.space
    count, loops, with_text = space.first(
        "SELECT count(*), count(*) FILTER (src = dst), count(text_key) FROM ordered"
    )
    nodes, nodes_with_text = space.first("SELECT count(*), count(text_key) FROM new_nodes")
    return ImportSummary(
        events=count,
        nodes=nodes,
        out_of_order=space.value("""SELECT count(*) FILTER (is_earlier)
            FROM (SELECT time < lag(time) OVER (ORDER BY row) AS is_earlier FROM times)"""),
        repeats=count - space.value("SELECT count(*) FROM (SELECT DISTINCT src, dst, time FROM ordered)"),
        self_loops=0 if sets.bipartite else loops,
        skipped=skipped,
        events_with_text=with_text,
        nodes_with_text=nodes_with_text,
        unused_columns=events.unused_columns(),
    )


def _warn_of_surprises(space: Workspace, summary: ImportSummary, base: Dataset) -> None:
    if repeats := appending.repeats_at_the_seam(space, base):
        log.warning(f"{repeats:,} events repeat the ends of one at the dataset's last time; they are kept")
    changed = space.value("""SELECT count(*) FROM (SELECT scope, id, text_key FROM described) described
        JOIN old_nodes USING (scope, id) LEFT JOIN texts ON texts.number = old_nodes.text
        WHERE described.text_key IS DISTINCT FROM texts.text_key""")
    if changed:
        log.warning(
            f"{changed:,} nodes already in the dataset keep their old text, on which past scores rest"
        )
    if not summary.events_with_text and base.manifest.history[-1].get("summary", {}).get("events_with_text"):
        log.warning("the dataset's events have text, and the appended ones have none")
    if base.manifest.classes and not space.value("SELECT count(label) FROM ordered"):
        log.warning("the dataset's events have labels, and the appended ones have none")


def _record(
    request: ImportRequest,
    events: Staged,
    preset: Preset,
    digest: str,
    summary: ImportSummary,
    history: SpellingHistory,
) -> dict[str, Any]:
    return {
        "command": "import",
        "layout": preset.name,
        "files": [part.label.rpartition("/")[2] for part in events.parts[:100]],
        "columns": asdict(request.columns),
        "spellings": history.records,
        "found": {key: events.fields[key].columns(events.parts[0])[0].name for key in ("src", "dst", "time")},
        "digest": digest,
        "summary": asdict(summary),
    }
