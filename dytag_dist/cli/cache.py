"""`dytag cache`"""

import argparse
from datetime import datetime

from dytag_dist.cli import encode
from dytag_dist.cli.arguments import add_config_arguments, config_from
from dytag_dist.data.cache import MachineCache, readable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    add_config_arguments(actions.add_parser("list", help="show this machine's entries"))
    encode.add_arguments(actions.add_parser("warm", help="encode a dataset and copy it to this machine"))
    add_config_arguments(
        actions.add_parser("prune", help="drop unused entries, down to cache.max_size or all")
    )


def run(args: argparse.Namespace) -> None:
    from dytag_dist.api.encoding import warm_cache

    config = encode.dataset_config(args) if args.action == "warm" else config_from(args)
    cache = MachineCache(config.cache)
    if args.action == "warm":
        warm_cache(config)
    elif args.action == "prune":
        dropped = cache.prune(config.cache.max_size or 0)
        print(f"freed {readable(sum(entry.size for entry in dropped))}")
    entries = cache.entries()
    print(f"{cache.root} holds {readable(sum(entry.size for entry in entries))}")
    for entry in reversed(entries):
        used = "in use" if entry.in_use else f"{datetime.fromtimestamp(entry.last_used):%Y-%m-%d %H:%M}"
        print(f"{readable(entry.size):>10}  {used:<16}  {entry.title}")
