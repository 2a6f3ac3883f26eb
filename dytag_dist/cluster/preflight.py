"""The first step of a submitted job: check its paths from every node."""

import argparse
import sys

from dytag_dist.cluster.session import check_paths
from dytag_dist.config.cluster import ClusterConfig
from dytag_dist.errors import DytagError


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--reads", action="append", default=[])
    parser.add_argument("--writes", action="append", default=[])
    args = parser.parse_args()
    try:
        check_paths(ClusterConfig(), args.reads, args.writes)
    except DytagError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
