import argparse

import dytag_dist
from dytag_dist.config import parse_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(reads=["run"], writes=["out"])
    parser.add_argument("run", metavar="RUN", help="the folder of a run, a study or a comparison")
    parser.add_argument(
        "changes", nargs="*", metavar="KEY=VALUE", help="data.path, if a run's dataset has moved"
    )
    parser.add_argument("--out", metavar="OUT", help="the folder for report.html and figures/; else RUN")
    parser.add_argument(
        "--format", action="append", default=[], choices=["pdf", "png"], help="also save the figures as this"
    )
    parser.add_argument("--no-model", action="store_true", help="leave out the figures that run the model")


def run(args: argparse.Namespace) -> None:
    changes = parse_overrides(args.changes)
    print(dytag_dist.report(args.run, args.out, changes, formats=args.format, inspect=not args.no_model))
