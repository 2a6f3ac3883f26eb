"""The JSON files that make a stored thing visible, and say which version of its format it has."""

from typing import Any

from dytag_dist.errors import DytagError
from dytag_dist.storage import Location


def read_marker(file: Location, newest: int, error: type[DytagError]) -> dict[str, Any] | None:
    """None if it is damaged. Raises `error` if its `format_version` is above `newest`."""
    try:
        values = file.read_json()
        is_newer = values["format_version"] > newest
    except (ValueError, KeyError, TypeError):
        return None
    if is_newer:
        raise error(f"{file} was written by a newer dytag-dist; upgrade to open it")
    return values
