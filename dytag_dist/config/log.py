"""Where metrics go, beside the run's own folder."""

import os
from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from dytag_dist.config.base import Section
from dytag_dist.errors import ConfigError
from dytag_dist.storage import CREDENTIALS

SUBMITTED = "DYTAG_SUBMITTED"  # set for a job, whose working directory is a scratch folder


class LogConfig(Section):
    tracker: Literal["mlflow", "wandb"] | None = Field(None, description="Also send metrics there.")
    project: str = Field("dytag", description="The MLflow experiment, or the Weights & Biases project.")
    name: str | None = Field(None, description="The run's name there; else that of its folder.")
    uri: str | None = Field(None, description="The tracker's server or store; else the library's default.")

    @field_validator("uri")
    @classmethod
    def _holds_no_secret(cls, uri: str | None) -> str | None:
        if CREDENTIALS.search(uri or ""):
            raise ValueError(
                "holds credentials, which would be stored with the results; "
                "give them in the environment (MLFLOW_TRACKING_URI, MLFLOW_TRACKING_TOKEN, WANDB_API_KEY)"
            )
        return uri

    def require_lasting_store(self) -> None:
        """For a submitted job, whose environment may name the store."""
        if self.tracker == "mlflow":
            uri = self.uri or os.environ.get("MLFLOW_TRACKING_URI", "")
            if _is_relative_store(uri):
                raise ConfigError(
                    f"MLflow's {f'store {uri}' if uri else 'default store'} would go to the job's scratch "
                    "folder and be lost; set log.uri to a server or a full path"
                )
        is_offline = self.tracker == "wandb" and os.environ.get("WANDB_MODE") in ("offline", "dryrun")
        if is_offline and not os.environ.get("WANDB_DIR", "").startswith("/"):
            raise ConfigError(
                "offline, Weights & Biases would write to the job's scratch folder and be lost; "
                "give a full path with --env WANDB_DIR=FOLDER"
            )


def _is_relative_store(uri: str) -> bool:
    parts = urlsplit(uri)
    scheme = parts.scheme.partition("+")[0]
    path = parts.path.removeprefix("/") if scheme == "sqlite" else parts.path  # sqlite:///here.db
    return scheme in ("", "file", "sqlite") and uri != "databricks" and not path.startswith("/")
