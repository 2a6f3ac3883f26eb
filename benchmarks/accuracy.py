"""A model with its defaults, ranking the whole catalogue for every test event, beside the simple rules.

    python -m benchmarks.accuracy DATASET... [--seeds 0,1,2] [KEY=VALUE]...

Each run is a line of JSON: test figures × 100, and the CPU-seconds of `train` and of ranking the test period.
"""

import argparse
import json
import tempfile
from functools import partial
from typing import Any

import torch

import dytag_dist as dytag
from benchmarks.harness import timed
from dytag_dist.config import parse_overrides, with_changes
from dytag_dist.distributed.control import Control
from dytag_dist.distributed.coordinator import Coordinator
from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.runs.checkpoints import best_checkpoint
from dytag_dist.runs.run_folder import RunFolder
from dytag_dist.tasks.metrics import paired_difference
from dytag_dist.training.baselines import rule_findings
from dytag_dist.training.evaluator import Evaluator
from dytag_dist.training.workspace import open_workspace

MEASURES = ("ap", "mrr", "tgb_mrr", "hits@10")


def measure(dataset: str, seed: int, changes: dict[str, Any], folder: str) -> dict[str, Any]:
    """Unlike `dytag evaluate`, it spares the validation period, so it suits only models without memory."""
    config = dytag.make_config({"data.path": dataset, "run.dir": folder, "train.seed": seed} | changes)
    run, training = timed(partial(dytag.train, config))
    config = with_changes(run.config, {"eval.candidates": "all"})
    workspace = open_workspace(config, WorkerGroup.join(config.cluster.device))
    workspace.model.load_state_dict(best_checkpoint(RunFolder(folder)).weights())
    task, coordinator = workspace.task, Coordinator(Control(), workspace.group)
    rank = partial(Evaluator(workspace, coordinator).findings, "test", workspace.splits.periods["test"], None)
    found, ranking = timed(rank)
    rules = rule_findings(workspace, coordinator, "test", found)
    figures = {name: task.metrics(each)["transductive"] for name, each in {"model": found, **rules}.items()}
    best = max(rules, key=lambda rule: figures[rule]["mrr"])
    return {
        **{name: {key: round(100 * each[key], 2) for key in MEASURES} for name, each in figures.items()},
        "mrr_over_best_rule": paired_difference(task.terms(found)["mrr"], task.terms(rules[best])["mrr"]),
        "seconds": {"train": round(training), "rank": round(ranking)},
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="+", metavar="DATASET | KEY=VALUE")
    parser.add_argument("--seeds", type=lambda seeds: list(map(int, seeds.split(","))), default=[0, 1, 2])
    args = parser.parse_intermixed_args()
    changes = parse_overrides([word for word in args.words if "=" in word])
    torch.set_num_threads(1)
    for dataset in (word for word in args.words if "=" not in word):
        for seed in args.seeds:
            with tempfile.TemporaryDirectory() as folder:
                print(
                    json.dumps({"dataset": dataset, "seed": seed, **measure(dataset, seed, changes, folder)}),
                    flush=True,
                )


if __name__ == "__main__":
    main()
