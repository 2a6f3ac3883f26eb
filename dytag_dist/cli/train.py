import argparse

from dytag_dist.cli.arguments import add_training_arguments, config_from
from dytag_dist.cli.summary import summary

add_arguments = add_training_arguments


def run(args: argparse.Namespace) -> None:
    config = config_from(args)
    from dytag_dist.api.training import train

    print(summary(train(config)))
