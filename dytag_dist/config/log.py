"""Where metrics go, beside the run's own folder."""

from typing import Literal

from pydantic import Field, field_validator

from dytag_dist.config.base import Section
from dytag_dist.errors import StorageError
from dytag_dist.storage import refuse_credentials


class LogConfig(Section):
    tracker: Literal["mlflow", "wandb"] | None = Field(None, description="Also send metrics there.")
    project: str = Field("dytag", description="The MLflow experiment, or the Weights & Biases project.")
    name: str | None = Field(None, description="The run's name there; else that of its folder.")
    uri: str | None = Field(None, description="The tracker's server or store; else the library's default.")

    @field_validator("uri")
    @classmethod
    def _holds_no_secret(cls, uri: str | None) -> str | None:
        try:
            refuse_credentials(uri or "")
        except StorageError:
            raise ValueError(
                "holds credentials, which would be stored with the results; "
                "give them in the environment (MLFLOW_TRACKING_URI, MLFLOW_TRACKING_TOKEN, WANDB_API_KEY)"
            ) from None
        return uri
