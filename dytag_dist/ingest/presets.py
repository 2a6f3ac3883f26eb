"""The research layouts that need no options: DTGB folders, and DyGLib and JODIE files."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from dytag_dist.data.manifest import Manifest
from dytag_dist.errors import DataError
from dytag_dist.ingest.csv_part import FEATURE_LIST
from dytag_dist.ingest.database import BATCH_ROWS, ScratchDatabase
from dytag_dist.ingest.options import EventColumns, ImportRequest, NodeFile
from dytag_dist.ingest.part import Part, plain
from dytag_dist.ingest.sources import local_copy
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
    arrays: Mapping[str, Location | None] = field(default_factory=dict)  # of the `event`s and the `node`s


def events_source(request: ImportRequest) -> ImportRequest:
    """A DTGB or DyGLib folder stands for its event file."""
    if not isinstance(request.source, str | Path):
        return request
    with (folder := Location(request.source)).access() as (fs, path):
        names = [] if fs.isfile(path) or not fs.isdir(path) else folder.names()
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


def _numbered_layout(request: ImportRequest, names: list[str], columns: EventColumns) -> Preset:
    """Both layouts number all nodes in one series."""
    url = Location(request.source).url if isinstance(request.source, str | Path) else ""
    folder, _, name = url.rpartition("/")
    stem = re.sub(r"\.csv(\.\w+)?$", "", name)
    siblings = Location(folder or "/").names() if stem.startswith(("edge_list", "ml_")) else []

    def beside(*found: str) -> Location | None:
        return next((Location(f"{folder}/{name}") for name in found if name in siblings), None)

    numbered = Preset("dyglib", columns, bipartite=False, key="idx" if "idx" in names else None)
    if "r" in names and stem.startswith("edge_list"):
        entities, relations = (beside(*_csv_named(f"{of}_text", siblings)) for of in ("entity", "relation"))
        nodes = NodeFile(entities.url, "i", ["text"]) if entities else None
        arrays = {"event": beside("r_feat.npy"), "node": beside("e_feat.npy")}
        return replace(numbered, name="dtgb", key="r", entities=nodes, relations=relations, arrays=arrays)
    if stem.startswith("ml_"):
        return replace(numbered, arrays={"event": beside(f"{stem}.npy"), "node": beside(f"{stem}_node.npy")})
    return numbered if numbered.key else Preset(columns=columns)


def _csv_named(stem: str, names: list[str]) -> list[str]:
    return [name for name in names if re.fullmatch(rf"{stem}\.csv(\.(gz|bz2|xz|zst|zip))?", name)]


class IndexedArray:
    """A `.npy` file with a row for each id: encoded text in DTGB, and numeric features in DyGLib."""

    def __init__(self, db: ScratchDatabase, file: Location, owner: str, is_text: bool) -> None:
        self._column, self._dtype = ("vector", "float16") if is_text else ("features", "float32")
        self.width_key = f"{owner}_{self._column.removesuffix('s')}_width"  # in the manifest
        self._file, self._path = file, local_copy(file, db.scratch_file())
        try:
            array = self._mapped()
        except (ValueError, EOFError) as error:
            raise DataError(f"{file} is not a complete .npy array of numbers: {error}") from None
        if array.ndim != 2 or array.dtype.kind not in "fiub" or not array.size:
            raise DataError(f"{file} must hold a row of numbers for each id, not {array.dtype}{array.shape}")
        self.rows, self.width = array.shape

    def is_all_zero(self) -> bool:
        starts = range(0, self.rows, BATCH_ROWS)
        return not any(self._mapped()[start : start + BATCH_ROWS].any() for start in starts)

    def take(self, ids: pa.Array) -> dict[str, np.ndarray]:
        for text in (texts := ids.to_pylist()):
            if not (text and text.isdecimal() and int(text) < self.rows):
                raise DataError(f"{self._file} has {self.rows} rows from 0, and none for the id {text!r}")
        with np.errstate(over="ignore"):
            vectors = np.asarray(self._mapped()[list(map(int, texts))]).astype(self._dtype)
        if not (is_finite := np.isfinite(vectors).all(axis=1)).all():
            problem = f"a value is not finite, or is beyond ±{np.finfo(self._dtype).max:.5g}"
            raise DataError(f"{self._file}, row {texts[is_finite.argmin()]}: {problem}; mend or rescale it")
        return {self._column: vectors}

    def _mapped(self) -> np.ndarray:
        """Mapped afresh for each use, so that the pages read so far do not stay with the process."""
        return np.lib.format.open_memmap(self._path, mode="r")


def open_arrays(
    db: ScratchDatabase, preset: Preset, widths: Mapping[str, int], base: Manifest | None
) -> dict[str, IndexedArray]:
    """`widths` are those of the features that the user has named."""
    arrays = {}
    for owner, file in preset.arrays.items():
        if not file:
            continue
        array = IndexedArray(db, file, owner, is_text=preset.name == "dtgb")
        is_needed = preset.name == "dtgb" or getattr(base, array.width_key, 0) == array.width
        if not is_needed and array.is_all_zero():  # as DyGLib writes where a dataset has no features
            continue
        if widths.get(array.width_key):
            raise DataError(f"{file.name} already gives the {owner}s features; move it away, or name none")
        arrays[owner] = array
    return arrays
