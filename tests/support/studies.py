"""Tiny studies, and a stand-in for the cluster that runs their trials one by one in this process."""

from dytag_dist.api import tuning
from dytag_dist.config import Config, with_changes
from dytag_dist.distributed.control import Control
from dytag_dist.errors import DytagError, Preempted

RATES = [1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2]


def study_config(dataset, folder, changes=None, space=None):
    settings = {
        "data.path": str(dataset),
        "run.dir": str(folder),
        "model.name": "moment",
        "model": {"dim": 8, "token_dim": 4, "hidden": 8, "time_dim": 4, "neighbors": 4, "dropout": 0.0},
        "train": {"epochs": 4, "patience": 4, "batch_size": 64, "precision": "fp32"},
        "cluster.device": "cpu",
        "tune": {"space": {"train.lr": RATES} if space is None else space, "sampler": "grid", "grace": 1},
    }
    return with_changes(with_changes(Config(), settings), changes or {})


class Killed(BaseException):
    pass


class SerialPool(Control):
    """Notes each (trial, step) that validates, and can die in place of telling the study of the n-th."""

    def __init__(self, monkeypatch):
        self.validations, self.dies_at, self.on_validation = [], None, lambda: None
        self.adjust = lambda trial, value: value
        monkeypatch.setattr(tuning, "_search", self._search)

    def _search(self, study, _):
        self.study = study
        study.folder.result_file.remove()
        while not study.should_stop() and (found := study.next_job()):
            self.key, job = found
            self.abandoned = False
            try:
                value = job(self)
            except DytagError as error:
                if not self.abandoned:
                    study.failed(self.key, error)
            else:
                study.returned(self.key, value)

    def emit(self, message):
        if message["kind"] == "validation":
            self.validations.append((self.key, message["step"]))
            if len(self.validations) == self.dies_at:
                self.study.close = lambda: None
                raise Killed
            self.on_validation()
            message = message | {"value": self.adjust(self.key, message["value"])}
        if not self.study.heard(self.key, message) or self.study.should_stop():
            self.abandoned = True
            raise Preempted("abandoned")
