"""Training speed in mid-stream, beside a peer's, at the papers' sizes.

    python -m benchmarks.training DATASET [--only moment tgn mpfa] [KEY=VALUE]...

Sampling is included. Times are CPU time on one thread. The contenders take turns,
batch by batch, so that a change in the machine's load meets them all.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.plain_moment import PlainMoMent
from dytag_dist.api.encoding import encode
from dytag_dist.config import Config, parse_overrides, with_changes
from dytag_dist.graph.batches import Schedule
from dytag_dist.store.world import World
from dytag_dist.training.control import Control
from dytag_dist.training.feed import Feed
from dytag_dist.training.loop import Trainer
from dytag_dist.training.pacing import Pacer
from dytag_dist.training.resolving import resolve
from dytag_dist.training.run_folder import RunFolder
from dytag_dist.training.workspace import Workspace

SIZES = {
    "moment": {"dim": 768, "token_dim": 128, "hidden": 512, "neighbors": 20},
    "tgn": {"dim": 768, "neighbors": 10},
    "mpfa": {"dim": 768, "neighbors": 10},
}
Steps = Iterator[int]  # each `next` trains on one batch, and gives its number of events


def ours(workspace: Workspace, first_event: int) -> Steps:
    pacer = Pacer(Control(), workspace.world)
    trainer = Trainer(workspace, RunFolder(str(workspace.config.run.dir)), pacer, None)
    if trainer.memory:  # rows that were never written would cost nothing to update
        replay = Feed(workspace, workspace.stream, workspace.world, None)
        with torch.no_grad():
            for inputs in replay.over(Schedule(range(first_event), 4000)):
                inputs.run(workspace.model, trainer.memory)
    feed = Feed(
        workspace, workspace.stream, workspace.world, partial(workspace.task.training_candidates, epoch=0), 0
    )
    for inputs in feed.over(trainer.course.batches(0, 0)):
        trainer.step(inputs)
        yield len(inputs.events)


def plain_moment(workspace: Workspace, first_event: int) -> Steps:
    stream = workspace.stream
    model = PlainMoMent(workspace.new_model(), stream, workspace.node_table, workspace.event_table)
    optimizer = torch.optim.Adam(model.parameters())
    for events in workspace.splits.train_events[first_event:].split(workspace.config.train.batch_size):
        dst, negative = workspace.task.training_candidates(events, 0).T
        _descend(optimizer, model(stream.src[events], dst, negative, stream.time[events])[1])
        yield len(events)


def pyg_tgn(workspace: Workspace, first_event: int) -> Steps:
    from benchmarks.pyg_tgn import PyGTGN

    model = PyGTGN(workspace)
    model.skip_to(first_event)
    optimizer = torch.optim.Adam(model.parameters())
    for events in workspace.splits.train_events[first_event:].split(workspace.config.train.batch_size):
        _descend(optimizer, model(events, workspace.task.training_candidates(events, 0)))
        model.memory.detach()
        yield len(events)


PEERS = {"moment": ("plain padded MoMent", plain_moment), "tgn": ("PyG's TGN", pyg_tgn)}


def _descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def median_rates(contenders: dict[str, Steps], rounds: int) -> dict[str, float]:
    """Events a second, after a first step that is not timed."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, steps in contenders.items():
            started = time.process_time()
            rates[name].append(next(steps) / (time.process_time() - started))
    return {name: statistics.median(values[1:]) for name, values in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("changes", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--only", nargs="+", choices=list(SIZES), default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    torch.set_num_threads(1)
    contenders = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in args.only:
            settings = {
                "data": {
                    "path": args.dataset,
                    "encoder": "google-bert/bert-base-uncased",
                    "pooling": "pooler",
                },
                "model": {"name": name, **SIZES[name]},
                "train": {"batch_size": 256, "start_fraction": 0.63},
                "run.dir": folder,
            }
            config = resolve(with_changes(with_changes(Config(), settings), parse_overrides(args.changes)))
            encode(config)
            workspace = Workspace(config, World.join("cpu"))
            first_event = int(config.train.start_fraction * len(workspace.splits.train_events))
            contenders[name] = ours(workspace, first_event)
            if name in PEERS:
                contenders[PEERS[name][0]] = PEERS[name][1](workspace, first_event)
        rates = median_rates(contenders, args.rounds)
    for name in args.only:
        line = f"{name}: {rates[name]:,.0f} events/s"
        if name in PEERS:
            peer = PEERS[name][0]
            line += f"; {peer}: {rates[peer]:,.1f}; ratio {rates[name] / rates[peer]:.2f}"
        elif "tgn" in rates:
            line += f"; {rates['tgn'] / rates[name]:.2f} times TGN's step time"
        print(line)


if __name__ == "__main__":
    main()
