"""How far a job has come, from its folder alone. Neither torch nor Ray is imported."""

import json
import os
from collections import Counter
from dataclasses import asdict
from typing import Any

from dytag_dist.errors import RunError
from dytag_dist.experiments.comparing.results import ComparisonFolder
from dytag_dist.runs.folders import folder_kind
from dytag_dist.runs.lease import is_leased
from dytag_dist.runs.run_folder import RunFolder
from dytag_dist.storage import Location

_TAIL_BYTES = 4096


def status(run: str) -> dict[str, Any]:
    """`kind` is "run", "study" or "comparison". `state` is "starting", "running", "stopped" or "finished"."""
    location = Location(run)
    is_held = is_leased(location)  # before the listing, or an ending run would seem stopped
    match folder_kind(location) if (location / "config.yaml").exists() else None:
        case "study":
            return _study_status(location, is_held)
        case "run":
            return _run_status(RunFolder(location), is_held)
        case "comparison":
            return _comparison_status(ComparisonFolder(location), is_held)
    if is_held:
        return {"kind": "run", "folder": location.url, "state": "starting"}
    raise RunError(f"there is no run, study or comparison at {location}")


def _run_status(run: RunFolder, is_held: bool) -> dict[str, Any]:
    config, metrics, validations = run.config(), run.metrics(), run.validations()
    last = _last_line(run.steps_file)
    return {
        "kind": "run",
        "folder": run.location.url,
        "state": _state(bool(metrics), is_held),
        "model": config.model.name,
        "data": config.data.path,
        "step": last.get("step", 0),
        "max_steps": config.train.max_steps,
        "epoch": last.get("epoch", 0),
        "epochs": config.train.epochs,
        "loss": last.get("loss"),
        "metric": config.eval.metric,
        "last_validation": validations[-1] if validations else None,
        "best_validation": max(validations, key=lambda entry: entry["value"], default=None),
        "metrics": metrics,
    }


def _study_status(location: Location, is_held: bool) -> dict[str, Any]:
    from dytag_dist.experiments.tuning.folder import StudyFolder, leader

    folder = StudyFolder(location)
    config, trials, result = folder.config(), folder.trials(), folder.result()
    best, winner = leader(trials), RunFolder(folder.best_run)
    return {
        "kind": "study",
        "folder": location.url,
        "state": _state(bool(result), is_held),
        "model": config.model.name,
        "data": config.data.path,
        "metric": config.eval.metric,
        "planned_trials": config.tune.trials,
        "counts": dict(Counter(trial.state for trial in trials)),
        "best_trial": best.number if best else None,
        "trials": [asdict(trial) | {"value": trial.value} for trial in trials],
        "winner": _run_status(winner, is_leased(winner.location)) if winner.exists() else None,
    }


def _comparison_status(folder: ComparisonFolder, is_held: bool) -> dict[str, Any]:
    runs = {cell.folder: cell for cell in folder.read().cells}.values()
    counts = Counter(
        "failed" if cell.error else "finished" if cell.figures else "unfinished" for cell in runs
    )
    return {
        "kind": "comparison",
        "folder": folder.location.url,
        "state": _state(counts["finished"] == len(runs), is_held),
        "planned_runs": len(runs),
        "counts": dict(counts),
    }


def _state(is_finished: bool, is_held: bool) -> str:
    return "finished" if is_finished else "running" if is_held else "stopped"


def _last_line(file: Location) -> dict[str, Any]:
    if not file.exists():
        return {}
    with file.open() as opened:
        opened.seek(max(0, opened.seek(0, os.SEEK_END) - _TAIL_BYTES))
        lines = opened.read().split(b"\n")[:-1]
    return json.loads(lines[-1]) if lines else {}
