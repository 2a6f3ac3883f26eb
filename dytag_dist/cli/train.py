import argparse

from dytag_dist.cli.arguments import add_config_arguments, config_from
from dytag_dist.cli.summary import summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> None:
    config = config_from(args)
    from dytag_dist.api.training import train

    print(summary(train(config)))
