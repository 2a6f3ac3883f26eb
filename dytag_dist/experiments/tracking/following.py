"""Following a folder. Its `tracker.json` says how much has been sent, so a resumed job continues there."""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

from dytag_dist.config import Config
from dytag_dist.config.base import dotted
from dytag_dist.config.log import SUBMITTED
from dytag_dist.errors import Preempted
from dytag_dist.experiments.tracking.trackers import Status, Tracker, open_tracker
from dytag_dist.runs.run_folder import RunFolder
from dytag_dist.runs.stored import StoredRun
from dytag_dist.storage import Location

if TYPE_CHECKING:
    from dytag_dist.experiments.tuning.folder import StudyFolder

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
SECONDS_BETWEEN_UPDATES = 15.0
LAST_UPDATE_TIMEOUT_S = 120.0
_TIME_SHARE = 0.02  # of this process, so a long run's files are read less often
_SENT = "tracker.json"


def tracked_run(config: Config, run: RunFolder) -> AbstractContextManager[None]:
    """The caller holds the folder."""
    if not config.log.tracker:
        return nullcontext()
    if SUBMITTED in os.environ:
        config.log.require_lasting_store()
    if not StoredRun.read(run):  # these are of an attempt that is about to be replaced
        for file in (run.steps_file, run.validations_file, run.location / _SENT):
            file.remove()
    return _following(config, _RunFollower(config, run).update)


def tracked_study(config: Config, folder: "StudyFolder") -> AbstractContextManager[None]:
    """Each trial becomes a run of the tracker's when it has ended."""
    if not config.log.tracker:
        return nullcontext()
    if SUBMITTED in os.environ:
        config.log.require_lasting_store()
    sent, group = _Sent(config, folder.location), config.log.name or folder.location.name
    statuses: dict[str, Status] = {"complete": "FINISHED", "pruned": "KILLED", "failed": "FAILED"}
    if not folder.trials():
        (folder.location / _SENT).remove()

    def update(_: Status | None) -> None:
        for trial in folder.trials():
            if trial.state in statuses and trial.number not in sent.get("trials", []):
                tracker = open_tracker(config, f"{group}/trial-{trial.number}", None, group, trial.params)
                tracker.send(
                    [(count, {"trial/validation": value}) for count, value in enumerate(trial.curve, 1)]
                )
                figures = {"value": trial.value, "steps": trial.steps, "seconds": trial.seconds}
                tracker.close(statuses[trial.state], _numbers({"trial": figures}))
                sent.note(trials=[*sent.get("trials", []), trial.number])

    return _following(config, update)


class _RunFollower:
    def __init__(self, config: Config, run: RunFolder) -> None:
        self._config, self._run, self._sent = config, run, _Sent(config, run.location)
        self._tracker: Tracker | None = None

    def update(self, status: Status | None) -> None:
        config, run, sent = self._config, self._run, self._sent
        if self._tracker is None:
            self._tracker = open_tracker(config, config.log.name or _name(run), sent.get("id"))
            sent.note(id=self._tracker.id)
        steps = [(entry.pop("step"), entry) for entry in run.steps()]
        validations = [(entry["step"], entry["metrics"]) for entry in run.validations()]
        for kind, entries in {"train": steps, "validation": validations}.items():
            if rows := [
                (step, _numbers({kind: values})) for step, values in entries if step > sent.get(kind, 0)
            ]:
                self._tracker.send(rows)
                sent.note(**{kind: rows[-1][0]})
        if status:
            self._tracker.close(status, _numbers({"final": run.metrics() or {}}))


class _Sent:
    """What one tracker has had of a folder. Another tracker, store or project starts from nothing."""

    def __init__(self, config: Config, folder: Location) -> None:
        self._file = folder / _SENT
        self._header = {"format_version": FORMAT_VERSION, **config.log.model_dump(exclude={"name"})}

    def get(self, name: str, default: Any = None) -> Any:
        return self._values.get(name, default)

    def note(self, **values: Any) -> None:
        self._values.update(values)
        self._file.write_json(self._values)

    @cached_property
    def _values(self) -> dict[str, Any]:
        stored = self._file.read_json() if self._file.exists() else {}
        return stored if self._header.items() <= stored.items() else dict(self._header)


@contextmanager
def _following(config: Config, update: Callable[[Status | None], None]) -> Iterator[None]:
    """Calls `update` now and then, and a last time with how the block ended."""
    ended, status, told = threading.Event(), None, set()

    def follow() -> None:
        while True:
            began, last = time.monotonic(), status
            try:
                update(last)
            except Exception as error:
                if type(error) not in told:
                    logger.warning(
                        "metrics are not reaching %s: %s", config.log.tracker, _cause(config, error)
                    )
                told.add(type(error))
            if last:
                return
            ended.wait(min(600, max(SECONDS_BETWEEN_UPDATES, (time.monotonic() - began) / _TIME_SHARE)))

    thread = threading.Thread(target=follow, name="tracker", daemon=True)
    thread.start()
    try:
        yield
        status = "FINISHED"
    except BaseException as error:
        status = "KILLED" if isinstance(error, Preempted | KeyboardInterrupt) else "FAILED"
        raise
    finally:
        ended.set()
        thread.join(LAST_UPDATE_TIMEOUT_S if status == "FINISHED" else LAST_UPDATE_TIMEOUT_S / 8)
        if thread.is_alive():
            logger.warning(
                "%s has not taken the last metrics; the same command sends them", config.log.tracker
            )


def _name(run: RunFolder) -> str:
    """A study's winner goes by the study's name too."""
    *_, parent, name = run.location.url.split("/")
    return f"{parent}/{name}" if name == "best" else name


def _cause(config: Config, error: Exception) -> str:
    if isinstance(error, ImportError):
        return f"{error}; install dytag-dist[{config.log.tracker}]"
    text = str(error).strip().partition("\n")[0] or type(error).__name__
    return re.sub(r"(?<=://)\S*@", "", text)[:300]  # an address from the environment may hold a password


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in dotted(values, "/") if isinstance(value, int | float)}
