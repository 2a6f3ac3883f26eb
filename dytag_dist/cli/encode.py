"""`dytag encode`"""

import argparse

from dytag_dist.cli.arguments import config_from
from dytag_dist.config import Config, with_changes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(reads=["dataset"])
    parser.add_argument("dataset", metavar="DATASET", help="a folder or fsspec URL")
    parser.add_argument("--encoder", metavar="NAME", help="a Hugging Face name or folder (default: MiniLM)")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="data, cluster and cache settings")


def dataset_config(args: argparse.Namespace) -> Config:
    encoder = {"data.encoder": args.encoder} if args.encoder else {}
    return with_changes(config_from(args), {"data.path": args.dataset, **encoder})


def run(args: argparse.Namespace) -> None:
    from dytag_dist.api.encoding import encode

    texts = encode(dataset_config(args))
    print(f"encoded {texts:,} texts" if texts else "nothing to encode")
