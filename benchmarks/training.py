"""Every link model's training, evaluation and ranking in mid-stream, beside a peer's, at the papers' sizes.

Both get the same batches and candidates, and sampling is included. The steps run on the workspace's device.
"""

import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, product
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness import VECTOR_WIDTH, Bench, Row, Steps, median_rates
from benchmarks.peers import Peer
from dytag_dist.config import Config
from dytag_dist.distributed.control import Control
from dytag_dist.distributed.coordinator import Coordinator
from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.models.registry import MODELS, model_class
from dytag_dist.runs.run_folder import RunFolder
from dytag_dist.sizing.hardware import autocast
from dytag_dist.tasks.ranking import Ranking
from dytag_dist.training.trainer import Trainer
from dytag_dist.training.workspace import Workspace, open_workspace

Mode = Literal["training", "evaluation", "ranking"]

DEFAULT_MODEL = Config().model.name  # which no paper sizes; `accuracy` and `planning` time it
LINK_MODELS = [name for name in MODELS if not model_class(name).static and name != DEFAULT_MODEL]
# Beside `model.dim`, where a model has these keys. The teacher reads the events once, before any step.
SIZES = {"token_dim": 128, "hidden": 512, "distillation": 0}
BATCH, RANKING_BATCH = 256, 8
SMALL_BATCHES = {"tgat": 16, "cawn": 16, "tcl": 32, "tpnet": 32, "graphmixer": 64}  # 256 takes up to a minute
PEERS = {
    "moment": "benchmarks.peers:PaddedMoMent",
    "tgn": "benchmarks.pyg_tgn:PyGTGN",
    "tgat": "benchmarks.tgm_models:TGMTGAT",
    "graphmixer": "benchmarks.tgm_models:TGMGraphMixer",
    "dygformer": "benchmarks.tgm_models:TGMDyGFormer",
    "tpnet": "benchmarks.tgm_models:TGMTPNet",
    "edgebank": "benchmarks.tgm_models:TGMEdgeBank",
}
SIBLINGS = {"mpfa": "tgn"}  # without a peer, these stand beside one of our own


def paper_settings(model: str, batch_size: int | None = None) -> dict[str, Any]:
    keys = model_class(model).Settings.model_fields
    batch_size = batch_size or SMALL_BATCHES.get(model, BATCH)
    return {
        "model": {"dim": VECTOR_WIDTH} | {key: value for key, value in SIZES.items() if key in keys},
        "train": {"batch_size": batch_size, "start_fraction": 0.63},
        "eval": {"batch_size": batch_size},
    }


def mid_stream(config: Config, control: Control | None = None) -> Trainer:
    """A collective."""
    workspace = open_workspace(config, WorkerGroup.join(config.cluster.device), training=True)
    coordinator = Coordinator(control or Control(), workspace.group)
    return rewound(Trainer(workspace, RunFolder(str(config.run.dir)), coordinator, None))


def rewound(trainer: Trainer) -> Trainer:
    """As if every earlier event had been written, so that steps read as much as after a whole pass."""
    trainer.progress.epoch_step = 0
    if memory := trainer.memory:
        memory.intake = replace(memory.intake, start=0)
        memory.window, memory.staged = next(trainer.epochs.batches(0, 0)).window, []
        trainer.shapes = trainer.shapes and trainer.sampled_shapes()
    return trainer


def our_steps(trainer: Trainer, mode: Mode = "training") -> Steps:
    workspace, memory = trainer.workspace, trainer.memory
    if mode == "training":
        for inputs in trainer.batches():
            trainer.step(inputs)
            yield len(inputs.batch.events)
        return
    if memory:
        memory.freeze(workspace.model.eval().message_update)
    for inputs in workspace.loader(_candidates(workspace, mode)).over(trainer.epochs.batches(0, 0), memory):
        with torch.no_grad():
            inputs.run(workspace.model.eval(), memory)
        yield len(inputs.batch.events)


def peer_steps(peer: Peer, workspace: Workspace, mode: Mode = "training", precision: str = "fp32") -> Steps:
    epochs, device, candidates = (
        workspace.epochs(),
        workspace.group.device,
        _candidates(workspace, mode),
    )
    peer.to(device).skip_to(int(next(epochs.batches(0, 0)).events[0]))
    weights = list(peer.train(mode == "training").parameters())
    optimizer = torch.optim.Adam(weights, 1e-4) if weights and mode == "training" else None

    def step(events: Tensor) -> int:
        asked = (events.to(device), candidates(events).to(device))
        with torch.set_grad_enabled(bool(optimizer)), autocast(precision, device):
            result = peer.loss(*asked) if optimizer else peer(*asked)
        if optimizer:
            optimizer.zero_grad()
            result.backward()
            optimizer.step()
        return len(events)

    return (step(batch.events) for batch in epochs.batches(0, 0))


def _candidates(workspace: Workspace, mode: Mode) -> Callable[[Tensor], Tensor]:
    if mode == "ranking":
        return Ranking(workspace.config, workspace.graph, workspace.stream).nodes
    return lambda events: workspace.task.training_candidates(events, 0).candidates[:, :2]


def _at_paper_size(bench: Bench, dataset: str, model: str, mode: Mode) -> Trainer:
    return mid_stream(
        bench.config(dataset, model, paper_settings(model, RANKING_BATCH if mode == "ranking" else None))
    )


def contenders(bench: Bench, dataset: str, model: str, mode: Mode) -> dict[str, Steps]:
    """Ours, and then the peer by its title, if there is one."""
    trainer = partial(_at_paper_size, bench, dataset, mode=mode)
    ours = trainer(model)
    found, workspace = {"ours": our_steps(ours, mode)}, ours.workspace
    if model in SIBLINGS:
        found[f"our {SIBLINGS[model]}"] = our_steps(trainer(SIBLINGS[model]), mode)
    elif model in PEERS and workspace.shape.node_width and workspace.shape.event_width:  # they need both
        peer = pkgutil.resolve_name(PEERS[model])(workspace)
        found[peer.title] = peer_steps(peer, workspace, mode)
    return found


def _compare(mode: Mode, models: list[str], bench: Bench) -> Iterator[Row]:
    for title, dataset, model in bench.cases(*models):
        found = contenders(bench, dataset, model, mode)
        for steps in found.values():  # the heap grows, and kernels are built
            sum(islice(steps, bench.rounds))
        (_, ours), *peer = median_rates(found, bench.rounds).items()
        yield Row(f"{mode}: {title}", ours, "events/s", *(peer[0] if peer else ()))


training = partial(_compare, "training", LINK_MODELS)
evaluation = partial(_compare, "evaluation", LINK_MODELS)
ranking = partial(_compare, "ranking", ["moment", "tgn", "mpfa"])


def products(bench: Bench) -> Iterator[Row]:
    """The matrix products that a step executes, and their rate beside one large product's."""
    for (title, dataset, model), mode in product(bench.cases("moment"), get_args(Mode)):
        start = partial(_our_warm_steps, bench, dataset, model, mode)
        steps, precision = start()
        counts = [_counted(steps) for _ in range(bench.rounds)]
        flops, events = torch.tensor(counts).sum(0).tolist()
        yield Row(f"products an event, {mode}: {title}", flops / events / 1e6, "MFLOP")
        # The same steps again, since counting slows them.
        work = (flops for (flops, _), _ in zip(counts, start()[0], strict=False))
        ours, ceiling = median_rates(
            {"ours": work, "ceiling": _large_products(precision)}, bench.rounds
        ).values()
        yield Row(f"products, {mode}: {title}", ours / 1e9, "GFLOP/s", "one large product", ceiling / 1e9)


def _our_warm_steps(bench: Bench, dataset: str, model: str, mode: Mode) -> tuple[Steps, str]:
    trainer = _at_paper_size(bench, dataset, model, mode)
    steps = our_steps(trainer, mode)
    sum(islice(steps, bench.rounds))
    return steps, trainer.precision if mode == "training" else "fp32"


def _counted(steps: Steps) -> tuple[int, int]:
    """The next step's operations in matrix products, and its events."""
    with FlopCounterMode(display=False) as counter:
        events = next(steps)
    return counter.get_total_flops(), events


def _large_products(precision: str) -> Steps:
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    rows, weight = (torch.randn(count, VECTOR_WIDTH, dtype=dtype) for count in (8192, 4 * VECTOR_WIDTH))
    result = rows @ weight.T
    return iter(lambda: 2 * VECTOR_WIDTH * torch.mm(rows, weight.T, out=result).numel(), None)
