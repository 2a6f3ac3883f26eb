"""Lookups and small batched products, with gradients that move less memory than torch's own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def for_products(values: Tensor) -> Tensor:
    """In the precision that autocast would give them. Casting rows before they are spread saves work."""
    kind = values.device.type
    return values.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else values


class SumOfRows(torch.autograd.Function):
    """`rows[index].sum(1)`. Its gradient is added up in fp32, since bf16 stalls near 256 addends."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.count, ctx.on_cpu = len(rows), rows.is_cpu
        if index.shape[1] == 1:
            return rows.index_select(0, index[:, 0])
        return F.embedding_bag(index, rows.detach(), mode="sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (index,) = ctx.saved_tensors
        if ctx.on_cpu:  # whose bags add in fp32 without a copy; a GPU would add a long bag in one thread
            rows, places = index.flatten().sort(stable=True)
            starts = torch.searchsorted(rows, torch.arange(ctx.count))
            return F.embedding_bag(places // index.shape[1], gradient.contiguous(), starts, mode="sum"), None
        addends = gradient.float()
        total = addends.new_zeros(ctx.count, gradient.shape[1])
        for column in index.unbind(1):
            total.index_add_(0, column, addends)
        return total.to(gradient.dtype), None


# On a CPU, a bf16 product first copies any operand that is transposed. These never transpose `slots`.


class Dots(torch.autograd.Function):
    """`queries @ slots.mT`, of [nodes, queries, width] and a larger [nodes, slots, width]."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, slots: Tensor) -> Tensor:
        ctx.save_for_backward(queries, slots)
        return (slots @ queries.mT).mT.contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        queries, slots = ctx.saved_tensors
        return gradient @ slots, gradient.mT @ queries if ctx.needs_input_grad[1] else None


class Mixture(torch.autograd.Function):
    """`weights @ slots`, of [nodes, queries, slots] and [nodes, slots, width]."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, slots: Tensor) -> Tensor:
        ctx.save_for_backward(weights, slots)
        return weights @ slots

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        weights, slots = ctx.saved_tensors
        return (slots @ gradient.mT).mT, weights.mT @ gradient if ctx.needs_input_grad[1] else None


def dots(queries: Tensor, slots: Tensor) -> Tensor:
    queries, slots = for_products(queries), for_products(slots)
    return Dots.apply(queries, slots) if slots.dtype == torch.bfloat16 else queries @ slots.mT


def mixture(weights: Tensor, slots: Tensor) -> Tensor:
    weights, slots = for_products(weights), for_products(slots)
    return Mixture.apply(weights, slots) if slots.dtype == torch.bfloat16 else weights @ slots
