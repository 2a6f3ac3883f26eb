"""One writer for a folder, on a local disk or in an object store.

The holder's file, `.claim-N`, is created exclusively and never rewritten. A successor creates `.claim-N+1`
and deletes it. So "my file is still there" means "I still hold the folder", which any process can ask.
"""

import json
import logging
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

from dytag_dist.errors import RunError, StorageError
from dytag_dist.storage import Location

logger = logging.getLogger(__name__)

BEAT_SECONDS = 3.0
LEASE_SECONDS = 30.0  # of silence, after which a holder on another machine counts as dead
RELEASE_SECONDS = 15.0  # then the command ends, and leaves its lease to be taken over
_ATTEMPTS = 5
_PREFIX = ".claim-"
_BEAT = f"{_PREFIX}beat"

Holders = dict[int, bytes]  # the lease files of a folder, by number


@dataclass(frozen=True)
class Lease:
    """Proof of holding a folder. It can be sent to workers."""

    folder: Location
    number: int
    content: bytes

    def is_held(self) -> bool:
        return _read(_file(self.folder, self.number)) == self.content

    def require(self) -> None:
        if not self.is_held():
            raise RunError(
                f"the lease on {self.folder} is gone, so this command stops writing to it: another command "
                "took the folder over, it was deleted, or it is a local path that the machines do not share"
            )


@contextmanager
def lease(location: Location) -> Iterator[Lease]:
    """Holds a folder, or raises `RunError` if a living process does. Meanwhile it has `.claim-*` files."""
    path = Path(location.url)
    made = [folder for folder in (path, *path.parents) if location.is_local and not os.path.lexists(folder)]
    try:
        held, done = _acquire(location), threading.Event()
        heartbeat = threading.Thread(target=_beat_until, args=(held, done), name="lease", daemon=True)
        heartbeat.start()
        try:
            yield held
        finally:
            done.set()
            heartbeat.join(RELEASE_SECONDS)
    finally:
        for folder in made:
            with suppress(OSError):  # it is not empty
                folder.rmdir()


def is_leased(folder: Location) -> bool:
    """Unlike a rival for the lease, this does not wait for a beat: it trusts the clocks."""
    holders = _holders(folder)
    if not holders:
        return False
    if _is_near(holder := _parse(holders[max(holders)])):
        return _lives(holder)
    for file in (folder / _BEAT, _file(folder, max(holders))):
        if file.exists():
            with file.access() as (fs, path):
                age = datetime.now(UTC) - fs.modified(path).astimezone(UTC)
            if age.total_seconds() < LEASE_SECONDS:
                return True
    return False


def _is_near(holder: dict[str, Any]) -> bool:
    return bool(holder.get("machine")) and holder["machine"] == _machine()


def _lives(holder: dict[str, Any]) -> bool:
    return _start_of(holder["pid"]) == holder["started"]


def _acquire(folder: Location) -> Lease:
    content = json.dumps({"format_version": 1, "token": uuid.uuid4().hex, **_this_process()}).encode()
    for _ in range(_ATTEMPTS):
        dead = _holders(folder)
        for number, theirs in dead.items():
            _outlive(Lease(folder, number, theirs))
        mine = Lease(folder, max(dead, default=0) + 1, content)
        _file(folder, mine.number).create_exclusively(content)
        # Read back, since a store may answer "exists" to a repeat of our own request.
        others = _holders(folder)
        if others.pop(mine.number, None) != content:
            continue
        if others.items() <= dead.items():
            for number in others:
                _file(folder, number).remove()
            return mine
        _file(folder, mine.number).remove()
    raise RunError(f"{folder} is in use by other commands that are just starting")


def _outlive(other: Lease) -> None:
    """Returns once the holder has gone, and raises as soon as it proves to be alive."""
    holder = _parse(other.content)
    if _lives(holder) if _is_near(holder) and holder["pid"] != os.getpid() else _beats(other):
        raise RunError(
            f"{other.folder} is in use by process {holder.get('pid')} on {holder.get('host')}; "
            "wait for it, stop it, or choose another folder"
        )


def _beats(other: Lease) -> bool:
    """Watches for a change, so the machines' clocks need not agree."""
    logger.info("%s is leased; waiting up to %g s for a sign of its holder", other.folder, LEASE_SECONDS)
    last, deadline = _read(other.folder / _BEAT), time.monotonic() + LEASE_SECONDS
    while other.is_held():
        expired = time.monotonic() > deadline
        if _read(other.folder / _BEAT) not in (last, None):
            return True
        if expired:
            break
        time.sleep(BEAT_SECONDS / 3)
    return False


def _beat_until(held: Lease, done: threading.Event) -> None:
    """Beats until `done`, then releases. It outlasts a store's outage, if the process does."""
    while True:
        releasing = done.wait(BEAT_SECONDS)
        try:
            if not held.is_held():
                return
            if releasing:
                (held.folder / _BEAT).remove()
                _file(held.folder, held.number).remove()
                return
            (held.folder / _BEAT).write_bytes(uuid.uuid4().hex.encode())
        except StorageError:
            time.sleep(BEAT_SECONDS * releasing)


def _holders(folder: Location) -> Holders:
    numbers = [int(found[1]) for name in folder.names() if (found := re.fullmatch(rf"\{_PREFIX}(\d+)", name))]
    return {number: content for number in numbers if (content := _read(_file(folder, number))) is not None}


def _file(folder: Location, number: int) -> Location:
    return folder / f"{_PREFIX}{number}"


def _read(file: Location) -> bytes | None:
    try:
        return file.read_bytes()
    except StorageError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            return None
        raise


def _parse(content: bytes) -> dict[str, Any]:
    try:
        return json.loads(content)
    except ValueError:  # without hard links, the file appears before its content
        return {}


def _this_process() -> dict[str, Any]:
    pid = os.getpid()
    return {"host": socket.gethostname(), "machine": _machine(), "pid": pid, "started": _start_of(pid)}


def _machine() -> str | None:
    """Equal for processes that can see each other. A host name is not: containers share and reuse them."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{Path('/proc/self/ns/pid').stat().st_ino}/{os.getuid()}"
    except OSError:
        return None


def _start_of(pid: int) -> int | None:
    """Hundredths of a second after boot, which tell a process from a later one with its number."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return round(100 * (process.create_time() - psutil.boot_time()))
    except psutil.NoSuchProcess:
        return None
