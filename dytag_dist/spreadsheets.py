"""CSV in which text stays text."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

# A spreadsheet runs text that starts so, quoted or not, unless an apostrophe leads.
FORMULA = r"^([\t\r]|\s*[=+\-@])"


def as_csv(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and re.match(FORMULA, cell) else cell
