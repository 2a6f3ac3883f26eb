"""The files of a study. Reading them needs neither Ray nor torch."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from optuna.trial import FrozenTrial

from dytag_dist.config import Config
from dytag_dist.experiments.tuning.journal import Journal
from dytag_dist.runs.folders import JobFolder
from dytag_dist.runs.run_folder import RunFolder
from dytag_dist.spreadsheets import as_csv
from dytag_dist.storage import Location

State = Literal["complete", "pruned", "failed", "unfinished"]
_STATES: dict[str, State] = {"COMPLETE": "complete", "PRUNED": "pruned", "FAIL": "failed"}


@dataclass(frozen=True)
class Trial:
    number: int
    state: State
    params: dict[str, Any]
    curve: list[float]  # the metric at each validation
    steps: int = 0  # at the last of them
    epochs: float = 0.0
    seconds: float = 0.0  # from being chosen to its end
    train_seconds: float | None = None  # of those, in training steps; known for trials that ran to their end
    note: str = ""

    @classmethod
    def of(cls, trial: FrozenTrial) -> Self:
        curve = [value for _, value in sorted(trial.intermediate_values.items())]
        about = {name: value for name, value in trial.user_attrs.items() if name in cls.__annotations__}
        return cls(trial.number, _STATES.get(trial.state.name, "unfinished"), trial.params, curve, **about)

    @property
    def value(self) -> float | None:
        return max(self.curve, default=None)

    @property
    def settings(self) -> str:
        """Rounded, for a log."""
        return " ".join(
            f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"
            for key, value in self.params.items()
        )


def leader(trials: list[Trial]) -> Trial | None:
    """The best complete trial, or failing that the best pruned one. Of equals, the first."""
    measured = [trial for trial in trials if trial.curve and trial.state in ("complete", "pruned")]
    return max(measured, key=lambda trial: (trial.state == "complete", trial.value), default=None)


class StudyFolder(JobFolder):
    """Its config is resolved, with the whole space. Trials and the winner are changes to it."""

    kind, format_version = "study", 2

    def __init__(self, url: str | Location) -> None:
        super().__init__(url)
        self.journal_file = self.location / "optuna.journal"
        self.table_file = self.location / "trials.csv"
        self.best_file = self.location / "best.yaml"
        self.result_file = self.location / "result.json"  # only while the study is finished
        self.trial_runs = self.location / "trials"
        self.best_run = self.location / "best"
        self.earlier_runs = self.location / "earlier"

    def first_format(self) -> int:
        """In which it began. Its later trials keep the defaults of that time."""
        marker = self.marker()
        return marker.get("first_format", marker["format_version"])

    def begin(self, config: Config, fingerprint: str, first_format: int) -> None:
        self.write_marker(fingerprint=fingerprint, first_format=first_format)
        self.write_config(config)

    def trials(self) -> list[Trial]:
        return [Trial.of(trial) for trial in Journal(self.journal_file).study().get_trials(deepcopy=False)]

    def result(self) -> dict[str, Any] | None:
        """The winner's `trial`, `params` and `value`, and as `metrics` the figures of its full run."""
        return self.result_file.read_json() if self.result_file.exists() else None

    def trial_run(self, number: int) -> RunFolder:
        return RunFolder(self.trial_runs / str(number))

    def write_table(self, trials: list[Trial], keys: list[str]) -> None:
        rows: list[list[Any]] = [["trial", "state", "value", *keys, "steps", "epochs", "seconds", "note"]]
        for trial in trials:
            spent = [trial.steps, round(trial.epochs, 3), round(trial.seconds, 1)]
            rows.append(
                [trial.number, trial.state, trial.value, *map(trial.params.get, keys), *spent, trial.note]
            )
        self.table_file.write_bytes(as_csv(rows).encode())
