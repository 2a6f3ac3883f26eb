"""A transformer layer over each node's [event features ‖ φ(Δt)] tokens, mean-pooled."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dytag_dist.models.layers.basic import two_layers
from dytag_dist.models.layers.dropout import Dropout
from dytag_dist.models.layers.packed import PackedSequences
from dytag_dist.models.layers.products import SumOfRows, for_products, mixture

_SLOT_STRIDE = 7919  # between the dropout keys of a sequence's tokens, so that their masks do not overlap


class HistoryEncoder(nn.Module):
    """One post-norm GELU layer, with everything linear before the first norm done on tables, not tokens.

    A token is the sum of a feature row and a time row, and so are its query, its key and each head's value
    after the output map. Those maps therefore run once for each distinct feature row and time frequency.
    """

    def __init__(
        self, event_width: int, time_width: int, dim: int, hidden: int, heads: int, dropout: float
    ) -> None:
        super().__init__()
        self.heads = heads
        self.input = nn.Linear(event_width + time_width, dim)
        self.query, self.key, self.value = (nn.Linear(dim, dim, bias=False) for _ in range(3))
        self.query_bias = nn.Parameter(torch.zeros(dim))
        self.output = nn.Linear(dim, dim)
        self.feed_forward = two_layers(dim, hidden, dim, dropout)
        self.first_norm, self.second_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.dropout = Dropout(dropout)

    def forward(self, features: Tensor, times: Tensor, packed: PackedSequences, keys: Tensor) -> Tensor:
        """A token's parts are a row of `features` and one of `times`. Returns a row for each key."""
        slots = torch.arange(packed.starts.shape[1], device=keys.device)
        token_keys = (keys[packed.sequences] + (slots - packed.starts) * _SLOT_STRIDE).flatten()
        pairs = packed.tokens.flatten(0, 1) + torch.arange(2, device=keys.device) * len(features)
        query, key, value = (
            SumOfRows.apply(for_products(table), pairs).unflatten(0, packed.shares.shape)
            for table in self._tables(features, times)
        )
        tokens = self.first_norm(self._attend(query, key, value, packed, token_keys))
        tokens = tokens + self.feed_forward(tokens, token_keys)
        # The second norm's gain and bias commute with the mean, so they wait for it.
        tokens = F.layer_norm(tokens, tokens.shape[1:], eps=self.second_norm.eps)
        sequences, shares = packed.sequences.flatten(), packed.shares.view(-1, 1)
        means = shares.new_zeros(len(keys), tokens.shape[1]).index_add(0, sequences, tokens * shares)
        has_tokens = shares.new_zeros(len(keys), 1).index_add(0, sequences, shares) > 0
        return torch.addcmul(means * self.second_norm.weight, has_tokens, self.second_norm.bias)

    def _tables(self, features: Tensor, times: Tensor) -> list[Tensor]:
        """Queries, keys, and each head's values followed by the residual; feature rows, then time rows."""
        feature_map, time_map = self.input.weight.split([features.shape[1], times.shape[1]], dim=1)
        rows = torch.cat([F.linear(features, feature_map), time_map.T, self.input.bias[None]])
        is_bias = F.pad(rows.new_ones(1, 1), (0, 0, len(rows) - 1, 0))
        query = (
            torch.addcmul(self.query(rows), is_bias, self.query_bias) * (rows.shape[1] / self.heads) ** -0.5
        )
        values = zip(
            self.value(rows).chunk(self.heads, 1), self.output.weight.chunk(self.heads, 1), strict=True
        )
        residual = torch.addcmul(rows, is_bias, self.output.bias)
        value = torch.cat([*(F.linear(head, output) for head, output in values), residual], dim=1)
        times = F.pad(times, (0, 1), value=1.0)
        tables = []
        for table in (query, self.key(rows), value):
            by_feature, by_frequency = table.split([len(features), times.shape[1]])
            tables.append(torch.cat([by_feature, times @ by_frequency]))
        return tables

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, packed: PackedSequences, keys: Tensor
    ) -> Tensor:
        """[rows, slots, ·] to [tokens, dim], with the residual added."""
        rows, slots, dim = query.shape
        query, key = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in (query, key))
        together = packed.sequences[:, :, None] == packed.sequences[:, None]
        bias = (together * packed.shares[:, None]).log().clamp(min=torch.finfo(torch.float32).min)
        weights = (
            (query @ key.mT + bias[:, None]).softmax(-1).permute(0, 2, 3, 1)
        )  # [rows, reader, read, heads]
        if self.training and self.dropout.p:  # a mask begins where its sequence does, in whichever row
            keys = keys - packed.starts.flatten() * self.heads
            weights = weights * self.dropout.masks(keys, slots * self.heads, weights.dtype).view(
                weights.shape
            )
        identity = torch.eye(slots, dtype=weights.dtype, device=weights.device).expand(rows, -1, -1)
        weights = torch.cat([weights, identity[..., None]], dim=3).flatten(2)
        return mixture(weights, value.view(rows, slots * (self.heads + 1), dim)).flatten(0, 1)
