"""Using a trained run."""

import logging
from collections.abc import Iterator, Mapping
from datetime import date
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow as pa

from dytag_dist.api import training
from dytag_dist.api.encoding import encode_missing
from dytag_dist.config import Config
from dytag_dist.data.dataset import Dataset
from dytag_dist.data.manifest import DESTINATION_SIDE, SOURCE_SIDE
from dytag_dist.errors import ConfigError, DataError, RunError
from dytag_dist.inference.answers import DistinctQueries, embeddings
from dytag_dist.inference.output import IdStyle, OutputFile
from dytag_dist.inference.trained import Trained
from dytag_dist.inference.worker import Answers, RecommendOptions, embed_job, predict_job, recommend_job
from dytag_dist.ingest.options import Source, Spelling
from dytag_dist.models.registry import model_class
from dytag_dist.runs.run_folder import RunFolder
from dytag_dist.tasks.ranking import ranks_by_default
from dytag_dist.tasks.registry import TASKS

if TYPE_CHECKING:
    import pandas as pd

    from dytag_dist.ingest.queries import QueryTable

logger = logging.getLogger(__name__)

SHORTLIST, WIDE_SHORTLIST = 500, 2500  # the second for a model whose candidates cost little


def load_run(folder: str | Path, changes: Mapping[str, Any] | None = None) -> "Run":
    """Opens the run in a folder or at an fsspec URL.

    `changes` say where it executes (`cluster.*`, `cache.*`, `memory.*`, `eval.batch_size`), where its dataset
    has moved (`data.path`), or which version of it is the history (`data.version`; else the newest).
    """
    return Run(folder, changes)


class Run:
    """A trained model. Each call uses its best weights, and the dataset as it is at that moment.

    Queries are a DataFrame, an Arrow table, or files as `import_dataset` takes them. Their columns are found
    as `src`, `dst` and `time`, or by their names at import, unless those arguments name others. With `out`,
    the answers are also written there, as CSV, Parquet or JSON Lines by its extension. A CSV with ids
    that a spreadsheet would run as formulas needs `ids`: "exact", or "spreadsheet" for a leading apostrophe.
    """

    def __init__(self, folder: str | Path, changes: Mapping[str, Any] | None = None) -> None:
        self._folder, self._changes = RunFolder(str(folder)), dict(changes or {})
        self.config: Config = self._folder.config()
        self.path: str = self._folder.location.url

    def __repr__(self) -> str:
        return f"Run({self.path!r})"

    @property
    def metrics(self) -> dict[str, Any] | None:
        """The content of `metrics.json`; None until training has finished."""
        return self._folder.metrics()

    def evaluate(self, changes: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Validation and test figures, on the version of the dataset that the run trained on."""
        here = {key: value for key, value in self._changes.items() if key != "data.version"}
        return training.evaluate(self.path, here | dict(changes or {}))

    def predict(
        self,
        queries: Source,
        out: str | Path | None = None,
        *,
        every_class: bool = False,
        src: str | None = None,
        dst: str | None = None,
        time: str | None = None,
        spelling: Spelling | None = None,
        ids: IdStyle | None = None,
    ) -> "pd.DataFrame":
        """Scores each (src, dst, time) from the events before its time.

        Returns those columns in input order, then `score`, `src_unseen` and `dst_unseen`. A classifier adds
        the likeliest `label` and, with `every_class`, a `score_LABEL` for each. A node with no event gets
        its input from a `src_text` or `dst_text` column, or from the node file.
        """
        file, trained = _output(out, ids, queries), self._open()
        classes = trained.classes
        if every_class and not classes:
            raise ConfigError(f"{self.path} predicts links, so it has no classes to list")
        with_dst = TASKS[self.config.task.name].reads_destination(self.config)
        if file:
            file.require_writable([pa.chunked_array([classes], pa.string())])
        distinct = _distinct_queries(
            trained, queries, file, with_dst=with_dst, src=src, dst=dst, time=time, spelling=spelling
        )
        answers = training.run_job(
            partial(predict_job, trained, distinct.rows, every_class), trained.config.cluster
        )
        frame = _deliver(distinct.predictions(answers, classes, every_class=every_class), file)
        if isinstance(queries, type(frame)) and len(queries) == len(frame):
            frame.index = queries.index  # so that `queries["score"] = frame["score"]` lines up
        return frame

    def recommend(
        self,
        queries: Source,
        out: str | Path | None = None,
        *,
        top: int = 10,
        exclude_linked: bool = False,
        sources: bool = False,
        shortlist: int | Literal["auto"] | None = "auto",
        recall_queries: int | None = None,
        src: str | None = None,
        dst: str | None = None,
        time: str | None = None,
        spelling: Spelling | None = None,
        ids: IdStyle | None = None,
    ) -> "pd.DataFrame":
        """The `top` destinations for each query, as `src`, `time`, `rank`, `dst`, `score`, `src_unseen`.

        With `sources`, the two ends change roles: a query is a `dst` and a `time`, and gets the best sources.
        `exclude_linked` leaves out those that the query's node was linked with before that time. A model that
        scores pairs jointly ranks only a `shortlist` of that many (None: all). `attrs["shortlist_recall"]` is
        then the share of the exact top that this found, on `recall_queries` of the queries.
        """
        if shortlist == "auto":
            shortlist = WIDE_SHORTLIST if ranks_by_default(self.config) else SHORTLIST
        if top < 1 or (shortlist is not None and shortlist < 1) or (recall_queries or 0) < 0:
            raise ConfigError(
                "top and shortlist must be 1 or more, and the number of recall queries 0 or more"
            )
        if self.config.task.name != "link_prediction":
            raise RunError(
                f"recommending needs a link-prediction run, and {self.path} is {self.config.task.name}"
            )
        if src if sources else dst:
            raise ConfigError("a query has a dst column with --sources, and a src column without")
        file, trained = _output(out, ids, queries), self._open()
        if file:
            side = SOURCE_SIDE if sources else DESTINATION_SIDE
            file.require_writable(_node_ids(trained.history.dataset, side))
        end = "source" if sources else "destination"
        if self.config.task.rank not in (end, "both"):
            logger.warning(
                "%s was trained to rank %ss, so its scores do not compare across %ss and these lists may be "
                "poor; train with task.rank=%s or task.rank=both",
                *(self.path, self.config.task.rank, end, end),
            )
        columns = {"with_src": not sources, "with_dst": sources, "src": src, "dst": dst, "time": time}
        distinct = _distinct_queries(trained, queries, file, **columns, spelling=spelling)
        options = RecommendOptions(top, exclude_linked, shortlist, recall_queries, sources)
        job = partial(recommend_job, trained, distinct.rows, options)
        answers = training.run_job(job, trained.config.cluster)
        frame = _deliver(distinct.recommendations(answers, trained.history.dataset), file)
        frame.attrs.update(_recall(answers))
        return frame

    def embed(
        self,
        out: str | Path | None = None,
        *,
        time: str | float | date | None = None,
        ids: IdStyle | None = None,
    ) -> "pd.DataFrame":
        """Every node's `id`, its `side` in a bipartite graph, and its `embedding`.

        `time` is spelled as in a query. By default it is just after the last event.
        """
        file, trained = _output(out, ids), self._open()
        if file:
            file.require_writable(_node_ids(trained.history.dataset))
        if time is None:
            last = np.array(
                [trained.history.dataset.manifest.last_time], trained.history.dataset.manifest.time.dtype
            )
            moment = np.nextafter(last, np.inf) if last.dtype.kind == "f" else last + 1
        else:
            moment = _moment(time, trained)
        _prepare(trained, moment[0])
        answers = training.run_job(partial(embed_job, trained, moment), trained.config.cluster)
        return _deliver(embeddings(answers, trained.history.dataset), file)

    def _open(self) -> Trained:
        return Trained.open(self._folder, self._changes)


def _output(out: str | Path | None, ids: IdStyle | None, queries: object = None) -> OutputFile | None:
    return None if out is None else OutputFile(out, queries, ids)


def _node_ids(dataset: Dataset, side: int | None = None) -> Iterator[pa.ChunkedArray]:
    for nodes in dataset.scan("nodes", ["id", "side"]):
        is_one_side = side is not None and dataset.manifest.bipartite
        yield nodes["id"].filter(nodes["side"].to_numpy() == side) if is_one_side else nodes["id"]


def _read(source: Source, trained: Trained, **options: Any) -> "QueryTable":
    from dytag_dist.ingest.queries import read_queries

    return read_queries(source, trained.history.dataset, **options)


def _moment(time: str | float | date, trained: Trained) -> np.ndarray:
    try:
        return _read(pa.table({"src": ["any"], "time": [time]}), trained, with_dst=False).time
    except DataError as error:
        manifest = trained.history.dataset.manifest
        example = manifest.time.show(manifest.last_time)
        raise ConfigError(
            f"cannot read the time {time!r}; spell it as the dataset's last, {example}"
        ) from error


def _distinct_queries(
    trained: Trained, source: Source, file: OutputFile | None, **options: Any
) -> DistinctQueries:
    queries = _read(source, trained, **options)
    if file:
        file.require_writable(queries.given.columns)
    _prepare(trained, queries.time.min())
    return DistinctQueries.of(queries, trained)


def _prepare(trained: Trained, earliest: float) -> None:
    """Encodes what an append has brought."""
    encode_missing(trained.history, trained.config.cluster)
    name = trained.config.model.name
    if model_class(name).static and earliest < trained.checkpoint.shape.time.end:
        logger.warning(
            "%s has no sense of time: at times within its training period, it sees all of that", name
        )


def _recall(answers: Answers) -> dict[str, Any]:
    found, exact, queries = answers["recall"].sum(0).tolist()
    return {"shortlist_recall": found / exact, "recall_queries": queries} if exact else {}


def _deliver(table: pa.Table, file: OutputFile | None) -> "pd.DataFrame":
    if file:
        file.write(table)
    return table.to_pandas()
