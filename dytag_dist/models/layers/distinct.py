"""Finding and counting repeats, while a batch is planned."""

import torch
from torch import Tensor


def distinct(*columns: Tensor) -> tuple[Tensor, Tensor]:
    """Of the tuples that equal-shaped `columns` form: a flat position of each distinct one, and an index."""
    found, index = columns[0].unique(return_inverse=True)
    for column in columns[1:]:
        values, ranks = column.unique(return_inverse=True)
        found, index = (index * len(values) + ranks).unique(return_inverse=True)
    # The last of each, since a plain scatter leaves it to chance on a GPU.
    places = torch.arange(index.numel())
    return index.new_zeros(len(found)).scatter_reduce_(0, index.flatten(), places, "amax"), index


def one_empty(has_history: Tensor) -> tuple[Tensor, Tensor]:
    """As `distinct`, of rows that all differ but for those without history."""
    return distinct(torch.where(has_history, torch.arange(len(has_history), device=has_history.device), -1))


def occurrences(nodes: Tensor, among: Tensor) -> Tensor:
    """How often each of [rows, n] nodes occurs in its row of `among`; never, for node -1."""
    among, nodes = among.contiguous().sort(dim=1).values, nodes.contiguous()
    return (torch.searchsorted(among, nodes, right=True) - torch.searchsorted(among, nodes)) * (nodes >= 0)
