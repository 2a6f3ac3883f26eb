"""A search against the full grid over MoMent's α, size and neighbours, and a trial's cost beyond training.

    python -m benchmarks.tuning DATASET FOLDER [--seeds 0 1 2] [--train-seed 0] [--replays 100]

The grid trains every point for all epochs, in this process. Then a real study runs for each of the sampler's
seeds, one trial at a time. A trial's curve is the grid's, so searches can also be replayed without training.
Curves and studies stay in FOLDER, and the same command continues.
"""

import argparse
import itertools
import json
import shutil
import statistics
from pathlib import Path
from typing import Any

import optuna

from dytag_dist.api.tuning import tune
from dytag_dist.config import Config, with_changes
from dytag_dist.config.tune import TuneConfig
from dytag_dist.training.control import Control
from dytag_dist.training.jobs import train_job
from dytag_dist.training.resolving import resolve
from dytag_dist.training.run_folder import RunFolder
from dytag_dist.tuning.folder import StudyFolder, Trial, leader
from dytag_dist.tuning.space import Space
from dytag_dist.tuning.study import pruner

SPACE: dict[str, list[Any]] = {
    "model.alpha": [0.1, 0.3, 0.5],
    "model.dim": [32, 64, 128],
    "model.neighbors": [5, 10, 20],
}
EPOCHS = 8
TRIALS = 9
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
            train_job(resolve(with_changes(base, changes)), Control())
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
        trial = study.ask(space.distributions)
        curve = curves[str(tuple(trial.params[key] for key in SPACE))]
        for count, value in enumerate(curve, 1):
            trial.report(value, count)
            if trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, max(curve))
    return [Trial.of(trial) for trial in study.trials]


def score(curves: dict[str, list[float]], trials: list[Trial]) -> tuple[float, float]:
    """The winner's AP below the grid's best, and the share of the grid's epochs that was trained."""
    winner = leader(trials)
    assert winner
    gap = max(map(max, curves.values())) - max(winner.curve)
    return gap, sum(len(trial.curve) for trial in trials) / sum(map(len, curves.values()))


def report_study(curves: dict[str, list[float]], config: Config) -> None:
    tune(config)
    trials = StudyFolder(str(config.run.dir)).trials()
    gap, share = score(curves, trials)
    print(f"seed {config.tune.seed}: {gap:.4f} below the grid, with {share:.1%} of its epochs")
    # The first trial also waits for its process. Only trials that ran to their end know their training time.
    beyond = [trial.seconds - trial.train_seconds for trial in trials[1:] if trial.train_seconds]
    print("  seconds beyond training steps, validation included:", *(f"{each:.1f}" for each in beyond))
    print(f"  the first trial, with its process: {trials[0].seconds - (trials[0].train_seconds or 0):.1f}")
    print("  equal to its replay:", score(curves, replay(curves, config.tune)) == (gap, share), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--train-seed", type=int, default=0)
    parser.add_argument("--replays", type=int, default=100)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    search = {"space": SPACE, "trials": TRIALS, "parallel": 1}
    settings = {"data.path": args.dataset, "train.seed": args.train_seed, "tune": search}
    base = with_changes(Config(), FIXED | settings)
    curves = grid_curves(base, args.folder / f"grid-{args.train_seed}.json")
    bests = sorted(map(max, curves.values()))
    near = sum(best >= bests[-1] - TOLERANCE for best in bests)
    print(f"grid: {len(bests)} points, AP {bests[0]:.4f} to {bests[-1]:.4f}, {near} within {TOLERANCE}")
    if args.replays:
        searches = (with_changes(base, {"tune.seed": seed}).tune for seed in range(args.replays))
        gaps, shares = zip(*(score(curves, replay(curves, each)) for each in searches), strict=True)
        met = sum(gap <= TOLERANCE and share <= EPOCH_SHARE for gap, share in zip(gaps, shares, strict=True))
        print(
            f"{args.replays} replays: on average {statistics.mean(gaps):.4f} below the grid, with "
            f"{statistics.mean(shares):.1%} of its epochs; {met} within {TOLERANCE} and {EPOCH_SHARE:.0%}"
        )
    for seed in args.seeds:
        folder = args.folder / f"study-{args.train_seed}-{seed}"
        report_study(curves, with_changes(base, {"tune.seed": seed, "run.dir": str(folder)}))


if __name__ == "__main__":
    main()
