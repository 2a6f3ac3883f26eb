"""A frozen model that answers for any nodes at any times, from what was known before those times."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from dytag_dist.distributed.control import Control
from dytag_dist.distributed.coordinator import ProgressReporter
from dytag_dist.errors import Preempted, RunError
from dytag_dist.graph.queries import Queries, Questions
from dytag_dist.inference.replay import Replay
from dytag_dist.inference.trained import LoadedModel
from dytag_dist.models.base import Output
from dytag_dist.models.inputs import EVALUATION_EPOCH, prepare_inputs
from dytag_dist.store.transfers import to_device
from dytag_dist.store.view import GraphView
from dytag_dist.tasks.ranking import ranks_by_default
from dytag_dist.tasks.registry import TASKS
from dytag_dist.training.candidate_scores import separate_decoder

_SHARING_BATCHES = 32  # so many embed a (node, time) once between them


class Scorer:
    """Asking changes no state. It is fastest in time order."""

    def __init__(self, loaded: LoadedModel, control: Control, *, speaks: bool) -> None:
        self.loaded, self.model, self.stream = loaded, loaded.model, loaded.stream
        self.config, self.batch_size = loaded.trained.config, loaded.trained.config.eval.batch_size
        self.probabilities = TASKS[self.config.task.name].probabilities
        self.advance = partial(_advance, control, ProgressReporter(control) if speaks else None)
        self.decoder = separate_decoder(self.model)
        self.replay = Replay(loaded, self.advance) if self.model.state else None
        # Whether a row should hold many candidates, and rows of any times may share a pass.
        self.spreads = ranks_by_default(self.config) and not (self.replay or self.decoder)
        self.reverse = self.config.task.rank == "source"  # the direction in which it was trained to ask

    def batches(self, times: Tensor, stage: str) -> Iterator[slice]:
        """Of rows in time order. None crosses a window."""
        edges = np.arange(0, len(times), self.batch_size * (_SHARING_BATCHES if self.decoder else 1))
        if self.replay:
            edges = np.union1d(edges, 1 + np.flatnonzero(np.diff(self._windows(times))))
        for done, (start, stop) in enumerate(pairwise([*edges.tolist(), len(times)]), 1):
            yield slice(start, stop)
            self.advance(stage, done, len(edges))

    def prepare(self, time: Tensor) -> None:
        """Makes the snapshots that a query at that time needs."""
        if self.replay:
            self.replay.store_until(int(self._windows(time)[0]))

    def logits(self, askers: Tensor, candidates: Tensor, times: Tensor, *, reverse: bool = False) -> Tensor:
        """[rows, candidates, outputs], on the host. With `reverse`, the candidates are sources."""
        queries = self.model.queries(Questions.of(askers, candidates, reverse), times)
        if self.decoder:
            embeddings = self.embeddings(queries.nodes, queries.times)
            return self.decoder(embeddings, to_device(queries, embeddings.device)).cpu()
        logits = self._run(queries).logits
        assert logits is not None
        return logits.cpu()

    def embeddings(self, nodes: Tensor, times: Tensor) -> Tensor:
        """[nodes, dim], on the device."""
        parts = zip(nodes.split(self.batch_size), times.split(self.batch_size), strict=True)
        return torch.cat([self._embed(*part) for part in parts])

    def _embed(self, nodes: Tensor, times: Tensor) -> Tensor:
        queries = Queries.asking(Questions.of(nodes, nodes[:, None], self.reverse), times)
        embeddings = self._run(queries).embeddings
        if embeddings is None:
            name = self.config.model.name
            raise RunError(f"{name} scores each pair jointly, and has no embedding of a node alone")
        return embeddings[queries.src.queries[:, 0].to(embeddings.device)]

    @torch.no_grad()
    def _run(self, queries: Queries) -> Output:
        """All of `queries` lie in one window."""
        if self.replay:
            self.replay.seek(int(self._windows(queries.times[:1])[0]))
        memory, seed = self.replay.memory if self.replay else None, (self.config.train.seed, EVALUATION_EPOCH)
        view = GraphView(self.stream, self.loaded.tables, seed, memory, memory.window if memory else 0)
        return prepare_inputs(self.model, queries, view).score(self.model)

    def _windows(self, times: Tensor) -> np.ndarray:
        assert self.replay is not None
        return self.replay.window_of(self.stream.cuts(times).numpy())


def _advance(control: Control, reporter: ProgressReporter | None, stage: str, done: int, total: int) -> None:
    """Unlike a `Coordinator` it asks no other worker, since each goes through its own rows."""
    if control.should_stop():
        raise Preempted("stopped on request; nothing was written")
    if reporter:
        reporter.report(stage, done, total)
