"""A trial's cost beyond its training, and a search against the full grid over three of MoMent's keys."""

import itertools
import json
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import optuna

from benchmarks.harness import DYTAG, Bench, Row, run_python
from dytag_dist.api.tuning import tune
from dytag_dist.config import Config, with_changes
from dytag_dist.config.tune import TuneConfig
from dytag_dist.distributed.control import Control
from dytag_dist.experiments.tuning.folder import StudyFolder, Trial, leader
from dytag_dist.experiments.tuning.space import Space
from dytag_dist.experiments.tuning.study import pruner
from dytag_dist.runs.resolving import resolve
from dytag_dist.runs.run_folder import RunFolder
from dytag_dist.training.worker import train_job

SPACE: dict[str, list[Any]] = {
    "model.alpha": [0.1, 0.3, 0.5],
    "model.dim": [32, 64, 128],
    "model.neighbors": [5, 10, 20],
}
EPOCHS = 8
TRIALS, REPLAYS = 9, 100
TOLERANCE, EPOCH_SHARE = 0.002, 0.25
FIXED = {
    "model": {"name": "moment", "token_dim": 32, "hidden": 64, "time_dim": 32},
    "train": {"epochs": EPOCHS, "patience": EPOCHS, "precision": "fp32"},
    "cluster": {"device": "cpu", "cpus_per_worker": 1},
}


def grid_curves(base: Config, file: Path) -> dict[str, list[float]]:
    """Validation AP after each epoch, for each point."""
    curves = json.loads(file.read_text()) if file.exists() else {}
    run = file.with_suffix(".run")
    for point in itertools.product(*SPACE.values()):
        if str(point) not in curves:
            shutil.rmtree(run, ignore_errors=True)
            changes = dict(zip(SPACE, point, strict=True)) | {"run.dir": str(run), "eval.test": False}
            train_job(resolve(with_changes(base, changes)).config, Control())
            curves[str(point)] = [entry["value"] for entry in RunFolder(str(run)).validations()]
            file.write_text(json.dumps(curves))
    shutil.rmtree(run, ignore_errors=True)
    return curves


def replay(curves: dict[str, list[float]], settings: TuneConfig) -> list[Trial]:
    space = Space(settings)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(direction="maximize", pruner=pruner(settings))
    for _ in range(settings.trials or 0):
        study.enqueue_trial(space.next_point(study.trials) or {})
        asked = study.ask(space.distributions)
        curve = curves[str(tuple(asked.params[key] for key in SPACE))]
        for count, value in enumerate(curve, 1):
            asked.report(value, count)
            if asked.should_prune():
                study.tell(asked, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(asked, max(curve))
    return [Trial.of(trial) for trial in study.trials]


def score(curves: dict[str, list[float]], trials: list[Trial]) -> tuple[float, float]:
    """The winner's AP below the grid's best, and the share of the grid's epochs that was trained."""
    winner = leader(trials)
    assert winner
    gap = max(map(max, curves.values())) - max(winner.curve)
    return gap, sum(len(trial.curve) for trial in trials) / sum(map(len, curves.values()))


def _study(config: Config) -> list[Trial]:
    tune(config)
    return StudyFolder(str(config.run.dir)).trials()


def _base(bench: Bench, dataset: str, settings: dict[str, Any]) -> Config:
    return bench.config(dataset, "moment", FIXED | {"tune": {"space": SPACE, "parallel": 1}} | settings)


def trial(bench: Bench) -> Iterator[Row]:
    """Seconds beyond the training steps, a checkpoint and a validation included."""
    brief = {"train.max_steps": 10, "eval.max_events": 1000, "eval.test": False}
    dataset = next(iter(bench.graphs.values()))
    search = {"tune.trials": 1 + bench.rounds, "tune.prune": False, "tune.max_events": 1000}
    first, *later = (
        each.seconds - (each.train_seconds or 0) for each in _study(_base(bench, dataset, brief | search))
    )
    alone = _base(bench, dataset, brief)
    seconds, _ = run_python(*DYTAG, "train", bench.config_file(alone))
    plain = ("a `dytag train` for each", seconds - RunFolder(str(alone.run.dir)).metrics()["train_seconds"])
    yield Row("trial overhead", statistics.median(later), "s", *plain)
    yield Row("trial overhead, the first of a process", first, "s", *plain)


def search(bench: Bench) -> Iterator[Row]:
    """The grid trains every point for all epochs. A trial's curve is the grid's, so a search can be replayed
    without training. With `--folder`, curves and studies are kept, and the same command continues."""
    for graph, dataset in bench.graphs.items():
        base = _base(bench, dataset, {"tune.trials": TRIALS})
        name = f"{graph}-{base.train.seed}"
        curves = grid_curves(base, bench.folder / f"grid-{name}.json")
        bests = sorted(map(max, curves.values()))
        yield Row(f"worst point of the grid: {graph}", 100 * bests[0], "AP × 100")
        yield Row(f"best point of the grid: {graph}", 100 * bests[-1], "AP × 100")
        yield Row(f"within {TOLERANCE} of it", sum(best >= bests[-1] - TOLERANCE for best in bests), "points")
        searches = (with_changes(base, {"tune.seed": seed}).tune for seed in range(REPLAYS))
        replays = [score(curves, replay(curves, each)) for each in searches]
        met = sum(gap <= TOLERANCE and share <= EPOCH_SHARE for gap, share in replays)
        yield Row(f"replays within {TOLERANCE}, with {EPOCH_SHARE:.0%} of the epochs", met, f"of {REPLAYS}")
        yield from _outcome("mean of the replays", *map(statistics.mean, zip(*replays, strict=True)))
        for seed in range(3):
            place = {"tune.seed": seed, "run.dir": str(bench.folder / f"study-{name}-{seed}")}
            trials = _study(with_changes(base, place))
            yield from _outcome(f"sampler seed {seed}", *score(curves, trials))
            for each in trials:
                if each.train_seconds:  # known only of those that ran to their end
                    yield Row(
                        f"  trial {each.number}, beyond its steps", each.seconds - each.train_seconds, "s"
                    )


def _outcome(title: str, gap: float, share: float) -> Iterator[Row]:
    yield Row(f"{title}: below the grid's best", gap, "AP")
    yield Row(f"{title}: share of its epochs", 100 * share, "%")
