import argparse
import json

from dytag_dist.cli.summary import summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(reads=["run"])
    parser.add_argument("run", metavar="RUN", help="a run's folder")
    parser.add_argument("changes", nargs="*", metavar="KEY=VALUE", help="eval, cluster and cache settings")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(args: argparse.Namespace) -> None:
    from dytag_dist.api.training import evaluate
    from dytag_dist.config import parse_overrides

    metrics = evaluate(args.run, parse_overrides(args.changes))
    print(json.dumps(metrics, indent=2) if args.json else summary(metrics))
