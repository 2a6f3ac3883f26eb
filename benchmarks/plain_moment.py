"""MoMent's equations written plainly: padded, in torch's own layers, with four embeddings an event.

The tests check the product's outputs and gradients against this, and the benchmark times it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dytag_dist.graph.stream import Stream
from dytag_dist.models.layers.attention import QueryBlock
from dytag_dist.models.layers.history_encoder import HistoryEncoder
from dytag_dist.models.moment import MoMent
from dytag_dist.store.features import FeatureTable


class PlainMoMent(nn.Module):
    """Computes with the weights of `model`."""

    def __init__(self, model: MoMent, stream: Stream, nodes: FeatureTable, events: FeatureTable) -> None:
        super().__init__()
        self.model, self.settings = model, model.settings
        self.latest, self.nodes, self.events = stream.latest, nodes, events

    def forward(self, src: Tensor, dst: Tensor, negative: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
        """[events, 2] logits, and the loss of Eq. 11."""
        tokens = self.tokens(torch.cat([src, dst, src, negative]), times.repeat(4))
        first, true, second, false = tokens["embedding"].chunk(4)
        decoder = self.model.decoder
        joined = torch.cat([decoder.source.weight, decoder.destination.weight], dim=1)
        pairs = torch.stack([torch.cat([first, true], dim=1), torch.cat([second, false], dim=1)], dim=1)
        logits = decoder.output(F.linear(pairs, joined, decoder.source.bias).relu())[..., 0]
        loss = F.binary_cross_entropy_with_logits(logits, logits.new_tensor([1, 0]).expand_as(logits))
        if self.settings.align_distributions and {"temporal", "textual"} <= tokens.keys():  # Eq. 9
            drift = tokens["temporal"].mean(0) - tokens["textual"].mean(0)
            loss = loss + self.settings.alpha * drift.square().sum()
        if self.settings.align_instances and "fused" in tokens:  # Eq. 10
            cosine = F.cosine_similarity(tokens["fused"], tokens["structural"])
            loss = loss + self.settings.alpha * (1 - cosine.mean())
        return logits, loss

    def tokens(self, nodes: Tensor, times: Tensor) -> dict[str, Tensor]:
        model, history = self.model, self.latest(nodes, times, self.settings.neighbors)
        gaps, real = model.time(history.gaps), history.mask
        inputs = model.structure.input(torch.cat([vectors_of(self.events, history.events), gaps], dim=2))
        encoded = self._layer(model.structure, inputs, real) * real[..., None]
        tokens = {"structural": encoded.sum(1) / real.sum(1, keepdim=True).clamp(min=1)}  # Eq. 4, 5
        internal = []
        if model.textual:  # Eq. 1
            context = torch.cat([nodes[:, None], history.neighbors], dim=1)
            texts = model.text_input(vectors_of(self.nodes, context))
            tokens["textual"] = self._layer(model.text_encoder, texts, context >= 0)[:, 0]
            internal.append(tokens["textual"])
        if self.settings.temporal:  # Eq. 2, 3
            recent = real & (times[:, None] - history.times < (self.settings.time_window or torch.inf))
            moments = model.time_input(gaps) * recent[..., None]
            sequence = torch.cat([moments.mean(1, keepdim=True), moments], dim=1)
            tokens["temporal"] = self._layer(model.time_encoder, sequence, F.pad(recent, (1, 0)))[:, 0]
            internal.append(model.gamma * tokens["temporal"])
        tokens["embedding"] = tokens["structural"]
        if internal:  # Eq. 6
            tokens["fused"] = model.fusion(sum(internal))
            tokens["embedding"] = tokens["structural"] + model.beta * tokens["fused"]
        return tokens

    def _layer(self, block: HistoryEncoder | QueryBlock, tokens: Tensor, real: Tensor) -> Tensor:
        """A post-norm GELU transformer layer over [nodes, slots, width]."""
        attention = block if isinstance(block, HistoryEncoder) else block.attention
        dropout = self.settings.dropout * self.training
        query, key, value = (
            layer(tokens).unflatten(2, (attention.heads, -1)).transpose(1, 2)
            for layer in (attention.query, attention.key, attention.value)
        )
        if isinstance(block, HistoryEncoder):
            query = query + block.query_bias.view(block.heads, 1, -1)
        mixed = F.scaled_dot_product_attention(query, key, value, real[:, None, None], dropout)
        tokens = block.first_norm(tokens + attention.output(mixed.transpose(1, 2).flatten(2)))
        return block.second_norm(tokens + block.feed_forward(tokens))


def vectors_of(table: FeatureTable, ids: Tensor) -> Tensor:
    return table.vectors[table.rows[ids] * (ids >= 0)].float()
