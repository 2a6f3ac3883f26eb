"""Scores any number of candidates from what is spread once from the asker, and from their texts."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dytag_dist.graph import spreading
from dytag_dist.graph.queries import Queries
from dytag_dist.graph.spreading import Reach
from dytag_dist.models.base import ModelShape, Output
from dytag_dist.models.layers.basic import take, two_layers
from dytag_dist.store.features import Rows
from dytag_dist.store.view import GraphView

_TEXTS = 12  # of the asker's last partners
_TEXT_RANK = 32  # of the learned map between texts
_LIKENESSES = 8
_CPU_PAIRS = 4096  # at once, without gradients, so that their hidden layers stay in the cache


@dataclass(frozen=True)
class SpreadPlan:
    """An event has one asker, or one for each candidate."""

    of_askers: Tensor  # [events, askers, ·]
    of_candidates: Tensor  # [events, askers, candidates of each, ·]
    asker_texts: Rows | None  # [events, askers, 1 + _TEXTS]: its own, then its partners'
    candidate_texts: Rows | None  # [events, askers, candidates of each]


class TextLikeness(nn.Module):
    """Cosines of each candidate's text with those around the asker. Only one of them is learned."""

    means: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.down, self.up = (
            nn.Linear(width, _TEXT_RANK, bias=False),
            nn.Linear(_TEXT_RANK, width, bias=False),
        )
        age = torch.arange(_TEXTS)
        self.register_buffer("means", F.pad(torch.stack([0.75**age, 0.97**age]), (1, 0)), persistent=False)

    def forward(self, askers: Rows, candidates: Rows) -> tuple[Tensor, Tensor]:
        """Each asker's latest and own texts, reduced; and [askers, candidates, _LIKENESSES]."""
        around = take(askers.values, askers.index.flatten(0, 1))
        fixed = F.normalize(torch.cat([self.means @ around, around], dim=1), dim=2)
        reduced = self.down(fixed[:, 0:3:2])
        learned, cosines = _cosines([F.normalize(self.up(reduced[:, :1]), dim=2), fixed], candidates)
        # Two means, the asker's own text, its last three partners', and the nearest of any partner's.
        kept = torch.cat([cosines[:, :6], cosines[:, 3:].amax(1, keepdim=True)], dim=1)
        return reduced.flatten(1), torch.cat([_stretched(learned), _stretched(kept) - 1.5], dim=1).mT


class SpreadScorer(nn.Module):
    usual: Tensor

    def __init__(self, shape: ModelShape, dim: int, hidden: int, reach: Reach, parts: set[str]) -> None:
        super().__init__()
        self.reach, self.left_out = (
            reach,
            [each for part, each in spreading.PARTS.items() if part not in parts],
        )
        self.texts = TextLikeness(shape.node_width) if shape.node_width and "likeness" in parts else None
        self.asker = two_layers(spreading.ASKER_WIDTH + 1 + 2 * _TEXT_RANK * bool(self.texts), dim, dim)
        self.context = nn.Linear(dim, hidden)
        self.numbers = nn.Linear(spreading.WIDTH, hidden, bias=False)
        self.likeness = nn.Linear(_LIKENESSES, hidden, bias=False) if self.texts else None
        narrow = (hidden + 1) // 2
        self.head = nn.Sequential(
            nn.ReLU(True), nn.Linear(hidden, narrow), nn.ReLU(True), nn.Linear(narrow, shape.outputs)
        )
        self.register_buffer("usual", torch.tensor(spreading.USUAL), persistent=False)

    def plan(self, graph: GraphView, queries: Queries) -> SpreadPlan:
        asked, shape = queries.asked, (*queries.asked.askers.shape, -1)
        askers, times = asked.askers.flatten(), queries.event_times.repeat_interleave(shape[1])
        of_askers, of_candidates = graph.spread(
            askers, times, asked.candidates.reshape(len(askers), -1), self.reach
        )
        for numbers in self.left_out:
            of_candidates[..., numbers] = 0
        texts: tuple[Rows | None, Rows | None] = (None, None)
        if self.texts:
            around = torch.cat([askers[:, None], graph.latest(askers, times, _TEXTS).neighbors], dim=1)
            texts = (
                graph.node_features(around.view(shape)),
                graph.node_features(asked.candidates.reshape(shape)),
            )
        of_askers = torch.cat([of_askers.view(shape), asked.reverse[:, None, None].expand(shape)], dim=2)
        return SpreadPlan(of_askers, of_candidates.unflatten(0, shape[:2]), *texts)

    def forward(self, queries: Queries, plan: SpreadPlan) -> Output:
        """Each query is an asker, whose embedding sets how its candidates' numbers are weighed."""
        askers, of_candidates = plan.of_askers.flatten(0, 1) - 1, [plan.of_candidates.flatten(0, 1)]
        if self.texts:
            with torch.autocast(askers.device.type, enabled=False):  # bf16 cannot tell cosines near 1 apart
                of_texts, likeness = self.texts(plan.asker_texts, plan.candidate_texts)
            askers, of_candidates = torch.cat([askers, of_texts], dim=1), [*of_candidates, likeness]
        embeddings = self.asker(askers)
        context = self.context(embeddings) - self.numbers(self.usual)  # as if the numbers were centred
        in_pieces = context.is_cpu and not torch.is_grad_enabled()
        rows = max(1, _CPU_PAIRS // of_candidates[0].shape[1]) if in_pieces else len(context)
        pieces = zip(*(each.split(rows) for each in (context[:, None], *of_candidates)), strict=True)
        logits = torch.cat([self._score(*piece) for piece in pieces])
        firsts = embeddings[:: plan.of_askers.shape[1]]
        by_query = firsts.new_zeros(len(queries.nodes), firsts.shape[1]).index_copy(
            0, queries.src.queries[:, 0], firsts.detach()
        )
        return Output(logits.view(len(firsts), -1, logits.shape[2]), by_query)

    def _score(self, context: Tensor, numbers: Tensor, likeness: Tensor | None = None) -> Tensor:
        hidden = self.numbers(numbers).add_(context)
        return self.head(hidden.add_(self.likeness(likeness)) if self.likeness else hidden)


def _cosines(sets: list[Tensor], candidates: Rows) -> list[Tensor]:
    """[askers, directions, candidates] for each set of [askers, directions, ·] of length 1."""
    index, texts = candidates.index.flatten(0, 1), candidates.values
    if len(texts) < 2 * index.shape[1]:  # as when all rank one catalogue
        by_text = (each @ texts.T for each in sets)
        products = [each.gather(2, index[:, None].expand(-1, each.shape[1], -1)) for each in by_text]
    else:
        spread = take(texts, index).mT
        products = [each @ spread for each in sets]
    lengths = take(torch.linalg.vector_norm(texts, dim=1).clamp(min=1e-6), index)[:, None]
    return [each / lengths for each in products]


def _stretched(cosines: Tensor) -> Tensor:
    """Some encoders put all texts within a few degrees. The log of the distance spreads them alike."""
    return -4 * (1.01 - cosines.clamp(max=1)).log()
