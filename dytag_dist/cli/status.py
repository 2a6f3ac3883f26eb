"""`dytag status`."""

import argparse
import json
from typing import Any

from dytag_dist.api.status import status
from dytag_dist.cli.summary import summary
from dytag_dist.experiments.reporting.tables import aligned

_TRIALS_SHOWN = 10
_STATES = {"stopped": "stopped; the command that began it continues it"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(reads=["run"])
    parser.add_argument("run", metavar="RUN", help="the folder or URL of a run, a study or a comparison")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    found = status(args.run)
    if args.json:
        print(json.dumps(found, indent=2))
    elif found["state"] == "starting":
        print("starting")
    elif found["kind"] == "comparison":
        print(f"comparison of {found['planned_runs']} runs: {_counts(found)}")
        print(_STATES.get(found["state"], found["state"]))
    else:
        print(f"{found['kind']} of {found['model']} on {found['data']}")
        print(_STATES.get(found["state"], found["state"]))
        print("\n".join(_study_lines(found) if found["kind"] == "study" else _run_lines(found)))


def _run_lines(run: dict[str, Any]) -> list[str]:
    if run["metrics"]:
        return [summary({**run["metrics"], "run": run["folder"]})]
    if not run["step"]:
        return ["no step is logged yet"]
    limit = f" of up to {run['max_steps']:,}" if run["max_steps"] else ""
    lines = [
        f"epoch {run['epoch']} of up to {run['epochs']}, step {run['step']:,}{limit}, loss {run['loss']:.4f}"
    ]
    for which in ("last", "best"):
        if entry := run[f"{which}_validation"]:
            lines.append(
                f"{which} validation: {run['metric']} {entry['value']:.4f} at step {entry['step']:,}"
            )
    return lines


def _study_lines(study: dict[str, Any]) -> list[str]:
    """The best trials, and every unfinished one."""
    trials = study["trials"]
    lines = [f"{len(trials)} of {study['planned_trials']} trials" + (f": {_counts(study)}" if trials else "")]
    ranked = sorted(
        trials, key=lambda trial: (trial["number"] != study["best_trial"], -(trial["value"] or 0))
    )
    shown = [
        trial for place, trial in enumerate(ranked) if place < _TRIALS_SHOWN or trial["state"] == "unfinished"
    ]
    if shown:
        table = [["trial", "state", study["metric"], "steps", *shown[0]["params"], ""], *map(_row, shown)]
        lines += ["", *aligned(table, len(table[0]))]
    if study["winner"]:
        lines += ["", f"the winner's full run: {study['winner']['state']}", *_run_lines(study["winner"])]
    return lines


def _counts(found: dict[str, Any]) -> str:
    return ", ".join(f"{count} {state}" for state, count in found["counts"].items())


def _row(trial: dict[str, Any]) -> list[str]:
    value = "" if trial["value"] is None else f"{trial['value']:.4f}"
    params = [f"{each:.3g}" if isinstance(each, float) else str(each) for each in trial["params"].values()]
    return [str(trial["number"]), trial["state"], value, f"{trial['steps']:,}", *params, trial["note"][:80]]
