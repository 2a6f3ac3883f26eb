"""What keeps a GPU fed, measured without one: how fast batches are planned, and how few shapes they have."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from time import perf_counter

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness import Bench, Row, Steps, median_rates
from benchmarks.training import mid_stream
from dytag_dist.graph.batches import EventBatch
from dytag_dist.models.inputs import find_routes, prefetch
from dytag_dist.tasks.ranking import ranks_by_default
from dytag_dist.training.loader import BatchLoader
from dytag_dist.training.planners import Planners
from dytag_dist.training.trainer import Trainer

MODELS = ("moment_pair", "moment", "mpfa", "tgn")
BATCH, COUNTED_STEPS = 2048, 16
BATCHES_A_ROUND, SPREAD_BATCHES_A_ROUND = 64, 8  # a round is long beside its start and end


def planning(bench: Bench) -> Iterator[Row]:
    """From a batch's events to its padded plan and its routes, in the second half of the training period."""
    for title, dataset, model in bench.cases(*MODELS):
        trainer = mid_stream(
            bench.config(dataset, model, {"train": {"batch_size": BATCH, "start_fraction": 0.5}})
        )
        loader = replace(trainer.loader(0), shapes=trainer.sampled_shapes())
        contenders = {threads: _planned(trainer, loader, threads) for threads in (1, 2)}
        for steps in contenders.values():
            next(steps)
        one, two = median_rates(contenders, 7, perf_counter).values()
        yield Row(f"planning on one core: {title}", one, "events/s")
        yield Row(f"planning on two cores: {title}", two, "events/s", "one core", one)
        yield Row(f"copying feature rows on one core: {title}", _copying_rate(trainer, loader), "events/s")


def _planned(trainer: Trainer, loader: BatchLoader, threads: int) -> Steps:
    def plan(batch: EventBatch) -> int:
        planned = loader.plan(batch, trainer.memory)
        loader.plan_writes(planned, trainer.memory)
        find_routes(planned.requests, trainer.group)
        return len(batch.events)

    planners, batches = Planners(threads), cycle(trainer.epochs.batches(0, 0))
    count = SPREAD_BATCHES_A_ROUND if ranks_by_default(trainer.config) else BATCHES_A_ROUND
    while True:
        yield sum(planners.map(plan, lambda events, _: events, islice(batches, count), trainer.group))


def _copying_rate(trainer: Trainer, loader: BatchLoader) -> float:
    events, seconds = 0, 0.0
    for batch in islice(trainer.epochs.batches(0, 0), COUNTED_STEPS):
        requests, started = loader.plan(batch, trainer.memory).requests, perf_counter()
        prefetch(requests)
        events, seconds = events + len(batch.events), seconds + perf_counter() - started
    return events / seconds


def shapes(bench: Bench) -> Iterator[Row]:
    """Of a whole epoch at the default batch. Work is the matrix products of some steps spread over it."""
    for title, dataset, model in bench.cases(*MODELS):
        trainer = mid_stream(bench.config(dataset, model))
        exact, epochs = trainer.loader(0), trainer.epochs
        padded = replace(exact, shapes=trainer.sampled_shapes())
        used = Counter(tuple(padded.plan(batch, trainer.memory).lengths()) for batch in epochs.batches(0, 0))
        yield Row(f"step shapes in an epoch: {title}", len(used), "")
        steps = torch.linspace(0, epochs.steps - 1, COUNTED_STEPS).long().tolist()
        needed, done = map(
            partial(_products, trainer, [epochs.batch(0, step) for step in steps]), (exact, padded)
        )
        yield Row(f"work in padding: {title}", 100 * (1 - needed / done), "%")


def _products(trainer: Trainer, batches: list[EventBatch], loader: BatchLoader) -> int:
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        for inputs in loader.over(batches, trainer.memory):
            inputs.score(trainer.workspace.model)
    return counter.get_total_flops()
