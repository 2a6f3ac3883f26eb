"""One file or data frame, as named columns."""

import difflib
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pyarrow as pa

from dytag_dist.data.importing.spellings import Hints
from dytag_dist.data.importing.workspace import Workspace
from dytag_dist.errors import DataError

Kind = Literal["text", "number", "json", "numbers"]  # VARCHAR, VARCHAR, JSON or FLOAT[]


def plain(name: str) -> str:
    """`User ID`, `user_id`, `# user_id` and `userId` are one name."""
    return re.sub(r"^#|[\s_\-\ufeff]", "", unicodedata.normalize("NFKC", name).casefold())


def cut(text: str, length: int = 60) -> str:
    return text if len(text) <= length else text[:length] + "…"


def listed(names: Sequence[str]) -> str:
    return cut(", ".join(repr(cut(name, 40)) for name in names), 400)


@dataclass(frozen=True)
class Column:
    name: str
    index: int
    path: tuple[str, ...] = ()  # to a field inside it


class Part(ABC):
    has_nested_fields = True

    def __init__(self, space: Workspace, label: str, names: Sequence[str]) -> None:
        self.space, self.label, self.names = space, label, list(names)
        self.shown: dict[str, Any] = {}  # the options of a `Spelling` that the content has settled

    @abstractmethod
    def kind(self, column: Column) -> Kind: ...

    @abstractmethod
    def read(self, columns: Sequence[Column], select: Callable[[str], str]) -> Iterator[pa.Table]:
        """The rows of `select(relation)`, in order. The relation has `blank`, and `c0`, `c1`, ..."""

    def place(self, row: int) -> str:
        """Where the user finds the row, which counts from 0."""
        return f"row {row + 1}"

    def decimal_mark(self, columns: Sequence[Column], hints: Hints) -> str | None:
        """For these columns' numbers, where they are given as text and the user names no mark."""
        return None

    def find(self, name: str) -> Column | None:
        matches = [index for index, own in enumerate(self.names) if own == name]
        matches = matches or [index for index, own in enumerate(self.names) if plain(own) == plain(name)]
        if len(matches) > 1:
            places = " and ".join(str(index + 1) for index in matches)
            raise DataError(f"{self.label}: columns {places} are all called {name!r}; rename all but one")
        if matches:
            return Column(self.names[matches[0]], matches[0])
        outer, dot, inner = name.rpartition(".")
        if dot and self.has_nested_fields and (parent := self.find(outer)):
            return Column(name, parent.index, (*parent.path, inner))
        return None

    def require(self, name: str) -> Column:
        if column := self.find(name):
            return column
        nearest = difflib.get_close_matches(name, self.names, n=1)
        advice = f"did you mean {nearest[0]!r}?" if nearest else self.advice()
        raise DataError(f"{self.label} has no column {name!r}. It has {self.listing()}; {advice}")

    def listing(self) -> str:
        return listed(self.names)

    def advice(self) -> str:
        return "name one of those"
