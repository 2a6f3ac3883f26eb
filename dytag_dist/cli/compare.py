import argparse

from dytag_dist.cli.arguments import add_training_arguments, config_from
from dytag_dist.errors import RunError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_training_arguments(parser)
    parser.add_argument(
        "--list", action="store_true", help="check the config and list its runs; train nothing"
    )


def run(args: argparse.Namespace) -> None:
    config = config_from(args)
    from dytag_dist.api.comparing import compare, comparison_location
    from dytag_dist.experiments.comparing.grid import Grid
    from dytag_dist.experiments.comparing.significance import verdicts
    from dytag_dist.experiments.reporting.comparison_tables import all_tables
    from dytag_dist.experiments.reporting.tables import as_text

    if args.list:
        for entry in Grid(config).entries():
            print(entry.row.label, entry.dataset, f"seed {entry.seed}", entry.folder, sep="\t")
        return
    results = compare(config)
    print(*map(as_text, all_tables(results, verdicts(results))), sep="\n\n")
    print(f"\ncomparison: {comparison_location(config)}")
    if results.failed:
        failed, runs = ({cell.folder for cell in cells} for cells in (results.failed, results.cells))
        raise RunError(f"{len(failed)} of {len(runs)} runs failed; the same command tries them again")
