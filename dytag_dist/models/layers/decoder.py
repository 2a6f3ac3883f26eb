"""From two node embeddings to a pair's logits."""

from torch import Tensor, nn

from dytag_dist.graph.queries import Queries
from dytag_dist.models.layers.basic import take

_CPU_TILE, _DEVICE_TILE = 1 << 17, 1 << 25  # floats of the hidden layer; a CPU's stay in its cache


class PairDecoder(nn.Module):
    """A two-layer network on [source ‖ destination], whose first layer sees each distinct end once."""

    def __init__(self, dim: int, outputs: int) -> None:
        super().__init__()
        self.source = nn.Linear(dim, dim)
        self.destination = nn.Linear(dim, dim, bias=False)
        self.output = nn.Linear(dim, outputs)

    def forward(self, embeddings: Tensor, queries: Queries) -> Tensor:
        src = self.source(take(embeddings, queries.src.distinct))
        dst = self.destination(take(embeddings, queries.dst.distinct))
        return self.join(take(src, queries.src.slots), take(dst, queries.dst.slots))

    def join(self, src: Tensor, dst: Tensor) -> Tensor:
        """Logits from ends that `source` and `destination` have mapped."""
        return self.output((src + dst).relu_())


def tile_rows(askers: Tensor, floats_each: int) -> int:
    """How many askers to `join` with their candidates at once."""
    return max(1, (_CPU_TILE if askers.is_cpu else _DEVICE_TILE) // floats_each)
