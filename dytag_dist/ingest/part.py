"""One file or data frame, as named columns."""

import difflib
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple

from dytag_dist.errors import DataError
from dytag_dist.ingest.database import ScratchDatabase
from dytag_dist.ingest.options import Hints

Kind = Literal["text", "number", "json", "numbers"]  # VARCHAR, VARCHAR, JSON or FLOAT[]


def plain(name: str) -> str:
    """`User ID`, `user_id`, `# user_id` and `userId` are one name."""
    return re.sub(r"^#|[\s_\-\ufeff]", "", unicodedata.normalize("NFKC", name).casefold())


def cut(text: str, length: int = 60) -> str:
    return text if len(text) <= length else text[:length] + "…"


def listed(names: Sequence[str]) -> str:
    return cut(", ".join(repr(cut(name, 40)) for name in names), 400)


class Column(NamedTuple):
    name: str
    position: int
    kind: Kind
    path: tuple[str, ...] = ()  # to a field inside it


class Part(ABC):
    names: list[str]
    has_nested_fields = True
    advice = "name one of those"

    def __init__(self, db: ScratchDatabase, label: str, hints: Hints) -> None:
        self.db, self.label, self.hints = db, label, hints

    @abstractmethod
    def kind(self, position: int) -> Kind: ...

    @abstractmethod
    def feed(self, columns: Sequence[Column], sql: str) -> None:
        """Runs the statement over the rows in order, as `cells`, which has `blank`, and `c0`, `c1`, ..."""

    def place(self, row: int) -> str:
        """Where the user finds the row, which counts from 0."""
        return f"row {row + 1}"

    def decimal_mark(self, columns: Sequence[Column]) -> str | None:
        """For these columns' numbers, where they are given as text and the user names no mark."""
        return None

    def find(self, name: str) -> Column | None:
        matches = [index for index, own in enumerate(self.names) if own == name]
        matches = matches or [index for index, own in enumerate(self.names) if plain(own) == plain(name)]
        if len(matches) > 1:
            places = " and ".join(str(index + 1) for index in matches)
            raise DataError(f"{self.label}: columns {places} are all called {name!r}; rename all but one")
        if matches:
            return Column(self.names[matches[0]], matches[0], self.kind(matches[0]))
        outer, dot, inner = name.rpartition(".")
        if dot and self.has_nested_fields and (parent := self.find(outer)):
            return Column(name, parent.position, "json", (*parent.path, inner))
        return None

    def require(self, name: str) -> Column:
        if column := self.find(name):
            return column
        nearest = difflib.get_close_matches(name, self.names, n=1)
        advice = f"did you mean {nearest[0]!r}?" if nearest else self.advice
        raise DataError(f"{self.label} has no column {name!r}. It has {listed(self.names)}; {advice}")
