"""LKD4DyTAG (Roy et al., 2025): a light GNN whose edges learn to match a language model's reading of them.

The teacher only supplies a training target. The model never sees a reading, so no score depends on one.
"""

from pathlib import Path
from typing import Any, ClassVar

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator
from torch import Tensor, nn

from dytag_dist.graph.queries import Queries
from dytag_dist.models.base import ModelShape, Output, Teacher
from dytag_dist.models.hop_model import HopPlan
from dytag_dist.models.layers.basic import take
from dytag_dist.models.layers.decoder import PairDecoder
from dytag_dist.models.tgat import TGAT, TGATSettings


class LKDSettings(TGATSettings):
    dim: PositiveInt = 128
    layers: int = Field(1, ge=1, le=3, description="Hops of message passing.")
    teacher: str = Field("distilbert/distilgpt2", description="A Hugging Face language model, or its folder.")
    teacher_neighbors: NonNegativeInt = Field(3, description="Earlier events of each end that it reads.")
    teacher_dim: PositiveInt = Field(128, description="Width at which its vectors are stored.")
    distillation: NonNegativeFloat = Field(1.0, description="Weight of its loss; 0 trains without it.")

    @field_validator("teacher")
    @classmethod
    def _absolute(cls, name: str) -> str:
        """Workers have another working directory."""
        folder = Path(name).expanduser()
        return str(folder.resolve()) if folder.is_dir() else name

    def unread(self) -> list[str]:
        return [] if self.distillation else ["model.teacher", "model.teacher_neighbors", "model.teacher_dim"]


class HadamardDecoder(PairDecoder):
    """An edge is the element-wise product of its ends."""

    def __init__(self, dim: int, outputs: int) -> None:
        super().__init__(dim, outputs)
        self.hidden = nn.Linear(dim, dim)

    def join(self, src: Tensor, dst: Tensor) -> Tensor:
        return self.output(self.hidden(src * dst).relu_())


class LKD4DyTAG(TGAT):
    """The student attends over time-encoded edges, as TGAT does."""

    Settings = LKDSettings
    bf16_from_dim = 512  # it has one layer by default
    settings: LKDSettings
    search_space: ClassVar[dict[str, Any]] = {
        "model.distillation": {"low": 0.1, "high": 10, "log": True},
        **TGAT.search_space,
    }

    def __init__(self, settings: LKDSettings, shape: ModelShape) -> None:
        super().__init__(settings, shape)
        dim = settings.dim
        self.decoder = HadamardDecoder(dim, shape.outputs)
        if settings.distillation:
            self.teacher = Teacher(settings.teacher, settings.teacher_neighbors, settings.teacher_dim)
            self.to_teacher = nn.Linear(dim, settings.teacher_dim)

    def embed(self, queries: Queries, plan: HopPlan) -> Output:
        output = super().embed(queries, plan)
        assert output.embeddings is not None
        if self.teacher and self.training:
            src, dst = take(output.embeddings, queries.true_ends()[0]).chunk(2)
            output.imitation = self.to_teacher(self.decoder.source(src) * self.decoder.destination(dst))
        return output

    def imitation_losses(self, imitation: Tensor, vectors: Tensor) -> Tensor:
        return self.settings.distillation * (-torch.cosine_similarity(imitation, vectors)).exp()
