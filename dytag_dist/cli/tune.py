import argparse

import dytag_dist
from dytag_dist.cli.arguments import add_training_arguments, config_from
from dytag_dist.cli.summary import summary

add_arguments = add_training_arguments


def run(args: argparse.Namespace) -> None:
    config = config_from(args)
    result = dytag_dist.tune(config)
    folder = dytag_dist.StudyFolder(result["study"])
    print(f"trial {result['trial']} won:", *(f"{key}={value}" for key, value in result["params"].items()))
    print(summary({**result["metrics"], "run": folder.best_run}))
    print(f"its config: {folder.best_file}\nall trials: {folder.table_file}")
