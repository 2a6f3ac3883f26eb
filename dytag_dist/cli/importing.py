"""`dytag import`."""

import argparse
import inspect
from typing import Any

from dytag_dist.api.datasets import dataset_info, import_dataset
from dytag_dist.cli.info import print_info

_REPEATED: dict[str, Any] = {"action": "append", "default": [], "metavar": "COL"}
_HEADERLESS: dict[str, Any] = {
    "type": lambda names: [name.strip() for name in names.split(",")],
    "default": [],
    "metavar": "a,b,c",
    "help": "the column names of a file with no header",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(reads=["source", "nodes", "source_nodes"], writes=["dataset"])
    parser.add_argument(
        "source", metavar="SOURCE", help="a CSV, JSON Lines or Parquet file, a folder or a glob"
    )
    parser.add_argument("dataset", metavar="DATASET", help="the folder or URL to write")
    parser.add_argument("--append", action="store_true", help="add later events to an existing dataset")
    parser.add_argument("--skip-incomplete", action="store_true", help="leave out rows with no end or time")
    parser.add_argument("--keep-stray-times", action="store_true", help="accept times far from all others")
    _add_event_arguments(parser)
    _add_node_arguments(parser, "--nodes", "--node", "nodes (with --bipartite, the destinations)")
    _add_node_arguments(parser, "--source-nodes", "--source", "the sources of a bipartite graph")
    add_spelling_arguments(parser)


def _add_event_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("events (DTGB, DyGLib and JODIE files need none of these)")
    group.add_argument("--src", metavar="COL", help="the source's id")
    group.add_argument("--dst", metavar="COL", help="the destination's id")
    group.add_argument("--time", metavar="COL", help="a date, an epoch time or a counter")
    group.add_argument("--text", **_REPEATED, help="text; several are joined, and a.b is a nested field")
    group.add_argument("--label", metavar="COL", help="the event's class")
    group.add_argument("--features", **_REPEATED, help="numbers, or lists of numbers")
    sets = group.add_mutually_exclusive_group()
    sets.add_argument(
        "--bipartite", action="store_const", const=True, help="equal ids in the two columns are two nodes"
    )
    sets.add_argument(
        "--one-node-set", dest="bipartite", action="store_const", const=False, help="they are one node"
    )


def _add_node_arguments(parser: argparse.ArgumentParser, file: str, prefix: str, what: str) -> None:
    group = parser.add_argument_group(f"a file that describes {what}")
    group.add_argument(file, metavar="FILE")
    group.add_argument(f"{prefix}-id", metavar="COL")
    group.add_argument(f"{prefix}-text", **_REPEATED)
    group.add_argument(f"{prefix}-features", **_REPEATED)
    group.add_argument(f"{prefix}-columns", **_HEADERLESS)


def add_spelling_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "how the files are written, where neither they nor the dataset's earlier files show it"
    )
    group.add_argument("--columns", **_HEADERLESS)
    group.add_argument("--encoding", help="such as cp1252, for text that is not UTF-8")
    group.add_argument("--delimiter", type=lambda text: text.replace("\\t", "\t"), metavar="CHAR")
    group.add_argument("--quotes", action=argparse.BooleanOptionalAction, help='whether " encloses fields')
    group.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark: . or ,")
    group.add_argument("--time-format", metavar="PATTERN", help="a strptime pattern, `excel` or `number`")
    order = group.add_mutually_exclusive_group()
    order.add_argument("--day-first", action="store_const", const=True, help="01/02/2024 is in February")
    order.add_argument(
        "--month-first", dest="day_first", action="store_const", const=False, help="it is in January"
    )


def run(args: argparse.Namespace) -> None:
    result = import_dataset(
        **{name: getattr(args, name) for name in inspect.signature(import_dataset).parameters}
    )
    summary = result.summary
    print(f"{'Appended' if args.append else 'Imported'} {summary.events:,} events to {args.dataset}")
    print(
        f"  kept: {summary.out_of_order:,} out of order, {summary.repeats:,} repeats, "
        f"{summary.self_loops:,} self-loops"
    )
    print(
        f"  with text: {summary.events_with_text:,} events, "
        f"{summary.nodes_with_text:,} of {summary.nodes:,} new nodes"
    )
    if summary.skipped:
        print(f"  skipped: {summary.skipped:,} rows with no source, destination or time")
    if summary.unused_columns:
        print(f"  columns not used: {', '.join(map(repr, summary.unused_columns))}")
    print()
    print_info(dataset_info(args.dataset, result.dataset.manifest.version))
