"""The `[CONFIG] [KEY=VALUE]...` arguments that several commands take."""

import argparse
import re

from dytag_dist.config import Config, load_config


def add_training_arguments(parser: argparse.ArgumentParser) -> None:
    """For a command that reads its config's datasets, and writes its `run.dir`."""
    add_config_arguments(parser)
    parser.set_defaults(trains=True)


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "settings", nargs="*", metavar="[CONFIG] KEY=VALUE", help="a YAML file, then changes to it"
    )


def config_from(args: argparse.Namespace) -> Config:
    file = config_file(args.settings)
    return load_config(file, args.settings[bool(file) :])


def config_file(words: list[str]) -> str | None:
    return words[0] if words and not re.match(r"[\w.]+=", words[0]) else None
