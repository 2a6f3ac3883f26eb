"""Making and describing datasets."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from dytag_dist.data.dataset import Dataset
from dytag_dist.errors import DataError
from dytag_dist.ingest.options import EventColumns, ImportRequest, NodeFile, Source, Spelling

if TYPE_CHECKING:
    from dytag_dist.ingest.importer import ImportResult

Names = str | Sequence[str]


def import_dataset(
    source: Source,
    dataset: str | Path,
    *,
    src: str | None = None,
    dst: str | None = None,
    time: str | None = None,
    text: Names = (),
    label: str | None = None,
    features: Names = (),
    bipartite: bool | None = None,
    nodes: "Source | None" = None,
    node_id: str | None = None,
    node_text: Names = (),
    node_features: Names = (),
    node_columns: Sequence[str] = (),
    source_nodes: "Source | None" = None,
    source_id: str | None = None,
    source_text: Names = (),
    source_features: Names = (),
    source_columns: Sequence[str] = (),
    append: bool = False,
    skip_incomplete: bool = False,
    keep_stray_times: bool = False,
    columns: Sequence[str] = (),
    encoding: str | None = None,
    delimiter: str | None = None,
    quotes: bool | None = None,
    decimal: Literal[".", ","] | None = None,
    time_format: str | None = None,
    day_first: bool | None = None,
) -> "ImportResult":
    """Turns a table of events into a dataset, or appends it to one.

    Args:
        source: A CSV, JSON Lines or Parquet file, a folder or glob of them, a DTGB folder, a pandas
            DataFrame or an Arrow table. Paths may be fsspec URLs.
        dataset: A folder or URL that holds nothing yet or, with `append`, the dataset.
        src, dst, time: The columns of each event's ends and time. Not needed where they have those names,
            nor for DTGB, DyGLib and JODIE files.
        text: Columns that are joined into the event's text. `a.b` names a nested field.
        label: The column of the event's class.
        features: Columns of numbers, or of lists of numbers.
        bipartite: Whether an id in `src` and the same id in `dst` are different nodes. Needed where the
            data does not settle it.
        nodes, node_id, node_text, node_features, node_columns: A table that describes nodes, and its
            columns. With `bipartite=True` it describes the destinations.
        source_nodes, source_id, source_text, source_features, source_columns: The same for the sources of a
            bipartite graph.
        append: Add later events as the dataset's next version.
        skip_incomplete: Leave out rows that lack an end or a time, in place of failing.
        keep_stray_times: Accept times that lie far from all others, as placeholders do.
        columns: The column names of a file that has no header.
        encoding, delimiter, quotes, decimal: How a text file is written. Appends remember these.
        time_format: A strptime pattern, "excel" for serial dates, or "number" for counters like either.
        day_first: How to read 01/02/2024, where no row settles it.

    Returns:
        The new version as `.dataset`, and counts of what was read as `.summary`.

    Raises:
        DataError: The input is malformed or ambiguous. Nothing has changed.
        StorageError: A path cannot be read or written. Nothing has changed.
    """
    from dytag_dist.ingest.importer import run_import

    request = ImportRequest(
        source,
        EventColumns(src, dst, time, _listed(text), label, _listed(features)),
        Spelling(columns, encoding, delimiter, quotes, decimal, time_format, day_first),
        bipartite,
        _node_file("--nodes", nodes, node_id, node_text, node_features, node_columns),
        _node_file("--source-nodes", source_nodes, source_id, source_text, source_features, source_columns),
        skip_incomplete,
        append,
        keep_stray_times,
    )
    return run_import(request, dataset)


def dataset_info(dataset: str | Path, version: int | None = None) -> dict[str, Any]:
    """The counts and shape of a dataset's newest version, or of the given one, as plain JSON values."""
    opened = Dataset.open(dataset, version)
    manifest = opened.manifest
    time = manifest.time
    first, last = (
        time.show(t) if time.unit or time.decimals else t for t in (manifest.first_time, manifest.last_time)
    )
    return {
        "events": manifest.events,
        "nodes": manifest.nodes,
        "timestamps": manifest.timestamps,
        "classes": len(manifest.classes),
        "class_names": list(manifest.classes),
        "texts": manifest.texts,
        "idle_nodes": manifest.rows("idle_nodes"),
        "bipartite": manifest.bipartite,
        "first_time": first,
        "last_time": last,
        "event_feature_width": manifest.event_feature_width,
        "node_feature_width": manifest.node_feature_width,
        "event_vector_width": manifest.event_vector_width,
        "node_vector_width": manifest.node_vector_width,
        "version": manifest.version,
        "fingerprint": manifest.fingerprint,
    }


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _node_file(
    option: str,
    source: "Source | None",
    id_column: str | None,
    text: Names,
    features: Names,
    columns: Sequence[str],
) -> NodeFile | None:
    if source is not None:
        return NodeFile(source, id_column, _listed(text), _listed(features), columns)
    if id_column or text or features or columns:
        raise DataError(f"columns of a node file are named, but not the file; give it with {option}")
    return None
