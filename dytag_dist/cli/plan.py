"""`dytag plan`. Its status is 1 if the run does not fit."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

import dytag_dist
from dytag_dist.cli.arguments import add_config_arguments, config_from
from dytag_dist.data.cache import readable
from dytag_dist.experiments.reporting.tables import aligned


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--workers-per-machine",
        type=int,
        metavar="N",
        help="default: all of them; with cluster.address, one",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, with sizes in bytes")


def run(args: argparse.Namespace) -> int:
    config = config_from(args)
    found = dytag_dist.plan(config, args.workers_per_machine)
    print(json.dumps(found, indent=2) if args.json else "\n".join(_lines(found)))
    return 0 if found["fits"] else 1


def _lines(plan: dict[str, Any]) -> Iterator[str]:
    has_device = bool(plan["budgets"]["device"])
    device = plan["device"] + " (emulating a device)" * (has_device and plan["device"] == "cpu")
    yield (
        f"{plan['model']} on {plan['events']:,} events among {plan['nodes']:,} nodes, "
        f"{plan['batch_size']:,} a step; "
        f"{plan['workers']} × {device}, {plan['workers_per_machine']} to a machine\n"
    )
    filled = [column for column in zip(*_rows(plan), strict=True) if any(column[1:-1])]
    yield from aligned(list(zip(*filled, strict=True)), 2)
    yield f"\nexpected peak of a worker: {_size(plan['peak_memory_bytes'])}"
    ways = {"": "that fit", "_without_disk": "with no table on disk"}
    if has_device:
        ways["_all_on_device"] = "with every table on the devices"
    for suffix, way in ways.items():
        yield f"fewest workers {way}: {plan['fewest_workers' + suffix] or 'no number is enough'}"
    if plan["advice"]:
        yield f"\n{plan['advice']}"
    if not plan["fits"]:
        yield f"\nthis does not fit: {plan['shortfall']}"


def _rows(plan: dict[str, Any]) -> list[list[str]]:
    local, emulated, machine = plan["workers_per_machine"], plan["device"] == "cpu", plan["per_machine"]
    rows = []
    for item in plan["items"]:
        host = item["host"] + item["device"] * emulated
        sizes = (item["device"], host, local * host, local * item["disk"], item["mapped"])
        rows.append([item["name"], item["home"], *sizes])
    if beside := machine["host"] - local * plan["per_worker"]["host"]:
        rows.append(["driver and Ray", "host", 0, 0, beside, 0, 0])
    rows.append(["total", "", *plan["per_worker"].values(), *machine.values()])
    budgets = plan["budgets"]
    rows.append(["budget", "", budgets["device"], 0, budgets["host"], budgets["disk"], 0])
    header = [
        "",
        "lives in",
        "device/worker",
        "host/worker",
        "host/machine",
        "disk/machine",
        "mapped/machine",
    ]
    return [header, *([name, home, *map(_size, sizes)] for name, home, *sizes in rows)]


def _size(size: int) -> str:
    return readable(size) if size else ""
