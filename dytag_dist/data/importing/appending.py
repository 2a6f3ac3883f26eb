"""What an append takes from the dataset, and must agree with."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from dytag_dist.data.dataset import Dataset
from dytag_dist.data.importing.options import EventColumns, ImportRequest
from dytag_dist.data.importing.staging import Staged
from dytag_dist.data.importing.workspace import Workspace
from dytag_dist.data.manifest import Layout, Manifest
from dytag_dist.errors import DataError


def with_earlier_columns(request: ImportRequest, base: Manifest) -> ImportRequest:
    """An append that names no column reads the same ones as the last import."""
    last = base.history[-1]
    if any(vars(request.columns).values()) or "columns" not in last:
        return request
    return replace(request, columns=EventColumns(**last["columns"]))


def events_digest(space: Workspace) -> str:
    """The same for the same events, whatever their order and the file's format.

    Only those at the last time are hashed: a file with others is refused anyway, as starting too early.
    """
    count, first = space.first("SELECT count(*), min(time) FROM ordered")
    event = "concat_ws(chr(0), src, dst, time, label, key, text_key)"
    last = space.value(f"""SELECT sum(md5_number_lower({event}))
        FROM ordered WHERE time = (SELECT max(time) FROM ordered)""")
    return f"{count}:{first}:{last}"


def check_continues(events: Staged, digest: str, base: Manifest) -> None:
    for version, made_by in enumerate(base.history, 1):
        if made_by.get("digest") == digest:
            raise DataError(
                f"the events of {events.parts[0].label} are in the dataset since version {version}"
            )
    events.refuse(
        "time",
        f"time < '{base.last_time!r}'::{'DOUBLE' if isinstance(base.last_time, float) else 'BIGINT'}",
        f"{{}} is before the dataset's end, {base.time.show(base.last_time)}; an append takes later events "
        "only, so remove the earlier ones or import everything at once",
        rows="times",
    )


def check_layout(layout: Layout, base: Manifest) -> None:
    for name in ("event_feature_width", "node_feature_width", "event_vector_width", "node_vector_width"):
        old, new = getattr(base, name), getattr(layout, name)
        if old != new:
            what = name.removesuffix("_width").replace("_", " ")
            raise DataError(f"the dataset's {what}s have {old} numbers each, and those to append have {new}")
    if layout.time.dtype != base.time.dtype and max(abs(base.first_time), abs(base.last_time)) > 2**53:
        raise DataError("the dataset's times are too large to be mixed with fractions; round the new ones")


def repeats_at_the_seam(space: Workspace, base: Dataset) -> int:
    """New events with the ends and time of one in the dataset: the sign of two exports that overlap."""
    last = base.manifest.last_time
    if space.value("SELECT min(time) FROM ordered") != last:
        return 0
    tail: list[pa.Table] = []
    for shard in reversed(base.manifest.shards["events"]):
        rows = base.read_shard("events", shard, ["src", "dst", "time"])
        tail.append(rows.filter(pc.equal(rows["time"], last)))
        if len(tail[-1]) < len(rows):
            break
    space.run("CREATE TABLE seam (src VARCHAR, dst VARCHAR)")
    ids = """SELECT s.id, d.id FROM piece
        JOIN known_nodes s ON s.number = src JOIN known_nodes d ON d.number = dst"""
    space.insert("seam", ids, tail)
    return int(
        space.value("""SELECT count(*) FROM ordered SEMI JOIN seam USING (src, dst)
            WHERE time = (SELECT min(time) FROM ordered)""")
    )
