import argparse

from dytag_dist.cli.arguments import add_training_arguments, config_from
from dytag_dist.cli.summary import summary

add_arguments = add_training_arguments


def run(args: argparse.Namespace) -> None:
    config = config_from(args)
    from dytag_dist.api.tuning import tune
    from dytag_dist.experiments.tuning.folder import StudyFolder

    result = tune(config)
    folder = StudyFolder(result["study"])
    print(f"trial {result['trial']} won:", *(f"{key}={value}" for key, value in result["params"].items()))
    print(summary({**result["metrics"], "run": folder.best_run}))
    print(f"its config: {folder.best_file}\nall trials: {folder.table_file}")
