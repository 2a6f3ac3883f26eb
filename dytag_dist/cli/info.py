"""`dytag info`."""

import argparse
import json
from typing import Any

from dytag_dist.api.datasets import dataset_info

_CLASSES_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(reads=["dataset"])
    parser.add_argument("dataset", metavar="DATASET", help="a folder or URL")
    parser.add_argument("--version", type=int, help="an earlier version (default: the newest)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    info = dataset_info(args.dataset, args.version)
    if args.json:
        print(json.dumps(info, indent=2))
    else:
        print_info(info)


def print_info(info: dict[str, Any]) -> None:
    names = info["class_names"]
    listed = ", ".join(map(repr, sorted(names)[:_CLASSES_SHOWN])) + ", …" * (len(names) > _CLASSES_SHOWN)
    lines = {
        "events": f"{info['events']:,}",
        "nodes": f"{info['nodes']:,} ({'bipartite' if info['bipartite'] else 'one node set'})",
        "idle nodes": info["idle_nodes"] and f"{info['idle_nodes']:,} (described, but in no event)",
        "timestamps": f"{info['timestamps']:,} ({info['first_time']} to {info['last_time']})",
        "classes": f"{len(names):,} ({listed})" if names else "0",
        "distinct texts": f"{info['texts']:,}",
        "event features": info["event_feature_width"],
        "node features": info["node_feature_width"],
        "event vectors": info["event_vector_width"] and f"{info['event_vector_width']} wide",
        "node vectors": info["node_vector_width"] and f"{info['node_vector_width']} wide",
        "version": f"{info['version']} ({info['fingerprint']})",
    }
    for name, value in lines.items():
        if value:
            print(f"{name:<16}{value}")
