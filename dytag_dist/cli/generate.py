"""`dytag generate`"""

import argparse

import dytag_dist
from dytag_dist.data.generator.profiles import PROFILES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(writes=["dataset"])
    parser.add_argument("dataset", metavar="DATASET", help="a new folder or fsspec URL")
    parser.add_argument("--like", required=True, choices=PROFILES, help="the graph whose shape to take")
    parser.add_argument("--scale", type=float, default=1.0, help="a multiple of its size (default: 1)")
    parser.add_argument("--vectors", type=int, metavar="WIDTH", help="store ready vectors in place of text")
    parser.add_argument("--seed", type=int, default=0, help="the same seed gives the same data (default: 0)")


def run(args: argparse.Namespace) -> None:
    dataset = dytag_dist.generate(args.dataset, args.like, args.scale, args.vectors, args.seed)
    made = dataset.manifest
    print(f"{dataset.location}: {made.events:,} events, {made.nodes:,} nodes, {made.timestamps:,} timestamps")
