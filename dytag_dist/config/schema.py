"""The whole configuration of a job."""

from typing import Literal

from pydantic import Field

from dytag_dist.config.base import Section
from dytag_dist.config.cluster import ClusterConfig
from dytag_dist.config.compare import CompareConfig
from dytag_dist.config.data import CacheConfig, DataConfig
from dytag_dist.config.evaluation import EvalConfig, SplitConfig
from dytag_dist.config.log import LogConfig
from dytag_dist.config.protocols import PROTOCOLS, ProtocolRules
from dytag_dist.config.training import (
    MemoryConfig,
    ModelConfig,
    RunConfig,
    TaskConfig,
    TrainConfig,
)
from dytag_dist.config.tune import TuneConfig


class Config(Section):
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    task: TaskConfig = TaskConfig()
    protocol: Literal["strict", "published"] = Field("strict", description="See the protocols page.")
    split: SplitConfig = SplitConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    cluster: ClusterConfig = ClusterConfig()
    memory: MemoryConfig = MemoryConfig()
    cache: CacheConfig = CacheConfig()
    run: RunConfig = RunConfig()
    log: LogConfig = LogConfig()
    tune: TuneConfig = TuneConfig()
    compare: CompareConfig = CompareConfig()

    @property
    def rules(self) -> ProtocolRules:
        return PROTOCOLS[self.protocol]
