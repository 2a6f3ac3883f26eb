"""A transformer layer over each node's [event features ‖ φ(Δt)] tokens, mean-pooled."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dytag_dist.models.layers.basic import take, two_layers, with_zero_row
from dytag_dist.models.layers.dropout import Dropout
from dytag_dist.models.layers.ragged import Ragged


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

    def forward(self, features: Tensor, times: Tensor, sequences: Ragged, token_keys: Tensor) -> Tensor:
        """Token `f * len(times) + g` joins `features[f]` and `times[g]`. Returns [sequences, dim]."""
        pairs = torch.stack(
            [sequences.tokens // len(times), sequences.tokens % len(times) + len(features)], 1
        )
        query, key, value = (
            sequences.groups(F.embedding_bag(pairs, table.float(), mode="sum"))
            for table in self._tables(features, times)
        )
        counts = sequences.groups(sequences.counts)
        groups = zip(query, key, value, counts, self._masks(sequences, token_keys), strict=True)
        tokens = self.first_norm(torch.cat([self._attend(*group) for group in groups]))
        tokens = tokens + self.feed_forward(tokens, token_keys)
        # The second norm's gain and bias commute with the mean, so they wait for it.
        pooled = sequences.means(F.layer_norm(tokens, tokens.shape[1:], eps=self.second_norm.eps))
        return take(with_zero_row(pooled * self.second_norm.weight + self.second_norm.bias), sequences.slots)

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

    def _masks(self, sequences: Ragged, token_keys: Tensor) -> list[Tensor | None]:
        """Of each group's attention weights. They are drawn at once, as workers differ in their groups."""
        if not (self.training and self.dropout.p):
            return [None] * len(sequences.shapes)
        longest = sequences.shapes[-1][1]
        masks = self.dropout.masks(token_keys, longest * self.heads, torch.float32)
        groups = sequences.groups(masks.unflatten(1, (longest, self.heads)))
        return [group[:, :, : group.shape[1]].permute(0, 3, 1, 2) for group in groups]

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, counts: Tensor, mask: Tensor | None
    ) -> Tensor:
        """[sequences, length, ·] of one group, to [tokens, dim] with the residual added."""
        sequences, length, dim = query.shape
        query, key = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in (query, key))
        weights = (query @ key.mT + counts.log()[:, None, None]).softmax(-1)
        if mask is not None:
            weights = weights * mask
        identity = torch.eye(length, dtype=weights.dtype, device=weights.device).expand(sequences, 1, -1, -1)
        mixture = torch.cat([weights, identity], dim=1).permute(0, 2, 3, 1).flatten(2)
        return (mixture @ value.view(sequences, length * (self.heads + 1), dim)).flatten(0, 1)
