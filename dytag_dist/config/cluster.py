"""Where a job runs."""

from typing import Literal

from pydantic import Field, PositiveInt

from dytag_dist.config.base import Section


class ClusterConfig(Section):
    workers: PositiveInt = Field(1, description="Processes that share each batch.")
    strategy: Literal["ddp", "deepspeed"] = Field("ddp", description="How they share gradients.")
    address: str | None = Field(None, description="An existing Ray cluster; else an embedded one.")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="`auto` takes GPUs where they exist.")
