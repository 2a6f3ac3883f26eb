"""`dytag embed`"""

import argparse

from dytag_dist.cli.predict import add_run_arguments, run_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--time", help="spelled as in the data (default: just after the last event)")


def run(args: argparse.Namespace) -> None:
    answers = run_from(args).embed(args.out, time=args.time, ids=args.ids)
    print(f"Wrote {len(answers):,} embeddings to {args.out}")
