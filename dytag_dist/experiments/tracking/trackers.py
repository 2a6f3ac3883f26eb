"""One run in a tracker."""

import os
import time
import uuid
from typing import Any, Literal

from dytag_dist.config import Config
from dytag_dist.config.base import dotted
from dytag_dist.config.log import LogConfig

Rows = list[tuple[int, dict[str, float]]]  # step, and values by name
Params = dict[str, Any]
Status = Literal["FINISHED", "FAILED", "KILLED"]

_MLFLOW_BATCH = 1000  # its server's limit
_WANDB_TIMEOUT_S = 30


class MLflow:
    def __init__(
        self, config: LogConfig, name: str, params: Params, group: str | None, id: str | None
    ) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # we try again ourselves
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient(config.uri)
        if id:
            self.id = id
            client.update_run(id, status="RUNNING")
            return
        found = client.get_experiment_by_name(config.project)
        experiment = found.experiment_id if found else client.create_experiment(config.project)
        self.id = client.create_run(
            experiment, run_name=name, tags={"study": group} if group else {}
        ).info.run_id
        client.log_batch(self.id, params=[Param(key, str(value)) for key, value in params.items()])

    def send(self, rows: Rows) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        metrics = [
            Metric(name.replace("@", "_at_"), value, now, step)  # it refuses @ in a name
            for step, values in rows
            for name, value in values.items()
        ]
        for start in range(0, len(metrics), _MLFLOW_BATCH):
            self._client.log_batch(self.id, metrics=metrics[start : start + _MLFLOW_BATCH])

    def close(self, status: Status, summary: dict[str, float]) -> None:
        self.send([(0, summary)])
        self._client.set_terminated(self.id, status)


class WandB:
    def __init__(
        self, config: LogConfig, name: str, params: Params, group: str | None, id: str | None
    ) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self.id = id or uuid.uuid4().hex[:12]
        settings = wandb.Settings(
            silent=True,
            console="off",
            disable_git=True,
            disable_code=True,
            x_disable_meta=True,  # the command line, the packages and the host
            x_disable_stats=True,
            init_timeout=_WANDB_TIMEOUT_S,
            login_timeout=_WANDB_TIMEOUT_S,
            **({"base_url": config.uri} if config.uri else {}),
        )
        self._run = wandb.init(
            project=config.project,
            name=name,
            group=group,
            id=self.id,
            config=params,
            resume="allow" if id else None,
            reinit="create_new",
            settings=settings,
        )
        # Its own step may only rise, but a validation arrives after later training steps.
        self._run.define_metric("*", step_metric="step")

    def send(self, rows: Rows) -> None:
        for step, values in rows:
            self._run.log({"step": step, **values})

    def close(self, status: Status, summary: dict[str, float]) -> None:
        self._run.summary.update(summary)
        self._run.finish(exit_code=int(status != "FINISHED"))


Tracker = MLflow | WandB


def open_tracker(
    config: Config, name: str, id: str | None, group: str | None = None, searched: Params | None = None
) -> Tracker:
    """Continues the run `id`, or begins one."""
    params = dict(dotted(config.model_dump(mode="json", exclude={"tune", "compare"}))) | (searched or {})
    return (MLflow if config.log.tracker == "mlflow" else WandB)(config.log, name, params, group, id)
