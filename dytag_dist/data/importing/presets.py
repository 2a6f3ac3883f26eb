"""The research layouts that need no options: DTGB folders, and DyGLib and JODIE files."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from dytag_dist.data.importing import files
from dytag_dist.data.importing.csv_part import FEATURE_LIST
from dytag_dist.data.importing.options import EventColumns, ImportRequest, NodeFile
from dytag_dist.data.importing.part import Part, plain
from dytag_dist.storage import Location

_JODIE_NAMES = ("user_id", "item_id", "timestamp", "state_label")
HEADER_NAMES = ("u", "i", "ts", "label", *_JODIE_NAMES)


@dataclass(frozen=True)
class Preset:
    """What a layout says, beyond the user's options."""

    name: str = "table"
    columns: EventColumns = field(default_factory=EventColumns)
    bipartite: bool | None = None
    key: str | None = None  # the event column that indexes relation texts and event arrays
    entities: NodeFile | None = None
    relations: Location | None = None
    event_array: Location | None = None
    node_array: Location | None = None

    @property
    def array_column(self) -> str:
        """DTGB's arrays are encoded text; DyGLib's are numeric features."""
        return "vector" if self.name == "dtgb" else "features"


def events_source(request: ImportRequest) -> ImportRequest:
    """A DTGB or DyGLib folder stands for its event file."""
    if not isinstance(request.source, str | Path) or not files.is_folder(folder := Location(request.source)):
        return request
    names = folder.names()
    found = _csv_named("edge_list", names) or _csv_named("ml_.+", names)
    return replace(request, source=(folder / found[0]).url) if len(found) == 1 else request


def recognise(request: ImportRequest, part: Part) -> Preset:
    given = request.columns
    names = [plain(name) for name in part.names]
    if {"u", "i", "ts"} <= set(names) and {plain(given.src or "u"), plain(given.dst or "i")} == {"u", "i"}:
        columns = EventColumns("u", "i", "ts", label="label" if "label" in names else None)
        return _numbered_layout(request, names, columns)
    features = [name for name in part.names if name.startswith(FEATURE_LIST)]
    if features or names[:4] == [plain(name) for name in _JODIE_NAMES]:
        src, dst, time, label = part.names[:4]
        columns = EventColumns(src, dst, time, label=label, features=features or part.names[4:])
        return Preset("jodie", columns, bipartite=True)
    return Preset()


def with_preset(given: EventColumns, preset: Preset) -> EventColumns:
    return replace(preset.columns, **{name: value for name, value in vars(given).items() if value})


def _numbered_layout(request: ImportRequest, names: list[str], columns: EventColumns) -> Preset:
    """Both layouts number all nodes in one series."""
    file = Location(request.source) if isinstance(request.source, str | Path) else None
    stem = re.sub(r"\.csv(\.\w+)?$", "", file.name) if file else ""
    folder = Location(file.url.rpartition("/")[0] or "/") if file else None
    is_dtgb = "r" in names and stem.startswith("edge_list")
    if not is_dtgb and not stem.startswith("ml_") and "idx" not in names:
        return Preset(columns=columns)
    siblings = folder.names() if folder and (is_dtgb or stem.startswith("ml_")) else []

    def beside(*found: str) -> Location | None:
        return next((folder / name for name in found if folder and name in siblings), None)

    if not is_dtgb:
        key = "idx" if "idx" in names else None
        return Preset(
            "dyglib",
            columns,
            False,
            key,
            event_array=beside(f"{stem}.npy"),
            node_array=beside(f"{stem}_node.npy"),
        )
    entities = beside(*_csv_named("entity_text", siblings))
    return Preset(
        "dtgb",
        columns,
        bipartite=False,
        key="r",
        entities=NodeFile(entities.url, "i", ["text"]) if entities else None,
        relations=beside(*_csv_named("relation_text", siblings)),
        event_array=beside("r_feat.npy"),
        node_array=beside("e_feat.npy"),
    )


def _csv_named(stem: str, names: list[str]) -> list[str]:
    return [name for name in names if re.fullmatch(rf"{stem}\.csv(\.(gz|bz2|xz|zst|zip))?", name)]
