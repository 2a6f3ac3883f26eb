"""Which destinations are worth scoring, for a model that has to look at each pair."""

import torch
from torch import Tensor

from dytag_dist.graph.stream import Stream

_PARTNERS = 256  # a source's own latest, which come before all others
_WALK = (16, 8, 8)  # latest events followed at each hop; in a bipartite graph the third reaches destinations
_RECENT_EVENTS = 10_000


def prior_scores(stream: Stream, sources: Tensor, time: Tensor, pool: Tensor) -> Tensor:
    """[sources, pool]: 1 for a partner, plus a destination's share of short walks and of recent events."""
    cut = int(stream.cuts(time))
    recent = stream.dst[max(0, cut - _RECENT_EVENTS) : cut]
    priors = torch.zeros(1, len(pool))
    _add(priors, pool, recent[None], 1 / max(1, len(recent)))
    priors, reached = priors.repeat(len(sources), 1), sources[:, None]
    _add(priors, pool, _neighbors(stream, reached, time, _PARTNERS), 1)
    for count in _WALK:
        reached = _neighbors(stream, reached, time, count)
        _add(priors, pool, reached, 1 / reached.shape[1])
    return priors


def _neighbors(stream: Stream, nodes: Tensor, time: Tensor, count: int) -> Tensor:
    """[rows, slots] nodes give [rows, slots * count]. Node -1 has none."""
    return stream.latest(nodes.flatten(), time.expand(nodes.numel()), count).neighbors.view(len(nodes), -1)


def _add(priors: Tensor, pool: Tensor, nodes: Tensor, weight: float) -> None:
    places = torch.searchsorted(pool, nodes).clamp(max=len(pool) - 1)
    priors.scatter_add_(1, places, weight * (pool[places] == nodes).float())
