"""How a dataset's earlier files were written, for reading its later ones."""

import re
from dataclasses import dataclass, replace
from typing import Any

from dytag_dist.data.importing.options import Spelling
from dytag_dist.data.manifest import Manifest

_NOT_CSV = re.compile(r"\.(parquet|json|jsonl|ndjson)(\.\w+)?$|^the data frame$")


@dataclass(frozen=True)
class Hints:
    """What the user says comes first, then what a file itself shows, then how earlier files were written."""

    given: Spelling
    earlier: Spelling
    unrecorded: bool = False  # an import by release 0.1.0 may have had options that `earlier` lacks


class SpellingHistory:
    """A spelling for each kind of file: `events`, `nodes` and `source_nodes`."""

    def __init__(self, manifest: Manifest | None) -> None:
        self.records: dict[str, dict[str, Any]] = {}
        self._unrecorded = False
        for made_by in manifest.history if manifest else ():
            self.records |= made_by.get("spellings", {})
            if "spellings" not in made_by and "headerless" in made_by:
                self.note("events", {"columns": made_by["headerless"] or None})
                self._unrecorded |= not all(map(_NOT_CSV.search, made_by["files"]))

    def hints(self, kind: str, given: Spelling) -> Hints:
        """A kind of file that is new to the dataset is taken to be written as its events are."""
        of_events = replace(Spelling(**self.records.get("events", {})), columns=())
        return Hints(given, replace(of_events, **self.records.get(kind, {})), self._unrecorded)

    def note(self, kind: str, options: dict[str, Any]) -> None:
        settled = {name: value for name, value in options.items() if value is not None}
        self.records[kind] = self.records.get(kind, {}) | settled
