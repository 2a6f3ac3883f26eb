"""A search in progress. Optuna's journal is its only lasting state, so it continues after any kill."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import optuna
from optuna.trial import TrialState

from dytag_dist.config.tune import LONGEST_GRACE, TuneConfig
from dytag_dist.distributed.control import Control
from dytag_dist.errors import ConfigError, DytagError, StorageError
from dytag_dist.experiments.tuning.folder import StudyFolder, Trial, leader
from dytag_dist.experiments.tuning.journal import Journal
from dytag_dist.experiments.tuning.plan import StudyPlan
from dytag_dist.runs.guarded import Guard, GuardedLocation
from dytag_dist.runs.lease import Lease
from dytag_dist.runs.stored import mention_newer_data
from dytag_dist.training.worker import train_job

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 10  # for validations, which a trial's own folder also holds
_SECONDS_BETWEEN_LINES = 30


class Study:
    """The jobs of a cluster's pool, keyed by trial number."""

    def __init__(self, plan: StudyPlan, held: Lease, control: Control) -> None:
        self.plan, self.settings, self._held, self._control = plan, plan.config.tune, held, control
        guard = Guard(held, plan.config.run.max_outage)
        self.folder = folder = StudyFolder(GuardedLocation(plan.folder.location.url, guard))
        if plan.has_begun():
            plan.require_resumable()
            mention_newer_data(folder.location, plan.dataset)
        else:
            for leftover in (folder.trial_runs, folder.table_file, folder.journal_file):
                leftover.remove()
        folder.begin(plan.config, plan.fingerprint, plan.first_format)
        self._journal = Journal(folder.journal_file)
        self._optuna = self._journal.study(pruner(self.settings))
        self._waiting = [trial.number for trial in self.trials() if trial.state == "unfinished"]
        self._running: dict[int, float] = {}  # with the time at which each trial's `seconds` were 0
        self._spent = self._optuna.user_attrs.get("seconds", 0.0)
        self._began: float | None = None
        self._saved = self._spoke = time.monotonic()

    def trials(self) -> list[Trial]:
        return [Trial.of(trial) for trial in self._optuna.get_trials(deepcopy=False)]

    @property
    def trials_left(self) -> int:
        unbegun = max(0, (self.settings.trials or 0) - len(self._optuna.get_trials(deepcopy=False)))
        return 0 if self._out_of_time() else unbegun + len(self._waiting)

    @property
    def trained_winner(self) -> int | None:
        """The trial whose full run `best` holds."""
        return self._optuna.user_attrs.get("winner")

    @trained_winner.setter
    def trained_winner(self, number: int) -> None:
        self._optuna.set_user_attr("winner", number)
        self._save()

    def next_job(self) -> tuple[int, Callable[[Control], Any]] | None:
        self._began = self._began or time.monotonic()
        while self.trials_left:
            number = self._waiting.pop(0) if self._waiting else self._ask()
            if number is None:
                break
            trial = self._trial(number)
            self._running[number] = time.monotonic() - trial.seconds
            try:
                config = self.plan.trial(trial.params, number)
            except ConfigError as error:
                self.failed(number, error)
                continue
            if all(self._validated(number, entry) for entry in self.folder.trial_run(number).validations()):
                self._save()
                return number, partial(train_job, config, lease=self._held, measure=False)
        return None

    def settings_of(self, key: int) -> dict[str, Any]:
        return self._trial(key).params

    def heard(self, key: int, message: dict[str, Any]) -> bool:
        return message["kind"] != "validation" or self._validated(key, message)

    def returned(self, key: int, value: dict[str, Any]) -> None:
        if self._trial(key).curve:
            self._end(key, TrialState.COMPLETE, train_seconds=value["train_seconds"])
        else:
            self._end(key, TrialState.FAIL, note="it ended before it validated; set a lower tune.every_steps")

    def failed(self, key: int, error: DytagError) -> None:
        if isinstance(error, StorageError):  # no fault of the trial's, which the same command continues
            raise error
        self._end(key, TrialState.FAIL, note=" ".join(str(error).split()))

    def should_stop(self) -> bool:
        if time.monotonic() - self._saved > 6 * _SECONDS_BETWEEN_SAVES:
            self._save()
        return self._control.should_stop() or self._out_of_time()

    def close(self) -> None:
        """At the time limit, a trial that has validated competes with what it has."""
        if self._out_of_time():
            for trial in self.trials():
                if trial.state == "unfinished" and trial.curve:
                    self._end(trial.number, TrialState.COMPLETE, note="cut short by tune.minutes")
        for number, since in self._running.items():
            self._handle(number).set_user_attr("seconds", time.monotonic() - since)
        self._spent, self._began = self._seconds(), None
        self._save()
        self.delete_losers()

    def _ask(self) -> int | None:
        point = self.plan.space.next_point(self._optuna.get_trials(deepcopy=False))
        if point is None:
            return None
        self._optuna.enqueue_trial(point)
        return self._optuna.ask(self.plan.space.distributions).number

    def _validated(self, number: int, entry: dict[str, Any]) -> bool:
        """Whether the trial goes on. One that has restarted may repeat a validation."""
        trial, handle = self._trial(number), self._handle(number)
        if entry["step"] <= trial.steps:
            return True
        handle.report(entry["value"], len(trial.curve) + 1)
        handle.set_user_attr("steps", entry["step"])
        handle.set_user_attr("epochs", entry["epoch"])
        # The defaults run to their end, so that no winner is worse than they are.
        if self._handle(number).should_prune() and (number or trial.params != self.plan.space.baseline):
            self._end(number, TrialState.PRUNED)
            return False
        if time.monotonic() - self._spoke > _SECONDS_BETWEEN_LINES:
            self._say(number, "running")
        if not trial.curve or time.monotonic() - self._saved > _SECONDS_BETWEEN_SAVES:
            self._save()
        return True

    def _end(self, number: int, state: TrialState, **about: Any) -> None:
        if number in self._running:
            about["seconds"] = time.monotonic() - self._running.pop(number)
        for name, value in about.items():
            self._handle(number).set_user_attr(name, value)
        self._optuna.tell(number, self._trial(number).value if state == TrialState.COMPLETE else None, state)
        self._save()
        self._say(number, self._trial(number).state)
        with suppress(StorageError):  # its workers may still be writing; a later call finishes the job
            self.delete_losers()

    def delete_losers(self) -> None:
        trials = self.trials()
        best = leader(trials)
        kept = [trial for trial in trials if trial.state == "unfinished" or trial is best]
        for name in set(self.folder.trial_runs.names()) - {str(trial.number) for trial in kept}:
            (self.folder.trial_runs / name).remove()

    def _save(self) -> None:
        self._optuna.set_user_attr("seconds", self._seconds())
        self._journal.save()
        self.folder.write_table(self.trials(), list(self.plan.space.distributions))
        self._saved = time.monotonic()

    def _say(self, number: int, state: str) -> None:
        trial, self._spoke = self._trial(number), time.monotonic()
        figure = f", {trial.value:.4f} within {trial.steps:,} steps" if trial.curve else ""
        note = f": {trial.note}" if trial.note else ""
        level = logging.WARNING if state == "failed" else logging.INFO
        logger.log(level, "trial %d %s%s (%s)%s", number, state, figure, trial.settings, note)

    def _trial(self, number: int) -> Trial:
        return Trial.of(self._optuna.get_trials(deepcopy=False)[number])

    def _handle(self, number: int) -> optuna.Trial:
        """The journal holds one study, so a trial's number is also its id."""
        return optuna.Trial(self._optuna, number)

    def _seconds(self) -> float:
        return self._spent + (time.monotonic() - self._began if self._began else 0)

    def _out_of_time(self) -> bool:
        return self.settings.minutes is not None and self._seconds() >= 60 * self.settings.minutes


def pruner(settings: TuneConfig) -> optuna.pruners.BasePruner:
    """It counts validations, and keeps what it knows in the journal."""
    if not settings.prune:
        return optuna.pruners.NopPruner()
    return optuna.pruners.SuccessiveHalvingPruner(settings.grace or LONGEST_GRACE, settings.reduction)
